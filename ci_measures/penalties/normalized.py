"""Normalised CIRCE, whose scale does not depend on the task, and which averages over several kernels."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from ci_measures.core.arrays import matmul, safe_sqrt, to_device
from ci_measures.core.ridge import inverse_root
from ci_measures.estimators import Gram, Pairing, kernel_gram
from ci_measures.kernels import Gaussian, Kernel, Linear
from ci_measures.kernels.base import listed
from ci_measures.penalties import base
from ci_measures.penalties.circe import Circe
from ci_measures.penalties.outliers import capped_columns, shrunk_outliers
from ci_measures.penalties.padding import RealRows
from ci_measures.regression import Regressor

_Z_WIDTHS = (0.5, 2.0)  # times the default bandwidth: one sees fine dependence, and one is nearly linear
_WHITENING_RIDGE = 1e-2  # of the mean variance: weaker directions are not magnified further


@jax.custom_jvp
def _squared_norm(pairing: Pairing) -> jax.Array:
    return pairing(pairing.gram)


@_squared_norm.defjvp
def _squared_norm_jvp(primals: tuple[Pairing], tangents: tuple[Pairing]) -> tuple[jax.Array, jax.Array]:
    # The pairing is symmetric in its two Grams. Not differentiating the centring halves the penalty's cost.
    (pairing,), (tangent,) = primals, tangents
    value, slope = jax.jvp(pairing, (pairing.gram,), (tangent.gram,))
    return value, 2 * slope


def _with_norm(gram: Gram, real: RealRows) -> tuple[Pairing, jax.Array]:
    """Return the HSIC pairing with this Gram matrix, and the matrix's norm under that pairing."""
    pairing = real.pairing(gram)
    return pairing, safe_sqrt(_squared_norm(pairing) + 1e-10)


def _whitened(residuals: jax.Array, real: RealRows) -> jax.Array:
    """Return whitened columns. Otherwise a network could hide the dependence in directions of small variance."""
    rows, columns = residuals.shape
    if not 1 < columns <= rows:
        return residuals
    whitening = inverse_root(matmul(residuals.T, residuals) / real.count(residuals), _WHITENING_RIDGE / columns)
    return jnp.where(columns <= real.count(residuals), base.unit_scaled(matmul(residuals, whitening), real), residuals)


class NormalizedCirce(base.Penalty):
    """CIRCE as a kernel alignment, which is near 0 under conditional independence, and at most 1.

    The features first lose their mean given Y, within the batch, and are whitened. That
    changes nothing about conditional independence, but removes the label's own spread from the estimate's
    noise. Each pair of a feature kernel and a Z kernel then gives CIRCE over the norms of its two Grams, and
    the penalty is their mean. A kernel that is constant, or so narrow that only the diagonal is left, aligns
    with nothing and adds 0. Outlying rows and columns are shrunk first, or their size would hide all the others.
    """

    kernels_x: tuple[Kernel, ...]
    members: tuple[Circe, ...]  # one for each kernel on Z
    regression: base.BatchRegression

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_x: Kernel | Sequence[Kernel] | None = None,
        kernel_y: Kernel | None = None,
        kernel_z: Kernel | Sequence[Kernel] | None = None,
        ridge: float | None = None,
        z_labels: base.Labels = None,
        y_labels: base.Labels = None,
        regressor: Regressor | None = None,
        rank: int | None = None,
    ) -> Self:
        """Return the penalty, fitted on held-out (z, y) pairs.

        Args:
          z: what the features should not depend on, one row per example.
          y: what they may depend on.
          kernel_x: on the whitened features, or a list to average over. By default linear and Gaussian.
          kernel_y: as in `Circe.fit`.
          kernel_z: a kernel, or a list to average over. By default half and twice the default bandwidth.
          ridge: as in `Circe.fit`.
          z_labels: as in `Circe.fit`.
          y_labels: as in `Circe.fit`.
          regressor: as in `Circe.fit`.
          rank: as in `Circe.fit`.
        """
        z_rows, y_rows = base.checked_pair(z, y, (z_labels, y_labels), (kernel_z, kernel_y), rank)
        if kernel_z is None:
            widths = _Z_WIDTHS[:1] if all(z_rows.categorical) else _Z_WIDTHS  # the kernel on labels has no width
            kernel_z = [z_rows.default_kernel(width) for width in widths]
        options: dict[str, Any] = {"kernel_y": kernel_y, "ridge": ridge, "regressor": regressor, "rank": rank}
        members = tuple(
            Circe.fit(z=z, y=y, kernel_z=kernel, y_labels=y_rows.categorical, **options) for kernel in listed(kernel_z)
        )
        regression = base.BatchRegression.fit(y_rows, kernel_y or y_rows.default_kernel(), None, base.LIGHT_RIDGE, rank)
        return to_device(cls(tuple(listed(kernel_x or (Linear(), Gaussian()))), members, regression))

    def alignments(self, features: Any, *, z: Any, y: Any, mask: Any = None) -> jax.Array:
        """Return a (feature kernels, Z kernels) matrix, which shows at what scale the dependence lies.

        Args:
          features: one row per example.
          z: the batch's rows.
          y: likewise.
          mask: False for rows of padding.
        """
        features, z, y, real = base.batches(features, z, y, mask, self.members[0].columns)
        # Outliers are shrunk twice, since they distort the regression, and can still dwarf small residuals after it.
        smoother = self.regression.smoother(y, real)
        residuals = shrunk_outliers(smoother.residuals(real.centred(shrunk_outliers(features, real))), real)
        residuals = real.filled(_whitened(base.unit_scaled(capped_columns(residuals), real), real))
        z_sides = [_with_norm(member.gram(z=z, y=y), real) for member in self.members]
        rows = []
        for kernel in self.kernels_x:
            x_side, x_norm = _with_norm(kernel_gram(kernel, residuals), real)
            rows.append([pairing(x_side.gram) / (x_norm * z_norm) for pairing, z_norm in z_sides])
        return real.result(jnp.array(rows))

    def __call__(self, features: Any, *, z: Any, y: Any, mask: Any = None) -> jax.Array:
        return self.alignments(features, z=z, y=y, mask=mask).mean()
