"""A scan for the rows of Y on which a gap between Z's groups is larger than its average.

A subgroup is where up to three conditions hold, each on one column. Conditions are added greedily, as in a subset scan
(Neill, 2012), and a subgroup counts only if it stands out among all that could have been chosen.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from ci_measures.data.tables.columns import Column
from ci_measures.regression.groups import Groups

_EDGES = (0, 2, 5, 10, 20, 35, 50, 65, 80, 90, 95, 98, 100)  # percentiles of a number; rules often change at its ends
# The chance that noise gives a subgroup of one, two or three conditions. It can only make a verdict inconclusive.
_FALSE_ALARMS = (0.1, 0.02, 0.02)
_LARGEST_SHARE = 2 / 3  # of the rows. A larger subgroup only mirrors the rows that it leaves out
_STARTS, _MOST_COLUMNS = 3, 16  # the best columns, which a subgroup starts from and grows by. They bound the cost


class _Bins(NamedTuple):
    """One column's bins, and the conditions that can be put on them."""

    codes: np.ndarray  # of each row
    spans: np.ndarray  # (conditions, 2): the first bin of each, and the bin after its last
    names: list[str]

    @classmethod
    def of(cls, column: Column) -> Self:
        """Return a condition for each level of a category, or for each bin and each end of a number."""
        if column.levels is not None:
            spans = np.arange(len(column.levels))[:, None] + [0, 1]
            return cls(column.values.astype(np.int32), spans, [f"{column.name}={level}" for level in column.levels])
        last, ranges = len(_EDGES) - 1, itertools.combinations(range(len(_EDGES)), 2)
        spans = np.array([(low, high) for low, high in ranges if low == 0 or high in (low + 1, last)])
        names = [f"{column.name} in its percentiles {_EDGES[low]} to {_EDGES[high]}" for low, high in spans]
        return cls(np.digitize(column.values, np.percentile(column.values, _EDGES[1:-1])).astype(np.int8), spans, names)


class _Condition(NamedTuple):
    score: float  # the z-score of the subgroup that it completes
    bins: _Bins
    span: int  # its place in the bins' spans and names


def _mask(conditions: Sequence[_Condition]) -> np.ndarray:
    """Return whether all the conditions hold, for each row."""
    ends = ((bins.codes, *bins.spans[span]) for _, bins, span in conditions)
    return np.all([(low <= codes) & (codes < high) for codes, low, high in ends], axis=0)


class Residuals(NamedTuple):
    """The centred residuals, given Y, of X's events and of the indicators of Z's groups."""

    events: np.ndarray
    groups: np.ndarray
    design_effect: float  # the factor by which units or time raise the variance of a sum of their products

    def sums(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return Σ e g, Σ e² g², Σ g² and the number of rows, for each event e and group g."""
        events, groups = self.events[rows], self.groups[rows]
        sums = events.T @ groups, (events**2).T @ groups**2, (groups**2).sum(axis=0), len(events)
        return np.array(np.broadcast_arrays(*sums))


class _Search(NamedTuple):
    residuals: Residuals
    totals: np.ndarray  # their `sums` over all rows
    allowance: float  # a gap scores only by how far it exceeds the average one plus this

    def _scores(self, sums: np.ndarray) -> np.ndarray:
        """Return the largest z-score of a gap in each subgroup, from its `sums`."""
        (products, squares, overlap, rows), totals = sums.swapaxes(0, 1), self.totals
        excess = np.abs(products) - (np.abs(totals[0]) / (totals[2] + 1e-300) + self.allowance) * overlap
        shares = rows / totals[3]
        # A few rows can all be alike by chance, so the scatter of all rows is a floor.
        variance = np.maximum(squares, totals[1] * shares) * (1 - shares) * self.residuals.design_effect + 1e-300
        return np.where((shares > 0) & (shares < _LARGEST_SHARE), excess / np.sqrt(variance), -np.inf).max(axis=(1, 2))

    def ranked(self, columns: Sequence[_Bins], others: Sequence[_Condition] = ()) -> list[_Condition]:
        """Return each column's best condition to add to the `others`, the best first."""
        rows = np.flatnonzero(_mask(others)) if others else np.arange(len(self.residuals.events))
        found = []
        for bins in columns:
            groups, sums = Groups(bins.codes[rows]), np.zeros((bins.spans.max() + 1, *self.totals.shape))
            for code, own in enumerate(np.split(rows[groups.order], groups.starts[1:])):
                sums[code + 1] = self.residuals.sums(own)
            sums = sums.cumsum(axis=0)
            scores = self._scores(sums[bins.spans[:, 1]] - sums[bins.spans[:, 0]])
            found.append(_Condition(scores.max(), bins, int(scores.argmax())))
        return sorted(found, key=lambda condition: -condition.score)

    def subgroups(self, columns: Sequence[_Bins]) -> Iterator[list[_Condition]]:
        """Yield the conditions of each subgroup on the way from the best single ones. The last has its score."""
        singles = self.ranked(columns)
        columns = [condition.bins for condition in singles[:_MOST_COLUMNS]]
        for start in singles[:_STARTS]:
            yield (conditions := [start])
            for _ in _FALSE_ALARMS[1:]:
                # The first condition is chosen again, on the rows that the new one leaves.
                kept = [*conditions[1:], self.ranked(columns, conditions)[0]]
                yield (conditions := [*kept, self.ranked(columns, kept)[0]])


def scan(columns: Sequence[Column], residuals: Residuals, margin: float) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the rows' mask of each subgroup whose gap is significantly larger than the average."""
    bins, totals = list(map(_Bins.of, columns)), residuals.sums(slice(None))
    bin_count = float(sum(own.spans.max() for own in bins))
    # The second search looks past a small gap on many rows, which would outscore a large one on few.
    for allowance in (0.0, margin):
        least = 0.0
        for conditions in _Search(residuals, totals, allowance).subgroups(bins):
            choices = totals[0].size * bin_count ** len(conditions) / math.factorial(len(conditions))
            # This is the logarithm of Bonferroni's bound over its limit. Each further subgroup has to lower it.
            bound = scipy.special.log_ndtr(-conditions[-1].score) + np.log(choices / _FALSE_ALARMS[len(conditions) - 1])
            if bound < least:
                least, names = bound, {condition.bins.names[condition.span] for condition in conditions}
                yield " and ".join(sorted(names)), _mask(conditions)
