"""Keeps a few outlying rows, or columns in large units, from setting the scale of a whole batch."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Float

from ci_measures.core.arrays import Array, safe_sqrt
from ci_measures.penalties.padding import RealRows

_ROWS_PER_OUTLIER = 50  # if more than one row in 50 is far out, they are no outliers, and may show a dependence
_THRESHOLD = 1.5  # shrinking starts at this multiple of the farthest ordinary row's distance: 3.5 normal deviations
_MOST_EXCESS = 0.25  # the most by which a row may exceed that; it then has under a tenth of 256 rows' variance
_LARGEST_SCALE = 4.0  # times the median column's scale; whitening evens out that much by itself
_NEGLIGIBLE = 1e-4  # of the largest scale: a dead unit or round-off, which must not set the median


def shrunk_outliers(values: Float[Array, "rows columns"], real: RealRows) -> Float[Array, "rows columns"]:
    """Return the values with outlying rows moved towards the centre. The other rows are exactly as they were."""
    most_outliers = jnp.ceil(real.count(values) / _ROWS_PER_OUTLIER).astype(int)

    def distances_from(centre: Array) -> tuple[Array, Array]:
        """Return each row's distance, and that of the farthest row which cannot be an outlier."""
        distances = real.zeroed(safe_sqrt(((values - centre) ** 2).sum(axis=1, keepdims=True)))
        farthest, _ = jax.lax.top_k(distances[:, 0], math.ceil(len(values) / _ROWS_PER_OUTLIER) + 1)
        return distances, farthest[most_outliers]

    distances, radius = distances_from(real.mean(values))
    ordinary = real.zeroed(jnp.where(distances > radius, 0, jnp.ones_like(distances)))
    centre = (ordinary * values).sum(axis=0, keepdims=True) / ordinary.sum()
    distances, radius = distances_from(centre)
    is_far = (distances > _THRESHOLD * radius) & (radius > 0)  # if all other rows coincide, the far ones are the signal
    ratios = jnp.where(is_far, distances, 1) / jnp.where(is_far, _THRESHOLD * radius, 1)
    shrink = (1 + _MOST_EXCESS * jnp.tanh((ratios - 1) / _MOST_EXCESS)) / ratios
    return jnp.where(is_far, centre + shrink * (values - centre), values)


def capped_columns(centred: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Return the values with any column that is far larger than the median column scaled down to a limit."""
    variances = (centred**2).sum(axis=0)
    negligible = (variances < _NEGLIGIBLE**2 * variances.max()).sum()
    limit = _LARGEST_SCALE**2 * jnp.sort(variances)[(negligible + len(variances) - 1) // 2]
    is_large = variances > limit
    return centred * jnp.sqrt(jnp.where(is_large, limit, 1) / jnp.where(is_large, variances, 1))[None]
