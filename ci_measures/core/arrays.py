"""Helpers that let one formula run on JAX arrays, or on NumPy arrays in float64 with no compilation."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

if TYPE_CHECKING:
    from typing import Any as Array  # mypy cannot say that a result is of the same library as the arguments
    from typing import Any as Scalar
else:
    Array = jax.Array | np.ndarray
    Scalar = Float[Array, ""] | np.floating | float

Rows: TypeAlias = Int[Array, " _"] | slice  # some rows of an array
_Tree = TypeVar("_Tree")


def namespace(*trees: Any) -> Any:
    """Return `jax.numpy` if any leaf is a JAX array, otherwise `numpy`."""
    for leaf in jax.tree.leaves(trees):
        if type(leaf) not in (np.ndarray, float) and isinstance(leaf, jax.Array):  # the second check is slow
            return jnp
    return np


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_key(value: Any) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def host_device() -> str | None:
    """Return "cpu", or None for the default device if JAX was started without one, as by JAX_PLATFORMS=cuda."""
    platforms = jax.config.jax_platforms or "cpu"  # type: ignore[attr-defined]
    return "cpu" if "cpu" in platforms.split(",") else None


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Make JAX code, such as a user's kernel, run as NumPy does: eagerly, in float64, on the CPU."""
    with jax.enable_x64(True), jax.default_device(host_device()), jax.ensure_compile_time_eval():
        yield


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision. Accelerators default to TF32 or bfloat16, which ruins a Gram matrix."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        # NumPy is quick only along the axis that is contiguous, so a tall result is stored column by column.
        return (b.T @ a.T).T if a.ndim == b.ndim == 2 and len(a) > b.shape[1] else a @ b
    if namespace(a, b) is np:
        return a @ b
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def as_rows(values: Any, xp: Any) -> Float[Array, "rows columns"]:
    """Return a floating-point matrix of at least single precision, with one row per observation."""
    array = xp.asarray(values)
    if array.ndim == 0:
        raise ValueError("expected one row per observation, got a scalar")
    if array.dtype not in (np.float32, np.float64):
        array = array.astype(jnp.float32 if jnp.issubdtype(array.dtype, jnp.floating) else float)
    return array.reshape(array.shape[0], math.prod(array.shape[1:]))


def safe_sqrt(value: Any) -> Any:
    """Return the square root, with a gradient of zero at zero where `sqrt` has NaN."""
    xp = namespace(value)
    return xp.where(value <= 0, 0, xp.sqrt(xp.where(value <= 0, 1, value)))


def row_products(a: Float[Array, "*rows p"], b: Float[Array, "*rows q"]) -> Float[Array, "*rows p*q"]:
    """Return each row's flattened outer product. The result's Gram matrix is (a aᵀ) ∘ (b bᵀ)."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):  # stored column by column
        products = np.multiply(a.T[:, None], b.T[None], order="C")
        return products.reshape(a.shape[-1] * b.shape[-1], *products.shape[2:]).T
    return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], a.shape[-1] * b.shape[-1])


def squared_lengths(values: Float[Array, "rows columns"]) -> Float[Array, " rows"]:
    return np.einsum("ij,ij->i", values, values) if isinstance(values, np.ndarray) else (values**2).sum(axis=1)


def joined_columns(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Return `np.hstack(parts)`, stored column by column."""
    joined = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), np.result_type(*parts), order="F")
    return np.concatenate(parts, axis=1, out=joined)


def _map_numbers(convert: Callable[[Any, Any], Any], tree: _Tree) -> _Tree:
    """Return the tree with floats and arrays converted. Integers may be indices, so they keep their type."""

    def leaf(value: Any) -> Any:
        if isinstance(value, float) or eqx.is_inexact_array(value):
            return convert(value, float)
        return convert(value, None) if eqx.is_array(value) else value

    return jax.tree.map(leaf, tree)


def to_host(tree: _Tree) -> _Tree:
    """Return the tree with NumPy leaves in float64."""
    return _map_numbers(np.asarray, tree)


def to_device(tree: _Tree) -> _Tree:
    """Return the tree with JAX leaves of the default precision, so that compilations are shared."""
    return _map_numbers(lambda value, kind: jnp.asarray(value if is_traced(value) else np.asarray(value), kind), tree)


def stop_gradient(tree: _Tree) -> _Tree:
    """Apply `jax.lax.stop_gradient` to the JAX arrays, and leave every other leaf as it is."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def fixed_generator() -> np.random.Generator:
    """Return a generator with a fixed seed, for choices that must be repeatable and unrelated to the rows' order."""
    return np.random.default_rng(0)


@functools.lru_cache(maxsize=32)
def _sample(n: int, count: int) -> np.ndarray:
    indices = np.sort(fixed_generator().choice(n, count, replace=False))
    indices.flags.writeable = False
    return indices


def sample_indices(n: int, count: int) -> np.ndarray:
    """Return a repeatable random sample of at most `count` indices below `n`, sorted."""
    return np.arange(n) if n <= count else _sample(n, count)


def by_first_appearance(labels: np.ndarray) -> np.ndarray:
    """Return the labels numbered from 0, in the order that they first appear."""
    _, first, codes = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes]


@dataclasses.dataclass(frozen=True)
class LazyRows:
    """An array that is too large for memory, whose rows are computed when they are indexed."""

    make: Callable[[Any], Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        return self.make(rows)


def lazy_products(a: Any, b: Any) -> LazyRows:
    """Return `row_products` as `LazyRows`. Either argument may be lazy too."""
    return LazyRows(lambda rows: row_products(a[rows], b[rows]), (len(a), a.shape[1] * b.shape[1]))
