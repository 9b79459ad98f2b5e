"""Run a grid of configs. --sweep.FIELD=A,B,C flags replace the grid of the config file's get_sweep()."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ci_measures.cli.training import config_parser, dotted_flags, load_config, set_up_process
from ci_measures.tables.writing import write_csv
from ci_measures.training import loop
from ci_measures.workflow import overrides, report, sweep


def train_quietly(config: ConfigDict, workdir: Path) -> None:
    set_up_process()  # this may be a worker, or a Slurm job
    loop.train_and_evaluate(config, workdir, progress=False)


def _values(text: str) -> list[Any]:
    listed = overrides.literal(text) if text[:1] in ("[", "(") else text.split(",")
    return list(listed) if isinstance(listed, list | tuple) else [listed]


def run(arguments: Sequence[str]) -> int:
    parser = config_parser("sweep", __doc__, "runs/sweep")
    parser.add_argument("--workers", type=int, default=1, help="local processes")
    parser.add_argument("--slurm", action="store_true", help="submit an array; set options with --slurm.NAME=VALUE")
    options, rest = parser.parse_known_args(arguments)
    changes, swept, slurm = dotted_flags(rest, "config", "sweep", "slurm")
    config, names = load_config(options.config, changes)
    if swept:
        grids: Any = [{field: _values(text) for field, text in swept.items()}]
    elif "get_sweep" in names:
        grids = names["get_sweep"]()
        grids = [grids] if isinstance(grids, Mapping) else grids
        grids = [{field: values for field, values in grid.items() if field not in changes} for grid in grids]
    else:
        raise ValueError("nothing to sweep: give --sweep.FIELD=A,B,C, or a config file with get_sweep()")

    set_up_process()
    jobs = sweep.plan(config, grids, options.workdir, names.get("check", loop.completed))
    cluster = {key: overrides.literal(value) for key, value in slurm.items()} if options.slurm or slurm else None
    table = sweep.execute(names.get("run", train_quietly), jobs, workers=options.workers, slurm=cluster)
    fields, failed = (list(dict.fromkeys(field for grid in grids for field in grid)), (table["status"] != "ok").sum())
    if failed < len(table):
        if report.GAMMA in fields:
            table["chosen"] = report.chosen_gamma(table, fields)
        report.plot(table, fields, options.workdir / "results.png")
    write_csv(table, options.workdir / "results.csv")
    print(table.drop(columns=["run", "error"]).to_string(index=False, float_format="{:.4g}".format))
    print(f"{len(table) - failed} runs finished and {failed} failed. Results are in {options.workdir}")
    return int(failed > 0)
