"""One call's estimate of C = E[φ(X) ⊗ (ψ(Z) − μ(Y)) ⊗ χ(Y)].

X is independent of Z given Y exactly when X − m(Y) is, for any m. So φ is taken of the features less their mean
given Y, which leaves the label's own spread out of the estimate's noise. That mean moves as the model trains, and a
running regression follows it.

A call with one group cannot tell that group's shift from a change in the mean. So no call is centred on itself, and
calls are pooled until together they look like a random draw. Only then do the mean and the multipliers move.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul
from ci_measures.penalties.constraint.sampling import TINY, Sides

SHAPES = 3  # non-linear features of each column
_MEMORY_ROWS = 1024  # of the running scales: enough for about 5%
_ROWS_PER_COEFFICIENT = 4  # the running regression's memory
_FREE_INTERCEPT = 1e-3  # its ridge, in rows
_OUTLIER = 8.0  # mean absolute residuals, beyond which a residual grows only as its logarithm
_QUIETEST_COLUMN = 0.03  # share of the mean scale below which a column is not magnified further
_WHITENING_RIDGE = 0.5  # of the columns' correlation matrix, as in `ci_test`
# Of the shape features: a rounded |u|, and the parts to take off so that a normal residual leaves them uncorrelated.
_ROUNDING, _LINEAR_IN_SKEW, _BROAD_IN_PEAK, _PEAK_SCALE = 0.25, 0.73, 0.95, 1.2
_SETTLING = 4  # the slow variance forgets like a power of the step count, so it recalls about the last quarter
_CHANCE_DEVIATIONS = 4  # one random batch in forty, at most, is too unbalanced and waits for the next
_LONGEST_POOL = 16  # calls; rows that are sorted by group would otherwise move the multipliers once in an epoch
_UNBALANCED_FOLLOW = 0.1  # the mean moves so much less after a pool that never became balanced


class Pool(NamedTuple):
    """Sums over the calls since the mean last moved."""

    calls: jax.Array
    rows: jax.Array
    estimate: jax.Array  # Ĉ
    gram: jax.Array  # of the basis
    products: jax.Array  # of the basis with φ
    imbalance: jax.Array  # the mean departure of Z's and Y's features from their law
    imbalance_variance: jax.Array  # which it would have in random draws

    @classmethod
    def zeros(cls, shape: tuple[int, int, int], basis: int) -> Self:
        sides = shape[1] + shape[2]
        return cls(*map(jnp.zeros, [(), (), shape, (basis, basis), (basis, shape[0]), sides, sides]))

    @property
    def mean_estimate(self) -> jax.Array:
        return self.estimate / self.calls

    @property
    def is_balanced(self) -> jax.Array:
        variance = self.imbalance_variance
        return (self.imbalance**2).sum() <= variance.sum() + _CHANCE_DEVIATIONS * jnp.linalg.norm(variance)

    @property
    def is_full(self) -> jax.Array:
        return (self.calls > 0) & (self.is_balanced | (self.calls >= _LONGEST_POOL))

    def joined(self, call: "Pool") -> "Pool":
        """With one more call. After a full pool, that call begins the next."""
        return jax.tree.map(lambda old, new: jnp.where(self.is_full, 0, old) + new, self, call)


class Moments(NamedTuple):
    """What is known of the features from past batches."""

    batches: jax.Array  # full pools
    mean: jax.Array  # (basis functions, columns): the regression on Y
    shape_mean: jax.Array  # the same for the non-linear features
    deviation: jax.Array  # (columns,): mean absolute residual
    covariance: jax.Array  # (columns, columns): of the residuals
    slow_variance: jax.Array  # of all columns, over a longer past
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
        """The residuals' size. It falls slowly, or a model would be chased harder the closer it came to Y."""
        return jnp.sqrt(jnp.maximum(self.variance.mean(), self.slow_variance) + TINY)


def _with_floor(scales: jax.Array) -> jax.Array:
    return scales[None] + _QUIETEST_COLUMN * scales.mean() + TINY


def _shapes(standardized: jax.Array) -> jax.Array:
    """Features for spread, skew and peakedness.

    For a normal residual they are nearly uncorrelated with it and each other, with about a quarter of its variance.
    """
    bump = jnp.exp(-0.5 * standardized**2)
    width = jnp.sqrt(standardized**2 + _ROUNDING)
    skew = jnp.tanh(2 * standardized) - _LINEAR_IN_SKEW * standardized
    return jnp.concatenate([width, skew, _PEAK_SCALE * (bump**6 - _BROAD_IN_PEAK * bump)], axis=1)


def whitening(covariance: jax.Array) -> jax.Array:
    """Evens out the columns at their pooled scale, or a layer could hide dependence in directions of small variance."""
    variance = jnp.diagonal(covariance)
    unit = (variance.mean() + TINY) * (1 + _WHITENING_RIDGE)
    return ridge.inverse_root(covariance / unit, _WHITENING_RIDGE * _with_floor(variance)[0] / unit)


def _regression(gram: jax.Array, products: jax.Array, rows: jax.Array, basis_rank: jax.Array) -> jax.Array:
    """Return the coefficients on Y's basis, from sums in which so many `rows` have a weight of 1."""
    # With this ridge a row that is alone in its class keeps half of its residual.
    ridges = jnp.full(len(gram), basis_rank).at[0].set(_FREE_INTERCEPT)
    return ridge.solve(gram, ridges / (rows + TINY), products)


def _with_quiet_gradient(misses: jax.Array, sides: Sides, pool: Pool) -> jax.Array:
    """Return the same values, with a gradient that does not move the features' mean given Y.

    In a random batch that part of the gradient is pure noise, which shakes the model. In a call with one group it is
    the signal, so it stays unless the previous call looked random by itself.
    """
    weighted = (sides.shares * sides.basis).T
    own = _regression(matmul(weighted, sides.basis), matmul(weighted, misses), sides.rows, sides.basis_rank)
    is_random = pool.is_balanced & (pool.calls == 1)
    return misses - matmul(sides.basis, jnp.where(is_random, own - jax.lax.stop_gradient(own), 0))


def _followed(moments: Moments, pool: Pool, basis_rank: jax.Array) -> Moments:
    """The moments once the regression on Y has moved towards a full pool's."""
    correction = _regression(pool.gram, pool.products, pool.rows / pool.calls, basis_rank)
    first_batches, rate = 1 / (moments.batches + 1), pool.rows / (pool.rows + _ROWS_PER_COEFFICIENT * basis_rank)
    rate = jnp.maximum(first_batches, jnp.where(pool.is_balanced, 1, _UNBALANCED_FOLLOW) * rate)
    mean, shape_mean = jnp.split(jnp.where(pool.is_full, rate * correction, 0), [len(moments.variance)], axis=1)
    batches = jnp.where(pool.is_full, moments.batches + 1, moments.batches)
    return moments._replace(batches=batches, mean=moments.mean + mean, shape_mean=moments.shape_mean + shape_mean)


def estimate(
    features: jax.Array, sides: Sides, departures: jax.Array, past: Moments, pool: Pool, shape_weights: Array
) -> tuple[jax.Array, Moments, Pool]:
    """Ĉ in the features' units, of shape (4 · columns, Z features, Y features), and the moments and pool with it."""
    frozen, basis, shares = jax.lax.stop_gradient, sides.basis, sides.shares
    calls = past.batches + jnp.where(pool.is_full, 0, pool.calls)
    first_calls, own_shares = 1 / (calls + 1), shares / (shares.sum() + TINY)

    def running(old: jax.Array, new: jax.Array) -> jax.Array:
        return old + jnp.maximum(first_calls, sides.rows / (sides.rows + _MEMORY_ROWS)) * (frozen(new) - old)

    # A large offset would otherwise pass for the features' scale until the first calls were forgotten.
    mean = past.mean.at[0].add(jnp.where(calls == 0, frozen(own_shares * features).sum(axis=0), 0))
    misses = _with_quiet_gradient(features - matmul(basis, mean), sides, pool)
    deviation = running(past.deviation, (own_shares * jnp.abs(misses)).sum(axis=0))
    knee = _OUTLIER * _with_floor(deviation) + TINY**0.5
    residuals = knee * jnp.arcsinh(misses / knee)
    covariance = running(past.covariance, matmul(residuals.T, own_shares * residuals))
    scales = jnp.sqrt(_with_floor(jnp.diagonal(covariance)))
    shapes = _shapes(residuals / scales) * jnp.tile(shape_weights * scales, (1, SHAPES))
    stacked = jnp.concatenate([residuals, shapes - matmul(basis, past.shape_mean)], axis=1)

    whitened = matmul(stacked.reshape(-1, features.shape[1]), whitening(covariance)).reshape(len(features), -1)
    factors = whitened, sides.z_residuals, sides.y_weights
    result = jnp.einsum("ia,ib,ic->abc", shares * whitened, *factors[1:], precision="highest")

    x_size, z_size, y_size = ((factor**2).sum(axis=1, keepdims=True) for factor in factors)
    noise = running(past.noise, (own_shares * x_size * z_size * y_size).sum())
    variance = jnp.diagonal(covariance).mean()
    slow = past.slow_variance + jnp.minimum(1, _SETTLING * first_calls) * (variance - past.slow_variance)
    products = (matmul((shares * basis).T, right) for right in (basis, stacked))
    imbalance = ((shares * departures) ** power for power in (1, 2))
    pool = pool.joined(
        frozen(Pool(jnp.ones(()), sides.rows, result, *products, *(part.sum(axis=0) for part in imbalance)))
    )
    moments = Moments(past.batches, mean, past.shape_mean, deviation, covariance, slow, noise)
    return result, _followed(moments, pool, sides.basis_rank), pool
