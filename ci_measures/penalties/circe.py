"""CIRCE, the conditional independence regression covariance of Pogodin et al., arXiv:2212.08645."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax

from ci_measures.core import checks
from ci_measures.core.arrays import LazyRows, to_device
from ci_measures.core.pytree import Module
from ci_measures.estimators import Gram, Pairing, kernel_gram, residual_gram
from ci_measures.features import TOLERANCE, FeatureMap, feature_map, random_fourier
from ci_measures.kernels import Kernel, validity
from ci_measures.penalties import base
from ci_measures.penalties.held_fixed import held_fixed
from ci_measures.penalties.padding import EVERY_ROW, RealRows
from ci_measures.regression import Regressor, kernel_ridge


class PreparedBatch(Module):
    """Holds the part of CIRCE that does not depend on the network. Call it with the batch's features."""

    kernel_x: Kernel | None
    pairing: Pairing
    real: RealRows = EVERY_ROW

    def __call__(self, features: Any) -> jax.Array:
        features = base.batch("features", features)
        checks.same_length(features=features, z=self.pairing.gram)
        return self.real.result(self.pairing(base.feature_gram(self.kernel_x, self.real.filled(features), self.real)))


class Circe(base.Penalty):
    """CIRCE as published: the HSIC estimator, applied to the Gram matrices K_X and K_Y ∘ Kᶜ_Z.

    Kᶜ_Z is the Gram matrix of the residuals k(z, ·) − Ê[k(Z, ·) | Y = y], whose regression is fitted once. The
    penalty is zero in expectation when X is independent of Z given Y. It is from Pogodin, Deka, Li, Sutherland, Veitch
    and Gretton, arXiv:2212.08645.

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
    embedding: Any  # the regression of Z's features on Y: a `ConditionalMean`, or another library's fit
    columns: tuple[int, int] = eqx.field(static=True)
    centered: bool = eqx.field(static=True)
    biased: bool = eqx.field(static=True)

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
        z_labels: base.Labels = None,
        y_labels: base.Labels = None,
        regressor: Regressor | None = None,
        rank: int | None = None,
    ) -> Self:
        """Return the penalty, fitted on held-out (z, y) pairs. A kernel that you give sees the data unscaled.

        Args:
          z: what the features should not depend on, one row per example.
          y: what they may depend on.
          kernel_x: on the features. By default a Gaussian as wide as each batch's spread.
          kernel_y: for the regression and the statistic; from a list, leave-one-out error picks one. By
            default it picks a bandwidth for the regression, and the statistic uses the default bandwidth.
          kernel_z: by default a Gaussian at the default bandwidth, or delta for class labels.
          ridge: λ in (K + rows · λ · I)⁻¹. By default chosen by leave-one-out error.
          centered: whether the estimator centres the Gram matrices.
          biased: whether it keeps their diagonals.
          tolerance: the largest relative error of a kernel entry on these rows; 0 gives the dense form.
          random_features: use this many random Fourier features on Y and Z.
          seed: of the random features.
          z_labels: which columns are class labels. By default booleans are, and so are integers that have at most 20
            values, or that fill at least as many rows with each value as there are values.
          y_labels: the same for `y`.
          regressor: of Z's features on Y, in place of the paper's kernel ridge regression, which has no intercept.
            `kernel_y` is then the statistic's alone.
          rank: this many features of each kernel. The fit is then a pure function, in the caller's precision, which
            `jit`, `grad` and `vmap` pass through. Without it, the fit runs on the host in float64.
        """
        z_rows, y_rows = base.checked_pair(z, y, (z_labels, y_labels), (kernel_z, kernel_y), rank)
        checks.approximation(tolerance, rank)
        validity.check(kernel_x)
        z_kernel = z_rows.with_same_arrays(kernel_z or z_rows.default_kernel())
        if random_features is None:
            z_features: FeatureMap = feature_map(z_kernel, z_rows.values, tolerance, rank).padded()
        else:
            checks.positive("random_features", random_features)
            z_features = random_fourier(z_kernel, z_rows.values, random_features, 2 * seed)
        form = {"tolerance": tolerance, "rank": rank, "random_features": random_features, "seed": 2 * seed + 1}
        learner = kernel_ridge.from_options(regressor, kernel_y, ridge, intercept=False, **form)
        lazy_targets = LazyRows(lambda rows: z_features(z_rows.values[rows]), (len(z_rows.values), z_features.rank))
        embedding = y_rows.regress(learner, z_features(z_rows.values) if rank else lazy_targets)
        if kernel_y is None:
            kernel_y = y_rows.default_kernel()
        elif regressor is None:
            kernel_y = embedding.kernel  # the one that the regression chose
        if not isinstance(kernel_y, Kernel):
            raise ValueError("beside a regressor, kernel_y must be one kernel")
        columns = z_rows.values.shape[1], y_rows.values.shape[1]
        return to_device(cls(kernel_x, kernel_y, z_features, embedding, columns, centered, biased))

    def gram(self, *, z: Any, y: Any) -> Gram:
        """Return K_Y ∘ Kᶜ_Z on a batch.

        Args:
          z: the batch's rows.
          y: likewise.
        """
        z, y = base.batch("z", z, self.columns[0]), base.batch("y", y, self.columns[1])
        checks.same_length(z=z, y=y)
        z_features, embedding = held_fixed((self.z_features, self.embedding))
        residuals = residual_gram(z_features.kernel, z, z_features(z), embedding(y))
        return (kernel_gram(self.kernel_y, y) * residuals).cached()

    def prepare(self, *, z: Any, y: Any, mask: Any = None) -> PreparedBatch:
        """Return the part of the penalty that does not depend on the features, as a function of them.

        Args:
          z: the batch's rows.
          y: likewise.
          mask: False for rows of padding.
        """
        z, y = base.batch("z", z), base.batch("y", y)
        real = RealRows.of(mask, z=z, y=y)
        gram = self.gram(z=real.filled(z), y=real.filled(y))
        return PreparedBatch(self.kernel_x, real.pairing(gram, centered=self.centered, biased=self.biased), real)

    def __call__(self, features: Any, *, z: Any, y: Any, mask: Any = None) -> jax.Array:
        return self.prepare(z=z, y=y, mask=mask)(features)
