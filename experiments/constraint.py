"""Run the constraint at its defaults on every task of docs/constraint.md, beside its baselines."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import app

from ci_measures.cli.config_flags import load_config
from ci_measures.cli.main import Parser, guarded
from ci_measures.cli.sweeping import train_quietly
from ci_measures.core import checks
from ci_measures.data.tables.writing import write_table
from ci_measures.runs.sweeps import sweep
from ci_measures.runs.training_run import checked
from experiments import keep_flags

_CONFIGS = Path(__file__).parents[1] / "configs"
_FIGURES = ("test_mse", "ood_mse", "test_accuracy", "ood_accuracy", "vcf", "test_effect_size")
_SEEDS = {"seed": [0, 1, 2]}
_LAWS: dict[str, list[Any]] = {"task.law": ["nonlinear", "linear"], **_SEEDS}
_AND_NONE = {"regularizer.name": ["circe", "none"]}


def four_classes(rng: np.random.Generator, rows: int = 2000) -> pd.DataFrame:
    """Group and sex shift the better of two measurements. The best fair rule has an accuracy of 0.80."""
    label, group, sex = (rng.integers(count, size=rows) for count in (4, 3, 2))
    shifted, plain = label + 0.7 * group + 0.5 * sex + rng.normal(0, 0.5, rows), label + rng.normal(size=rows)
    names = {"group": np.array(["a", "b", "c"])[group], "sex": np.array(["f", "m"])[sex]}
    return pd.DataFrame({"shifted": shifted, "plain": plain, **names, "label": np.array(list("ABCD"))[label]})


def spread_only(rng: np.random.Generator, rows: int = 20_000) -> pd.DataFrame:
    """The site sets one measurement's noise, and shifts nothing."""
    label, site, first, second = rng.normal(size=(4, rows))
    uneven = label + np.where(site > 0, 1.0, 0.1) * first
    return pd.DataFrame({"uneven": uneven, "even": label + second, "site": site, "label": label})


class Study(NamedTuple):
    config: str
    grid: dict[str, list[Any]] | None  # None stands for the config's own sweep
    changes: dict[str, str] | None = None
    data: str | Callable[[np.random.Generator], pd.DataFrame] = ""  # a path in --data-dir, or a simulated table


_TABLE = {"task.name": "table", "task.target": "label"}
_STUDIES = {
    "dsprites": Study("dsprites", _LAWS),
    "dsprites-32": Study("dsprites", _LAWS, {"batch_size": "32", "steps": "4000", "checkpoint_every": "1000"}),
    "dsprites-long": Study("dsprites", _LAWS, {"steps": "2000"}),
    "fashion": Study("fashion", None, data="fashion_mnist"),
    "counterfactual": Study("counterfactual", {"task.z_columns": [1, 20], **_AND_NONE, **_SEEDS}),
    "communities": Study("communities", {**_AND_NONE, "seed": list(range(15))}, data="communities/communities.data"),
    "classes": Study("", {**_AND_NONE, **_SEEDS}, {**_TABLE, "task.protected": "group,sex"}, four_classes),
    "spread": Study(
        "", {**_AND_NONE, **_SEEDS}, {**_TABLE, "task.protected": "site", "task.use_protected": "false"}, spread_only
    ),
}


def _run_study(name: str, workdir: Path, data_dir: Path, workers: int) -> bool:
    """Print the study's means over seeds. Returns whether every run finished."""
    study = _STUDIES[name]
    changes = dict(study.changes or {})
    if callable(study.data):
        changes["task.path"] = str(workdir / f"{name}-table.csv")
        write_table(study.data(np.random.default_rng(0)), changes["task.path"])
    elif study.data:
        if not (data_dir / study.data).exists():
            print(f"{name}: skipped, because there is no {data_dir / study.data}")
            return True
        changes["task.path"] = str(data_dir / study.data)
    config, names = load_config(str(_CONFIGS / f"{study.config}.py") if study.config else None, changes)
    grids = [study.grid] if study.grid else names["get_sweep"]()
    table = sweep.execute(train_quietly, sweep.plan(config, grids, workdir / name, checked), workers=workers)
    write_table(table.drop(columns="run"), workdir / f"{name}.csv")
    if "method" in table:
        fields = {field: None for grid in grids for field in grid if field not in ("seed", "regularizer.name")}
        runs = table.groupby(["method", *fields], dropna=False, sort=False)
        print(name, runs[[f for f in _FIGURES if f in table]].mean().to_string(float_format="{:.4g}".format), sep="\n")
    return bool((table["status"] == "ok").all())


def run(arguments: Sequence[str]) -> int:
    parser = Parser("python -m experiments.constraint", __doc__)
    parser.add_argument("names", nargs="*", help=", ".join(_STUDIES))
    parser.add_argument("--workdir", type=Path, default=Path("runs/constraint"))
    parser.add_argument("--data-dir", type=Path, default=Path("runs/data"), help="fashion_mnist/ and communities/")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args(arguments)
    for name in options.names:
        checks.one_of("study", name, _STUDIES)
    options.workdir.mkdir(parents=True, exist_ok=True)
    finished = [
        _run_study(name, options.workdir, options.data_dir, options.workers) for name in options.names or _STUDIES
    ]
    return int(not all(finished))


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
