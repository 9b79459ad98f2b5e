"""The covariance that the two regressions' shared error can fake, as rows that are alike in Y show it.

Two rows have independent noises. So X's residual in one covaries with Z's in the other only through a function of Y
that both regressions missed. This needs no learner, and so finds functions whose learning curve is flat.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.special

from ci_measures.core.arrays import sample_indices
from ci_measures.core.variables import Variable
from ci_measures.methods.sample import Sample
from ci_measures.regression.additive.by_level import MOST_LEVELS
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups
from ci_measures.regression.smoother import Smoother


class _Rule(NamedTuple):
    """How the correlation in one kind of pairs is charged."""

    ratio: float  # the shared error over that correlation, while both are small
    false_alarms: float = 0.0025  # the chance that noise is charged, over all such sets of pairs
    allowance: float = 2.0  # standard errors that are not charged, so that a false alarm costs little
    is_apart_in_time: bool = True  # whether rows that are near in time are left unpaired
    is_fitted_together: bool = False  # whether a regression fits each row to its partner, which hides their likeness


_EQUAL = _Rule(1.25)  # rows that are nearly equal in some columns show nearly all of the error along those
_SAME_CODE = _EQUAL._replace(is_apart_in_time=False)  # a file that is sorted by the code passes for a series
_NEAR = _Rule(3.0)  # neighbours in several columns are far apart, and show an eighth to a half
_NEAREST = _NEAR._replace(is_fitted_together=True)
_NEAREST_IN_ONE = _NEAREST._replace(ratio=2.0)  # the nearest in one column show half or more
_ONE_LAG_APART = _Rule(3.0, false_alarms=1e-5)  # the best of about a thousand lags, none of which shows it all
# Two categories often interact, and their cells make only a few sets of pairs, so weak evidence is enough.
_SAME_CELL = _Rule(1.5, false_alarms=0.2, allowance=1.0, is_fitted_together=True)
_LARGEST_RATIO = 8.0
_MOST_COLUMNS = 32  # each is sorted twice
_MOST_LABELS = 6  # each sorts every column again
_FEWEST_LEVELS = 6  # of a label; with fewer, its cells have enough rows to be fitted
_REPEATING = 0.8  # values per row
_NEAREST_SHARE = 0.25  # of the pairs; they still show an error that changes too quickly for the others
_STEEPNESS = 3  # of the step that says on which side of its median a number lies
_STRETCHES = 16  # of time. Rows of the same or adjacent ones may share noise, so they are never paired
_OVERLAP_PAIRS = 1000  # bounds the rows of a hat matrix's root that are held at once
_FEWEST_TICKS, _TICKS_PER_ROW = 50, 4  # of a clock. With more, too few rows are exactly one lag apart
_DIGITS = 5  # counted from the hundredths

_Pairs = tuple[np.ndarray, np.ndarray]
_Smoothers = tuple[Smoother | None, Smoother | None]


def _last_digits(column: np.ndarray) -> np.ndarray:
    """Return the last digits in reverse, so that numbers which end alike are near each other."""
    hundredths = np.rint(100 * np.fmod(column, 10**_DIGITS)).astype(int)
    return np.sum([hundredths // 10**place % 10 / 10**place for place in range(_DIGITS)], axis=0)


def _adjacent(order: np.ndarray) -> _Pairs:
    """Return the pairs of rows that are one or two places apart in this order."""
    return np.append(order[:-1], order[:-2]), np.append(order[1:], order[2:])


def _equal_in(column: np.ndarray, pairs: _Pairs) -> _Pairs:
    kept = column[pairs[0]] == column[pairs[1]]
    return pairs[0][kept], pairs[1][kept]


def _nearest(points: np.ndarray, pairs: _Pairs) -> _Pairs:
    distances = ((points[pairs[0]] - points[pairs[1]]) ** 2).sum(axis=1)
    kept = np.argsort(distances, kind="stable")[: int(_NEAREST_SHARE * len(distances))]
    return pairs[0][kept], pairs[1][kept]


def _along_one_column(y: Variable, covariates: Covariates) -> Iterator[tuple[_Rule, _Pairs]]:
    for column in range(min(covariates.columns, _MOST_COLUMNS)):
        yield _EQUAL, (pairs := _adjacent(covariates.order_along(column)))
        if covariates.levels(column) > _REPEATING * len(covariates):
            yield _NEAREST_IN_ONE, _nearest(covariates.values[:, [column]], pairs)
    for place in np.flatnonzero(np.logical_not(y.categorical))[:_MOST_COLUMNS]:
        yield _EQUAL, _adjacent(covariates.order_by(_last_digits(y.values[:, place])))


def _one_lag_apart(y: Variable, residuals: np.ndarray) -> Iterator[_Pairs]:
    """Yield, for each number on a grid, the pairs at the lag with the largest autocorrelation, as of a year in days."""
    for column in y.values.T[np.flatnonzero(np.logical_not(y.categorical))[:_MOST_COLUMNS]]:
        values, firsts, codes = np.unique(column, return_index=True, return_inverse=True)
        if len(values) < _FEWEST_TICKS or np.ptp(values) > _TICKS_PER_ROW * len(column) * np.diff(values).min():
            continue
        ticks = np.rint((values - values[0]) / np.diff(values).min()).astype(int)[codes]
        sums = np.bincount(ticks, residuals)
        spectra = np.abs(scipy.fft.rfft([sums, sums**2], 2 * len(sums))) ** 2
        products, squares = scipy.fft.irfft(spectra)[:, 1 : len(sums)]
        later = ticks + 1 + np.argmax(products / np.sqrt(squares.clip(1)))
        partners = firsts[np.searchsorted(ticks[firsts], later).clip(max=len(firsts) - 1)]
        rows = np.flatnonzero(ticks[partners] == later)
        yield rows, partners[rows]


def _with_one_code(covariates: Covariates) -> Iterator[_Pairs]:
    """Yield pairs that are equal in a number which repeats, and has too many values to be fitted as codes."""
    for column in range(min(covariates.columns, _MOST_COLUMNS)):
        if MOST_LEVELS < covariates.levels(column) <= _REPEATING * len(covariates):
            yield _equal_in(covariates.values[:, column], _adjacent(covariates.order_along(column)))


def _within_levels(covariates: Covariates) -> Iterator[tuple[_Rule, _Pairs]]:
    """Yield pairs that share one of a column's many levels, and are equal or adjacent in a second column.

    A regression cannot fit such an interaction where its cells have only a row or two each.
    """
    columns = range(min(covariates.columns, _MOST_COLUMNS))
    repeating = [column for column in columns if _FEWEST_LEVELS <= covariates.levels(column) <= MOST_LEVELS]
    for label in sorted(repeating, key=lambda c: (covariates.is_category(c), covariates.levels(c)))[-_MOST_LABELS:]:
        codes = np.unique(covariates.values[:, label], return_inverse=True)[1].astype(np.int16)  # for a radix sort
        for other in (column for column in columns if column != label):
            order = covariates.order_along(other)
            pairs = _equal_in(codes, _adjacent(order[np.argsort(codes[order], kind="stable")]))
            if covariates.levels(other) <= MOST_LEVELS:
                is_cell = covariates.is_category(label) and covariates.is_category(other)
                yield _SAME_CELL if is_cell else _EQUAL, _equal_in(covariates.values[:, other], pairs)
            if not covariates.is_category(other):
                yield _NEAR, pairs


def _in_several_columns(covariates: Covariates) -> Iterator[tuple[_Rule, _Pairs]]:
    """Yield pairs that are equally far from the centre, near each other, or on the same sides of the medians."""
    if len(covariates.numeric) > 1:
        yield _NEAR, _adjacent(covariates.order_by((covariates.values[:, covariates.unwarped] ** 2).sum(axis=1)))
    if len(axes := range(covariates.columns)) > 1:
        values = covariates.values[:, axes]
        sides = np.where(covariates.categorical, values, np.tanh(_STEEPNESS * values))
        for points, pairs in ((values, covariates.all_neighbours), (sides, covariates.neighbours(sides, axes))):
            first, second = np.unique(np.sort(pairs, axis=0), axis=1)
            yield _NEAR, (first, second)
            yield _NEAREST, _nearest(points, (first, second))


def _independent(pairs: _Pairs, sample: Sample, rule: _Rule) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the pairs whose rows have independent noises, and a code that pairs of the same two units share."""
    rows, units = np.array(pairs), sample.groups
    if (timeline := sample.timeline) is not None:
        stretches = timeline.moments.codes * _STRETCHES // len(timeline.moments.sizes)
        units = Groups(stretches, reach=1) if rule.is_apart_in_time else None
        rows = rows[:, np.not_equal(*timeline.series.codes[rows])] if timeline.is_panel else rows
    if units is None:
        return rows, None
    low, high = np.sort(units.codes[rows], axis=0)
    kept = high - low > units.reach
    return rows[:, kept], np.unique((low * sample.rows + high)[kept], return_inverse=True)[1]


def _overlap(smoother: Smoother | None, rows: np.ndarray) -> float:
    """Return about how far a regression lowers the correlation in these pairs, by fitting each row to its partner."""
    if smoother is None or not rows.size:
        return 0.0
    first, second = smoother.root[rows[:, sample_indices(rows.shape[1], _OVERLAP_PAIRS)]]
    return float((first * second).sum(axis=1).mean() / (1 - smoother.leverage.mean()))


def _likeness(
    r: np.ndarray, s: np.ndarray, smoothers: _Smoothers, sample: Sample, weights: np.ndarray, pairs: _Pairs, rule: _Rule
) -> tuple[float, float, float]:
    """Return a z-score for the pairs' likeness, and the correlation in them between the sides and within each side.

    Both correlations are lowered by the allowance. The first is the larger of the plain one and the one under
    `weights`, which magnify an error in a small part of Y. The second is that of the side where it is smaller.
    """
    (rows, codes), allowance = _independent(pairs, sample, rule), rule.allowance
    (r_i, r_j), (s_i, s_j) = r[rows], s[rows]
    overlap = np.mean([_overlap(smoother, rows) for smoother in smoothers]) if rule.is_fitted_together else 0.0

    def mean(products: np.ndarray) -> np.ndarray:
        """Return the mean and its standard error."""
        sums = products if codes is None else np.bincount(codes, products)
        return np.array([sums.sum(), np.linalg.norm(sums)]) / max(len(products), 1)

    alike, error = mean((r_i + s_i) * (r_j + s_j) + overlap * (r_i + s_i) ** 2)
    if alike <= allowance * error:  # far from significant, which spares the rest
        return 0.0, 0.0, 0.0
    crossed = (r_i * s_j + r_j * s_i) / 2 + overlap * r_i * s_i
    between, *within = (mean(products) @ [1, -allowance] for products in (crossed, r_i * r_j, s_i * s_j))
    means, errors = np.reshape([mean(crossed * weight[rows[0]]) for weight in weights.T], (-1, 2)).T
    weighted = np.linalg.norm(means) - np.linalg.norm(errors) - errors.max(initial=0)
    return alike / error, max(between, weighted), min(within)


def excess(
    r: np.ndarray, s: np.ndarray, smoothers: _Smoothers, sample: Sample, covariates: Covariates, weights: np.ndarray
) -> tuple[float, float]:
    """Return the usual and the largest excess in the correlation of the residuals `r` and `s`.

    The largest allows for errors that are unrelated, as those of noisy copies of a row are, but coincide by chance.
    """
    r, s = r / r.std(), s / s.std()
    sets = itertools.chain(
        _along_one_column(sample.y, covariates),
        _in_several_columns(covariates),
        ((_ONE_LAG_APART, pairs) for pairs in _one_lag_apart(sample.y, r + s)),
        ((_SAME_CODE, pairs) for pairs in _with_one_code(covariates)),
        _within_levels(covariates),
    )
    rules, found = zip(*((rule, _likeness(r, s, smoothers, sample, weights, p, rule)) for rule, p in sets), strict=True)
    (scores, *correlations), ratios = np.transpose(found), np.array([rule.ratio for rule in rules])
    is_significant = scores > -scipy.special.ndtri([rule.false_alarms / rules.count(rule) for rule in rules])
    between, within = (is_significant * np.array(correlations)).clip(0, 1)
    # These powers are about the ratio times a small correlation, and stay below 1 for a large one.
    return 1 - ((1 - between) ** ratios).min(), 1 - (1 - within.max()) ** _LARGEST_RATIO
