"""A fitted penalty as a differentiable PyTorch loss."""

from typing import Any

import jax
import numpy as np

from ci_measures._optional import require
from ci_measures.penalties import Penalty

torch: Any = require("torch", extra="torch")


def _call(penalty: Penalty, features: jax.Array, z: jax.Array, y: jax.Array | None) -> jax.Array:
    return penalty(features, z=z, y=y)


_value = jax.jit(_call)
_value_and_feature_gradient = jax.jit(jax.value_and_grad(_call, argnums=(1,)))
_value_and_gradients = jax.jit(jax.value_and_grad(_call, argnums=(1, 2, 3)))


def _to_jax(tensor: Any) -> Any:
    if tensor is None:
        return None
    tensor = (
        tensor.detach()
        .to(torch.float64 if jax.dtypes.canonicalize_dtype(float) == np.float64 else torch.float32)
        .contiguous()
    )
    if tensor.is_cuda and jax.default_backend() == "gpu":
        return jax.dlpack.from_dlpack(tensor)
    return tensor.cpu().numpy()


def _like(array: jax.Array, tensor: Any) -> Any:
    on_gpu = jax.default_backend() == "gpu"
    converted = torch.from_dlpack(array) if on_gpu and tensor.is_cuda else torch.from_numpy(np.array(array))
    return converted.to(tensor.device, tensor.dtype if tensor.is_floating_point() else converted.dtype)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, penalty: Penalty, *tensors: Any) -> Any:
        arrays, needed = [_to_jax(tensor) for tensor in tensors], context.needs_input_grad[1:]
        if not any(needed):
            return _like(_value(penalty, *arrays), tensors[0])
        value, gradients = (_value_and_gradients if any(needed[1:]) else _value_and_feature_gradient)(penalty, *arrays)
        context.gradients = [_like(gradients[i], tensors[i]) if wanted else None for i, wanted in enumerate(needed)]
        return _like(value, tensors[0])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Any) -> tuple[Any, ...]:
        return None, *(None if gradient is None else upstream * gradient for gradient in context.gradients)


class TorchPenalty(torch.nn.Module):
    """`TorchPenalty(penalty)(features, z=z, y=y)` on tensors. It can be differentiated once."""

    def __init__(self, penalty: Penalty) -> None:
        super().__init__()
        self.penalty = penalty

    def forward(self, features: Any, *, z: Any, y: Any = None) -> Any:
        tensors = (None if value is None else torch.as_tensor(value) for value in (features, z, y))
        return _Function.apply(self.penalty, *tensors)
