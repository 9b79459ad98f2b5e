"""Updates the Lagrange multipliers Λ by proportional-integral (PI) control.

The size that Λ needs depends on the loss and on how much the shortcut helps it, and both are unknown. So each step is
a fraction of Λ's own size, which finds the right size in a time that is logarithmic in the first guess's error. That
guess is the features' own scale, which is about right for a mean squared error in any units.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures.core.arrays import Array, safe_sqrt
from ci_measures.core.pytree import Module
from ci_measures.penalties.constraint.sampling import TINY

_LARGEST = 1e8  # times the features' scale: a model that cannot respond must not drive them to infinity


class Multipliers(NamedTuple):
    integral: jax.Array  # Λ, the controller's integral term
    applied: jax.Array  # what the loss uses: Λ plus the proportional term, which damps oscillation
    recent: jax.Array  # the running mean of the correlation, which is Ĉ standardised
    squared_violation_mean: jax.Array  # the running mean of the recent violation's squared norm, noise included
    squared_dependence: jax.Array  # the running mean of ‖correlation‖², without a batch's noise

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> Self:
        return cls(*map(jnp.zeros, [shape, shape, shape, (), ()]))


class Controller(Module):
    """The PI controller's constants. The violation is how far the correlation lies from its allowed range.

    Attributes:
      rate: the step of Λ for a correlation of 1, as a fraction of Λ's size. It falls like 1 / √steps.
      horizon: the number of steps after which `rate` and `first_guess` start to fall.
      proportional: the gain of the proportional term. Without that term, a model that learns slowly overshoots.
      largest_swing: the proportional term's greatest size, relative to Λ. When batches are small, entries are many
        or the model oscillates, both gains fall to keep it so. Otherwise their noise would drown the loss's gradient.
      first_guess: the size that Λ is assumed to need at first, in units of the features' scale.
      recency: the weight of a new batch in the recent violation. A smaller one lags, which causes oscillation.
      averaging_rate: the weight of a new batch in the running means of squared norms.
      alignment: Λ grows only while the violation's cosine with it is above this. Multipliers that are too large
        perturb the model, which creates dependence in ever new directions. If Λ grew in response, the model
        would collapse to a constant.
    """

    rate: Array = 0.4
    horizon: Array = 200.0
    proportional: Array = 5.0
    largest_swing: Array = 0.6
    first_guess: Array = 1.0
    recency: Array = 0.2
    averaging_rate: Array = 0.05
    alignment: Array = 0.3

    def _averaged(self, mean: Array, new: Array) -> Array:
        return mean + self.averaging_rate * (new - mean)

    def step(
        self,
        past: Multipliers,
        correlation: Array,
        *,
        tolerance: Array,
        chance: Array,
        shortcut: Array,
        scale: Array,
        steps: Array,
    ) -> Multipliers:
        """Return the multipliers after one step towards ‖correlation‖ ≤ `tolerance`, for features of size `scale`.

        `chance` is the correlation that the training rows show by chance, and removing it would overfit them. None of
        it is allowed along `shortcut`, a vector of length 0 to 1, since one known direction cannot be overfitted.
        """
        age = 1 + steps / self.horizon
        integral, guess = past.integral / scale, self.first_guess / age
        norm = jnp.linalg.norm(integral) + guess
        direction = integral / norm
        # The 4-norm follows the largest multipliers, so that thousands of small ones do not make the steps large.
        largest_entries = (direction**4).sum() ** 0.25 + guess / norm

        recent = past.recent + self.recency * (correlation - past.recent)
        # The target lies within the tolerance, and on its boundary for as long as Λ is not 0.
        target = (recent + direction) * jnp.minimum(1, tolerance / (jnp.linalg.norm(recent + direction) + TINY))
        # Along Λ, it moves further out to allow for chance, and for dependence that is not aligned with Λ.
        allowed = jnp.maximum(tolerance, chance / largest_entries)
        target -= (allowed - tolerance) * (shortcut * direction).sum() * shortcut
        allowed += self.alignment * jnp.maximum(safe_sqrt(past.squared_dependence) - allowed, 0)
        target += (allowed - tolerance) * direction
        violation, recent_violation = correlation - target, recent - target
        squared_violation_mean = self._averaged(past.squared_violation_mean, (recent_violation**2).sum())
        gain = largest_entries / jnp.sqrt(1 + squared_violation_mean * (self.proportional / self.largest_swing) ** 2)

        move = gain * self.rate / jnp.sqrt(age) * violation
        # A move at right angles would lengthen Λ too, so that noise alone made the steps grow. That is divided out.
        sideways = ((move**2).sum() - (move * direction).sum() ** 2) * (1 - guess / norm)
        size = scale * jnp.minimum(norm, _LARGEST)
        integral = size * (direction + move) / jnp.sqrt(1 + sideways)
        applied = integral + size * gain * self.proportional * recent_violation
        agreement = (past.recent * correlation).sum()  # a product of different batches, whose noise is independent
        squared_dependence = self._averaged(past.squared_dependence, agreement)
        return Multipliers(integral, applied, recent, squared_violation_mean, squared_dependence)
