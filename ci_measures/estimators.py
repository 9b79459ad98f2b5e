"""Statistics of Gram matrices and residuals, which the penalties and the tests share, on JAX or NumPy arrays.

A `Gram` computes its entries a block of rows at a time, so a large matrix is never held in memory.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, Scalar, as_rows, matmul, namespace, row_products, safe_sqrt
from ci_measures.core.pytree import Module
from ci_measures.kernels import Kernel, validity

__all__ = ["pair_grams"]

BLOCK_ENTRIES = 2**20  # 4 MB in float32, which stays in the cache
_FEWEST_BLOCK_ROWS = 64  # with fewer, matrix products are slow


class Gram(Module):
    """The symmetric matrix `entries(rows, rows)`, for a pytree of arrays with one row per observation."""

    entries: Any  # a `Partial`
    rows: Any

    @classmethod
    def from_matrix(cls, matrix: Float[Array, "n n"]) -> "Gram":
        return cls(Partial(_stored_entries), matrix)

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def against(self, some_rows: Any) -> Array:
        """Return the rows of the matrix that belong to a slice of `self.rows`."""
        return self.entries(some_rows, self.rows)

    def __mul__(self, other: "Gram") -> "Gram":
        """Return the element-wise product."""
        return Gram(Partial(_product_entries, self.entries, other.entries), (self.rows, other.rows))

    def __matmul__(self, matrix: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
        return map_blocks(lambda rows: matmul(self.against(rows), matrix), self.rows)

    def cached(self) -> "Gram":
        """Return the same matrix, evaluated now if it fits in one block."""
        if len(self) ** 2 > BLOCK_ENTRIES:
            return self
        return Gram.from_matrix(self.against(self.rows))


def _stored_entries(a: Array, _: Array) -> Array:
    return a


def _product_entries(first: Any, second: Any, a: Any, b: Any) -> Array:
    return first(a[0], b[0]) * second(a[1], b[1])


def _kernel_entries(kernel: Kernel, a: Array, b: Array) -> Array:
    return kernel(a, b)


def _factor_entries(a: tuple[Array, Array], b: tuple[Array, Array]) -> Array:
    return matmul(a[0], b[1].T)


def _residual_entries(kernel: Kernel, a: Any, b: Any) -> Array:
    return kernel(a[0], b[0]) + _factor_entries(a[1], b[1])


def kernel_gram(kernel: Kernel, rows: Float[Array, "n columns"]) -> Gram:
    validity.check(kernel, rows)
    return Gram(Partial(_kernel_entries, kernel), rows)


def _symmetrized(left: Array, right: Array) -> tuple[Array, Array]:
    xp = namespace(left, right)
    return xp.concatenate([left, right], axis=1) / 2, xp.concatenate([right, left], axis=1)


def factor_gram(left: Float[Array, "n rank"], right: Float[Array, "n rank"] | None = None) -> Gram:
    """Return left · leftᵀ, or the symmetric part of left · rightᵀ, which is SplitKCI's residual Gram."""
    return Gram(Partial(_factor_entries), (left, left) if right is None else _symmetrized(left, right))


def residual_gram(
    kernel: Kernel, rows: Float[Array, "n columns"], features: Float[Array, "n rank"], means: Float[Array, "n rank"]
) -> Gram:
    """Return ⟨k(aᵢ,·) − μᵢ, k(aⱼ,·) − μⱼ⟩, for means in the span of `features`.

    This is R Rᵀ for R = features − means, plus the part of the kernel that the features miss, so it also
    holds for rows unlike any that the features were built from.
    """
    return Gram(Partial(_residual_entries, kernel), (rows, _symmetrized(means - 2 * features, means)))


def map_blocks(function: Callable[[Any], Any], rows: Any) -> Any:
    """Return `function` of each block of rows, concatenated. A gradient recomputes each block, to save memory."""
    n = len(jax.tree.leaves(rows)[0])
    size = max(_FEWEST_BLOCK_ROWS, BLOCK_ENTRIES // n)
    if size >= n:
        return function(rows)
    if namespace(rows) is np:
        parts = [function(jax.tree.map(lambda a, i=i: a[i : i + size], rows)) for i in range(0, n, size)]
        return jax.tree.map(lambda *blocks: np.concatenate(blocks), *parts)
    indices = np.minimum(np.arange(n + -n % size), n - 1).reshape(-1, size)
    stacked = jax.lax.map(jax.checkpoint(function), jax.tree.map(lambda a: a[indices], rows))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:n], stacked)


class Pairing(Module):
    """The weights W that come from a Gram matrix L, such that each form of `pair_grams` is Σ K ∘ W.

    Wᵢⱼ is (Lᵢⱼ − offsetᵢ − offsetⱼ) / count. The offsets centre L, and the unbiased forms drop the diagonal.
    """

    gram: Gram
    offsets: Float[Array, " n"]
    size: Scalar  # the number of real rows. Any further ones are padding, and must be zero in both Grams
    centered: bool = eqx.field(static=True)
    biased: bool = eqx.field(static=True)

    @classmethod
    def from_gram(
        cls, gram: Gram, *, centered: bool = True, biased: bool = False, size: Scalar | None = None
    ) -> "Pairing":
        n, xp = len(gram), namespace(gram.rows)
        needed = 4 if centered and not biased else 2
        if n < needed:
            raise ValueError(f"a batch of {n} rows is too small: this estimator needs at least {needed}")
        size = float(n) if size is None else size
        if not centered:
            return cls(gram, xp.zeros(n, jax.tree.leaves(gram.rows)[0].dtype), size, False, biased)

        def row_sums(block: tuple[Any, Array]) -> Array:
            entries = gram.against(block[0])
            return entries.sum(axis=1) - (0 if biased else entries[xp.arange(len(entries)), block[1]])

        sums = map_blocks(row_sums, (gram.rows, xp.arange(n)))
        if biased:
            return cls(gram, sums / size - sums.sum() / (2 * size**2), size, True, True)
        return cls(gram, sums / (size - 2) - sums.sum() / (2 * (size - 1) * (size - 2)), size, True, False)

    @property
    def _rows(self) -> tuple[Any, Array, Array]:
        return self.gram.rows, self.offsets, namespace(self.offsets).arange(len(self.gram))

    def _unscaled(self, rows: Any, offsets: Array, indices: Array) -> Array:
        xp = namespace(offsets)
        block = self.gram.against(rows) - offsets[:, None] - self.offsets[None, :]
        return block if self.biased else xp.where(indices[:, None] == self._rows[2][None, :], 0, block)

    def as_gram(self) -> Gram:
        """Return L, centred."""
        return Gram(Partial(lambda pairing, rows, _: pairing._unscaled(*rows), self), self._rows)

    @property
    def count(self) -> Scalar:
        return self.size * (self.size - (0 if self.biased else 3 if self.centered else 1))

    def map_terms(self, other: Gram, function: Callable[[Array], Any]) -> Any:
        """Return `function` of each block of rows of `other` ∘ W · count, concatenated."""
        rows = other.rows, self._rows
        return map_blocks(lambda block: function(other.against(block[0]) * self._unscaled(*block[1])), rows)

    def __call__(self, other: Gram) -> Scalar:
        return self.map_terms(other, lambda terms: terms.sum(axis=1)).sum() / self.count


def pair_grams(first: Any, second: Any, *, centered: bool = True, biased: bool = False) -> Scalar:
    """Return the pairing of two Gram matrices K and L, of which HSIC, CIRCE and KCI are all instances.

    The biased form is mean(HKH ∘ L) for H = I − 11ᵀ/n, or mean(K ∘ L) without centring. The unbiased forms leave
    the diagonals out (Song et al., 2012), and can be negative.

    >>> import numpy as np
    >>> float(pair_grams(np.eye(4), np.eye(4), biased=True))
    0.1875

    Args:
      first: a symmetric (n, n) matrix.
      second: another, on the same rows.
      centered: whether to remove each Gram's row and column means.
      biased: whether to keep the diagonals.
    """
    xp = namespace(first, second)
    first, second = as_rows(first, xp), as_rows(second, xp)
    if not first.shape == second.shape == first.shape[::-1]:
        raise ValueError(f"expected two square matrices of one size, got {first.shape} and {second.shape}")
    return Pairing.from_gram(Gram.from_matrix(second), centered=centered, biased=biased)(Gram.from_matrix(first))


class BatchSmoother(Module):
    """Kernel ridge regression within a batch. Row i's weights are column i of left · rightᵀ."""

    left: Float[Array, "n rank"]
    right: Float[Array, "n rank"] | None  # None stands for the identity

    @classmethod
    def dense(cls, gram: Float[Array, "n n"], strength: Scalar) -> "BatchSmoother":
        scaled = ridge.with_floor(len(gram) * strength, gram.diagonal())
        root = ridge.inverse_root(gram, scaled)
        # K (K + r I)⁻¹ = I − r (K + r I)⁻¹, which does not multiply the inverse's round-off by K.
        return cls(jnp.eye(len(gram), dtype=gram.dtype) - scaled[:, None] * matmul(root, root.T), None)

    @classmethod
    def factored(cls, features: Float[Array, "n rank"], strength: Scalar) -> "BatchSmoother":
        root = matmul(features, ridge.inverse_root(matmul(features.T, features), len(features) * strength))
        return cls(root, root)

    def residuals(self, values: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
        fitted = matmul(self.left.T, values)
        return values - (fitted if self.right is None else matmul(self.right, fitted))


def local_covariances(x: Gram, z: Gram, smoother: BatchSmoother) -> Array:
    """Return, for each row, ‖μ̂_XZ(yᵢ) − μ̂_X(yᵢ) ⊗ μ̂_Z(yᵢ)‖²."""

    def per_row(w: Array, kx_w: Array, kz_w: Array, kxz_w: Array) -> Array:
        joint, cross = (w * kxz_w).sum(axis=1), (w * kx_w * kz_w).sum(axis=1)
        return joint - 2 * cross + (w * kx_w).sum(axis=1) * (w * kz_w).sum(axis=1)

    left = smoother.left
    parts = [part.T for part in (left, x @ left, z @ left, (x * z) @ left)]
    if smoother.right is None:
        return per_row(*parts)
    return map_blocks(lambda right: per_row(*(matmul(right, part) for part in parts)), smoother.right)


def local_distance_correlations(x: Gram, z: Gram, smoother: BatchSmoother) -> Array:
    """Return, for each row, the squared distance correlation near that row's Y, for matrices of distances."""
    xz, xx, zz = (local_covariances(*pair, smoother) for pair in ((x, z), (x, x), (z, z)))
    return xz / safe_sqrt(abs(xx * zz) + 1e-12)  # a row with no neighbour gives 0


def t_statistics(terms: Float[Array, "n columns"], where: Array | None = None) -> Float[Array, " columns"]:
    """Return √n · mean / sd of each column, or 0 for a constant one. `where` marks the rows that count."""
    rows, some = (len(terms), {}) if where is None else (where.sum().astype(terms.dtype), {"where": where})
    deviation = safe_sqrt(terms.var(axis=0, **some))
    return rows**0.5 * terms.mean(axis=0, **some) / namespace(terms).where(deviation == 0, np.inf, deviation)


def gcm(x_residuals: Float[Array, "n p"], z_residuals: Float[Array, "n q"], where: Array | None = None) -> Scalar:
    """Return the largest |t| over the entries of Rᵢ = x residual ⊗ z residual."""
    return abs(t_statistics(row_products(x_residuals, z_residuals), where)).max()
