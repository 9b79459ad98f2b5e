"""Ridge regression on features as a linear smoother, with closed-form leave-out residuals."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul, namespace
from ci_measures.core.batching import eigh
from ci_measures.regression.design import Design, squared_hat_diagonal, squared_row_norms
from ci_measures.regression.groups import Groups

_LEAST_SLACK = 1e-8  # of 1 − leverage, which round-off can make negative


def _inflated(residuals: Array, leverage: Array, power: float) -> Array:
    """Return the residuals divided by (1 − leverage) to this power."""
    return residuals * (1 - leverage).clip(min=_LEAST_SLACK)[:, None] ** -power


def undo_leverage(
    residuals: Float[Array, "rows outputs"], root: Design, power: float, groups: Groups | None
) -> Float[Array, "rows outputs"]:
    """Return (I − S)^(−power) · residuals, where S is the part of root · rootᵀ within each row or group."""
    if groups is None:
        return _inflated(residuals, squared_row_norms(root), power)
    result = np.empty_like(residuals)
    for rows in groups.by_size:
        block, wide = root[rows], rows.shape[1] <= root.shape[1]
        # Decompose whichever of B Bᵀ and Bᵀ B is smaller.
        values, vectors = np.linalg.eigh(block @ block.mT if wide else block.mT @ block)
        gain = np.maximum(1 - values, _LEAST_SLACK) ** -power - 1
        if not wide:
            vectors, gain = block @ vectors, gain / np.maximum(values, 1e-12)
        result[rows] = residuals[rows] + vectors @ (gain[..., None] * (vectors.mT @ residuals[rows]))
    return result


@dataclasses.dataclass(frozen=True)
class Smoother:
    """The hat matrix A = root · rootᵀ of a ridge regression on the rows it was fitted to."""

    root: Design
    groups: Groups | None = None

    @classmethod
    def from_features(cls, features: Float[Array, "rows rank"], scaled_ridge: Any) -> Self:
        return cls(matmul(features, ridge.inverse_root(matmul(features.T, features), scaled_ridge)))

    def with_groups(self, groups: Groups | None) -> "Smoother":
        return self if groups is self.groups else Smoother(self.root, groups)

    @functools.cached_property
    def leverage(self) -> np.ndarray:
        return squared_row_norms(self.root)

    @property
    def degrees_of_freedom(self) -> float:
        return float(self.leverage.sum())

    @functools.cached_property
    def _lost_variance(self) -> np.ndarray:
        return 2 * self.leverage - squared_hat_diagonal(self.root)

    def residuals(self, targets: Float[Array, "rows outputs"]) -> Float[Array, "rows outputs"]:
        return targets - matmul(self.root, matmul(self.root.T, targets))

    def left_out(self, residuals: Float[Array, "rows outputs"]) -> Float[Array, "rows outputs"]:
        """Return what the residuals would be if each row, or each group, had been left out of the fit."""
        if self.groups is None:
            return _inflated(residuals, self.leverage, 1.0)
        return undo_leverage(residuals, self.root, 1.0, self.groups)

    def studentized(self, residuals: np.ndarray) -> np.ndarray:
        """Return the residuals rescaled to the variance of the noise. Their own covariance is (I − A)² times that."""
        if self.groups is None:
            return _inflated(residuals, self._lost_variance, 0.5)
        twice = 2 * np.eye(self.root.shape[1]) - self.root.T @ self.root
        return undo_leverage(residuals, self.root @ np.linalg.cholesky(twice), 0.5, self.groups)


def leave_out_errors(
    features: Float[Array, "rows rank"],
    targets: Float[Array, "rows outputs"],
    scaled_ridges: Float[Array, " ridges"],
    groups: Groups | None = None,
) -> Float[Array, " ridges"]:
    """Return the sum of the squared leave-out residuals, for each value of rows · ridge."""
    vectors, scales = ridge.spectrum(matmul(features.T, features), scaled_ridges)
    rotated = matmul(features, vectors)
    projected = matmul(rotated.T, targets)
    if namespace(scales) is np and groups is None and targets.shape[1] > 2 * len(projected):
        # Every fit lies in the span of `projected`'s rows, so the rest of a row counts by its length alone.
        basis, triangle = np.linalg.qr(projected.T)
        inside = targets @ basis
        outside = np.sqrt(((targets**2).sum(axis=1) - (inside**2).sum(axis=1)).clip(0))
        targets, projected = np.column_stack([inside, outside]), np.pad(triangle.T, ((0, 0), (0, 1)))

    def error(scale: Array) -> Array:
        residuals = targets - matmul(rotated, scale[:, None] ** 2 * projected)
        return (undo_leverage(residuals, rotated * scale[None], 1.0, groups) ** 2).sum()

    if namespace(scales) is np:
        return np.array(list(map(error, scales)))
    # The same sum, arranged so that all the ridges share two matrix products.
    slack = (1 - matmul(scales**2, rotated.T**2)).clip(min=_LEAST_SLACK)
    weights = (scales[:, None, :] ** 2 * projected.T[None]).reshape(-1, len(projected))
    fitted = matmul(weights, rotated.T).reshape(len(scales), *targets.T.shape)
    return (((targets.T[None] - fitted) / slack[:, None]) ** 2).sum(axis=(1, 2))


def principal_components(
    values: Float[Array, "rows columns"], count: int, centred: bool = True
) -> Float[Array, "rows _"]:
    """Return at most `count` columns that keep most of the variance of `values`, at its scale."""
    values = values - values.mean(axis=0, keepdims=True) if centred else values
    if values.shape[1] <= count:
        return values
    xp = namespace(values)
    if len(values) >= values.shape[1]:
        return matmul(values, eigh(matmul(values.T, values))[1][:, -count:])
    variances, vectors = eigh(matmul(values, values.T))
    return (vectors * xp.sqrt(variances.clip(min=0))[None])[:, -count:]
