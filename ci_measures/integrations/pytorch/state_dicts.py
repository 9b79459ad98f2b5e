"""Packs a constraint and its state into one tensor of floats, which keeps its shape and can be averaged.

`torch.distributed.checkpoint` needs the fixed shape, since it loads into the tensors of a new module. A moving average
of a model's `state_dict` needs the floats.

The tensor holds the saved constraint's length, then its bytes, then the state, and then zeros. The state is a 1, the
number of feature columns, and its leaves. In an average, that 1 becomes the total weight of the steps that had a state,
and `unpack` divides by it.
"""

import io
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from ci_measures.integrations.pytorch.autograd import torch
from ci_measures.penalties import CirceConstraint, storage
from ci_measures.penalties.constraint.circe import ConstraintState
from ci_measures.records import migrations

_LENGTH = np.dtype("<i8")
# A state's size is unknown until the first batch, so this many numbers are kept for it: 4 MB.
_RESERVED = 2**20


def first_state(constraint: CirceConstraint, columns: int) -> ConstraintState:
    return constraint.init(np.zeros((1, columns)))


def pack(constraint: CirceConstraint, state: ConstraintState | None, columns: int | None) -> Any:
    storage.write(constraint, file := io.BytesIO())
    stored = np.frombuffer(np.array(len(file.getvalue()), _LENGTH).tobytes() + file.getvalue(), np.uint8)
    numbers = np.concatenate([[1, columns], *map(np.ravel, jax.tree.leaves(state))]) if state else np.zeros(0)
    packed = np.concatenate([stored, numbers, np.zeros(max(_RESERVED - len(numbers), 0))])
    return torch.from_numpy(packed.astype(jax.dtypes.canonicalize_dtype(float)))


def _read(values: np.ndarray) -> Any:
    return storage.read(io.BytesIO(np.rint(values).astype(np.uint8).tobytes()), "the state_dict")


def unpack(tensor: Any) -> tuple[CirceConstraint, ConstraintState | None, int | None]:
    values = tensor.cpu().double().numpy()
    if tensor.dtype == torch.uint8:
        return migrations.torch_state(*_read(values))
    (length,) = np.rint(values[: _LENGTH.itemsize]).astype(np.uint8).view(_LENGTH)
    stored, numbers = np.split(values[_LENGTH.itemsize :], [length])
    constraint, weight = _read(stored), numbers[0]
    if not weight:
        return constraint, None, None
    columns = round(numbers[1] / weight)
    blank, rebuild = ravel_pytree(first_state(constraint, columns))
    return constraint, rebuild((numbers[2 : 2 + len(blank)] / weight).astype(blank.dtype)), columns
