"""The size of a dependence, and its interval."""

import math
from typing import Any

import numpy as np
import scipy.special

from ci_measures.core.arrays import LazyRows, lazy_products, sample_indices, squared_lengths
from ci_measures.features import row_blocks
from ci_measures.methods import nulls
from ci_measures.methods.report import Effect
from ci_measures.regression.groups import Groups
from ci_measures.regression.smoother import principal_components
from ci_measures.system.threads import in_threads

_UPPER_TAIL = 0.975
_Y_WEIGHT = 0.7  # of a dependence that changes along Y, beside one that does not
_BOUND_QUANTILE = 0.95  # the rows at the edge of Y, where both regressions err together, lie beyond it
_UNSEEN_ROWS = 3  # the rule of three: an event that is expected so often fails to occur 5% of the time
_TIED_SHARE = 0.5  # of a row's product with itself: rows that a fit ties together differ in their weights along Y
_COMPONENTS = 16  # as many as the default test has
_NORM_ROWS, _VARIANCE_UNITS = 8192, 192  # a mean over their pairs is good to a few percent


def leading(residuals: np.ndarray) -> np.ndarray:
    """Return a published test's residuals, few enough to measure, at unit scale, and bounded so that no row decides."""
    norms = np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-300
    bound = np.quantile(norms, _BOUND_QUANTILE)
    values = principal_components(residuals * np.minimum(1, bound / norms), _COMPONENTS)
    return values / (values.std() + 1e-300)


def _normalizing_factor(values: Any, rows: int) -> float:
    sample = values[sample_indices(rows, _NORM_ROWS) if rows > _NORM_ROWS else slice(rows)]
    squares = ((sample.T @ sample) ** 2).sum() - (squared_lengths(sample) ** 2).sum()
    return float(max(squares / (len(sample) * (len(sample) - 1)), 1e-12) ** -0.25)


def _scaled(values: Any, rows: int, factor: float) -> LazyRows:
    return LazyRows(lambda some: values[some] * factor, (rows, values.shape[1]))


def _with_constant(weights: np.ndarray) -> np.ndarray:
    joined = np.ones((*weights.shape[:-1], 1 + weights.shape[-1]), order="F")
    np.multiply(weights, _Y_WEIGHT, out=joined[..., 1:])
    return joined


def _root(squared: float) -> float:
    return float(np.sqrt(np.clip(squared, 0, 1)))


def _by_unit(factors: nulls.Factors, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Return the squared length of each unit's summed terms, and the Gram matrix of a sample of those sums."""
    lengths, sample, seen, stride = [], [], 0, -(-len(groups.sizes) // _VARIANCE_UNITS)
    for terms in nulls.unit_terms([factors], groups):  # from the smallest units to the largest
        lengths.append(squared_lengths(terms))
        sample.append(terms[-seen % stride :: stride].copy())
        seen += len(terms)
    kept = np.concatenate(sample)
    return np.concatenate(lengths)[np.argsort(np.argsort(groups.sizes, kind="stable"))], kept @ kept.T


def _interval(squared: float, linear_variance: float, null_variance: float, units: float) -> tuple[float, float]:
    """Return the 95% interval. The estimate is like a noncentral chi-square, whose shifted root is nearly normal."""
    linear_variance = max(linear_variance, 1e-12)
    shift = max(null_variance / (4 * linear_variance) - linear_variance / 2, 0)
    centre = np.sqrt(max(squared, 0) + linear_variance + shift)
    half = scipy.special.stdtrit(max(units - 1, 1), _UPPER_TAIL) * np.sqrt(linear_variance)
    # These are (centre ± half)² − shift, written so that a large shift cancels exactly.
    low, high = (max(squared, 0) + linear_variance + step * (2 * centre + step) for step in (-min(half, centre), half))
    return min(_root(low), _root(squared)), _root(high)


def measure(
    x: Any,
    z: Any,
    weights: np.ndarray,
    groups: Groups | None,
    inflation: float = 1.0,
    bias: float = 0.0,
    degrees: float = 0.0,
) -> Effect:
    """Return the root of the unbiased KCI over the norms of the two residual Grams: a kernel partial correlation.

    `inflation` is the factor by which the variance exceeds what lies within `groups`. `bias` is a covariance of `x` and
    `z` that is taken off the size and the lower limit. The upper limit keeps it, in case it was overestimated. The
    same goes for the bias from the `degrees` of freedom that both regressions spent on these rows.
    """
    n = len(weights)
    if not (x.shape[1] and z.shape[1]):
        return Effect(0.0, (0.0, 0.0), np.zeros(n))
    of_x, of_z = _normalizing_factor(x, n), _normalizing_factor(z, n)
    a, b = sorted((_scaled(x, n, of_x), _scaled(z, n, of_z)), key=lambda values: -values.shape[1])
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
    if groups is None:
        units, sample = np.ones(n), sample_indices(n, _VARIANCE_UNITS)
        gram: Any = math.prod(rows @ rows.T.copy() for rows in (a[sample], b[sample], w[sample]))
    else:  # pairs within a unit are left out, as a row's pair with itself is
        units, (within, gram) = groups.sizes.astype(float), _by_unit((a, products), groups)
        own = (within / groups.sizes)[groups.codes]
    pairs = max(n * n - float(units @ units), 1)
    by_row = np.asarray((by_row - own) * n / pairs)
    squared = float(np.mean(by_row))

    # A U-statistic's variance is a constant, plus its true value times four times the variance along the mean.
    apart = ~np.eye(len(gram), dtype=bool)
    null_variance = 2 * (gram[apart] ** 2).mean() * len(units) * (len(units) - 1) / pairs**2 if apart.any() else 1.0
    by_unit = by_row - squared if groups is None else groups.sum(by_row - squared)
    # Noise in many weak directions lengthens the observed mean, and must not dilute the variance along the true one.
    length = min(float(np.sum((total / n) ** 2)), max(squared, 0) + math.sqrt(null_variance / 2))
    linear_variance = (by_unit**2).sum() / (length + 1e-300) / n**2
    low, high = _interval(
        squared, inflation * linear_variance, inflation**2 * null_variance, n**2 / float(units @ units)
    )
    # Rare events that happen never to coincide show no variance, though a few rows more could have had both.
    sample = sample_indices(n, _NORM_ROWS)
    high = max(high, _root((_UNSEEN_ROWS / n) ** 2 * math.prod(squared_lengths(v[sample]).max() for v in (a, b))))
    # A fit ties rows' residuals together alike on both sides. The more features, the more that looks like dependence.
    tied = _TIED_SHARE * np.mean(own) * degrees / pairs if groups is None else 0.0
    size, low = (max(_root(value - tied) - bias * of_x * of_z, 0.0) for value in (squared, low**2))
    return Effect(size, (low, high), by_row)
