"""The dSprites tasks of the CIRCE paper: predict the vertical position, without using the horizontal one."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr

from ci_measures.core import checks
from ci_measures.core.arrays import Array
from ci_measures.core.pytree import Module
from ci_measures.datasets.batch import Batch
from ci_measures.datasets.sprites import POSITIONS, Rendered, Stored

LAWS = ("nonlinear", "linear", "ood")
SHIFT_PIXELS = 4.0


def outcomes(law: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return every (x class, y class, z) of a law, with a weight proportional to its probability."""
    checks.one_of("dSprites law", law, LAWS)
    if law == "nonlinear":
        y, square, sign = (grid.ravel() for grid in np.meshgrid(np.arange(POSITIONS), np.arange(4), [-1, 1]))
        kept = y + square < POSITIONS
        return (y + square)[kept], y[kept], (sign * np.sqrt(square))[kept], np.ones(kept.sum())
    x, y = (grid.ravel() for grid in np.indices((POSITIONS, POSITIONS)))
    # The linear task keeps an image if |x − y| is at most a standard normal draw.
    return x, y, x / (POSITIONS - 1), ndtr(-np.abs(x - y)) if law == "linear" else np.ones(len(x))


class DSprites(Module):
    """Images of ±1, each moved vertically at random, which makes the horizontal position the easier cue."""

    sprites: Rendered | Stored
    x: Array
    y: Array
    z: Array
    probabilities: Array

    @classmethod
    def from_law(cls, law: str, sprites: Rendered | Stored) -> Self:
        """Return the law, restricted to the positions that `sprites` has."""
        x, y, z, weights = outcomes(law)
        weights = weights * sprites.available[x, y]
        if weights.sum() < 1e-3:
            raise ValueError(f"these sprites have none of the positions that the {law} law needs")
        return cls(sprites, *map(jnp.asarray, (x, y, z, weights / weights.sum())))

    def sample(self, key: jax.Array, size: int) -> Batch:
        outcome_key, sprite_key, shift_key = jax.random.split(key, 3)
        outcome = jax.random.choice(outcome_key, len(self.x), (size,), p=self.probabilities)
        shift = jnp.rint(SHIFT_PIXELS * jax.random.normal(shift_key, (size,))).astype(int)
        images = self.sprites.draw(sprite_key, self.x[outcome], self.y[outcome], shift)
        target = self.y[outcome, None].astype(float) / (POSITIONS - 1)
        return Batch(jnp.where(images, 1, -1).astype(jnp.int8)[..., None], target, self.z[outcome, None], target)
