"""The training step, as pure functions. Every number is traced, so a sweep over numbers compiles once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from ci_measures import _checks, sharding
from ci_measures._arrays import Array
from ci_measures.datasets.batch import Batch, Source
from ci_measures.penalties import Penalty
from ci_measures.training import models

_PREDICTED_ROWS = 512


class Structure(NamedTuple):
    """What a compiled step is specific to."""

    graph: Any  # the model's `nnx.GraphDef`
    batch_size: int
    classification: bool
    layer: str
    mesh: Mesh


class Numbers(NamedTuple):
    seed: Array
    steps: Array
    gamma: Array
    learning_rate: Array
    weight_decay: Array
    warmup_steps: Array


class State(NamedTuple):
    step: Array
    params: Any
    buffers: Any  # the model's other variables: batch statistics and random streams
    optimizer: Any


def _optimizer(numbers: Numbers) -> optax.GradientTransformation:
    def schedule(step: Array) -> Array:
        warmup = jnp.minimum(1.0, (step + 1) / (numbers.warmup_steps + 1))
        return numbers.learning_rate * warmup * optax.cosine_decay_schedule(1.0, 1)(step / numbers.steps)

    return optax.adamw(schedule, weight_decay=numbers.weight_decay)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _split(model: Any) -> tuple[Any, Any, Any]:
    """The graph, parameters and buffers, with random keys as integers so that the state is ordinary arrays."""
    graph, params, *rest = nnx.split(model, nnx.Param, ...)
    buffers = jax.tree.map(lambda leaf: {"key_data": jax.random.key_data(leaf)} if _is_key(leaf) else leaf, rest[0])
    return graph, params, buffers


def _merge(graph: Any, params: Any, buffers: Any) -> Any:
    def is_stored_key(node: Any) -> bool:
        return isinstance(node, dict) and "key_data" in node

    def restore(node: Any) -> Any:
        return jax.random.wrap_key_data(node["key_data"]) if is_stored_key(node) else node

    return nnx.merge(graph, params, jax.tree.map(restore, buffers, is_leaf=is_stored_key), copy=True)


def initial(model: nnx.Module, numbers: Numbers) -> tuple[Any, State]:
    graph, params, buffers = _split(model)
    return graph, State(jnp.zeros((), int), params, buffers, _optimizer(numbers).init(params))


def task_loss(prediction: Array, target: Array, classification: bool) -> jax.Array:
    if classification:
        return optax.softmax_cross_entropy_with_integer_labels(prediction, target[:, 0]).mean()
    if prediction.shape != target.shape:
        raise ValueError(f"the model predicts shape {prediction.shape}, but the target has {target.shape}")
    return optax.squared_error(prediction, target).mean()


def _objective(
    params: Any, buffers: Any, structure: Structure, batch: Batch, penalty: Penalty | None, gamma: Array
) -> tuple[jax.Array, tuple[dict[str, jax.Array], Any]]:
    model = _merge(structure.graph, params, buffers)
    layers = models.layers(model, batch.inputs)
    _checks.one_of("regularizer.layer", structure.layer, layers)
    error = task_loss(layers["prediction"], batch.target, structure.classification)
    # The arrays are those of the whole batch, however it is sharded, and so is the penalty.
    dependence = jnp.zeros(()) if penalty is None else penalty(layers[structure.layer], z=batch.z, y=batch.y)
    loss = error + gamma * dependence
    metrics = {"loss": loss, "task_loss": error, "penalty": dependence}
    return loss, (metrics, _split(model)[2])


@functools.partial(jax.jit, static_argnames="structure")
def advance(
    state: State, count: Array, source: Source, penalty: Penalty | None, numbers: Numbers, structure: Structure
) -> tuple[State, dict[str, jax.Array]]:
    """Take `count` steps without leaving the device. Returns the state and the steps' mean metrics."""

    def one_step(_: Array, carry: tuple[State, dict[str, jax.Array]]) -> tuple[State, dict[str, jax.Array]]:
        state, means = carry
        key = jax.random.fold_in(jax.random.key(numbers.seed), state.step)
        batch = sharding.split_rows(source.sample(key, structure.batch_size), structure.mesh)
        gradients, (metrics, buffers) = jax.grad(_objective, has_aux=True)(
            state.params, state.buffers, structure, batch, penalty, numbers.gamma
        )
        updates, optimizer = _optimizer(numbers).update(gradients, state.optimizer, state.params)
        state = State(state.step + 1, optax.apply_updates(state.params, updates), buffers, optimizer)
        return state, {name: means[name] + metrics[name] / count for name in means}

    zeros = dict.fromkeys(("loss", "task_loss", "penalty"), jnp.zeros(()))
    result = jax.lax.fori_loop(0, count, one_step, (state, zeros))
    return jax.lax.with_sharding_constraint(result, jax.NamedSharding(structure.mesh, jax.P()))


@functools.partial(jax.jit, static_argnames="graph")
def _predict(graph: Any, params: Any, buffers: Any, inputs: Array) -> jax.Array:
    model = _merge(graph, params, buffers)
    model.eval()
    return models.layers(model, inputs)["prediction"]


def predictor(graph: Any, state: State) -> Callable[[Array], np.ndarray]:
    """The model as a function on any number of rows, with dropout off and batch statistics frozen."""
    params, buffers = jax.device_put(sharding.local((state.params, state.buffers)))

    def predict(inputs: Array) -> np.ndarray:
        chunks = (inputs[start : start + _PREDICTED_ROWS] for start in range(0, len(inputs), _PREDICTED_ROWS))
        return np.concatenate([_predict(graph, params, buffers, chunk) for chunk in chunks], dtype=np.float64)

    return predict
