"""The counterfactual task, after Quinzan et al., arXiv:2207.09768."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from ci_measures.core.arrays import Array
from ci_measures.core.pytree import Module
from ci_measures.datasets.batch import Batch


class Counterfactual(Module):
    """Predict b from (a, y, z), independently of z given y.

    y ~ N(0, 1), z = y² + N(0, 1), a = exp(−z²/2) sin 2z + 2y + 0.2e, b = 0.5 sin(2ay) exp(−ay) + 5z + 0.2e′,
    with e, e′ ~ N(0, 0.1²). With more columns, each column of z is mean(y²) plus its own noise, and a and b
    see y and z through their sums over √columns, which keeps the noise in z at the same scale.
    """

    z_columns: int = eqx.field(static=True, default=1)
    y_columns: int = eqx.field(static=True, default=1)

    def _draw_z(self, key: jax.Array, y: Array) -> Array:
        return (y**2).mean(axis=1, keepdims=True) + jax.random.normal(key, (len(y), self.z_columns))

    def _batch(self, y: Array, z: Array, noise: Array) -> Batch:
        y_sum, z_sum = (v.sum(axis=1, keepdims=True) / v.shape[1] ** 0.5 for v in (y, z))
        a = jnp.exp(-(z_sum**2) / 2) * jnp.sin(2 * z_sum) + 2 * y_sum + 0.2 * noise[0]
        b = 0.5 * jnp.sin(2 * a * y_sum) * jnp.exp(-a * y_sum) + 5 * z_sum + 0.2 * noise[1]
        return Batch(jnp.hstack([a, y, z]), b, z, y)

    def _draw_units(self, key: jax.Array, size: int) -> tuple[Array, Array]:
        y_key, noise_key = jax.random.split(key)
        return jax.random.normal(y_key, (size, self.y_columns)), 0.1 * jax.random.normal(noise_key, (2, size, 1))

    def sample(self, key: jax.Array, size: int) -> Batch:
        unit_key, z_key = jax.random.split(key)
        y, noise = self._draw_units(unit_key, size)
        return self._batch(y, self._draw_z(z_key, y), noise)

    def vcf(self, predict: Callable[[Array], Array], key: jax.Array, units: int = 1024, draws: int = 32) -> float:
        """Return the variance of the counterfactuals: the mean over units of the variance as z alone is redrawn."""
        unit_key, *z_keys = jax.random.split(key, 1 + draws)
        y, noise = self._draw_units(unit_key, units)
        predictions = [predict(self._batch(y, self._draw_z(z_key, y), noise).inputs) for z_key in z_keys]
        return float(jnp.stack(predictions).var(axis=0, ddof=1).mean())
