"""Features of X (or Z), less their mean given Y.

A first regression, in `noise.py`, removes the mean of X's numbers. Features are taken of what is left, and of X's
categories. A second regression removes the features' own mean given Y.

Nothing here sees the other side, so no choice can depend on the association that is being tested.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import LazyRows, joined_columns, matmul
from ci_measures.core.scales import centre_and_scale, normal_scores, rescaled
from ci_measures.core.variables import Variable
from ci_measures.core.whitening import Whitening
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.base import Regression
from ci_measures.regression.smoother import Smoother
from ci_measures.residuals import checks, undersmoothing
from ci_measures.residuals.features import bumps, has_atom, indicator_count, indicators, shape_features
from ci_measures.residuals.noise import Noise, of_numbers
from ci_measures.residuals.selection import Selection
from ci_measures.residuals.whitening import locations_then_shapes

_SHAPE_WEIGHT = 0.6  # in the effect size, so that for normal data it stays near the partial correlation
LEADING_LOCATIONS, _LEADING_SHAPES = 4, 2
_RESOLVED_COLUMNS, _MOST_BUMPS = 4, 64  # the shapes of four columns still hold each one's square
_NO_VARIANCE = 1e-10
# A direction with this share of the mean variance keeps about half its weight.
_LOCATION_SOFTNESS, _SHAPE_SOFTNESS = 0.5, 1.0
_WEAKEST = 1e-3  # of that variance; a weaker direction is round-off or the fit's own error


class FeatureFit(NamedTuple):
    """The regression of the whitened features, without undersmoothing, on the rows that chose its kernel."""

    rows: np.ndarray  # sorted
    y: Variable  # warped
    smoother: Smoother
    targets: np.ndarray
    index_weights: int  # of a link. They were fitted to the targets, but the smoother takes them as given

    def along(self, direction: np.ndarray) -> Self:
        """Return the fit of one combination of the features."""
        return self._replace(targets=self.targets @ direction[:, None])


@dataclasses.dataclass(frozen=True)
class Residuals:
    """Whitened residual features: `location` columns that are nearly linear, then columns for shape."""

    values: np.ndarray
    location: int
    smoother: Smoother | None  # None where there are so many rows that no row has leverage
    regression: Regression
    degenerate: bool
    approximations: tuple[str, ...] = ()
    events: np.ndarray | None = None  # for one discrete column, the rows without its commonest value
    expected: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0)))  # of the first features
    feature_fit: FeatureFit | None = None  # None if the side is exactly a function of Y
    raw: np.ndarray | None = None  # the residuals of further targets, in their own units
    # With those, each number's residuals on the scale that it was fitted on, such as its logarithm's.
    by_number: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def leading(self) -> list[int] | slice:
        """Few features of each kind, so that a change of shape along Y is not lost among many."""
        stop = min(self.location + _LEADING_SHAPES, self.values.shape[1])
        if self.location <= LEADING_LOCATIONS:
            return slice(stop)  # which copies nothing
        return [*range(LEADING_LOCATIONS), *range(self.location, stop)]

    def columns(self, kind: str) -> list[int] | slice:
        """Return the columns of the "location", "shape" or "leading" features."""
        if kind == "leading":
            return self.leading
        return slice(self.location) if kind == "location" else slice(self.location, None)

    def has(self, kind: str) -> bool:
        return self.values[:1, self.columns(kind)].size > 0

    @functools.cached_property
    def order(self) -> tuple[bool, float, float]:
        """The side with noise and the simpler regression is flipped. The tie-break ignores which is called X."""
        degrees = self.regression.degrees_of_freedom or 0.0
        return self.degenerate, round(degrees / self.regression.rows, 9), sum(np.abs(v).sum() for v in self.values.T)

    def for_effect(self) -> LazyRows:
        weights = np.where(np.arange(self.values.shape[1]) < self.location, 1, _SHAPE_WEIGHT)
        return LazyRows(lambda rows: self.values[rows] * weights, self.values.shape)


def _features(noise: Noise, discrete: Variable) -> tuple[np.ndarray, int]:
    """Return the location features followed by the shape features, and the number of the former."""
    is_label = np.array(discrete.categorical, bool)
    scores = [normal_scores(column)[:, None] for column in discrete.values.T[~is_label]]
    labels = list(map(indicators, discrete.values.T[is_label]))
    numbers = noise.values.shape[1] + len(scores)
    widths = [1] * numbers + [part.shape[1] for part in labels]
    locations = joined_columns([noise.values, *scores, *labels])
    if noise.fit is None and discrete.categorical == (True,):  # one category's indicators say all there is to say
        return locations, sum(widths)
    unresolved = min(numbers, _MOST_BUMPS) if numbers > _RESOLVED_COLUMNS else 0
    shapes = shape_features(locations, widths), bumps(locations[:, :unresolved])
    return joined_columns([locations, *shapes, *noise.waves]), sum(widths)


def _unexplained(fit: Fit, columns: slice = slice(None)) -> np.ndarray:
    return (fit.left_out[:, columns] ** 2).mean(axis=0) / fit.targets[:, columns].var(axis=0).clip(1e-12)


def _events(column: np.ndarray) -> np.ndarray:
    values, counts = np.unique(column, return_counts=True)
    return np.flatnonzero(column != values[counts.argmax()])


def _approximations(variable: Variable, selection: Selection, has_leverage: bool) -> Iterator[str]:
    if not selection.is_whole:
        chosen, n = len(selection.rows), len(selection.covariates)
        yield f"the kernel on Y was chosen on {chosen:,} rows, then fitted on all {n:,}"
    for name, codes, is_label in zip(variable.names, variable.values.T, variable.categorical, strict=True):
        if is_label and 1 < (count := indicator_count(codes)) <= codes.max():
            yield f"the levels of {name} share {count} random features, which costs some power"
    if not has_leverage:
        yield "leverage is not corrected for: it is the degrees of freedom over the rows"


def _soft_whitening(softness: float, moments: np.ndarray) -> np.ndarray:
    half = softness * np.trace(moments) / len(moments)
    whitening = Whitening.fit(moments, 0.0, floor=_WEAKEST * max(half, 1e-12))
    return whitening.softened(half / whitening.variances.max(initial=1e-12))


def _feature_fit(
    fit: Fit, y_names: tuple[str, ...], rows: np.ndarray, means: np.ndarray, whitening: np.ndarray
) -> FeatureFit:
    """Return the fit of the whitened features, with the `means` that the first regression removed put back.

    Levels are undersmoothed here too. Their error vanishes with more rows, and would pass for a slow learning curve.
    """
    smoother = learned.with_looser_levels(fit, undersmoothing.FACTORS[0]).smoother
    y = Variable(fit.covariates.values[:, : len(y_names)], fit.covariates.categorical, y_names)
    weights = max((len(term.spec.summed.coefficients) for term in fit.terms if term.spec.summed), default=0)
    return FeatureFit(rows, y, smoother, fit.targets @ whitening + means @ whitening[: means.shape[1]], weights)


def residualize(
    variable: Variable,
    covariates: Covariates,
    y_names: tuple[str, ...],
    raw: np.ndarray | None = None,
    search: bool = True,
    dates: Variable | None = None,
) -> Residuals:
    """Return one side's residuals at all rows, with the kernel chosen on a sample of them.

    `variable` must have no constant column. `raw` are further targets for the same regression. `dates` are those
    of its columns that are dates, in seconds.
    """
    n, selection = len(covariates), Selection.of(covariates)
    is_discrete = np.array(variable.categorical) | [has_atom(column) for column in variable.values.T]
    numbers, discrete = (variable.only(np.flatnonzero(kept)) for kept in (~is_discrete, is_discrete))
    are_steps = all(checks.is_step_function(column, selection.selected) for column in discrete.values[selection.rows].T)
    noise = of_numbers(numbers, selection, search, dates, are_steps)
    first, means, is_determined, continuous = noise.fit, noise.means, noise.is_determined, noise.values.shape[1]
    if first is not None and not continuous and not discrete.names:
        kernel, degrees = learned.describe(first, y_names), first.smoother.degrees_of_freedom
        regression = Regression(variable.names, kernel, n, 1.0, degrees)
        return Residuals(noise.values, 0, None, regression, degenerate=True)
    features, location = _features(noise, discrete)
    names = [*noise.names, *itertools.compress(discrete.names, np.logical_not(discrete.categorical))]
    # Terms that suit a logarithm cannot follow the amount itself, which `raw` holds.
    waves = np.hstack([np.zeros((n, 0)), *noise.rounding, *(() if raw is None else noise.amounts)])
    del noise  # on millions of rows, each copy counts

    fit = learned.learn(selection.selected, np.asfortranarray(features[selection.rows]), start=first, search=search)
    centres, scales = (None, None) if raw is None else centre_and_scale(raw)
    further = waves if raw is None else joined_columns([waves, rescaled(raw, centres, scales)])
    targets = joined_columns([features, further]) if further.size else features
    residuals, smoother, degrees = undersmoothing.residuals(fit, covariates, targets)
    residuals, waves, further = np.hsplit(residuals, np.cumsum([features.shape[1], waves.shape[1]]))
    for part in (residuals, further) if waves.size else ():
        part -= waves @ ridge.solve(waves.T @ waves, 1.0, waves.T @ part)

    first_features = [0, *range(location, min(location + _LEADING_SHAPES, features.shape[1]))]
    expected = np.column_stack([(features[:, i] - residuals[:, i]).astype(np.float32) for i in first_features])
    del features, targets
    unexplained = np.append(_unexplained(first) if first else [], _unexplained(fit, slice(continuous, location)))
    of_locations, of_shapes = (functools.partial(_soft_whitening, s) for s in (_LOCATION_SOFTNESS, _SHAPE_SOFTNESS))
    whitening, whitened_location = locations_then_shapes(residuals, location, of_locations, of_shapes)
    return Residuals(
        matmul(residuals, whitening),
        whitened_location,
        smoother,
        Regression(variable.names, learned.describe(fit, y_names), n, float(1 - unexplained.mean()), degrees),
        degenerate=is_determined or bool((residuals[:, :location].var(axis=0) < _NO_VARIANCE).all()),
        approximations=tuple(_approximations(variable, selection, smoother is not None)),
        events=_events(variable.values[:, 0]) if is_discrete.tolist() == [True] else None,
        expected=expected,
        feature_fit=_feature_fit(fit, y_names, selection.rows, means, whitening),
        raw=None if raw is None else further * scales,
        by_number={} if raw is None else {name: residuals[:, index].copy() for index, name in enumerate(names)},
    )
