"""Run a grid of configs. --sweep.FIELD=A,B,C flags replace the grid of the config file's get_sweep()."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from ci_measures.cli import config_flags
from ci_measures.cli.training import set_up_process
from ci_measures.data.tables.writing import write_table
from ci_measures.records import outputs, run_folder
from ci_measures.runs import training_run
from ci_measures.runs.config import default_config
from ci_measures.runs.sweeps import report, results, sweep, training_runs
from ci_measures.system import devices, overrides, plugins
from ci_measures.system.files import check_not_read


def train_quietly(config: ConfigDict, workdir: Path) -> None:
    set_up_process()  # this may be a worker, or a Slurm job
    training_run.train_and_evaluate(config, workdir, progress=False)


def _run_study(file: str, config: ConfigDict, workdir: Path) -> None:
    """Call the file's `run`. A worker loads the file itself, since a function from it cannot be pickled."""
    plugins.load_file(file).run(config, workdir)


def swept_values(field: str, text: str) -> list[Any]:
    """Return the values of a --sweep flag, which is a Python list or has commas between them."""
    listed = overrides.literal(text) if text[:1] in ("[", "(") else text.split(",")
    values = list(listed) if isinstance(listed, list | tuple) else [listed]
    return list(map(overrides.untyped, values)) if overrides.is_open(field) else values


def _grids(swept: Mapping[str, str], names: Mapping[str, Any], pinned: Mapping[str, Any]) -> list[sweep.Grid]:
    """Return the grid of the --sweep flags, or else those of the file's `get_sweep`, without the pinned fields."""
    if swept:
        return [{field: swept_values(field, text) for field, text in swept.items()}]
    if "get_sweep" not in names:
        raise ValueError("nothing to sweep: give --sweep.FIELD=A,B,C, or a config file with get_sweep()")
    grids = names["get_sweep"]()
    grids = [grids] if isinstance(grids, Mapping) else grids
    return [{field: values for field, values in grid.items() if field not in pinned} for grid in grids]


def _claim_outputs(workdir: Path, names: Sequence[str], jobs: Sequence[sweep.Job]) -> None:
    """Refuse, before anything runs, to replace a file that a run reads or that no sweep wrote."""
    sources = {path for job in jobs for path in run_folder.data_files(job.config)}
    for name in names:
        check_not_read(workdir / name, sources)
    outputs.check(workdir, names)
    outputs.begin(workdir)


def run(arguments: Sequence[str]) -> int:
    options = config_flags.common("runs/sweep")
    flags.DEFINE_integer("workers", 1, "local processes", flag_values=options)
    flags.DEFINE_bool("slurm", False, "submit an array; set its options with --slurm.NAME=VALUE", options)
    flags.DEFINE_bool("baseline", True, "add unpenalised runs for the trade-off plot, if the grid has none", options)
    rest = config_flags.parse(options, arguments, __doc__)
    swept, rest = config_flags.take_prefixed("sweep", rest)
    slurm, rest = config_flags.take_prefixed("slurm", rest)
    if options.workers > 1:
        devices.share_gpu_memory()  # before the config file, which may use JAX
    config, names = config_flags.load_config(options.config, {})
    changes, workdir = config_flags.changes(config, rest), Path(options.workdir)
    config = overrides.updated(config, changes)
    grids, is_study = _grids(swept, names, changes), "run" in names

    set_up_process()
    defaults = None if is_study else default_config()
    jobs = sweep.plan(config, grids, workdir, names.get("check", training_run.checked), defaults)
    _claim_outputs(workdir, ["results.csv", "results.png", *(() if is_study else training_runs.OUTPUTS)], jobs)
    cluster = {key: overrides.literal(value) for key, value in slurm.items()} if options.slurm or slurm else None
    fields = list(dict.fromkeys(field for grid in grids for field in grid))
    execution = {"workers": options.workers, "slurm": cluster}
    if is_study:
        table = sweep.execute(functools.partial(_run_study, names["__file__"]), jobs, **execution)
        remarks: list[str] = []
    else:
        table, remarks = training_runs.execute(train_quietly, jobs, fields, workdir, options.baseline, **execution)
    if (failed := (table["status"] != "ok").sum()) < len(table):
        with outputs.writing(workdir, "results.png") as path:
            report.plot(table, fields, path)
    with outputs.writing(workdir, "results.csv") as path:
        write_table(table, path)
    print(results.describe(table, fields), *remarks, sep="\n")
    if "code_changed" in table:
        print(
            f"Warning: your code has changed since {table['code_changed'].count()} of these runs began, and they were "
            "not repeated. To see the change, choose another --workdir."
        )
    print(f"{len(table) - failed} runs finished and {failed} failed. Results are in {options.workdir}")
    return int(failed > 0)
