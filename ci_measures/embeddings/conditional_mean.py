"""Kernel ridge regression of features on Y, with the kernel and ridge chosen by leave-one-out error."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ci_measures._arrays import Array, spread
from ci_measures._pytree import pytree
from ci_measures.embeddings.ridge import Groups, leave_out_errors, subset
from ci_measures.features import TOLERANCE, FeatureMap, factorize, pivoted_cholesky, row_blocks
from ci_measures.kernels import Kernel, default_kernel

_SCALED_RIDGES = np.logspace(-4, 3, 15)  # rows · ridge
_WIDTHS = 2.0 ** np.arange(3, -6, -1)
# Selection costs rows · rank² for each setting, so it sees fewer rows where the rank is high.
_LOW_RANK, _LOW_RANK_ROWS, _HIGH_RANK_ROWS = 200, 8192, 1024

Targets = Callable[[np.ndarray | slice], np.ndarray]  # the targets of some rows, made on demand


@pytree
class ConditionalMean:
    """μ̂(y) = φ(y) · weights, which estimates E[targets | Y = y]. Its cost does not depend on `rows`."""

    features: FeatureMap
    weights: Array
    ridge: Array
    loo_error: Array  # mean squared leave-one-out residual, on `selection_rows` of the `rows`
    rows: Array
    selection_rows: Array

    @property
    def kernel(self) -> Kernel:
        return self.features.kernel

    def __call__(self, y: Array) -> Array:
        return self.features.times(y, self.weights)


class _Choice(NamedTuple):
    error: float
    kernel: Kernel
    ridge: float


def default_candidates(y: np.ndarray, categorical: Sequence[bool]) -> list[Kernel]:
    """Default kernels from wide to narrow."""
    return [default_kernel(y, categorical, width) for width in ([1.0] if all(categorical) else _WIDTHS)]


def _select(
    candidates: Sequence[Kernel],
    y: np.ndarray,
    targets: np.ndarray,
    ridges: np.ndarray,
    groups: Groups | None,
    tolerance: float,
    max_rank: int,
) -> _Choice | None:
    """The best setting, or None if it cannot be found without going beyond `max_rank`."""
    choices: list[_Choice] = []
    for kernel in candidates:
        feature_map, features = pivoted_cholesky(kernel, y, tolerance, max_rank)
        if feature_map.rank == max_rank < len(y):
            still_improving = len(choices) < 3 or choices[-1].error <= min(c.error for c in choices)
            if still_improving:
                return None
            continue
        errors = leave_out_errors(features, targets, ridges, groups)
        choices.append(_Choice(errors.min(), kernel, ridges[errors.argmin()]))
    return min(choices, key=lambda choice: choice.error)


def fit_conditional_mean(
    y: np.ndarray,
    targets: Targets,
    candidates: Sequence[Kernel],
    ridge: float | None = None,
    *,
    groups: Groups | None = None,
    tolerance: float = TOLERANCE,
    feature_map: Callable[[Kernel, np.ndarray], FeatureMap] | None = None,
) -> ConditionalMean:
    """Solve (ΦᵀΦ + rows · ridge · I) weights = Φᵀ targets on all rows, a block at a time.

    The kernel, and the ridge if it is None, are those of least leave-one-out error.
    """
    n, width = len(y), targets(slice(1)).shape[1]
    budgets = [(_LOW_RANK_ROWS, _LOW_RANK)] if n > _HIGH_RANK_ROWS and width <= _LOW_RANK else []
    for count, max_rank in [*budgets, (_HIGH_RANK_ROWS, _HIGH_RANK_ROWS)]:
        rows = spread(n, count)
        ridges = _SCALED_RIDGES / len(rows) if ridge is None else np.array([ridge])
        seen = targets(rows)
        if width > len(rows):  # only the targets' Gram matters
            seen = np.transpose(np.linalg.qr(seen.T, mode="r"))
        choice = _select(candidates, y[rows], seen, ridges, subset(groups, rows), tolerance, max_rank)
        if choice is not None:
            break
    assert choice is not None
    if ridge is None:
        ridge = choice.ridge * len(rows) / n  # rows · ridge is a ratio of noise to signal, whatever the rows

    features = feature_map(choice.kernel, y) if feature_map else factorize(choice.kernel, y, tolerance)
    gram, cross = n * ridge * np.eye(features.rank), np.zeros((features.rank, width))
    for block in row_blocks(n, features.rank):
        values = features(y[block])
        gram += values.T @ values
        cross += values.T @ targets(block)
    weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), cross)
    return ConditionalMean(features, weights, ridge, choice.error, n, len(rows))
