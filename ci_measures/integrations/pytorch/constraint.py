"""The constraint as a PyTorch module, with one state for all processes."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from ci_measures.integrations.pytorch import autograd, recomputation, state_dicts
from ci_measures.integrations.pytorch.autograd import torch
from ci_measures.penalties import CirceConstraint
from ci_measures.penalties.constraint.circe import ConstraintState


def _term(features: jax.Array, constraint: CirceConstraint, state: ConstraintState, rows: dict[str, Any]) -> Any:
    return constraint(features, state, **rows)


_term_and_gradient = jax.jit(jax.value_and_grad(_term, has_aux=True))


class _Message(NamedTuple):
    """The rows that one process sends to the others at each call."""

    features: np.ndarray
    rows: dict[str, Any]
    packed: Any  # its constraint and state, if the others have not had them yet


class TorchConstraint(torch.nn.Module):
    """`TorchConstraint(constraint)(features, z=z, y=y)` is the term to add to a loss.

    Like batch normalisation, each call in training mode updates the module's state, and `eval()` freezes it.
    `state_dict` holds the state together with the constraint that it belongs to.

    Under `torch.distributed`, a call in training mode joins the rows of all processes, as `SyncBatchNorm` does, so
    every process must make it. They all take the constraint and the state of the first.

    Args:
      constraint: a fitted one.
      columns: of the features. By default the first batch tells. Give it for a wide layer, whose state would otherwise
        lengthen the tensor in `state_dict` at that batch.
      process_group: the processes that share the state; by default all.
    """

    def __init__(self, constraint: CirceConstraint, *, columns: int | None = None, process_group: Any = None) -> None:
        super().__init__()
        if not isinstance(constraint, CirceConstraint):
            raise ValueError(f"expected a fitted CirceConstraint, got a {type(constraint).__name__}")
        self.constraint, self.columns, self.process_group = constraint, columns, process_group
        self.state = None if columns is None else state_dicts.first_state(constraint, columns)
        self._recent, self._is_shared = recomputation.RecentCalls(), False

    @property
    def dependence(self) -> float:
        """Return the running effect size on the training batches."""
        return 0.0 if self.state is None else float(self.state.dependence)

    def forward(
        self,
        features: Any,
        *,
        z: Any,
        y: Any,
        mask: Any = None,
        weights: Any = None,
        held_out: tuple[Any, ...] | None = None,
    ) -> Any:
        """Return the term to add to a mean loss.

        Args:
          features: a prediction or a layer, one row per example. For classes, give the probabilities.
          z: the batch's rows, with the columns that were fitted.
          y: likewise.
          mask: False for rows of padding.
          weights: non-negative weights of the rows.
          held_out: (features, z, y) of rows that the model does not train on.
        """
        # With gradients on, PyTorch's graph holds the gradient, so a recomputed call needs only the value.
        keeps_gradient = not torch.is_grad_enabled()

        def evaluate(*arrays: Any) -> Any:
            if self.training and recomputation.is_recomputing():
                return self._recent.repeat(arrays)
            rows = dict(zip(("z", "y", "mask", "weights"), arrays[1:5], strict=True), held_out=arrays[5:] or None)
            is_joint = self.training and torch.distributed.is_available() and torch.distributed.is_initialized()
            term, gradient = (self._joint_step if is_joint else self._step)(arrays[0], rows)
            if self.training:
                self._recent.record(arrays, (term, (gradient,) if keeps_gradient else ()))
            return term, (gradient,)

        return autograd.apply(evaluate, features, z, y, mask, weights, *(held_out or ()))

    def _step(self, features: Any, rows: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
        state = self.constraint.init(features) if self.state is None else self.state
        (term, state), gradient = _term_and_gradient(features, self.constraint, state, rows)
        if self.training:
            self.state, self.columns = state, math.prod(features.shape[1:])
        return term, gradient

    def _joint_step(self, features: Any, rows: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
        """Step on the rows of all processes, and return the term and the gradient of this one's rows."""
        group, distributed = self.process_group, torch.distributed
        rank, count = distributed.get_rank(group), distributed.get_world_size(group)
        for name in ("mask", "weights"):  # only some processes may have padding
            rows[name] = np.ones(len(features), features.dtype) if rows[name] is None else rows[name].ravel()
        packed = self.get_extra_state() if rank == 0 and not self._is_shared else None
        messages: list[Any] = [None] * count
        distributed.all_gather_object(messages, _Message(np.asarray(features), jax.device_get(rows), packed), group)
        if messages[0].packed is not None:
            self.set_extra_state(messages[0].packed)
        self._is_shared = True
        joined, rows = jax.tree.map(lambda *parts: np.concatenate(parts), *(message[:2] for message in messages))
        term, gradient = self._step(jax.device_put(joined, getattr(features, "sharding", None)), rows)
        start = sum(len(message.features) for message in messages[:rank])
        return term, count * gradient[start : start + len(features)]  # DistributedDataParallel divides by the count

    def get_extra_state(self) -> Any:
        """Return the constraint and its state as one tensor, which `half()` on the module does not round."""
        return state_dicts.pack(self.constraint, self.state, self.columns)

    def set_extra_state(self, state: Any) -> None:
        """Take the constraint and its state from a checkpoint.

        Args:
          state: from `get_extra_state`.
        """
        self.constraint, self.state, self.columns = state_dicts.unpack(state)
        self._is_shared = False
