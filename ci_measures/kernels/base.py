"""What a kernel is, and how kernels combine."""

import abc
import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, Scalar, as_rows, namespace, on_host
from ci_measures.core.pytree import Module

Left: TypeAlias = Float[Array, "n columns"]
Right: TypeAlias = Float[Array, "m columns"]
Entries: TypeAlias = Float[Array, "n m"]
Diagonal: TypeAlias = Float[Array, " n"]

_DIAGONAL_BLOCK = 256  # rows whose whole Gram matrix costs little more than calling the kernel at all


def as_float(value: Any) -> Any:
    """Return integers and lists in floating point, so that they can be differentiated."""
    if isinstance(value, list | tuple | np.ndarray):
        return np.asarray(value, float) if namespace(value) is np else jnp.asarray(value, float)
    return float(value) if isinstance(value, int | np.integer) else value


class Kernel(Module):
    """A positive semi-definite function of two rows.

    A subclass gives `gram`, written with `jax.numpy`. Its fields are the leaves of a pytree, so `jax.jit` traces
    even an integer, unless it is declared with `equinox.field(static=True)`.
    """

    # Equinox builds a pytree at each look-up of a method, which costs more than a small Gram matrix does.
    __getattribute__ = object.__getattribute__

    def __call__(self, a: Any, b: Any = None) -> Array:
        """Return the Gram matrix k(aᵢ, bⱼ).

        Args:
          a: one row per observation; further axes are flattened into columns.
          b: rows with the same columns. By default `a`.
        """
        xp = namespace(self, a, b)
        a = as_rows(a, xp)
        b = a if b is None else as_rows(b, xp)
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"the kernel's arguments have {a.shape[1]} and {b.shape[1]} columns")
        if xp is np:
            with on_host():
                gram = np.asarray(self.gram(a, b))
        else:
            with jax.default_matmul_precision("highest"):  # for a user's own products; TF32 would ruin a Gram
                gram = self.gram(a, b)
        if gram.shape != (len(a), len(b)):
            raise ValueError(f"{type(self).__name__}.gram must return shape {len(a), len(b)}, got {gram.shape}")
        return gram

    @abc.abstractmethod
    def gram(self, a: Left, b: Right) -> Entries:
        """Return k(aᵢ, bⱼ) for every pair of rows.

        Args:
          a: a floating-point matrix.
          b: one with the same columns.
        """

    def diagonal(self, a: Left) -> Diagonal:
        """Return k(aᵢ, aᵢ). It is taken from `gram`, unless a subclass has a quicker way.

        Args:
          a: a floating-point matrix.
        """
        if namespace(self, a) is jnp:
            return jax.vmap(lambda row: self(row[None])[0, 0])(a)
        return np.concatenate([self(a[i : i + _DIAGONAL_BLOCK]).diagonal() for i in range(0, len(a), _DIAGONAL_BLOCK)])

    def on(self, columns: int | Sequence[int] | np.ndarray) -> "Kernel":
        """Return this kernel on some columns alone.

        Args:
          columns: their positions.
        """
        return Columns(self, tuple(int(column) for column in np.atleast_1d(columns)))

    def __add__(self, other: Any) -> "Kernel":
        return Sum((self, other if isinstance(other, Kernel) else Constant(other)))

    def __mul__(self, other: Any) -> "Kernel":
        return Product((self, other if isinstance(other, Kernel) else Constant(other)))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return eqx.tree_pformat(self, short_arrays=False)


class Constant(Kernel):
    """The same value everywhere: an intercept in a sum, a weight in a product.

    Attributes:
      value: a number that is not negative.
    """

    value: Scalar = eqx.field(converter=as_float, default=1.0)

    def gram(self, a: Left, b: Right) -> Entries:
        return namespace(self, a).full((len(a), len(b)), self.value, a.dtype)

    def diagonal(self, a: Left) -> Diagonal:
        return namespace(self, a).full(len(a), self.value, a.dtype)


class Sum(Kernel):
    parts: tuple[Kernel, ...]

    def gram(self, a: Left, b: Right) -> Entries:
        return functools.reduce(operator.add, (part.gram(a, b) for part in self.parts))

    def diagonal(self, a: Left) -> Diagonal:
        return functools.reduce(operator.add, (part.diagonal(a) for part in self.parts))


class Product(Kernel):
    parts: tuple[Kernel, ...]

    def gram(self, a: Left, b: Right) -> Entries:
        return functools.reduce(operator.mul, (part.gram(a, b) for part in self.parts))

    def diagonal(self, a: Left) -> Diagonal:
        return functools.reduce(operator.mul, (part.diagonal(a) for part in self.parts))


class Columns(Kernel):
    """A kernel on some of the columns."""

    kernel: Kernel
    columns: tuple[int, ...] = eqx.field(static=True)

    def _select(self, a: Array) -> Array:
        # JAX would clamp an index that is out of range.
        if not all(-a.shape[1] <= column < a.shape[1] for column in self.columns):
            raise ValueError(f"the kernel reads columns {self.columns} but the data has {a.shape[1]}")
        return a[:, np.array(self.columns)]

    def gram(self, a: Left, b: Right) -> Entries:
        return self.kernel.gram(self._select(a), self._select(b))

    def diagonal(self, a: Left) -> Diagonal:
        return self.kernel.diagonal(self._select(a))


def listed(kernels: Kernel | Sequence[Kernel]) -> list[Kernel]:
    """Return one kernel or several as a list, and refuse anything else."""
    found = list(kernels) if isinstance(kernels, list | tuple) else [kernels]
    wrong = [kernel for kernel in found or [kernels] if not isinstance(kernel, Kernel)]
    if not wrong:
        return found  # type: ignore[return-value]
    if isinstance(first := wrong[0], type) and issubclass(first, Kernel):
        raise ValueError(f"expected a kernel, got the class {first.__name__}: call it, as in {first.__name__}(...)")
    hint = ". Make a function the `gram` method of a subclass of Kernel" if callable(first) else ""
    raise ValueError(f"expected a kernel from ci_measures.kernels, or a list of them, got {kernels!r}{hint}")


def _describe_field(value: Any) -> str:
    if isinstance(value, Kernel):
        return describe(value)
    if eqx.is_array_like(value):
        return " ".join(f"{number:.3g}" for number in np.ravel(value))
    return value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)


def describe(kernel: Kernel) -> str:
    """Return a kernel on one line, with numbers to three digits."""
    match kernel:
        case Sum():
            return "(" + " + ".join(map(describe, kernel.parts)) + ")"
        case Product():
            return " * ".join(map(describe, kernel.parts))
        case Columns():
            return f"{describe(kernel.kernel)}.on({list(kernel.columns)})"
    return f"{type(kernel).__name__}({', '.join(map(_describe_field, vars(kernel).values()))})"
