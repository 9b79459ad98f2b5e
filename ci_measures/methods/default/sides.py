"""The default test's two regressions, with any help from a user's regressor."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ci_measures.core.scales import standardize
from ci_measures.core.variables import Variable
from ci_measures.methods.base import Progress
from ci_measures.methods.default import conditions, months, shared_cutoff
from ci_measures.methods.default.pair import Pair
from ci_measures.methods.regressions import SideRegression
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import principal_components
from ci_measures.residuals.residualize import Residuals, residualize
from ci_measures.system import sharding
from ci_measures.system.threads import concurrently

_SIDE_BY_SIDE_ROWS = 250_000  # more keep the cores busy by themselves, and two regressions would double the memory
_LARGEST_TARGET = 20  # robust deviations; least squares cannot recover from a wild value
_OFFERED_PREDICTIONS = 4  # principal components; each is one more column for the learner to search
# Of the leave-out error without them. Rough predictions can displace the learner's finer terms, and leave a bias.
_CLEARLY_BETTER = 0.9
_MOST_SCORES = 3  # with shared cut-offs, as where two rules each add a fee. Each costs a refit

_Raw = tuple[Any, Any]  # for each side, any columns whose residuals are wanted in their own units, for the groups' gaps


class Condition(NamedTuple):
    """What the default test needs of Y, which sides with the same Y can share."""

    covariates: Covariates
    names: tuple[str, ...]

    @classmethod
    def from_side(cls, side: Side) -> Self:
        y = side.y.varying()
        return cls(Covariates.from_columns(y.values, y.categorical, side.groups), y.names)

    def residualize(self, side: Side, raw: np.ndarray | None = None, search: bool = True) -> Residuals:
        return residualize(side.values.varying(), self.covariates, self.names, raw, search, side.dates)


def scaled_targets(side: Side) -> np.ndarray:
    return standardize(side.values.varying().with_indicators()).clip(-_LARGEST_TARGET, _LARGEST_TARGET)


def with_predictions_in_y(side: Side, predictions: np.ndarray, source: str) -> Side:
    """Return the side with predictions of it as further columns of Y, for its learner to use or ignore."""
    offered = principal_components(predictions, _OFFERED_PREDICTIONS)
    names = tuple(f"{source}[{i}]" for i in range(offered.shape[1]))
    return dataclasses.replace(side, y=side.y.joined(Variable(offered, (False,) * len(names), names)))


def _with_column(sample: Sample, name: str, function: Callable[[Variable], np.ndarray], is_label: bool) -> Sample:
    """Return the sample with this function of the rows of Y as a further column of it."""

    def widened(side: Side) -> Side:
        values = function(side.y)
        values = np.unique(values, return_inverse=True)[1].astype(float) if is_label else values
        return dataclasses.replace(side, y=side.y.joined(Variable(values[:, None], (is_label,), (name,))))

    x, z = widened(sample.x), widened(sample.z)
    return dataclasses.replace(sample, x=x, z=z, y=x.y.take(slice(sample.rows)))


def _with_predictions(side: Side, regressor: Any, rng: np.random.Generator) -> Side:
    """Return the side with the regressor's cross-fitted predictions as further columns of Y."""
    targets = scaled_targets(side)
    predictions = targets - SideRegression(side, targets, regressor).cross_fitted(np.arange(len(targets)), rng)
    return with_predictions_in_y(side, predictions, type(regressor).__name__)


class Regressions(NamedTuple):
    """How a Y is prepared, and how a side is regressed on it. Many tests on one table put caches here."""

    condition: Callable[[Side], Condition] = Condition.from_side
    regress: Callable[[Condition, Side, np.ndarray | None], Residuals] = Condition.residualize

    def of_both(self, sample: Sample, raw: _Raw, progress: Progress) -> tuple[list[Side], Pair]:
        """Return X and Z as they were regressed, and their residuals."""
        units = sample.groups if sample.timeline is None else None
        y = conditions.widened(sample.x.take(slice(sample.rows)))
        shared, sides = self.condition(Side(sample.y, y, units)), conditions.for_regressions(sample, y)
        given = [self.condition(s) if sample.has_extras(s) or s.groups is not units else shared for s in sides]
        # Devices must be sent their work in one order.
        rows = max(len(side.y.values) for side in sides)
        in_turn = sharding.uses_devices(rows) or rows > _SIDE_BY_SIDE_ROWS or not shared.covariates.is_worth_threading
        progress("regressing X on Y")
        jobs = list(zip(given, sides, raw, strict=True))
        both = iter((map if in_turn else concurrently)(lambda job: self.regress(*job), jobs))
        x = next(both)
        progress("regressing Z on Y")
        (z,) = both
        return sides, Pair(x, z, shared.covariates)

    def with_help(self, side: Side, raw: np.ndarray | None, own: Residuals, regressor: Any, rng: Any) -> Residuals:
        """Return the side's residuals given the regressor's predictions too, if they beat its `own`."""
        if own.degenerate:
            return own
        widened = _with_predictions(side, regressor, rng)
        helped = self.regress(self.condition(widened), widened, raw)
        return helped if 1 - helped.regression.r_squared < _CLEARLY_BETTER * (1 - own.regression.r_squared) else own


def both_residuals(
    sample: Sample,
    progress: Progress = str,
    regressor: Any = None,
    seed: int = 0,
    raw: _Raw = (None, None),
    regressions: Regressions | None = None,
) -> Pair:
    """Return the residuals of X and of Z, given Y and any months or cut-offs that both follow."""
    regressions, rng, parameters = regressions or Regressions(), np.random.default_rng(seed), 0
    sides, pair = regressions.of_both(sample, raw, progress)
    if in_months := months.find(sample.y, pair):
        sample = _with_column(sample, f"day of the month of {in_months[0]}", in_months[1], is_label=True)
        sides, refitted = regressions.of_both(sample, raw, str)
        pair = refitted._replace(covariates=pair.covariates)
    for index in range(_MOST_SCORES):
        if not (cutoff := shared_cutoff.find(sample, pair)):
            break
        name = f"shared {'score' if cutoff.is_smooth else 'cut-off'}[{index}]"
        sample = _with_column(sample, name, cutoff.column, is_label=not cutoff.is_smooth)
        parameters += 0 if cutoff.is_smooth else cutoff.grades.parameters
        sides, refitted = regressions.of_both(sample, raw, str)
        pair = Pair(refitted.x, refitted.z, pair.covariates, parameters, pair.before_cutoffs or pair)
        if cutoff.is_smooth:
            break
    if regressor is None or not sample.y.names:
        return pair
    x, z = (regressions.with_help(*job, regressor, rng) for job in zip(sides, raw, (pair.x, pair.z), strict=True))
    return pair._replace(x=x, z=z)
