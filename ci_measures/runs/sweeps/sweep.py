"""Plans and runs a grid of configs. Each run has its own folder, so an interrupted sweep can resume."""

import functools
import hashlib
import itertools
import logging
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from ml_collections import ConfigDict
from tqdm import tqdm

from ci_measures.records import outputs, run_folder
from ci_measures.runs.sweeps import executors, results
from ci_measures.system import overrides
from ci_measures.system.files import check_local

Grid = Mapping[str, Sequence[Any]]
Run = Callable[[ConfigDict, Path], Any]  # writes summary.json in the folder

_logger = logging.getLogger(__name__)
_RUN_NAME = re.compile(r"(.+-)?[0-9a-f]{6}")  # as `_folder_name` makes them


class Job(NamedTuple):
    """One run of a sweep: the fields that the grid sets, the whole config, and the run's folder."""

    changes: dict[str, Any]
    config: ConfigDict
    workdir: Path


def _folder_name(changes: Mapping[str, Any]) -> str:
    name = ",".join(f"{field.rpartition('.')[2]}={value}" for field, value in sorted(changes.items()))
    digest = hashlib.sha256(repr(sorted(changes.items())).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9=,.+-]', '_', name)[:120]}-{digest}".lstrip("-")


def _folder(named: Path, config: ConfigDict, begun: Mapping[Path, dict[str, Any]]) -> Path:
    """Return the run's folder. An existing run of the same config is reused, even under another folder name."""
    if named in begun:
        return named
    wanted = run_folder.comparable(config)
    return next((path for path, stored in begun.items() if stored == wanted), named)


def plan(
    config: ConfigDict,
    grids: Sequence[Grid],
    workdir: Path,
    check: Callable[[Any], object],
    defaults: ConfigDict | None = None,
) -> list[Job]:
    """Return a job for every combination within each grid. All are checked before any is run."""
    check_local(workdir)
    folders = [path.parent for path in sorted(workdir.resolve().glob("*/config.json"))]
    begun = {path: run_folder.stored_fields(path, defaults) for path in folders if _RUN_NAME.fullmatch(path.name)}
    jobs = {}
    for grid in grids:
        if empty := [field for field, values in grid.items() if not len(values)]:
            raise ValueError(f"the sweep over {empty[0]} has no values")
        for values in itertools.product(*grid.values()):
            changed = overrides.updated(config, dict(zip(grid, values, strict=True)))
            check(changed)
            changes = {field: changed[field] for field in grid}
            job = Job(changes, changed, _folder(workdir.resolve() / _folder_name(changes), changed, begun))
            run_folder.check_owner(job.workdir, changed, defaults)
            jobs[job.workdir] = job
    return list(jobs.values())


def _log(job: Job) -> Path:
    return job.workdir.with_name(job.workdir.name + ".log")


def _attempt(run: Run, job: Job) -> str:
    """Run the job, and return an empty string, or why it failed."""
    try:
        run(job.config, job.workdir)
    except Exception as error:  # whatever it was, the other runs go on
        with outputs.writing(job.workdir.parent, _log(job).name) as path:
            path.write_text(traceback.format_exc(), encoding="utf-8")
        return f"{type(error).__name__}: {error}"
    return ""


def _execute(run: Run, jobs: Sequence[Job], workers: int, slurm: Mapping[str, Any] | None) -> Iterator[str]:
    attempt = functools.partial(_attempt, run)
    if slurm is not None:
        return executors.on_slurm(attempt, jobs, jobs[0].workdir.parent / "slurm", slurm)
    return executors.in_workers(attempt, jobs, workers) if workers > 1 else map(attempt, jobs)


def stored_summary(job: Job) -> dict[str, Any]:
    return run_folder.read(job.workdir / "summary.json")


def execute(
    run: Run,
    jobs: Sequence[Job],
    *,
    workers: int = 1,
    slurm: Mapping[str, Any] | None = None,
    summary_of: Callable[[Job], dict[str, Any]] = stored_summary,
) -> pd.DataFrame:
    """Run the unfinished jobs, and return a row for every job: its settings, `status`, and its summary's figures."""
    pending = [job for job in jobs if not (job.workdir / "summary.json").exists()]
    errors = {}
    if pending:
        for job in pending:
            outputs.begin(job.workdir.parent)
            outputs.remove(job.workdir.parent, _log(job).name)
        done = len(jobs) - len(pending)
        bar = tqdm(_execute(run, pending, workers, slurm), total=len(jobs), initial=done, unit="run", disable=None)
        for number, (error, job) in enumerate(zip(bar, pending, strict=True), done + 1):
            errors[job.workdir] = error
            if bar.disable and not error:  # the output is redirected, and gets a line for each run
                _logger.info("Finished run %d of %d: %s", number, len(jobs), job.workdir.name)
            if error:
                hint = f" (traceback in {_log(job)})" if _log(job).exists() else ""
                tqdm.write(f"{job.workdir.name} failed: {error}{hint}")
    fields = list(dict.fromkeys(field for job in jobs for field in job.changes))
    rows = []
    task_figures: dict[str, None] = {}
    for job in jobs:
        error = errors.get(job.workdir, "")
        summary = {} if error else summary_of(job)
        figures = results.figures(summary)
        figures |= {"code_changed": True} if run_folder.code_warnings(job.workdir) else {}
        task_figures |= dict.fromkeys(summary.get("task_figures", ()))
        settings = {field: job.config.get(field) for field in fields}
        rows.append(
            {**figures, **settings, "status": "failed" if error else "ok", "error": error, "run": job.workdir.name}
        )
    table = pd.DataFrame(rows)
    table.attrs["task_figures"] = list(task_figures)
    return results.ordered(table, fields)
