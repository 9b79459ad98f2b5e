"""`train_and_evaluate`, which takes a config to a finished run folder."""

import contextlib
import logging
import os
import urllib.parse
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from ml_collections import ConfigDict

from ci_measures import __version__
from ci_measures.data.tables import writing
from ci_measures.data.tasks.task import Task
from ci_measures.datasets.batch import Rows
from ci_measures.records import migrations, outputs, run_folder
from ci_measures.runs import configured_task, regularizer, warm_start
from ci_measures.runs.config import changed_fields, completed, default_config
from ci_measures.runs.configured_task import build_task
from ci_measures.system import plugins
from ci_measures.system.optional import require
from ci_measures.training import checkpoints, loop, models, optimizers
from ci_measures.training.folder import Folder
from ci_measures.training.trained import Trained

_logger = logging.getLogger(__name__)
_PARTS = {
    "task": "task.name",
    "loss": "task.loss",
    "model": "model.name",
    "optimizer": "optimizer.name",
    "regressor": "regularizer.regressor",
    **{f"kernel_{role}": f"regularizer.kernel_{role}" for role in "xyz"},
}


def _references(config: Any) -> list[str]:
    """Return the config's references to the user's own code, such as "file.py:Name"."""
    return list(filter(plugins.is_reference, (config[field] for field in (*_PARTS.values(), "regularizer.name"))))


def _parts(config: Any, found: dict[str, str]) -> dict[str, str]:
    """Return the names of the parts that are not the defaults: the config's, or else those `found` in the objects."""
    defaults, has_penalty = default_config(), config.regularizer.name != "none"
    fields = {part: field for part, field in _PARTS.items() if has_penalty or not field.startswith("regularizer")}
    named = {part: config[field] for part, field in fields.items() if config[field] != defaults[field]}
    found = {part: name for part, name in found.items() if not any(key.startswith(part) for key in named)}
    return {"task": config.task.name, **named, **found}


def checked(config: Any) -> ConfigDict:
    """Return the completed config, after checking that everything it names can be found."""
    config = completed(config)
    for reference in _references(config):
        plugins.load(reference)
    configured_task.check(config.task)
    regularizer.find(config.regularizer)
    regularizer.settings(config.regularizer)
    optimizers.find(config.optimizer.name)
    return config


def _write_tables(workdir: Path, trained: Trained, summary: dict[str, Any]) -> list[str]:
    """Write the run's tables, and return any warnings."""
    tables = {f"predictions/{urllib.parse.quote(name, safe=' ')}.csv": t for name, t in trained.predictions().items()}
    if summary["error_rates"]:
        tables["error_rates.csv"] = pd.DataFrame(summary["error_rates"])
    if gaps := summary["ci_test"]["gaps"]:
        ends = pd.DataFrame([gap["interval"] or (None, None) for gap in gaps], columns=["low", "high"])
        tables["gaps.csv"] = pd.DataFrame(gaps).drop(columns="interval").join(ends)
    warnings = []
    for name, table in tables.items():
        with outputs.writing(workdir, name) as path:
            warnings += writing.write_table(table, path, name)
    return warnings


def _optimizer(section: Any, steps: int) -> Any:
    numbers = {field: section[field] for field in ("learning_rate", "weight_decay", "warmup_steps")}
    changed = changed_fields(section, "optimizer")
    return optimizers.build(section.name, section.kwargs.to_dict(), steps=steps, changed=changed, **numbers)


def train_from(config: Any, task: Task, folder: Folder | None = None, **options: Any) -> Trained:
    """Return the result of training on the task, with the model, regularizer and optimiser of a checked config."""
    model = models.build(config.model.name, config.model.kwargs.to_dict(), task.input_shape, task.outputs, config.seed)
    if config.init_from and not (folder and checkpoints.steps(folder.path)):  # a checkpoint already has its own weights
        warm_start.load(model, Path(config.init_from), task.record)
    trained = loop.train(
        task,
        model,
        regularizer.fit(config.regularizer, task),
        _optimizer(config.optimizer, config.steps),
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
    with migrations.as_begun(config, workdir) as begun:
        task = build_task(begun)
    record = {**task.record, "code": plugins.digests(_references(config))}
    folder = Folder(workdir, config, record, configured_task.data_name(config.task))
    folder.check()
    code_warnings = run_folder.code_warnings(workdir)
    if (workdir / "summary.json").exists():
        summary = migrations.summary(run_folder.read(workdir / "summary.json"))
        return {**summary, "warnings": list(dict.fromkeys(summary["warnings"] + code_warnings))}
    _logger.info("Training on %s, on %d %s device(s)", task.description, jax.device_count(), jax.default_backend())

    trained = train_from(begun, task, folder, progress=progress, callback=callback)
    is_writer = jax.process_index() == 0
    with folder.claimed():
        with outputs.writing(workdir, "training.png") if is_writer else contextlib.nullcontext() as plot:
            summary = trained.evaluate(plot, config.margin)
        summary = {"format_version": run_folder.FORMAT_VERSION, "penalty": config.regularizer.name, **summary}
        summary |= {"version": __version__, "input_sha256": task.record.get("input_sha256", {})}
        summary["parts"] = _parts(config, summary["parts"])
        summary["warnings"] += code_warnings
        if config.init_from and isinstance(task.source, Rows):
            summary["warnings"] += warm_start.warnings(
                Path(config.init_from), config.task.name, config.task.path, config.seed
            )
        if is_writer:
            summary["warnings"] += _write_tables(workdir, trained, summary)
            run_folder.write(workdir / "summary.json", summary)  # last: it marks the run as finished
    return summary
