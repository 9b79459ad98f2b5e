"""Predictions and the rows that they belong to, as tables in the user's own names, units and labels."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

from ci_measures.data.tasks import encoding
from ci_measures.data.tasks.encoding import Encoding
from ci_measures.data.tasks.task import Task
from ci_measures.datasets.batch import Batch


def unused(name: str, taken: Container[str]) -> str:
    """Return `name`, with primes added until it differs from every name that is taken."""
    return unused(name + "′", taken) if name in taken else name


def column_names(role: str, names: Sequence[str], values: np.ndarray) -> list[str]:
    """Return the task's own names, or else the role's, numbered."""
    return list(names) or ([role] if values.shape[1] == 1 else [f"{role}[{i}]" for i in range(values.shape[1])])


def targets(record: Mapping[str, Any], unnamed: str = "prediction") -> list[Encoding]:
    """Return the targets' encodings in a run's record, or plain ones for a task that came as arrays."""
    if record.get("targets"):
        return record["targets"]
    if record.get("classes"):
        return [{"name": "class", "levels": [str(code) for code in range(record["classes"])]}]
    names = column_names(unnamed, (), np.empty((0, record["outputs"])))
    return [{"name": name, "centre": 0.0, "scale": 1.0} for name in names]


def predicted(outputs: np.ndarray, encodings: Sequence[Encoding]) -> pd.DataFrame:
    """Return a column for each target. For classes, it returns the likeliest class and each one's probability."""
    name, levels = encodings[0]["name"], encodings[0].get("levels")
    if levels is None:
        names, centres, scales = ([target[key] for target in encodings] for key in ("name", "centre", "scale"))
        return pd.DataFrame(outputs * scales + centres, columns=names)
    frame = pd.DataFrame(scipy.special.softmax(outputs, axis=1), columns=[f"P({name}={level})" for level in levels])
    frame.insert(0, name, encoding.labels(encodings[0])[outputs.argmax(axis=1)])
    return frame


def beside(known: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the two frames side by side. A prediction whose name is taken is called "predicted NAME"."""
    renamed = {name: unused(f"predicted {name}", known.columns) for name in predictions if name in known}
    return pd.concat([known, predictions.rename(columns=renamed)], axis=1)


def protected(task: Task, name: str, batch: Batch) -> dict[str, np.ndarray]:
    """Return Z's columns in the set of that name. Quantities are floats, and labels are text."""
    original = task.origins[name].columns if name in task.origins else {}
    z, are_labels = np.asarray(batch.z), np.broadcast_to(task.z_labels, batch.z.shape[1])
    columns = {}
    for column, values, is_label in zip(column_names("z", task.z_names, z), z.T, are_labels, strict=True):
        if column in original:
            columns[column] = original[column]
        else:
            columns[column] = np.strings.mod("%.15g", values) if is_label else values.astype(float)
    return columns


def of_set(task: Task, name: str, batch: Batch, outputs: np.ndarray) -> pd.DataFrame:
    """Return a set's rows in their original order: position, keys, protected columns, targets and predictions."""
    origin, encodings = task.origin(name), targets(task.record, "target")
    known = pd.DataFrame({**origin.columns, **protected(task, name, batch)})
    for target, values in zip(encodings, np.asarray(batch.target).T, strict=True):
        if "levels" in target:
            known[target["name"]] = encoding.labels(target)[values]
        elif target["name"] not in known:
            known[target["name"]] = values
    frame = beside(known, predicted(outputs, encodings))
    frame.insert(0, unused("row", frame.columns), origin.rows)
    return frame.iloc[np.argsort(origin.rows)].reset_index(drop=True)
