"""Scoring a trained model: its errors, and whether it still depends on Z given Y."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.special

from ci_measures._plots import new_figure, save
from ci_measures.datasets.batch import Batch
from ci_measures.datasets.counterfactual import Counterfactual
from ci_measures.inference.api import ci_test
from ci_measures.inference.result import Result
from ci_measures.tables import columns
from ci_measures.training import metrics
from ci_measures.training.tasks import Task

Predictor = Callable[[np.ndarray], np.ndarray]


def _errors(task: Task, prediction: np.ndarray, target: np.ndarray) -> dict[str, float]:
    if task.classes:  # the squared error of the probabilities is the Brier score
        misses = scipy.special.softmax(prediction, axis=1) - (target == np.arange(task.classes))
        accuracy = (prediction.argmax(axis=1) == target[:, 0]).mean()
        return {"mse": float((misses**2).sum(axis=1).mean()), "accuracy": float(accuracy)}
    scales = [target["scale"] for target in task.encodings.get("targets", [{"scale": 1.0}])]
    return {"mse": float((((prediction - target) * scales) ** 2).mean())}


def _dependence(task: Task, prediction: np.ndarray, batch: Batch, seed: int) -> Result:
    if task.classes:
        prediction = scipy.special.softmax(prediction, axis=1)[:, task.classes == 2 :]
    data, names = {}, []
    for role, values, labels in (
        ("prediction", prediction, False),
        ("z", batch.z, task.z_labels),
        ("y", batch.y, task.y_labels),
    ):
        names.append([role] if values.shape[1] == 1 else [f"{role}[{i}]" for i in range(values.shape[1])])
        for name, column, is_label in zip(names[-1], values.T, np.broadcast_to(labels, values.shape[1]), strict=True):
            data[name] = columns.from_values(name, column, labels=is_label)[0]
    return ci_test(names[0], names[1], names[2], data=data, seed=seed)


def score(task: Task, predict: Predictor, seed: int) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The summary's figures, and the predictions for each split."""
    predictions = {name: predict(batch.inputs) for name, batch in task.splits.items()}
    summary: dict[str, Any] = {"test_mse": None, "ood_mse": None}
    for name, batch in task.splits.items():
        if not np.isfinite(predictions[name]).all():
            raise FloatingPointError(f"the model's predictions on the {name} rows are not finite")
        summary |= {f"{name}_{key}": value for key, value in _errors(task, predictions[name], batch.target).items()}
    if isinstance(task.source, Counterfactual):
        summary["vcf"] = task.source.vcf(predict, jax.random.key(seed))
    for name in ("validation", "test"):
        result = _dependence(task, predictions[name], task.splits[name], seed)
        summary |= {f"{name}_pvalue": result.pvalue, f"{name}_effect_size": result.effect_size}
    return summary | {"finding": result.finding(), "ci_test": result.to_dict()}, predictions


def describe(summary: dict[str, Any]) -> str:
    """The closing summary."""
    figures = {k: v for k, v in summary.items() if k.endswith(("mse", "accuracy", "vcf")) and v is not None}
    test = summary["ci_test"]
    low, high = test["effect_interval"]
    return "\n".join(
        [
            f"{summary['data']}; penalty {summary['penalty']}, γ = {summary['gamma']:g}, {summary['steps']:,} steps",
            *(f"  {name:22}{value:.4g}" for name, value in figures.items()),
            f"  {'held-out dependence':22}effect size {test['effect_size']:.2f} ({low:.2f} to {high:.2f}), "
            f"p = {test['pvalue']:.3g}",
            summary["finding"],
            *(f"Warning: {warning}" for warning in test["warnings"]),
        ]
    )


def plot(workdir: Path, task: Task, predictions: dict[str, np.ndarray]) -> None:
    shown = [name for name in ("test", "ood") if name in predictions]
    figure, (loss_axes, penalty_axes, *panels) = new_figure(2 + len(shown))
    curves = metrics.read(workdir)
    for axes, name in ((loss_axes, "task_loss"), (penalty_axes, "penalty")):
        axes.plot([line["step"] for line in curves], [line[name] for line in curves], marker=".")
        axes.set(xlabel="step", ylabel=name.replace("_", " "))
    loss_axes.set_yscale("log")
    for axes, name in zip(panels, shown, strict=True):
        batch, prediction = task.splits[name], predictions[name][:2000]
        target = batch.target[:2000, 0]
        if task.classes:
            prediction = scipy.special.softmax(prediction, axis=1)[np.arange(len(target)), target, None]
            target = target + np.random.default_rng(0).uniform(-0.3, 0.3, len(target))
        points = axes.scatter(target, prediction[:, 0], c=batch.z[:2000, 0], s=5, cmap="coolwarm")
        figure.colorbar(points, ax=axes, label="z")
        units = " (standardised)" if task.encodings and not task.classes else ""
        axes.set(
            title={"test": "held out", "ood": "out of distribution"}[name],
            xlabel="class" if task.classes else "target" + units,
            ylabel="probability of the true class" if task.classes else "prediction",
        )
    save(figure, workdir / "training.png")
