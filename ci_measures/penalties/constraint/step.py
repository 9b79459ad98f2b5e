"""One call of the constraint, as a pure function: from rows and a state to the term and the next state."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from ci_measures.core.arrays import Array, matmul, safe_sqrt
from ci_measures.penalties import storage
from ci_measures.penalties.constraint import covariance
from ci_measures.penalties.constraint.covariance import Moments, Pool
from ci_measures.penalties.constraint.multipliers import Multipliers
from ci_measures.penalties.constraint.sampling import TINY, Sampling, Sides

if TYPE_CHECKING:
    from ci_measures.penalties.constraint.circe import CirceConstraint

# The held-out rows count by 1 − memorisation ** −power: not at all while the model does as well on them as on its
# training rows, half once their residuals' variance is a fifth larger, and almost fully at twice.
_MEMORISATION_POWER = 4
_HELD_OUT_SHARE = 0.1  # of the training rows, as is usual. A call cannot tell how many rows its batch was drawn from
_DECISION_WIDTH = 0.15  # scores within about this of the best get the decision's gradient; it suits probabilities


class Calls(NamedTuple):
    """How the rows have been dealt into calls."""

    sampling: Sampling
    pool: Pool


class ConstraintState(NamedTuple):
    """What a constraint carries from batch to batch: a pytree of arrays, to keep beside the optimiser's."""

    multipliers: Multipliers
    moments: Moments
    held_out_moments: Moments
    held_out_excess: jax.Array  # how far the held-out rows' covariance exceeds the training rows', along Λ
    dependence: jax.Array  # the running effect size on the training batches
    calls: Any = None
    held_out_calls: Any = None

    @property
    def memorisation(self) -> jax.Array:
        """The residuals' variance on the held-out rows over that in training; 0 where none were given."""
        return self.held_out_moments.variance.sum() / (self.moments.variance.sum() + TINY)


storage.RECORDS.update({cls.__name__: cls for cls in (ConstraintState, Multipliers, Moments, Calls, Sampling, Pool)})


class Batch(NamedTuple):
    features: jax.Array
    z: jax.Array
    y: jax.Array
    weights: jax.Array


def decisions(features: jax.Array) -> jax.Array:
    """Indicators of the class with the highest score, with the gradient of a softmax. One column is a probability."""
    scores = features if features.shape[1] > 1 else jnp.concatenate([1 - features, features], axis=1)
    soft = jax.nn.softmax(scores / _DECISION_WIDTH)
    hard = jax.nn.one_hot(scores.argmax(axis=1), scores.shape[1], dtype=soft.dtype)
    return (soft + jax.lax.stop_gradient(hard - soft))[:, -features.shape[1] :]


def _estimate(
    constraint: "CirceConstraint", batch: Batch, past: Moments, calls: Calls
) -> tuple[jax.Array, Moments, Calls]:
    features, z, y = (jnp.where(batch.weights == 0, 0, values) for values in batch[:3])
    z, y, weights = jax.lax.stop_gradient((z, y, batch.weights))
    # Bounds and indicators would turn these faults into ordinary numbers.
    is_sound = jnp.isfinite(z).all() & jnp.isfinite(y).all() & (weights >= 0).all()
    weights = jnp.where(is_sound, weights / (weights.max() + TINY), jnp.nan)

    y_side, z_side = jax.lax.stop_gradient((constraint.y_side, constraint.z_side))
    basis, y_weights = y_side(y)
    sides = Sides(weights / (weights.sum() + TINY), z_side(z, y_side.encoding(y)), y_weights, basis, y_side.basis_rank)
    members = y_side.encoding.cells(y), z_side.noise.encoding.cells(z)
    sides, departures, law = calls.sampling.adjust(sides, members, constraint.balance)

    shape_weights = constraint.shape_weight * jnp.ones_like(features[:1])
    if len(past.variance) > features.shape[1]:  # the mean of an indicator says it all, so it has no shape features
        features = jnp.concatenate([features, decisions(features)], axis=1)
        shape_weights = jnp.concatenate([shape_weights, 0 * shape_weights], axis=1)
    estimate, moments, pool = covariance.estimate(features, sides, departures, past, calls.pool, shape_weights)
    return estimate, moments, Calls(law, pool)


def unit_vector(direction: jax.Array) -> jax.Array:
    return direction / (jnp.linalg.norm(direction) + TINY)


def _shortcut(constraint: "CirceConstraint", batch: Batch, state: ConstraintState) -> jax.Array:
    """Return the direction of C for a model that reads Z as evidence of Y.

    Such a model gives a row the features of the Y of which its Z is typical. So the direction is the covariance of the
    features' and Z's means given Y, which all rows help to estimate, however few of them break the shortcut.
    Its length is near 1, unless Z says so little of Y that the held-out rows would show only their own chance along it.
    """
    moments = state.moments
    y, shares = jnp.where(batch.weights == 0, 0, batch.y), batch.weights / (batch.weights.sum() + TINY)
    feature_means = matmul(matmul(constraint.y_side(y)[0], moments.mean), covariance.whitening(moments.covariance))
    z_means = constraint.z_side.typical(constraint.y_side.encoding(y))
    first, second = (means - matmul(shares.T, means) for means in (feature_means, z_means))
    direction = jnp.zeros_like(state.multipliers.integral)
    direction = direction.at[: first.shape[1], :, 0].set(matmul((shares * first).T, second))
    signal, noise = (shares * second**2).sum(), constraint.row_share / _HELD_OUT_SHARE
    return unit_vector(direction) * jnp.sqrt(signal / (signal + noise + TINY))


def _memorised(
    state: ConstraintState, difference: jax.Array, shortcut: jax.Array, rate: Array
) -> tuple[jax.Array, jax.Array]:
    """Return the part of C that memorised rows hide, and the next `held_out_excess`.

    `difference` is Ĉ on the held-out rows less Ĉ on the training rows. The held-out rows are few and most of it is
    their noise, so it is read along two directions only: the shortcut's, and that of Λ.
    """
    direction = unit_vector(state.multipliers.integral)
    other = direction - (direction * shortcut).sum() * shortcut
    excess = state.held_out_excess + rate * ((other * difference).sum() - state.held_out_excess)
    weight = 1 - jnp.maximum(state.memorisation, 1) ** -_MEMORISATION_POWER
    return weight * ((shortcut * difference).sum() * shortcut + jnp.maximum(excess, 0) * other), excess


def _choose(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), new, old)


@jax.jit
def advance(
    constraint: "CirceConstraint", past: ConstraintState, batch: Batch, unseen: Batch | None
) -> tuple[jax.Array, ConstraintState]:
    """Returns the term ⟨Λ, Ĉ⟩ and the next state."""
    past = jax.lax.stop_gradient(past)
    estimate, moments, calls = _estimate(constraint, batch, past.moments, past.calls)
    term = (past.multipliers.applied * estimate).sum()  # Λ has not seen this batch, so the gradient is unbiased

    state, scale = past._replace(moments=moments, calls=calls), moments.scale
    pooled, shortcut = calls.pool.mean_estimate, jnp.zeros(())
    if unseen is not None:
        _, unseen_moments, unseen_calls = _estimate(
            constraint, jax.lax.stop_gradient(unseen), past.held_out_moments, past.held_out_calls
        )
        state = state._replace(held_out_moments=unseen_moments, held_out_calls=unseen_calls)
        difference, shortcut = unseen_calls.pool.mean_estimate - pooled, _shortcut(constraint, batch, state)
        hidden, excess = _memorised(state, difference, shortcut, constraint.controller.averaging_rate)
        pooled, state = pooled + hidden, state._replace(held_out_excess=excess)
        scale = jnp.maximum(scale, unseen_moments.scale)

    unit = scale * len(moments.variance) ** 0.25  # as in `ci_test`'s effect size
    stepped = constraint.controller.step(
        past.multipliers,
        pooled / unit,
        tolerance=constraint.tolerance * constraint.z_side.norm,
        # Among D entries of unit noise, n rows reveal a norm of about D^¼ / √n. Chasing less would overfit them.
        chance=(moments.noise / unit**2) ** 0.25 * jnp.sqrt(constraint.row_share),
        shortcut=shortcut,
        scale=scale,
        steps=past.moments.batches,
    )
    multipliers = _choose(calls.pool.is_full, stepped, past.multipliers)
    dependence = jnp.minimum(safe_sqrt(multipliers.squared_dependence) / constraint.z_side.norm, 1)
    state = jax.lax.stop_gradient(state._replace(multipliers=multipliers, dependence=dependence))

    is_finite = jnp.isfinite(jnp.stack([leaf.sum() for leaf in jax.tree.leaves(state)])).all()
    return jnp.where(is_finite, term, jnp.nan), _choose(is_finite & (batch.weights > 0).any(), state, past)
