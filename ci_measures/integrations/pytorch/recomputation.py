"""Supports activation checkpointing, whose second call of a module must give the answer of the first."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.integrations.pytorch.autograd import torch

_MOST_CALLS = 256  # are remembered, so that calls which never get a backward pass cannot fill the memory


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1  # as `torch.utils.module_tracker` tells a backward pass


@jax.jit
def _fingerprint(arrays: Sequence[Any]) -> jax.Array:
    """Return a weighted sum of each array, which round-off in a repeated forward pass hardly changes."""
    flat = [jnp.nan_to_num(array.ravel(), posinf=0, neginf=0) for array in jax.tree.leaves(arrays)]
    return jnp.stack([(values * jnp.cos(jnp.arange(len(values), dtype=values.dtype))).sum() for values in flat])


@dataclasses.dataclass
class _Call:
    fingerprint: np.ndarray
    answer: Any
    was_repeated: bool = False


class RecentCalls:
    """Remembers the answers of recent calls. A backward pass repeats them in any order, so their inputs are the key."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def record(self, arrays: Sequence[Any], answer: Any) -> None:
        waiting = [call for call in self.calls if not call.was_repeated]
        self.calls = [_Call(np.asarray(_fingerprint(arrays)), answer), *waiting[: _MOST_CALLS - 1]]

    def repeat(self, arrays: Sequence[Any]) -> Any:
        """Return the answer of the call with the nearest inputs. Among equal ones, each gets its turn."""
        wanted = np.asarray(_fingerprint(arrays))
        alike = [call for call in self.calls if call.fingerprint.shape == wanted.shape]
        if not alike or sum(call.was_repeated for call in self.calls) == _MOST_CALLS:
            raise RuntimeError(f"a constraint in a checkpoint can be called at most {_MOST_CALLS} times for a backward")
        call = min(alike, key=lambda call: (np.abs(wanted - call.fingerprint).sum(), call.was_repeated))
        call.was_repeated = True
        return call.answer
