"""The base class of the penalties, and the argument checks and batch regression that they share."""

import abc
import warnings
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ci_measures.core import checks, integers
from ci_measures.core.arrays import Array, Scalar, as_rows, is_traced, safe_sqrt
from ci_measures.core.pytree import Module
from ci_measures.estimators import BatchSmoother, Gram, kernel_gram
from ci_measures.features import TOLERANCE, Landmarks, feature_map
from ci_measures.kernels import Gaussian, Kernel, validity
from ci_measures.kernels.base import as_float
from ci_measures.penalties import storage
from ci_measures.penalties.held_fixed import held_fixed
from ci_measures.penalties.padding import EVERY_ROW, MIN_BATCH_ROWS, RealRows
from ci_measures.regression.fit_rows import FitRows

Labels: TypeAlias = Sequence[bool] | bool | None

LIGHT_RIDGE = 0.01  # rows · ridge. It is small, so that the regression removes nearly all of the mean given Y
_DENSE_BATCH = 512  # up to this many rows, a dense solve is as quick as a low-rank one
_BATCH_RANK = 512  # from this rank on, a batch's regression stays dense
_LARGEST_LABEL = 2**24  # float32 merges larger integers


class Penalty(storage.Storable):
    """A fitted penalty: a pytree, called as `penalty(features, z=z, y=y)` for a scalar.

    A subclass declares its fields, and gives `__call__`, and `fit` if it has anything to fit.
    """

    @classmethod
    def fit(cls, *, z: Any, y: Any) -> Self:
        """Return the penalty, fitted on held-out (z, y) pairs. Call it once, before training.

        Args:
          z: what the features should not depend on, one row per example.
          y: what they may depend on.
        """
        return cls()

    @abc.abstractmethod
    def __call__(self, features: Any, *, z: Any, y: Any, mask: Any = None) -> jax.Array:
        """Return the penalty of one batch, to be multiplied by γ and added to the loss.

        Args:
          features: a prediction or a layer, one row per example. Further axes are flattened into columns.
          z: the batch's rows, with the columns that were fitted.
          y: likewise.
          mask: False for rows of padding, which may hold anything. With under four real rows the penalty is 0.
            A subclass of your own need not take it.
        """


def _guess_labels(name: str, matrix: np.ndarray) -> list[bool]:
    """Return whether each column of integers holds class labels, and warn where that is unclear."""
    for question in filter(None, (integers.ambiguity(name, column) for column in matrix.T)):
        warnings.warn(
            f"{question} Pass {name}_labels=False for a quantity, or {name}_labels=True for classes.", stacklevel=5
        )
    # Row numbers are taken for labels, so that they are refused as identifiers.
    return [integers.are_classes(c) or bool(c.min() in (0, 1) and len(np.unique(c)) > len(c) / 2) for c in matrix.T]


def _refuse_identifiers(name: str, rows: FitRows) -> None:
    for column in rows.values.T[rows.categorical]:
        classes = len(np.unique(column))
        if classes > max(integers.FEW_CLASSES, len(column) / 2) or np.abs(column).max() > _LARGEST_LABEL:
            raise ValueError(
                f"{name} holds integers, which are read as class labels, but its {classes} values in "
                f"{len(column)} rows look like identifiers; cast it to float if it is a quantity"
            )


def checked_rows(name: str, values: Any, labels: Labels, kernel: object = None, pure: bool = False) -> FitRows:
    """Return the checked rows, and which columns are class labels. Without `labels` or a kernel, that is guessed.

    `pure` says that the fit has a static rank, so it runs on JAX arrays, which may be traced.
    """
    traced = is_traced(values)
    if traced and not pure:
        raise ValueError(f"{name} is traced: give a static rank=, or fit outside jit, grad and vmap")
    array = (jnp if traced else np).asarray(values)
    if array.dtype.kind in "OSU" or array.ndim == 0:
        raise ValueError(f"{name} must be an array of numbers; encode class labels as integers")
    if len(array) < MIN_BATCH_ROWS or not array.size:
        raise ValueError(f"{name} has shape {array.shape}: fitting needs at least {MIN_BATCH_ROWS} rows")
    matrix = as_rows(array.astype(float), jnp if traced else np)
    if not traced and (bad := int((~np.isfinite(matrix)).sum())):
        raise ValueError(f"{name} has {bad} missing or infinite values")
    if not traced and np.abs(matrix).max() > np.finfo(jax.dtypes.canonicalize_dtype(float)).max:
        raise ValueError(f"{name} reaches {np.abs(matrix).max():.1e}, which is beyond single precision; rescale it")
    validity.check(kernel, matrix)
    if labels is None and kernel is None and array.dtype.kind in "iu":
        if traced:
            raise ValueError(f"{name} holds traced integers: pass {name}_labels=True for classes, or False")
        labels = _guess_labels(name, matrix)
    elif labels is None:
        labels = kernel is None and array.dtype.kind == "b"
    rows = FitRows(matrix, np.broadcast_to(labels, matrix.shape[1]).tolist())
    if not traced and kernel is None:
        _refuse_identifiers(name, rows)
    return rows._replace(values=jnp.asarray(matrix, float)) if pure else rows


def checked_pair(
    z: Any, y: Any, labels: tuple[Labels, Labels], kernels: tuple[Any, Any], rank: int | None = None
) -> tuple[FitRows, FitRows]:
    """Return the checked rows of Z and of Y. `labels` and `kernels` are in that order too."""
    checks.same_index(z=z, y=y)
    checks.approximation(0.0, rank)
    z_rows = checked_rows("z", z, labels[0], kernels[0], pure=bool(rank))
    y_rows = checked_rows("y", y, labels[1], kernels[1], pure=bool(rank))
    checks.same_length(z=z_rows.values, y=y_rows.values)
    return z_rows, y_rows


def batch(name: str, values: Any, columns: int | None = None) -> jax.Array:
    """Return a batch as a JAX matrix, with as many columns as the penalty was fitted on."""
    if values is None:
        raise ValueError(f"this penalty needs {name}")
    rows = as_rows(values if hasattr(values, "dtype") and not hasattr(values, "to_numpy") else np.asarray(values), jnp)
    if columns is not None and rows.shape[1] != columns:
        raise ValueError(f"{name} has {rows.shape[1]} columns, but the penalty was fitted on {columns}")
    return rows


def batches(
    features: Any, z: Any, y: Any, mask: Any, columns: tuple[int, int]
) -> tuple[jax.Array, jax.Array, jax.Array, RealRows]:
    """Return a call's checked features, Z and Y, with real rows in place of any padding, and the real rows."""
    features, z, y = batch("features", features), batch("z", z, columns[0]), batch("y", y, columns[1])
    real = RealRows.of(mask, features=features, z=z, y=y)
    return real.filled(features), real.filled(z), real.filled(y), real


def unit_scaled(features: Float[Array, "rows columns"], real: RealRows = EVERY_ROW) -> Float[Array, "rows columns"]:
    """Return the features centred, and scaled to a total variance of 1. Constant features become 0."""
    centred = real.centred(features)
    return centred / safe_sqrt(real.mean(centred**2).sum() + 1e-12)


def feature_gram(kernel: Kernel | None, features: Array, real: RealRows) -> Gram:
    """Return the features' Gram. The default bandwidth is the batch's spread, so shrinking features gains nothing."""
    if kernel is None:
        kernel, features = Gaussian(), unit_scaled(features, real)
    return real.gram(kernel_gram(kernel, features))


class BatchRegression(Module):
    """A kernel ridge regression on Y that is fitted anew on each batch. On large batches it uses low-rank features."""

    kernel: Kernel
    ridge: Scalar | None  # None stands for `scaled_ridge` / batch size
    scaled_ridge: Scalar
    features: Landmarks | None  # None where the kernel's rank is too high to help

    @classmethod
    def fit(cls, y: FitRows, kernel: Kernel, ridge: Any, scaled_ridge: float, rank: int | None) -> Self:
        if ridge is not None:
            checks.positive("ridge", ridge)
        features = feature_map(y.with_same_arrays(kernel), y.values, TOLERANCE, rank or _BATCH_RANK)
        low_rank = features.rank < min(_BATCH_RANK, len(y.values) / 2)
        return cls(kernel, as_float(ridge), scaled_ridge, features.padded() if low_rank else None)

    def ridge_for(self, rows: Scalar) -> Scalar:
        return self.scaled_ridge / rows if self.ridge is None else self.ridge

    def smoother(self, y: Float[Array, "rows columns"], real: RealRows) -> BatchSmoother:
        """Return the linear map from a batch's targets to their fitted values. It leaves out rows of padding."""
        if len(y) < MIN_BATCH_ROWS:
            raise ValueError(f"a batch of {len(y)} rows is too small: this estimator needs {MIN_BATCH_ROWS}")
        strength = self.ridge_for(real.count(y)) * (real.count(y) / len(y))
        if self.features is None or len(y) <= _DENSE_BATCH:
            return BatchSmoother.dense(real.matrix(self.kernel(y)), strength)
        return BatchSmoother.factored(real.zeroed(held_fixed(self.features)(y)), strength)
