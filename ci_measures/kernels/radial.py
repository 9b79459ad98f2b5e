"""Kernels that are a function of a distance."""

import abc
import functools
import operator
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ci_measures.core import checks
from ci_measures.core.arrays import Array, Scalar, matmul, namespace, safe_sqrt, squared_lengths
from ci_measures.kernels.base import Diagonal, Entries, Kernel, Left, Right, as_float

_FEW_COLUMNS = 8  # up to this many, distances come from differences, which cannot cancel
_NEAR_SQUARED = 256  # in squared bandwidths from the points' centre. Within it, cancellation stays below 1e-13
_LEAST_EXPONENT = -80  # lower ones give subnormal numbers, which are slow in NumPy


def _inverse_bandwidths(a: Left, bandwidth: Any) -> Array:
    xp, columns = namespace(a, bandwidth), a.shape[1]
    if np.size(bandwidth) not in (1, columns):
        raise ValueError(f"the kernel has {np.size(bandwidth)} bandwidths but the data has {columns} columns")
    return xp.ones(columns, a.dtype) / xp.asarray(bandwidth, a.dtype)


def squared_distances(a: Left, b: Right, bandwidth: Any) -> Entries:
    xp = namespace(a, b)
    columns, inverse = a.shape[1], _inverse_bandwidths(a, bandwidth)
    if columns <= _FEW_COLUMNS:
        squares = (((a[:, i, None] - b[None, :, i]) * inverse[i]) ** 2 for i in range(columns))
        return functools.reduce(operator.add, squares)
    centre = np.median(b, axis=0, keepdims=True) if xp is np else b.mean(axis=0, keepdims=True)
    a, b = (a - centre) * inverse[None], (b - centre) * inverse[None]
    norms = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1)[None, :]
    squared = norms - 2 * matmul(a, b.T)
    # What is left between equal rows is round-off, which a square root would magnify.
    return xp.where(squared <= 4 * xp.finfo(squared.dtype).eps * norms, 0, squared)


def _exponents_by_product(rows: np.ndarray, points: np.ndarray, inverse: np.ndarray) -> np.ndarray | None:
    """Return −d² / 2 in one matrix product, or None where that would lose digits.

    Without this route, a test of 100,000 rows or more takes 1.2 to 1.4 times as long.
    """
    centre = points.mean(axis=0)
    near = (points - centre) * inverse
    halves = squared_lengths(near) / 2
    if rows.dtype != np.float64 or points.dtype != np.float64 or not halves.max() < _NEAR_SQUARED / 2:
        return None
    factor = np.ones((len(rows), len(inverse) + 2), order="F")
    scaled = np.subtract(rows, centre, out=factor[:, 2:])
    scaled *= inverse
    factor[:, 0] = squared_lengths(scaled)
    return matmul(factor, np.vstack([np.full(len(points), -0.5), -halves, near.T]))


def _exponentiate(exponents: np.ndarray) -> np.ndarray:
    return np.exp(exponents.clip(_LEAST_EXPONENT, 0, out=exponents), out=exponents)


class Radial(Kernel):
    """A function of d = ‖(a − b) / bandwidth‖, with one bandwidth or one per column."""

    bandwidth: Scalar | Float[Array, " _"] = eqx.field(converter=as_float, default=1.0)

    def __check_init__(self) -> None:
        checks.positive("bandwidth", self.bandwidth)

    def gram(self, a: Left, b: Right) -> Entries:
        return self.profile(squared_distances(a, b, self.bandwidth))

    def diagonal(self, a: Left) -> Diagonal:
        return namespace(a).ones(len(a), a.dtype)

    @abc.abstractmethod
    def profile(self, squared: Entries) -> Entries:
        """Return the kernel's value at d².

        Args:
          squared: d², for every pair of rows.
        """

    @abc.abstractmethod
    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return draws of s such that the kernel is the mean of exp(−s² d² / 2), for random features.

        Args:
          rng: to draw from.
          count: how many.
        """


class Gaussian(Radial):
    """exp(−d² / 2), for d = ‖(a − b) / bandwidth‖. The CIRCE paper's σ² is 2 · bandwidth².

    Attributes:
      bandwidth: one positive number, or one per column.
    """

    def gram(self, a: Left, b: Right) -> Entries:
        if type(self) is Gaussian and namespace(self.bandwidth, a, b) is np and len(a) > len(b) > 0:
            exponents = _exponents_by_product(a, b, _inverse_bandwidths(a, self.bandwidth))
            return super().gram(b, a).T if exponents is None else _exponentiate(exponents)
        return super().gram(a, b)

    def profile(self, squared: Entries) -> Entries:
        return (_exponentiate if isinstance(squared, np.ndarray) else jnp.exp)(-0.5 * squared)

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.ones(count)


class Matern(Radial):
    """The Matérn kernel: exp(−r) times 1, 1 + r or 1 + r + r² / 3, for r = √(2 nu) ‖(a − b) / bandwidth‖.

    Attributes:
      bandwidth: one positive number, or one per column.
      nu: the smoothness: 0.5, 1.5 or 2.5.
    """

    nu: float = eqx.field(static=True, default=1.5)

    def __check_init__(self) -> None:
        checks.one_of("Matérn smoothness nu", self.nu, (0.5, 1.5, 2.5))

    def profile(self, squared: Entries) -> Entries:
        r = safe_sqrt(2 * self.nu * squared)
        polynomial = 1 + float(self.nu > 1) * r + float(self.nu > 2) * r**2 / 3
        return polynomial * namespace(r).exp(-r)

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.gamma(self.nu, 1 / self.nu, count) ** -0.5


class Laplace(Matern):
    """exp(−d), for the Euclidean d = ‖(a − b) / bandwidth‖.

    Attributes:
      bandwidth: one positive number, or one per column.
    """

    nu: float = eqx.field(static=True, default=0.5)


class InverseMultiquadric(Radial):
    """1 / √(1 + d²), for d = ‖(a − b) / bandwidth‖.

    Attributes:
      bandwidth: one positive number, or one per column.
    """

    def profile(self, squared: Entries) -> Entries:
        return (1 + squared) ** -0.5

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.abs(rng.normal(size=count))
