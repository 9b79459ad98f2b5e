"""Extra weight decay for a constrained model that is memorising its training rows.

Such a model meets the constraint on those rows alone, so the multipliers have no effect on new rows.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ci_measures.core.arrays import Array

# The accepted ratio of the residuals' variance on held-out and training rows. Below it, the constraint's own correction
# is enough. For a classifier it is much like a ratio of error rates, and is about 2 at the most accurate decay.
_ACCEPTED_FOR_QUANTITIES, _ACCEPTED_FOR_CLASSES = 1.5, 2.0
_RATE = 0.1  # the decay's relative change in a step, at most
_LARGEST_SHRINK = 0.02  # the share of the weights that one step may take off; more makes the model underfit


def next_decay(decay: Array, memorisation: Array, learning_rate: Array, has_classes: bool) -> jax.Array:
    """Return the next extra decay, which rises from 0 while the model memorises and falls when it does not."""
    accepted = _ACCEPTED_FOR_CLASSES if has_classes else _ACCEPTED_FOR_QUANTITIES
    excess = jnp.clip(jnp.log(memorisation / accepted), -1, 1)
    return jnp.clip(decay + _RATE * (1 + decay) * excess, 0, _LARGEST_SHRINK / learning_rate)


def shrunk(params: Any, updates: Any, share: Array) -> Any:
    """Return the parameters with matrices and filters shrunk by `share`, unless the optimiser has frozen them."""

    def shrink(leaf: Array, update: Array) -> Array:
        return leaf - jnp.where((update != 0).any(), share, 0).astype(leaf.dtype) * leaf if leaf.ndim > 1 else leaf

    return jax.tree.map(shrink, params, updates)
