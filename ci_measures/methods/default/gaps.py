"""Each group's gap in X given Y, in X's units.

The gap is the coefficient of the group's indicator G in X = gap · G + f(Y) + noise, from the residuals of both on Y
(Robinson, 1988). Where the gap changes along Y, it is a mean that counts most where the groups overlap most.
"""

import numpy as np
import scipy.special

from ci_measures.core.variables import Variable
from ci_measures.methods.sample import Sample
from ci_measures.regression.groups import Groups
from ci_measures.residuals.features import LARGE_ENTRIES
from ci_measures.residuals.residualize import Residuals

MOST_TARGETS, MOST_GROUPS = 16, 200  # beyond, a table of gaps is no summary
_LEAST_OVERLAP = 0.4  # the residual sum of squares of a group's indicator given Y; one row has about 1
_COVERAGE = 0.95


def has_two_values(column: np.ndarray) -> bool:
    """Return whether a column has exactly two values. It is then a category, whatever its type."""
    least, most = column.min(), column.max()
    return bool(least < most and ((column == least) | (column == most)).all())


def _widths(variable: Variable) -> list[int]:
    pairs = zip(variable.values.T, variable.categorical, strict=True)
    return [int(column.max()) + 1 if is_label else 1 for column, is_label in pairs]


def grouping(z: Variable) -> Variable:
    """Return the columns that put the rows into groups, as codes."""
    are_labels = np.array(z.categorical)
    kept = np.flatnonzero([label or has_two_values(c) for c, label in zip(z.values.T, are_labels, strict=True)])
    values, _, names = z.only(kept)
    codes = np.where(are_labels[kept], values, values == values.max(axis=0))
    return Variable(codes, (True,) * len(kept), names)


def count(sample: Sample) -> int:
    """Return the number of distinct gaps. A column of two levels has only one."""
    sides = grouping(sample.z.values), sample.x.values
    groups, targets = (sum(1 if width == 2 else width for width in _widths(side)) for side in sides)
    return groups * targets


def are_wanted(sample: Sample) -> bool:
    groups, targets = sum(_widths(grouping(sample.z.values))), sum(_widths(sample.x.values))
    return 0 < groups <= MOST_GROUPS and targets <= MOST_TARGETS and (groups + targets) * sample.rows <= LARGE_ENTRIES


def charged(gaps: np.ndarray, low: np.ndarray, high: np.ndarray, share: float) -> np.ndarray:
    """Return the gaps and their limits, less the `share` that is bias. It may be too large, so the far ends stay."""
    return np.stack([gaps - share * gaps, low - share * gaps.clip(min=0), high - share * gaps.clip(max=0)])


def measure(
    x: Residuals, z: Residuals, members: np.ndarray, groups: Groups | None, inflation: float, intervals: int
) -> np.ndarray:
    """Return the gaps and their two limits, as (3, groups, columns of X); NaN where Y determines a group.

    By Bonferroni's bound, so many `intervals` hold all at once.
    """
    assert x.raw is not None and z.raw is not None
    n, found = len(members), np.full((3, members.shape[1], x.raw.shape[1]), np.nan)
    smoother = None if x.smoother is None or len(x.raw) > n else x.smoother.with_groups(groups)
    # X's regression has absorbed some of a gap, and is applied to the indicator to learn how much.
    weights, remains = (v[:n] if smoother is None else smoother.residuals(v[:n]) for v in (z.raw, members))
    overlaps = np.einsum("ij,ij->j", z.raw[:n], remains)
    sizes = np.abs(x.raw).max(axis=0) + 1e-300  # are divided out, or squares of large values would overflow
    raw = x.raw[:n] / sizes
    noise = raw if smoother is None else smoother.studentized(raw)
    shifts = remains if smoother is None else smoother.studentized(remains)
    by_unit = (lambda values: values) if groups is None else groups.sum
    for group in np.flatnonzero(overlaps > _LEAST_OVERLAP):
        gap, weight = z.raw[:n, group] @ raw / overlaps[group], weights[:, group, None] / overlaps[group]
        errors, shares = noise - shifts[:, group, None] * gap, by_unit(weight**2)[:, 0]
        # A small group's own scatter can be small by chance, so the scatter of all rows is a floor.
        rows_worth = shares.sum() ** 2 / (shares @ shares)
        terms = by_unit(weight * errors)
        own = (terms**2).sum(axis=0) * rows_worth / max(rows_worth - 1, 1)
        variance = inflation * np.maximum(own, shares.sum() * (errors**2).mean(axis=0))
        quantile = scipy.special.stdtrit(max(rows_worth - 1, 2), 1 - (1 - _COVERAGE) / (2 * intervals))
        # A sample that misses a long tail understates both the gap and its variance (Johnson, 1978).
        skew = (2 * quantile**2 + 1) / 6 * (terms**2 * terms).sum(axis=0) / (variance**1.5 + 1e-300)
        reach = np.stack([np.zeros_like(skew), skew.clip(max=0) - quantile, skew.clip(min=0) + quantile])
        found[:, group] = (gap + reach * np.sqrt(variance)) * sizes
    return found
