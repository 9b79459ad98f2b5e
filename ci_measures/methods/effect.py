"""The size of a dependence, and its interval."""

import math
from typing import Any

import numpy as np
import scipy.special

from ci_measures._arrays import LazyRows, lazy_products, sample_indices, squared_lengths
from ci_measures._threads import in_threads
from ci_measures.features import row_blocks
from ci_measures.methods import nulls
from ci_measures.methods.report import Effect
from ci_measures.regression.groups import Groups
from ci_measures.regression.smoother import principal_components

_UPPER_TAIL = 0.975
_Y_WEIGHT = 0.7  # of a dependence that changes along Y, beside one that does not
_BOUND_QUANTILE = 0.95  # the rows at the edge of Y, where both regressions err together, lie beyond it
_COMPONENTS = 16  # as many as the default test has
_NORM_ROWS, _VARIANCE_ROWS = 8192, 192  # a mean over their pairs is good to a few percent


def leading(residuals: np.ndarray) -> np.ndarray:
    """A published test's residuals, few enough to measure, at unit scale, and bounded so that no row decides."""
    norms = np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-300
    bound = np.quantile(norms, _BOUND_QUANTILE)
    values = principal_components(residuals * np.minimum(1, bound / norms), _COMPONENTS)
    return values / (values.std() + 1e-300)


def _normalized(values: Any, rows: int) -> LazyRows:
    sample = values[sample_indices(rows, _NORM_ROWS) if rows > _NORM_ROWS else slice(rows)]
    squares = ((sample.T @ sample) ** 2).sum() - (squared_lengths(sample) ** 2).sum()
    scale = max(squares / (len(sample) * (len(sample) - 1)), 1e-12) ** -0.25
    return LazyRows(lambda some: values[some] * scale, (rows, values.shape[1]))


def _with_constant(weights: np.ndarray) -> np.ndarray:
    joined = np.ones((*weights.shape[:-1], 1 + weights.shape[-1]), order="F")
    np.multiply(weights, _Y_WEIGHT, out=joined[..., 1:])
    return joined


def _root(squared: float) -> float:
    return float(np.sqrt(np.clip(squared, 0, 1)))


def measure(x: Any, z: Any, weights: np.ndarray, groups: Groups | None, inflation: float = 1.0) -> Effect:
    """The root of the unbiased KCI over the norms of the two residual Grams: a kernel partial correlation.

    `inflation` is the factor by which the variance exceeds what lies within `groups`.
    """
    n = len(weights)
    if not (x.shape[1] and z.shape[1]):
        return Effect(0.0, (0.0, 0.0), np.zeros(n))
    a, b = sorted((_normalized(x, n), _normalized(z, n)), key=lambda values: -values.shape[1])
    w = LazyRows(lambda rows: _with_constant(weights[rows]), (n, 1 + weights.shape[1]))
    products = lazy_products(b, w)
    blocks = row_blocks(n, products.shape[1])
    total: Any = sum(in_threads(lambda rows: a[rows].T @ products[rows], blocks))

    def against_total_and_itself(rows: slice) -> np.ndarray:
        first, second, third = a[rows], b[rows], w[rows]
        partners = (total.T @ first.T).reshape(b.shape[1], w.shape[1], -1)
        against = np.einsum("ji,ji->i", np.einsum("jki,ki->ji", partners, third.T), second.T)
        return np.stack([against, squared_lengths(first) * squared_lengths(second) * squared_lengths(third)])

    by_row, own = np.hstack(list(in_threads(against_total_and_itself, blocks)))
    pairs, design_effect = n * (n - 1.0), 1.0
    if groups is not None:  # pairs within a unit are left out, as a row's pair with itself is
        chunks = nulls.unit_terms([(a, products)], groups)
        within = np.concatenate([(terms**2).sum(axis=1) for terms in chunks])
        within = within[np.argsort(np.argsort(groups.sizes, kind="stable"))]
        pairs, design_effect = n * n - float((groups.sizes**2).sum()), within.sum() / (own.sum() + 1e-300)
        own = (within / groups.sizes)[groups.codes]
    by_row = np.asarray((by_row - own) * n / pairs)
    squared = float(np.mean(by_row))

    # A U-statistic's variance has a constant part, and a part that grows with the true value θ.
    sample = sample_indices(n, _VARIANCE_ROWS)
    gram: Any = math.prod(rows @ rows.T.copy() for rows in (a[sample], b[sample], w[sample]))
    apart = sample[:, None] != sample if groups is None else groups.codes[sample, None] != groups.codes[sample]
    constant = 2 * (gram[apart] ** 2).mean() * design_effect**2 / pairs if apart.any() else 1.0
    by_unit = by_row - squared if groups is None else groups.sum(by_row - squared)
    slope = 4 * (by_unit**2).sum() / (np.sum((total / n) ** 2) + 1e-300) / n**2
    units = n if groups is None else n**2 / float(groups.sizes @ groups.sizes)  # large units count for fewer
    quantile = scipy.special.stdtrit(max(units - 1, 1), _UPPER_TAIL)
    centre = max(squared, 0) + quantile**2 * inflation * slope / 2
    half = np.sqrt(max(centre**2 - max(squared, 0) ** 2, 0) + (quantile * inflation) ** 2 * constant)
    return Effect(_root(squared), (_root(centre - half), _root(centre + half)), by_row)
