"""Keeps a few outlying rows, or columns in large units, from setting the scale of a whole batch."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Float

from ci_measures.core.arrays import Array, safe_sqrt
from ci_measures.penalties.padding import RealRows

_ROWS_PER_OUTLIER = 50  # more far rows than one in so many are part of the law, and may be a dependence
_KNEE = 1.5  # times the distance of the farthest ordinary row: 3.5 deviations of a normal column
_BEYOND_KNEE = 0.25  # so the farthest row holds under a tenth of the variance of a batch of 256
_LARGEST_SCALE = 4.0  # times the median column's scale; whitening evens out that much by itself
_NEGLIGIBLE = 1e-4  # of the largest scale: a dead unit or round-off, which must not set the median


def shrunk_outliers(values: Float[Array, "rows columns"], real: RealRows) -> Float[Array, "rows columns"]:
    """Move outlying rows towards the centre, and leave the rest exactly as they are."""
    most_outliers = jnp.ceil(real.count(values) / _ROWS_PER_OUTLIER).astype(int)

    def distances_from(centre: Array) -> tuple[Array, Array]:
        distances = real.zeroed(safe_sqrt(((values - centre) ** 2).sum(axis=1, keepdims=True)))
        return distances, jax.lax.top_k(distances[:, 0], math.ceil(len(values) / _ROWS_PER_OUTLIER) + 1)[0][
            most_outliers
        ]

    distances, reach = distances_from(real.mean(values))
    ordinary = real.zeroed(jnp.where(distances > reach, 0, jnp.ones_like(distances)))
    centre = (ordinary * values).sum(axis=0, keepdims=True) / ordinary.sum()
    distances, reach = distances_from(centre)
    is_far = (distances > _KNEE * reach) & (reach > 0)  # where all others coincide, the far rows are all there is
    knees = jnp.where(is_far, distances, 1) / jnp.where(is_far, _KNEE * reach, 1)
    shrink = (1 + _BEYOND_KNEE * jnp.tanh((knees - 1) / _BEYOND_KNEE)) / knees
    return jnp.where(is_far, centre + shrink * (values - centre), values)


def capped_columns(centred: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Scale down the columns in far larger units than the median column's, and leave the rest as they are."""
    variances = (centred**2).sum(axis=0)
    negligible = (variances < _NEGLIGIBLE**2 * variances.max()).sum()
    limit = _LARGEST_SCALE**2 * jnp.sort(variances)[(negligible + len(variances) - 1) // 2]
    is_large = variances > limit
    return centred * jnp.sqrt(jnp.where(is_large, limit, 1) / jnp.where(is_large, variances, 1))[None]
