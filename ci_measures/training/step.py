"""The training step, as pure functions. Numeric settings are traced, so a sweep over them compiles once."""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from ci_measures.core import checks
from ci_measures.core.arrays import Array
from ci_measures.data.tasks.task import Loss
from ci_measures.datasets.batch import Batch, Source, weighted_sample
from ci_measures.penalties import CirceConstraint, Forward, Objective
from ci_measures.penalties.constraint.step import ConstraintState
from ci_measures.system import sharding
from ci_measures.training import adaptive_decay, losses, models
from ci_measures.training.optimizers import Schedule

_HELD_OUT_KEY = 2**31  # folded into a step's key. It is beyond the keys that a source splits from that key

Metrics: TypeAlias = dict[str, Any]
Weighted: TypeAlias = tuple[Batch, Array | None]  # rows, and their weights if the task has any


@dataclasses.dataclass(frozen=True)
class Structure:
    """The static arguments of a step. A change to any of them compiles the step again."""

    graph: Any  # the model's `nnx.GraphDef`
    batch_size: int
    classification: bool
    layer: str
    mesh: Mesh


class Recipe(NamedTuple):
    """Everything that stays the same from step to step. Its arrays are traced, and its other leaves are static."""

    structure: Structure
    regularizer: Any  # a constraint, a penalty, an objective or None
    penalty_weight: Any
    loss: Loss | None
    optimizer: Any
    schedule: Schedule  # of the extra weight decay
    seed: Any


class State(NamedTuple):
    """Everything that changes from step to step. A checkpoint holds it."""

    step: Any
    params: Any
    buffers: Any  # the model's other variables: batch statistics and random streams
    optimizer: Any = None
    constraint: ConstraintState | None = None
    extra_decay: Any = None  # see `adaptive_decay`
    objective: Any = None  # an `Objective`'s own state


def initial(model: nnx.Module) -> tuple[Any, State]:
    """Return the model's graph, and a state that holds only its variables."""
    graph, params, buffers = models.split(model)
    return graph, State(jnp.zeros((), int), params, buffers)


def _outputs(model: Any, inputs: Array, recipe: Recipe) -> tuple[dict[str, Array], Array]:
    """Return the model's layers, and the features that should not depend on Z."""
    named = layers = models.layers(model, inputs)
    prediction = layers["prediction"]
    if recipe.structure.classification:
        layers = {"probabilities": jax.nn.softmax(prediction), **layers}
        if isinstance(recipe.regularizer, CirceConstraint):
            # The constraint sees square roots of probabilities. Logits can vary where no decision does, and
            # probabilities hide differences between small odds.
            layers["prediction"] = jnp.exp(jax.nn.log_softmax(prediction) / 2)
    checks.one_of("regularizer.layer", recipe.structure.layer, layers)
    return named, layers[recipe.structure.layer]


def outputs(state: State, inputs: Array, recipe: Recipe) -> tuple[Array, Array]:
    """Return the prediction and the features, as a step would compute them."""
    layers, features = _outputs(models.merge(recipe.structure.graph, state.params, state.buffers), inputs, recipe)
    return layers["prediction"], features


def _shapes(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(jnp.shape(leaf), jnp.result_type(leaf).name) for leaf in leaves]


def _objective_loss(
    for_loss: Array, layers: dict[str, Array], training: Weighted, state: State, recipe: Recipe
) -> tuple[jax.Array, State]:
    """Return the value of an `Objective`, and the training state with the objective's next state in it."""
    (batch, weights), classification = training, recipe.structure.classification
    loss = functools.partial(losses.per_row, target=batch.target, classification=classification, loss=recipe.loss)
    target = losses.typed_target(batch.target, for_loss, classification)
    weights = jnp.ones(len(target)) if weights is None else weights
    forward = Forward(for_loss, target, batch.z, batch.y, weights, loss, layers, batch.inputs)
    result = recipe.regularizer(forward, state.objective)
    if not (isinstance(result, tuple) and len(result) == 2) or jnp.shape(result[0]):
        raise ValueError("an Objective must return one number and its next state, as in `return loss, state`")
    if (after := _shapes(result[1])) != (before := _shapes(state.objective)):
        raise ValueError(f"an Objective's state must keep the form that init gave it, {before}, but became {after}")
    return result[0], state._replace(objective=result[1])


def _total_loss(
    params: Any, state: State, training: Weighted, held_out: Weighted | None, recipe: Recipe
) -> tuple[jax.Array, tuple[Metrics, State]]:
    """Return the number to minimise, the metrics, and the state with its buffers and its constraint updated."""
    model, regularizer = models.merge(recipe.structure.graph, params, state.buffers), recipe.regularizer
    batch, weights = training
    layers, features = _outputs(model, batch.inputs, recipe)
    for_loss = layers["prediction"] if recipe.loss is None else models.loss_input(layers)
    state = state._replace(buffers=models.split(model)[2])
    if isinstance(regularizer, Objective):
        loss, state = _objective_loss(for_loss, layers, training, state, recipe)
        return loss, ({"loss": loss, "task_loss": loss, "penalty": jnp.zeros(())}, state)
    error = losses.mean(for_loss, batch.target, recipe.structure.classification, recipe.loss, weights)
    metrics = {}
    # These arrays hold the whole batch, however it is sharded, so the penalty is that of the whole batch too.
    if isinstance(regularizer, CirceConstraint):
        assert state.constraint is not None
        held_out_rows = None
        if held_out is not None:  # the buffers were read above, so these rows do not change the batch statistics
            rows, held_out_weights = held_out
            held_out_rows = _outputs(model, rows.inputs, recipe)[1], rows.z, rows.y, held_out_weights
        term, constraint = regularizer(
            features, state.constraint, z=batch.z, y=batch.y, weights=weights, held_out=held_out_rows
        )
        state, metrics = state._replace(constraint=constraint), {"dependence": constraint.dependence}
    else:
        term = jnp.zeros(()) if regularizer is None else regularizer(features, z=batch.z, y=batch.y)
        if term is None or jnp.shape(term):
            raise ValueError(f"a penalty must return one number, got {None if term is None else jax.typeof(term)}")
    loss = error + recipe.penalty_weight * term
    return loss, ({"loss": loss, "task_loss": error, "penalty": term, **metrics}, state)


@eqx.filter_jit
def train_steps(
    state: State, count: Array, sources: tuple[Source, Source | None], recipe: Recipe
) -> tuple[State, Metrics]:
    """Take `count` steps without leaving the device, and return the state and the steps' mean metrics.

    `sources` are the training rows and, if there are any, the held-out rows, which only the constraint reads.
    """
    structure, optimizer = recipe.structure, optax.with_extra_args_support(recipe.optimizer)
    size = structure.batch_size

    def one_step(_: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, means = carry
        key = jax.random.fold_in(jax.random.key(recipe.seed), state.step)
        training, held_out = (
            None if source is None else sharding.split_rows(weighted_sample(source, k, size), structure.mesh)
            for source, k in zip(sources, (key, jax.random.fold_in(key, _HELD_OUT_KEY)), strict=True)
        )
        assert training is not None
        objective = functools.partial(_total_loss, state=state, training=training, held_out=held_out, recipe=recipe)
        gradients, (metrics, state) = jax.grad(objective, has_aux=True)(state.params)
        for_line_search = {"value": metrics["loss"], "grad": gradients, "value_fn": lambda params: objective(params)[0]}
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power
            updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params, **for_line_search)
        params = optax.apply_updates(state.params, updates)
        if state.constraint is not None and state.extra_decay is not None:
            decay = adaptive_decay.next_decay(
                state.extra_decay, state.constraint.memorisation, recipe.schedule.peak, structure.classification
            )
            params = adaptive_decay.shrunk(params, updates, decay * recipe.schedule(state.step))
            state, metrics = state._replace(extra_decay=decay), {**metrics, "extra_decay": decay}
        state = state._replace(step=state.step + 1, params=params, optimizer=optimizer_state)
        return state, {name: means[name] + metrics[name] / count.astype(float) for name in means}

    optional = {"dependence": state.constraint, "extra_decay": state.extra_decay}
    names = ["loss", "task_loss", "penalty", *(name for name, part in optional.items() if part is not None)]
    result = jax.lax.fori_loop(0, count, one_step, (state, dict.fromkeys(names, jnp.zeros(()))))
    return jax.lax.with_sharding_constraint(result, jax.NamedSharding(structure.mesh, jax.P()))


def trained_model(graph: Any, state: State) -> nnx.Module:
    """Return the model on this process's first device, with dropout off and batch statistics frozen."""
    model = models.merge(graph, *jax.device_put(sharding.local((state.params, state.buffers))))
    model.eval()
    return model


def finished(graph: Any, state: State, objective: Objective, task: Any) -> State:
    """Return the state with the parameters that `objective.finish` leaves, placed as they were."""
    model = trained_model(graph, state)
    objective.finish(model, task)
    if _shapes(params := models.split(model)[1]) != _shapes(state.params):
        raise ValueError("an Objective's finish may change the parameters' values, but not their shapes or types")
    return state._replace(params=sharding.replicated(params, sharding.row_mesh()))
