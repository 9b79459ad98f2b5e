"""The default test's two regressions, with any help from a user's regressor."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ci_measures.core.scales import standardize
from ci_measures.core.variables import Variable
from ci_measures.methods.default import conditions
from ci_measures.methods.regressions import SideRegression
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.learned import Search
from ci_measures.regression.smoother import principal_components
from ci_measures.residuals.residualize import LEADING_LOCATIONS, Residuals, residualize
from ci_measures.system import sharding
from ci_measures.system.threads import concurrently

_SIDE_BY_SIDE_ROWS = 250_000  # more keep the cores busy by themselves, and two regressions would double the memory
_LARGEST_TARGET = 20  # robust deviations; least squares cannot recover from a wild value
_OFFERED_PREDICTIONS = 4  # principal components; each is one more column for the learner to search
# Of the leave-out error without them. Rough predictions can displace the learner's finer terms, and leave a bias.
_CLEARLY_BETTER = 0.9
_SAME_CUTOFF = 0.7  # a correlation of two steps, which fits of one cut-off seldom miss even on noisy labels


class Condition(NamedTuple):
    """What the default test needs of Y, which sides with the same Y can share."""

    covariates: Covariates
    names: tuple[str, ...]

    @classmethod
    def from_side(cls, side: Side) -> Self:
        y = side.y.varying()
        return cls(Covariates.from_columns(y.values, y.categorical, side.groups), y.names)

    def residualize(self, side: Side, raw: np.ndarray | None = None, search: Search = Search.FULL) -> Residuals:
        return residualize(side.values.varying(), self.covariates, self.names, raw, search, side.dates)


def scaled_targets(side: Side) -> np.ndarray:
    return standardize(side.values.varying().with_indicators()).clip(-_LARGEST_TARGET, _LARGEST_TARGET)


def with_predictions_in_y(side: Side, predictions: np.ndarray, source: str) -> Side:
    """Return the side with predictions of it as further columns of Y, for its learner to use or ignore."""
    offered = principal_components(predictions, _OFFERED_PREDICTIONS)
    names = tuple(f"{source}[{i}]" for i in range(offered.shape[1]))
    return dataclasses.replace(side, y=side.y.joined(Variable(offered, (False,) * len(names), names)))


def _with_predictions(side: Side, regressor: Any, rng: np.random.Generator) -> Side:
    """Return the side with the regressor's cross-fitted predictions as further columns of Y."""
    targets = scaled_targets(side)
    predictions = targets - SideRegression(side, targets, regressor).cross_fitted(np.arange(len(targets)), rng)
    return with_predictions_in_y(side, predictions, type(regressor).__name__)


def _share_a_cutoff(found: Sequence[Residuals], rows: int) -> bool:
    """Return whether the two sides have cut-offs that divide the tested rows alike.

    A cut-off is fitted to the rows beside it, and so hides their dependence. That price is worth paying only where both
    sides jump, since smooth fits would share their error there.
    """
    x, z = (side.cutoffs[:rows] - side.cutoffs[:rows].mean(axis=0) for side in found)
    return bool((np.abs(x.T @ z) > _SAME_CUTOFF * np.outer(*(np.linalg.norm(v, axis=0) for v in (x, z)))).any())


def both_residuals(
    sample: Sample,
    progress: Callable[[str], object] = str,
    regressor: Any = None,
    seed: int = 0,
    raw: tuple[Any, Any] = (None, None),
    condition: Callable[[Side], Condition] = Condition.from_side,
    regress: Callable[[Condition, Side, np.ndarray | None, Search], Residuals] = Condition.residualize,
) -> tuple[Residuals, Residuals, Covariates]:
    """Return the residuals of X and of Z, and the covariates of the tested rows.

    `raw` holds, for each side, any columns whose residuals are also wanted in their own units, for the groups' gaps.
    """
    units = sample.groups if sample.timeline is None else None
    y = conditions.widened(sample.x.take(slice(sample.rows)))
    shared, rng, found = condition(Side(sample.y, y, units)), np.random.default_rng(seed), []
    sides = list(zip(conditions.for_regressions(sample, y), raw, strict=True))
    jobs = []
    for side, own_raw in sides:
        given = shared if not sample.has_extras(side) and side.groups is units else condition(side)
        jobs.append(functools.partial(regress, given, side, own_raw))
    # Devices must be sent their work in one order.
    rows = max(len(side.y.values) for side, _ in sides)
    in_turn = sharding.uses_devices(rows) or rows > _SIDE_BY_SIDE_ROWS or not shared.covariates.is_worth_threading
    progress("regressing X on Y")
    for residuals in (map if in_turn else concurrently)(lambda job: job(Search.FULL), jobs):
        found.append(residuals)
        if len(found) == 1:
            progress("regressing Z on Y")
    search = Search.FULL if _share_a_cutoff(found, sample.rows) else Search.WITHOUT_CUTOFFS
    for index, (side, own_raw) in enumerate(sides):
        if found[index].cutoffs.size and search is not Search.FULL:
            found[index] = jobs[index](search)
        residuals = found[index]
        if regressor is not None and sample.y.names and not residuals.degenerate:
            widened = _with_predictions(side, regressor, rng)
            helped = regress(condition(widened), widened, own_raw, search)
            if 1 - helped.regression.r_squared < _CLEARLY_BETTER * (1 - residuals.regression.r_squared):
                found[index] = helped
    return found[0], found[1], shared.covariates


def leading_pairs(x: Residuals, z: Residuals, rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the two sides' leading locations, and their leading shapes."""
    parts = [np.hsplit(side.values[:rows, side.leading], [min(side.location, LEADING_LOCATIONS)]) for side in (x, z)]
    return list(zip(*parts, strict=True))
