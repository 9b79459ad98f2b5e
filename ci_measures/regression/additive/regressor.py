"""The default test's learner, as a regressor."""

import equinox as eqx
import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, is_traced, sample_indices, to_device, to_host
from ci_measures.core.pytree import Module
from ci_measures.core.warp import Warp
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.terms import Basis
from ci_measures.regression.base import ConditionalMean, KernelRegressor, Problem
from ci_measures.regression.groups import subset
from ci_measures.regression.smoother import principal_components

_SELECTION_ROWS = 8192
# The learner counts every target alike, so it is shown only the principal components that count in a squared error.
_SELECTION_TARGETS, _WEAKEST_TARGET = 8, 0.02


class AdditiveFeatures(Module):
    """The features of the learned kernel: each term's, times the root of its weight."""

    warp: Warp
    basis: Basis
    scales: Float[Array, " rank"]
    kernel: str = eqx.field(static=True)  # in words

    @property
    def rank(self) -> int:
        return len(self.scales)

    def __call__(self, y: Float[Array, "rows columns"]) -> Float[Array, "rows rank"]:
        return self.basis(self.warp(y)) * self.scales[None]

    def weighted_sum(
        self, y: Float[Array, "rows columns"], weights: Float[Array, "rank outputs"]
    ) -> Float[Array, "rows outputs"]:
        return self.basis.weighted_sum(self.warp(y), self.scales[:, None] * weights)


class Additive(KernelRegressor):
    """Ridge regression on a kernel that is learned as a weighted sum of terms, as the default test's is.

    The terms are linear parts, categories, Gaussians at several scales on each column, jumps, projections, links
    and interactions. The marginal likelihood weights them (MacKay, 1992), and a term stays only if it lowers the
    leave-one-out error. The search steers from Python, so fit it outside `jit`; the result is a pytree.

    Attributes:
      intercept: whether to remove the targets' mean first.
    """

    intercept: bool = eqx.field(static=True, default=True)

    def _fit(self, problem: Problem) -> ConditionalMean:
        if is_traced(problem.y, problem.targets):
            raise ValueError("Additive searches from Python, so it cannot be traced; LearnedKernel can")
        if not isinstance(problem.y, np.ndarray):
            return to_device(self._fit(to_host(problem)))
        rows, warp = sample_indices(len(problem.y), _SELECTION_ROWS), Warp.fit(problem.y, problem.labels)
        covariates = Covariates.from_warped(warp(problem.y[rows]), problem.labels, subset(problem.groups, rows))
        targets = problem.centred(rows)
        leading = principal_components(targets, _SELECTION_TARGETS)
        variances = leading.var(axis=0)
        kept = variances >= _WEAKEST_TARGET * variances.max()
        fit = learned.learn(covariates, leading[:, kept] / np.sqrt(variances[kept] + 1e-300))
        weights = np.repeat([term.weight for term in fit.terms], [term.features.rank for term in fit.terms])
        words = learned.describe(fit, [f"y[{column}]" for column in range(covariates.columns)])
        features = AdditiveFeatures(warp, fit.basis, np.sqrt(weights / fit.design_effect), words)
        error = (fit.smoother.left_out(fit.smoother.residuals(targets)) ** 2).sum() / len(rows)
        return problem.solve(features, 1 / problem.rows, error, len(rows))
