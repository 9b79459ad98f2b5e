"""Random Fourier features (Rahimi and Recht, 2007)."""

import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, Scalar, matmul, namespace, sample_indices
from ci_measures.core.pytree import Module
from ci_measures.kernels.base import Kernel, describe
from ci_measures.kernels.radial import Radial

_ERROR_ROWS = 256


class Fourier(Module):
    """φ(a) = cosines and sines of random projections of a. The error falls like 1 / √rank."""

    kernel: Kernel
    centre: Float[Array, " columns"]
    frequencies: Float[Array, "columns pairs"]
    error: Scalar  # as for `Landmarks`, but measured on a sample of the rows

    @property
    def rank(self) -> int:
        return 2 * self.frequencies.shape[1]

    def padded(self) -> "Fourier":
        return self

    def __call__(self, rows: Float[Array, "rows columns"]) -> Float[Array, "rows rank"]:
        phases = matmul(rows - self.centre[None], self.frequencies)
        xp = namespace(phases)
        return xp.concatenate([xp.cos(phases), xp.sin(phases)], axis=1) * (2 / self.rank) ** 0.5

    def weighted_sum(
        self, rows: Float[Array, "rows columns"], weights: Float[Array, "rank outputs"]
    ) -> Float[Array, "rows outputs"]:
        return matmul(self(rows), weights)


def random_fourier(kernel: Kernel, rows: np.ndarray, count: int, seed: int) -> Fourier:
    """Return about `count` random features for a Gaussian, Laplace, Matérn or inverse multiquadric kernel."""
    if not isinstance(kernel, Radial):
        raise ValueError(f"random features need a kernel with a bandwidth, got {describe(kernel)}")
    if not isinstance(rows, np.ndarray):
        raise ValueError("random_features is drawn on the host: leave out rank, and fit outside jit")
    rng = np.random.default_rng(seed)
    pairs = (count + 1) // 2
    frequencies = rng.normal(size=(rows.shape[1], pairs)) * kernel.mixing_scales(rng, pairs)
    frequencies /= np.reshape(kernel.bandwidth, (-1, 1))
    centre, sample = np.median(rows, axis=0), rows[sample_indices(len(rows), _ERROR_ROWS)]
    values = Fourier(kernel, centre, frequencies, 0.0)(sample)
    return Fourier(kernel, centre, frequencies, np.abs(values @ values.T - kernel(sample)).max())
