"""A kernel on Y that is a weighted sum of terms.

A term acts on a few *axes*. An axis is a column of the covariates, or a learned projection of them.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ci_measures.core.arrays import Array, Scalar, joined_columns, matmul, namespace
from ci_measures.core.pytree import Module
from ci_measures.features import Landmarks, pivoted_cholesky
from ci_measures.kernels import Constant, Delta, Gaussian, Kernel, Linear
from ci_measures.kernels.base import Diagonal, Entries, Left, Right
from ci_measures.regression import design
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.design import Design

FIRST_WEIGHT = 0.1  # of a new term: the fixed point moves quickly from here, either way

_TOLERANCE, _PRECISE_TOLERANCE = 1e-4, 1e-9  # a kernel's error must stay below the noise
_CLASS_BUDGET, _AXIS_BUDGET, _JOINT_BUDGET = 1024, 300, 500  # landmarks of a term
# On several axes, landmarks grow with the axes, with 1 / width and slowly with the rows, as usable detail does.
_LANDMARKS_PER_AXIS, _LEAST_FINENESS, _PRECISE_FINENESS, _USUAL_ROWS, _ROW_POWER = 20, 0.6, 1.5, 400, 0.3

_ROUND_OFF = 2  # units in the last place: one each for a subtraction and a division
_MANY_LEVELS = 32  # from which sparse indicators are the quicker
FOUND_IN_TARGETS = ("step", "ramp", "cycle", "link")  # so no other regression would reuse their features


def _is_level(values: Array, levels: Array) -> Array:
    """Return where the two are equal but for round-off, which standardising a code in single precision leaves."""
    return abs(values - levels) <= _ROUND_OFF * np.finfo(values.dtype).eps * (1 + abs(levels))


class Condition(NamedTuple):
    """That the value along an axis lies between two ends, or else that it does not."""

    axis: int
    low: float
    high: float = np.inf
    is_between: bool = True

    def margins(self, values: Array) -> Array:
        """Return how far each value is from the nearer end, which is positive where the condition holds."""
        return (1 if self.is_between else -1) * namespace(values).minimum(values - self.low, self.high - values)

    def holds(self, coordinates: np.ndarray) -> np.ndarray:
        return self.margins(coordinates[:, self.axis]) > 0

    def negated(self) -> Self:
        return self._replace(is_between=not self.is_between)


class Spec(NamedTuple):
    """Which term: "constant", "linear", "product", "step", "ramp", "cycle", "link", "levels", "slopes" or "smooth".

    A smooth term or a cycle is a Gaussian, times a delta on categories. Levels are a delta on numbers too. Slopes are a
    polynomial of the second axis for each level of the first. A ramp is a step times its last axis. A link is a
    Gaussian on a weighted sum of other terms.
    """

    kind: str
    axes: tuple[int, ...] = ()
    width: float = 1.0
    stretch: tuple[float, ...] = ()  # per numeric axis or frequency, a factor on the width
    conditions: tuple[Condition, ...] = ()  # a step is 1 where they all hold
    frequencies: tuple[float, ...] = ()  # of a cycle, and of any slower one that changes it
    degree: int = 1  # of the polynomial that has slopes
    summed: "Index | None" = None  # what a link is a curve of

    @property
    def smooth_axes(self) -> tuple[int, ...]:
        some = {"ramp": self.axes[-1:], "slopes": self.axes[1:], "cycle": self.axes[:1]}
        return () if self.kind in ("step", "link", "levels") else some.get(self.kind, self.axes)


def step(*conditions: Condition, slope: int | None = None) -> Spec:
    """Return the term that is 1, or the value along the axis `slope`, where all the conditions hold, and else 0."""
    axes = tuple(condition.axis for condition in conditions)
    if slope is None:
        return Spec("step", axes, conditions=conditions)
    return Spec("ramp", (*axes, slope), conditions=conditions)


class _Step(Kernel):
    """1 between two rows that both meet a `Condition`."""

    threshold: Scalar
    high: Scalar = np.inf
    is_between: bool = eqx.field(static=True, default=True)

    def gram(self, a: Left, b: Right) -> Entries:
        first, second = (Condition(0, self.threshold, self.high, self.is_between).margins(side) > 0 for side in (a, b))
        return (first & second.T).astype(a.dtype)


class _Link(Kernel):
    """A Gaussian on a weighted sum of other terms."""

    width: Scalar
    basis: "Basis"
    coefficients: Array

    def gram(self, a: Left, b: Right) -> Entries:
        return Gaussian(self.width).gram(*(self.basis.weighted_sum(side, self.coefficients) for side in (a, b)))

    def diagonal(self, a: Left) -> Diagonal:
        return namespace(a).ones(len(a), a.dtype)


class _Cycle(Kernel):
    """A Gaussian on the circle that the column winds around."""

    frequency: Scalar
    width: Scalar

    def gram(self, a: Left, b: Right) -> Entries:
        xp = namespace(a)
        angles = (2 * np.pi * self.frequency * side for side in (a, b))
        return Gaussian(self.width).gram(*(xp.hstack([xp.cos(angle), xp.sin(angle)]) for angle in angles))

    def diagonal(self, a: Left) -> Diagonal:
        return namespace(a).ones(len(a), a.dtype)


def polynomial(values: Array, degree: int) -> Array:
    """Return Hermite's polynomial, which for normal values has variance 1 and is orthogonal to the others."""
    return values if degree == 1 else (values**2 - 1) / 2**0.5 if degree == 2 else (values**3 - 3 * values) / 6**0.5


class _Codes(Delta):
    """A delta on standardised numbers."""

    def gram(self, a: Left, b: Right) -> Entries:
        return _is_level(a[:, None, :], b[None, :, :]).all(axis=2).astype(a.dtype)


class _Slopes(Kernel):
    """Between rows of one level, the product of their polynomials."""

    degree: int = eqx.field(static=True)

    def gram(self, a: Left, b: Right) -> Entries:
        products = polynomial(a[:, 1:], self.degree) * polynomial(b[:, 1:], self.degree).T
        return _is_level(a[:, :1], b[:, :1].T).astype(a.dtype) * products


@dataclasses.dataclass(frozen=True)
class Term:
    spec: Spec
    features: Landmarks
    values: Design  # the features of the rows being fitted
    weight: float  # the term's prior variance, in units of the noise
    floor: float  # a term with a floor is never dropped
    precise: bool


def _has_many_levels(features: Landmarks) -> bool:
    return isinstance(features.kernel, Delta) and features.rank >= _MANY_LEVELS


def _is_sparse(features: Landmarks, rows: Array) -> bool:
    return _has_many_levels(features) and namespace(features, rows) is np


def _values(features: Landmarks, rows: Array) -> Design:
    return design.indicators(rows, features.points) if _is_sparse(features, rows) else features(rows)


def in_design_order(terms: Sequence[Term]) -> list[Term]:
    """Return the terms with that of the most levels first, where its indicators stay sparse."""
    widest = max(terms, key=lambda term: design.level_count(term.values))
    return sorted(terms, key=lambda term: term is not widest)


def _step_features(conditions: Sequence[Condition], rows: np.ndarray) -> tuple[Landmarks, Design]:
    """Return the map of a step, whose one landmark meets all its conditions. Any further column is a ramp's."""
    margins = np.min([condition.margins(column) for condition, column in zip(conditions, rows.T, strict=False)], axis=0)
    point = rows[[margins.argmax()]]  # so far inside that single precision leaves it there
    point[:, len(conditions) :] = 1
    kernels = [_Step(*condition[1:]).on(place) for place, condition in enumerate(conditions)]
    kernels += [Linear().on(place) for place in range(len(conditions), rows.shape[1])]
    features = Landmarks(functools.reduce(operator.mul, kernels), point, np.ones((1, 1)), 0.0)
    return features, features(rows)


def _features(spec: Spec, labels: list[int], rows: np.ndarray, precise: bool) -> tuple[Landmarks, Design]:
    """Return the map of a term's own coordinates. On several axes it gets a budget of landmarks, not a tolerance."""
    n, axes = rows.shape
    if spec.kind == "constant":
        return Landmarks(Constant(), rows[:1], np.ones((1, 1)), 0.0), np.ones((n, 1))
    if spec.kind == "linear":  # its own features, which no outlier can make ill-conditioned
        return Landmarks(Linear(), np.eye(axes), np.eye(axes), 0.0), rows
    if spec.kind == "product":
        features = Landmarks(Linear().on(0) * Linear().on(1), np.ones((1, 2)), np.ones((1, 1)), 0.0)
        return features, features(rows)
    if spec.conditions:
        return _step_features(spec.conditions, rows)
    if spec.summed is not None:  # precise features would magnify the index's round-off
        link = _Link(spec.width, spec.summed.basis, spec.summed.coefficients)
        return pivoted_cholesky(link, rows, _TOLERANCE, _AXIS_BUDGET)
    if spec.kind == "slopes":
        levels = design.commonest(rows[:, :1], _CLASS_BUDGET)
        points, scale = np.pad(levels, ((0, 0), (0, 1)), constant_values=2), polynomial(np.array(2), spec.degree)
        features = Landmarks(_Slopes(spec.degree), points, np.eye(len(levels)) / scale, 0.0)
        return features, features.kernel(rows, points) / scale
    if spec.kind == "cycle":
        cycle: Kernel = functools.reduce(operator.mul, map(_Cycle, spec.frequencies, spec.stretch))
        return pivoted_cholesky(cycle.on(0) * Delta().on(labels) if labels else cycle, rows, _TOLERANCE, _AXIS_BUDGET)
    numbers = [axis for axis in range(axes) if axis not in labels]
    if not numbers or spec.kind == "levels":
        levels = design.commonest(rows, _CLASS_BUDGET)
        missed = float(not design.indicators(rows, levels).entries.all())
        features = Landmarks(_Codes() if numbers else Delta(), levels, np.eye(len(levels)), missed)
        return features, _values(features, rows)
    kernel: Kernel = Gaussian(spec.width * np.array(spec.stretch or [1.0]))
    if labels:
        kernel = kernel.on(numbers) * Delta().on(labels)
    fineness = max(np.sqrt(axes) / spec.width, _LEAST_FINENESS) * (_PRECISE_FINENESS if precise or labels else 1.0)
    wanted = _LANDMARKS_PER_AXIS * axes * fineness * (n / _USUAL_ROWS) ** _ROW_POWER
    budget = _AXIS_BUDGET if axes == 1 else int(min(_JOINT_BUDGET, wanted))
    return pivoted_cholesky(kernel, rows, _PRECISE_TOLERANCE if precise else _TOLERANCE, budget)


def make_term(
    spec: Spec,
    covariates: Covariates,
    coordinates: np.ndarray,
    precise: bool,
    weight: float = FIRST_WEIGHT,
    floor: float = 0.0,
) -> Term:
    """Return the term. `precise` gives it more features, for when the noise is small or the rows are many."""
    labels = [index for index, axis in enumerate(spec.axes) if covariates.is_category(axis)]
    compute = functools.partial(_features, spec, labels, coordinates[:, spec.axes], precise)
    key = spec._replace(axes=()), precise
    features, values = compute() if spec.kind in FOUND_IN_TARGETS else covariates.remember(key, spec.axes, compute)
    return Term(spec, features, values, weight, floor, precise)


def _joined(parts: Sequence[Array]) -> Array:
    return joined_columns(parts) if namespace(parts) is np else jnp.concatenate(parts, axis=1)


def with_projections(values: Array, directions: Array) -> Array:
    """Return the coordinates of rows along every axis."""
    return _joined([values, matmul(values, directions)]) if directions.shape[1] else values


class Basis(Module):
    """The features of every term, side by side, as a function of the covariates."""

    directions: Array
    maps: tuple[Landmarks, ...]
    axes: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @classmethod
    def from_terms(cls, directions: np.ndarray, terms: Sequence[Term]) -> Self:
        return cls(directions, tuple(term.features for term in terms), tuple(term.spec.axes for term in terms))

    def _inputs(self, values: Array) -> list[Array]:
        coordinates = with_projections(values, self.directions)
        return [coordinates[:, np.array(axes, int)] for axes in self.axes]

    def __call__(self, values: Array) -> Array:
        return _joined([features(rows) for features, rows in zip(self.maps, self._inputs(values), strict=True)])

    def design(self, values: Array) -> Design:
        """Return the same features, with indicators kept sparse on the host."""
        if not isinstance(values, np.ndarray):
            return self(values)
        return design.side_by_side(list(map(_values, self.maps, self._inputs(values))))

    def split(self, coefficients: Array) -> list[Array]:
        return namespace(coefficients).split(coefficients, np.cumsum([m.rank for m in self.maps])[:-1])

    def weighted_sum(self, values: Array, coefficients: Array) -> Array:
        parts = zip(self.maps, self._inputs(values), self.split(coefficients), strict=True)
        return sum(
            _values(features, rows) @ weights if _is_sparse(features, rows) else features.weighted_sum(rows, weights)
            for features, rows, weights in parts
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """A weighted sum of the features of some terms, as a function of the coordinates along `axes`."""

    specs: frozenset[Spec]
    axes: tuple[int, ...]
    basis: Basis
    coefficients: np.ndarray

    @classmethod
    def of(cls, terms: Sequence[Term], coefficients: np.ndarray) -> Self:
        axes = tuple(sorted({axis for term in terms for axis in term.spec.axes}))
        places = tuple(tuple(map(axes.index, term.spec.axes)) for term in terms)
        basis = Basis(np.zeros((len(axes), 0)), tuple(term.features for term in terms), places)
        return cls(frozenset(term.spec for term in terms), axes, basis, coefficients)
