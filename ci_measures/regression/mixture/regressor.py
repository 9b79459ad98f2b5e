"""The mixture as a regressor."""

import equinox as eqx
import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import Array, matmul, namespace, safe_sqrt, sample_indices, stop_gradient
from ci_measures.features import TOLERANCE
from ci_measures.regression.base import ConditionalMean, KernelRegressor, Problem
from ci_measures.regression.kernel_ridge import LeaveOneOut
from ci_measures.regression.mixture import likelihood
from ci_measures.regression.mixture.kernels import (
    NAMES,
    Coordinates,
    Metric,
    Mixture,
    Scaling,
    distances,
    own_grams,
    shared_grams,
)
from ci_measures.regression.smoother import principal_components

_DENSE_ROWS = 1024  # seven weights and a metric are settled on so many
_TARGETS = 8  # principal components; the others hardly count in a squared error
_STEPS = 6  # of Newton's method, which then reaches any ratio of signal to noise up to 10⁴
_METRIC_STEPS = (1, 2, 3)  # after which the metric is learned again; the weights then settle on the last one


def _gradients(numbers: Array, directions: Array, duals: Array) -> Array:
    """Return the gradient of a Matérn kernel's fit at each row, for each output, up to a common factor."""
    xp, projected = namespace(numbers), matmul(numbers, directions)
    slopes = xp.exp(-safe_sqrt(distances(projected, projected)))
    pulls = matmul(slopes[None], duals.T[:, :, None] * projected[None])
    gradients = pulls - matmul(slopes, duals).T[:, :, None] * projected[None]
    return matmul(gradients.reshape(-1, projected.shape[1]), directions.T)


def _learn(rows: Coordinates, targets: Array, mask: Array) -> tuple[Array, Metric]:
    """Return the weights, which sum to 1, and the metric. Masked rows have zero targets."""
    xp, pairs, shared = namespace(targets), mask * mask.T, shared_grams(rows, rows)
    noise = xp.eye(len(targets), dtype=targets.dtype)
    additive = likelihood.inverse(noise + pairs * shared[NAMES.index("rough")])
    metric = likelihood.by_relevance(rows, matmul(additive, targets))
    weights = xp.full(len(NAMES), likelihood.FIRST_WEIGHT, targets.dtype)
    grams = pairs[None] * xp.stack(shared + own_grams(rows, rows, metric))
    for step in range(_STEPS):
        precision = likelihood.precision(grams, weights, noise)
        weights = likelihood.newton_step(grams, weights, precision, targets, mask.sum())
        if step in _METRIC_STEPS and rows.numbers.shape[1] > 1:
            gradients = _gradients(rows.numbers, metric.directions, matmul(precision, targets))
            metric = likelihood.by_gradients(metric, gradients)
            grams = pairs[None] * xp.stack(shared + own_grams(rows, rows, metric))
    return weights / weights.sum(), metric


class KernelMixture(KernelRegressor):
    """Kernel ridge regression on a sum of seven kernels, weighted by the marginal likelihood, with no search.

    The kernels are linear, additive at two scales, pairs, a Matérn and a Laplace kernel in a learned metric, and a
    Laplace kernel on ranks, which follows trees. Class labels enter each of them. The weights and the metric are
    learned on at most 1,024 rows, one to a group, and have no gradient; the ridge is then chosen as by `LeaveOneOut`.

    Attributes:
      intercept: whether to remove the targets' mean first.
      rank: the most features. Up to so many rows the fit is dense.
    """

    intercept: bool = eqx.field(static=True, default=True)
    rank: int = eqx.field(static=True, default=512, kw_only=True)

    def __check_init__(self) -> None:
        checks.approximation(TOLERANCE, self.rank)

    def _fit(self, problem: Problem) -> ConditionalMean:
        xp = namespace(problem.y)
        rows = np.arange(len(problem.y)) if problem.groups is None else problem.groups.firsts
        rows = rows[sample_indices(len(rows), _DENSE_ROWS)]
        mask = xp.ones((len(rows), 1), problem.y.dtype) if problem.mask is None else problem.mask[rows]
        y, targets = stop_gradient((problem.y[rows], problem._replace(mask=mask).centred(rows)))
        scaling = Scaling.fit(y, problem.labels)
        weights, metric = _learn(scaling(y), principal_components(targets, _TARGETS, centred=False), mask)
        return LeaveOneOut([Mixture(weights, scaling, metric)], rank=self.rank)._fit(problem)
