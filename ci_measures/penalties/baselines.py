"""The penalties that CIRCE is compared with. Their `fit` arguments mean what they do for `Circe.fit`."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures import _checks, estimators
from ci_measures._arrays import Array, matmul, namespace, safe_sqrt, to_device, to_host
from ci_measures._pytree import pytree, static
from ci_measures.embeddings.conditional_mean import ConditionalMean, default_candidates, fit_conditional_mean
from ci_measures.estimators import BatchSmoother, Gram, Pairing, kernel_gram
from ci_measures.features import TOLERANCE, factorize
from ci_measures.kernels import Kernel, squared_distances
from ci_measures.penalties import base


@pytree
class Hsic(base.Penalty):
    """The centred pairing of K_X and K_Z (Gretton et al., 2005). It is unconditional, and ignores `y`."""

    kernel_x: Kernel | None
    kernel_z: Kernel
    z_columns: int = static()
    biased: bool = static()

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any = None,
        kernel_x: Kernel | None = None,
        kernel_z: Kernel | None = None,
        biased: bool = False,
        z_labels: Sequence[bool] | bool | None = None,
    ) -> Self:
        zs = base.held_out("z", z, z_labels, kernel_z)
        return to_device(cls(kernel_x, kernel_z or zs.default_kernel(), zs.values.shape[1], biased))

    def __call__(self, features: Any, *, z: Any, y: Any = None) -> jax.Array:
        features, z = base.batch("features", features), base.batch("z", z, self.z_columns)
        _checks.same_length(features=features, z=z)
        pairing = Pairing.of(kernel_gram(self.kernel_z, z).cached(), biased=self.biased)
        return pairing(base.feature_gram(self.kernel_x, features))


@pytree
class Hscic(base.Penalty):
    """HSCIC (Quinzan et al., arXiv:2207.09768), whose three regressions are fitted on each batch.

    The held-out pairs only set the default kernels. By default, batch size · ridge is 1.
    """

    kernel_x: Kernel | None
    kernel_z: Kernel
    regression: base.BatchRegression
    columns: tuple[int, int] = static()

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_x: Kernel | None = None,
        kernel_y: Kernel | None = None,
        kernel_z: Kernel | None = None,
        ridge: float | None = None,
        z_labels: Sequence[bool] | bool | None = None,
        y_labels: Sequence[bool] | bool | None = None,
    ) -> Self:
        zs, ys = base.held_out_pair(z, y, (z_labels, y_labels), (kernel_z, kernel_y))
        regression = base.BatchRegression.fit(ys.values, to_host(kernel_y or ys.default_kernel(0.5)), ridge, 1.0)
        columns = zs.values.shape[1], ys.values.shape[1]
        return to_device(cls(kernel_x, kernel_z or zs.default_kernel(), regression, columns))

    def __call__(self, features: Any, *, z: Any, y: Any) -> jax.Array:
        features, z, y = _batches(features, z, y, self.columns)
        x_gram, z_gram = base.feature_gram(self.kernel_x, features).cached(), kernel_gram(self.kernel_z, z).cached()
        return estimators.hscic(x_gram, z_gram, self.regression.smoother(y))


@pytree
class Cdcor(base.Penalty):
    """Conditional distance correlation, the measure that DISCO (arXiv:2506.11653) penalises.

    Each row weights the batch by the kernel on Y, and the penalty is the mean of the weighted squared distance
    correlations. Class labels in Z count as indicators. It holds batch × batch arrays.
    """

    kernel_y: Kernel
    classes: tuple[tuple[float, ...], ...] = static()
    columns: tuple[int, int] = static()

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_y: Kernel | None = None,
        z_labels: Sequence[bool] | bool | None = None,
        y_labels: Sequence[bool] | bool | None = None,
    ) -> Self:
        zs, ys = base.held_out_pair(z, y, (z_labels, y_labels), (None, kernel_y))
        columns = zs.values.shape[1], ys.values.shape[1]
        # Narrow, because a local average, unlike a regression, takes Y's own slope for dependence.
        return to_device(cls(kernel_y or ys.default_kernel(0.25), _classes(zs), columns))

    def __call__(self, features: Any, *, z: Any, y: Any) -> jax.Array:
        features, z, y = _batches(features, z, y, self.columns)
        sides = base.unit_scaled(features), base.unit_scaled(_with_indicators(z, self.classes))
        x_distances, z_distances = (Gram.of(safe_sqrt(squared_distances(side, side, 1.0))) for side in sides)
        nearness = self.kernel_y.gram(y, y)
        smoother = BatchSmoother(nearness / nearness.sum(axis=0, keepdims=True), None)
        return estimators.conditional_distance_correlation(x_distances, z_distances, smoother)


@pytree
class Gcm(base.Penalty):
    """The generalised covariance measure (Shah and Peters, arXiv:1804.07203).

    Z is regressed on the held-out pairs, with class labels as indicators. The features are regressed on the
    batch itself, or on `previous`, the (features, y) of an earlier batch.
    """

    z_mean: ConditionalMean
    z_centre: Array
    regression: base.BatchRegression
    classes: tuple[tuple[float, ...], ...] = static()  # per column of Z; empty for a quantity
    columns: tuple[int, int] = static()

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_y: Kernel | None = None,
        ridge: float | None = None,
        tolerance: float = TOLERANCE,
        z_labels: Sequence[bool] | bool | None = None,
        y_labels: Sequence[bool] | bool | None = None,
    ) -> Self:
        zs, ys = base.held_out_pair(z, y, (z_labels, y_labels), (None, kernel_y))
        regression = base.BatchRegression.fit(ys.values, to_host(kernel_y or ys.default_kernel()), ridge, 0.01)
        classes = _classes(zs)
        targets = _with_indicators(zs.values, classes)
        centre = targets.mean(axis=0, keepdims=True) * (kernel_y is None)  # a given kernel has no intercept
        z_mean = fit_conditional_mean(
            ys.values,
            lambda rows: targets[rows] - centre,
            default_candidates(*ys) if kernel_y is None else [to_host(kernel_y)],
            ridge,
            feature_map=lambda kernel, rows: base.padded(factorize(kernel, rows, tolerance)),
        )
        return to_device(cls(z_mean, centre, regression, classes, (zs.values.shape[1], ys.values.shape[1])))

    def __call__(self, features: Any, *, z: Any, y: Any, previous: tuple[Any, Any] | None = None) -> jax.Array:
        features, z, y = _batches(features, z, y, self.columns)
        if previous is None:
            residuals = self.regression.smoother(y).residuals(features - features.mean(axis=0, keepdims=True))
        else:
            old, old_y = base.batch("previous features", previous[0]), base.batch("previous y", previous[1])
            kernel, ridge = self.regression.kernel, self.regression.ridge_for(len(old))
            weights = jnp.linalg.solve(kernel(old_y) + len(old) * ridge * jnp.eye(len(old)), old)
            residuals = features - matmul(kernel(y, old_y), weights)
        return estimators.gcm(residuals, _with_indicators(z, self.classes) - self.z_centre - self.z_mean(y))


def _classes(z: base.HeldOut) -> tuple[tuple[float, ...], ...]:
    """For each column its class labels, or none for a quantity."""
    columns = zip(z.values.T, z.categorical, strict=True)
    return tuple(tuple(np.unique(column).tolist()) if is_label else () for column, is_label in columns)


def _with_indicators(z: Array, classes: tuple[tuple[float, ...], ...]) -> Array:
    xp = namespace(z)
    parts = [z[:, [i]] == xp.asarray([levels]) if levels else z[:, [i]] for i, levels in enumerate(classes)]
    return xp.concatenate([part.astype(z.dtype) for part in parts], axis=1)


def _batches(features: Any, z: Any, y: Any, columns: tuple[int, int]) -> tuple[Array, Array, Array]:
    features, z, y = (base.batch("features", features), base.batch("z", z, columns[0]), base.batch("y", y, columns[1]))
    _checks.same_length(features=features, z=z, y=y)
    return features, z, y
