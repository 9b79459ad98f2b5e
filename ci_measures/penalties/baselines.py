"""The penalties that CIRCE is compared with. Their `fit` arguments mean what they do for `Circe.fit`."""

from typing import Any, Self

import equinox as eqx
import jax

from ci_measures import estimators
from ci_measures.core import ridge as solver
from ci_measures.core.arrays import Array, is_traced, matmul, safe_sqrt, to_device
from ci_measures.core.variables import Classes, classes_of, with_indicators
from ci_measures.estimators import BatchSmoother, Gram, kernel_gram
from ci_measures.features import TOLERANCE
from ci_measures.kernels import Kernel, validity
from ci_measures.kernels.radial import squared_distances
from ci_measures.penalties import base
from ci_measures.penalties.held_fixed import held_fixed
from ci_measures.penalties.padding import RealRows
from ci_measures.regression import KernelRidge, Regressor, kernel_ridge

# Multiples of the default bandwidth on Y. A wider local average would mistake the trend in Y for dependence.
_HSCIC_WIDTH, _CDCOR_WIDTH = 0.5, 0.25


class Hsic(base.Penalty):
    """The Hilbert-Schmidt independence criterion (Gretton et al., 2005). It is unconditional, and ignores `y`."""

    kernel_x: Kernel | None
    kernel_z: Kernel
    z_columns: int = eqx.field(static=True)
    biased: bool = eqx.field(static=True)

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any = None,
        kernel_x: Kernel | None = None,
        kernel_z: Kernel | None = None,
        biased: bool = False,
        z_labels: base.Labels = None,
    ) -> Self:
        """Return the penalty, fitted on held-out (z, y) pairs.

        Args:
          z: what the features should not depend on, one row per example.
          y: ignored.
          kernel_x: as in `Circe.fit`.
          kernel_z: as in `Circe.fit`.
          biased: as in `Circe.fit`.
          z_labels: as in `Circe.fit`.
        """
        validity.check(kernel_x)
        z_rows = base.checked_rows("z", z, z_labels, kernel_z, pure=is_traced(z))
        return to_device(cls(kernel_x, kernel_z or z_rows.default_kernel(), z_rows.values.shape[1], biased))

    def __call__(self, features: Any, *, z: Any, y: Any = None, mask: Any = None) -> jax.Array:
        features, z = base.batch("features", features), base.batch("z", z, self.z_columns)
        real = RealRows.of(mask, features=features, z=z)
        pairing = real.pairing(kernel_gram(self.kernel_z, real.filled(z)), biased=self.biased)
        return real.result(pairing(base.feature_gram(self.kernel_x, real.filled(features), real)))


class Hscic(base.Penalty):
    """HSCIC (Quinzan et al., arXiv:2207.09768), whose three regressions are fitted on each batch.

    It is meanᵢ ‖μ̂_XZ(yᵢ) − μ̂_X(yᵢ) ⊗ μ̂_Z(yᵢ)‖². The held-out pairs only set the default kernels.
    """

    kernel_x: Kernel | None
    kernel_z: Kernel
    regression: base.BatchRegression
    columns: tuple[int, int] = eqx.field(static=True)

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
        z_labels: base.Labels = None,
        y_labels: base.Labels = None,
        rank: int | None = None,
    ) -> Self:
        """Return the penalty, fitted on held-out (z, y) pairs.

        Args:
          z: what the features should not depend on, one row per example.
          y: what they may depend on.
          kernel_x: as in `Circe.fit`.
          kernel_z: as in `Circe.fit`.
          z_labels: as in `Circe.fit`.
          y_labels: as in `Circe.fit`.
          rank: as in `Circe.fit`.
          kernel_y: by default a Gaussian at half the default bandwidth.
          ridge: λ. By default batch size · λ is 1.
        """
        validity.check(kernel_x)
        z_rows, y_rows = base.checked_pair(z, y, (z_labels, y_labels), (kernel_z, kernel_y), rank)
        regression = base.BatchRegression.fit(y_rows, kernel_y or y_rows.default_kernel(_HSCIC_WIDTH), ridge, 1.0, rank)
        columns = z_rows.values.shape[1], y_rows.values.shape[1]
        return to_device(cls(kernel_x, kernel_z or z_rows.default_kernel(), regression, columns))

    def __call__(self, features: Any, *, z: Any, y: Any, mask: Any = None) -> jax.Array:
        features, z, y, real = base.batches(features, z, y, mask, self.columns)
        x_gram, z_gram = base.feature_gram(self.kernel_x, features, real), kernel_gram(self.kernel_z, z)
        by_row = estimators.local_covariances(x_gram.cached(), z_gram.cached(), self.regression.smoother(y, real))
        return real.result(real.mean(by_row[:, None])[0, 0])


class Cdcor(base.Penalty):
    """Conditional distance correlation, the measure that DISCO (arXiv:2506.11653) penalises.

    Each row weights the batch by the kernel on Y, and the penalty is the mean of the weighted squared distance
    correlations. Class labels in Z count as indicators. It holds batch × batch arrays.
    """

    kernel_y: Kernel
    classes: Classes = eqx.field(static=True)
    columns: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_y: Kernel | None = None,
        z_labels: base.Labels = None,
        y_labels: base.Labels = None,
    ) -> Self:
        z_rows, y_rows = base.checked_pair(z, y, (z_labels, y_labels), (None, kernel_y))
        columns = z_rows.values.shape[1], y_rows.values.shape[1]
        return to_device(cls(kernel_y or y_rows.default_kernel(_CDCOR_WIDTH), classes_of(*z_rows), columns))

    def __call__(self, features: Any, *, z: Any, y: Any, mask: Any = None) -> jax.Array:
        features, z, y, real = base.batches(features, z, y, mask, self.columns)
        sides = base.unit_scaled(features, real), base.unit_scaled(with_indicators(z, self.classes), real)
        x_distances, z_distances = (Gram.from_matrix(safe_sqrt(squared_distances(side, side, 1.0))) for side in sides)
        nearness = real.zeroed(self.kernel_y(y))
        smoother = BatchSmoother(nearness / nearness.sum(axis=0, keepdims=True), None)
        by_row = estimators.local_distance_correlations(x_distances, z_distances, smoother)
        return real.result(real.mean(by_row[:, None])[0, 0])


class Gcm(base.Penalty):
    """The generalised covariance measure (Shah and Peters, arXiv:1804.07203).

    It is the largest |√n · mean / sd| over the entries of (xᵢ − Ê[X | yᵢ]) ⊗ (zᵢ − Ê[Z | yᵢ]).
    Z is regressed on the held-out pairs, with class labels as indicators. The features are regressed on the
    batch itself, or on an earlier one.
    """

    z_mean: Any
    z_centre: Array
    regression: base.BatchRegression
    classes: Classes = eqx.field(static=True)
    columns: tuple[int, int] = eqx.field(static=True)

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_y: Kernel | None = None,
        ridge: float | None = None,
        tolerance: float = TOLERANCE,
        z_labels: base.Labels = None,
        y_labels: base.Labels = None,
        regressor: Regressor | None = None,
        rank: int | None = None,
    ) -> Self:
        """Return the penalty, fitted on held-out (z, y) pairs.

        Args:
          z: what the features should not depend on, one row per example.
          y: what they may depend on.
          tolerance: as in `Circe.fit`.
          z_labels: as in `Circe.fit`.
          y_labels: as in `Circe.fit`.
          rank: as in `Circe.fit`.
          kernel_y: of both regressions. By default Z's is chosen by leave-one-out error.
          ridge: λ. Beside `kernel_y` it gives the paper's formula, which has no intercept.
          regressor: of Z on Y.
        """
        z_rows, y_rows = base.checked_pair(z, y, (z_labels, y_labels), (None, kernel_y), rank)
        batch_kernel = kernel_y or y_rows.default_kernel()
        regression = base.BatchRegression.fit(y_rows, batch_kernel, ridge, base.LIGHT_RIDGE, rank)
        classes = classes_of(*z_rows)
        targets = with_indicators(z_rows.values, classes)
        regressor = kernel_ridge.from_options(
            regressor, kernel_y, ridge, intercept=False, tolerance=tolerance, rank=rank
        )
        # Z is centred first, unless the regression is the paper's plain kernel ridge.
        centre = targets.mean(axis=0, keepdims=True) * float(not isinstance(regressor, KernelRidge))
        z_mean = y_rows.regress(regressor, targets - centre)
        return to_device(cls(z_mean, centre, regression, classes, (z_rows.values.shape[1], y_rows.values.shape[1])))

    def __call__(
        self, features: Any, *, z: Any, y: Any, previous: tuple[Any, ...] | None = None, mask: Any = None
    ) -> jax.Array:
        """Return the penalty of one batch.

        Args:
          features: a prediction or a layer, one row per example.
          z: the batch's rows, with the columns that were fitted.
          y: likewise.
          previous: the (features, y) of an earlier batch, on which to fit the features' regression. If that
            was padded, its mask comes third.
          mask: False for rows of padding, which may hold anything. With under four real rows the penalty is 0.
        """
        features, z, y, real = base.batches(features, z, y, mask, self.columns)
        if previous is None:
            residuals = self.regression.smoother(y, real).residuals(real.centred(features))
        else:
            residuals = features - self._mean_from(y, *previous)
        z_residuals = with_indicators(z, self.classes) - self.z_centre - held_fixed(self.z_mean)(y)
        return real.result(estimators.gcm(residuals, z_residuals, real.flags))

    def _mean_from(self, y: Array, old: Any, old_y: Any, old_mask: Any = None) -> Array:
        """Return the features' mean at `y`, from a regression on the features and Y of an earlier batch."""
        old, old_y = base.batch("previous features", old), base.batch("previous y", old_y)
        real, kernel = RealRows.of(old_mask, features=old, y=old_y), self.regression.kernel
        old, old_y, rows = real.zeroed(real.filled(old)), real.filled(old_y), real.count(old)
        weights = solver.solve(real.matrix(kernel(old_y)), rows * self.regression.ridge_for(rows), old)
        return matmul(kernel(y, old_y), weights)
