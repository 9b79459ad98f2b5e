"""How the multipliers move: proportional-integral control, with steps in proportion to their own size.

The size that the multipliers need depends on the loss and on the shortcut's pull, which are unknown. Stepping
them by a fraction of their size finds it in a time that is logarithmic in the first guess's error. The guess is the
features' own scale, which is about right for a mean squared error in any units.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures.core.arrays import Array, safe_sqrt
from ci_measures.core.pytree import Module
from ci_measures.penalties.constraint.sampling import TINY

_LARGEST = 1e8  # times the features' scale: a model that cannot respond must not drive them to infinity


class Multipliers(NamedTuple):
    integral: jax.Array  # Λ: the evidence of all past batches
    applied: jax.Array  # Λ plus a term for the recent violation, which damps oscillation
    recent: jax.Array  # running mean of the standardised covariance
    squared_violation_mean: jax.Array  # running squared norm of the recent violation, noise included
    squared_dependence: jax.Array  # running ‖standardised covariance‖², without the noise of a batch

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> Self:
        return cls(*map(jnp.zeros, [shape, shape, shape, (), ()]))


class Controller(Module):
    """The constants of the control law. All but `horizon` are free of units.

    Attributes:
      rate: the step of Λ for a correlation of 1, as a fraction of its size. It falls like 1 / √steps.
      horizon: the steps after which `rate` starts to fall and `first_guess` to fade.
      proportional: the recent violation's weight beside Λ. Without it a model that learns slowly overshoots.
      largest_swing: that term's greatest size beside Λ. Both gains fall to keep it so, when batches are small,
        entries are many or the model oscillates; otherwise their noise would drown the loss's gradient.
      first_guess: the size that Λ is taken to need at first, in the features' scales.
      recency: the weight of a new batch in the recent violation. More lag than this feeds oscillation.
      averaging_rate: the weight of a new batch in the running means of squared norms.
      alignment: Λ grows only while the violation's cosine with it is above this. Multipliers that are too large
        shake the model, which makes dependence in ever new directions; chasing that ends in a constant model.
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
        """One step towards ‖correlation‖ ≤ `tolerance`, for features of size `scale`.

        `chance` is a correlation that the training rows show by accident, and that is not worth removing. None of
        it is allowed along `shortcut`, of length 0 to 1, since one known direction cannot be overfitted.
        """
        age = 1 + steps / self.horizon
        integral, guess = past.integral / scale, self.first_guess / age
        norm = jnp.linalg.norm(integral) + guess
        direction = integral / norm
        # The 4-norm follows the largest multipliers, so that thousands of small ones do not make the steps large.
        focus = (direction**4).sum() ** 0.25 + guess / norm

        recent = past.recent + self.recency * (correlation - past.recent)
        # Where the correlation should lie: within the tolerance, and on its edge as long as Λ has work to do.
        target = (recent + direction) * jnp.minimum(1, tolerance / (jnp.linalg.norm(recent + direction) + TINY))
        allowed = jnp.maximum(tolerance, chance / focus)
        target -= (allowed - tolerance) * (shortcut * direction).sum() * shortcut
        allowed += self.alignment * jnp.maximum(safe_sqrt(past.squared_dependence) - allowed, 0)
        target += (allowed - tolerance) * direction
        violation, recent_violation = correlation - target, recent - target
        squared_violation_mean = self._averaged(past.squared_violation_mean, (recent_violation**2).sum())
        gain = focus / jnp.sqrt(1 + squared_violation_mean * (self.proportional / self.largest_swing) ** 2)

        move = gain * self.rate / jnp.sqrt(age) * violation
        # A sideways move would lengthen Λ too, so that noise alone made the steps grow.
        sideways = ((move**2).sum() - (move * direction).sum() ** 2) * (1 - guess / norm)
        size = scale * jnp.minimum(norm, _LARGEST)
        integral = size * (direction + move) / jnp.sqrt(1 + sideways)
        applied = integral + size * gain * self.proportional * recent_violation
        agreement = (past.recent * correlation).sum()  # of different batches, whose noise is independent
        squared_dependence = self._averaged(past.squared_dependence, agreement)
        return Multipliers(integral, applied, recent, squared_violation_mean, squared_dependence)
