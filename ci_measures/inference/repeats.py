"""Signs that rows repeat a unit which the caller has not named."""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, fdtrc

from ci_measures.core.arrays import fixed_generator, sample_indices
from ci_measures.core.variables import Variable
from ci_measures.methods.row_order import HARMLESS
from ci_measures.methods.sample import MIN_ROWS
from ci_measures.methods.sorting import FEWEST_UNITS
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.groups import Groups

# Repeated units: enough rows tie in Y, and within a tie a value changes far less often than it is expected to.
_TIED_SHARE, _WITHIN_SHARE, _EXPECTED_CHANGES, _BY_CHANCE, _FEWEST_VALUES = 0.1, 0.25, 15, 1e-6, 10
_COPIED_SHARE = 0.05  # of the rows; fewer copies hardly change the variance
_COMMON_SHARE = 0.05  # a row that is so common, such as one of zeros, is a usual outcome and not one unit
_MOSTLY = 0.8
_EXCESS_TIES, _FOLLOWS = 2.5, 0.6  # real dependence makes so many ties from a correlation of 0.9, which shows in steps
_EXCESS_COPIES = 10  # times the ties that two samples of one table would have
_ROWS_PER_ROOT = 32  # 32 √n rows hold some fifty tied pairs if a twentieth of all rows are copies
_MOST_COPIES = 10  # of the average row
_MEASURED_VALUES = 40  # columns with fewer make cells that unrelated rows share
_OFF_GRID = 2.5  # the usual gap between values over the smallest. On a grid, most gaps are of one step or two
_UNIT_EFFECTS_LEVEL = 0.005  # not smaller, since needless groups cost little power and missed ones cost the level


class Repeats(NamedTuple):
    warning: ValidityWarning
    units: Groups | None  # None where the rows could as well be independent, with a side that is a function of Y


def _row_keys(values: np.ndarray) -> np.ndarray:
    """Return a hash of each row."""
    multipliers = fixed_generator().integers(2**63, size=values.shape[1], dtype=np.uint64) * 2 + 1
    bits = np.ascontiguousarray(values + 0.0).view(np.uint64)
    for _ in range(2):  # twice, or sums of the keys of small integers would collide
        bits = (bits ^ (bits >> np.uint64(29))) * multipliers
    return bits.sum(axis=1)


def _may_tie(values: np.ndarray) -> bool:
    """Return False if a sample shows that too few rows are equal to matter, which spares sorting them all."""
    keys = _row_keys(values[sample_indices(len(values), int(_ROWS_PER_ROOT * len(values) ** 0.5))])
    return not np.diff(np.sort(keys)).all()


def _tied_pairs(keys: np.ndarray) -> int:
    counts = np.unique(keys, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def copies_beyond(variable: Variable, rows: int) -> int:
    """Return how many of the first `rows` come again after them, or 0 if the ties within each part explain that."""
    keys = _row_keys(variable.values)
    first, rest = keys[:rows], keys[rows:]
    within = _tied_pairs(first) + _tied_pairs(rest)
    expected = 2 * within * len(first) * len(rest) / (len(first) ** 2 + len(rest) ** 2)
    return int(np.isin(first, rest).sum()) * (_tied_pairs(keys) - within > _EXCESS_COPIES * (expected + 1))


def _tie_beyond_chance(keys: list[np.ndarray], x: Variable, z: Variable, distinct: np.ndarray) -> bool:
    """Return whether rows tie far more often than with Z shuffled within Y, though Z does not follow X closely."""
    rng = fixed_generator()
    rows, others = (np.lexsort([rng.random(len(keys[2])), keys[2]]) for _ in range(2))
    observed, shuffled = (
        _tied_pairs((keys[0] + keys[2] * np.uint64(5))[rows] + keys[1][r] * np.uint64(3)) for r in (rows, others)
    )
    if observed < _EXCESS_TIES * shuffled + _FEWEST_VALUES:
        return False
    orders = (
        np.lexsort([*x.values[distinct].T, keys[2][distinct]]),
        np.lexsort([rng.random(len(distinct)), keys[2][distinct]]),
    )
    along_x, at_random = (np.abs(np.diff(z.values[distinct[order]], axis=0)).mean(axis=0) for order in orders)
    return bool((along_x >= _FOLLOWS * at_random).all())


def _divided(copies: Groups, sizes: np.ndarray) -> Groups:
    """Return the sets, with any that is larger than all those known `sizes` divided into sets of the usual size."""
    places = np.empty_like(copies.codes)
    places[copies.order] = np.arange(len(places)) - np.repeat(copies.starts, copies.sizes)
    pieces = places // round(sizes @ sizes / sizes.sum()) * (copies.sizes > sizes.max())[copies.codes]
    return Groups.from_labels(copies.codes + len(copies.sizes) * pieces)


def _copies(x: Variable, z: Variable, y: Variable) -> Groups | None:
    """Return the sets of equal rows, or None if chance could have made them."""
    keys = [_row_keys(variable.values) for variable in (x, z, y)]
    whole = keys[0] + keys[1] * np.uint64(3) + keys[2] * np.uint64(5)
    n, distinct = len(whole), np.count_nonzero(np.diff(np.sort(whole))) + 1
    if n - distinct < max(_COPIED_SHARE * n, _FEWEST_VALUES):
        return None
    copies = Groups.from_labels(whole)
    order = copies.firsts
    for own, other in (keys[:2], keys[1::-1]):
        alone = (np.unique((own + keys[2] * np.uint64(5))[order], return_counts=True)[1] == 1).sum()
        mismatch = 1 - ((np.unique(other[order], return_counts=True)[1] / distinct) ** 2).sum()
        _, values, counts = np.unique(own[order], return_inverse=True, return_counts=True)
        if len(counts) > _MOSTLY * distinct and distinct > 2 * _FEWEST_VALUES and alone > _MOSTLY * distinct:
            # Unrelated rows share a value such as 0 or a cap, so only the values of a single set show copying.
            sizes = copies.sizes[counts[values] == 1]
            if (copied := sizes.sum() - len(sizes)) < _COPIED_SHARE * sizes.sum():
                return None
            if mismatch * copied > _FEWEST_VALUES:
                return _divided(copies, sizes)
    is_sparse = distinct > max(n / _MOST_COPIES, 4 * _FEWEST_VALUES)  # unlike a table of counts
    return copies if is_sparse and _tie_beyond_chance(keys, x, z, order) else None


def _repeats_units(variable: Variable, y: Variable) -> bool:
    """Return whether rows with equal Y share their value far more often than rows with the next Y do."""
    if all(y.categorical):
        return False
    rng = fixed_generator()
    key = y.values @ (rng.random(len(y.names)) + 1)
    same_y = np.diff(np.sort(key)) == 0
    if same_y.mean() < _TIED_SHARE or (~same_y).sum() < _FEWEST_VALUES:
        return False
    shuffle = rng.permutation(len(key))
    order = shuffle[np.argsort(key[shuffle])]
    changes = np.count_nonzero(np.diff(variable.values[order], axis=0), axis=1) > 0
    level = np.cumsum(~same_y)[same_y]
    # Each value of Y counts once, as it does among the boundaries.
    within = np.average(changes[same_y], weights=1 / np.bincount(level)[level])
    between = changes[~same_y].mean()
    # With few values of Y, a rare label changes between several of them by chance.
    by_chance = bdtrc(changes[~same_y].sum() - 1, (~same_y).sum(), within) > _BY_CHANCE
    return bool(within < _WITHIN_SHARE * between and between * same_y.sum() > _EXPECTED_CHANGES and not by_chance)


def _marks_units(y: Variable, side: Variable) -> bool:
    """Return whether rows with equal Y are one unit, rather than a cell of a table or a code for the side."""
    numbers = [y.only(np.array([index])) for index in np.flatnonzero(np.logical_not(y.categorical))]
    is_measured = any(len(np.unique(column.values)) >= _MEASURED_VALUES for column in numbers)
    return is_measured and not any(_repeats_units(side, c) for c in numbers if not (c.values % 1).any())


def _copies_or_units(x: Variable, z: Variable, y: Variable) -> Repeats | None:
    copies = _copies(x, z, y)
    rows = slice(None) if copies is None else copies.firsts
    for side in (x, z):
        if _repeats_units(side.take(rows), y.take(rows)):
            units = Groups.from_labels(_row_keys(y.values)) if _marks_units(y.take(rows), side.take(rows)) else None
            return Repeats(ValidityWarning.REPEATED_UNITS, units)
    return None if copies is None else Repeats(ValidityWarning.COPIES, copies)


def with_equal_y(x: Variable, z: Variable, y: Variable) -> Repeats | None:
    """Return the copies of rows, or the units whose rows share Y and a side, if there are any.

    If one row is very common, each of its copies is a unit of its own.
    """
    if not _may_tie(y.values):
        return None
    keys = _row_keys(x.joined(z).joined(y).values)
    distinct, counts = np.unique(keys, return_counts=True)
    is_common = counts > max(_COMMON_SHARE * len(keys), _MOST_COPIES)
    others = np.flatnonzero(keys != distinct[counts.argmax()])
    if is_common.sum() != 1 or len(others) < MIN_ROWS:
        return _copies_or_units(x, z, y)
    found = _copies_or_units(*(variable.take(others) for variable in (x, z, y)))
    if found is None or found.units is None:
        return found
    labels = len(keys) + np.arange(len(keys))
    labels[others] = found.units.codes
    return found._replace(units=Groups.from_labels(labels))


def _has_unit_effects(levels: np.ndarray, ties: Groups, residuals: np.ndarray) -> bool:
    """Return whether the residuals' means at these `levels` scatter about a curve by more than their noise explains.

    Each mean is compared with the line through its two neighbours (Gasser et al., 1986), so a smooth dependence on
    the level does not count.
    """
    kept, sizes = ties.sizes > 1, ties.sizes[:, None]
    means = ties.sum(residuals) / sizes
    noise = (ties.sum((residuals - means[ties.codes]) ** 2)[kept] / (sizes[kept] - 1)).mean(axis=0)
    levels, means, sizes = levels[kept, None], means[kept], sizes[kept]
    after = (levels[1:-1] - levels[:-2]) / (levels[2:] - levels[:-2])
    errors = means[1:-1] - (1 - after) * means[:-2] - after * means[2:]
    variances = 1 / sizes[1:-1] + (1 - after) ** 2 / sizes[:-2] + after**2 / sizes[2:]
    ratio = (errors**2 / variances).mean(axis=0) / (noise + 1e-300)
    # Neighbouring errors overlap, so they have about half as many degrees of freedom as terms.
    tails = fdtrc(len(errors) / 2, len(levels), ratio)
    return bool(((tails < _UNIT_EFFECTS_LEVEL / len(ratio)) & (ratio > HARMLESS)).any())


def with_equal_z(z: Variable, x_residuals: np.ndarray) -> Repeats | None:
    """Return the units that a column of Z marks, as a property of each unit does after a join.

    Its values repeat though they lie on no grid, as codes and rounded numbers would, and the rows with one value have
    similar residuals of X. X marks none, since a model's scores repeat wherever unrelated rows share its inputs.
    """
    for column in z.values.T[np.logical_not(z.categorical)]:
        if not _may_tie(column[:, None]):
            continue
        levels, codes = np.unique(column, return_inverse=True)
        ties, gaps = Groups(codes), np.diff(levels)
        # A value that most rows share, such as 0, leaves few units' worth.
        units = min(np.count_nonzero(ties.sizes > 1), len(codes) ** 2 / (ties.sizes @ ties.sizes))
        is_candidate = units >= FEWEST_UNITS and np.median(gaps) > _OFF_GRID * gaps.min()
        if is_candidate and _has_unit_effects(levels, ties, x_residuals):
            return Repeats(ValidityWarning.REPEATED_UNITS, Groups.from_labels(codes))
    return None
