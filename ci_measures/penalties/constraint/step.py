"""One call of the constraint, as a pure function. It returns the term to add to the loss, and the next state."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from ci_measures.core.arrays import Array, matmul, safe_sqrt
from ci_measures.penalties import storage
from ci_measures.penalties.constraint import covariance
from ci_measures.penalties.constraint.covariance import Moments, Pool
from ci_measures.penalties.constraint.multipliers import Multipliers
from ci_measures.penalties.constraint.sampling import TINY, Factors, Sampling

if TYPE_CHECKING:
    from ci_measures.penalties.constraint.circe import CirceConstraint

# The held-out rows get the weight 1 − memorisation ** −power. That is 0 while the model does as well on them as on its
# training rows, a half once their residuals' variance is a fifth larger, and nearly 1 once it is twice as large.
_MEMORISATION_POWER = 4
_HELD_OUT_SHARE = 0.1  # the ratio of held-out to training rows is assumed, since a call sees only batches
_DECISION_WIDTH = 0.15  # scores within about this of the best get the decision's gradient; it suits probabilities


class Calls(NamedTuple):
    """Records the Z and Y of past calls, so that the result does not depend on how rows were divided among calls."""

    sampling: Sampling
    pool: Pool


class ConstraintState(NamedTuple):
    """The state that a constraint carries between batches. It is a pytree of arrays, like an optimiser's state."""

    multipliers: Multipliers
    moments: Moments
    held_out_moments: Moments
    held_out_excess: jax.Array  # how far the held-out rows' covariance exceeds the training rows', along Λ
    dependence: jax.Array  # the running effect size on the training batches
    calls: Calls
    held_out_calls: Calls

    @property
    def memorisation(self) -> jax.Array:
        """Return the residuals' variance on held-out rows over that on training rows, or 0 without held-out rows."""
        return self.held_out_moments.variance.sum() / (self.moments.variance.sum() + TINY)


storage.RECORDS.update({cls.__name__: cls for cls in (ConstraintState, Multipliers, Moments, Calls, Sampling, Pool)})


class Inputs(NamedTuple):
    features: jax.Array
    z: jax.Array
    y: jax.Array
    weights: jax.Array


def decisions(features: jax.Array) -> jax.Array:
    """Return one-hot indicators of the class with the highest score, with a softmax's gradient (straight-through).

    A single column is the probability of the second of two classes.
    """
    scores = features if features.shape[1] > 1 else jnp.concatenate([1 - features, features], axis=1)
    soft = jax.nn.softmax(scores / _DECISION_WIDTH)
    hard = jax.nn.one_hot(scores.argmax(axis=1), scores.shape[1], dtype=soft.dtype)
    return (soft + jax.lax.stop_gradient(hard - soft))[:, -features.shape[1] :]


def _estimate(
    constraint: "CirceConstraint", batch: Inputs, past: Moments, calls: Calls
) -> tuple[jax.Array, Moments, Calls]:
    """Return the batch's Ĉ, and the moments and the record of calls with this batch added."""
    features, z, y = (jnp.where(batch.weights == 0, 0, values) for values in batch[:3])
    z, y, weights = jax.lax.stop_gradient((z, y, batch.weights))
    # Clipping and one-hot encoding would hide a NaN in Z or Y, so it is passed on through the weights.
    is_valid = jnp.isfinite(z).all() & jnp.isfinite(y).all() & (weights >= 0).all()
    weights = jnp.where(is_valid, weights / (weights.max() + TINY), jnp.nan)

    y_side, z_side = jax.lax.stop_gradient((constraint.y_side, constraint.z_side))
    basis, y_weights = y_side(y)
    shares = weights / (weights.sum() + TINY)
    factors = Factors(shares, z_side(z, y_side.encoding(y)), y_weights, basis, y_side.basis_rank)
    indicators = y_side.encoding.cells(y), z_side.noise.encoding.cells(z)
    factors, deviations, sampling = calls.sampling.adjust(factors, indicators, constraint.balance)

    shape_weights = constraint.shape_weight * jnp.ones_like(features[:1])
    if len(past.variance) > features.shape[1]:  # the decisions are constrained too, without shape features
        features = jnp.concatenate([features, decisions(features)], axis=1)
        shape_weights = jnp.concatenate([shape_weights, 0 * shape_weights], axis=1)
    estimate, moments, pool = covariance.estimate(features, factors, deviations, past, calls.pool, shape_weights)
    return estimate, moments, Calls(sampling, pool)


def unit_vector(direction: jax.Array) -> jax.Array:
    return direction / (jnp.linalg.norm(direction) + TINY)


def _shortcut_direction(constraint: "CirceConstraint", batch: Inputs, state: ConstraintState) -> jax.Array:
    """Return the direction that C has if the model uses Z to predict Y.

    Such a model predicts from each row's Z the Y that usually goes with it. So the direction is the covariance
    of E[features | Y] and E[Z | Y]. All rows help to estimate it, however few of them contradict the shortcut. Its
    length is near 1, unless Z predicts Y so weakly that the held-out rows would show only noise along it.
    """
    moments = state.moments
    y, shares = jnp.where(batch.weights == 0, 0, batch.y), batch.weights / (batch.weights.sum() + TINY)
    feature_means = matmul(matmul(constraint.y_side(y)[0], moments.mean), covariance.whitening(moments.covariance))
    z_means = constraint.z_side.expected(constraint.y_side.encoding(y))
    centred_features, centred_z = (means - matmul(shares.T, means) for means in (feature_means, z_means))
    direction = jnp.zeros_like(state.multipliers.integral)
    direction = direction.at[: centred_features.shape[1], :, 0].set(matmul((shares * centred_features).T, centred_z))
    signal, noise = (shares * centred_z**2).sum(), constraint.row_share / _HELD_OUT_SHARE
    return unit_vector(direction) * jnp.sqrt(signal / (signal + noise + TINY))


def _hidden_covariance(
    state: ConstraintState, difference: jax.Array, shortcut: jax.Array, rate: Array
) -> tuple[jax.Array, jax.Array]:
    """Return the part of C that the training rows hide once they are memorised, and the next `held_out_excess`.

    `difference` is Ĉ on the held-out rows less Ĉ on the training rows. The held-out rows are few and most of it is
    their noise, so it is projected on two directions only: the shortcut's, and that of Λ.
    """
    direction = unit_vector(state.multipliers.integral)
    other = direction - (direction * shortcut).sum() * shortcut
    excess = state.held_out_excess + rate * ((other * difference).sum() - state.held_out_excess)
    weight = 1 - jnp.maximum(state.memorisation, 1) ** -_MEMORISATION_POWER
    return weight * ((shortcut * difference).sum() * shortcut + jnp.maximum(excess, 0) * other), excess


def _choose(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), new, old)


@jax.jit
def term_and_state(
    constraint: "CirceConstraint", past: ConstraintState, batch: Inputs, held_out: Inputs | None
) -> tuple[jax.Array, ConstraintState]:
    """Return the term ⟨Λ, Ĉ⟩ and the next state. The state stays as it was if the batch is empty or not finite."""
    past = jax.lax.stop_gradient(past)
    estimate, moments, calls = _estimate(constraint, batch, past.moments, past.calls)
    term = (past.multipliers.applied * estimate).sum()  # Λ has not seen this batch, so the gradient is unbiased

    state, scale = past._replace(moments=moments, calls=calls), moments.scale
    pooled, shortcut = calls.pool.mean_estimate, jnp.zeros(())
    if held_out is not None:
        _, held_out_moments, held_out_calls = _estimate(
            constraint, jax.lax.stop_gradient(held_out), past.held_out_moments, past.held_out_calls
        )
        state = state._replace(held_out_moments=held_out_moments, held_out_calls=held_out_calls)
        difference, shortcut = held_out_calls.pool.mean_estimate - pooled, _shortcut_direction(constraint, batch, state)
        hidden, excess = _hidden_covariance(state, difference, shortcut, constraint.controller.averaging_rate)
        pooled, state = pooled + hidden, state._replace(held_out_excess=excess)
        scale = jnp.maximum(scale, held_out_moments.scale)

    unit = scale * len(moments.variance) ** 0.25  # as in `ci_test`'s effect size
    stepped = constraint.controller.step(
        past.multipliers,
        pooled / unit,
        tolerance=constraint.tolerance * constraint.z_side.norm,
        # Among D entries of unit noise, n rows reveal a norm of about D^¼ / √n. Removing less would overfit.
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
