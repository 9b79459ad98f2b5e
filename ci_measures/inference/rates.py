"""Differences between groups' rates in one class, with confidence bounds.

Each rate has Clopper and Pearson's limits, and two rates' limits add in squares (Newcombe, 1998). That margin of error
is widened by the difference's design effect, which accounts for units, time, weights and any adjustment for Y.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from ci_measures.regression.groups import Groups


class Sampling(NamedTuple):
    """How the rows of one class were sampled."""

    weights: np.ndarray
    units: Groups | None
    inflation: float  # the factor by which dependence between the units raises a variance

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        return values if self.units is None else self.units.sum(values)


class Event(NamedTuple):
    """Something that happens on some rows, such as a positive decision."""

    name: str
    occurs: np.ndarray
    residual: np.ndarray  # `occurs` minus its prediction from Y's numeric columns, if there are any


def _effective_count(masses: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size for each column of weights."""
    return masses.sum(axis=0) ** 2 / (masses**2).sum(axis=0)


@dataclasses.dataclass(frozen=True)
class Differences:
    """The differences between groups' rates. Entry [e, i, j] is for event e, and for group i minus group j."""

    rates: np.ndarray  # (events, groups)
    counts: np.ndarray  # (events, groups): the independent rows that each rate rests on
    gaps: np.ndarray
    design_effects: np.ndarray
    degrees_of_freedom: np.ndarray  # (groups, groups)

    @classmethod
    def estimate(
        cls, events: Sequence[Event], members: np.ndarray, raw_residuals: np.ndarray | None, sampling: Sampling
    ) -> Self:
        """Return least-squares estimates on the indicators `members`, or their residuals given Y (Robinson, 1988)."""
        masses = members * sampling.weights[:, None]
        rows, units = _effective_count(masses), _effective_count(sampling.by_unit(masses))
        if raw_residuals is None:
            regressors, influence = members, masses / masses.sum(axis=0)
        else:  # only differences between groups are identified, and the constant fixes their sum
            regressors = raw_residuals - raw_residuals.mean(axis=1, keepdims=True)
            regressors = regressors - np.average(regressors, axis=0, weights=sampling.weights)
            weighted = regressors * sampling.weights[:, None]
            influence = weighted @ np.linalg.inv(regressors.T @ weighted + 1 + 1e-9 * np.eye(len(rows)))
        gaps, variances = [], []
        for event in events:
            levels = event.residual @ influence
            errors = event.residual - regressors @ levels
            terms = sampling.by_unit(influence * (errors - np.average(errors, weights=sampling.weights))[:, None])
            covariance = terms.T @ terms
            gaps.append(levels[:, None] - levels)
            variances.append(covariance.diagonal()[:, None] + covariance.diagonal() - 2 * covariance)
        rates = (np.array([event.occurs @ masses for event in events]) / masses.sum(axis=0)).clip(0, 1)
        binomial = np.maximum(rates * (1 - rates), 0.5 / rows) / rows  # at least that of half an event
        fewest = np.minimum(units[:, None], units).clip(2)
        ratios = np.array(variances) / (binomial[:, :, None] + binomial[:, None, :])
        # If an event never or always occurs, a unit's rows may be perfectly correlated, so each unit counts once.
        counts = np.where(np.isclose(rates * (1 - rates), 0), units, rows)
        design_effects = (sampling.inflation * ratios * fewest / (fewest - 1)).clip(1)
        return cls(rates, counts, np.array(gaps), design_effects, fewest - 1)

    def limits(self, tail: float) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper limits for the gaps, each of which fails with probability `tail`."""
        hits, misses = self.rates * self.counts, (1 - self.rates) * self.counts
        above = scipy.special.betaincinv(hits + 1, misses.clip(1e-9), 1 - tail) - self.rates
        below = self.rates - scipy.special.betaincinv(hits.clip(1e-9), misses + 1, tail)
        student = scipy.special.stdtrit(self.degrees_of_freedom, tail) / scipy.special.ndtri(tail)
        upper = self.gaps + np.hypot(above[:, :, None], below[:, None, :]) * np.sqrt(self.design_effects) * student
        return -upper.mT.clip(-1, 1), upper.clip(-1, 1)
