"""The built-in models, and the functions that build, split and call any model.

A model is a Flax NNX module built as `Model(input_shape=..., outputs=..., rngs=..., **kwargs)`. It returns the
prediction, or a dict of "prediction" and any named feature layers. A task's own loss gets the layer
"for_loss", if there is one, in place of the prediction.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ci_measures.core import checks
from ci_measures.core.arrays import Array, is_key
from ci_measures.core.pytree import is_user_defined
from ci_measures.data.tasks.task import Predictor
from ci_measures.system import plugins
from ci_measures.training import convolution

_CHUNK = 32  # the activations of this many images stay in a CPU's cache
_PREDICTED_ROWS = 512  # in one call, to bound the memory


class Mlp(nnx.Module):
    """A multilayer perceptron, whose layers are named "hidden1", "hidden2" and so on."""

    def __init__(
        self, *, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs, hidden: Sequence[int] = (64, 64)
    ) -> None:
        widths = [math.prod(input_shape), *hidden, outputs]
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])

    def __call__(self, inputs: jax.Array) -> dict[str, jax.Array]:
        values, named = inputs.reshape(len(inputs), -1).astype(float), {}
        *hidden, last = self.layers
        for depth, layer in enumerate(hidden, 1):
            values = named[f"hidden{depth}"] = nnx.leaky_relu(layer(values))
        return {**named, "prediction": last(values)}


class ConvNet(nnx.Module):
    """The CIRCE paper's network, with layers "conv", "hidden1" and "hidden2".

    `native` asks for XLA's convolution, which is the default everywhere but on a CPU.
    """

    def __init__(
        self, *, input_shape: tuple[int, ...], outputs: int, rngs: nnx.Rngs, native: bool | None = None
    ) -> None:
        if len(input_shape) not in (2, 3):
            raise ValueError(f"convnet needs (height, width[, channels]) images, got shape {input_shape}")
        height, width, channels = (*input_shape, 1)[:3]
        self.native = native
        self.padding = ((0, 0), (0, -height % 32), (0, -width % 32), (0, 0))  # five halvings
        self.convolutions = nnx.List(
            [
                nnx.Conv(a, b, (3, 3), strides=2, padding=1, rngs=rngs)
                for a, b in itertools.pairwise([channels, 16, 32, 64])
            ]
        )
        self.hidden1 = nnx.Linear(64 * math.ceil(height / 32) * math.ceil(width / 32), 128, rngs=rngs)
        self.hidden2 = nnx.Linear(128, 64, rngs=rngs)
        self.head = nnx.Linear(64, outputs, rngs=rngs)

    def _native(self, images: jax.Array) -> jax.Array:
        values = images.astype(float)
        for depth, layer in enumerate(self.convolutions):
            values = layer(values)
            values = nnx.leaky_relu(nnx.max_pool(values, (2, 2), (2, 2)) if depth else values)
        return values.reshape(len(values), -1)

    def _in_chunks(self, images: jax.Array) -> jax.Array:
        """Return what `_native` does, through the convolution that is faster on a CPU."""
        layers: Any = self.convolutions
        weights = [(layer.kernel[...], layer.bias[...]) for layer in layers]

        n, height, width, channels = images.shape

        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(convolution.POOLED))
        def chunk(rows: jax.Array) -> jax.Array:
            # Alone, a transpose of a small matrix is fast. Fused into its neighbours it would take a tenth of the step.
            values = jax.lax.optimization_barrier(rows.T).astype(float).reshape(channels, height, width, _CHUNK)
            for depth, (kernel, bias) in enumerate(weights):
                values = convolution.convolve(values, kernel)
                values = nnx.leaky_relu((convolution.max_pool(values) if depth else values) + bias[:, None, None, None])
            return values

        padded = jnp.pad(jnp.moveaxis(images, 3, 1).reshape(n, -1), ((0, -n % _CHUNK), (0, 0)))
        # Each chunk takes rows from across the batch, so a sharded batch keeps every device busy.
        chunks = padded.reshape(_CHUNK, -1, padded.shape[1]).swapaxes(0, 1)
        return jax.lax.map(chunk, chunks).transpose(4, 0, 2, 3, 1).reshape(len(padded), -1)[:n]

    def __call__(self, inputs: jax.Array) -> dict[str, jax.Array]:
        images = jnp.pad(inputs.reshape(*inputs.shape[:3], -1), self.padding)
        native = jax.default_backend() != "cpu" if self.native is None else self.native
        conv = self._native(images) if native else self._in_chunks(images)
        hidden1 = nnx.leaky_relu(self.hidden1(conv))
        hidden2 = self.hidden2(hidden1)
        return {"conv": conv, "hidden1": hidden1, "hidden2": hidden2, "prediction": self.head(hidden2)}


def build(name: str, kwargs: dict[str, Any], input_shape: tuple[int, ...], outputs: int, seed: int) -> nnx.Module:
    if name == "auto":
        name = "convnet" if len(input_shape) in (2, 3) else "mlp"
    built_in = {"mlp": Mlp, "convnet": ConvNet}
    if not plugins.is_reference(name):
        checks.one_of("model.name", name, ["auto", *built_in, "FILE.py:Class"])
    required = {"input_shape": input_shape, "outputs": outputs, "rngs": nnx.Rngs(seed), **kwargs}
    return plugins.call(built_in.get(name) or plugins.load(name), {}, required)


def layers(model: Any, inputs: jax.Array) -> dict[str, jax.Array]:
    """Return the model's named outputs, with the prediction as a matrix."""
    outputs = model(inputs)
    named = dict(outputs) if isinstance(outputs, dict) else {"prediction": outputs}
    if "prediction" not in named:
        raise ValueError(f'the model returned {list(named)} but no "prediction"')
    return {**named, "prediction": named["prediction"].reshape(len(inputs), -1)}


def loss_input(named: dict[str, jax.Array]) -> jax.Array:
    """Return the output that a task's own loss is given."""
    return named.get("for_loss", named["prediction"])


def split(model: Any) -> tuple[Any, Any, Any]:
    """Return the graph, parameters and buffers, with random keys as integers so that the state is ordinary arrays."""
    graph, params, *rest = nnx.split(model, nnx.Param, ...)
    buffers = jax.tree.map(lambda leaf: {"key_data": jax.random.key_data(leaf)} if is_key(leaf) else leaf, rest[0])
    return graph, params, buffers


def merge(graph: Any, params: Any, buffers: Any) -> Any:
    """Return a model from the parts that `split` gave."""

    def is_stored_key(node: Any) -> bool:
        return isinstance(node, dict) and "key_data" in node

    def restore(node: Any) -> Any:
        return jax.random.wrap_key_data(node["key_data"]) if is_stored_key(node) else node

    return nnx.merge(graph, params, jax.tree.map(restore, buffers, is_leaf=is_stored_key), copy=True)


@functools.partial(jax.jit, static_argnames=("graph", "for_loss"))
def _predict(graph: Any, params: Any, buffers: Any, inputs: Array, for_loss: bool) -> jax.Array:
    named = layers(merge(graph, params, buffers), inputs)
    return loss_input(named) if for_loss else named["prediction"]


def predictor(model: nnx.Module, for_loss: bool = False) -> Predictor:
    """Return a function that predicts any number of rows. With `for_loss`, it returns `loss_input` instead."""
    parts = split(model)
    # A user's model is not compiled, since a cached trace would not see a change to a global that the model reads.
    apply = inspect.unwrap(_predict) if is_user_defined(model) else _predict

    def predict(inputs: Any) -> np.ndarray:
        chunks = (inputs[start : start + _PREDICTED_ROWS] for start in range(0, len(inputs), _PREDICTED_ROWS))
        return np.concatenate([np.asarray(apply(*parts, jnp.asarray(chunk), for_loss), np.float64) for chunk in chunks])

    return predict
