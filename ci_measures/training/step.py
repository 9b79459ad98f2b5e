"""The training step, as pure functions. Every number is traced, so a sweep over numbers compiles once."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from ci_measures.core import checks
from ci_measures.core.arrays import Array, is_key
from ci_measures.core.pytree import is_user_defined
from ci_measures.data.tasks.task import Loss, Predictor
from ci_measures.datasets.batch import Batch, Source, weighted_sample
from ci_measures.penalties import CirceConstraint, Forward, Objective
from ci_measures.penalties.constraint.step import ConstraintState
from ci_measures.system import sharding
from ci_measures.training import memorising, models
from ci_measures.training.optimizers import Schedule

_PREDICTED_ROWS = 512
_UNSEEN_STREAM = 2**31  # beyond the keys that a source splits from a step's key

Metrics: TypeAlias = dict[str, Any]
Weighted: TypeAlias = tuple[Batch, Array | None]  # rows, and their weights if the task has any


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a compiled step is specific to."""

    graph: Any  # the model's `nnx.GraphDef`
    batch_size: int
    classification: bool
    layer: str
    mesh: Mesh


class Recipe(NamedTuple):
    """What stays the same from step to step. Its arrays are traced, and its other leaves are static."""

    structure: Structure
    regularizer: Any  # a constraint, a penalty, an objective or None
    strength: Any
    loss: Loss | None
    optimizer: Any
    schedule: Schedule  # of the extra weight decay
    seed: Any


class State(NamedTuple):
    step: Any
    params: Any
    buffers: Any  # the model's other variables: batch statistics and random streams
    optimizer: Any = None
    constraint: ConstraintState | None = None
    extra_decay: Any = None
    objective: Any = None  # an `Objective`'s own state


def _split(model: Any) -> tuple[Any, Any, Any]:
    """Return the graph, parameters and buffers, with random keys as integers so that the state is ordinary arrays."""
    graph, params, *rest = nnx.split(model, nnx.Param, ...)
    buffers = jax.tree.map(lambda leaf: {"key_data": jax.random.key_data(leaf)} if is_key(leaf) else leaf, rest[0])
    return graph, params, buffers


def _merge(graph: Any, params: Any, buffers: Any) -> Any:
    def is_stored_key(node: Any) -> bool:
        return isinstance(node, dict) and "key_data" in node

    def restore(node: Any) -> Any:
        return jax.random.wrap_key_data(node["key_data"]) if is_stored_key(node) else node

    return nnx.merge(graph, params, jax.tree.map(restore, buffers, is_leaf=is_stored_key), copy=True)


def initial(model: nnx.Module) -> tuple[Any, State]:
    graph, params, buffers = _split(model)
    return graph, State(jnp.zeros((), int), params, buffers)


def _typed_target(target: Array, prediction: Array, classification: bool) -> Array:
    target = target.astype(int if classification else jnp.promote_types(prediction.dtype, "float32"))
    return target[:, 0] if classification else target


def _losses(prediction: Array, target: Array, classification: bool, loss: Loss | None) -> jax.Array:
    target = _typed_target(target, prediction, classification)
    if loss is not None:
        values = jnp.asarray(loss(jnp.asarray(prediction), jnp.asarray(target)))
        if values.size > prediction.size:  # a column less a row, say
            raise ValueError(f"the loss gave shape {values.shape} for shapes {prediction.shape} and {target.shape}")
        return values
    if classification:
        return optax.softmax_cross_entropy_with_integer_labels(prediction, target)
    return optax.squared_error(prediction.astype(target.dtype), target)


def _row_losses(prediction: Array, target: Array, classification: bool, loss: Loss | None) -> jax.Array:
    values = _losses(prediction, target, classification, loss)
    if values.shape[:1] != (len(target),):
        raise ValueError(f"to be weighted, the loss must give a value for each row, but it gave shape {values.shape}")
    return values.reshape(len(target), -1).mean(axis=1).astype(float)


def task_loss(
    prediction: Array, target: Array, classification: bool, loss: Loss | None, weights: Array | None = None
) -> jax.Array:
    """Return the mean loss. `weights` have mean 1 over their whole set, so that a batch's mean is unbiased."""
    if weights is None:
        return _losses(prediction, target, classification, loss).mean()
    return (weights * _row_losses(prediction, target, classification, loss)).mean()


def _outputs(model: Any, inputs: Array, recipe: Recipe) -> tuple[dict[str, Array], Array]:
    """Return the model's layers, and the features that should not depend on Z."""
    named = layers = models.layers(model, inputs)
    prediction = layers["prediction"]
    if recipe.structure.classification:
        layers = {"probabilities": jax.nn.softmax(prediction), **layers}
        if isinstance(recipe.regularizer, CirceConstraint):
            # Square roots of probabilities: logits vary where no decision does, and probabilities hide small odds.
            layers["prediction"] = jnp.exp(jax.nn.log_softmax(prediction) / 2)
    checks.one_of("regularizer.layer", recipe.structure.layer, layers)
    return named, layers[recipe.structure.layer]


def outputs(state: State, inputs: Array, recipe: Recipe) -> tuple[Array, Array]:
    """Return the prediction and the features, as a step would compute them."""
    layers, features = _outputs(_merge(recipe.structure.graph, state.params, state.buffers), inputs, recipe)
    return layers["prediction"], features


def _shapes(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf).name) for leaf in leaves]


def _own_loss(
    for_loss: Array, layers: dict[str, Array], seen: Weighted, state: State, recipe: Recipe
) -> tuple[jax.Array, State]:
    """Return the value of an `Objective`, and the state with the objective's next."""
    (batch, weights), classification = seen, recipe.structure.classification
    loss = functools.partial(_row_losses, target=batch.target, classification=classification, loss=recipe.loss)
    target = _typed_target(batch.target, for_loss, classification)
    weights = jnp.ones(len(target)) if weights is None else weights
    forward = Forward(for_loss, target, batch.z, batch.y, weights, loss, layers, batch.inputs)
    result = recipe.regularizer(forward, state.objective)
    if not (isinstance(result, tuple) and len(result) == 2) or jnp.shape(result[0]):
        raise ValueError("an Objective must return one number and its next state, as in `return loss, state`")
    if (after := _shapes(result[1])) != (before := _shapes(state.objective)):
        raise ValueError(f"an Objective's state must keep the form that init gave it, {before}, but became {after}")
    return result[0], state._replace(objective=result[1])


def _objective(
    params: Any, state: State, seen: Weighted, unseen: Weighted | None, recipe: Recipe
) -> tuple[jax.Array, tuple[Metrics, State]]:
    model, regularizer = _merge(recipe.structure.graph, params, state.buffers), recipe.regularizer
    batch, weights = seen
    layers, features = _outputs(model, batch.inputs, recipe)
    for_loss = layers["prediction"] if recipe.loss is None else models.for_loss(layers)
    state = state._replace(buffers=_split(model)[2])
    if isinstance(regularizer, Objective):
        loss, state = _own_loss(for_loss, layers, seen, state, recipe)
        return loss, ({"loss": loss, "task_loss": loss, "penalty": jnp.zeros(())}, state)
    error, watched = task_loss(for_loss, batch.target, recipe.structure.classification, recipe.loss, weights), {}
    # The arrays are those of the whole batch, however it is sharded, and so is the penalty.
    if isinstance(regularizer, CirceConstraint):
        assert state.constraint is not None
        held_out: Any = None
        if unseen is not None:  # after the buffers were read, so that these rows leave no trace in them
            rows, their_weights = unseen
            held_out = _outputs(model, rows.inputs, recipe)[1], rows.z, rows.y
            held_out += () if their_weights is None else (their_weights,)
        term, constraint = regularizer(
            features, state.constraint, z=batch.z, y=batch.y, weights=weights, held_out=held_out
        )
        state, watched = state._replace(constraint=constraint), {"dependence": constraint.dependence}
    else:
        term = jnp.zeros(()) if regularizer is None else regularizer(features, z=batch.z, y=batch.y)
        if term is None or jnp.shape(term):
            raise ValueError(f"a penalty must return one number, got {None if term is None else jax.typeof(term)}")
    loss = error + recipe.strength * term
    return loss, ({"loss": loss, "task_loss": error, "penalty": term, **watched}, state)


@eqx.filter_jit
def advance(state: State, count: Array, sources: tuple[Source, Source | None], recipe: Recipe) -> tuple[State, Metrics]:
    """Take `count` steps without leaving the device. Returns the state and the steps' mean metrics.

    `sources` are the training rows, and any that the constraint checks itself on but the model never learns from.
    """
    structure, optimizer = recipe.structure, optax.with_extra_args_support(recipe.optimizer)
    size = structure.batch_size

    def one_step(_: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, means = carry
        key = jax.random.fold_in(jax.random.key(recipe.seed), state.step)
        seen, unseen = (
            None if source is None else sharding.split_rows(weighted_sample(source, k, size), structure.mesh)
            for source, k in zip(sources, (key, jax.random.fold_in(key, _UNSEEN_STREAM)), strict=True)
        )
        assert seen is not None
        objective = functools.partial(_objective, state=state, seen=seen, unseen=unseen, recipe=recipe)
        gradients, (metrics, state) = jax.grad(objective, has_aux=True)(state.params)
        for_line_search = {"value": metrics["loss"], "grad": gradients, "value_fn": lambda params: objective(params)[0]}
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power
            updates, moments = optimizer.update(gradients, state.optimizer, state.params, **for_line_search)
        params = optax.apply_updates(state.params, updates)
        if state.constraint is not None and state.extra_decay is not None:
            decay = memorising.next_decay(
                state.extra_decay, state.constraint.memorisation, recipe.schedule.peak, structure.classification
            )
            params = memorising.shrunk(params, updates, decay * recipe.schedule(state.step))
            state, metrics = state._replace(extra_decay=decay), {**metrics, "extra_decay": decay}
        state = state._replace(step=state.step + 1, params=params, optimizer=moments)
        return state, {name: means[name] + metrics[name] / count.astype(float) for name in means}

    optional = {"dependence": state.constraint, "extra_decay": state.extra_decay}
    names = ["loss", "task_loss", "penalty", *(name for name, part in optional.items() if part is not None)]
    result = jax.lax.fori_loop(0, count, one_step, (state, dict.fromkeys(names, jnp.zeros(()))))
    return jax.lax.with_sharding_constraint(result, jax.NamedSharding(structure.mesh, jax.P()))


def trained_model(graph: Any, state: State) -> nnx.Module:
    """Return the model on this process's first device, with dropout off and batch statistics frozen."""
    model = _merge(graph, *jax.device_put(sharding.local((state.params, state.buffers))))
    model.eval()
    return model


def finished(graph: Any, state: State, objective: Objective, task: Any) -> State:
    """Return the state with the parameters that `objective.finish` leaves, placed as they were."""
    model = trained_model(graph, state)
    objective.finish(model, task)
    if _shapes(params := _split(model)[1]) != _shapes(state.params):
        raise ValueError("an Objective's finish may change the parameters' values, but not their shapes or types")
    return state._replace(params=sharding.replicated(params, sharding.row_mesh()))


@functools.partial(jax.jit, static_argnames=("graph", "for_loss"))
def _predict(graph: Any, params: Any, buffers: Any, inputs: Array, for_loss: bool) -> jax.Array:
    layers = models.layers(_merge(graph, params, buffers), inputs)
    return models.for_loss(layers) if for_loss else layers["prediction"]


def predictor(model: nnx.Module, for_loss: bool = False) -> Predictor:
    """Return a function from any number of rows to the prediction, or to what a task's own loss is given."""
    parts = _split(model)
    # A trace would not see a change to a global.
    apply = inspect.unwrap(_predict) if is_user_defined(model) else _predict

    def predict(inputs: Any) -> np.ndarray:
        chunks = (inputs[start : start + _PREDICTED_ROWS] for start in range(0, len(inputs), _PREDICTED_ROWS))
        return np.concatenate([np.asarray(apply(*parts, jnp.asarray(chunk), for_loss), np.float64) for chunk in chunks])

    return predict
