"""Warns of what could make a run's figures look better than they are."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ci_measures.data.tasks.frames import column_names
from ci_measures.data.tasks.task import Task
from ci_measures.methods.sample import MIN_ROWS
from ci_measures.penalties.constraint.circe import overlap_warning
from ci_measures.regression.fit_rows import FitRows
from ci_measures.training.metrics import Curves
from ci_measures.training.scoring import intervals
from ci_measures.training.scoring.evaluation import row_weights, squared_errors

_STANDARD_ERRORS = 2.0
_WELL_BELOW_ZERO = 0.1  # of the best constant's loss: enough for fitting the estimator's noise to rival the task


def _last_quarter(curves: Curves, name: str) -> np.ndarray:
    return np.array([line[name] for line in curves[3 * len(curves) // 4 :]])


def _no_better_than_a_constant(summary: dict[str, Any], task: Task, prediction: np.ndarray) -> Iterator[str]:
    model, constant = squared_errors(task, "test", prediction)
    mse, constant_mse = summary["test_mse"], summary["test_constant_mse"]
    error = intervals.standard_error(constant - model, task.origin("test").units, row_weights(task, "test"))
    if constant_mse - mse <= _STANDARD_ERRORS * error:
        yield (
            f"The model is no better than a constant, as far as the test rows can tell: its MSE is {mse:.4g}, "
            f"against {constant_mse:.4g}. A constant is independent of everything."
        )
    elif task.classes and summary["test_accuracy"] <= summary["test_constant_accuracy"]:
        yield (
            f"The model's test accuracy, {summary['test_accuracy']:.3f}, is no better than a constant prediction of "
            f"the commonest class, {summary['test_constant_accuracy']:.3f}, although its probabilities are."
        )


def _penalty_below_zero(task: Task, curves: Curves) -> Iterator[str]:
    weighted = _last_quarter(curves, "loss") - _last_quarter(curves, "task_loss")
    standard_error = weighted.std() / np.sqrt(max(len(weighted) - 1, 1))
    if weighted.mean() + _STANDARD_ERRORS * standard_error < -_WELL_BELOW_ZERO * task.baseline_loss:
        yield (
            f"The penalty has gone well below zero: it added {weighted.mean():.3g} to the loss in the last quarter of "
            "training. Dependence cannot be negative, so the model is fitting the estimator's noise. Lower "
            "regularizer.gamma, or leave it out to use the constraint."
        )


def _z_determines_y(task: Task) -> Iterator[str]:
    def fit_rows(values: np.ndarray, labels: Any, columns: Any = slice(None)) -> FitRows:
        are_labels = np.broadcast_to(labels, values.shape[1])
        return FitRows(np.asarray(values, float)[:, columns], are_labels[columns].tolist())

    rows = task.fit_rows
    labelled = ~np.isnan(np.asarray(rows.z, float)).any(axis=1)
    if labelled.sum() < MIN_ROWS:
        return
    names = column_names("y", task.y_names, rows.y)
    # If Y has several columns, only the target's matter: a shortcut is a Z that predicts the target.
    targets = {target["name"] for target in task.encodings.get("targets", [])}
    columns = [i for i, name in enumerate(names) if name in targets] or list(range(len(names)))
    y, z = fit_rows(rows.y[labelled], task.y_labels, columns), fit_rows(rows.z[labelled], task.z_labels)
    z_names = column_names("z", task.z_names, rows.z)
    if message := overlap_warning(y, z, ", ".join(names[i] for i in columns), ", ".join(z_names)):
        yield message


def warnings(summary: dict[str, Any], task: Task, prediction: np.ndarray, curves: Curves) -> list[str]:
    """Return all of a run's warnings. `prediction` is the test set's."""
    is_constraint = summary["tolerance"] is not None  # its term is no estimate of dependence, and has either sign
    return [
        *task.notes,
        *_no_better_than_a_constant(summary, task, prediction),
        *(() if is_constraint else _penalty_below_zero(task, curves)),
        *_z_determines_y(task),
        *(f"The metric {name} is NaN or infinite." for name in summary["task_figures"] if summary[name] is None),
        *summary["ci_test"]["warnings"],
    ]
