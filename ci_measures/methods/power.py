"""Learning the statistic's kernels by maximising an estimate of power, on rows that the test does not use.

He et al. (arXiv:2512.14000) do this for the kernel on Y. Leave-one-out error cannot: it prefers a constant kernel.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Float

from ci_measures.core.arrays import Array, Scalar, namespace, sample_indices, stop_gradient
from ci_measures.features.landmarks import automatic_rank
from ci_measures.kernels import Kernel, learning
from ci_measures.methods.regressions import SideRegression
from ci_measures.methods.sample import Sample
from ci_measures.methods.splits import Split
from ci_measures.regression.base import KernelRegressor
from ci_measures.regression.descent import leading_columns
from ci_measures.regression.groups import subset
from ci_measures.regression.kernel_ridge import LeaveOneOut
from ci_measures.regression.smoother import Smoother

_SEARCH_ROWS = 1024  # each step holds dense Grams of them
_STEPS = 25  # the scan has found the scale, so these only refine it
# This is taken off `signal_to_noise` for each factor e by which a bandwidth shrinks, since a narrow kernel fits noise.
# A penalty near 0 loses power on smooth dependence, and one of 0.4 starts to miss fine structure.
_NARROWING_PENALTY = 0.25


def _residual_gram(gram: Float[Array, "n n"], smoother: Smoother) -> Float[Array, "n n"]:
    """Return the Gram of the features' residuals, for any kernel: a linear smoother acts on both sides of it."""

    def on_the_left(matrix: Array) -> Array:
        return smoother.residuals(matrix - matrix.mean(axis=0, keepdims=True))

    return on_the_left(on_the_left(gram).T)


def signal_to_noise(terms: Float[Array, "n n"]) -> Scalar:
    """Return a U-statistic over its standard deviation, which is what the power of a test rises with.

    Near independence the variance is about three times too large. That is kept, since kernels learned with the
    corrected variance have less power on many columns.
    """
    n = len(terms)
    terms = jnp.where(jnp.eye(n, dtype=bool), 0, terms)
    terms = terms / stop_gradient(abs(terms).max() + jnp.finfo(terms.dtype).tiny)
    by_row = terms.sum(axis=1) / (n - 1)
    variance = 4 * by_row.var() / n + 2 * (terms**2).sum() / (n * (n - 1.0)) ** 2
    return by_row.mean() / jnp.sqrt(variance)


def _search(kernels: list[Kernel], values: list[Array], roots: list[Array]) -> list[Kernel]:
    def minus_power(kernels: list[Kernel]) -> Scalar:
        x, z, y = (kernel(rows) for kernel, rows in zip(kernels, values, strict=True))
        return -signal_to_noise(_residual_gram(x, Smoother(roots[0])) * _residual_gram(z, Smoother(roots[1])) * y)

    def penalty(moves: Array) -> Scalar:
        return -_NARROWING_PENALTY * jnp.minimum(moves, 0).sum()

    return learning.minimize(minus_power, kernels, _STEPS, penalty)


def _smoother_root(regression: SideRegression, rows: Array) -> Float[Array, "rows rank"]:
    """Return a root of the regression's hat matrix. `LeaveOneOut` replaces a regressor from outside the library.

    Its rank follows from the shape of Y alone, so that other data of that shape share a compilation.
    """
    if not isinstance(regression.regressor, KernelRegressor):
        regression = regression._replace(regressor=LeaveOneOut())
    mean, y = regression.fit(rows), regression.side.y.values[rows]
    root = Smoother.from_features(mean.features(y), mean.rows * mean.ridge).root
    return root if namespace(root) is jnp else leading_columns(root, automatic_rank(*y.shape))


def learn_kernels(
    kernels: list[Kernel], regressions: Sequence[SideRegression], sample: Sample, split: Split
) -> list[Kernel]:
    """Return the kernels on X, Z and Y under which the training rows show the clearest dependence.

    The regressions are fitted once, for the starting kernels, and their weights then serve every kernel tried.
    """
    if not len(split.train):
        raise ValueError("learn_kernels needs training rows that are not tested: give a split")
    groups = subset(sample.groups, split.train)
    rows = split.train if groups is None else split.train[groups.firsts]
    rows = rows[sample_indices(len(rows), _SEARCH_ROWS)]
    values = [variable.values[rows] for variable in (sample.x.values, sample.z.values, sample.y)]
    roots = [_smoother_root(regression, rows) for regression in regressions]
    return learning.run_search(_search, kernels, values, roots)
