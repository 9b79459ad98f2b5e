"""CIRCE: Pogodin, Deka, Li, Sutherland, Veitch and Gretton, arXiv:2212.08645."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from ci_measures import _checks
from ci_measures._arrays import to_device, to_host
from ci_measures._pytree import pytree, static
from ci_measures.embeddings.conditional_mean import ConditionalMean, default_candidates, fit_conditional_mean
from ci_measures.estimators import Gram, Pairing, kernel_gram, residual_gram
from ci_measures.features import TOLERANCE, FeatureMap, factorize, random_fourier
from ci_measures.kernels import Kernel, listed
from ci_measures.penalties import base


@pytree
class PreparedBatch:
    """The part of CIRCE that does not depend on the network. Call it with the batch's features."""

    kernel_x: Kernel | None
    pairing: Pairing

    def __call__(self, features: Any) -> jax.Array:
        features = base.batch("features", features)
        _checks.same_length(features=features, z=self.pairing.gram)
        return self.pairing(base.feature_gram(self.kernel_x, features))


@pytree
class Circe(base.Penalty):
    """The pairing of K_X with K_Y ∘ Kᶜ_Z, where Kᶜ_Z is the Gram of k(z, ·) − Ê[k(Z, ·) | Y = y].

    It is zero in expectation when X is independent of Z given Y. The regression is fitted once.

    >>> import numpy as np
    >>> y, noise, other = np.random.default_rng(0).normal(size=(3, 1000))
    >>> penalty = Circe.fit(z=(y + noise)[:500], y=y[:500])
    >>> batch = {"z": (y + noise)[500:], "y": y[500:]}
    >>> bool(penalty((y + noise)[500:], **batch) > 20 * abs(penalty((y + other)[500:], **batch)))
    True
    """

    kernel_x: Kernel | None
    kernel_y: Kernel
    z_features: FeatureMap
    embedding: ConditionalMean
    columns: tuple[int, int] = static()
    centered: bool = static()
    biased: bool = static()

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        kernel_x: Kernel | None = None,
        kernel_y: Kernel | Sequence[Kernel] | None = None,
        kernel_z: Kernel | None = None,
        ridge: float | None = None,
        centered: bool = True,
        biased: bool = False,
        tolerance: float = TOLERANCE,
        random_features: int | None = None,
        seed: int = 0,
        z_labels: Sequence[bool] | bool | None = None,
        y_labels: Sequence[bool] | bool | None = None,
    ) -> Self:
        """Fit on held-out (z, y) pairs. What is given is used as it is, on the data as it is.

        Args:
          kernel_x: on the features. By default a Gaussian as wide as each batch's spread.
          kernel_y: for the regression and the statistic; from a list, leave-one-out error picks one. By
            default it picks a bandwidth for the regression, and the statistic uses the default bandwidth.
          kernel_z: by default a Gaussian at the default bandwidth, or delta for class labels.
          ridge: λ in (K + rows · λ · I)⁻¹. By default chosen by leave-one-out error.
          centered, biased: which of the four estimators.
          tolerance: the largest relative error of a kernel entry on these rows; 0 gives the dense form.
          random_features: use this many random Fourier features on Y and Z, drawn from `seed`.
          z_labels, y_labels: which columns are class labels. By default, those of an integer array.
        """
        zs, ys = base.held_out_pair(z, y, (z_labels, y_labels), (kernel_z, kernel_y))
        for name, value in (("ridge", ridge), ("random_features", random_features)):
            if value is not None:
                _checks.positive(name, value)
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")
        candidates = default_candidates(*ys) if kernel_y is None else to_host(listed(kernel_y))

        def feature_map(kernel: Kernel, rows: np.ndarray, offset: int = 0) -> FeatureMap:
            if random_features is None:
                return base.padded(factorize(kernel, rows, tolerance))
            return random_fourier(kernel, rows, random_features, 2 * seed + offset)

        z_features = feature_map(to_host(kernel_z or zs.default_kernel()), zs.values)
        embedding = fit_conditional_mean(
            ys.values,
            lambda rows: z_features(zs.values[rows]),
            candidates,
            ridge,
            tolerance=tolerance,
            feature_map=functools.partial(feature_map, offset=1),
        )
        weight = ys.default_kernel() if kernel_y is None else embedding.kernel
        columns = zs.values.shape[1], ys.values.shape[1]
        return to_device(cls(kernel_x, weight, z_features, embedding, columns, centered, biased))

    def gram(self, *, z: Any, y: Any) -> Gram:
        """K_Y ∘ Kᶜ_Z on a batch."""
        z, y = base.batch("z", z, self.columns[0]), base.batch("y", y, self.columns[1])
        _checks.same_length(z=z, y=y)
        residuals = residual_gram(self.z_features.kernel, z, self.z_features(z), self.embedding(y))
        return (kernel_gram(self.kernel_y, y) * residuals).cached()

    def prepare(self, *, z: Any, y: Any) -> PreparedBatch:
        """`penalty.prepare(z=z, y=y)(features)` is `penalty(features, z=z, y=y)`."""
        pairing = Pairing.of(self.gram(z=z, y=y), centered=self.centered, biased=self.biased)
        return PreparedBatch(self.kernel_x, pairing)

    def __call__(self, features: Any, *, z: Any, y: Any) -> jax.Array:
        return self.prepare(z=z, y=y)(features)
