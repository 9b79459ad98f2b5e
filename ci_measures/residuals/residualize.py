"""Features of X (or Z), less their mean given Y.

Nothing here sees the other side, so no choice can depend on the association that is being tested.

X is independent of Z given Y exactly when X − m(Y) is, for any function m. So a first regression removes the
location of X, and the features are taken of what is left: they then resolve X at the scale of its noise,
however small. A second regression removes the features' own conditional mean.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, LazyRows, joined_columns, matmul
from ci_measures.core.scales import centre_and_scale, normal_scores, rescaled, robust_scale, standardize
from ci_measures.core.variables import Variable
from ci_measures.features import weighted_sum
from ci_measures.regression import design
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit, Moments, gram_of, term_weights
from ci_measures.regression.additive.terms import Basis, in_design_order, polynomial
from ci_measures.regression.base import Regression
from ci_measures.regression.smoother import Smoother
from ci_measures.residuals import checks
from ci_measures.residuals.features import (
    FAR,
    bounded_noise,
    calendar_waves,
    has_atom,
    indicator_count,
    indicators,
    shape_features,
)
from ci_measures.residuals.selection import selection_rows
from ci_measures.residuals.whitening import locations_then_shapes
from ci_measures.system import sharding

_UNDERSMOOTHING = (10.0, 3.0, 1.0)  # bias, unlike noise, does not average out of the statistic
_MOST_SATURATION = 0.25  # degrees of freedom per row, beyond which undersmoothing would leave too little residual
_LEVERAGE_UNITS, _LEVERAGE_ENTRIES = 50_000, 60_000_000  # beyond, leverage is negligible and its array large
_WILD_NOISE = 3.0  # times a column's own robust deviation. So large an error comes from many wild values
_EVEN_LOG_VARIANCE = 1.7  # of log |noise|. It is 1.23 for normal noise, and at most 1.65 for most with heavy tails
_EVEN, _LOUD = 2.0, 0.9  # noise within this factor of that quantile of its scales is left as it is
_SMALLEST_NOISE = 1e-5  # robust deviations, so that round-off is not magnified
_LARGEST_FLOOR = 1e4  # of a term's weight, so that all rows can overrule what a sample suggested
_SHAPE_WEIGHT = 0.6  # in the effect size, so that for normal data it stays near the partial correlation
LEADING_LOCATIONS, _LEADING_SHAPES = 4, 2
_NO_VARIANCE = 1e-10


class FeatureFit(NamedTuple):
    """The regression of the whitened features, without undersmoothing, on the rows that chose its kernel."""

    rows: np.ndarray  # sorted
    y: Variable  # warped
    smoother: Smoother
    targets: np.ndarray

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


def _moments(basis: Basis, rows: Array, targets: Array) -> Moments:
    return Moments.from_rows(basis.design(rows), targets)


def _less_fit(fit: tuple[Basis, Array], rows: Array, targets: Array) -> Array:
    return targets - weighted_sum(fit, rows)


def _remove_location(
    values: np.ndarray, covariates: Covariates, selection: Covariates, rows: np.ndarray, search: bool
) -> tuple[Fit, np.ndarray]:
    fit = learned.learn(selection, values[rows], limit=learned.limit_by_deviation, search=search)
    if (is_wild := fit.noise > _WILD_NOISE).any():
        clipped = np.where(is_wild, values[rows].clip(-FAR, FAR), values[rows])
        other = learned.learn(selection, clipped, limit=learned.limit_by_median, search=search)
        fit = min(fit, other, key=lambda found: np.median(np.abs(found.residuals[:, is_wild])))
    if len(rows) < len(values):
        return fit, sharding.map_over_rows(_less_fit, (fit.basis, fit.coefficients), covariates.values, values)
    return fit, fit.smoother.studentized(fit.residuals) + values - fit.targets


def _fitted(fit: Fit, covariates: Covariates, outputs: slice = slice(None)) -> np.ndarray:
    """Return the fit's predictions at all rows."""
    if fit.covariates is covariates:
        return (fit.targets - fit.residuals)[:, outputs]
    return sharding.map_over_rows(weighted_sum, (fit.basis, fit.coefficients[:, outputs]), covariates.values)


def _evened(noise: np.ndarray, covariates: Covariates, selection: Covariates, rows: np.ndarray) -> np.ndarray:
    """Return the noise, magnified where Y makes it far smaller than elsewhere, as hourly pay is beside annual pay."""
    logs = np.log(np.abs(noise[rows]) / robust_scale(noise) + _SMALLEST_NOISE)
    if not covariates.columns or not (is_uneven := logs.var(axis=0) > _EVEN_LOG_VARIANCE).any():
        return noise
    log_scales = _fitted(learned.first_fit(selection, logs[:, is_uneven]), covariates)
    noise[:, is_uneven] *= np.exp((np.quantile(log_scales, _LOUD, axis=0) - log_scales - np.log(_EVEN)).clip(0))
    return noise


def _link_features(fit: Fit, covariates: Covariates, location: int) -> np.ndarray:
    """Return curves in the fitted means, for categories whose effects add on another scale, as in a logistic model."""
    if covariates.columns < 2 or not any(covariates.categorical):
        return np.zeros((len(covariates), 0))
    means = bounded_noise(_fitted(fit, covariates, slice(min(location, LEADING_LOCATIONS))))
    return np.hstack([polynomial(means, degree) for degree in (2, 3)])


def _undersmoothed(fit: Fit, covariates: Covariates, features: np.ndarray) -> tuple[np.ndarray, Smoother | None, float]:
    """Return all rows' residuals, the smoother and its degrees of freedom. Only the fit's own targets tune it."""
    n, whole, fitted = len(features), len(fit.covariates) == len(features), fit.targets.shape[1]
    units = n if covariates.groups is None else len(covariates.groups.sizes)
    terms = in_design_order(learned.with_reserve(fit, finer=1 if whole else 2))
    terms = [
        dataclasses.replace(term, floor=term.weight if whole else min(term.weight, _LARGEST_FLOOR)) for term in terms
    ]
    basis = Basis.from_terms(fit.directions, terms)
    ranks = [term.features.rank for term in terms]
    held = None
    if whole:
        held = design.side_by_side([term.values for term in terms])
        moments = Moments.with_gram(gram_of(terms, held, fit), held, features)
    elif units <= _LEVERAGE_UNITS and n * sum(ranks) <= _LEVERAGE_ENTRIES:
        held = basis.design(covariates.values)
        moments = Moments.from_rows(held, features)
    else:
        moments = sharding.sum_over_rows(_moments, basis, covariates.values, features)
    design_effect = 1 + (fit.design_effect - 1) * n / len(fit.covariates)  # groups are larger than in a sample
    own = moments._replace(cross=moments.cross[:, :fitted], energy=moments.energy[:fitted])
    weights = np.array([term.weight for term in terms]) if whole else term_weights(own, terms, design_effect)[0]
    for factor in _UNDERSMOOTHING:
        ridges = ridge.with_floor(design_effect / factor / np.repeat(weights, ranks), moments.gram.diagonal())
        root = design.inverse_root(moments.gram, ridges, design.level_count(terms[0].values))
        degrees = float(len(ridges) - ridges @ design.squared_row_norms(root))
        if degrees <= _MOST_SATURATION * n / design_effect:
            break
    if held is None:
        solution = basis, root @ (root.T @ moments.cross)
        return sharding.map_over_rows(_less_fit, solution, covariates.values, features), None, degrees
    smoother = Smoother(design.times_triangle(held, root), covariates.groups)
    return smoother.residuals(features), smoother, degrees


def _unexplained(fit: Fit, columns: slice = slice(None)) -> np.ndarray:
    return (fit.left_out[:, columns] ** 2).mean(axis=0) / fit.targets[:, columns].var(axis=0).clip(1e-12)


def _events(column: np.ndarray) -> np.ndarray:
    values, counts = np.unique(column, return_counts=True)
    return np.flatnonzero(column != values[counts.argmax()])


def _waves(dates: Variable, names: np.ndarray, noise: np.ndarray) -> list[np.ndarray]:
    """Return the calendar waves of each date that is among the `names` of the columns of `noise`."""
    noises, columns = dict(zip(names, noise.T, strict=True)), zip(dates.names, dates.values.T, strict=True)
    return [calendar_waves(seconds, noises[name]) for name, seconds in columns if name in noises]


def _feature_fit(
    fit: Fit, y_names: tuple[str, ...], rows: np.ndarray, means: np.ndarray, whitening: np.ndarray
) -> FeatureFit:
    """Return the fit of the whitened features, with the `means` that the first regression removed put back.

    Levels are undersmoothed here too. Their error vanishes with more rows, and would pass for a slow learning curve.
    """
    smoother = learned.with_looser_levels(fit, _UNDERSMOOTHING[0]).smoother
    y = Variable(fit.covariates.values[:, : len(y_names)], fit.covariates.categorical, y_names)
    return FeatureFit(rows, y, smoother, fit.targets @ whitening + means @ whitening[: means.shape[1]])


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
    n, values, rows = len(covariates), variable.values, selection_rows(covariates)
    selection = covariates.take(rows)
    is_label = np.array(variable.categorical)
    is_discrete = is_label | [has_atom(column) for column in values.T]
    determined = [checks.is_step_function(column[rows], selection) for column in values.T[is_discrete]]

    first, noise, unexplained, means = None, np.zeros((n, 0)), np.zeros(0), np.zeros((len(rows), 0))
    waves = []
    if not is_discrete.all():
        numbers = standardize(values[:, ~is_discrete])
        first, noise = _remove_location(numbers, covariates, selection, rows, search)
        exact, unexplained = checks.is_function_of_y(first, numbers[rows]), _unexplained(first)
        determined += exact.tolist()
        del numbers  # on millions of rows, each copy counts
        if checks.is_round_off(noise).all() and not is_discrete.any():
            kernel, degrees = learned.describe(first, y_names), first.smoother.degrees_of_freedom
            return Residuals(
                noise[:, :0], 0, None, Regression(variable.names, kernel, n, 1.0, degrees), degenerate=True
            )
        waves = [] if dates is None else _waves(dates, np.array(variable.names)[~is_discrete], noise)
        # Beside a column with noise, one that seems a function of Y would only add the errors of its fit.
        is_noisy = ~(checks.is_round_off(noise) if all(determined) else exact)
        means = ((first.targets - first.residuals) / robust_scale(noise))[:, is_noisy]
        noise = bounded_noise(_evened(noise[:, is_noisy], covariates, selection, rows))
        means *= robust_scale(noise)
    scores = [normal_scores(column)[:, None] for column in values.T[is_discrete & ~is_label]]
    labels = list(map(indicators, values.T[is_label]))
    widths = [1] * (noise.shape[1] + len(scores)) + [part.shape[1] for part in labels]
    features = joined_columns([noise, *scores, *labels])
    continuous, location = noise.shape[1], features.shape[1]
    del noise, scores, labels
    if variable.categorical != (True,):  # one category's indicators say all there is to say
        features = joined_columns([features, shape_features(features, widths), *waves])

    fit = learned.learn(selection, np.asfortranarray(features[rows]), start=first, search=search)
    centres, scales = (None, None) if raw is None else centre_and_scale(raw)
    links = _link_features(first or fit, covariates, location)
    parts = [features, links] if raw is None else [features, links, rescaled(raw, centres, scales)]
    targets = features if raw is None and not links.size else joined_columns(parts)
    residuals, smoother, degrees = _undersmoothed(fit, covariates, targets)
    residuals, links, further = np.hsplit(residuals, np.cumsum([features.shape[1], links.shape[1]]))
    if links.size:
        residuals = residuals - links @ ridge.solve(links.T @ links, 1.0, links.T @ residuals)
    first_features = [0, *range(location, min(location + _LEADING_SHAPES, features.shape[1]))]
    r_squared = 1 - np.append(unexplained, _unexplained(fit, slice(continuous, location))).mean()
    approximations = []
    if len(rows) < n:
        approximations.append(f"the kernel on Y was chosen on {len(rows):,} rows, then fitted on all {n:,}")
    for name, codes in zip(np.array(variable.names)[is_label], values.T[is_label], strict=True):
        if 1 < (count := indicator_count(codes)) <= codes.max():
            approximations.append(f"the levels of {name} share {count} random features, which costs some power")
    if smoother is None:
        approximations.append("leverage is not corrected for: it is the degrees of freedom over the rows")
    expected = np.column_stack([(features[:, i] - residuals[:, i]).astype(np.float32) for i in first_features])
    del features, targets, parts
    whitening, whitened_location = locations_then_shapes(residuals, location)
    return Residuals(
        matmul(residuals, whitening),
        whitened_location,
        smoother,
        Regression(variable.names, learned.describe(fit, y_names), n, float(r_squared), degrees),
        degenerate=all(determined) or bool((residuals[:, :location].var(axis=0) < _NO_VARIANCE).all()),
        approximations=tuple(approximations),
        events=_events(values[:, 0]) if is_discrete.tolist() == [True] else None,
        expected=expected,
        feature_fit=_feature_fit(fit, y_names, rows, means, whitening),
        raw=None if raw is None else further * scales,
    )
