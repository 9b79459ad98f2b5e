"""Tests whether a scored set's predictions still depend on Z given Y, and gives the verdict."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from ci_measures.data.tables import columns
from ci_measures.data.tables.columns import Column, as_category
from ci_measures.data.tasks import encoding, frames
from ci_measures.data.tasks.splitting import SHARES
from ci_measures.data.tasks.task import Task
from ci_measures.inference.held_out import judge
from ci_measures.inference.query import TIED_TIMES
from ci_measures.inference.result import Result
from ci_measures.methods.validity import UNNAMED_STRUCTURE, ValidityWarning


def _classes(task: Task, codes: np.ndarray, prefix: str = "") -> Column:
    """Return the classes as a column with sorted labels, so that the positive one is last in any file."""
    target = frames.targets(task.record)[0]
    order = np.argsort(encoding.labels(target))
    return Column(prefix + target["name"], np.argsort(order)[codes], tuple(target["levels"][code] for code in order))


def _predictions(task: Task, outputs: np.ndarray) -> dict[str, Any]:
    """Return the predictions for `judge`, in the target's units so that the gaps are too."""
    frame = frames.predicted(outputs, frames.targets(task.record))
    if task.classes:
        decisions = _classes(task, outputs.argmax(axis=1), "predicted ")
        return {"predictions": [decisions], "probabilities": frame.iloc[:, 1:]}
    return {"predictions": frame.add_prefix("predicted ") if "targets" in task.encodings else frame}


def protected(task: Task, name: str) -> list[Column]:
    """Return Z's columns in a scored set, or in "train". Rows that lack a protected value are NaN."""
    batch, found = task.fit_rows if name == "train" else task.splits[name], []
    for column, values in frames.protected(task, name, batch).items():
        if values.dtype.kind == "f":
            found.append(columns.number(column, values))
        else:
            is_missing = pd.isna(values) if values.dtype == object else values == "nan"
            labels = pd.Categorical(np.where(is_missing, None, values.astype(str)))  # type: ignore[call-overload]
            found.append(Column(column, np.where(is_missing, np.nan, labels.codes), tuple(labels.categories)))
    return found


def _with_training_groups(column: Column, in_training: Column) -> Column:
    """Return the column with an empty level for each group that only training has, so that it cannot pass unseen."""
    lacking = tuple(level for level in in_training.levels or () if level not in (column.levels or ()))
    return column if column.levels is None else dataclasses.replace(column, levels=column.levels + lacking)


def _given(task: Task, name: str, criterion: str) -> list[Column]:
    """Return Y's columns. The target's classes come first, under their own names."""
    batch = task.splits[name]
    names, are_labels = frames.column_names("y", task.y_names, batch.y), np.broadcast_to(task.y_labels, len(batch.y.T))
    given = list(task.origin(name).given) or [
        as_category(column, values) if is_label else columns.number(column, values)
        for column, values, is_label in zip(names, batch.y.T, are_labels, strict=True)
    ]
    if not task.classes:
        return given
    others = [c for c, values in zip(given, batch.y.T, strict=True) if not np.array_equal(values, batch.target[:, 0])]
    if len(others) < len(given) or criterion == "equal_opportunity":
        return [_classes(task, batch.target[:, 0]), *others]
    return others


def _warnings(result: Result, task: Task) -> tuple[str, ...]:
    """Return the test's warnings, with advice for the trainer. Unnamed units or time spoil its split as well."""
    groups, time = (
        f"--config.task.{role}" if "targets" in task.encodings else f"make_task({role}=)" for role in ("groups", "time")
    )
    unnamed = (
        "The held-out rows repeat a unit or follow each other in time, so they may not be new to the model, and "
        f"neither its errors nor its verdict can be trusted. Name the unit with {groups}, or the time with {time}."
    )
    own: dict[str, str] = dict.fromkeys(UNNAMED_STRUCTURE, unnamed)
    own[TIED_TIMES] = f"Rows share times. If units recur, as in a panel, name them with {groups}."
    own[ValidityWarning.RECURRING_UNITS] = (
        f"The same units seem to recur from one time to the next. Name them with {groups}."
    )
    return tuple(dict.fromkeys(own.get(warning, warning) for warning in result.warnings))


def held_out_test(task: Task, name: str, outputs: np.ndarray, margin: float, criterion: str, seed: int) -> Result:
    """Return the result and the verdict of the test on one scored set."""
    origin, z = task.origin(name), protected(task, name)
    result = judge(
        **_predictions(task, outputs),
        z=list(map(_with_training_groups, z, protected(task, "train"))) if name in SHARES else z,
        y=_given(task, name, criterion),
        groups=origin.groups,
        time=origin.time,
        weights=origin.weights,
        margin=margin,
        seed=seed,
        criterion=criterion,
    )
    return dataclasses.replace(result, warnings=_warnings(result, task))


def details(result: Result, name: str) -> dict[str, Any]:
    """Return what a summary keeps of a set's verdict."""
    record = result.to_dict()
    kept = ("margin", "reason", "rows_needed", "effect_size", "effect_interval", "warnings")
    return {
        "conclusion": result.conclusion(f"the {name} rows"),
        **{key: record[key] for key in kept},
        "worst_cell": record["cells"][0] if result.cells else None,
    }
