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
from ci_measures.penalties import CirceConstraint, Penalty
from ci_measures.penalties.constraint.circe import ConstraintState
from ci_measures.training import memorising, models

_PREDICTED_ROWS = 512
_UNSEEN_STREAM = 2**31  # beyond the keys that a source splits from a step's key

Regularizer = CirceConstraint | Penalty | None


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
    constraint: ConstraintState | None = None
    extra_decay: Array | None = None


def _learning_rate(numbers: Numbers, step: Array) -> Array:
    warmup = jnp.minimum(1.0, (step + 1) / (numbers.warmup_steps + 1))
    return numbers.learning_rate * warmup * optax.cosine_decay_schedule(1.0, 1)(step / numbers.steps)


def _optimizer(numbers: Numbers) -> optax.GradientTransformation:
    return optax.adamw(functools.partial(_learning_rate, numbers), weight_decay=numbers.weight_decay)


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


def _outputs(model: Any, inputs: Array, structure: Structure, regularizer: Regularizer) -> tuple[Array, Array]:
    """The prediction, and the features that should not depend on Z."""
    layers = models.layers(model, inputs)
    prediction = layers["prediction"]
    if structure.classification:
        layers = {"probabilities": jax.nn.softmax(prediction), **layers}
        if isinstance(regularizer, CirceConstraint):
            # Square roots of probabilities: logits vary where no decision does, and probabilities hide small odds.
            layers["prediction"] = jnp.exp(jax.nn.log_softmax(prediction) / 2)
    _checks.one_of("regularizer.layer", structure.layer, layers)
    return prediction, layers[structure.layer]


def with_constraint(state: State, constraint: CirceConstraint, inputs: Array, structure: Structure) -> State:
    """`state` with the first multipliers for the constrained layer."""

    def features(state: State) -> Array:
        return _outputs(_merge(structure.graph, state.params, state.buffers), inputs, structure, constraint)[1]

    return state._replace(constraint=constraint.init(jax.eval_shape(features, state)))


def _objective(
    params: Any,
    state: State,
    structure: Structure,
    batch: Batch,
    unseen: Batch | None,
    regularizer: Regularizer,
    gamma: Array,
) -> tuple[jax.Array, tuple[dict[str, jax.Array], State]]:
    model = _merge(structure.graph, params, state.buffers)
    prediction, features = _outputs(model, batch.inputs, structure, regularizer)
    error, watched = task_loss(prediction, batch.target, structure.classification), {}
    state = state._replace(buffers=_split(model)[2])
    # The arrays are those of the whole batch, however it is sharded, and so is the penalty.
    if isinstance(regularizer, CirceConstraint):
        assert state.constraint is not None
        held_out = None
        if unseen is not None:  # after the buffers were read, so that these rows leave no trace in them
            held_out = _outputs(model, unseen.inputs, structure, regularizer)[1], unseen.z, unseen.y
        term, constraint = regularizer(features, state.constraint, z=batch.z, y=batch.y, held_out=held_out)
        state, watched = state._replace(constraint=constraint), {"dependence": constraint.dependence}
    else:
        term = jnp.zeros(()) if regularizer is None else regularizer(features, z=batch.z, y=batch.y)
    loss = error + gamma * term
    return loss, ({"loss": loss, "task_loss": error, "penalty": term, **watched}, state)


@functools.partial(jax.jit, static_argnames="structure")
def advance(
    state: State,
    count: Array,
    sources: tuple[Source, Source | None],
    regularizer: Regularizer,
    numbers: Numbers,
    structure: Structure,
) -> tuple[State, dict[str, jax.Array]]:
    """Take `count` steps without leaving the device. Returns the state and the steps' mean metrics.

    `sources` are the training rows, and any that the constraint checks itself on but the model never learns from.
    """

    def one_step(_: Array, carry: tuple[State, dict[str, jax.Array]]) -> tuple[State, dict[str, jax.Array]]:
        state, means = carry
        key = jax.random.fold_in(jax.random.key(numbers.seed), state.step)
        batch, unseen = (
            None if source is None else sharding.split_rows(source.sample(k, structure.batch_size), structure.mesh)
            for source, k in zip(sources, (key, jax.random.fold_in(key, _UNSEEN_STREAM)), strict=True)
        )
        gradients, (metrics, state) = jax.grad(_objective, has_aux=True)(
            state.params, state, structure, batch, unseen, regularizer, numbers.gamma
        )
        updates, optimizer = _optimizer(numbers).update(gradients, state.optimizer, state.params)
        params = optax.apply_updates(state.params, updates)
        if state.constraint is not None and state.extra_decay is not None:
            decay = memorising.next_decay(state.extra_decay, state.constraint.memorisation, numbers.learning_rate)
            params = memorising.shrunk(params, decay * _learning_rate(numbers, state.step))
            state, metrics = state._replace(extra_decay=decay), {**metrics, "extra_decay": decay}
        state = state._replace(step=state.step + 1, params=params, optimizer=optimizer)
        return state, {name: means[name] + metrics[name] / count for name in means}

    optional = {"dependence": state.constraint, "extra_decay": state.extra_decay}
    names = ["loss", "task_loss", "penalty", *(name for name, part in optional.items() if part is not None)]
    result = jax.lax.fori_loop(0, count, one_step, (state, dict.fromkeys(names, jnp.zeros(()))))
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
