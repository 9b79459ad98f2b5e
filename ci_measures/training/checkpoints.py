"""Saves and loads Orbax checkpoints. The state is stored as a flat dict of arrays, named by their paths in it."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.experimental import multihost_utils
from orbax.checkpoint import v1 as ocp

from ci_measures.records import migrations
from ci_measures.system import sharding
from ci_measures.training.step import State, initial, trained_model

_logger = logging.getLogger(__name__)
_KEPT = 2  # so that one is left if the newest is damaged
_WRITTEN = {"_CHECKPOINT_METADATA", "commit_success.txt", "state"}  # what Orbax puts in a step's folder


class Unreadable(ValueError):
    """A checkpoint is damaged, or is not of this model."""


def _named(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="__"): leaf for path, leaf in leaves}


def _folder(workdir: Path) -> Path:
    return workdir.resolve() / "checkpoints"


def steps(workdir: Path) -> list[int]:
    """Return the steps whose checkpoints are complete, the latest first."""
    return sorted((int(path.name) for path in _folder(workdir).glob("*") if path.name.isdigit()), reverse=True)


def load(workdir: Path, step: int, like: State) -> State:
    """Return the parts of one step's state that `like` has, placed on the same devices."""
    leaves = _named(like)
    shapes = {k: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=v.sharding) for k, v in leaves.items()}
    path, context = _folder(workdir) / str(step), ocp.Context()
    context.pytree.loading.partial_load = True  # a prediction needs no optimiser or multipliers
    try:
        with context:
            names = migrations.checkpoint_names(leaves, ocp.metadata(path).metadata)
            loaded = ocp.load(path, {stored: shapes[name] for name, stored in names.items()})
    except Exception as error:  # Orbax and TensorStore raise many types, some of them bare
        raise Unreadable(f"the checkpoint {path} is damaged, or is of another model ({error!s:.200})") from error
    leaves |= {name: loaded[stored] for name, stored in names.items()}
    return jax.tree.unflatten(jax.tree.structure(like), leaves.values())


def final_model(workdir: Path, last_step: int, model: nnx.Module) -> nnx.Module:
    """Return a copy of `model` with the weights and batch statistics that a finished run ended with."""
    remedy = f"To train it again, delete {workdir / 'summary.json'} and repeat the run's command"
    if last_step not in steps(workdir):
        raise ValueError(f"{workdir} has lost its last checkpoint, that of step {last_step}. {remedy}")
    graph, like = initial(model)
    try:
        return trained_model(graph, load(workdir, last_step, sharding.replicated(like, sharding.row_mesh())))
    except Unreadable as error:
        raise ValueError(f"{error}. {remedy}") from error


def resume(workdir: Path, like: State) -> State | None:
    """Return the latest state that can be read, and then set aside any later checkpoints, which are damaged."""
    failures: dict[int, Unreadable] = {}
    for step in steps(workdir):
        try:
            state = load(workdir, step, like)
        except Unreadable as error:
            failures[step] = error
            continue
        multihost_utils.sync_global_devices("checkpoint read")
        if jax.process_index() == 0:
            for damaged in failures:
                aside = Path(tempfile.mkdtemp(prefix="damaged-checkpoint-", dir=workdir), str(damaged))
                (_folder(workdir) / str(damaged)).rename(aside)
                _logger.warning("Warning: the checkpoint of step %d is damaged, and was moved to %s", damaged, aside)
        multihost_utils.sync_global_devices("damaged checkpoints moved")
        return state
    if failures:
        raise Unreadable(f"{failures[max(failures)]}. No earlier one can be read: choose another --workdir")
    return None


class _Preserved(NamedTuple):
    """Orbax's preservation policy: keep the latest checkpoints, and any in whose folder a user has put a file."""

    folder: Path

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        latest = sorted(checkpoint.step for checkpoint in checkpoints)[-_KEPT:]
        return [
            saved.step in latest or any(path.name not in _WRITTEN for path in self.folder.glob(f"{saved.step}/*"))
            for saved in checkpoints
        ]


@contextlib.contextmanager
def writer(workdir: Path) -> Iterator[Callable[[int, State], object]]:
    """Yield a function that saves the state of a step."""
    policy = _Preserved(_folder(workdir))
    with ocp.training.Checkpointer(_folder(workdir), preservation_policy=policy, cleanup_tmp_directories=True) as saved:
        # The state is replicated, and Orbax writes NumPy's arrays in half the time of JAX's.
        yield lambda step, state: saved.save(step, sharding.local(_named(state)), force=True)
