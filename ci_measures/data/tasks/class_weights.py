"""Applying `task.class_weights`, by weighting each row by its class."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import sample_indices
from ci_measures.data.tasks import frames
from ci_measures.data.tasks.origin import Origin
from ci_measures.data.tasks.task import Task
from ci_measures.datasets.batch import Rows


def _named(entries: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """Return each class's weight from entries such as "yes:3". A class that is not named has weight 1."""
    weights = dict.fromkeys(levels, 1.0)
    for entry in entries:
        level, separator, number = str(entry).rpartition(":")
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not (separator and 0 < weight < math.inf):
            raise ValueError(f"task.class_weights takes balanced, or CLASS:WEIGHT with a weight above 0; got {entry!r}")
        checks.one_of("class in task.class_weights", level, levels)
        weights[level] = weight
    return np.array(list(weights.values()))


def applied(task: Task, entries: Sequence[str]) -> Task:
    """Return the task with each row's weight, in every set, multiplied by the weight of its class."""
    if not entries:
        return task
    if not (task.classes and isinstance(task.source, Rows)):
        raise ValueError("task.class_weights needs a target of classes, and training rows that are in memory")
    train = task.source.rows
    if tuple(entries) == ("balanced",):
        totals = np.bincount(train.target[:, 0], task.weights("train"), task.classes)
        of_class = totals.max() / np.where(totals > 0, totals, totals.max())
    else:
        of_class = _named(entries, frames.targets(task.record)[0]["levels"])
    origins = {}
    for name, rows in {"train": train, **task.splits}.items():
        origin = task.origins.get(name) or Origin(np.arange(len(rows.target)))
        weights = of_class[rows.target[:, 0]] * (1 if origin.weights is None else origin.weights)
        origins[name] = dataclasses.replace(origin, weights=weights)
    # The trainer finds the weights of `fit_rows` at these positions.
    fit_rows = train.take(sample_indices(len(train.target), len(task.fit_rows.target)))
    return dataclasses.replace(task, origins=origins, fit_rows=fit_rows)
