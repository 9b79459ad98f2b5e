"""Kernels as immutable pytrees whose bandwidths are leaves.

`k(a, b)` is the Gram matrix between the rows of `a` and `b`: a JAX array if any input is one, and a NumPy
array otherwise. Kernels combine with `+` and `*`, and `k.on(columns)` reads some columns only.

>>> import numpy as np
>>> k = Gaussian(bandwidth=2.0).on(0) * Delta().on(1)
>>> k(np.array([[0.0, 1], [2.0, 1], [0.0, 7]])).round(2)
array([[1.  , 0.61, 0.  ],
       [0.61, 1.  , 0.  ],
       [0.  , 0.  , 1.  ]])
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ci_measures import _checks
from ci_measures._arrays import Array, as_rows, matmul, namespace, safe_sqrt
from ci_measures._pytree import pytree, static
from ci_measures.scales import default_bandwidth

__all__ = [
    "Constant",
    "Delta",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Polynomial",
    "default_bandwidth",
]

# Up to this many columns, distances come from differences, which cannot cancel.
_FEW_COLUMNS = 8


class Kernel:
    """A positive semi-definite function of two rows. Subclasses give `gram` and `diagonal`."""

    def __call__(self, a: Any, b: Any = None) -> Array:
        xp = namespace(self, a, b)
        a = as_rows(a, xp)
        b = a if b is None else as_rows(b, xp)
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"the kernel's arguments have {a.shape[1]} and {b.shape[1]} columns")
        return self.gram(a, b)

    def gram(self, a: Array, b: Array) -> Array:
        """k(aᵢ, bⱼ) for two floating-point matrices."""
        raise NotImplementedError

    def diagonal(self, a: Array) -> Array:
        """k(aᵢ, aᵢ) for a floating-point matrix."""
        raise NotImplementedError

    def on(self, columns: int | Sequence[int]) -> "Kernel":
        """This kernel, applied to the given columns alone."""
        return Columns(self, tuple(int(column) for column in np.atleast_1d(columns)))

    def __add__(self, other: "Kernel | float") -> "Kernel":
        return Sum((self, other if isinstance(other, Kernel) else Constant(other)))

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        return Product((self, other if isinstance(other, Kernel) else Constant(other)))

    __radd__ = __add__
    __rmul__ = __mul__


def squared_distances(a: Array, b: Array, bandwidth: Array) -> Array:
    xp = namespace(a, b)
    columns = a.shape[1]
    if np.size(bandwidth) not in (1, columns):
        raise ValueError(f"the kernel has {np.size(bandwidth)} bandwidths but the data has {columns} columns")
    inverse = xp.broadcast_to(1 / xp.asarray(bandwidth, a.dtype), (columns,))
    if columns <= _FEW_COLUMNS:
        squares = (((a[:, i, None] - b[None, :, i]) * inverse[i]) ** 2 for i in range(columns))
        return functools.reduce(operator.add, squares)
    centre = np.median(b, axis=0, keepdims=True) if xp is np else b.mean(axis=0, keepdims=True)
    a, b = (a - centre) * inverse, (b - centre) * inverse
    norms = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1)[None, :]
    squared = norms - 2 * matmul(a, b.T)
    # What is left between equal rows is round-off, which a square root would magnify.
    return xp.where(squared <= 4 * xp.finfo(squared.dtype).eps * norms, 0, squared)


@pytree
class Radial(Kernel):
    """A function of d = ‖(a − b) / bandwidth‖, with one bandwidth or one per column."""

    bandwidth: Array = 1.0

    def __post_init__(self) -> None:
        _checks.positive("bandwidth", self.bandwidth)
        if isinstance(self.bandwidth, list | tuple):
            object.__setattr__(self, "bandwidth", np.asarray(self.bandwidth, float))
        elif isinstance(self.bandwidth, int):
            object.__setattr__(self, "bandwidth", float(self.bandwidth))

    def gram(self, a: Array, b: Array) -> Array:
        return self.profile(squared_distances(a, b, self.bandwidth))

    def diagonal(self, a: Array) -> Array:
        return namespace(a).ones(len(a), a.dtype)

    def profile(self, squared: Array) -> Array:
        """The kernel's value at d²."""
        raise NotImplementedError

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draws of s such that the kernel is the mean of exp(−s² d² / 2)."""
        raise NotImplementedError


@pytree
class Gaussian(Radial):
    """exp(−d² / 2). The CIRCE paper's σ² is 2 · bandwidth²."""

    def profile(self, squared: Array) -> Array:
        exponent = -0.5 * squared
        if isinstance(exponent, np.ndarray):  # NumPy does not flush subnormal numbers, which are slow
            return np.exp(np.maximum(exponent, -80, out=exponent), out=exponent)
        return jax.numpy.exp(exponent)

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.ones(count)


@pytree
class Matern(Radial):
    """The Matérn kernel of smoothness `nu`: 0.5, 1.5 or 2.5."""

    nu: float = static(1.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.one_of("Matérn smoothness nu", self.nu, (0.5, 1.5, 2.5))

    def profile(self, squared: Array) -> Array:
        r = safe_sqrt(2 * self.nu * squared)
        polynomial = 1 + (self.nu > 1) * r + (self.nu > 2) * r**2 / 3
        return polynomial * namespace(r).exp(-r)

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.gamma(self.nu, 1 / self.nu, count) ** -0.5


@pytree
class Laplace(Matern):
    """exp(−d), with the Euclidean distance."""

    nu: float = static(0.5)


@pytree
class InverseMultiquadric(Radial):
    """1 / √(1 + d²)."""

    def profile(self, squared: Array) -> Array:
        return (1 + squared) ** -0.5

    def mixing_scales(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return np.abs(rng.normal(size=count))


@pytree
class Linear(Kernel):
    """⟨a, b⟩."""

    def gram(self, a: Array, b: Array) -> Array:
        return matmul(a, b.T)

    def diagonal(self, a: Array) -> Array:
        return (a**2).sum(axis=1)


@pytree
class Polynomial(Kernel):
    """(offset + ⟨a, b⟩) to the power `degree`."""

    degree: int = static(2)
    offset: Array = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.degree, int) or self.degree < 1:
            raise ValueError(f"degree must be a positive integer, got {self.degree!r}")

    def gram(self, a: Array, b: Array) -> Array:
        return (self.offset + Linear().gram(a, b)) ** self.degree

    def diagonal(self, a: Array) -> Array:
        return (self.offset + Linear().diagonal(a)) ** self.degree


@pytree
class Delta(Kernel):
    """1 between equal rows and 0 otherwise: the kernel for class labels."""

    def gram(self, a: Array, b: Array) -> Array:
        return (a[:, None, :] == b[None, :, :]).all(axis=2).astype(a.dtype)

    def diagonal(self, a: Array) -> Array:
        return namespace(a).ones(len(a), a.dtype)


@pytree
class Constant(Kernel):
    """The same value everywhere: an intercept in a sum, a weight in a product."""

    value: Array = 1.0

    def gram(self, a: Array, b: Array) -> Array:
        return namespace(a).full((len(a), len(b)), self.value, a.dtype)

    def diagonal(self, a: Array) -> Array:
        return namespace(a).full(len(a), self.value, a.dtype)


@pytree
class Sum(Kernel):
    parts: tuple[Kernel, ...]

    def gram(self, a: Array, b: Array) -> Array:
        return functools.reduce(operator.add, (part.gram(a, b) for part in self.parts))

    def diagonal(self, a: Array) -> Array:
        return functools.reduce(operator.add, (part.diagonal(a) for part in self.parts))


@pytree
class Product(Kernel):
    parts: tuple[Kernel, ...]

    def gram(self, a: Array, b: Array) -> Array:
        return functools.reduce(operator.mul, (part.gram(a, b) for part in self.parts))

    def diagonal(self, a: Array) -> Array:
        return functools.reduce(operator.mul, (part.diagonal(a) for part in self.parts))


@pytree
class Columns(Kernel):
    """A kernel on some of the columns."""

    kernel: Kernel
    columns: tuple[int, ...] = static()

    def _select(self, a: Array) -> Array:
        # JAX would clamp an index that is out of range.
        if not all(-a.shape[1] <= column < a.shape[1] for column in self.columns):
            raise ValueError(f"the kernel reads columns {self.columns} but the data has {a.shape[1]}")
        return a[:, np.array(self.columns)]

    def gram(self, a: Array, b: Array) -> Array:
        return self.kernel.gram(self._select(a), self._select(b))

    def diagonal(self, a: Array) -> Array:
        return self.kernel.diagonal(self._select(a))


@pytree
class Projected(Kernel):
    """A kernel on the rows times `directions`, a (columns, k) matrix."""

    kernel: Kernel
    directions: Array

    def gram(self, a: Array, b: Array) -> Array:
        return self.kernel.gram(matmul(a, self.directions), matmul(b, self.directions))

    def diagonal(self, a: Array) -> Array:
        return self.kernel.diagonal(matmul(a, self.directions))


def default_kernel(values: np.ndarray, categorical: Sequence[bool], width: float = 1.0) -> Kernel:
    """Gaussian on the numeric columns, at `width` times the default bandwidth, times delta on the rest."""
    labels, numbers = (np.flatnonzero(categorical).tolist(), np.flatnonzero(np.logical_not(categorical)).tolist())
    if not numbers:
        return Delta()
    gaussian = Gaussian(width * default_bandwidth(values[:, numbers]))
    return gaussian.on(numbers) * Delta().on(labels) if labels else gaussian


def listed(kernels: Kernel | Sequence[Kernel]) -> list[Kernel]:
    return [kernels] if isinstance(kernels, Kernel) else list(kernels)


def describe(kernel: Kernel) -> str:
    """A kernel on one line, with numbers to three digits."""
    match kernel:
        case Sum():
            return "(" + " + ".join(map(describe, kernel.parts)) + ")"
        case Product():
            return " * ".join(map(describe, kernel.parts))
        case Columns():
            return f"{describe(kernel.kernel)}.on({list(kernel.columns)})"
    arguments = (
        describe(value) if isinstance(value, Kernel) else " ".join(f"{v:.3g}" for v in np.ravel(value))
        for value in vars(kernel).values()
    )
    return f"{type(kernel).__name__}({', '.join(arguments)})"
