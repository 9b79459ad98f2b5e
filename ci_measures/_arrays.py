"""Lets one formula run on NumPy arrays (fitting: float64, no compilation) and on JAX arrays."""

from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any  # a NumPy array, a JAX array or a tracer
_Tree = TypeVar("_Tree")


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array, otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision: accelerators default to TF32 or bfloat16, which ruins a Gram."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a @ b
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def as_rows(values: Any, xp: Any) -> Array:
    """A floating-point matrix of at least single precision, with one row per observation."""
    array = xp.asarray(values)
    if array.ndim == 0:
        raise ValueError("expected one row per observation, got a scalar")
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else float)
    return array.reshape(array.shape[0], int(np.prod(array.shape[1:])))


def safe_sqrt(value: Array) -> Array:
    """A square root whose gradient at zero is zero, not NaN."""
    xp = namespace(value)
    return xp.where(value <= 0, 0, xp.sqrt(xp.where(value <= 0, 1, value)))


def row_products(a: Array, b: Array) -> Array:
    """Row by row, the flattened outer product: a factor of (a aᵀ) ∘ (b bᵀ)."""
    return (a[:, :, None] * b[:, None, :]).reshape(len(a), a.shape[1] * b.shape[1])


def to_host(tree: _Tree) -> _Tree:
    """The same tree with float64 NumPy leaves."""
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def to_device(tree: _Tree) -> _Tree:
    """The same tree with JAX leaves of the default floating-point type."""
    return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf), float), tree)


def spread(n: int, count: int) -> np.ndarray:
    """At most `count` sorted indices below `n`: always the same, and in step with no pattern in the rows."""
    if n <= count:
        return np.arange(n)
    return np.sort(np.random.default_rng(0).choice(n, count, replace=False))


def by_first_appearance(labels: np.ndarray) -> np.ndarray:
    """Labels numbered from 0 in the order that they first appear."""
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]
