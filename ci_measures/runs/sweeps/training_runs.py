"""What a sweep of training runs needs beyond a grid: a check of its data, and unpenalised runs to compare with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ci_measures.data.tasks.task import Task
from ci_measures.runs import as_begun, configured_task, run_folder, training_run
from ci_measures.runs.config import default_config
from ci_measures.runs.sweeps import sweep
from ci_measures.runs.sweeps.sweep import Job
from ci_measures.training.folder import check_data
from ci_measures.training.scoring import evaluation


def _task(config: ConfigDict, workdir: Path) -> Task:
    with as_begun.splitting(config, workdir):
        return configured_task.build_task(as_begun.config(config, workdir))


def check_unchanged_data(jobs: Sequence[Job]) -> None:
    """Refuse the sweep, before anything runs, if a run of it was begun on other data."""
    records: dict[str, dict[str, Any]] = {}
    for _, config, workdir in jobs:
        if (workdir / "model.json").exists() and "data_sha256" in run_folder.read(workdir / "model.json"):
            # A file is read once for each split, but a user's function may look at the whole config.
            is_file = config.task.name in configured_task.FILE_TASKS
            settings = (config.task, config.seed, config.regularizer.criterion) if is_file else config
            key = repr((settings, sorted(as_begun.missing_fields(config, workdir))))
            records[key] = records.get(key) or _task(config, workdir).record
            check_data(workdir, records[key], configured_task.data_name(config.task))


def summary_of(job: Job) -> dict[str, Any]:
    """Return a finished run's summary, with the best constant's figures if an earlier release stored none."""
    summary = sweep.stored_summary(job)
    if "validation_constant_mse" in summary:
        return summary
    task = _task(job.config, job.workdir)
    constants = {f"{n}_{key}": value for n in task.splits for key, value in evaluation.constants(task, n).items()}
    return summary | constants


def is_unpenalised(job: Job) -> bool:
    return job.config.regularizer.name == "none" or job.config.regularizer.gamma == 0


def missing_baselines(jobs: Sequence[Job], workdir: Path) -> list[Job]:
    """If the regularizer is swept, return an unpenalised run for each setting of the other fields that has none."""
    swept = dict.fromkeys(field for job in jobs for field in job.changes)
    others = [field for field in swept if not field.startswith("regularizer.")]
    alike: dict[str, list[Job]] = {}
    for job in jobs if len(others) < len(swept) else ():
        alike.setdefault(repr([job.config.get(field) for field in others]), []).append(job)
    baselines = []
    for first in (group[0] for group in alike.values() if not any(map(is_unpenalised, group))):
        has_weight = first.config.regularizer.gamma is not None  # at weight 0, it shares the others' compilation
        off = {"regularizer.gamma": 0} if has_weight else {"regularizer.name": "none", "regularizer.tolerance": 0}
        grid = {field: [value] for field, value in (first.changes | off).items()}
        baselines += sweep.plan(first.config, [grid], workdir, training_run.checked, default_config())
    return baselines
