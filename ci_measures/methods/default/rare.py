"""A test for rare events, whose evidence lies in so few rows that flipping their signs cannot show it.

Each row with an event is compared with the rows that the two regressions find most like it. Under independence the
event could as well have fallen on any of them. Without Y this is close to Fisher's exact test.
"""

import numpy as np
import scipy.optimize
import scipy.special
from scipy.spatial import KDTree

from ci_measures.regression.groups import Groups
from ci_measures.residuals.residualize import Residuals

NULL = "matched draws of the rare events"

_FEW_ROWS = 10  # the signs of so many rows reach p = 0.002 at best
_MATCHES_PER_ROOT_ROW, _MOST_MATCHES = 1.5, 4_000_000
_COLUMNS = 4  # of the other side, each of which takes a share of the level
_DRAWS = 2000  # tilted onto the observed sum, they give any tail to about 5%
_LARGEST_TILT = 30.0  # per deviation; the draws are then all at their largest
_TIE = 1e-9


def _upper_tail(choices: np.ndarray, total: float, rng: np.random.Generator) -> float:
    """Return the chance that one entry from each row sums to `total` or more, by importance sampling."""
    if choices.max(axis=1).sum() < total - _TIE:
        return 0.0

    def excess(tilt: float) -> float:
        return float((scipy.special.softmax(tilt * choices, axis=1) * choices).sum() - total)

    tilt = _LARGEST_TILT
    if excess(tilt) > 0:
        tilt = scipy.optimize.brentq(excess, 0, tilt, rtol=1e-2) if excess(0) < 0 else 0.0
    log_shares = scipy.special.log_softmax(tilt * choices, axis=1)
    places = np.arange(len(choices)) + rng.random((_DRAWS, len(choices)))
    picks = np.searchsorted(np.exp(log_shares).cumsum(), places).clip(max=choices.size - 1)
    log_weights = -(log_shares.ravel()[picks] + np.log(choices.shape[1])).sum(axis=1)
    return float(np.exp(log_weights[choices.ravel()[picks].sum(axis=1) >= total - _TIE]).sum() / _DRAWS)


def _matches(events: np.ndarray, expected: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each event, the rows whose fitted values are nearest to its own, itself included."""
    n, deviations = len(expected), expected.std(axis=0)
    points = expected[:, deviations > 1e-9] / deviations[deviations > 1e-9]
    wanted = int(_MATCHES_PER_ROOT_ROW * np.sqrt(n)) if points.size else n
    points = np.hstack([points, 1e-6 * rng.random((n, 1))])  # ties are broken at random
    return KDTree(points).query(points[events], min(wanted, max(_MOST_MATCHES // len(events), 2)))[1]


def _design_effect(values: np.ndarray, events: np.ndarray, groups: Groups | None) -> float:
    """Return how many events are worth one, where they share units whose rows have like `values`."""
    if groups is None or not (pairs := groups.sizes @ (groups.sizes - 1)):
        return 1.0
    likeness = ((groups.sum(values) ** 2).sum() / (values @ values + 1e-300) - 1) * len(values) / pairs
    counts = np.bincount(groups.codes[events])
    return float(1 + np.clip(likeness, 0, 1) * (counts @ (counts - 1)) / len(events))


def pvalues(
    x: Residuals, z: Residuals, rows: int, groups: Groups | None, rng: np.random.Generator
) -> tuple[float, float] | None:
    """Return the p-value, and the chance of any one placing of the events, which no p-value can be below.

    It is None if no side is a rare event. That choice does not look at their association.
    """
    side, other = sorted((x, z), key=lambda s: (np.inf if s.events is None else len(s.events), s.order))
    if side.events is None or not len(events := side.events[side.events < rows]):
        return None
    values = other.values[:rows, : min(other.location, _COLUMNS)]
    kurtosis = (values**4).mean(axis=0) / ((values**2).mean(axis=0) ** 2 + 1e-300)
    if len(events) >= min(_FEW_ROWS * kurtosis.max(), rows / _FEW_ROWS):
        return None
    matches = _matches(events, np.hstack([side.expected[:rows, :1], other.expected[:rows]], dtype=float), rng)
    by_column = []
    for column in (values / (values.std(axis=0) + 1e-300)).T:
        means = column[matches].mean(axis=1, keepdims=True)
        choices, distance = column[matches] - means, abs(column[events].sum() - means.sum())
        tail = _upper_tail(choices, distance, rng) + _upper_tail(-choices, distance, rng)
        by_column.append(tail ** (1 / _design_effect(column, events, groups)))  # copies multiply −log p
    return min(1.0, min(by_column) * len(by_column)), 1 / scipy.special.comb(rows, len(events))
