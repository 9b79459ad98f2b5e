"""Computes the summary's figures for each scored set: errors, error rates by group, and the test's result."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.special
from flax import nnx

from ci_measures.data.tables import columns
from ci_measures.data.tasks import frames
from ci_measures.data.tasks.task import Task
from ci_measures.inference.held_out import in_groups
from ci_measures.training import losses
from ci_measures.training.models import predictor
from ci_measures.training.scoring import dependence, intervals


def row_weights(task: Task, name: str) -> np.ndarray:
    """Return the weights of a scored set's rows, with a mean of 1."""
    origin = task.origin(name)
    return np.ones(len(origin.rows)) if origin.weights is None else origin.weights / origin.weights.mean()


def squared_errors(task: Task, name: str, prediction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's squared error under the model, and under the constant that is best on this set.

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
    """Return the figures of the best constant prediction for one set."""
    target, weights = task.splits[name].target, row_weights(task, name)
    errors = squared_errors(task, name, np.zeros((len(target), task.outputs)))[1]
    figures = {"constant_mse": float(np.average(errors, weights=weights))}
    if task.classes:
        figures["constant_accuracy"] = float(np.bincount(target[:, 0], weights).max() / len(target))
    return figures


def _errors(task: Task, name: str, prediction: np.ndarray) -> dict[str, Any]:
    """Return the MSE and any accuracy, with their intervals and the best constant's figures."""
    units, weights = task.origin(name).units, row_weights(task, name)
    squared, _ = squared_errors(task, name, prediction)
    errors: dict[str, Any] = {"mse": float(np.average(squared, weights=weights))}
    errors["mse_interval"] = intervals.of_loss(squared, units, weights)
    if task.classes:
        right = prediction.argmax(axis=1) == task.splits[name].target[:, 0]
        errors["accuracy"] = float(np.average(right, weights=weights))
        errors["accuracy_interval"] = intervals.of_rate(right, units, weights)
    return errors | constants(task, name)


def _error_rates(task: Task, name: str, prediction: np.ndarray) -> list[dict[str, Any]]:
    """Return a record for each group and true class, and one whose class is None for the whole group.

    Only rows that have every protected value count.
    """
    protected, weights, units = dependence.protected(task, name), row_weights(task, name), task.origin(name).units
    usable = np.flatnonzero(columns.complete_rows(protected, True, "") & (weights > 0))
    classes, class_names = task.splits[name].target[:, 0], frames.targets(task.record)[0]["levels"]
    wrong = prediction.argmax(axis=1) != classes

    def figures(rows: np.ndarray) -> dict[str, Any]:
        low, high = intervals.of_rate(wrong[rows], units[rows], weights[rows])
        rate = float(np.average(wrong[rows], weights=weights[rows]))
        return {"rows": len(rows), "error_rate": rate, "low": low, "high": high}

    records = []
    for column, in_training in zip(protected, dependence.protected(task, "train"), strict=True):
        groups = in_groups(column.take(usable), in_training.values[~np.isnan(in_training.values)])
        for group, members in pd.Series(usable).groupby(groups.values):
            rows, place = members.to_numpy(), {"column": groups.name, "group": (groups.levels or ())[int(group)]}
            records.append({**place, "class": None, **figures(rows)})
            for code in np.unique(classes[rows]):
                records.append({**place, "class": class_names[code], **figures(rows[classes[rows] == code])})
    return records


def _group_figures(records: list[dict[str, Any]]) -> dict[str, float | None]:
    """Return the least and the mean accuracy of a group in a class, and the equalised-odds gap."""
    if not records:
        return dict.fromkeys(("worst_group_accuracy", "mean_group_accuracy", "error_gap"))
    cells = pd.DataFrame(records).dropna(subset="class")
    rates = cells.groupby(["column", "class"])["error_rate"]
    gaps = (rates.max() - rates.min())[rates.size() > 1]  # one group alone has no gap, not one of 0
    return {
        "worst_group_accuracy": float(1 - cells["error_rate"].max()),
        "mean_group_accuracy": float(1 - cells["error_rate"].mean()),
        "error_gap": float(gaps.max()) if len(gaps) else None,
    }


def _task_figures(task: Task, model: nnx.Module, predictions: dict[str, np.ndarray]) -> dict[str, float | None]:
    """Return the task's own loss and metrics. One that is not finite is None, as JSON has no NaN."""
    figures = {name: metric(predictor(model)) for name, metric in task.model_metrics.items()}
    for split, batch in task.splits.items():
        if task.loss is not None:
            outputs = jnp.asarray(predictor(model, for_loss=True)(batch.inputs))
            weights = None if task.origin(split).weights is None else jnp.asarray(row_weights(task, split))
            figures[f"{split}_loss"] = losses.mean(outputs, batch.target, bool(task.classes), task.loss, weights)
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
    """Return the summary's figures, from the predictions for each scored set."""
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
            figures |= _group_figures(records)
        summary |= {f"{name}_{key}": value for key, value in figures.items()}
    for name in task.splits:
        result = results[name] = dependence.held_out_test(task, name, predictions[name], margin, criterion, seed)
        summary |= {f"{name}_{key}": getattr(result, key) for key in ("pvalue", "effect_size", "trustworthy")}
        summary[f"{name}_effect_size_interval"] = list(result.effect_interval)
        rows = len(predictions[name])
        sets.setdefault(name, {"rows": rows, "groups": None})
        sets[name] |= {"labelled_rows": rows - result.dropped_rows, "verdict": dependence.details(result, name)}
    own = _task_figures(task, model, predictions)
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
