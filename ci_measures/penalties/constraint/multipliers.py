"""How the multipliers move: proportional-integral control, with steps in proportion to their own size.

The size that the multipliers need depends on the loss and on the shortcut's pull, which are unknown. Stepping
them by a fraction of their norm finds it in a time that is logarithmic in the first guess's error. The guess is the
features' own scale, which is about right for a mean squared error in any units.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures._arrays import Array
from ci_measures._pytree import pytree

_LARGEST = 1e8  # times the features' scale: a model that cannot respond must not drive them to infinity


class Multipliers(NamedTuple):
    integral: jax.Array  # Λ: the evidence of all past batches
    applied: jax.Array  # Λ plus a term for the recent violation, which damps oscillation
    recent: jax.Array  # running mean of the standardised covariance
    unrest: jax.Array  # running squared norm of the recent violation, noise included
    squared_dependence: jax.Array  # running ‖standardised covariance‖², without the noise of a batch

    @classmethod
    def zeros(cls, shape: tuple[int, ...]) -> Self:
        return cls(*map(jnp.zeros, [shape, shape, shape, (), ()]))


@pytree
class Controller:
    """The constants of the control law. All but `horizon` are free of units.

    Attributes:
      rate: the step of Λ for a correlation of 1, as a fraction of its norm. It falls like 1 / √steps.
      horizon: the steps after which `rate` starts to fall and `first_guess` to fade.
      proportional: the recent violation's weight beside Λ. Without it a model that learns slowly overshoots.
      largest_swing: that term's greatest size beside Λ. Both gains fall to keep it so, when batches are small,
        entries are many or the model oscillates; otherwise their noise would drown the loss's gradient.
      first_guess: the norm that Λ is taken to need at first, in the features' scales.
      recency: the weight of a new batch in the recent violation. More lag than this feeds oscillation.
      patience: the same for the running norms.
    """

    rate: Array = 0.4
    horizon: Array = 200.0
    proportional: Array = 5.0
    largest_swing: Array = 0.6
    first_guess: Array = 0.6
    recency: Array = 0.2
    patience: Array = 0.05
    jitter: Array = 0.3
    shape: Array = 1.0

    def step(self, past: Multipliers, correlation: Array, allowed: Array, scale: Array, steps: Array) -> Multipliers:
        """One step towards ‖correlation‖ ≤ `allowed`, for features of size `scale`."""
        age, norm = 1 + steps / self.horizon, jnp.linalg.norm(past.integral)
        reach = norm + self.first_guess * scale / age
        direction = past.integral / reach
        allowed += self.jitter * jnp.sqrt(jnp.maximum(past.squared_dependence - allowed**2, 0))
        recent = past.recent + self.recency * (correlation - past.recent)
        violation, recent_violation = correlation - allowed * direction, recent - allowed * direction
        unrest = past.unrest + self.patience * ((recent_violation**2).sum() - past.unrest)
        calm = jax.lax.rsqrt(1 + unrest * (self.proportional / self.largest_swing) ** 2)

        move = calm * self.rate / jnp.sqrt(age) * violation
        # A sideways move would lengthen Λ too, so that noise alone made the steps grow.
        sideways = (move**2).sum() - jnp.vdot(move, direction) ** 2
        integral = (past.integral + reach * move) * jax.lax.rsqrt(1 + sideways * norm / reach)
        integral /= jnp.maximum(1, norm / (_LARGEST * scale))
        applied = integral + reach * calm * self.proportional * recent_violation
        agreement = jnp.vdot(past.recent, correlation)  # of different batches, whose noise is independent
        squared = past.squared_dependence + self.patience * (agreement - past.squared_dependence)
        return Multipliers(integral, applied, recent, unrest, squared)
