"""Dividing rows between the regressions and the statistic. A unit's rows always stay together."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ci_measures.core.arrays import Array, namespace
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.groups import Groups, subset

_MIN_PART = 8


@dataclasses.dataclass(frozen=True, eq=False)
class GivenRows:
    """A split that lists its rows. It compares by identity, so that it can be a static field."""

    rows: Any


def as_request(split: Any) -> Any:
    """Return a `split` argument in a hashable form."""
    if isinstance(split, np.number):
        return split.item()
    return split if isinstance(split, str | int | float | GivenRows | None) else GivenRows(split)


def _shuffled_parts(n: int, groups: Groups | None, first: int, rng: Rng) -> tuple[Array, Array]:
    """Return about `first` random rows, and the others."""
    if groups is None:
        order = rng.permutation(n)
        return order[:first], order[first:]
    order = rng.permutation(len(groups.sizes))
    count = np.clip(np.searchsorted(np.cumsum(groups.sizes[order]), first) + 1, 1, len(order) - 1)
    inside = np.isin(groups.codes, order[:count])
    return np.flatnonzero(inside), np.flatnonzero(~inside)


def folds(n: int, groups: Groups | None, count: int, rng: Rng) -> list[Array]:
    order = rng.permutation(n if groups is None else len(groups.sizes))
    units = [order[start::count] for start in range(count)]
    return units if groups is None else [np.flatnonzero(np.isin(groups.codes, part)) for part in units]


class Split(NamedTuple):
    train: Array  # empty for no split
    test: Array
    first_half: int | None = None  # the size of the first half of `train`, if the caller gave the halves
    # If the test size is traced, `train` and `test` have their largest sizes and overlap. This marks the test rows.
    is_tested: Array | None = None

    @property
    def size(self) -> Any:
        return float(len(self.test)) if self.is_tested is None else self.is_tested.sum().astype(float)

    def masked(self, values: Array) -> Array:
        """Return `values` of the test rows, with zeros for any that are not really tested."""
        return values if self.is_tested is None else namespace(values).where(self.is_tested[self.test, None], values, 0)

    def training_mask(self, rows: Array) -> Array | None:
        return None if self.is_tested is None else ~self.is_tested[rows]

    def training(self, side: Side, sample: Sample) -> Array:
        """Return the rows for one side's regression: the training rows and its extra pairs, or else the test rows."""
        if sample.has_extras(side):
            return np.concatenate([self.train, np.arange(sample.rows, len(side.y.values))])
        return self.train if len(self.train) else self.test

    def halves(self, side: Side, sample: Sample, rng: Rng) -> list[Array]:
        """Return the side's training rows in two halves, which SplitKCI fits separately."""
        training = self.training(side, sample)
        if self.first_half is not None:
            return [training[: self.first_half], training[self.first_half :]]
        parts = _shuffled_parts(len(training), subset(side.groups, training), len(training) // 2, rng)
        return [namespace(part).asarray(training)[part] for part in parts]

    def in_sample(self, sample: Sample) -> bool:
        """Return whether a side's regression is fitted on the test rows."""
        return any(self.training(side, sample) is self.test for side in (sample.x, sample.z))


def _indices(rows: Any, n: int) -> np.ndarray:
    array = np.asarray(rows)
    if array.dtype == bool and array.shape == (n,):
        return np.flatnonzero(array)
    if array.ndim != 1 or array.dtype.kind not in "iu" or ((array < 0) | (array >= n)).any():
        raise ValueError(f"split must be False, 'auto', a count, a fraction, or rows as a mask or indices below {n}")
    return array


def _by_rows(request: Any, sample: Sample) -> Split:
    is_parts = isinstance(request, tuple) and len(request) in (2, 3)
    *halves, test = (_indices(part, sample.rows) for part in (request if is_parts else [request]))
    train = np.concatenate(halves) if halves else np.setdiff1d(np.arange(sample.rows), test)
    if len(np.union1d(train, test)) < len(train) + len(test):
        raise ValueError("split lists a row twice")
    if sample.groups is not None and np.isin(sample.groups.codes[train], sample.groups.codes[test]).any():
        raise ValueError("split puts rows of one group on both sides")
    return Split(train, test, len(halves[0]) if len(halves) == 2 else None)


def choose(request: Any, sample: Sample, rng: Rng) -> Split:
    """Return the split for False, a count or fraction of test rows, the test rows, or a tuple (train..., test)."""
    n, xp = sample.rows, namespace(sample.y.values)
    if isinstance(request, str):
        raise ValueError(f"split={request!r} is not available here; give False, a count, a fraction or rows")
    if request is False:
        return Split(np.zeros(0, int), xp.arange(n))
    if isinstance(request, GivenRows) or request is True:
        split = _by_rows(getattr(request, "rows", request), sample)
    else:
        count = round(n * request) if isinstance(request, float) else request
        test, train = _shuffled_parts(n, sample.groups, max(count, 0), rng)
        split = Split(train, test)
    if min(len(split.train), len(split.test)) < _MIN_PART:
        raise ValueError(
            f"split leaves {len(split.train)} training and {len(split.test)} test rows; each needs {_MIN_PART}"
        )
    return split
