"""Compare the constraint with the usual baselines on every task, and write one table and one figure.

Each baseline gets its best weight decay, chosen on a balanced validation set. The constraint gets its defaults.
Finished runs are kept, so the same command resumes. --sweep.FIELD=A,B gives the methods of --add a further grid.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app
from ml_collections import ConfigDict

from ci_measures.cli import config_flags
from ci_measures.cli.main import Parser, guarded
from ci_measures.cli.sweeping import swept_values
from ci_measures.core import checks
from ci_measures.data.tables.writing import write_table
from ci_measures.runs import training_run
from ci_measures.runs.sweeps import paper_tables, results, sweep
from ci_measures.training import default_config
from experiments import keep_flags
from experiments.compare import report, scoring
from experiments.compare.studies import METHODS, STUDIES, Study

_CONFIGS = Path(__file__).parents[2] / "configs"
_QUICK = {"steps": 150, "batch_size": 64}


def _grids(study: Study, options: Any) -> list[sweep.Grid]:
    """Return the settings to try, as one grid for each method."""
    decays = {"optimizer.weight_decay": list(study.decays[1:2] if options.quick else study.decays)}
    by_method = {
        name: {} if name == "constraint" else decays | dict(study.grids.get(name, {})) for name in options.methods
    }
    by_method |= {name: decays | options.swept for name in options.add}
    if not study.has_classes:
        by_method.pop("logit_adjustment", None)
    return [{"regularizer.name": [name], **grid} for name, grid in by_method.items()]


def best_settings(table: pd.DataFrame, fields: Sequence[str], figure: str) -> list[pd.DataFrame]:
    """Return the runs of each method's setting whose `figure` is best on average, among those that never failed."""
    sign, best = 1 if report.is_better_when_lower(figure) else -1, []
    for _, of_method in table.groupby("regularizer.name", sort=False):
        if settings := [part for _, part in results.grouped(of_method, fields) if (part["status"] == "ok").all()]:
            best.append(min(settings, key=lambda part: sign * part[figure].mean()))
    return best


def _config(name: str, options: Any) -> ConfigDict | None:
    """Return the study's config, or say why it cannot be run."""
    study = STUDIES[name]
    changes = {**study.changes, "task.labelled": options.labelled, **(_QUICK if options.quick else {})}
    if study.data:
        if not (path := options.data_dir / study.data).exists():
            print(f"{name}: skipped, because there is no {path}")
            return None
        changes["task.path"] = str(path)
    if study.config == "edos":
        changes["task.data_dir"] = options.cache
    if study.config == "dsprites" and options.labelled < 1:
        print(f"{name}: skipped, because a simulator's Z cannot be hidden")
        return None
    return config_flags.load_config(str(_CONFIGS / f"{study.config}.py") if study.config else None, changes)[0]


def _run_study(name: str, options: Any) -> pd.DataFrame | None:
    """Run every setting on the first seeds, and each method's best on the rest. Return a row for each run."""
    study = STUDIES[name]
    if not (grids := _grids(study, options)) or (config := _config(name, options)) is None:
        return None
    seeds = range(options.seeds or (1 if options.quick else study.seeds))
    score = functools.partial(scoring.train_and_score, list(study.figures))

    def execute(grids: Sequence[sweep.Grid], seeds: range) -> tuple[list[sweep.Job], pd.DataFrame]:
        seeded = [{**grid, "seed": [seed]} for seed in seeds for grid in grids]  # so that data is prepared once a seed
        jobs = sweep.plan(config, seeded, options.workdir / name, training_run.checked, default_config())
        return jobs, sweep.execute(score, jobs, workers=options.workers)

    jobs, tuning = execute(grids, seeds[: study.tuning_seeds])
    best = best_settings(tuning, list({field for grid in grids for field in grid}), f"balanced_{study.chosen_by}")
    winners = [{field: [value] for field, value in jobs[part.index[0]].changes.items()} for part in best]
    chosen = execute(winners, seeds)[1].assign(chosen=True) if winners else tuning[:0]
    return pd.concat([chosen, tuning[~tuning["run"].isin(chosen["run"])].assign(chosen=False)]).assign(study=name)


def _options(arguments: Sequence[str]) -> Any:
    parser = Parser("python -m experiments.compare", __doc__)
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(STUDIES)}")
    parser.add_argument("--quick", action="store_true", help="short runs, one seed and one weight decay")
    parser.add_argument("--methods", default=",".join(METHODS), help="default: %(default)s")
    parser.add_argument("--add", action="append", default=[], help="another regularizer.name, such as FILE.py:Name")
    parser.add_argument("--seeds", type=int, help="for every task, in place of its own number")
    parser.add_argument("--labelled", type=float, default=1.0, help="the share of training rows that keep their Z")
    parser.add_argument("--workdir", type=Path, help="default: runs/compare, or runs/compare-quick")
    parser.add_argument(
        "--data-dir", type=Path, default=Path("runs/data"), help="adult/, communities/, edos/, fashion_mnist/"
    )
    parser.add_argument("--cache", default="", help="a folder for the embeddings of EDOS")
    parser.add_argument("--workers", type=int, default=1)
    swept, rest = config_flags.take_prefixed("sweep", arguments)
    options = parser.parse_args(rest)
    for name in options.names:
        checks.one_of("task", name, STUDIES)
    if options.seeds is not None:
        checks.count("--seeds", options.seeds)
    if swept and not options.add:
        raise ValueError("--sweep flags are for the methods of --add, and there are none")
    options.swept = {field: swept_values(field, text) for field, text in swept.items()}
    options.methods = list(filter(None, options.methods.split(",")))
    options.workdir = options.workdir or Path("runs/compare-quick" if options.quick else "runs/compare")
    return options


def run(arguments: Sequence[str]) -> int:
    options = _options(arguments)
    tables = [table for name in options.names or STUDIES if (table := _run_study(name, options)) is not None]
    if not tables:
        raise ValueError("no task could be run")
    table = pd.concat(tables, ignore_index=True)
    table["method"] = results.methods(table)
    write_table(table, options.workdir / "compare.csv")
    if len(chosen := table[table["chosen"] & (table["status"] == "ok")]):
        cells, best = report.table(chosen)
        paper_tables.write(cells, options.workdir / "compare", best)
        report.plot(chosen, options.workdir / "compare.png")
        print(paper_tables.markdown(cells, best))
    if "code_changed" in table:
        print("Warning: your code has changed since some of these runs, which were not repeated. Use a new --workdir.")
    failed = (table["status"] != "ok").sum()
    print(f"{len(table) - failed} runs finished and {failed} failed. Results are in {options.workdir}")
    return int(failed > 0)


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
