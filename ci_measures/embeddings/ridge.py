"""Ridge regression on features as a linear smoother, with closed-form leave-out residuals."""

import dataclasses
import functools
from typing import Self

import numpy as np

from ci_measures._arrays import by_first_appearance


@dataclasses.dataclass(frozen=True)
class Groups:
    """Which rows repeat a unit. `codes` numbers the units from 0."""

    codes: np.ndarray

    @classmethod
    def of(cls, labels: np.ndarray) -> Self:
        """Units are numbered as they first appear, so their names do not matter."""
        return cls(by_first_appearance(labels))

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes)

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The rows, unit by unit."""
        return np.argsort(self.codes, kind="stable")

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @functools.cached_property
    def by_size(self) -> list[np.ndarray]:
        """For each size, a (units, size) array of rows."""
        return [self.order[self.starts[self.sizes == s, None] + np.arange(s)] for s in np.unique(self.sizes)]

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values[self.order], self.starts, axis=0)

    def design_effect(self, residuals: np.ndarray) -> float:
        """How many rows are worth one independent row, given how alike a unit's residuals are."""
        return max(1.0, float((self.sum(residuals) ** 2).sum() / max((residuals**2).sum(), 1e-300)))


def subset(groups: Groups | None, rows: np.ndarray) -> Groups | None:
    return None if groups is None else Groups.of(groups.codes[rows])


def inflate(residuals: np.ndarray, root: np.ndarray, power: float, groups: Groups | None) -> np.ndarray:
    """(I − S)^(−power) · residuals, where S is the part of root · rootᵀ within each row or group."""
    if groups is None:
        return residuals * np.maximum(1 - np.einsum("ij,ij->i", root, root), 1e-8)[:, None] ** -power
    result = np.empty_like(residuals)
    for rows in groups.by_size:
        block, wide = root[rows], rows.shape[1] <= root.shape[1]
        # Decompose whichever of B Bᵀ and Bᵀ B is smaller.
        values, vectors = np.linalg.eigh(block @ block.mT if wide else block.mT @ block)
        gain = np.maximum(1 - values, 1e-8) ** -power - 1
        if not wide:
            vectors, gain = block @ vectors, gain / np.maximum(values, 1e-12)
        result[rows] = residuals[rows] + vectors @ (gain[..., None] * (vectors.mT @ residuals[rows]))
    return result


@dataclasses.dataclass(frozen=True)
class Smoother:
    """The hat matrix A = root · rootᵀ of a ridge regression on the rows it was fitted to."""

    root: np.ndarray
    groups: Groups | None = None

    @property
    def degrees_of_freedom(self) -> float:
        return float(np.vdot(self.root, self.root))

    def residuals(self, targets: np.ndarray) -> np.ndarray:
        return targets - self.root @ (self.root.T @ targets)

    def left_out(self, residuals: np.ndarray) -> np.ndarray:
        """What the residuals would be if each row, or each group, had been left out of the fit."""
        return inflate(residuals, self.root, 1.0, self.groups)

    def studentized(self, residuals: np.ndarray) -> np.ndarray:
        """Residuals scaled back to the variance of the noise, of which they keep (I − A)²."""
        twice = 2 * np.eye(self.root.shape[1]) - self.root.T @ self.root
        return inflate(residuals, self.root @ np.linalg.cholesky(twice), 0.5, self.groups)


def leave_out_errors(
    features: np.ndarray, targets: np.ndarray, ridges: np.ndarray, groups: Groups | None = None
) -> np.ndarray:
    """For each ridge, the mean squared leave-one-out residual. One eigendecomposition serves them all."""
    values, vectors = np.linalg.eigh(features.T @ features)
    rotated = features @ vectors
    errors = []
    for ridge in ridges:
        smoother = Smoother(rotated / np.sqrt(np.maximum(values, 0) + len(features) * ridge), groups)
        errors.append((smoother.left_out(smoother.residuals(targets)) ** 2).sum() / len(features))
    return np.array(errors)
