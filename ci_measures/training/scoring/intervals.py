"""95% intervals for means and rates. The rows have weights, and may be dependent within a unit such as a patient."""

import numpy as np
import scipy.special

_UPPER_TAIL = 0.975


def _unit_sums(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    return np.bincount(np.unique(units, return_inverse=True)[1], values)


def _effective_count(weights: np.ndarray) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights))


def _effective_counts(units: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the effective numbers of units and of rows."""
    mean_weights = _unit_sums(weights, units) / _unit_sums(np.ones(len(units)), units)
    return _effective_count(mean_weights), _effective_count(weights)


def standard_error(values: np.ndarray, units: np.ndarray, weights: np.ndarray) -> float:
    """Return the standard error of the mean, by the jackknife over units. With one unit it is infinite."""
    sums, sizes = (_unit_sums(weights * v, units) for v in (values - np.average(values, weights=weights), 1.0))
    sums, sizes = sums[sizes > 0], sizes[sizes > 0]
    if len(sums) < 2:
        return np.inf
    return float(np.sqrt((len(sums) - 1) * np.var(sums / (sizes.sum() - sizes))))


def of_loss(losses: np.ndarray, units: np.ndarray, weights: np.ndarray) -> list[float] | None:
    """Return an interval for the mean loss. Losses are skewed, so it is symmetric on a log scale."""
    mean, error = float(np.average(losses, weights=weights)), standard_error(losses, units, weights)
    if not np.isfinite(error):
        return None
    quantile = scipy.special.stdtrit(max(_effective_counts(units, weights)[0] - 1, 1), _UPPER_TAIL)
    factor = float(np.exp(quantile * error / (mean or 1)))
    return [mean / factor, mean * factor]


def of_rate(events: np.ndarray, units: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return Wilson's interval at the effective sample size (Korn and Graubard, 1998)."""
    rate, error = float(np.average(events, weights=weights)), standard_error(events.astype(float), units, weights)
    normal, (unit_count, row_count) = float(scipy.special.ndtri(_UPPER_TAIL)), _effective_counts(units, weights)
    rows = min(unit_count, row_count)
    if 1 < unit_count < row_count and 0 < rate < 1:  # otherwise nothing shows that a unit is worth more than a row
        widening = (scipy.special.stdtrit(unit_count - 1, _UPPER_TAIL) / normal) ** 2
        rows = float(np.clip(rate * (1 - rate) / (widening * error**2 + 1e-300), unit_count, row_count))
    centre = (rate + normal**2 / (2 * rows)) / (1 + normal**2 / rows)
    half = normal * (rate * (1 - rate) / rows + normal**2 / (4 * rows**2)) ** 0.5 / (1 + normal**2 / rows)
    return [min(max(centre - half, 0.0), rate), max(min(centre + half, 1.0), rate)]
