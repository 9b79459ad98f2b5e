"""The smooth map that puts columns on one scale, by compressing their long tails with asinh."""

from collections.abc import Sequence
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, namespace, sample_indices
from ci_measures.core.pytree import Module
from ci_measures.core.scales import centre_and_scale, rescaled

_LINEAR_RANGE = 3.5  # robust deviations; tails beyond are compressed
_LONGEST_TAIL = 8.0  # beyond that range, so that a wild value cannot need landmarks of its own
_FARTHEST_UNWARPED = 1e4  # so that a linear term's Gram stays within float64
_SKEWED = 2.0  # ratio of the upper to the lower half of the central 90%
_QUANTILE_ROWS = 8192
_CENTRAL_RANGE = (0.05, 0.95)  # quantiles that a few wild values cannot move


def _bend(low: float, high: float) -> tuple[float, float, float]:
    """Return the side of the long tail (0 for none) and the shift and knee of its logarithm, for a central range."""
    if low >= 0 or high <= 0 or 1 / _SKEWED < high / -low < _SKEWED:
        return 0.0, 0.0, 1.0
    short, long = sorted((-low, high))
    margin = short / (long / short - 1)
    return np.sign(high + low), short + margin, 0.5 * margin


def _unskewed(values: Array, bends: Array) -> Array:
    xp, (sides, shifts, knees) = namespace(values), bends[:, None]
    if xp is np and not sides.any():
        return values
    return xp.where(sides == 0, values, sides * xp.arcsinh((sides * values + shifts) / knees))


class Warp(Module):
    """Returns the columns without skew or far tails (class labels as they are), then the numbers just standardised.

    The map is smooth. Ranks are not: their jitter would swamp a relation that has little noise.
    """

    before: Float[Array, "2 numbers"]  # centres and scales
    bends: Float[Array, "3 numbers"]
    after: Float[Array, "2 numbers"]
    categorical: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def fit(cls, y: np.ndarray, categorical: Sequence[bool]) -> Self:
        numbers = y[:, np.flatnonzero(np.logical_not(categorical))]
        before = np.array(centre_and_scale(numbers))
        standard = rescaled(numbers, *before)
        ranges = np.quantile(standard[sample_indices(len(y), _QUANTILE_ROWS)], _CENTRAL_RANGE, axis=0)
        bends = np.reshape(list(map(_bend, *ranges)), (-1, 3)).T
        return cls(before, bends, np.array(centre_and_scale(_unskewed(standard, bends))), tuple(categorical))

    def __call__(self, y: Float[Array, "rows columns"]) -> Float[Array, "rows columns_and_numbers"]:
        xp, is_label = namespace(y), np.array(self.categorical, bool)
        standard = rescaled(y[:, ~is_label], *self.before)
        warped = rescaled(_unskewed(standard, self.bends), *self.after)
        inside = warped.clip(-_LINEAR_RANGE, _LINEAR_RANGE)
        warped = inside + xp.arcsinh(warped - inside).clip(-_LONGEST_TAIL, _LONGEST_TAIL)
        in_place = xp.concatenate([warped, y[:, is_label]], axis=1)[:, is_label.argsort(stable=True).argsort()]
        return xp.concatenate([in_place, standard.clip(-_FARTHEST_UNWARPED, _FARTHEST_UNWARPED)], axis=1)
