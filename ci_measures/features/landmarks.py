"""Low-rank (Nyström) features from a few landmark rows, which pivoted Cholesky chooses.

On NumPy arrays the rank grows until a tolerance is met. On JAX arrays it is static, and the map is a pure function.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import lapack

from ci_measures.core.arrays import (
    Array,
    Scalar,
    joined_columns,
    matmul,
    on_host,
    sample_indices,
    squared_lengths,
    stop_gradient,
)
from ci_measures.core.pytree import Module
from ci_measures.core.ridge import inverse_of_lower, inverse_root
from ci_measures.kernels import validity
from ci_measures.kernels.base import Kernel, describe

TOLERANCE = 1e-6
MAX_RANK = 8192  # the transform is then 0.5 GB
ROUND_OFF = 1e-13  # of the largest entry: a smaller pivot is noise in float64
_POOL_ROWS = 8192  # candidates for landmarks; other rows join only if these approximate them poorly
_CHECKED_ROUND_OFF = 100 * ROUND_OFF  # features of rows outside the pool pass through an inverse, which loses digits
_FEWEST_BLOCK_ROWS = 1024  # with fewer, the time goes to Python
_BLOCK_ENTRIES = 2**18  # a block of kernel values that stays in the cache
# One block of pivots spans this ratio, and is chosen among this many rows. Most kernels then need two or three blocks.
_PIVOT_RANGE, _FEWEST_TRIED = 1e-3, 48
_RANK_PER_ROOT_ROW, _RANK_COLUMNS, _LEAST_RANK, _VECTOR_WIDTH = 1.5, 4, 32, 8  # see `automatic_rank`
_RANK_STEP = 32  # so that a sweep over bandwidths seldom recompiles
_SMALLEST_PIVOT = 16  # in units of round-off: a smaller one would magnify the error of those before it


class Landmarks(Module):
    """φ(a) = k(a, points) · transform: the projection of k(a, ·) on the span of a few rows."""

    kernel: Kernel
    points: Float[Array, "points columns"]
    transform: Float[Array, "points rank"]
    error: Scalar  # the largest |k − φφᵀ| on the rows it was built from, relative to the largest k

    @property
    def rank(self) -> int:
        return self.transform.shape[1]

    def __call__(self, rows: Float[Array, "rows columns"]) -> Float[Array, "rows rank"]:
        return matmul(self.kernel(rows, self.points), self.transform)

    def weighted_sum(
        self, rows: Float[Array, "rows columns"], weights: Float[Array, "rank outputs"]
    ) -> Float[Array, "rows outputs"]:
        """Return φ(rows) · weights, without forming φ."""
        return matmul(self.kernel(rows, self.points), matmul(self.transform, weights))

    def padded(self) -> "Landmarks":
        """Return the same map with zero features added, so that maps of similar rank share a compilation."""
        if isinstance(self.transform, jax.Array):  # its rank is static already
            return self
        added = -self.rank % _RANK_STEP
        points = np.pad(self.points, ((0, added), (0, 0)), mode="edge")
        return Landmarks(self.kernel, points, np.pad(self.transform, (0, added)), self.error)


def row_blocks(rows: int, width: int) -> list[slice]:
    """Return slices that cover `rows`, sized for arrays of `width` columns."""
    size = max(_FEWEST_BLOCK_ROWS, _BLOCK_ENTRIES // max(width, 1))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _host_diagonal(kernel: Kernel, rows: np.ndarray) -> np.ndarray:
    with on_host():
        diagonal = np.asarray(kernel.diagonal(rows))
    if not (np.isfinite(diagonal) & (diagonal >= 0)).all():
        raise ValueError(f"{describe(kernel)} is not a kernel on these rows: k(a, a) is negative or not finite")
    return diagonal


def pivoted_cholesky(kernel: Kernel, rows: np.ndarray, tolerance: float, max_rank: int) -> tuple[Landmarks, np.ndarray]:
    """Return a map and its values on `rows`. The rank grows until `tolerance` is met or `max_rank` is reached.

    Pivots are taken a block at a time, so the work is matrix products. As k − φφᵀ is positive
    semi-definite, its diagonal bounds every entry.
    """
    validity.check(kernel, rows)
    residual = _host_diagonal(kernel, rows)
    largest = max(residual.max(), np.finfo(float).tiny)
    threshold = max(tolerance, ROUND_OFF) * largest
    factor, pivots = np.empty((len(rows), 0)), np.empty(0, int)
    while len(pivots) < max_rank and residual.max() > threshold:
        # Small pivots wait for the large ones, which keeps the triangle well conditioned.
        floor = max(threshold, _PIVOT_RANGE * residual.max())
        candidates = np.flatnonzero(residual > floor)
        evenly = np.linspace(0, len(candidates) - 1, min(len(candidates), max(_FEWEST_TRIED, len(pivots))), dtype=int)
        tried = np.union1d(candidates[evenly], [residual.argmax()])
        block = kernel(rows[tried], rows[tried]) - factor[tried] @ factor[tried].T
        triangle, order, count, _ = lapack.dpstrf(block, tol=floor, lower=True)
        count = min(count, max_rank - len(pivots))
        if count == 0:
            break
        chosen = tried[order[:count] - 1]
        columns = kernel(rows, rows[chosen])
        if len(pivots):
            columns = columns - matmul(factor, factor[chosen].T)
        columns = matmul(columns, inverse_of_lower(np.tril(triangle[:count, :count])).T)
        residual = residual - squared_lengths(columns)
        factor = joined_columns([factor, columns]) if len(pivots) else columns
        pivots = np.concatenate([pivots, chosen])
    if not len(pivots):  # the kernel is zero on these rows
        return Landmarks(kernel, rows[:1], np.zeros((1, 1)), 0.0), np.zeros((len(rows), 1))
    error = max(residual.max(), 0) / largest
    return Landmarks(kernel, rows[pivots], inverse_of_lower(np.tril(factor[pivots])).T, error), factor


def factorize(kernel: Kernel, rows: np.ndarray, tolerance: float = TOLERANCE) -> Landmarks:
    """Return a map whose error is at most `tolerance` on all of `rows`. Raise a ValueError if that takes too many.

    Where the kernel has full rank, or `tolerance` is 0, every row that adds more than round-off becomes a
    landmark. That is the dense form.
    """
    pool = sample_indices(len(rows), _POOL_ROWS)
    # If the pool needs a rank near its own size, the other rows would need far more, so give up early.
    max_rank = MAX_RANK if len(pool) == len(rows) else MAX_RANK // 4
    bound = max(tolerance, _CHECKED_ROUND_OFF)
    while True:
        features, _ = pivoted_cholesky(kernel, rows[pool], tolerance, max_rank)
        if len(pool) == len(rows):
            return features
        if features.error > bound:
            raise ValueError(
                f"{describe(kernel)} needs more than {max_rank} features for tolerance {tolerance:g} on "
                f"{len(rows):,} rows; widen the kernel, raise the tolerance, use random_features, "
                f"or fit on at most {_POOL_ROWS:,} rows"
            )
        diagonal = _host_diagonal(kernel, rows)
        kept = [(features(rows[block]) ** 2).sum(axis=1) for block in row_blocks(len(rows), features.rank)]
        residual = (diagonal - np.concatenate(kept)) / max(diagonal.max(), np.finfo(float).tiny)
        poorly_fitted = np.setdiff1d(np.flatnonzero(residual > bound), pool)
        if not len(poorly_fitted):
            return Landmarks(kernel, features.points, features.transform, max(residual.max(), 0))
        pool = np.union1d(pool, poorly_fitted[sample_indices(len(poorly_fitted), _POOL_ROWS)])


def greedy_factor(
    kernel: Kernel, rows: Float[Array, "rows columns"], rank: int
) -> tuple[Int[Array, " rank"], Float[Array, "rows rank"], Scalar]:
    """Return the pivots, factor and relative error of `rank` steps of pivoted Cholesky in JAX, with no gradient."""
    kernel, rows = stop_gradient((kernel, rows))
    diagonal = kernel.diagonal(rows)
    largest = jnp.maximum(diagonal.max(), jnp.finfo(rows.dtype).tiny)
    floor = _SMALLEST_PIVOT * jnp.finfo(rows.dtype).eps * largest

    def step(carry: tuple[jax.Array, jax.Array], index: jax.Array) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        factor, residual = carry
        pivot = residual.argmax()
        explained = matmul(jax.lax.dynamic_index_in_dim(factor, pivot, 1, keepdims=False), factor)
        column = kernel(rows[pivot][None], rows)[0] - explained
        column = jnp.where(residual[pivot] > floor, column / jnp.sqrt(jnp.maximum(residual[pivot], floor)), 0)
        return (factor.at[index].set(column), (residual - column**2).at[pivot].set(-1)), pivot

    empty = jnp.zeros((rank, len(rows)), rows.dtype)
    (factor, residual), pivots = jax.lax.scan(step, (empty, diagonal), jnp.arange(rank))
    return pivots, factor.T, jnp.maximum(residual.max(), 0) / largest


def with_rank(kernel: Kernel, rows: Float[Array, "rows columns"], rank: int) -> Landmarks:
    """Return a map of `rank` features as a pure function. It is exact if `rank` is the number of rows."""
    validity.check(kernel, rows)
    if rank >= len(rows):
        points, error = rows, jnp.zeros((), rows.dtype)
    else:
        pivots, _, error = greedy_factor(kernel, rows, rank)
        points = rows[pivots]
    return Landmarks(kernel, points, inverse_root(kernel(points), 0.0), error)


def automatic_rank(rows: int, columns: int) -> int:
    """Return a static rank that exceeds the degrees of freedom which a regression on so many rows can use.

    Those grow about as √rows, and faster with each of the first few columns.
    """
    wanted = _RANK_PER_ROOT_ROW * rows**0.5 * min(columns, _RANK_COLUMNS)
    return min(rows, max(_LEAST_RANK, _VECTOR_WIDTH * int(np.ceil(wanted / _VECTOR_WIDTH))))


def feature_map(kernel: Kernel, rows: Array, tolerance: float = TOLERANCE, rank: int | None = None) -> Landmarks:
    """Return the map for `rows` of either library. On JAX arrays a tolerance of 0 asks for the dense form."""
    if isinstance(rows, jax.Array):
        return with_rank(kernel, rows, static_rank(rows, tolerance, rank))
    if rank is None:
        return factorize(kernel, rows, tolerance)
    return pivoted_cholesky(kernel, rows[sample_indices(len(rows), _POOL_ROWS)], tolerance, rank)[0]


def static_rank(rows: Array, tolerance: float, rank: int | None) -> int:
    """Return `rank` if it is given, or else the automatic rank, or the number of rows if `tolerance` is 0."""
    return min(len(rows), rank or (automatic_rank(*rows.shape) if tolerance else len(rows)))
