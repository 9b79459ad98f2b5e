"""The constraint as a custom objective for LightGBM.

Trees memorise their training rows, and would meet the constraint on those alone. So the booster grows one ensemble for
each of a few folds, which learns from the rows outside that fold, and the constraint reads out-of-fold predictions.

The constraint's gradient for a row is called its price: the cost of raising that row's prediction. Every ensemble adds
the prices to its loss. For a quantity, a price shifts the row's target. For classes, it changes the weight of each
class in that row, as in cost-sensitive classification.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from ci_measures.core.arrays import Array, to_device
from ci_measures.integrations.sklearn.problem import Problem
from ci_measures.penalties import CirceConstraint
from ci_measures.penalties.constraint.multipliers import Controller, Multipliers
from ci_measures.penalties.constraint.sampling import TINY
from ci_measures.penalties.constraint.step import ConstraintState, unit_vector

FOLDS = 4  # each ensemble sees three quarters of the rows, and their mean makes up for the rest
# Every round sees all rows, so the controller has no batch noise to average out, and can use higher gains. At much
# higher ones a small cell's rate oscillates. A regression diverges even at these, so it keeps the defaults.
_CLASSIFIER_CONTROL = {"rate": 0.3, "proportional": 10.0, "largest_swing": 1.0, "recency": 1.0, "alignment": 0.0}
_CHANCE_MARGIN = 1.25  # times the expected norm of chance dependence, which half of all samples would exceed
_CHANCE_PERSISTENCE = 0.5  # the correlation of the first predictions' chance dependence with that of the last
# A price of 1 cancels the reward for a row's true label. If many rows reach that, the trees fit noise and the
# multipliers oscillate. So the prices are scaled down until this quantile of them is at most the highest price.
_HIGHEST_PRICE, _PRICE_QUANTILE = 0.9, 0.95
# If the dependence exceeds what is allowed by more than this, the highest price rises in proportion to the excess.
_SLIGHT_EXCESS = 0.007
# For a quantity, this limits the root mean square of the targets' shifts, in the target's standard deviations.
_LARGEST_SHIFT = 0.7


def logits(scores: np.ndarray) -> np.ndarray:
    """Return a logit for each class. Two classes have one score, and the first class's logit is then 0."""
    return np.concatenate([np.zeros_like(scores), scores], axis=-1) if scores.shape[-1] == 1 else scores


def _learned_columns(by_class: Array) -> Array:
    """Return the columns that the booster learns: one for each class, or only the second of two."""
    return by_class[..., 1:] if by_class.shape[-1] == 2 else by_class


class _OutOfFoldController(Controller):
    """Keeps Λ to one contrast between the groups, unless the evidence for another is beyond chance.

    With many groups, the noise of all the other contrasts, which no ensemble can fit, would drown the real dependence.
    """

    noise: Array = 0.0  # the norm of the correlation that the rows show by chance

    def step(self, past: Multipliers, correlation: Array, **keywords: Array) -> Multipliers:
        direction = unit_vector(past.integral)
        along = direction * (correlation * direction).sum()
        by_z = jnp.moveaxis(direction, 1, 0).reshape(direction.shape[1], -1)
        contrast = jnp.linalg.svd(by_z, full_matrices=False)[0][:, 0]
        inside = jnp.einsum("abc,b,d->adc", correlation - along, contrast, contrast, precision="highest")
        outside = correlation - along - inside
        beyond_chance = jnp.maximum(0, 1 - self.noise / (jnp.linalg.norm(outside) + TINY))
        return super().step(past, along + inside + beyond_chance * outside, **keywords)


@jax.jit
def _prices(
    features: Array,
    constraint: CirceConstraint,
    state: ConstraintState,
    peak: float,
    z: Array,
    y: Array,
    weights: Array,
) -> tuple[jax.Array, jax.Array, ConstraintState]:
    """Return each row's prices, the dependence beyond what is allowed, and the constraint's next state.

    No ensemble can remove the chance dependence of rows that it has not seen, so that much is allowed. Λ points along
    the dependence at its `peak`. The stronger that peak was, the less of Λ is due to chance.
    """
    unit, norm = state.moments.scale * features.shape[1] ** 0.25, constraint.z_side.norm
    chance = jnp.sqrt(state.moments.noise / (state.calls.pool.rows + 1)) / unit
    allowed = jnp.hypot(constraint.tolerance * norm, _CHANCE_PERSISTENCE * chance**2 / jnp.maximum(peak, chance + TINY))
    assert isinstance(constraint.controller, _OutOfFoldController)
    controller = dataclasses.replace(constraint.controller, noise=_CHANCE_MARGIN * chance)
    constraint = dataclasses.replace(constraint, tolerance=allowed / norm, controller=controller)
    gradient, state = jax.grad(constraint, has_aux=True)(features, state, z=z, y=y, weights=weights)
    return gradient * (weights.sum() / weights)[:, None], state.dependence * norm - allowed, state


def _class_weights(rewards: np.ndarray, prices: np.ndarray, excess: float) -> np.ndarray:
    """Return each row's weight on each class: its reward less its price, shifted so that the least is 0.

    `rewards` is 0, except for the class's weight in the column of the row's true class. Under the returned weights,
    cross-entropy is least at the decision that has the least error plus price.
    """
    own_prices = (prices - prices.min(axis=1, keepdims=True))[rewards > 0] / rewards.sum(axis=1)
    highest = _HIGHEST_PRICE * max(1, excess / _SLIGHT_EXCESS)
    scale = highest / max(np.quantile(own_prices, _PRICE_QUANTILE), highest)
    gains = rewards - scale * prices
    return gains - gains.min(axis=1, keepdims=True)


class BoostingObjective:
    """Maps the booster's scores, of shape (rows, folds · outputs), to their gradients and second derivatives.

    Each call updates the multipliers, and records the out-of-fold error.
    """

    def __init__(self, problem: Problem, folds: np.ndarray, constraint: CirceConstraint | None) -> None:
        self.classes, self.constraint, self.weights = problem.classes, constraint, problem.weights
        self.out_of_fold = np.arange(len(folds)), folds  # indexes each row's score from the ensemble that leaves it out
        self.fold_weights = (problem.weights[:, None] * (folds[:, None] != np.arange(FOLDS)))[:, :, None]
        self.errors: list[float] = []
        if problem.classes:
            self.targets = np.eye(problem.classes)[problem.target]
            self.rewards = self.targets * problem.class_weights
            totals = problem.weights @ self.rewards
            self.start = _learned_columns(np.log(totals / totals[0]))
            self.error_weights = problem.weights * self.rewards.sum(axis=1)
        else:
            self.targets, self.start, self.error_weights = problem.target[:, None], np.zeros(1), problem.weights
        if constraint is None:
            return
        # For classes the features are the decisions themselves, and such indicators need no shape features.
        changes: dict[str, Any] = {"shape_weight": 0.0, "class_counts": ()} if problem.classes else {}
        changes["controller"] = _OutOfFoldController(**(_CLASSIFIER_CONTROL if problem.classes else {}))
        constraint = self.constraint = to_device(dataclasses.replace(constraint, **changes))
        self.state, self.peak = constraint.init(self.start[None]), 0.0
        self.rows = to_device((problem.z, problem.target.astype(float), problem.weights))

    def _step(self, features: np.ndarray) -> tuple[np.ndarray, float]:
        """Update the multipliers, and return the prices and the excess dependence."""
        if self.constraint is None:
            return np.zeros_like(features), 0.0
        prices, excess, self.state = _prices(features, self.constraint, self.state, self.peak, *self.rows)
        self.peak = max(self.peak, float(np.linalg.norm(self.state.multipliers.recent)))
        return np.asarray(prices, float), float(excess)

    def _squared_error(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals = scores - self.targets[:, None]
        self.errors.append(self.error_weights @ residuals[self.out_of_fold][:, 0] ** 2)
        shifts = self._step(scores[self.out_of_fold])[0] / 2
        shifts *= _LARGEST_SHIFT / max(np.sqrt((self.weights * shifts[:, 0] ** 2).mean()), _LARGEST_SHIFT)
        return residuals + shifts[:, None], np.ones_like(scores)

    def _cross_entropy(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        probabilities = scipy.special.expit(scores) if self.classes == 2 else scipy.special.softmax(scores, axis=2)
        residuals = probabilities[self.out_of_fold] - _learned_columns(self.targets)
        self.errors.append(self.error_weights @ (residuals**2).sum(axis=1))
        decisions = _learned_columns(np.eye(self.classes)[logits(scores[self.out_of_fold]).argmax(axis=1)])
        prices, excess = self._step(decisions)
        weights = _class_weights(self.rewards, logits(prices), excess)[:, None]
        total = weights.sum(axis=2, keepdims=True)
        return total * probabilities - _learned_columns(weights), total * probabilities * (1 - probabilities)

    def out_of_fold_scores(self, booster: Any) -> np.ndarray:
        """Return each row's prediction or logits, from the ensemble that has not seen it."""
        found = []

        def keep(raw: np.ndarray, _: Any) -> list[Any]:
            found.append(self.start + raw.reshape(len(raw), FOLDS, -1)[self.out_of_fold])
            return []

        booster.eval_train(keep)  # it has the scores at hand; predicting would take a third as long as the fit
        return logits(found[0]) if self.classes else found[0]

    def __call__(self, raw: np.ndarray, _: Any) -> tuple[np.ndarray, ...]:
        scores = self.start + raw.reshape(len(raw), FOLDS, -1)
        derivatives = (self._cross_entropy if self.classes else self._squared_error)(scores)
        if not np.isfinite(derivatives[0]).all():
            raise FloatingPointError("the trees' scores became non-finite: try a smaller learning_rate")
        return tuple((part * self.fold_weights).reshape(raw.shape) for part in derivatives)
