"""Kernel ridge regression: as given, or with the kernel and ridge of least leave-one-out error."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import Array, Scalar, namespace, sample_indices, stop_gradient
from ci_measures.features import TOLERANCE, feature_map, pivoted_cholesky, random_fourier
from ci_measures.features.landmarks import greedy_factor, static_rank
from ci_measures.kernels.base import Kernel, Sum, as_float, listed
from ci_measures.kernels.defaults import default_candidates
from ci_measures.regression.base import ConditionalMean, KernelRegressor, Problem
from ci_measures.regression.groups import subset
from ci_measures.regression.smoother import leave_out_errors, principal_components

_SCALED_RIDGES = np.logspace(-4, 3, 15)  # rows · ridge, which is a ratio of noise to signal whatever the rows
# Selection costs rows · rank² for each kernel, so on the host it sees fewer rows where the rank is high.
_LOW_RANK, _LOW_RANK_ROWS, _HIGH_RANK_ROWS = 200, 8192, 1024
_SELECTION_TARGETS = 16  # principal components that a fit in JAX selects on. Others hardly change a squared error
_SELECTION_ENTRIES = 2**22  # the most entries of the candidates' factors that a fit in JAX holds at once
_FEWEST_CANDIDATES = 3  # a kernel of too high a rank is skipped only if the error has risen among so many before it


class _Choice(NamedTuple):
    error: Any
    kernel: Kernel
    ridge: Any
    rows: int = 0


def _best_within_rank(
    candidates: Sequence[Kernel], problem: Problem, rows: np.ndarray, ridge: Any, tolerance: float, max_rank: int
) -> _Choice | None:
    """Return the best kernel and ridge on some rows, or None if the best may need a rank above `max_rank`."""
    y, targets, groups = problem.y[rows], problem.centred(rows), subset(problem.groups, rows)
    if targets.shape[1] > len(rows):  # only the targets' Gram matters
        targets = np.transpose(np.linalg.qr(targets.T, mode="r"))
    scaled = _SCALED_RIDGES if ridge is None else np.array([len(rows) * ridge])
    choices: list[_Choice] = []
    for kernel in candidates:
        features = pivoted_cholesky(kernel, y, tolerance, max_rank)[1]
        if features.shape[1] == max_rank < len(y):
            if len(choices) < _FEWEST_CANDIDATES or choices[-1].error <= min(c.error for c in choices):
                return None
            continue
        errors = leave_out_errors(features, targets, scaled, groups) / len(rows)
        chosen = scaled[errors.argmin()] / problem.rows if ridge is None else ridge
        choices.append(_Choice(errors.min(), kernel, chosen, len(rows)))
    return min(choices, key=lambda choice: choice.error)


def _choose_on_host(candidates: Sequence[Kernel], problem: Problem, ridge: Any, tolerance: float) -> _Choice:
    def best(count: int, max_rank: int) -> Any:
        return _best_within_rank(candidates, problem, sample_indices(len(problem.y), count), ridge, tolerance, max_rank)

    is_tall = len(problem.y) > _HIGH_RANK_ROWS and problem.targets.shape[1] <= _LOW_RANK
    return (is_tall and best(_LOW_RANK_ROWS, _LOW_RANK)) or best(_HIGH_RANK_ROWS, _HIGH_RANK_ROWS)


def _stacked(kernels: Sequence[Kernel]) -> tuple[Any, Any]:
    """Return the kernels' arrays stacked, and their static part. Unlike kernels become one sum with 0/1 weights."""
    arrays, rests = zip(*(eqx.partition(kernel, eqx.is_array) for kernel in kernels), strict=True)
    forms = [(jax.tree.map(jnp.shape, a), rest) for a, rest in zip(arrays, rests, strict=True)]
    if not eqx.tree_equal(*forms):
        weights = jnp.eye(len(kernels))
        return _stacked([Sum(tuple(k * w for k, w in zip(kernels, row, strict=True))) for row in weights])
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *arrays), rests[0]


def _choose_in_jax(candidates: Sequence[Kernel], problem: Problem, ridge: Any, rank: int) -> _Choice:
    if len(candidates) == 1 and ridge is not None:
        return _Choice(None, candidates[0], ridge)
    stacked, rest = _stacked(candidates)
    ridges = jnp.asarray(_SCALED_RIDGES, float) / problem.rows if ridge is None else ridge[None]
    targets, scaled = stop_gradient((problem.centred(), ridges * problem.rows))
    targets = principal_components(targets, _SELECTION_TARGETS, centred=False)

    def errors_of(arrays: Any) -> Array:
        features = greedy_factor(eqx.combine(arrays, rest), problem.y, rank)[1]
        return leave_out_errors(problem.masked(features), targets, scaled)

    if jax.tree.leaves(stacked):
        together = int(np.clip(_SELECTION_ENTRIES // (len(targets) * rank), 1, len(candidates)))
        errors = jax.lax.map(errors_of, stop_gradient(stacked), batch_size=together)
    else:
        errors = errors_of(stacked)[None]
    best, column = jnp.divmod(jnp.nanargmin(errors), len(ridges))
    return _Choice(None, eqx.combine(jax.tree.map(lambda leaf: leaf[best], stacked), rest), ridges[column])


class LeaveOneOut(KernelRegressor):
    """Kernel ridge regression with the kernel and the ridge of least leave-one-out error.

    That error is meanᵢ ‖tᵢ − μ̂(yᵢ)‖² / (1 − Aᵢᵢ)² for A = K (K + rows · λ · I)⁻¹, as in the CIRCE paper
    (arXiv:2212.08645). The choice itself has no gradient.

    Attributes:
      kernels: a kernel on Y, or a list to choose from. By default Gaussians of nine widths.
      ridge: λ. By default chosen from fifteen values.
      intercept: whether to remove the targets' mean first.
      tolerance: on NumPy arrays, the largest relative error of a kernel entry. 0 is the dense form, in JAX too.
      rank: the most features. In JAX the default is 1.5 · √rows for each of the first four columns, and at least 32.
      random_features: use this many random Fourier features instead. NumPy only.
      seed: of the random features.
    """

    kernels: Any = None
    ridge: Scalar | None = eqx.field(converter=as_float, default=None)
    intercept: bool = eqx.field(static=True, default=True)
    tolerance: float = eqx.field(static=True, default=TOLERANCE, kw_only=True, converter=as_float)
    rank: int | None = eqx.field(static=True, default=None, kw_only=True)
    random_features: int | None = eqx.field(static=True, default=None, kw_only=True)
    seed: int = eqx.field(static=True, default=0, kw_only=True)

    def __check_init__(self) -> None:
        if self.kernels is not None:
            listed(self.kernels)
        if self.ridge is not None:
            checks.positive("ridge", self.ridge)
        checks.approximation(self.tolerance, self.rank)

    def _fit(self, problem: Problem) -> ConditionalMean:
        y = problem.y
        candidates = default_candidates(y, problem.labels) if self.kernels is None else listed(self.kernels)
        if namespace(y) is np:
            choice = _choose_on_host(candidates, problem, self.ridge, self.tolerance)
        else:
            choice = _choose_in_jax(candidates, problem, self.ridge, static_rank(y, self.tolerance, self.rank))
        if self.random_features is None:
            features: Any = feature_map(choice.kernel, y, self.tolerance, self.rank)
        else:
            features = random_fourier(choice.kernel, y, self.random_features, self.seed)
        return problem.solve(features, choice.ridge, choice.error, choice.rows)


class KernelRidge(LeaveOneOut):
    """The papers' formula, with nothing chosen and no intercept: μ̂(y) = k(y, Y) (K + rows · λ · I)⁻¹ T.

    Args:
      kernel: on Y.
      ridge: λ.
      **options: the others of `LeaveOneOut`.
    """

    def __init__(self, kernel: Kernel, ridge: Any, **options: Any) -> None:
        if not isinstance(kernel, Kernel) or ridge is None:
            raise ValueError("KernelRidge needs one kernel and a ridge; LeaveOneOut can choose them")
        super().__init__(kernel, ridge, **{"intercept": False, **options})


def from_options(regressor: Any, kernels: Any, ridge: Any, **options: Any) -> Any:
    """Return `regressor` if there is one, or else the kernel ridge regression with these kernels and this ridge."""
    if regressor is None:
        is_given = isinstance(kernels, Kernel) and ridge is not None
        return (KernelRidge if is_given else LeaveOneOut)(kernels, ridge, **options)
    if isinstance(regressor, type) or not hasattr(regressor, "fit"):
        raise ValueError(f"regressor must be an object with fit(y, targets), such as LeaveOneOut(), got {regressor!r}")
    if ridge is not None:
        raise ValueError("ridge belongs to the default regression: leave it out, and set it on the regressor")
    return regressor
