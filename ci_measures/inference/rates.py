"""Differences between groups' rates in one class, with confidence bounds.

Each rate has Clopper and Pearson's limits, and two rates' limits add in squares (Newcombe, 1998). That margin of error
is widened by the difference's design effect, which is how units, time, weights and an adjustment for Y enter.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.special

from ci_measures.regression.groups import Groups


class Design(NamedTuple):
    """How the rows of one class were sampled."""

    weights: np.ndarray
    units: Groups | None
    inflation: float  # the variance over what lies within the units

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        return values if self.units is None else self.units.sum(values)


class Event(NamedTuple):
    """Something that happens on some rows, such as a positive decision."""

    name: str
    occurs: np.ndarray
    residual: np.ndarray  # `occurs` less what Y's numbers predict of it, or just `occurs`


def _effective_count(masses: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size for each column of weights."""
    return masses.sum(axis=0) ** 2 / (masses**2).sum(axis=0)


@dataclasses.dataclass(frozen=True)
class Differences:
    """Arrays of three axes hold, for each event, the first group less the second."""

    rates: np.ndarray  # (events, groups)
    counts: np.ndarray  # (events, groups): the independent rows that each rate rests on
    gaps: np.ndarray
    design_effects: np.ndarray
    degrees_of_freedom: np.ndarray  # (groups, groups)

    @classmethod
    def estimate(
        cls, events: Sequence[Event], members: np.ndarray, raw_residuals: np.ndarray | None, design: Design
    ) -> Self:
        """Estimate by least squares on the indicators `members`, or their `raw_residuals` given Y (Robinson, 1988)."""
        masses = members * design.weights[:, None]
        rows, units = _effective_count(masses), _effective_count(design.by_unit(masses))
        if raw_residuals is None:
            regressors, influence = members, masses / masses.sum(axis=0)
        else:  # only differences between groups are identified, and the constant fixes their sum
            regressors = raw_residuals - raw_residuals.mean(axis=1, keepdims=True)
            regressors = regressors - np.average(regressors, axis=0, weights=design.weights)
            weighted = regressors * design.weights[:, None]
            influence = weighted @ np.linalg.inv(regressors.T @ weighted + 1 + 1e-9 * np.eye(len(rows)))
        gaps, variances = [], []
        for event in events:
            levels = event.residual @ influence
            errors = event.residual - regressors @ levels
            terms = design.by_unit(influence * (errors - np.average(errors, weights=design.weights))[:, None])
            covariance = terms.T @ terms
            gaps.append(levels[:, None] - levels)
            variances.append(covariance.diagonal()[:, None] + covariance.diagonal() - 2 * covariance)
        rates = (np.array([event.occurs @ masses for event in events]) / masses.sum(axis=0)).clip(0, 1)
        binomial = np.maximum(rates * (1 - rates), 0.5 / rows) / rows  # at least that of half an event
        fewest = np.minimum(units[:, None], units).clip(2)
        ratios = np.array(variances) / (binomial[:, :, None] + binomial[:, None, :])
        # Where an event never or always occurs, nothing shows that a unit is worth more than one row.
        counts = np.where(np.isclose(rates * (1 - rates), 0), units, rows)
        design_effects = (design.inflation * ratios * fewest / (fewest - 1)).clip(1)
        return cls(rates, counts, np.array(gaps), design_effects, fewest - 1)

    def limits(self, tail: float) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper limits for the gaps, each of which fails with probability `tail`."""
        hits, misses = self.rates * self.counts, (1 - self.rates) * self.counts
        above = scipy.special.betaincinv(hits + 1, misses.clip(1e-9), 1 - tail) - self.rates
        below = self.rates - scipy.special.betaincinv(hits.clip(1e-9), misses + 1, tail)
        student = scipy.special.stdtrit(self.degrees_of_freedom, tail) / scipy.special.ndtri(tail)
        upper = self.gaps + np.hypot(above[:, :, None], below[:, None, :]) * np.sqrt(self.design_effects) * student
        return -upper.mT.clip(-1, 1), upper.clip(-1, 1)
