"""Runs a sweep of training runs. It adds unpenalised runs to compare with, chooses settings, and writes tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from ml_collections import ConfigDict

from ci_measures.data.tables.writing import write_table
from ci_measures.data.tasks.file_spec import FILE_TASKS
from ci_measures.data.tasks.task import Task
from ci_measures.records import migrations, outputs, run_folder
from ci_measures.runs import configured_task, training_run
from ci_measures.runs.config import default_config
from ci_measures.runs.sweeps import choice, paper_tables, results, sweep, tradeoff
from ci_measures.runs.sweeps.sweep import Job
from ci_measures.training.folder import check_data
from ci_measures.training.scoring import evaluation

OUTPUTS = ("means.md", "means.tex", "chosen.md", "chosen.tex", "tradeoff.png", "unpenalised/results.csv")


def _task(config: ConfigDict, workdir: Path) -> Task:
    with migrations.as_begun(config, workdir) as begun:
        return configured_task.build_task(begun)


def _check_unchanged_data(jobs: Sequence[Job]) -> None:
    """Refuse the sweep, before anything runs, if a run of it was begun on other data."""
    records: dict[str, dict[str, Any]] = {}
    for _, config, workdir in jobs:
        if (workdir / "model.json").exists() and "data_sha256" in run_folder.read(workdir / "model.json"):
            # A file is read once for each split, but a user's function may look at the whole config.
            is_file = config.task.name in FILE_TASKS
            settings = (config.task, config.seed, config.regularizer.criterion) if is_file else config
            key = repr((settings, sorted(migrations.missing_fields(config, workdir))))
            records[key] = records.get(key) or _task(config, workdir).record
            check_data(workdir, records[key], configured_task.data_name(config.task))


def _summary_of(job: Job) -> dict[str, Any]:
    """Return a finished run's summary, with the best constant's figures if an earlier release stored none."""
    summary = migrations.summary(sweep.stored_summary(job))
    if "validation_constant_mse" in summary:
        return summary
    task = _task(job.config, job.workdir)
    constants = {f"{n}_{key}": value for n in task.splits for key, value in evaluation.constants(task, n).items()}
    return summary | constants


def _is_unpenalised(job: Job) -> bool:
    return job.config.regularizer.name == "none" or job.config.regularizer.gamma == 0


def _missing_baselines(jobs: Sequence[Job], workdir: Path) -> list[Job]:
    """If the regularizer is swept, return an unpenalised run for each setting of the other fields that has none."""
    swept = dict.fromkeys(field for job in jobs for field in job.changes)
    others = [field for field in swept if not field.startswith("regularizer.")]
    if len(others) == len(swept):
        return []
    alike: dict[str, list[Job]] = {}
    for job in jobs:
        alike.setdefault(repr([job.config.get(field) for field in others]), []).append(job)
    baselines = []
    for first in (group[0] for group in alike.values() if not any(map(_is_unpenalised, group))):
        has_weight = first.config.regularizer.gamma is not None  # at weight 0, it shares the others' compilation
        off = {"regularizer.gamma": 0} if has_weight else {"regularizer.name": "none", "regularizer.tolerance": 0}
        grid = {field: [value] for field, value in (first.changes | off).items()}
        baselines += sweep.plan(first.config, [grid], workdir, training_run.checked, default_config())
    return baselines


def _write_tables(table: pd.DataFrame, fields: list[str], workdir: Path) -> None:
    for stem, runs in {"means": table, "chosen": table[results.optional(table, "chosen") == 1]}.items():
        for suffix, render in paper_tables.FORMATS.items():
            if runs.empty:  # an earlier grid's choice must not pass for this one's
                outputs.remove(workdir, stem + suffix)
                continue
            with outputs.writing(workdir, stem + suffix) as path:
                path.write_text(render(paper_tables.of_sweep(runs, fields)) + "\n", encoding="utf-8")


def execute(
    run: sweep.Run, jobs: list[Job], fields: list[str], workdir: Path, with_baselines: bool, **execution: Any
) -> tuple[pd.DataFrame, list[str]]:
    """Run the jobs, and return their table and any remarks on the chosen settings.

    Unpenalised runs that are added appear in the files that this writes, but not in the returned table.
    """
    added = _missing_baselines(jobs, workdir / "unpenalised") if with_baselines else []
    _check_unchanged_data(jobs + added)
    with_added = sweep.execute(run, jobs + added, summary_of=_summary_of, **execution)
    remarks: list[str] = []
    if (with_added["status"] == "ok").any():
        with_added["method"] = results.methods(with_added).mask(with_added.index >= len(jobs), results.UNPENALISED)
        settings = list(dict.fromkeys(field for job in jobs + added for field in job.changes))
        if any(map(choice.is_setting, fields)):
            with_added["chosen"], remarks = choice.choose(with_added, settings)
        _write_tables(with_added, fields, workdir)
        with outputs.writing(workdir, "tradeoff.png") as path:
            tradeoff.plot(with_added, fields, path)
    if added:
        with outputs.writing(workdir, "unpenalised/results.csv") as path:
            write_table(with_added[len(jobs) :], path)
    table, switched_off = with_added[: len(jobs)], {field for job in added for field in job.changes}
    unused = [c for c in table if c not in fields and (c in switched_off or table[c].isna().all())]
    return table.drop(columns=unused), remarks
