"""A penalty, which has no state, as a PyTorch module."""

from typing import Any

import jax

from ci_measures.integrations.pytorch import autograd
from ci_measures.integrations.pytorch.autograd import torch
from ci_measures.penalties import CirceConstraint, Penalty


def _penalty(penalty: Penalty, features: jax.Array, z: jax.Array, y: jax.Array | None, mask: Any) -> jax.Array:
    return penalty(features, z=z, y=y, **({} if mask is None else {"mask": mask}))  # a user's may take no mask


_value = jax.jit(_penalty)
_value_and_feature_gradient = jax.jit(jax.value_and_grad(_penalty, argnums=(1,)))
_value_and_gradients = jax.jit(jax.value_and_grad(_penalty, argnums=(1, 2, 3)))


class TorchPenalty(torch.nn.Module):
    """`TorchPenalty(penalty)(features, z=z, y=y)` on tensors. It can be differentiated once.

    Args:
      penalty: a fitted one.
    """

    def __init__(self, penalty: Penalty) -> None:
        super().__init__()
        if isinstance(penalty, CirceConstraint):
            raise ValueError("a constraint has a state: wrap it in TorchConstraint, from the same module")
        self.penalty = penalty

    def forward(self, features: Any, *, z: Any, y: Any = None, mask: Any = None) -> Any:
        """Return the penalty of one batch, on the features' device.

        Args:
          features: a prediction or a layer, one row per example.
          z: the batch's rows, with the columns that were fitted.
          y: likewise.
          mask: False for rows of padding.
        """
        needed = [torch.is_grad_enabled() and getattr(value, "requires_grad", False) for value in (features, z, y)]

        def evaluate(*arrays: Any) -> Any:
            if not any(needed):
                return _value(self.penalty, *arrays), ()
            return (_value_and_gradients if any(needed[1:]) else _value_and_feature_gradient)(self.penalty, *arrays)

        return autograd.apply(evaluate, features, z, y, mask)
