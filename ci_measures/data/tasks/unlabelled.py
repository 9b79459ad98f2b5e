"""Imputing Z in a task where it is known on some rows only."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.datasets.batch import Rows
from ci_measures.penalties.imputation import impute_z

if TYPE_CHECKING:
    from ci_measures.data.tasks.task import Task

_HIDING = 1  # is combined with the seed, so that the hidden rows are independent of the split


def filled(task: "Task", seed: int, labelled: float = 1.0) -> "Task":
    """Return the task with Z drawn where it is missing in the training rows, and in those that the constraint checks.

    Only the share `labelled` of those rows keep their Z. The scored sets stay as they are.
    """
    if not (isinstance(task.source, Rows) and isinstance(task.unseen, Rows)):
        if labelled < 1:
            raise ValueError("task.labelled is for rows in memory, and this task is a stream or a simulator")
        return task
    train, unseen, n = task.source.rows, task.unseen.rows, len(task.source.rows.z)
    z = np.concatenate([train.z, unseen.z])
    if labelled == 1 and not np.isnan(z).any():
        return task
    if task.given_z is not None:
        raise ValueError("task.labelled hides a Z that is known, and this task's has been filled in already")
    z = np.where(np.random.default_rng([seed, _HIDING]).random((len(z), 1)) < labelled, z, np.nan).astype(np.float32)
    inputs, y = np.concatenate([train.inputs, unseen.inputs[:]]), np.concatenate([train.y, unseen.y])
    drawn = impute_z(inputs, z, y, z_labels=task.z_labels, y_labels=task.y_labels, seed=seed).astype(np.float32)
    train = train._replace(z=drawn[:n])
    known = int((~np.isnan(z[:n]).any(axis=1)).sum())
    note = (
        f"Z is known on {known:,} of {n:,} training rows. For the others it was drawn from a prediction, so a "
        "dependence that those labels are too few to show may remain."
    )
    return dataclasses.replace(
        task,
        source=Rows(train),
        fit_rows=train.take(sample_indices(n, len(task.fit_rows.z))),
        unseen=Rows(unseen._replace(z=drawn[n:])),
        given_z=z[:n],
        notes=(*task.notes, note) if known < n else task.notes,
    )
