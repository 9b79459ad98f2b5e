"""Sets in which a binary Z agrees with a binary Y on a chosen number of rows."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from ci_measures.datasets.batch import Batch

Sizes: TypeAlias = Mapping[str, tuple[int, int]]  # by set: the rows of each cell where Y and Z agree, and disagree


def labels(sizes: Sizes, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return Y and Z of every row, set after set, and in random order within each."""
    cells = [rng.permutation(np.repeat([0, 3, 1, 2], np.repeat(size, 2))) for size in sizes.values()]
    return np.divmod(np.concatenate(cells), 2)


def deal(wanted: np.ndarray, available: np.ndarray, rng: np.random.Generator, what: str) -> np.ndarray:
    """Return, for each entry of `wanted`, a different random position in `available` that has its value."""
    positions = np.empty(len(wanted), int)
    for value, count in zip(*np.unique(wanted, return_counts=True), strict=True):
        candidates = np.flatnonzero(available == value)
        if len(candidates) < count:
            raise ValueError(f"the task needs {count:,} {what} of one kind, and the data has {len(candidates):,}")
        positions[wanted == value] = rng.choice(candidates, count, replace=False)
    return positions


def sets(inputs: np.ndarray, y: np.ndarray, z: np.ndarray, sizes: Sizes) -> dict[str, Batch]:
    """Return each set's batch, from rows in the order of `labels`. The inputs are standardised by the first set."""
    ends = np.cumsum([2 * sum(size) for size in sizes.values()])
    inputs = inputs - inputs[: ends[0]].mean(axis=0)
    inputs /= inputs[: ends[0]].std()  # one scale for all columns, since some are nearly constant
    rows = Batch(inputs, y[:, None].astype(np.int32), z[:, None].astype(np.float32), y[:, None].astype(np.float32))
    return dict(zip(sizes, map(rows.take, np.split(np.arange(len(y)), ends[:-1])), strict=True))
