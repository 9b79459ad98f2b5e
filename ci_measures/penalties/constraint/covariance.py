"""Estimates C = E[φ(X) ⊗ (ψ(Z) − μ(Y)) ⊗ χ(Y)] from one call's rows.

For any function m, X is independent of Z given Y exactly when X − m(Y) is. So φ is applied to the features less their
mean given Y, which makes the estimate less noisy. That mean changes as the model trains, and a running regression on
Y tracks it.

If a call holds only one group of Z, that group's offset looks like a change in the mean. So a call is never centred
on its own mean, and calls are pooled until together they look like a random sample. Only then are the running
regression and the multipliers updated.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul
from ci_measures.penalties.constraint.sampling import TINY, Factors

SHAPES = 3  # each column has this many non-linear features: for spread, skew and peakedness
_MEMORY_ROWS = 1024  # the running scales average over about this many rows, which gives them to about 5%
_ROWS_PER_COEFFICIENT = 4  # the running regression averages over this many rows for each coefficient
_INTERCEPT_RIDGE = 1e-3  # in rows. It leaves the running regression's intercept nearly free
_OUTLIER = 8.0  # mean absolute residuals, beyond which a residual grows only as its logarithm
_SCALE_FLOOR = 0.03  # this share of the mean scale is added to each column's, so that a dead unit is not magnified
_WHITENING_RIDGE = 0.5  # of the columns' correlation matrix, as in `ci_test`
# The first constant smooths |u| at 0. The others make the shape features of a normal residual nearly uncorrelated.
_ROUNDING, _LINEAR_IN_SKEW, _BROAD_IN_PEAK, _PEAK_SCALE = 0.25, 0.73, 0.95, 1.2
_SLOW_VARIANCE_RATE = 4  # over the count of calls, so that the slow variance averages about the last quarter of them
_IMBALANCE_DEVIATIONS = 4  # at most one random batch in forty is more unbalanced, and waits for the next call
_LONGEST_POOL = 16  # calls; rows that are sorted by group would otherwise move the multipliers once in an epoch
_UNBALANCED_RATE = 0.1  # scales the running regression's update after a pool that never became balanced


class Pool(NamedTuple):
    """Sums over the calls since the running regression was last updated."""

    calls: jax.Array
    rows: jax.Array
    estimate: jax.Array  # Ĉ
    gram: jax.Array  # of the basis
    products: jax.Array  # of the basis with φ
    imbalance: jax.Array  # how far the means of Z's and Y's features are from their running means
    imbalance_variance: jax.Array  # the variance that the imbalance would have in random samples

    @classmethod
    def zeros(cls, shape: tuple[int, int, int], basis: int) -> Self:
        features = shape[1] + shape[2]
        return cls(*map(jnp.zeros, [(), (), shape, (basis, basis), (basis, shape[0]), features, features]))

    @property
    def mean_estimate(self) -> jax.Array:
        return self.estimate / self.calls

    @property
    def is_balanced(self) -> jax.Array:
        """Return whether the pooled rows look like a random sample of Z and Y."""
        variance = self.imbalance_variance
        return (self.imbalance**2).sum() <= variance.sum() + _IMBALANCE_DEVIATIONS * jnp.linalg.norm(variance)

    @property
    def is_full(self) -> jax.Array:
        return (self.calls > 0) & (self.is_balanced | (self.calls >= _LONGEST_POOL))

    def joined(self, call: "Pool") -> "Pool":
        """Return the pool with one more call. If this pool is full, that call begins a new one."""
        return jax.tree.map(lambda old, new: jnp.where(self.is_full, 0, old) + new, self, call)


class Moments(NamedTuple):
    """Running statistics of the features, from past batches."""

    batches: jax.Array  # the count of full pools
    mean: jax.Array  # (basis functions, columns): the regression on Y
    shape_mean: jax.Array  # the same for the non-linear features
    deviation: jax.Array  # (columns,): mean absolute residual
    covariance: jax.Array  # (columns, columns): of the residuals
    slow_variance: jax.Array  # the columns' mean variance, averaged over more batches
    noise: jax.Array  # the mean squared norm of one row's term in C

    @classmethod
    def zeros(cls, columns: int, basis: int) -> Self:
        return cls(
            *map(jnp.zeros, [(), (basis, columns), (basis, SHAPES * columns), columns, (columns, columns), (), ()])
        )

    @property
    def variance(self) -> jax.Array:
        return jnp.diagonal(self.covariance)

    @property
    def scale(self) -> jax.Array:
        """Return the residuals' size. It falls slowly, or the constraint would tighten as the model learned Y."""
        return jnp.sqrt(jnp.maximum(self.variance.mean(), self.slow_variance) + TINY)


def _with_floor(scales: jax.Array) -> jax.Array:
    return scales[None] + _SCALE_FLOOR * scales.mean() + TINY


def _shapes(standardized: jax.Array) -> jax.Array:
    """Return features for spread, skew and peakedness.

    For a normal residual they are nearly uncorrelated with it and each other, with about a quarter of its variance.
    """
    bump = jnp.exp(-0.5 * standardized**2)
    width = jnp.sqrt(standardized**2 + _ROUNDING)
    skew = jnp.tanh(2 * standardized) - _LINEAR_IN_SKEW * standardized
    return jnp.concatenate([width, skew, _PEAK_SCALE * (bump**6 - _BROAD_IN_PEAK * bump)], axis=1)


def whitening(covariance: jax.Array) -> jax.Array:
    """Return a matrix that whitens the columns at their mean scale, so that no weak direction can hide dependence."""
    variance = jnp.diagonal(covariance)
    unit = (variance.mean() + TINY) * (1 + _WHITENING_RIDGE)
    return ridge.inverse_root(covariance / unit, _WHITENING_RIDGE * _with_floor(variance)[0] / unit)


def _regression(gram: jax.Array, products: jax.Array, rows: jax.Array, basis_rank: jax.Array) -> jax.Array:
    """Return the ridge coefficients on Y's basis. In `gram` and `products`, the weights of `rows` rows sum to 1."""
    # With this ridge a row that is alone in its class keeps half of its residual.
    ridges = jnp.full(len(gram), basis_rank).at[0].set(_INTERCEPT_RIDGE)
    return ridge.solve(gram, ridges / (rows + TINY), products)


def _with_centred_gradient(residuals: jax.Array, factors: Factors, pool: Pool) -> jax.Array:
    """Return the same values, with a gradient that does not move the features' mean given Y.

    For the linear features of a random batch, that part of the gradient is only noise. In a call with one group it is
    the signal. So it is removed only if the previous call looked like a random sample by itself.
    """
    weighted = (factors.shares * factors.basis).T
    own = _regression(matmul(weighted, factors.basis), matmul(weighted, residuals), factors.rows, factors.basis_rank)
    is_random = pool.is_balanced & (pool.calls == 1)
    return residuals - matmul(factors.basis, jnp.where(is_random, own - jax.lax.stop_gradient(own), 0))


def _with_updated_mean(moments: Moments, pool: Pool, basis_rank: jax.Array) -> Moments:
    """Return the moments with the running regression moved towards the pool's, if the pool is full."""
    correction = _regression(pool.gram, pool.products, pool.rows / pool.calls, basis_rank)
    first_batches, rate = 1 / (moments.batches + 1), pool.rows / (pool.rows + _ROWS_PER_COEFFICIENT * basis_rank)
    rate = jnp.maximum(first_batches, jnp.where(pool.is_balanced, 1, _UNBALANCED_RATE) * rate)
    mean, shape_mean = jnp.split(jnp.where(pool.is_full, rate * correction, 0), [len(moments.variance)], axis=1)
    batches = jnp.where(pool.is_full, moments.batches + 1, moments.batches)
    return moments._replace(batches=batches, mean=moments.mean + mean, shape_mean=moments.shape_mean + shape_mean)


def estimate(
    features: jax.Array, factors: Factors, deviations: jax.Array, past: Moments, pool: Pool, shape_weights: Array
) -> tuple[jax.Array, Moments, Pool]:
    """Return Ĉ, and the moments and the pool with this call added.

    Ĉ is in the features' units, and has the shape (4 · columns, Z features, Y features).
    """
    stop_gradient, basis, shares = jax.lax.stop_gradient, factors.basis, factors.shares
    calls = past.batches + jnp.where(pool.is_full, 0, pool.calls)
    warmup_rate, own_shares = 1 / (calls + 1), shares / (shares.sum() + TINY)

    def running(old: jax.Array, new: jax.Array) -> jax.Array:
        return old + jnp.maximum(warmup_rate, factors.rows / (factors.rows + _MEMORY_ROWS)) * (stop_gradient(new) - old)

    # A large offset would otherwise pass for the features' scale until the first calls were forgotten.
    mean = past.mean.at[0].add(jnp.where(calls == 0, stop_gradient(own_shares * features).sum(axis=0), 0))
    errors = features - matmul(basis, mean)
    # φ is the residuals, with outliers compressed, and their shape features, all whitened.
    deviation = running(past.deviation, (own_shares * jnp.abs(errors)).sum(axis=0))
    knee = _OUTLIER * _with_floor(deviation) + TINY**0.5
    residuals = knee * jnp.arcsinh(errors / knee)
    covariance = running(past.covariance, matmul(residuals.T, own_shares * residuals))
    scales = jnp.sqrt(_with_floor(jnp.diagonal(covariance)))
    shapes = _shapes(residuals / scales) * jnp.tile(shape_weights * scales, (1, SHAPES))
    linear = _with_centred_gradient(residuals, factors, pool)
    stacked = jnp.concatenate([linear, shapes - matmul(basis, past.shape_mean)], axis=1)

    whitened = matmul(stacked.reshape(-1, features.shape[1]), whitening(covariance)).reshape(len(features), -1)
    sides = whitened, factors.z_residuals, factors.y_weights
    result = jnp.einsum("ia,ib,ic->abc", shares * whitened, *sides[1:], precision="highest")

    x_size, z_size, y_size = ((side**2).sum(axis=1, keepdims=True) for side in sides)
    noise = running(past.noise, (own_shares * x_size * z_size * y_size).sum())
    variance = jnp.diagonal(covariance).mean()
    slow = past.slow_variance + jnp.minimum(1, _SLOW_VARIANCE_RATE * warmup_rate) * (variance - past.slow_variance)
    products = (matmul((shares * basis).T, right) for right in (basis, stacked))
    imbalance = ((shares * deviations) ** power for power in (1, 2))
    call = Pool(jnp.ones(()), factors.rows, result, *products, *(part.sum(axis=0) for part in imbalance))
    pool = pool.joined(stop_gradient(call))
    moments = Moments(past.batches, mean, past.shape_mean, deviation, covariance, slow, noise)
    return result, _with_updated_mean(moments, pool, factors.basis_rank), pool
