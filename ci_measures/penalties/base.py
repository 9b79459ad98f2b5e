"""What the penalties share: the calling convention, checks at the boundary, and saving."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures import _checks
from ci_measures._arrays import Array, as_rows, safe_sqrt, spread
from ci_measures._pytree import pytree
from ci_measures.estimators import BatchSmoother, Gram, kernel_gram
from ci_measures.features import TOLERANCE, Landmarks, pivoted_cholesky
from ci_measures.kernels import Gaussian, Kernel, default_kernel
from ci_measures.penalties import storage

_MIN_FIT_ROWS = 4
_DENSE_BATCH = 512
_BATCH_RANK = 512


class Penalty(storage.Storable):
    """A fitted penalty: a pytree, called as `penalty(features, z=z, y=y)` for a scalar.

    Each argument has one row per example, and further axes are flattened into columns.
    """

    def __call__(self, features: Any, *, z: Any, y: Any) -> jax.Array:
        raise NotImplementedError


class HeldOut(NamedTuple):
    """Checked float64 rows to fit on."""

    values: np.ndarray
    categorical: list[bool]

    def default_kernel(self, width: float = 1.0) -> Kernel:
        return default_kernel(self.values, self.categorical, width)


def _held_out(name: str, values: Any, labels: Sequence[bool] | bool | None) -> HeldOut:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        raise ValueError(f"{name} is traced: fit a penalty outside jit, grad and vmap, then pass it in")
    array = np.asarray(values)
    if array.dtype.kind in "OSU" or array.ndim == 0:
        raise ValueError(f"{name} must be an array of numbers; encode class labels as integers")
    rows = as_rows(array.astype(np.float64), np)
    if len(rows) < _MIN_FIT_ROWS or not rows.size:
        raise ValueError(f"{name} has shape {array.shape}: fitting needs at least {_MIN_FIT_ROWS} rows")
    if bad := int((~np.isfinite(rows)).sum()):
        raise ValueError(f"{name} has {bad} missing or infinite values")
    if labels is None:
        labels = array.dtype.kind in "biu"
    return HeldOut(rows, np.broadcast_to(labels, rows.shape[1]).tolist())


def held_out(name: str, values: Any, labels: Sequence[bool] | bool | None, kernel: object = None) -> HeldOut:
    """Integer and boolean arrays are class labels, unless `labels` says otherwise or a kernel is given."""
    result = _held_out(name, values, labels if kernel is None else False)
    for column in result.values.T[result.categorical]:
        classes = len(np.unique(column))
        if classes > max(20, len(column) / 2) or np.abs(column).max() > 2**24:
            raise ValueError(
                f"{name} holds integers, which are read as class labels, but its {classes} values in "
                f"{len(column)} rows look like identifiers; cast it to float if it is a quantity"
            )
    return result


def held_out_pair(z: Any, y: Any, labels: tuple[Any, Any], kernels: tuple[Any, Any]) -> tuple[HeldOut, HeldOut]:
    _checks.same_index(z=z, y=y)
    pair = held_out("z", z, labels[0], kernels[0]), held_out("y", y, labels[1], kernels[1])
    _checks.same_length(z=pair[0].values, y=pair[1].values)
    return pair


def batch(name: str, values: Any, columns: int | None = None) -> jax.Array:
    """A batch as a JAX matrix, with as many columns as the penalty was fitted on."""
    if values is None:
        raise ValueError(f"this penalty needs {name}")
    rows = as_rows(values if hasattr(values, "dtype") and not hasattr(values, "to_numpy") else np.asarray(values), jnp)
    if columns is not None and rows.shape[1] != columns:
        raise ValueError(f"{name} has {rows.shape[1]} columns, but the penalty was fitted on {columns}")
    return rows


def unit_scaled(features: Array) -> Array:
    """Centred features of total variance 1; collapsed features become 0."""
    centred = features - features.mean(axis=0, keepdims=True)
    return centred / safe_sqrt((centred**2).mean(axis=0).sum() + 1e-12)


def feature_gram(kernel: Kernel | None, features: Array) -> Gram:
    """With no kernel, a Gaussian whose bandwidth is the batch's spread, so shrinking features gains nothing."""
    return kernel_gram(Gaussian(), unit_scaled(features)) if kernel is None else kernel_gram(kernel, features)


@pytree
class BatchRegression:
    """A regression on Y that is refitted on each batch: dense on small batches, factored on large ones."""

    kernel: Kernel
    ridge: Array | None  # None stands for `scaled_ridge` / batch size
    scaled_ridge: Array
    features: Landmarks | None  # None where the kernel's rank is too high to help

    @classmethod
    def fit(cls, y: np.ndarray, kernel: Kernel, ridge: float | None, scaled_ridge: float) -> Self:
        if ridge is not None:
            _checks.positive("ridge", ridge)
        features, _ = pivoted_cholesky(kernel, y[spread(len(y), 8192)], TOLERANCE, _BATCH_RANK)
        low_rank = features.rank < min(_BATCH_RANK, len(y) / 2)
        return cls(kernel, ridge, scaled_ridge, padded(features) if low_rank else None)

    def ridge_for(self, rows: int) -> Array:
        return self.scaled_ridge / rows if self.ridge is None else self.ridge

    def smoother(self, y: Array) -> BatchSmoother:
        if len(y) < _MIN_FIT_ROWS:
            raise ValueError(f"a batch of {len(y)} rows is too small: this estimator needs {_MIN_FIT_ROWS}")
        if self.features is None or len(y) <= _DENSE_BATCH:
            return BatchSmoother.dense(self.kernel.gram(y, y), self.ridge_for(len(y)))
        return BatchSmoother.factored(self.features(y), self.ridge_for(len(y)))


def padded(features: Landmarks) -> Landmarks:
    """Ranks come in steps of 32, so that a sweep over bandwidths seldom recompiles."""
    return features.padded(features.rank + -features.rank % 32)
