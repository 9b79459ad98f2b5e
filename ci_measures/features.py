"""Feature maps: from a kernel and data to a function φ with φ(a) φ(b)ᵀ ≈ k(a, b).

Maps are built on the host in float64, where ranks may depend on the data, and applied anywhere.
"""

from typing import Any, TypeAlias

import numpy as np
from scipy.linalg import lapack

from ci_measures._arrays import Array, matmul, namespace, spread
from ci_measures._pytree import pytree
from ci_measures.kernels import Kernel, Radial, describe

TOLERANCE = 1e-6
MAX_RANK = 8192
_ROUND_OFF = 1e-13
_POOL_ROWS = 8192
_BLOCK_ENTRIES = 2**18  # a block of kernel values that stays in the cache


@pytree
class Landmarks:
    """φ(a) = k(a, points) · transform: the projection of k(a, ·) on the span of a few rows."""

    kernel: Kernel
    points: Array
    transform: Array
    error: Array  # the largest |k − φφᵀ| on the rows it was built from, relative to the largest k

    @property
    def rank(self) -> int:
        return self.transform.shape[1]

    def __call__(self, rows: Array) -> Array:
        return matmul(self.kernel.gram(rows, self.points), self.transform)

    def times(self, rows: Array, weights: Array) -> Array:
        """φ(rows) · weights, without forming φ."""
        return matmul(self.kernel.gram(rows, self.points), matmul(self.transform, weights))

    def padded(self, rank: int) -> "Landmarks":
        """The same map with zero features added, so that maps of similar rank share a compilation."""
        points = np.pad(self.points, ((0, max(rank - len(self.points), 0)), (0, 0)), mode="edge")
        transform = np.pad(self.transform, ((0, len(points) - len(self.points)), (0, rank - self.rank)))
        return Landmarks(self.kernel, points, transform, self.error)


@pytree
class Fourier:
    """Random Fourier features (Rahimi and Recht, 2007). The error falls like 1 / √rank."""

    kernel: Kernel
    centre: Array
    frequencies: Array
    error: Array  # as for `Landmarks`, but measured on a sample of the rows

    @property
    def rank(self) -> int:
        return 2 * self.frequencies.shape[1]

    def __call__(self, rows: Array) -> Array:
        phases = matmul(rows - self.centre, self.frequencies)
        xp = namespace(phases)
        return xp.concatenate([xp.cos(phases), xp.sin(phases)], axis=1) * (2 / self.rank) ** 0.5

    def times(self, rows: Array, weights: Array) -> Array:
        return matmul(self(rows), weights)


FeatureMap: TypeAlias = Landmarks | Fourier


def times(features_and_weights: tuple[Any, Array], rows: Array) -> Array:
    """`features.times(rows, weights)`, in the form that a pass over blocks of rows takes."""
    features, weights = features_and_weights
    return features.times(rows, weights)


def row_blocks(rows: int, width: int) -> list[slice]:
    """Slices that cover `rows`, sized for arrays of `width` columns."""
    size = max(1024, _BLOCK_ENTRIES // max(width, 1))
    return [slice(start, start + size) for start in range(0, rows, size)]


def pivoted_cholesky(kernel: Kernel, rows: np.ndarray, tolerance: float, max_rank: int) -> tuple[Landmarks, np.ndarray]:
    """A map and its values on `rows`, grown until `tolerance` or `max_rank`; `error` says which.

    Pivots are taken a block at a time, so the work is matrix products. As k − φφᵀ is positive
    semi-definite, its diagonal bounds every entry.
    """
    missing = kernel.diagonal(rows)
    largest = max(missing.max(), np.finfo(float).tiny)
    threshold = max(tolerance, _ROUND_OFF) * largest
    factor, pivots = np.empty((len(rows), 0)), np.empty(0, int)
    while len(pivots) < max_rank and missing.max() > threshold:
        # Small pivots wait for the large ones, which keeps the triangle well conditioned.
        floor = max(threshold, 1e-3 * missing.max())
        live = np.flatnonzero(missing > floor)
        evenly = np.linspace(0, len(live) - 1, min(len(live), max(48, len(pivots))), dtype=int)
        tried = np.union1d(live[evenly], [missing.argmax()])
        block = kernel.gram(rows[tried], rows[tried]) - factor[tried] @ factor[tried].T
        triangle, order, count, _ = lapack.dpstrf(block, tol=floor, lower=True)
        count = min(count, max_rank - len(pivots))
        if count == 0:
            break
        chosen = tried[order[:count] - 1]
        columns = kernel.gram(rows, rows[chosen]) - factor @ factor[chosen].T
        columns = columns @ inverse_of_lower(np.tril(triangle[:count, :count])).T
        missing = missing - np.einsum("ij,ij->i", columns, columns)
        factor, pivots = np.hstack([factor, columns]), np.concatenate([pivots, chosen])
    if not len(pivots):  # the kernel is zero on these rows
        return Landmarks(kernel, rows[:1], np.zeros((1, 1)), 0.0), np.zeros((len(rows), 1))
    error = max(missing.max(), 0) / largest
    return Landmarks(kernel, rows[pivots], inverse_of_lower(np.tril(factor[pivots])).T, error), factor


def inverse_of_lower(triangle: np.ndarray) -> np.ndarray:
    """The inverse of a lower-triangular matrix, which is overwritten."""
    return lapack.dtrtri(triangle, lower=True, overwrite_c=True)[0]


def factorize(kernel: Kernel, rows: np.ndarray, tolerance: float = TOLERANCE) -> Landmarks:
    """A map whose error is at most `tolerance` on all of `rows`, or a ValueError.

    Where the kernel has full rank, or `tolerance` is 0, every row that adds more than round-off becomes a
    landmark. That is the dense form.
    """
    pool = spread(len(rows), _POOL_ROWS)
    # Beyond the pool, a rank near the pool's size would only be the start.
    max_rank = MAX_RANK if len(pool) == len(rows) else MAX_RANK // 4
    bound = max(tolerance, 100 * _ROUND_OFF)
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
        diagonal = kernel.diagonal(rows)
        kept = [(features(rows[block]) ** 2).sum(axis=1) for block in row_blocks(len(rows), features.rank)]
        missing = (diagonal - np.concatenate(kept)) / max(diagonal.max(), np.finfo(float).tiny)
        uncovered = np.setdiff1d(np.flatnonzero(missing > bound), pool)
        if not len(uncovered):
            return Landmarks(kernel, features.points, features.transform, max(missing.max(), 0))
        pool = np.union1d(pool, uncovered[spread(len(uncovered), _POOL_ROWS)])


def random_fourier(kernel: Kernel, rows: np.ndarray, count: int, seed: int) -> Fourier:
    """About `count` random features for a Gaussian, Laplace, Matérn or inverse multiquadric kernel."""
    if not isinstance(kernel, Radial):
        raise ValueError(f"random features need a kernel with a bandwidth, got {describe(kernel)}")
    rng = np.random.default_rng(seed)
    pairs = (count + 1) // 2
    frequencies = rng.normal(size=(rows.shape[1], pairs)) * kernel.mixing_scales(rng, pairs)
    frequencies /= np.reshape(kernel.bandwidth, (-1, 1))
    centre, sample = np.median(rows, axis=0), rows[spread(len(rows), 256)]
    values = Fourier(kernel, centre, frequencies, 0.0)(sample)
    return Fourier(kernel, centre, frequencies, np.abs(values @ values.T - kernel(sample)).max())
