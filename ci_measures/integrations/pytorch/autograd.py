"""Makes a JAX function's value and gradients one node of PyTorch's autograd graph."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ci_measures.system.optional import require

torch: Any = require("torch", extra="torch")

# Such a function returns the value, and its gradients for the first few of its arguments.
Evaluate = Callable[..., tuple[jax.Array, tuple[jax.Array, ...]]]


def _as_tensor(value: Any) -> Any:
    return value if value is None or torch.is_tensor(value) else torch.tensor(np.array(value))


def _to_jax(value: Any) -> Any:
    if value is None:
        return None
    precision = torch.float64 if jax.dtypes.canonicalize_dtype(float) == np.float64 else torch.float32
    tensor = value.detach().to(precision).contiguous()
    if tensor.is_cuda and jax.default_backend() == "gpu":
        with torch.cuda.device(tensor.device):  # PyTorch exports only from the current device
            return jax.dlpack.from_dlpack(tensor)
    return tensor.cpu().numpy()


def _like(array: jax.Array, tensor: Any) -> Any:
    """Return the array on the tensor's device, in at least float32, since float16 underflows before loss scaling."""
    on_gpu = jax.default_backend() == "gpu"
    converted = torch.from_dlpack(array) if on_gpu and tensor.is_cuda else torch.from_numpy(np.array(array))
    return converted.to(tensor.device, torch.promote_types(tensor.dtype, torch.float32))


class _OnceDifferentiable(torch.autograd.Function):
    """Passes a gradient on, and raises if it is differentiated. `once_differentiable` can drop it silently instead."""

    generate_vmap_rule = True  # `jacrev` maps over the backward pass

    @staticmethod
    def forward(gradient: Any, *_: Any) -> Any:
        return gradient.clone()

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(context: Any, _: Any) -> None:
        raise RuntimeError("a ci-measures penalty or constraint can be differentiated once only")


class _Function(torch.autograd.Function):
    """Returns the value and then the gradients. JAX runs in `forward`, where `torch.func`'s tensors have values."""

    @staticmethod
    def forward(evaluate: Evaluate, *tensors: Any) -> tuple[Any, ...]:
        value, gradients = evaluate(*map(_to_jax, tensors))
        return _like(value, tensors[0]), *map(_like, gradients, tensors)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        context.mark_non_differentiable(*output[1:])
        context.gradients, context.inputs = output[1:], inputs[1:]

    @staticmethod
    def backward(context: Any, upstream: Any, *_: Any) -> tuple[Any, ...]:
        pairs = itertools.zip_longest(context.gradients, context.inputs)
        gradients = (None if g is None else upstream * _OnceDifferentiable.apply(g, *context.inputs) for g, _ in pairs)
        return None, *gradients

    @staticmethod
    def vmap(*_: Any) -> None:
        raise RuntimeError("a ci-measures penalty or constraint is of a whole batch, and cannot be mapped: use a loop")

    @staticmethod
    def jvp(*_: Any) -> None:
        raise RuntimeError("a ci-measures penalty or constraint has no forward-mode derivative: use grad or jacrev")


def apply(evaluate: Evaluate, *values: Any) -> Any:
    """Return the value of `evaluate` as a tensor that can be differentiated once."""
    return _Function.apply(evaluate, *map(_as_tensor, values))[0]
