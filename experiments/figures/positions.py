"""dSprites without the images: the inputs are the two positions that an image shows.

A small network then reaches the least loss in a few thousand steps, which stands in for the paper's long training.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ci_measures.datasets.batch import Batch
from ci_measures.datasets.dsprites import SHIFT_PIXELS, outcomes
from ci_measures.datasets.sprites import POSITIONS
from ci_measures.training import Task, make_task


def _simulator(law: str) -> Any:
    x, y, z, weights = map(jnp.asarray, outcomes(law))

    def draw(key: jax.Array, size: int) -> Batch:
        outcome_key, shift_key = jax.random.split(key)
        outcome = jax.random.choice(outcome_key, len(x), (size,), p=weights / weights.sum())
        shift = jnp.rint(SHIFT_PIXELS * jax.random.normal(shift_key, (size,)))
        seen = jnp.stack([x[outcome], y[outcome] + shift], axis=1)
        target = y[outcome, None] / (POSITIONS - 1)
        return Batch(4 * seen / POSITIONS - 2, target, z[outcome, None], target)

    return draw


def task(*, holdout: int, eval_size: int, seed: int, law: str = "nonlinear") -> Task:
    scored, description = {"ood": _simulator("ood")}, f"{law} dSprites' positions"
    return make_task(
        _simulator(law), scored=scored, holdout=holdout, eval_size=eval_size, seed=seed, description=description
    )
