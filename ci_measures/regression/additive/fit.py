"""The ridge regression on a sum of terms, and the weights of those terms."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, joined_columns, matmul, row_products, sample_indices, squared_lengths
from ci_measures.regression import design
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.terms import Basis, Term, in_design_order, with_projections
from ci_measures.regression.design import Design
from ci_measures.regression.smoother import Smoother
from ci_measures.system import sharding

_T = TypeVar("_T")
_MAX_SIGNAL, _MIN_SIGNAL = 1e12, 1e-9  # rows · weight, beyond which float64 cannot tell the ridge from zero
_USEFUL_DEGREES, _FADING_DEGREES = 0.1, 0.02  # a term with fewer is dropped; one with far fewer need not settle
_ITERATIONS, _SETTLED = 6, 0.25  # of the weights; a change of a quarter hardly moves the fit
_TANGENT_RIDGE = 1e-6  # the directions' own lengths change no fit
_MOST_LEVERAGE = 0.95  # of what the terms leave of a row; a linear approximation says no more than "nearly all"
_ERROR_POWER = 1.5  # keeps the few rows at the edge of Y, which must be extrapolated to, from deciding
_SLOPE_STEP = 1e-3  # a tenth of the narrowest width
_SLOPE_ROWS = 128
LEAST_UNABSORBED = 0.5  # rows' worth; less is the error of the subtraction
_PRECISE_NOISE = 1e-4  # noise / rows, below which the features must be finer


class Moments(NamedTuple):
    """All that a ridge regression needs to know of features Φ and targets T."""

    gram: Array  # ΦᵀΦ
    cross: Array  # ΦᵀT
    energy: Array  # the diagonal of TᵀT
    rows: Any

    @classmethod
    def from_rows(cls, features: Design, targets: Array) -> Self:
        return cls.with_gram(sharding.large_product(features.T, features), features, targets)

    @classmethod
    def with_gram(cls, gram: Array, features: Design, targets: Array) -> Self:
        return cls(gram, matmul(features.T, targets), (targets**2).sum(axis=0), len(targets))


def term_weights(moments: Moments, terms: Sequence[Term], design_effect: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's weight and degrees of freedom, by MacKay's fixed point for the marginal likelihood."""
    ranks = np.array([term.features.rank for term in terms])
    starts = np.cumsum(ranks) - ranks
    (gram, cross, energy, rows), levels = moments, design.level_count(terms[0].values)
    n = rows / design_effect
    weights, floors = np.array([(term.weight, term.floor) for term in terms]).T
    ceilings = _MAX_SIGNAL / np.maximum(np.maximum.reduceat(gram.diagonal(), starts) / design_effect, 1e-12)
    for _ in range(_ITERATIONS):
        weights = np.minimum(np.maximum(weights, np.maximum(floors, _MIN_SIGNAL / n)), ceilings)
        prior = np.repeat(weights, ranks) / design_effect
        root = design.inverse_root(gram, 1 / prior, levels)
        projected = root.T @ cross
        squares = (root @ projected) ** 2
        degrees = np.add.reduceat(1 - design.squared_row_norms(root) / prior, starts)
        noise = np.maximum(energy - (projected**2).sum(axis=0), 1e-14 * energy + 1e-300) / rows
        updated = np.add.reduceat((squares / noise).mean(axis=1), starts) / np.maximum(degrees, 1e-9)
        updated = np.minimum(np.maximum(updated, floors), ceilings)
        settled = (np.abs(np.log(updated / weights + 1e-12)) < _SETTLED) | (degrees < _FADING_DEGREES) & (
            updated < weights
        )
        weights = np.maximum(updated, _MIN_SIGNAL / n)
        if settled.all():
            break
    return weights, degrees


def gram_of(terms: Sequence[Term], features: Design, earlier: "Fit | None") -> np.ndarray:
    """Return ΦᵀΦ of the terms' `features`, reusing the block of the first terms that `earlier` has too."""
    pairs = zip(terms, earlier.terms if earlier else (), strict=False)
    known = sum(
        new.features.rank for new, _ in itertools.takewhile(lambda pair: pair[0].values is pair[1].values, pairs)
    )
    if earlier is None or 2 * known < features.shape[1]:
        return sharding.large_product(features.T, features)
    levels = design.level_count(features)
    border = sharding.large_product(features.T, (features.dense if levels else features)[:, known - levels :])
    return np.block([[earlier.gram[:known, :known], border[:known]], [border.T]])


@dataclasses.dataclass(frozen=True)
class Fit:
    """A ridge regression of `targets` on weighted terms."""

    covariates: Covariates
    directions: np.ndarray
    terms: tuple[Term, ...]
    targets: np.ndarray
    smoother: Smoother
    coefficients: np.ndarray
    residuals: np.ndarray
    gram: np.ndarray  # of the terms' features, which a refit with further terms starts from
    memo: dict[Hashable, Any]  # work on projections, which refits share
    tuned: tuple[int, ...] = ()  # the directions that were turned to suit these very targets

    @classmethod
    def solve(
        cls,
        covariates: Covariates,
        directions: np.ndarray,
        terms: Sequence[Term],
        targets: np.ndarray,
        design_effect: float = 1.0,
        tuned: tuple[int, ...] = (),
        earlier: "Fit | None" = None,
    ) -> Self:
        """Learn the weights, drop the terms that get none, and solve. An `earlier` fit of these rows saves work."""
        terms = in_design_order(terms)
        features = design.side_by_side([term.values for term in terms])
        moments = Moments.with_gram(gram_of(terms, features, earlier), features, targets)
        weights, degrees = term_weights(moments, terms, design_effect)
        kept = [term.floor > 0 or used > _USEFUL_DEGREES for term, used in zip(terms, degrees, strict=True)]
        ranks = [term.features.rank for term in terms]
        prior = np.repeat(weights, ranks) / design_effect
        columns = np.flatnonzero(np.repeat(kept, ranks))
        terms = [dataclasses.replace(t, weight=w) for t, w, k in zip(terms, weights, kept, strict=True) if k]
        gram = moments.gram
        if not all(kept):
            gram, features = gram[np.ix_(columns, columns)], design.side_by_side([term.values for term in terms])
        root = design.inverse_root(gram, 1 / prior[columns], design.level_count(features))
        smoother = Smoother(design.times_triangle(features, root), covariates.groups)
        projected = smoother.root.T @ targets
        residuals, memo = targets - matmul(smoother.root, projected), earlier.memo if earlier else {}
        solution = smoother, root @ projected, residuals, gram
        return cls(covariates, directions, tuple(terms), targets, *solution, memo, tuned)

    @functools.cached_property
    def basis(self) -> Basis:
        return Basis.from_terms(self.directions, self.terms)

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        return with_projections(self.covariates.values, self.directions)

    def remember(self, key: Hashable, axes: Sequence[int], compute: Callable[[], _T]) -> _T:
        """Return `compute()`, cached as by `Covariates.remember`, and for projections until they change."""
        moving = [axis - len(self.directions) for axis in axes if axis >= len(self.directions)]
        if not moving:
            return self.covariates.remember(key, axes, compute)
        key = key, tuple(axes), self.directions[:, moving].tobytes()
        if key not in self.memo:
            self.memo[key] = compute()
        return self.memo[key]

    def unabsorbed(self, features: np.ndarray) -> np.ndarray:
        """Return the sum of squares of each feature that the fit cannot already follow."""
        absorbed = squared_lengths((self.smoother.root.T @ features).T)
        return (squared_lengths(features.T) - absorbed).clip(LEAST_UNABSORBED)

    def order_along(self, axis: int) -> np.ndarray:
        return self.remember("order", [axis], lambda: self.covariates.order_by(self.coordinates[:, axis]))

    @functools.cached_property
    def left_out(self) -> np.ndarray:
        """The residuals if each row, or group, had been left out of the fit, and of the tuning of its directions."""
        return self.smoother.left_out(self.residuals) / (1 - self._tuning_leverage())

    def _tuning_leverage(self) -> np.ndarray | float:
        """Return the leverage of the fitted directions, each a linear term on the fit's slope times the columns."""
        used = {axis for term in self.terms for axis in term.spec.axes}
        tuned = [index for index in self.tuned if len(self.directions) + index in used]
        if not tuned:
            return 0.0
        slopes = self.slopes([len(self.directions) + index for index in tuned]) / self.noise
        parts = zip(slopes, (self.covariates.values[:, self.directions[:, index] != 0] for index in tuned), strict=True)
        # For each column, its tangent for every output.
        tangents = joined_columns([row_products(columns, slopes) for slopes, columns in parts])
        unabsorbed = self.smoother.residuals(tangents).T.reshape(-1, self.residuals.size)
        gram = unabsorbed @ unabsorbed.T
        inverse = ridge.inverse_root(gram, _TANGENT_RIDGE * np.trace(gram) / len(gram) + 1e-12)
        leverage = squared_lengths(matmul(unabsorbed.T, inverse)).reshape(len(self.noise), -1).T
        left = 1 - self.smoother.leverage[:, None]
        return np.minimum(leverage / left.clip(1e-8), _MOST_LEVERAGE)

    @functools.cached_property
    def error(self) -> float:
        """The logarithm of the leave-out error, averaged over the targets, on the scale of a squared one."""
        return float(np.log((np.abs(self.left_out) ** _ERROR_POWER).mean(axis=0) + 1e-30).mean() * 2 / _ERROR_POWER)

    @functools.cached_property
    def noise(self) -> np.ndarray:
        """The root mean square of each target's residuals."""
        return np.sqrt((self.residuals**2).mean(axis=0) + 1e-300)

    @functools.cached_property
    def unit_residuals(self) -> np.ndarray:
        return self.residuals / self.noise

    @functools.cached_property
    def design_effect(self) -> float:
        groups = self.covariates.groups
        if groups is None:
            return 1.0
        return groups.design_effect(self.left_out / np.sqrt((self.left_out**2).mean(axis=0) + 1e-300))

    @functools.cached_property
    def precise(self) -> bool:
        """Whether the regression is resolved so finely that its features must be too."""
        unexplained = (self.residuals**2).mean(axis=0) / (self.targets.var(axis=0) + 1e-300)
        return any(term.precise for term in self.terms) or bool(unexplained.min() / len(self.targets) < _PRECISE_NOISE)

    @property
    def axes(self) -> list[int]:
        """The warped columns and the projections."""
        first = self.covariates.values.shape[1]
        return [*range(self.covariates.columns), *range(first, first + self.directions.shape[1])]

    def slopes(self, axes: Sequence[int], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the fit's partial derivatives along some axes, as (axes, rows, outputs)."""
        here, places = self.coordinates[rows], {axis: place for place, axis in enumerate(axes)}
        slopes = np.zeros((len(axes), len(here), self.targets.shape[1]))
        for term, coefficients in zip(self.terms, self.basis.split(self.coefficients), strict=True):
            own, moved = np.array(term.spec.axes, int), [axis for axis in term.spec.smooth_axes if axis in places]
            wanted = [places[axis] for axis in moved]
            if moved and term.spec.kind == "linear":
                slopes[wanted] += coefficients[np.isin(own, moved), None]
            elif moved:
                shifts = np.equal.outer(moved, own) & (np.arange(len(own)) >= len(term.spec.conditions))
                there = here[:, own] + _SLOPE_STEP * shifts[:, None]
                values = term.features.weighted_sum(there.reshape(-1, len(own)), coefficients)
                change = values.reshape(len(moved), len(here), -1) - term.values[rows] @ coefficients
                slopes[wanted] += change / _SLOPE_STEP
        return slopes

    @functools.cached_property
    def relevance(self) -> dict[int, float]:
        """Per numeric axis, the root mean square slope of the fit, in units of the noise."""
        covariates, rows = self.covariates, sample_indices(len(self.targets), _SLOPE_ROWS)
        axes = [axis for axis in self.axes if not covariates.is_category(axis)]
        slopes, unwarped = np.split(self.slopes(axes + covariates.unwarped, rows) / self.noise, [len(axes)])
        slopes[: len(unwarped)] += unwarped
        return dict(zip(axes, np.sqrt((slopes**2).mean(axis=(1, 2))).tolist(), strict=True))
