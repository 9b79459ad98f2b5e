"""Dividing rows between the regressions and the statistic. A unit's rows always stay together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ci_measures.embeddings.ridge import Groups, subset
from ci_measures.inference.query import Query, Side

_MIN_PART = 8
_SIZES, _TRIALS = 5, 20


def _shuffled_parts(n: int, groups: Groups | None, first: int, rng: np.random.Generator) -> list[np.ndarray]:
    """About `first` random rows, and the others."""
    if groups is None:
        return np.split(rng.permutation(n), [first])
    order = rng.permutation(len(groups.sizes))
    count = np.clip(np.searchsorted(np.cumsum(groups.sizes[order]), first) + 1, 1, len(order) - 1)
    inside = np.isin(groups.codes, order[:count])
    return [np.flatnonzero(inside), np.flatnonzero(~inside)]


class Split(NamedTuple):
    train: np.ndarray  # empty for no split
    test: np.ndarray
    first_half: int | None = None  # where the caller divided the training rows

    def training(self, side: Side, rows: int) -> np.ndarray:
        """The rows for one side's regression: the training rows and its extra pairs, or else the test rows."""
        available = np.concatenate([self.train, np.arange(rows, len(side.y.values))])
        return available if len(available) else self.test

    def halves(self, side: Side, rows: int, rng: np.random.Generator) -> list[np.ndarray]:
        training = self.training(side, rows)
        if self.first_half is not None:
            return np.split(training, [self.first_half])
        parts = _shuffled_parts(len(training), subset(side.groups, training), len(training) // 2, rng)
        return [training[part] for part in parts]

    def in_sample(self, query: Query) -> bool:
        return any(self.training(side, query.rows) is self.test for side in (query.x, query.z))


def _indices(rows: Any, n: int) -> np.ndarray:
    array = np.asarray(rows)
    if array.dtype == bool and array.shape == (n,):
        return np.flatnonzero(array)
    if array.ndim != 1 or array.dtype.kind not in "iu" or ((array < 0) | (array >= n)).any():
        raise ValueError(f"split must be False, 'auto', a count, a fraction, or rows as a mask or indices below {n}")
    return array


def choose(request: Any, query: Query, rng: np.random.Generator) -> Split:
    """From False, a count or fraction of test rows, the test rows, or a tuple (train..., test) of rows."""
    n = query.rows
    if isinstance(request, str):
        raise ValueError(f"split={request!r} is not available here; give False, a count, a fraction or rows")
    if request is False:
        return Split(np.zeros(0, int), np.arange(n))
    if isinstance(request, int | float | np.number) and request is not True:
        count = round(n * request) if isinstance(request, float | np.floating) else int(request)
        test, train = _shuffled_parts(n, query.groups, max(count, 0), rng)
        split = Split(train, test)
    else:
        if query.dropped_rows:
            raise ValueError("a split given by rows cannot be combined with dropping rows; drop them first")
        is_parts = isinstance(request, tuple) and len(request) in (2, 3)
        *halves, test = (_indices(part, n) for part in (request if is_parts else [request]))
        train = np.concatenate(halves) if halves else np.setdiff1d(np.arange(n), test)
        if len(np.union1d(train, test)) < len(train) + len(test):
            raise ValueError("split lists a row twice")
        if query.groups is not None and np.isin(query.groups.codes[train], query.groups.codes[test]).any():
            raise ValueError("split puts rows of one group on both sides")
        split = Split(train, test, len(halves[0]) if len(halves) == 2 else None)
    if min(len(split.train), len(split.test)) < _MIN_PART:
        raise ValueError(
            f"split leaves {len(split.train)} training and {len(split.test)} test rows; each needs {_MIN_PART}"
        )
    return split


def largest_passing(query: Query, rng: np.random.Generator, fails: Callable[[Split], bool]) -> int:
    """Of the test sizes from N/2 down to max(100, N/10), the first at which at most 5% of splits fail."""
    largest = query.rows // 2
    sizes = np.unique(np.linspace(min(largest, max(100, query.rows // 10)), largest, _SIZES, dtype=int))
    for size in sizes[:0:-1].tolist():
        failures = filter(fails, (choose(size, query, rng) for _ in range(_TRIALS)))
        if next(failures, None) is None or next(failures, None) is None:  # at most one in twenty
            return size
    return int(sizes[0])
