"""SplitKCI's rule for the size of the test set (arXiv:2402.13196): the largest that leaves the regressions unbiased.

A trial fits each side on two halves of the training rows. It fails if, for X and for Z alike, the two fits' residuals
share a function of Y over all rows, under the kernel of X's regression. Their noise is independent, so what they share
is bias.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul, namespace, stop_gradient
from ci_measures.methods import nulls, splits
from ci_measures.methods.regressions import SideRegression
from ci_measures.methods.rng import KeyGenerator, Rng
from ci_measures.methods.sample import Sample
from ci_measures.methods.splits import Split
from ci_measures.regression.base import KernelRegressor
from ci_measures.regression.smoother import principal_components

_LEVEL = 0.05
_TRIALS, _ALLOWED_FAILURES = 100, 5
_CLEAN_TRIALS = 30  # with no failure end it early. A failure rate of 10% passes them less often than all 100
_FEWEST_TEST_ROWS, _ROWS_PER_TEST_ROW = 100, 10  # a smaller test would have too little power
_STEP, _ROWS_PER_STEP = 50, 20  # the authors' step, which beyond their 1,000 rows grows with the rows
_COMPONENTS = 128  # principal components of the targets and of Y. Further ones hardly change a sum of squares


class _Refit(NamedTuple):
    residuals: Callable[[Array], Array]  # of the sample's rows, from a fit to the rows that a mask marks
    y_features: Array | None  # of the kernel that the regression uses


def _refit(regression: SideRegression, rows: Array, sample: Sample) -> _Refit:
    """Return a cheap way to refit. It keeps the kernel and ridge chosen on `rows`, and never compares X with Z."""
    side, n = regression.side, sample.rows
    if not isinstance(regression.regressor, KernelRegressor):
        if namespace(regression.targets) is jnp:
            raise ValueError("in a direct call, split='auto' needs one of the library's regressors: give a size")
        return _Refit(lambda mask: regression.residuals(regression.fit(np.flatnonzero(mask)), np.arange(n)), None)
    targets = principal_components(stop_gradient(regression.targets), _COMPONENTS, regression.regressor.intercept)
    mean = stop_gradient(regression._replace(targets=targets).fit(rows))
    design = mean.features(stop_gradient(side.y.values))

    def residuals(mask: Array) -> Array:
        if isinstance(mask, np.ndarray):
            fitted, wanted = design[mask], targets[mask]
        else:
            fitted, wanted = jnp.where(mask[:, None], design, 0), targets
        weights = ridge.solve(matmul(fitted.T, fitted), mean.rows * mean.ridge, matmul(fitted.T, wanted))
        return targets[:n] - matmul(design[:n], weights)

    return _Refit(residuals, design[:n])


def _sizes(rows: int) -> np.ndarray:
    """Return the test sizes to try, in ascending order."""
    smallest = max(_FEWEST_TEST_ROWS, rows // _ROWS_PER_TEST_ROW)
    return np.append(np.arange(smallest, rows // 2, max(_STEP, rows // _ROWS_PER_STEP)), rows // 2)


def _masked_split(order: Array, sizes: np.ndarray, size: Array) -> Split:
    is_tested = jnp.zeros(len(order), bool).at[order].set(jnp.arange(len(order)) < size)
    return Split(order[sizes[0] :], order[: sizes[-1]], None, is_tested)


def _has_passed(done: Any, failed: Any) -> Any:
    """Return whether a size passes, after `done` trials of which `failed` is within the allowance."""
    return (done >= _TRIALS) | ((done >= _CLEAN_TRIALS) & (failed == 0))


def _first_passing_on_host(
    checks: Sequence[Callable[..., Any]], sides: Sequence[Any], sizes: np.ndarray, sample: Sample, rng: Rng
) -> int:
    def fails(split: Split) -> bool:
        return all(
            check(*(np.isin(np.arange(len(side.y.values)), half) for half in split.halves(side, sample, rng)))
            for check, side in zip(checks, sides, strict=True)
        )

    for index in range(len(sizes) - 1, 1, -1):
        done = failed = 0
        while failed <= _ALLOWED_FAILURES:
            if _has_passed(done, failed):
                return index
            done, failed = done + 1, failed + fails(splits.choose(int(sizes[index]), sample, rng))
    return 1


def _first_passing_in_jax(checks: Sequence[Callable[..., Any]], sizes: np.ndarray, rows: int, key: jax.Array) -> Array:
    def trial(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        index, done, failed = state
        places = jax.random.permutation(jax.random.fold_in(key, index * _TRIALS + done), rows)
        is_training = places >= jnp.asarray(sizes)[index]
        halves = [is_training & (places % 2 == half) for half in range(2)]
        first, second = (functools.partial(check, *halves) for check in checks)
        failed += jax.lax.cond(first(), second, lambda: False).astype(int)
        gives_up = failed > _ALLOWED_FAILURES
        return jnp.where(gives_up, index - 1, index), jnp.where(gives_up, 0, done + 1), jnp.where(gives_up, 0, failed)

    return jax.lax.while_loop(lambda s: (s[0] > 1) & ~_has_passed(*s[1:]), trial, (len(sizes) - 1, 0, 0))[0]


def fewest_test_rows(rows: int) -> int:
    return int(_sizes(rows).min())


def choose(regressions: Sequence[SideRegression], y_features: Callable[[], Array], sample: Sample, rng: Rng) -> Split:
    """Return the split. Sizes are tried from N/2 down to max(100, N/10), and pass if at most 5% of trials fail.

    As in the authors' code, the split is one step below the first that passes. `y_features` gives the kernel on Y for
    a regressor that has none of its own.
    """
    sizes = _sizes(sample.rows)
    if len(sizes) <= 2:
        return splits.choose(int(sizes[0]), sample, rng)
    widest, sides = splits.choose(int(sizes[-1]), sample, rng), [regression.side for regression in regressions]
    refits = [_refit(each, widest.halves(each.side, sample, rng)[0], sample) for each in regressions]
    weights = principal_components(y_features() if refits[0].y_features is None else refits[0].y_features, _COMPONENTS)

    def is_biased(refit: _Refit, first: Array, second: Array) -> Any:
        return nulls.cross_pvalue(refit.residuals(first), refit.residuals(second), weights, sample.groups) <= _LEVEL

    checks = [functools.partial(is_biased, refit) for refit in refits]
    if not isinstance(rng, KeyGenerator):
        index = _first_passing_on_host(checks, sides, sizes, sample, rng)
        return splits.choose(int(sizes[index - 1]), sample, rng)
    index = _first_passing_in_jax(checks, sizes, sample.rows, rng.next_key())
    return _masked_split(rng.permutation(sample.rows), sizes[:-1], jnp.asarray(sizes)[index - 1])
