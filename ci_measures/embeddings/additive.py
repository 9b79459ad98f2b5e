"""A kernel on Y that is a weighted sum of terms, and the ridge regression on its features.

A term acts on a few *axes*. An axis is a column of the covariates, or a learned projection of them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg import lapack

from ci_measures._arrays import Array, matmul, namespace
from ci_measures._pytree import pytree, static
from ci_measures.embeddings.covariates import Covariates
from ci_measures.embeddings.ridge import Smoother
from ci_measures.features import Landmarks, inverse_of_lower, pivoted_cholesky
from ci_measures.kernels import Constant, Delta, Gaussian, Kernel, Linear

_MAX_SIGNAL = 1e12  # rows · weight, beyond which float64 cannot tell the ridge from zero
_USEFUL_DEGREES = 0.1


class Spec(NamedTuple):
    """Which term: "constant", "linear", "product", "step", or "smooth": a Gaussian, times a delta on categories."""

    kind: str
    axes: tuple[int, ...] = ()
    width: float = 1.0
    stretch: tuple[float, ...] = ()  # per numeric axis, a factor on the width
    threshold: float = 0.0  # where a step is


@pytree
class _Step(Kernel):
    """1 between two rows that are both above the threshold."""

    threshold: Array

    def gram(self, a: Array, b: Array) -> Array:
        return ((a > self.threshold) & (b > self.threshold).T).astype(a.dtype)


@dataclasses.dataclass(frozen=True)
class Term:
    spec: Spec
    features: Landmarks
    values: np.ndarray  # the features of the rows being fitted
    weight: float  # the term's prior variance, in units of the noise
    floor: float  # a term with a floor is never dropped
    precise: bool


def _features(spec: Spec, labels: list[int], rows: np.ndarray, precise: bool) -> tuple[Landmarks, np.ndarray]:
    """The map of a term's own coordinates. On several axes it gets a budget of landmarks, not a tolerance."""
    n, axes = rows.shape
    if spec.kind == "constant":
        return Landmarks(Constant(), rows[:1], np.ones((1, 1)), 0.0), np.ones((n, 1))
    if spec.kind == "linear":  # its own features, which no outlier can make ill-conditioned
        return Landmarks(Linear(), np.eye(axes), np.eye(axes), 0.0), rows
    if spec.kind == "product":
        features = Landmarks(Linear().on(0) * Linear().on(1), np.ones((1, 2)), np.ones((1, 1)), 0.0)
        return features, features(rows)
    if spec.kind == "step":
        features = Landmarks(_Step(spec.threshold), np.full((1, 1), spec.threshold + 1), np.ones((1, 1)), 0.0)
        return features, features(rows)
    numbers = [axis for axis in range(axes) if axis not in labels]
    if not numbers:
        return pivoted_cholesky(Delta(), rows, 1e-9, 1024)
    kernel: Kernel = Gaussian(spec.width * np.array(spec.stretch or [1.0]))
    if labels:
        kernel = kernel.on(numbers) * Delta().on(labels)
    fineness = max(np.sqrt(axes) / spec.width, 0.6) * (1.5 if precise or labels else 1.0)
    budget = 300 if axes == 1 else int(min(500, 20 * axes * fineness * (n / 400) ** 0.3))
    return pivoted_cholesky(kernel, rows, 1e-9 if precise else 1e-4, budget)


def make_term(
    spec: Spec, covariates: Covariates, coordinates: np.ndarray, precise: bool, weight: float = 0.1, floor: float = 0.0
) -> Term:
    """`precise` spends more features on the term, for when the noise is small or the rows are many."""
    labels = [index for index, axis in enumerate(spec.axes) if covariates.is_category(axis)]
    compute = functools.partial(_features, spec, labels, coordinates[:, spec.axes], precise)
    key = spec._replace(axes=()), precise
    features, values = compute() if spec.kind == "step" else covariates.remember(key, spec.axes, compute)
    return Term(spec, features, values, weight, floor, precise)


def with_projections(values: Array, directions: Array) -> Array:
    """The coordinates of rows along every axis."""
    return namespace(values).concatenate([values, matmul(values, directions)], axis=1)


@pytree
class Basis:
    """The features of every term, side by side, as a function of the covariates."""

    directions: Array
    maps: tuple[Landmarks, ...]
    axes: tuple[tuple[int, ...], ...] = static()

    @classmethod
    def of(cls, directions: np.ndarray, terms: Sequence[Term]) -> Self:
        return cls(directions, tuple(term.features for term in terms), tuple(term.spec.axes for term in terms))

    def _inputs(self, values: Array) -> list[Array]:
        coordinates = with_projections(values, self.directions)
        return [coordinates[:, np.array(axes, int)] for axes in self.axes]

    def __call__(self, values: Array) -> Array:
        parts = [features(rows) for features, rows in zip(self.maps, self._inputs(values), strict=True)]
        return namespace(values).concatenate(parts, axis=1)

    def split(self, coefficients: Array) -> list[Array]:
        return namespace(coefficients).split(coefficients, np.cumsum([m.rank for m in self.maps])[:-1])

    def times(self, values: Array, coefficients: Array) -> Array:
        parts = zip(self.maps, self._inputs(values), self.split(coefficients), strict=True)
        return sum(features.times(rows, weights) for features, rows, weights in parts)


class Moments(NamedTuple):
    """All that a ridge regression needs to know of features Φ and targets T."""

    gram: Array  # ΦᵀΦ
    cross: Array  # ΦᵀT
    energy: Array  # the diagonal of TᵀT
    rows: Any

    @classmethod
    def of(cls, features: Array, targets: Array) -> Self:
        gram, cross = matmul(features.T, features), matmul(features.T, targets)
        return cls(gram, cross, (targets**2).sum(axis=0), len(targets))


def inverse_root(gram: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """B with B Bᵀ = (gram + diag(1 / prior))⁻¹."""
    scale = np.sqrt(prior)
    for jitter in (1e-14, 1e-11, 1e-8):
        matrix = gram * np.outer(scale, scale)
        np.fill_diagonal(matrix, 1 + matrix.diagonal() * (1 + jitter))
        triangle, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        if not failed:
            return inverse_of_lower(triangle).T * scale[:, None]
    raise ValueError("the regression on the conditioning columns is numerically singular")


def balance(
    moments: Moments, terms: Sequence[Term], design_effect: float = 1.0, iterations: int = 6
) -> tuple[np.ndarray, np.ndarray]:
    """Each term's weight and degrees of freedom, by MacKay's fixed point for the marginal likelihood."""
    ranks = np.array([term.features.rank for term in terms])
    starts = np.cumsum(ranks) - ranks
    gram, cross, energy, n = (part / design_effect for part in moments)
    weights, floors = np.array([(term.weight, term.floor) for term in terms]).T
    ceilings = _MAX_SIGNAL / np.maximum(np.maximum.reduceat(gram.diagonal(), starts), 1e-12)
    for _ in range(iterations):
        weights = np.minimum(np.maximum(weights, np.maximum(floors, 1e-9 / n)), ceilings)
        prior = np.repeat(weights, ranks)
        root = inverse_root(gram, prior)
        projected = root.T @ cross
        squares = (root @ projected) ** 2
        degrees = np.add.reduceat(1 - np.einsum("ij,ij->i", root, root) / prior, starts)
        noise = np.maximum(energy - (projected**2).sum(axis=0), 1e-14 * energy + 1e-300) / n
        updated = np.add.reduceat((squares / noise).mean(axis=1), starts) / np.maximum(degrees, 1e-9)
        updated = np.minimum(np.maximum(updated, floors), ceilings)
        settled = (np.abs(np.log(updated / weights + 1e-12)) < 0.25) | (degrees < 0.02) & (updated < weights)
        weights = np.maximum(updated, 1e-9 / n)
        if settled.all():
            break
    return weights, degrees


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

    @classmethod
    def of(
        cls,
        covariates: Covariates,
        directions: np.ndarray,
        terms: Sequence[Term],
        targets: np.ndarray,
        design_effect: float = 1.0,
    ) -> Self:
        """Learn the weights, drop the terms that get none, and solve."""
        features = np.hstack([term.values for term in terms])
        moments = Moments.of(features, targets)
        weights, degrees = balance(moments, terms, design_effect)
        kept = [term.floor > 0 or used > _USEFUL_DEGREES for term, used in zip(terms, degrees, strict=True)]
        ranks = [term.features.rank for term in terms]
        prior = np.repeat(weights, ranks) / design_effect
        columns = np.flatnonzero(np.repeat(kept, ranks))
        root = inverse_root(moments.gram[np.ix_(columns, columns)], prior[columns])
        smoother = Smoother((features if all(kept) else features[:, columns]) @ root, covariates.groups)
        weighted = (dataclasses.replace(t, weight=w) for t, w, k in zip(terms, weights, kept, strict=True) if k)
        projected = smoother.root.T @ targets
        residuals = targets - smoother.root @ projected
        return cls(covariates, directions, tuple(weighted), targets, smoother, root @ projected, residuals)

    @functools.cached_property
    def basis(self) -> Basis:
        return Basis.of(self.directions, self.terms)

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        return with_projections(self.covariates.values, self.directions)

    @functools.cached_property
    def left_out(self) -> np.ndarray:
        return self.smoother.left_out(self.residuals)

    @functools.cached_property
    def error(self) -> float:
        """The logarithm of the leave-out error, averaged over the targets.

        The power 1.5 keeps the few rows at the edge of Y, which must be extrapolated to, from deciding.
        """
        return float(np.log((np.abs(self.left_out) ** 1.5).mean(axis=0) + 1e-30).mean() / 0.75)

    @functools.cached_property
    def unit_residuals(self) -> np.ndarray:
        return self.residuals / np.sqrt((self.residuals**2).mean(axis=0) + 1e-300)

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
        return any(term.precise for term in self.terms) or bool(unexplained.min() / len(self.targets) < 1e-4)

    @property
    def axes(self) -> list[int]:
        """The warped columns and the projections."""
        first = self.covariates.values.shape[1]
        return [*range(self.covariates.columns), *range(first, first + self.directions.shape[1])]

    def slopes(self, axis: int, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The derivative of the fit along one axis, with the other axes held."""
        here = self.coordinates[rows]
        there = here + 1e-3 * (np.arange(here.shape[1]) == axis)
        change = np.zeros((len(here), self.targets.shape[1]))
        for term, coefficients in zip(self.terms, self.basis.split(self.coefficients), strict=True):
            if axis in term.spec.axes and term.spec.kind != "step":
                change += term.features.times(there[:, term.spec.axes], coefficients)
                change -= term.values[rows] @ coefficients
        return change / 1e-3
