"""Learning the kernel on Y by gradient descent on the leave-one-out error."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ci_measures.core import checks
from ci_measures.core.arrays import Array, namespace, sample_indices
from ci_measures.features import TOLERANCE
from ci_measures.kernels import Kernel, learning
from ci_measures.kernels.defaults import default_candidates, default_kernel
from ci_measures.regression.base import ConditionalMean, KernelRegressor, Problem
from ci_measures.regression.kernel_ridge import KernelRidge, LeaveOneOut
from ci_measures.regression.smoother import principal_components

_SEARCH_ROWS = 1024  # more than enough to learn a few bandwidths
_SEARCH_TARGETS = 8  # principal components; the others hardly count in a squared error
_FIRST_NOISE = 0.3  # the start of √(rows · ridge), from which the search can reach every ridge of `LeaveOneOut`
# This is added to rows · log(error) for each factor e by which a bandwidth moves differently from the median one.
# As in Akaike's criterion, a free bandwidth gains about 2 from noise alone. A penalty of 1 lets equally relevant
# columns drift apart, and one of 8 keeps irrelevant columns from widening.
_UNEVEN_PENALTY = 4.0


def leading_columns(values: Float[Array, "rows columns"], count: int) -> Float[Array, "rows count"]:
    """Return `count` principal components, padded with zeros, so that inputs of any rank share a compilation."""
    leading = principal_components(values, count, centred=False)
    return namespace(leading).pad(leading, ((0, 0), (0, count - leading.shape[1])))


def _search(start: Kernel, y: Array, targets: Array, mask: Array | None, steps: int, rank: int | None) -> Kernel:
    def log_error(settings: tuple[Kernel, jax.Array]) -> jax.Array:
        kernel, noise = settings
        return jnp.log(KernelRidge(kernel, noise**2 / len(y), rank=rank).fit(y, targets, mask=mask).loo_error)

    def penalty(moves: Array) -> Array:
        return _UNEVEN_PENALTY * abs(moves - jnp.median(moves)).sum() / len(y)

    return learning.minimize(log_error, (start, jnp.asarray(_FIRST_NOISE, y.dtype)), steps, penalty)[0]


class LearnedKernel(KernelRegressor):
    """Kernel ridge regression whose kernel is learned by gradient descent on the leave-one-out error.

    With a bandwidth for each column, irrelevant columns of Y become wide and drop out. The search sees at most
    1,024 rows, or one of each group, and has no gradient; the ridge is then chosen as by `LeaveOneOut`. The error
    is that of the CIRCE paper (arXiv:2212.08645), which chooses from a grid.

    Attributes:
      kernel: where to start; all its floating-point leaves are learned. By default a Gaussian, which must then beat
        the kernels that `LeaveOneOut` tries.
      steps: of Adam.
      intercept: whether to remove the targets' mean first.
      rank: the most features, as for `LeaveOneOut`. The search always has a static rank.
    """

    kernel: Kernel | None = None
    steps: int = eqx.field(static=True, default=30)
    intercept: bool = eqx.field(static=True, default=True)
    rank: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, Kernel | None):
            raise ValueError(f"kernel must be one kernel from ci_measures.kernels, got {self.kernel!r}")
        checks.count("steps", self.steps)
        checks.approximation(TOLERANCE, self.rank)

    def _fit(self, problem: Problem) -> ConditionalMean:
        rows = np.arange(len(problem.y)) if problem.groups is None else problem.groups.firsts
        rows = rows[sample_indices(len(rows), _SEARCH_ROWS)]
        mask = None if problem.mask is None else problem.mask[rows]
        y, targets = problem.y[rows], leading_columns(problem._replace(mask=mask).centred(rows), _SEARCH_TARGETS)
        start = self.kernel or default_kernel(problem.y, problem.labels)
        is_used = None if mask is None else mask[:, 0] > 0
        kernel = learning.run_search(_search, start, y, targets, is_used, self.steps, self.rank)
        defaults = [] if self.kernel else default_candidates(problem.y, problem.labels)  # in case of a local minimum
        return LeaveOneOut([kernel, *defaults], rank=self.rank)._fit(problem)
