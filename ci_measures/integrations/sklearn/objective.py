"""The constraint as a custom objective for boosting.

Trees memorise their rows, and would meet the constraint on those alone. So the booster grows an ensemble for each of
a few folds, which learns from all rows but that fold's. The constraint reads each row's prediction from the ensemble
that has not seen it, and its gradient is a price on that row's prediction, which every ensemble pays.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from ci_measures.core.arrays import Array, to_device
from ci_measures.integrations.sklearn.problem import Problem, informative
from ci_measures.penalties import CirceConstraint
from ci_measures.penalties.constraint.multipliers import Controller, Multipliers
from ci_measures.penalties.constraint.sampling import TINY
from ci_measures.penalties.constraint.step import ConstraintState, unit_vector

FOLDS = 4  # each ensemble sees three quarters of the rows, and their mean makes up for the rest
# Every round sees all rows, so there is no noise to average out. At much higher gains a small cell's rate oscillates.
# A regression's shape features run away even at these, so it keeps the default ones.
_DECISION_GAINS = {"rate": 0.3, "proportional": 10.0, "largest_swing": 1.0, "recency": 1.0, "alignment": 0.0}
_CHANCE_MARGIN = 1.25  # on the expected norm of chance dependence, which half of all samples would exceed
_LASTING_CHANCE = 0.5  # the correlation of the first predictions' chance dependence with that of the last
# At a price of 1 a row gains nothing from its own label. Where many reach that, the trees fit noise and the
# multipliers oscillate. So the prices are scaled down until all but a few rows are within this one.
_HIGHEST_PRICE, _WITHIN_HIGHEST_PRICE = 0.9, 0.95
# Beyond this excess correlation that limit rises in proportion, since a strong shortcut needs more.
_SLIGHT_EXCESS = 0.007
# The limit for a quantity, where a price moves the row's target: the moves' root mean square, in target deviations.
_LARGEST_SHIFT = 0.7


def logits(scores: np.ndarray) -> np.ndarray:
    """One for each class, where two classes share one score."""
    return np.concatenate([np.zeros_like(scores), scores], axis=-1) if scores.shape[-1] == 1 else scores


class _OutOfFoldController(Controller):
    """Keeps Λ to one contrast between the groups, unless the evidence for another is beyond chance.

    With many groups, the noise of all the other contrasts, which no ensemble can fit, would drown the real dependence.
    """

    noise: Array = 0.0  # the norm of the correlation that the rows show by chance

    def step(self, past: Multipliers, correlation: Array, **facts: Array) -> Multipliers:
        direction = unit_vector(past.integral)
        along = direction * (correlation * direction).sum()
        by_z = jnp.moveaxis(direction, 1, 0).reshape(direction.shape[1], -1)
        contrast = jnp.linalg.svd(by_z, full_matrices=False)[0][:, 0]
        inside = jnp.einsum("abc,b,d->adc", correlation - along, contrast, contrast, precision="highest")
        outside = correlation - along - inside
        beyond_chance = jnp.maximum(0, 1 - self.noise / (jnp.linalg.norm(outside) + TINY))
        return super().step(past, along + inside + beyond_chance * outside, **facts)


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
    """The constraint's gradient beside a summed loss, the dependence beyond what is allowed, and the next state.

    No ensemble can fit the chance dependence of rows that it has not seen, so that is not chased. Λ points along the
    dependence at its `peak`, which has the less chance in it the stronger it was.
    """
    unit, norm = state.moments.scale * features.shape[1] ** 0.25, constraint.z_side.norm
    chance = jnp.sqrt(state.moments.noise / (state.calls.pool.rows + 1)) / unit
    allowed = jnp.hypot(constraint.tolerance * norm, _LASTING_CHANCE * chance**2 / jnp.maximum(peak, chance + TINY))
    assert isinstance(constraint.controller, _OutOfFoldController)
    controller = dataclasses.replace(constraint.controller, noise=_CHANCE_MARGIN * chance)
    constraint = dataclasses.replace(constraint, tolerance=allowed / norm, controller=controller)
    gradient, state = jax.grad(constraint, has_aux=True)(features, state, z=z, y=y, weights=weights)
    return gradient * (weights.sum() / weights)[:, None], state.dependence * norm - allowed, state


def _gains(rewards: np.ndarray, prices: np.ndarray, excess: float) -> np.ndarray:
    """What each row gains from each decision, beside its worst. `rewards` has its class's weight in that column.

    With these weights on the classes, cross-entropy is least at the decision of least error plus price.
    """
    own_prices = (prices - prices.min(axis=1, keepdims=True))[rewards > 0] / rewards.sum(axis=1)
    highest = _HIGHEST_PRICE * max(1, excess / _SLIGHT_EXCESS)
    scale = highest / max(np.quantile(own_prices, _WITHIN_HIGHEST_PRICE), highest)
    gains = rewards - scale * prices
    return gains - gains.min(axis=1, keepdims=True)


class Objective:
    """From the booster's scores, (rows, folds · outputs), to their gradients and curvatures.

    Each call steps the multipliers, and records the error of the folds on their unseen rows.
    """

    def __init__(self, problem: Problem, folds: np.ndarray, constraint: CirceConstraint | None) -> None:
        self.classes, self.constraint, self.weights = problem.classes, constraint, problem.weights
        self.unseen = np.arange(len(folds)), folds
        self.fold_weights = (problem.weights[:, None] * (folds[:, None] != np.arange(FOLDS)))[:, :, None]
        self.errors: list[float] = []
        if problem.classes:
            self.targets = np.eye(problem.classes)[problem.target]
            self.rewards = self.targets * problem.class_weights
            totals = problem.weights @ self.rewards
            self.start = informative(np.log(totals / totals[0]))
            self.error_weights = problem.weights * self.rewards.sum(axis=1)
        else:
            self.targets, self.start, self.error_weights = problem.target[:, None], np.zeros(1), problem.weights
        if constraint is None:
            return
        changes: dict[str, Any] = {"controller": _OutOfFoldController()}
        if problem.classes:  # the features are the decisions themselves, and an indicator's mean says it all
            changes = {"controller": _OutOfFoldController(**_DECISION_GAINS), "shape_weight": 0.0, "class_counts": ()}
        constraint = self.constraint = to_device(dataclasses.replace(constraint, **changes))
        self.state, self.peak = constraint.init(self.start[None]), 0.0
        self.rows = to_device((problem.z, problem.target.astype(float), problem.weights))

    def _step(self, features: np.ndarray) -> tuple[np.ndarray, float]:
        if self.constraint is None:
            return np.zeros_like(features), 0.0
        prices, excess, self.state = _prices(features, self.constraint, self.state, self.peak, *self.rows)
        self.peak = max(self.peak, float(np.linalg.norm(self.state.multipliers.recent)))
        return np.asarray(prices, float), float(excess)

    def _squared_error(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        misses = scores - self.targets[:, None]
        self.errors.append(self.error_weights @ misses[self.unseen][:, 0] ** 2)
        shifts = self._step(scores[self.unseen])[0] / 2
        shifts *= _LARGEST_SHIFT / max(np.sqrt((self.weights * shifts[:, 0] ** 2).mean()), _LARGEST_SHIFT)
        return misses + shifts[:, None], np.ones_like(scores)

    def _cross_entropy(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances = scipy.special.expit(scores) if self.classes == 2 else scipy.special.softmax(scores, axis=2)
        self.errors.append(self.error_weights @ ((chances[self.unseen] - informative(self.targets)) ** 2).sum(axis=1))
        decisions = informative(np.eye(self.classes)[logits(scores[self.unseen]).argmax(axis=1)])
        prices, excess = self._step(decisions)
        weights = _gains(self.rewards, logits(prices), excess)[:, None]
        total = weights.sum(axis=2, keepdims=True)
        return total * chances - informative(weights), total * chances * (1 - chances)

    def unseen_scores(self, booster: Any) -> np.ndarray:
        """Each row's prediction or logits, from the ensemble that has not seen it."""
        found = []

        def keep(raw: np.ndarray, _: Any) -> list[Any]:
            found.append(self.start + raw.reshape(len(raw), FOLDS, -1)[self.unseen])
            return []

        booster.eval_train(keep)  # it has the scores at hand; predicting would take a third as long as the fit
        return logits(found[0]) if self.classes else found[0]

    def __call__(self, raw: np.ndarray, _: Any) -> tuple[np.ndarray, ...]:
        scores = self.start + raw.reshape(len(raw), FOLDS, -1)
        derivatives = (self._cross_entropy if self.classes else self._squared_error)(scores)
        if not np.isfinite(derivatives[0]).all():
            raise FloatingPointError("the trees' scores became non-finite: try a smaller learning_rate")
        return tuple((part * self.fold_weights).reshape(raw.shape) for part in derivatives)
