"""The mixture's kernels. The first four depend on Y alone, and the last three on which columns move the targets."""

from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, matmul, namespace, squared_lengths
from ci_measures.core.pytree import Module
from ci_measures.core.scales import centre_and_scale, rescaled
from ci_measures.kernels import Kernel
from ci_measures.kernels.base import Entries, Left, Right

NAMES = ("linear", "smooth", "rough", "pairs", "smooth in the metric", "rough in the metric", "boxes")

_FARTHEST = 8.0  # robust deviations, so that a wild value cannot shrink the rest of its column
_LOGISTIC_SLOPE = 1.7  # with which the logistic function is closest to the normal distribution function
_COSINES = 3  # of each column, in the smooth additive kernel
_RAMPS, _MOST_RAMPS, _FEWEST_RAMPS = 300, 32, 2  # of all columns together, and the limits for each
_BOX_DECAY = 3.0  # the kernel of boxes falls to 1 / e between two typical rows
_NEAREST = 1e-12  # a squared distance, so that its root has a gradient


class Coordinates(NamedTuple):
    """Some rows of Y, in the forms that the kernels read."""

    numbers: Float[Array, "rows numbers"]
    cosines: Float[Array, "rows numbers cosines"]
    ramps: Float[Array, "rows numbers ramps"]  # their squared distance is about the difference in rank
    labels: Float[Array, "rows labels"]

    @property
    def columns(self) -> int:
        return self.numbers.shape[1] + self.labels.shape[1]


class Scaling(Module):
    """The map from rows of Y to their `Coordinates`."""

    robust: Float[Array, "2 numbers"]  # medians and robust scales
    moments: Float[Array, "2 numbers"]  # means and deviations, after clipping
    is_label: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def fit(cls, y: Array, is_label: tuple[bool, ...]) -> Self:
        xp, numbers = namespace(y), y[:, np.flatnonzero(np.logical_not(is_label))]
        robust = xp.stack(centre_and_scale(numbers))
        clipped = rescaled(numbers, *robust).clip(-_FARTHEST, _FARTHEST)
        deviations = clipped.std(axis=0)
        return cls(robust, xp.stack([clipped.mean(axis=0), xp.where(deviations > 0, deviations, 1)]), is_label)

    def __call__(self, y: Array) -> Coordinates:
        xp, numbers = namespace(self, y), y[:, np.flatnonzero(np.logical_not(self.is_label))]
        numbers = rescaled(rescaled(numbers, *self.robust).clip(-_FARTHEST, _FARTHEST), *self.moments)
        ranks = (1 + xp.tanh(_LOGISTIC_SLOPE / 2 * numbers))[:, :, None] / 2
        count = min(max(_RAMPS // len(self.is_label), _FEWEST_RAMPS), _MOST_RAMPS)
        orders, starts = (xp.arange(*span, dtype=y.dtype)[None, None] for span in ((1, _COSINES + 1), (count,)))
        ramps = ((count * ranks - starts).clip(0, 1) - (count - starts - 0.5) / count) / count**0.5
        return Coordinates(numbers, xp.cos(np.pi * orders * ranks) / orders, ramps, y[:, np.flatnonzero(self.is_label)])


class Metric(Module):
    """Which differences between rows matter to one regression."""

    relevance: Float[Array, " columns"]  # each column's share of a squared distance: the numbers, then the labels
    directions: Float[Array, "numbers numbers"]  # the numbers times these are compared


def _flat(values: Array) -> Array:
    return values.reshape(len(values), values.shape[1] * values.shape[2])


def distances(a: Array, b: Array) -> Array:
    """Return squared distances from one matrix product. Coordinates are centred and bounded, so few digits cancel."""
    xp = namespace(a, b)
    left = xp.concatenate([-2 * a, squared_lengths(a)[:, None], xp.ones((len(a), 1), a.dtype)], axis=1)
    right = xp.concatenate([b, xp.ones((len(b), 1), b.dtype), squared_lengths(b)[:, None]], axis=1)
    return matmul(left, right.T)


def same_label(a: Coordinates, b: Coordinates, column: int) -> Array:
    return (a.labels[:, column, None] == b.labels[None, :, column]).astype(a.labels.dtype)


def shared_grams(a: Coordinates, b: Coordinates) -> list[Array]:
    """Return the Gram matrices of the first four kernels, which every regression on these rows can share."""
    agreements = sum(same_label(a, b, column) for column in range(a.labels.shape[1]))
    linear = (matmul(a.numbers, b.numbers.T) + agreements) / a.columns
    smooth = (matmul(_flat(a.cosines), _flat(b.cosines).T) + agreements) / a.columns
    rough = (6 * matmul(_flat(a.ramps), _flat(b.ramps).T) + agreements) / a.columns  # the ramps' variance is 1 / 6
    return [linear, smooth, rough, smooth**2]


def own_grams(a: Coordinates, b: Coordinates, metric: Metric) -> list[Array]:
    """Return the Gram matrices of a Matérn and a Laplace kernel in the metric, and of one on the relevant ranks.

    The second is as rough as a function with jumps. The third is the chance that a random tree leaves two rows in
    one box (Balog et al., 2016).
    """
    xp, numbers = namespace(a, b, metric), a.numbers.shape[1]
    shares, of_labels = metric.relevance[:numbers], metric.relevance[numbers:]
    mismatch = sum(share * (1 - same_label(a, b, column)) for column, share in enumerate(of_labels))
    projected = distances(*(matmul(side.numbers, metric.directions) for side in (a, b)))
    ranked = distances(*(_flat(side.ramps * xp.sqrt(shares)[None, :, None]) for side in (a, b)))
    lengths = xp.sqrt(xp.maximum(projected + 2 * mismatch, _NEAREST))
    laplace = xp.exp(-lengths)
    return [(1 + lengths) * laplace, laplace, xp.exp(-_BOX_DECAY * (ranked + mismatch / 2))]


class Mixture(Kernel):
    """The weighted sum of the kernels in `NAMES`."""

    weights: Float[Array, " kernels"]
    scaling: Scaling
    metric: Metric

    def gram(self, a: Left, b: Right) -> Entries:
        left, right = self.scaling(a), self.scaling(b)
        grams = shared_grams(left, right) + own_grams(left, right, self.metric)
        return sum(weight * gram for weight, gram in zip(self.weights, grams, strict=True))
