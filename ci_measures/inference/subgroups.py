"""A scan for the rows of Y on which a gap between Z's groups is larger than its average.

A subgroup is where up to three conditions hold, each on a column of its own. Conditions are added greedily. There are
many more narrow ranges than wide ones to choose from, so a narrow one needs more evidence (Dümbgen and Spokoiny, 2001).
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
import scipy.special

from ci_measures.data.tables.columns import Column

_MOST_CONDITIONS = 3
_FALSE_ALARMS = 0.05  # about the chance that noise gives a subgroup of some size. It only makes a verdict inconclusive
_BINS = 200  # of a number, by rank. A value that fills one, as a code or a round amount may, has a bin to itself
_WIDTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96)  # of the ranges between a number's ends, in bins
_OFFSETS = 4  # a range of some width starts at so many places within that width
# On noise, the ranges at a number's ends act like so many independent tests, and the others like so many tilings.
_END_CHOICES, _TILINGS = 40, 25
_LARGEST_SHARE = 2 / 3  # of the rows. A larger subgroup only mirrors the rows that it leaves out
_STARTS, _MOST_COLUMNS = 3, 16  # the best columns, which a subgroup starts from and grows by. They bound the cost


class _Bins(NamedTuple):
    """One column's bins, and the ranges of them that a condition may choose."""

    column: Column
    codes: np.ndarray  # of each row
    ranges: np.ndarray  # (2, ranges): the first bin of each, and the bin after its last
    log_choices: np.ndarray  # for each range, of the number of independent ones that are like it

    @classmethod
    def of(cls, column: Column) -> Self:
        _, codes, counts = np.unique(column.values, return_inverse=True, return_counts=True)
        if column.levels is not None:
            ranges = np.arange(len(counts)) + np.array([[0], [1]])
            return cls(column, codes.astype(np.int16), ranges, np.full(len(counts), np.log(len(counts))))
        ranks = (counts.cumsum() - counts) * _BINS // len(codes)
        is_alone = (counts * _BINS >= len(codes)) | (len(counts) <= _BINS)
        bins = np.append(0, ((np.diff(ranks) > 0) | is_alone[1:] | is_alone[:-1]).cumsum())
        count, shares = bins[-1] + 1, np.append(0, np.bincount(bins, counts).cumsum()) / len(codes)
        low, high = np.triu_indices(count + 1, 1)
        is_end, width = (low == 0) | (high == count), high - low
        kept = is_end | (width == 1) | (np.isin(width, _WIDTHS) & (low % (width // _OFFSETS).clip(1) == 0))
        choices = np.where(is_end, _END_CHOICES, _TILINGS / (shares[high] - shares[low])).clip(max=kept.sum())
        return cls(column, bins[codes].astype(np.int16), np.stack([low, high])[:, kept], np.log(choices[kept]))


class _Condition(NamedTuple):
    bins: _Bins
    place: int  # among the bins' ranges
    evidence: float  # −log p of the subgroup that it completes, less the `log_choices` of all its conditions

    def holds(self) -> np.ndarray:
        low, high = self.bins.ranges[:, self.place]
        return (low <= self.bins.codes) & (self.bins.codes < high)

    def __str__(self) -> str:
        column, values = self.bins.column, self.bins.column.values[self.holds()]
        low, high = column.text(values.min()), column.text(values.max())
        return f"{column.name}={low}" if low == high else f"{column.name} from {low} to {high}"


def _mask(conditions: Sequence[_Condition]) -> np.ndarray:
    return np.all([condition.holds() for condition in conditions], axis=0)


def _terms(events: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return each row's e g and e² g² for all events e, and then its g² and 1."""
    products = events * group[:, None]
    return np.column_stack([products, products**2, group**2, np.ones(len(group))])


class Search(NamedTuple):
    """The centred residuals, given Y, of X's events and of the indicators of Z's groups."""

    events: np.ndarray
    groups: np.ndarray
    design_effect: float  # the factor by which units or time raise the variance of a sum of their products

    def _scores(self, sums: np.ndarray, totals: np.ndarray, allowance: float) -> np.ndarray:
        """Return, for each subgroup's `sums` of `_terms`, the z-score of a gap above the average plus an allowance."""
        parts = np.cumsum([self.events.shape[1], self.events.shape[1], 1])
        (products, squares, overlap, rows), whole = np.hsplit(sums, parts), np.split(totals, parts)
        excess, shares = abs(products) - (abs(whole[0]) / (whole[2] + 1e-300) + allowance) * overlap, rows / whole[3]
        # A few rows can all be alike by chance, so the scatter of all rows is a floor.
        variance = np.maximum(squares, whole[1] * shares) * (1 - shares) * self.design_effect + 1e-300
        return np.where((shares > 0) & (shares < _LARGEST_SHARE), excess / np.sqrt(variance), -np.inf).max(axis=1)

    def _ranked(
        self, columns: Sequence[_Bins], others: Sequence[_Condition], totals: np.ndarray, allowance: float
    ) -> list[_Condition]:
        """Return each further column's best condition to add to the `others`, the best first."""
        rows = np.flatnonzero(_mask(others)) if others else np.arange(len(self.events))
        columns = [bins for bins in columns if all(bins is not other.bins for other in others)]
        events, ones, starts = self.events[rows], np.ones(len(rows)), np.arange(len(rows) + 1)
        scores = [np.full(len(bins.log_choices), -np.inf) for bins in columns]
        for group, own_totals in zip(self.groups.T, totals, strict=False):
            terms = _terms(events, group[rows])
            for bins, best in zip(columns, scores, strict=True):
                members = scipy.sparse.csc_array(
                    (ones, bins.codes[rows] + 1, starts), (bins.ranges.max() + 1, len(rows))
                )
                low, high = (members @ terms).cumsum(axis=0)[bins.ranges]
                np.maximum(best, self._scores(high - low, own_totals, allowance), out=best)
        spent, found = sum(other.bins.log_choices[other.place] for other in others), []
        for bins, best in zip(columns, scores, strict=True):
            evidence = -scipy.special.log_ndtr(-best) - bins.log_choices - spent
            found.append(
                _Condition(bins, place := int(np.where(best > 0, evidence, -np.inf).argmax()), evidence[place])
            )
        return sorted(found, key=lambda condition: -condition.evidence)

    def _paths(self, columns: Sequence[_Bins], totals: np.ndarray, allowance: float) -> Iterator[list[_Condition]]:
        """Yield the conditions of each subgroup on the way from the best single ones. The last has its evidence."""
        singles = self._ranked(columns, [], totals, allowance)
        columns = [condition.bins for condition in singles[:_MOST_COLUMNS]]
        for start in singles[:_STARTS]:
            yield (conditions := [start])
            for _ in range(1, min(_MOST_CONDITIONS, len(columns))):
                # The first condition is chosen again, on the rows that the new one leaves.
                kept = [*conditions[1:], self._ranked(columns, conditions, totals, allowance)[0]]
                yield (conditions := [*kept, self._ranked(columns, kept, totals, allowance)[0]])

    def subgroups(self, columns: Sequence[Column], margin: float) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name and the rows' mask of each subgroup whose gap is significantly larger than the average."""
        bins = [_Bins.of(column) for column in columns if np.ptp(column.values) > 0]
        # The gaps of two groups mirror each other.
        groups = self.groups.T[: 1 if self.groups.shape[1] == 2 else None]
        totals = np.array([_terms(self.events, group).sum(axis=0) for group in groups])
        # The second search looks past a small gap on many rows, which would outscore a large one on few.
        for allowance in (0.0, margin):
            best = 0.0
            for conditions in self._paths(bins, totals, allowance):
                choices = self.events.shape[1] * self.groups.shape[1] * math.comb(len(bins), len(conditions))
                evidence = conditions[-1].evidence - math.log(choices / _FALSE_ALARMS)
                if evidence > best:
                    best = evidence
                    yield " and ".join(sorted(map(str, conditions))), _mask(conditions)
