"""What a regressor is, and what the library's own ones share."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ci_measures.core import checks, ridge
from ci_measures.core.arrays import Array, LazyRows, Scalar, as_rows, matmul, namespace, to_device, to_host
from ci_measures.core.pytree import Module
from ci_measures.features import Landmarks, row_blocks
from ci_measures.kernels import Kernel
from ci_measures.regression.groups import Groups
from ci_measures.regression.smoother import undo_leverage
from ci_measures.system import sharding


@runtime_checkable
class Regressor(Protocol):
    """Anything that estimates E[targets | Y]. Every scikit-learn regressor is one."""

    def fit(self, y: Any, targets: Any, /) -> Any:
        """Return an object whose `predict(y)` gives (rows, outputs). If it is a pytree, `predict` runs under `jit`.

        Args:
          y: (rows, columns). Class labels come as indicators.
          targets: (rows, outputs).
        """


class ConditionalMean(Module):
    """A fitted regression μ̂(y) = intercept + φ(y) · weights. The cost of `predict` does not depend on `rows`.

    Attributes:
      features: the map φ. Its `error` is how far it is from the kernel.
      weights: (features, outputs).
      ridge: λ in (K + rows · λ · I)⁻¹.
      loo_error: the mean squared norm of the leave-one-out residuals, on `selection_rows` of the `rows`.
      rows: how many rows it was fitted to.
      selection_rows: how many of them chose the kernel and the ridge.
      intercept: (1, outputs), or None.
    """

    features: Any
    weights: Float[Array, "rank outputs"]
    ridge: Scalar
    loo_error: Scalar
    rows: Scalar
    selection_rows: Scalar
    intercept: Float[Array, "1 outputs"] | None = None

    @property
    def kernel(self) -> Kernel:
        """The kernel on Y."""
        return self.features.kernel

    def predict(self, y: Any) -> Float[Array, "rows outputs"]:
        """Return the estimate of E[targets | Y = y].

        Args:
          y: rows with the columns that were fitted.
        """
        varying = self.features.weighted_sum(as_rows(y, namespace(self.weights, y)), self.weights)
        return varying if self.intercept is None else self.intercept + varying

    __call__ = predict

    def padded(self) -> "ConditionalMean":
        """Return the same function with zero features added, so that fits of similar rank share a compilation."""
        if not isinstance(self.features, Landmarks) or isinstance(self.weights, jax.Array):
            return self
        features = self.features.padded()
        weights = np.pad(self.weights, ((0, features.rank - len(self.weights)), (0, 0)))
        return ConditionalMean(**{**vars(self), "features": features, "weights": weights})


@dataclasses.dataclass(frozen=True)
class Regression:
    """The quality of one regression on Y."""

    target: tuple[str, ...]
    kernel: str
    rows: int
    r_squared: float  # on rows, or groups, that were left out
    degrees_of_freedom: float | None  # unknown for a regressor from outside the library


class Problem(NamedTuple):
    """One regression's checked data, all in NumPy or all in JAX."""

    y: Array
    targets: Any  # an array, or `LazyRows`
    labels: tuple[bool, ...]
    groups: Groups | None
    mask: Array | None  # as a column of 0 and 1
    intercept: Array | None

    @property
    def rows(self) -> Any:
        return float(len(self.y)) if self.mask is None else self.mask.sum()

    def masked(self, values: Array) -> Array:
        return values if self.mask is None else values * self.mask

    def centred(self, rows: Any = slice(None)) -> Array:
        return self.masked(self.targets[rows] if self.intercept is None else self.targets[rows] - self.intercept)

    def solve(self, features: Any, strength: Scalar, loo_error: Any = None, selected_on: int = 0) -> ConditionalMean:
        """Return the fit that solves (ΦᵀΦ + rows · strength · I) weights = Φᵀ targets, in NumPy block by block."""
        gram, cross = 0.0, 0.0
        for block in row_blocks(len(self.y), features.rank) if isinstance(self.y, np.ndarray) else [slice(None)]:
            design, targets = self.masked(features(self.y[block])), self.centred(block)
            gram, cross = gram + sharding.large_product(design.T, design), cross + matmul(design.T, targets)
        root = ridge.inverse_root(gram, self.rows * strength)
        weights = matmul(root, matmul(root.T, cross))
        if loo_error is None:  # only in JAX, where one block holds all rows and the error needs a gradient
            left_out = undo_leverage(targets - matmul(design, weights), matmul(design, root), 1.0, None)
            loo_error = (left_out**2).sum() / self.rows
        selection_rows = float(selected_on) or self.rows
        return ConditionalMean(features, weights, strength, loo_error, self.rows, selection_rows, self.intercept)


class KernelRegressor(Module):
    """The base of the library's regressors. A subclass chooses features of Y and a ridge, and `Problem` solves."""

    intercept = True  # each subclass makes this a field, in its own place among its arguments

    def fit(
        self,
        y: Any,
        targets: Any,
        *,
        labels: Sequence[bool] | bool = False,
        groups: Groups | None = None,
        mask: Bool[Array, " rows"] | None = None,
    ) -> ConditionalMean:
        """Return a fit of E[targets | Y]. On JAX arrays this is pure; on NumPy arrays it runs eagerly, in float64.

        Args:
          y: one row per observation.
          targets: one row per observation.
          labels: which columns of `y` are class labels.
          groups: units whose rows are left out together. Tests pass this; NumPy only.
          mask: False for rows to leave out, where their number is traced. JAX only.
        """
        xp = namespace(self, y, targets, mask)
        y, targets = (a if isinstance(a, LazyRows) else as_rows(a, xp).astype(float) for a in (y, targets))
        checks.same_length(y=y, targets=targets)
        if xp is np and not all(isinstance(a, LazyRows) or np.isfinite(a).all() for a in (y, targets)):
            raise ValueError("y or the targets have missing or infinite values")
        shares = None if mask is None else jnp.asarray(mask, float)[:, None]
        problem = Problem(y, targets, tuple(np.broadcast_to(labels, y.shape[1]).tolist()), groups, shares, None)
        if self.intercept:
            blocks = row_blocks(len(y), targets.shape[1]) if xp is np else [slice(None)]
            total = sum(problem.centred(block).sum(axis=0, keepdims=True) for block in blocks)
            problem = problem._replace(intercept=total / problem.rows)
        return (to_host if xp is np else to_device)(self)._fit(problem)

    @abc.abstractmethod
    def _fit(self, problem: Problem) -> ConditionalMean: ...
