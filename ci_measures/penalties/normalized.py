"""CIRCE on a scale that does not depend on the task, over several kernels."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from ci_measures import _checks
from ci_measures._arrays import matmul, safe_sqrt, to_device, to_host
from ci_measures._pytree import pytree
from ci_measures.estimators import Gram, Pairing, kernel_gram
from ci_measures.kernels import Gaussian, Kernel, Linear, listed
from ci_measures.penalties import base
from ci_measures.penalties.circe import Circe

_Z_WIDTHS = (0.5, 2.0)
_WHITENING_RIDGE = 1e-2


@jax.custom_jvp
def _squared_norm(pairing: Pairing) -> jax.Array:
    return pairing(pairing.gram)


@_squared_norm.defjvp
def _squared_norm_jvp(primals: tuple[Pairing], tangents: tuple[Pairing]) -> tuple[jax.Array, jax.Array]:
    # The pairing is symmetric in its two Grams. Not differentiating the centring halves the penalty's cost.
    (pairing,), (tangent,) = primals, tangents
    value, slope = jax.jvp(pairing, (pairing.gram,), (tangent.gram,))
    return value, 2 * slope


def _with_norm(gram: Gram) -> tuple[Pairing, jax.Array]:
    pairing = Pairing.of(gram)
    return pairing, safe_sqrt(_squared_norm(pairing) + 1e-10)


def _evened_out(residuals: jax.Array) -> jax.Array:
    """Whitened columns, or a network could hide the dependence in directions of small variance."""
    rows, columns = residuals.shape
    if not 1 < columns <= rows:
        return residuals
    covariance = matmul(residuals.T, residuals) / rows + _WHITENING_RIDGE / columns * jnp.eye(
        columns, dtype=residuals.dtype
    )
    triangle = jnp.linalg.cholesky(covariance)
    return base.unit_scaled(jax.scipy.linalg.solve_triangular(triangle, residuals.T, lower=True).T)


@pytree
class NormalizedCirce(base.Penalty):
    """CIRCE as an alignment: near 0 under conditional independence, and at most 1.

    The features first lose their mean given Y, within the batch, and are whitened. That
    changes nothing about conditional independence, but removes the label's own spread from the estimate's
    noise. Each pair of a feature kernel and a Z kernel then gives CIRCE over the norms of its two Grams, and
    the penalty is their mean. A kernel that is constant, or so narrow that only the diagonal is left, aligns
    with nothing and adds 0.
    """

    kernels_x: tuple[Kernel, ...]
    members: tuple[Circe, ...]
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
        z_labels: Sequence[bool] | bool | None = None,
        y_labels: Sequence[bool] | bool | None = None,
    ) -> Self:
        """As `Circe.fit`, but `kernel_x` and `kernel_z` may be lists, which are combined."""
        zs, ys = base.held_out_pair(z, y, (z_labels, y_labels), (kernel_z, kernel_y))
        if kernel_z is None:
            kernel_z = [zs.default_kernel(width) for width in _Z_WIDTHS[: 1 if all(zs.categorical) else None]]
        members = tuple(
            Circe.fit(z=z, y=y, kernel_y=kernel_y, kernel_z=kernel, ridge=ridge, y_labels=y_labels)
            for kernel in listed(kernel_z)
        )
        regression = base.BatchRegression.fit(ys.values, to_host(kernel_y or ys.default_kernel()), None, 0.01)
        return to_device(cls(tuple(listed(kernel_x or (Linear(), Gaussian()))), members, regression))

    def alignments(self, features: Any, *, z: Any, y: Any) -> jax.Array:
        """A (feature kernels, Z kernels) matrix, which shows at what scale the dependence lies."""
        features, y = base.batch("features", features), base.batch("y", y, self.members[0].columns[1])
        _checks.same_length(features=features, y=y)
        centred = features - features.mean(axis=0, keepdims=True)
        residuals = _evened_out(base.unit_scaled(self.regression.smoother(y).residuals(centred)))
        z_sides = [_with_norm(member.gram(z=z, y=y)) for member in self.members]
        rows = []
        for kernel in self.kernels_x:
            gram = kernel_gram(kernel, residuals).cached()
            x_norm = _with_norm(gram)[1]
            rows.append([pairing(gram) / (x_norm * z_norm) for pairing, z_norm in z_sides])
        return jnp.array(rows)

    def __call__(self, features: Any, *, z: Any, y: Any) -> jax.Array:
        return self.alignments(features, z=z, y=y).mean()
