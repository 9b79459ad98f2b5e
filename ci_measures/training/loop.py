"""`train_and_evaluate`: from a config to a finished run folder."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from ml_collections import ConfigDict
from tqdm import tqdm

from ci_measures import sharding
from ci_measures._files import read_json
from ci_measures._optional import require
from ci_measures.penalties import CirceConstraint
from ci_measures.training import checkpoints, evaluation, metrics, models, regularizer, report, step, tasks, user_data
from ci_measures.training.config import DEFAULT_GAMMA, check, default_config
from ci_measures.workflow import overrides, run_folder

Advance = Callable[[step.State, int], tuple[step.State, dict[str, jax.Array]]]

_logger = logging.getLogger(__name__)
_CONSTRAINT_FILE = "constraint.npz"
_TASKS = {
    "dsprites": tasks.dsprites,
    "fashion": tasks.fashion,
    "counterfactual": tasks.counterfactual,
    "table": user_data.table,
    "arrays": user_data.arrays,
}


def completed(config: Any) -> ConfigDict:
    """The defaults with `config`'s fields laid over them, checked."""
    config = overrides.updated(default_config(), dict(overrides.flatten(config)))
    check(config)
    return config


def numbers_of(config: Any, strength: float) -> step.Numbers:
    optimizer = config.optimizer
    reals = config.steps, strength, optimizer.learning_rate, optimizer.weight_decay, optimizer.warmup_steps
    return step.Numbers(np.int32(config.seed), *np.array(reals, np.float32))


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def _as_begun(config: ConfigDict, workdir: Path) -> ConfigDict:
    """A folder from before the constraint has no tolerance, and its missing γ stood for the penalty's default."""
    stored = workdir / "config.json"
    if not (stored.exists() and regularizer.is_constraint(config.regularizer)):
        return config
    if "tolerance" in read_json(stored)["regularizer"]:
        return config
    if config.regularizer.tolerance:
        raise ValueError(f"{workdir} was begun with a penalty, which has no tolerance; choose another --workdir")
    return overrides.updated(config, {"regularizer.gamma": DEFAULT_GAMMA["circe"]})


def _fitted(config: Any, task: tasks.Task, workdir: Path) -> step.Regularizer:
    """Multipliers belong to one fit's principal components, which another machine might turn or flip."""
    path = workdir / _CONSTRAINT_FILE
    fitted = CirceConstraint.load(path) if path.exists() else regularizer.fit(config.regularizer, task)
    if isinstance(fitted, CirceConstraint) and jax.process_count() > 1:
        return multihost_utils.broadcast_one_to_all(fitted)
    return fitted


def set_up(config: Any, task: tasks.Task, fitted: step.Regularizer) -> tuple[Any, step.State, Advance]:
    """The model's graph, its first state, and the function that takes steps, all placed on the mesh."""
    numbers, mesh = numbers_of(config, regularizer.strength(config.regularizer, task)), sharding.row_mesh()
    model = models.build(config.model.name, config.model.kwargs.to_dict(), task.input_shape, task.outputs, config.seed)
    graph, state = step.initial(model, numbers)
    structure = step.Structure(graph, config.batch_size, bool(task.classes), config.regularizer.layer, mesh)
    unseen = None
    if isinstance(fitted, CirceConstraint):
        state, unseen = step.with_constraint(state, fitted, task.splits["test"].inputs[:4], structure), task.unseen
    if unseen is not None and config.optimizer.adaptive_decay:
        state = state._replace(extra_decay=jnp.zeros(()))
    state, *constants = sharding.replicated((state, (task.source, unseen), fitted, numbers), mesh)
    step.advance.trace(state, np.int32(1), *constants, structure)  # finds a bad layer or shape at once
    return graph, state, lambda state, count: step.advance(state, np.int32(count), *constants, structure)


def _train(config: Any, workdir: Path, state: step.State, advance: Advance, progress: bool) -> step.State:
    """Go on from the latest checkpoint, if there is one. The host is consulted once per logged line."""
    is_writer = jax.process_index() == 0
    with checkpoints.opened(workdir, writing=True) as saved, contextlib.ExitStack() as stack:
        restored = saved.restore(state)
        if restored is None:
            saved.save(0, state)
        state = state if restored is None else restored
        done = last_saved = int(sharding.local(state.step))
        if done:
            _logger.info("Resuming from step %d", done)
        log = stack.enter_context(metrics.writer(workdir, done, config.tensorboard)) if is_writer else None
        bar = stack.enter_context(
            tqdm(total=config.steps, initial=done, unit="step", disable=not (progress and is_writer))
        )
        while done < config.steps:
            count = min(
                *(every - done % every for every in (config.log_every, config.checkpoint_every)), config.steps - done
            )
            state, means = advance(state, count)
            if not sharding.local(_all_finite((means, state.params))):
                raise FloatingPointError(
                    f"the loss became non-finite between steps {done} and {done + count}; the checkpoint of step "
                    f"{last_saved} is kept. Try a smaller optimizer.learning_rate"
                    + " or regularizer.gamma"
                    * (state.constraint is None)
                )
            done += count
            line = {name: float(value) for name, value in sharding.local(means).items()}
            if log is not None:
                log({"step": done, **line})
            bar.set_postfix(line, refresh=False)
            bar.update(count)
            if done % config.checkpoint_every == 0 or done == config.steps:
                saved.save(done, state)
                last_saved = done
    return state


def train_and_evaluate(config: Any, workdir: str | os.PathLike[str], *, progress: bool = True) -> dict[str, Any]:
    """Train, or resume, and return the run's summary. Fields that `config` lacks take their defaults."""
    config, workdir = completed(config), Path(workdir)
    run_folder.check_owner(workdir, config)
    if config.tensorboard:
        require("tensorboardX", extra="tensorboard")
    task = _TASKS[config.task.name](config)
    record = {"input_shape": list(task.input_shape), "outputs": task.outputs, **task.encodings}
    if (workdir / "model.json").exists():
        if run_folder.read(workdir / "model.json").get("data_sha256") != record.get("data_sha256"):
            raise ValueError(f"{workdir} was trained on other contents of {config.task.path}; choose another --workdir")
        if (workdir / "summary.json").exists():
            return run_folder.read(workdir / "summary.json")
    _logger.info("Training on %s, on %d %s device(s)", task.description, jax.device_count(), jax.default_backend())

    begun = _as_begun(config, workdir)
    fitted = _fitted(begun, task, workdir)
    graph, state, advance = set_up(begun, task, fitted)

    is_writer = jax.process_index() == 0
    multihost_utils.sync_global_devices("folder checked")
    with run_folder.claimed(workdir, config) if is_writer else contextlib.nullcontext():
        if is_writer:
            run_folder.write(workdir / "model.json", record)
            if isinstance(fitted, CirceConstraint):
                fitted.save(workdir / _CONSTRAINT_FILE)
        multihost_utils.sync_global_devices("folder claimed")
        state = _train(config, workdir, state, advance, progress)
        scores, predictions = evaluation.score(task, step.predictor(graph, state), config.seed)
        run = {
            "method": regularizer.method(begun.regularizer),
            "penalty": config.regularizer.name,
            "gamma": regularizer.gamma(begun.regularizer),
            "tolerance": None if state.constraint is None else config.regularizer.tolerance,
            "steps": config.steps,
        }
        summary = {"format_version": run_folder.FORMAT_VERSION, "data": task.description, **run, **scores}
        multihost_utils.sync_global_devices("curves written")
        curves = metrics.read(workdir)
        summary["warnings"] = report.warnings(summary, task, predictions["test"], curves)
        if is_writer:
            report.plot(workdir / "training.png", task, predictions, curves)
            run_folder.write(workdir / "summary.json", summary)  # last: it marks the run as finished
    return summary
