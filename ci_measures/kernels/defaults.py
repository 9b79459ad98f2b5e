"""The kernels that are used where none is given."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array
from ci_measures.core.scales import default_bandwidth
from ci_measures.kernels.base import Kernel
from ci_measures.kernels.plain import Delta
from ci_measures.kernels.radial import Gaussian

_WIDTHS = (2.0 ** np.arange(3, -6, -1)).tolist()  # from nearly linear to about a hundred bumps across a column


def default_kernel(values: Float[Array, "rows columns"], labels: Sequence[bool]) -> Kernel:
    """Return a Gaussian at the default bandwidth on the numeric columns, times a delta kernel on the labels."""
    classes, numbers = np.flatnonzero(labels), np.flatnonzero(np.logical_not(labels))
    if not len(numbers):
        return Delta()
    gaussian = Gaussian(default_bandwidth(values[:, numbers]))
    return gaussian.on(numbers) * Delta().on(classes) if len(classes) else gaussian


def widened(default: Kernel, width: float) -> Kernel:
    """Return a default kernel with its bandwidths, which are its only leaves, multiplied by `width`."""
    return jax.tree.map(lambda bandwidth: width * bandwidth, default)


def default_candidates(values: Float[Array, "rows columns"], labels: Sequence[bool]) -> list[Kernel]:
    """Return default kernels from wide to narrow."""
    kernel = default_kernel(values, labels)
    return [kernel] if all(labels) else [widened(kernel, width) for width in _WIDTHS]
