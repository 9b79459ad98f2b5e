"""Scoring a trained model: its errors, and whether it still depends on Z given Y."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from flax import nnx

from ci_measures.data.tables import columns
from ci_measures.data.tasks import frames
from ci_measures.data.tasks.task import Task
from ci_measures.inference.held_out import in_groups
from ci_measures.training.scoring import dependence, error_rates, intervals
from ci_measures.training.step import predictor, task_loss


def row_weights(task: Task, name: str) -> np.ndarray:
    """Those of a scored set, with a mean of 1."""
    origin = task.origin(name)
    return np.ones(len(origin.rows)) if origin.weights is None else origin.weights / origin.weights.mean()


def squared_errors(task: Task, name: str, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row by row in a scored set, the model's, and those of the constant that is best on these very rows.

    For classes they are the errors of the probabilities, whose mean is the Brier score.
    """
    target = task.splits[name].target
    if task.classes:
        prediction, target, weights = scipy.special.softmax(prediction, axis=1), target == np.arange(task.classes), 1.0
    else:
        scales = np.array([target["scale"] for target in task.encodings.get("targets", [{"scale": 1.0}])])
        weights = scales**2 / target.shape[1]
    best = np.average(target, axis=0, weights=row_weights(task, name))
    model, constant = (((guess - target) ** 2 * weights).sum(axis=1) for guess in (prediction, best))
    return model, constant


def constants(task: Task, name: str) -> dict[str, float]:
    """The figures of the best constant prediction for one set."""
    target, weights = task.splits[name].target, row_weights(task, name)
    losses = squared_errors(task, name, np.zeros((len(target), task.outputs)))[1]
    figures = {"constant_mse": float(np.average(losses, weights=weights))}
    if task.classes:
        figures["constant_accuracy"] = float(np.bincount(target[:, 0], weights).max() / len(target))
    return figures


def _errors(task: Task, name: str, prediction: np.ndarray) -> dict[str, Any]:
    units, weights, losses = task.origin(name).units, row_weights(task, name), squared_errors(task, name, prediction)[0]
    errors: dict[str, Any] = {"mse": float(np.average(losses, weights=weights))}
    errors["mse_interval"] = intervals.of_loss(losses, units, weights)
    if task.classes:
        right = prediction.argmax(axis=1) == task.splits[name].target[:, 0]
        errors["accuracy"] = float(np.average(right, weights=weights))
        errors["accuracy_interval"] = intervals.of_rate(right, units, weights)
    return errors | constants(task, name)


def _error_rates(task: Task, name: str, prediction: np.ndarray) -> list[dict[str, Any]]:
    """Of the rows that have every protected value."""
    protected, weights = dependence.protected(task, name), row_weights(task, name)
    rows = np.flatnonzero(columns.complete_rows(protected, True, "") & (weights > 0))
    groups = [
        in_groups(column.take(rows), in_training.values[~np.isnan(in_training.values)])
        for column, in_training in zip(protected, dependence.protected(task, "train"), strict=True)
    ]
    classes, class_names = task.splits[name].target[rows, 0], frames.targets(task.record)[0]["levels"]
    wrong = prediction[rows].argmax(axis=1) != classes
    return error_rates.measure(wrong, classes, class_names, groups, task.origin(name).units[rows], weights[rows])


def _own_figures(task: Task, model: nnx.Module, predictions: dict[str, np.ndarray]) -> dict[str, float | None]:
    """The task's loss and metrics. One that is not finite is None, as JSON has no NaN."""
    figures = {name: metric(predictor(model)) for name, metric in task.model_metrics.items()}
    for split, batch in task.splits.items():
        if task.loss is not None:
            outputs = jnp.asarray(predictor(model, for_loss=True)(batch.inputs))
            weights = None if task.origin(split).weights is None else jnp.asarray(row_weights(task, split))
            figures[f"{split}_loss"] = task_loss(outputs, batch.target, bool(task.classes), task.loss, weights)
        shown = batch._replace(target=batch.target[:, 0]) if task.classes else batch
        for name, metric in task.metrics.items():  # on copies, since a metric may work in place
            figures[f"{split}_{name}"] = metric(*jax.tree.map(copy.copy, (predictions[split], shown)))
    for name, value in figures.items():
        if np.size(value) != 1 or np.asarray(value).dtype.kind in "OSUc":
            raise ValueError(f"the metric {name} must be one number, got {value}")
    numbers = {name: float(np.asarray(value).item()) for name, value in figures.items()}
    return {name: number if np.isfinite(number) else None for name, number in numbers.items()}


def score(
    task: Task, model: nnx.Module, predictions: dict[str, np.ndarray], margin: float, criterion: str, seed: int
) -> dict[str, Any]:
    """The summary's figures, from the predictions for each scored set."""
    summary: dict[str, Any] = {"test_mse": None, "ood_mse": None}
    rates, results = [], {}
    sets: dict[str, Any] = {name: {"rows": len(o.rows), "groups": o.group_count} for name, o in task.origins.items()}
    for name in task.splits:
        if not np.isfinite(predictions[name]).all():
            raise FloatingPointError(f"the model's predictions on the {name} rows are not finite")
        figures = _errors(task, name, predictions[name])
        if task.classes:
            records = _error_rates(task, name, predictions[name])
            rates += [{"set": name, **record} for record in records]
            figures |= error_rates.over_cells(records)
        summary |= {f"{name}_{key}": value for key, value in figures.items()}
    for name in task.splits:
        result = results[name] = dependence.held_out_test(task, name, predictions[name], margin, criterion, seed)
        summary |= {f"{name}_{key}": getattr(result, key) for key in ("pvalue", "effect_size", "trustworthy")}
        rows = len(predictions[name])
        sets.setdefault(name, {"rows": rows, "groups": None})
        sets[name] |= {"labelled_rows": rows - result.dropped_rows, "verdict": dependence.details(result, name)}
    own = _own_figures(task, model, predictions)
    return summary | {
        "verdicts": {name: result.verdict for name, result in results.items()},
        "finding": results["test"].finding(),
        "ci_test": results["test"].to_dict(),
        "validation_warnings": list(results["validation"].warnings),
        "sets": sets,
        "error_rates": rates,
        **own,
        "task_figures": list(own),
    }
