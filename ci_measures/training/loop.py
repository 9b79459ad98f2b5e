"""`train`, and the loop around the compiled step, which logs, saves checkpoints and resumes."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from ml_collections import ConfigDict
from tqdm import tqdm

from ci_measures.core import checks
from ci_measures.core.arrays import as_rows
from ci_measures.data.tasks import stream, tracing
from ci_measures.data.tasks.task import Task, check_batch
from ci_measures.datasets.batch import Rows
from ci_measures.kernels import validity
from ci_measures.penalties import CirceConstraint, NormalizedCirce, Objective
from ci_measures.penalties.base import unit_scaled
from ci_measures.penalties.padding import MIN_BATCH_ROWS
from ci_measures.system import devices, sharding
from ci_measures.training import checkpoints, description, metrics, optimizers, step
from ci_measures.training.folder import Folder
from ci_measures.training.trained import Trained

Advance: TypeAlias = Callable[[step.State, int, int], tuple[step.State, step.Metrics]]  # (state, steps done, count)
Callback: TypeAlias = Callable[[dict[str, float]], object]

_logger = logging.getLogger(__name__)
_KERNEL_TRIAL_ROWS = 64  # at least as many as `validity.check` reads
_NOT_FINITE = (
    "the loss or its gradient became non-finite between steps {start} and {stop}{kept}. Try a smaller {remedy}. In "
    "your own loss, penalty, kernel or model, look for a NaN gradient: sqrt, log and norm have one at 0, even in the "
    "branch of a jnp.where that is not taken"
)


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _on_mesh(tree: Any, mesh: Any) -> Any:
    arrays, rest = eqx.partition(tree, eqx.is_array)
    return eqx.combine(sharding.replicated(arrays, mesh), rest)


def _weighted(source: Any, weights: np.ndarray | None) -> Any:
    """Return the source with the rows' weights, if there are any, scaled to a mean of 1."""
    if weights is None or source is None:
        return source
    return Rows(source.rows, (weights / weights.mean()).astype(jax.dtypes.canonicalize_dtype(float)))


def _stepper(task: Task, model: nnx.Module, sources: tuple[Any, Any], recipe: step.Recipe) -> Advance:
    """Return the function that takes steps. It takes them all in one call, unless a stream must feed each batch."""
    mesh, seed, size = recipe.structure.mesh, int(recipe.seed), recipe.structure.batch_size
    sources, recipe = _on_mesh((sources, recipe), mesh)
    on_device = [source for source in sources if not isinstance(source, stream.Stream)]
    take_steps = tracing.for_one_run(
        step.train_steps, model, on_device, recipe.regularizer, recipe.loss, recipe.optimizer
    )

    def feed(source: Any, steps: slice) -> Iterator[Any]:
        if not isinstance(source, stream.Stream):
            yield from itertools.repeat(source, steps.stop - steps.start)
            return
        for number, batch in enumerate(stream.batches(source, seed, size, steps), steps.start):
            check_batch(f"the batch of step {number}", batch, task.splits["test"], task.classes)
            yield _on_mesh(Rows(batch), mesh)

    def advance(state: step.State, done: int, count: int) -> tuple[step.State, step.Metrics]:
        if not any(isinstance(source, stream.Stream) for source in sources):
            state, means = take_steps(state, np.int32(count), sources, recipe)
            return state, sharding.local(means)
        lines = []
        for fed in zip(*(feed(source, slice(done, done + count)) for source in sources), strict=True):
            state, line = take_steps(state, np.int32(1), fed, recipe)
            lines.append(line)
        return state, jax.tree.map(lambda *values: np.mean(values), *sharding.local(lines))

    return advance


def _check_feature_kernels(task: Task, state: step.State, recipe: step.Recipe) -> None:
    """Check a user's kernel on real features. Within a step it sees only traced rows, which cannot be checked."""
    kernels = getattr(recipe.regularizer, "kernels_x", getattr(recipe.regularizer, "kernel_x", None))
    if validity.has_users_kernel(kernels):
        inputs = jnp.asarray(task.splits["test"].inputs[:_KERNEL_TRIAL_ROWS])
        features = as_rows(step.outputs(state, inputs, recipe)[1], np)
        validity.check(kernels, unit_scaled(features) if isinstance(recipe.regularizer, NormalizedCirce) else features)


def set_up(
    task: Task,
    model: nnx.Module,
    regularizer: Any,
    optimizer: Any,
    *,
    steps: int,
    batch_size: int,
    weight: float = 1.0,
    layer: str = "prediction",
    seed: int = 0,
    adaptive_decay: bool = True,
) -> tuple[Any, step.State, Advance]:
    """Return the model's graph, its first state, and the function that takes steps, all placed on the mesh."""
    graph, state = step.initial(model)
    structure = step.Structure(graph, batch_size, bool(task.classes), layer, sharding.row_mesh())
    schedule = optimizer.schedule if isinstance(optimizer, optimizers.AdamW) else optimizers.Schedule.over(steps)
    recipe = step.Recipe(structure, regularizer, np.float32(weight), task.loss, optimizer, schedule, np.int32(seed))
    inputs = task.splits["test"].inputs[:MIN_BATCH_ROWS]
    prediction, features = jax.eval_shape(functools.partial(step.outputs, recipe=recipe), state, inputs)
    if prediction.shape[1] != task.outputs:
        wanted = "a logit for each class" if task.classes else "one for each of the target's"
        raise ValueError(
            f"the model predicts {prediction.shape[1]} columns, but the task needs {task.outputs}: {wanted}. If your "
            'own loss needs other outputs, have the model return {"prediction": ..., "for_loss": ...}'
        )
    _check_feature_kernels(task, state, recipe)
    state, held_out = state._replace(optimizer=optimizer.init(state.params)), None
    if isinstance(regularizer, CirceConstraint):
        state, held_out = state._replace(constraint=regularizer.init(features)), task.unseen
    if held_out is not None and adaptive_decay:
        state = state._replace(extra_decay=jnp.zeros(()))
    if isinstance(regularizer, Objective):
        state = state._replace(objective=regularizer.init(step.trained_model(graph, state)))
    sources = _weighted(task.source, task.weights("train")), _weighted(held_out, task.weights("validation"))
    return graph, sharding.replicated(state, structure.mesh), _stepper(task, model, sources, recipe)


@dataclasses.dataclass(frozen=True)
class _LoopOptions:
    steps: int
    log_every: int
    checkpoint_every: int
    tensorboard: bool
    progress: bool
    callback: Callback | None

    def next_count(self, done: int) -> int:
        """Return how many steps to take before the next line of the curves, checkpoint or end."""
        return min(*(every - done % every for every in (self.log_every, self.checkpoint_every)), self.steps - done)


def _run(
    state: step.State,
    advance: Advance,
    finish: Callable[[step.State], step.State],
    options: _LoopOptions,
    workdir: Path | None,
) -> tuple[step.State, metrics.Curves]:
    """Train from the latest checkpoint, if there is one, and return the last state and the curves."""
    is_writer, save, log, curves = jax.process_index() == 0, None, None, []
    with contextlib.ExitStack() as stack:
        done = last_saved = 0
        if workdir is not None:
            restored = checkpoints.resume(workdir, state)
            save = stack.enter_context(checkpoints.writer(workdir))
            if restored is None:
                save(0, state)
            else:
                state = restored
                done = last_saved = int(sharding.local(state.step))
                _logger.warning("Resuming %s from step %d of %d", workdir, done, options.steps)
            curves = [line for line in metrics.read(workdir) if line["step"] <= done]
            log = stack.enter_context(metrics.writer(workdir, curves, done, options.tensorboard)) if is_writer else None
        shows_bar = options.progress and is_writer  # and then, with `disable=None`, only on a terminal
        bar = tqdm(total=options.steps, initial=done, unit="step", disable=None if shows_bar else True)
        stack.enter_context(bar)
        has_stop_request = stack.enter_context(devices.stop_requests())
        while count := options.next_count(done):
            state, means = advance(state, done, count)
            line = {name: float(value) for name, value in means.items()}
            if not (np.isfinite(list(line.values())).all() and sharding.local(_all_finite(state.params))):
                kept = "" if save is None else f"; the checkpoint of step {last_saved} is kept"
                remedy = "learning rate" if state.constraint is not None else "learning rate or gamma"
                raise FloatingPointError(_NOT_FINITE.format(start=done, stop=done + count, kept=kept, remedy=remedy))
            done += count
            if done == options.steps:
                state = finish(state)  # before the last checkpoint, from which predictions are made
            curves.append({"step": done, **line})
            if log is not None:
                log(curves[-1])
            bar.set_postfix(line, refresh=False)
            bar.update(count)
            is_stopping = has_stop_request()
            if save is not None and (done % options.checkpoint_every == 0 or done == options.steps or is_stopping):
                save(done, state)
                last_saved = done
            if options.callback is not None and is_writer:
                options.callback(dict(curves[-1]))
            if is_stopping:
                raise InterruptedError(f"stopped by SIGTERM after step {done}")
    return state, curves


def _check_parts(task: Any, model: Any, regularizer: Any, optimizer: Any) -> None:
    is_fitted = regularizer is None or (callable(regularizer) and not isinstance(regularizer, type))
    for name, value, is_right, wanted in (
        ("task", task, isinstance(task, Task), "come from make_task"),
        ("model", model, isinstance(model, nnx.Module), "be a Flax NNX module"),
        ("regularizer", regularizer, is_fitted, "be a fitted constraint or penalty, an Objective, or None"),
        ("optimizer", optimizer, optimizers.is_optimizer(optimizer), "be an Optax optimiser"),
    ):
        if not is_right:
            raise ValueError(f"{name} must {wanted}, got {value if isinstance(value, type) else type(value)}")
    if task.weights("train") is not None and not isinstance(regularizer, CirceConstraint | Objective | None):
        raise ValueError("a penalty cannot weigh rows: use the constraint or a baseline, or leave the weights out")


def train(
    task: Any,
    model: Any,
    regularizer: Any,
    optimizer: Any,
    *,
    steps: int,
    batch_size: int = 256,
    gamma: float | None = None,
    layer: str = "prediction",
    seed: int = 0,
    adaptive_decay: bool = True,
    workdir: str | os.PathLike[str] | Folder | None = None,
    log_every: int = 25,
    checkpoint_every: int = 100,
    tensorboard: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
) -> Trained:
    """Return the model trained on all devices, under a constraint, with a penalty, or on an objective.

    Args:
      task: from `make_task`.
      model: a Flax NNX module that returns the prediction, or a dict of "prediction" and named layers. It is
        not changed. To go on from another run's weights, give its `Trained.model`, after `model.train()` if it has
        dropout or batch statistics.
      regularizer: a fitted `CirceConstraint`, `Penalty` or `Objective`, a function `(features, *, z, y)`, or None.
        Fit it on `task.fit_rows`.
      optimizer: from Optax.
      steps: batches to train on.
      batch_size: rows in each, over all devices.
      gamma: a penalty's weight, as one number: by default the method's own, as in a config. `NormalizedCirce`'s is
        multiplied by the loss of the best constant prediction.
      layer: the output that should not depend on Z.
      seed: of the batches.
      adaptive_decay: under the constraint, add weight decay while the model memorises its rows. It fades to 0 over
        the run.
      workdir: a folder for checkpoints and curves, from which the same call resumes. A call with other data or other
        settings is refused. A changed model, penalty or optimiser cannot be detected, so give that a new folder.
      log_every: steps between lines of the curves.
      checkpoint_every: steps between checkpoints.
      tensorboard: whether `workdir` gets TensorBoard's files too.
      progress: whether to show a bar, if the output is a terminal.
      callback: called in process 0 with each new line of the curves, a dict of `step` and the figures.
    """
    _check_parts(task, model, regularizer, optimizer)
    for name, value in {"steps": steps, "log_every": log_every, "checkpoint_every": checkpoint_every}.items():
        checks.count(name, value)
    checks.count("batch_size", batch_size, MIN_BATCH_ROWS)
    settings: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "layer": layer, "seed": seed}
    settings["adaptive_decay"] = adaptive_decay
    run = description.describe(regularizer, gamma, task)
    if workdir is None or isinstance(workdir, Folder):
        folder = workdir
    else:
        identity = {**settings, **{key: run[key] for key in ("method", "gamma", "tolerance", "criterion")}}
        folder = Folder(Path(workdir), ConfigDict(identity), task.encodings)
    if folder is not None:
        folder.check()
    if isinstance(regularizer, CirceConstraint):
        regularizer = regularizer if folder is None else folder.constraint(regularizer)
        regularizer = multihost_utils.broadcast_one_to_all(regularizer) if jax.process_count() > 1 else regularizer

    weight = 1.0 if run["gamma"] is None else run["gamma"] * run["gamma_unit"]
    graph, state, advance = set_up(task, model, regularizer, optimizer, weight=weight, **settings)
    advance(state, 0, 1)  # a trial step, so that a mistake in the user's code raises before a folder is made
    options = _LoopOptions(steps, log_every, checkpoint_every, tensorboard, progress, callback)

    def finish(last: step.State) -> step.State:
        return step.finished(graph, last, regularizer, task) if isinstance(regularizer, Objective) else last

    with contextlib.nullcontext() if folder is None else folder.claimed(regularizer):
        state, curves = _run(state, advance, finish, options, None if folder is None else folder.path)
    run |= {"steps": steps, "parts": description.own_parts(regularizer, task)}
    return Trained(step.trained_model(graph, state), curves, task, run, seed)
