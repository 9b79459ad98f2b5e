"""`train_and_evaluate`: from a config to a finished run folder."""

import contextlib
import dataclasses
import logging
import os
import urllib.parse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from ci_measures import __version__, _checks, plugins
from ci_measures._files import read_json
from ci_measures._optional import require
from ci_measures.datasets.batch import Rows
from ci_measures.tables.writing import write_csv
from ci_measures.training import (
    builtin_tasks,
    checkpoints,
    class_weights,
    copies,
    examples,
    loop,
    models,
    optimizers,
    regularizer,
    strength,
    unlabelled,
    user_data,
    warm_start,
)
from ci_measures.training.config import changed_fields, completed, default_config
from ci_measures.training.folder import Folder
from ci_measures.training.task import Task
from ci_measures.training.trained import Trained
from ci_measures.workflow import overrides, run_folder

_logger = logging.getLogger(__name__)
_TASKS = {
    "dsprites": builtin_tasks.dsprites,
    "fashion": builtin_tasks.fashion,
    "dominoes": builtin_tasks.dominoes,
    "edos": builtin_tasks.edos,
    "counterfactual": builtin_tasks.counterfactual,
    "table": user_data.table,
    "arrays": user_data.arrays,
}
FILE_TASKS = ("table", "arrays")
_FILE_FIELDS = (
    *("groups", "time", "split", "split_by", "test_values", "validation_values"),
    *("ood", "key_columns", "weights"),
)
_SIZES = ("holdout", "eval_size")
_TASK_SETTINGS = ("path", "data_dir", *_SIZES)  # that a user's function may name, and gets even at their defaults
_PARTS = {
    "task": "task.name",
    "loss": "task.loss",
    "model": "model.name",
    "optimizer": "optimizer.name",
    "regressor": "regularizer.regressor",
    **{f"kernel_{role}": f"regularizer.kernel_{role}" for role in "xyz"},
}
_LOSSES = ("auto", "squared", "classification")


def _references(config: Any) -> list[str]:
    return list(filter(plugins.is_reference, (config[field] for field in (*_PARTS.values(), "regularizer.name"))))


def _parts(config: Any, found: dict[str, str]) -> dict[str, str]:
    """What the config names, unless it is the default, over what was `found` in the objects."""
    defaults, has_penalty = default_config(), config.regularizer.name != "none"
    fields = {part: field for part, field in _PARTS.items() if has_penalty or not field.startswith("regularizer")}
    named = {part: config[field] for part, field in fields.items() if config[field] != defaults[field]}
    found = {part: name for part, name in found.items() if not any(key.startswith(part) for key in named)}
    return {"task": config.task.name, **named, **found}


def checked(config: Any) -> ConfigDict:
    """The whole config, once everything that it names has been found."""
    config = completed(config)
    for reference in _references(config):
        plugins.load(reference)
    for field, choices in {"task.name": _TASKS, "task.loss": _LOSSES}.items():
        if not plugins.is_reference(config[field]):
            _checks.one_of(field, config[field], [*choices, "FILE.py:name"])
    if config.task.kwargs and config.task.name in _TASKS:
        raise ValueError(f"task.kwargs is for a task of your own, and task.name is {config.task.name}")
    misplaced = [field for field in changed_fields(config.task, "task") if field in _FILE_FIELDS]
    if misplaced and config.task.name in _TASKS.keys() - FILE_TASKS:
        raise ValueError(f"task.{misplaced[0]} is for a table or arrays, and task.name is {config.task.name}")
    regularizer.find(config.regularizer)
    regularizer.settings(config.regularizer)
    optimizers.find(config.optimizer.name)
    return config


def _users_task(config: Any) -> Task:
    """Each `task` field that is set reaches the user's function or `make_task`, or else is refused."""
    found, kwargs = plugins.load(config.task.name), config.task.kwargs.to_dict()
    ours = ("name", "kwargs", "labelled", "class_weights", "loss" if plugins.is_reference(config.task.loss) else "")
    unused = {key: config.task[key] for key in changed_fields(config.task, "task") if key not in ours}
    if callable(found):
        offered = {"seed": config.seed, "config": config, **{key: config.task[key] for key in _TASK_SETTINGS}, **unused}
        if plugins.takes_any_keyword(found):
            kwargs = {"seed": config.seed, **unused, **kwargs}
        taken = plugins.parameters(found) | kwargs.keys()
        unused = {} if "config" in taken else {key: value for key, value in unused.items() if key not in taken}
        found = plugins.call(found, offered, kwargs)
    elif kwargs:
        unused["kwargs"] = kwargs
    sizes = () if isinstance(found, Task) else ("holdout",) if isinstance(found, tuple) else _SIZES
    if idle := [key for key in unused if key not in sizes]:
        raise ValueError(
            f"task.{idle[0]} would have no effect on {config.task.name}: leave it out, or give a function that takes it"
        )
    return found if isinstance(found, Task) else builtin_tasks.sized_by(config, found, description=config.task.name)


def _check_two_classes(task: Task) -> None:
    if task.classes != 2 or not np.array_equal(task.fit_rows.y[:, 0], task.fit_rows.target[:, 0]):
        raise ValueError("equal_opportunity needs a target of two classes, which must be the first column of Y")


def build_task(config: Any) -> Task:
    if config.task.name in FILE_TASKS:
        changed = changed_fields(config.task, "task")
        plugins.warn_unused(f"task.name={config.task.name}", [f"task.{key}" for key in _SIZES if key in changed])
    task = unlabelled.filled(_TASKS.get(config.task.name, _users_task)(config), config.seed, config.task.labelled)
    task = class_weights.applied(task, config.task.class_weights)
    if config.regularizer.criterion == "equal_opportunity":
        _check_two_classes(task)
    if plugins.is_reference(config.task.loss):
        return dataclasses.replace(task, loss=plugins.load(config.task.loss))
    return task


def data_name(config: Any) -> str:
    return " or ".join([config.task.path or config.task.name, *config.task.ood])


def as_begun(config: ConfigDict, workdir: Path) -> ConfigDict:
    """The config, with what its defaults stood for in the release that began the folder."""
    if not (workdir / "config.json").exists():
        return config
    stored = read_json(workdir / "config.json")
    changes: dict[str, Any] = {}
    if "tolerance" not in stored["regularizer"] and regularizer.variant(config.regularizer) == "constraint":
        # There was no constraint yet.
        changes |= {"regularizer.name": "normalized_circe", "regularizer.gamma": strength.CIRCE_GAMMA}
    if "weights" in stored["task"] or config.task.name not in FILE_TASKS or not (workdir / "model.json").exists():
        return overrides.updated(config, changes)
    record = run_folder.read(workdir / "model.json")
    changes |= {f"task.{field}": value for field, value in examples.as_released(config.task, record).items()}
    if "groups" not in stored["task"] and config.task.name == "table":
        inputs = [known["name"] for known in record["inputs"]]
        if examples.index_columns(inputs):  # an index was an input like any other
            changes["task.inputs"] = inputs
        changes["task.types"] += [f"{name}:number" for name in examples.zero_padded(config.task)]  # 01 was 1
    return overrides.updated(config, changes)


def task_as_begun(config: ConfigDict, workdir: Path) -> Task:
    """Return the task of a folder's run, read and split as in the release that began it."""
    is_older = (workdir / "config.json").exists() and "weights" not in read_json(workdir / "config.json")["task"]
    with copies.ignored() if is_older else contextlib.nullcontext():
        return build_task(as_begun(config, workdir))


def _write_tables(workdir: Path, trained: Trained, summary: dict[str, Any]) -> None:
    (workdir / "predictions").mkdir(exist_ok=True)
    for name, frame in trained.predictions().items():
        write_csv(frame, workdir / "predictions" / f"{urllib.parse.quote(name, safe=' ')}.csv")
    if summary["error_rates"]:
        write_csv(pd.DataFrame(summary["error_rates"]), workdir / "error_rates.csv")
    if gaps := summary["ci_test"]["gaps"]:
        ends = pd.DataFrame([gap["interval"] or (None, None) for gap in gaps], columns=["low", "high"])
        write_csv(pd.DataFrame(gaps).drop(columns="interval").join(ends), workdir / "gaps.csv")


def train_from(config: Any, task: Task, folder: Folder | None = None, **options: Any) -> Trained:
    """Build the model, the regularizer and the optimiser that a checked config names, and train on the task."""
    model = models.build(config.model.name, config.model.kwargs.to_dict(), task.input_shape, task.outputs, config.seed)
    if config.init_from and not (folder and checkpoints.steps(folder.path)):  # a begun run holds those weights itself
        warm_start.load(model, Path(config.init_from), task.record)
    trained = loop.train(
        task,
        model,
        regularizer.fit(config.regularizer, task),
        optimizers.build(config, changed_fields(config.optimizer, "optimizer")),
        gamma=config.regularizer.gamma,
        layer=config.regularizer.layer,
        adaptive_decay=config.optimizer.adaptive_decay,
        workdir=folder,
        **{key: config[key] for key in ("steps", "batch_size", "seed", "log_every", "checkpoint_every", "tensorboard")},
        **options,
    )
    trained.run["criterion"] = config.regularizer.criterion  # an unpenalised run is judged by it too
    return trained


def train_and_evaluate(
    config: Any, workdir: str | os.PathLike[str], *, progress: bool = True, callback: loop.Callback | None = None
) -> dict[str, Any]:
    """Build the arguments of `train` from a config, train or resume, and return the run's summary.

    Args:
      config: a `ConfigDict`, or nested dicts. Fields that it lacks take their defaults.
      workdir: the run's folder. If it is finished, its summary is returned.
      progress: whether to show a bar.
      callback: called with each new line of the curves, as in `train`.
    """
    config, workdir = checked(config), Path(workdir)
    run_folder.check_owner(workdir, config, default_config())
    if config.tensorboard:
        require("tensorboardX", extra="tensorboard")
    begun = as_begun(config, workdir)
    task = task_as_begun(config, workdir)
    folder = Folder(workdir, config, {**task.record, "code": plugins.digests(_references(config))}, data_name(config))
    folder.check()
    stale = run_folder.code_warnings(workdir)
    if (workdir / "summary.json").exists():
        summary = run_folder.read(workdir / "summary.json")
        return {**summary, "warnings": list(dict.fromkeys(summary["warnings"] + stale))} if stale else summary
    _logger.info("Training on %s, on %d %s device(s)", task.description, jax.device_count(), jax.default_backend())

    trained = train_from(begun, task, folder, progress=progress, callback=callback)
    is_writer = jax.process_index() == 0
    with folder.claimed():
        summary = trained.evaluate(workdir / "training.png" if is_writer else None, config.margin)
        summary = {"format_version": run_folder.FORMAT_VERSION, "penalty": config.regularizer.name, **summary}
        summary |= {"version": __version__, "input_sha256": task.record.get("input_sha256", {})}
        summary["parts"] = _parts(config, summary["parts"])
        summary["warnings"] += stale
        if config.init_from and isinstance(task.source, Rows):
            summary["warnings"] += warm_start.warnings(Path(config.init_from), config)
        if is_writer:
            _write_tables(workdir, trained, summary)
            run_folder.write(workdir / "summary.json", summary)  # last: it marks the run as finished
    return summary
