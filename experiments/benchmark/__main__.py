"""Time this library beside its peers. Each measurement is a new process, so run nothing else meanwhile."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from absl import app

from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from ci_measures.data.tables.writing import write_table
from ci_measures.system.plots import new_figure, save
from experiments import keep_flags

_CAUSALTS = ["causalts:KCIGPU", "causalts:SplitKCIGPU", "causalts:RCOTGPU"]
_TESTS = 1000
# case: (its arguments, who is timed). Ratios are to the first of them.
_PLAN: dict[str, list[tuple[dict[str, Any], list[str]]]] = {
    "test": [
        ({"rows": 500}, ["ours", "kci", "rcit"]),
        ({"rows": 2000}, ["ours", "kci", "rcit", *_CAUSALTS]),
        # The first of these samples has a p-value below 0.1, so it alone pays for the charge.
        *(({"rows": 2000, "y_columns": 5, "seed": seed}, ["ours", "kci"]) for seed in (0, 1)),
        ({"rows": 2000, "y_columns": 20}, ["ours", "kci"]),
        ({"rows": 2000, "x_columns": 128}, ["ours", "kci"]),
        *(({"rows": rows}, ["ours", "rcit"]) for rows in (10_000, 100_000, 1_000_000)),
    ],
    "levels": [({"rows": 20_000, "levels": levels}, ["ours"]) for levels in (100, 1000)],
    "screen": [({"rows": 2000, "columns": 100}, ["ours", "lightgbm"])],
    "parquet": [({"rows": rows}, ["ours"]) for rows in (1_000_000, 10_000_000)],
    "splitkci": [({"rows": 2000, "split": 0.5}, ["ours", "authors"])],
    "simulation": [
        ({"tests": _TESTS, "rows": 400, "options": options}, ["batched", "loop"])
        for options in ("fixed", "halves", "defaults")
    ],
    "penalty": [
        ({"batch": 1024, "fit_rows": 5898}, ["ours", "dense"]),
        ({"batch": 1024, "fit_rows": 1000}, ["ours", "dense"]),
        ({"batch": 1024, "fit_rows": 1_000_000}, ["ours"]),
        ({"batch": 1024, "fit_rows": 5898, "x_columns": 128}, ["ours", "dense"]),
        ({"batch": 1024, "fit_rows": 5898, "y_columns": 5}, ["ours", "dense"]),
        ({"batch": 1024, "fit_rows": 5898, "y_columns": 20}, ["ours", "dense"]),
        ({"batch": 16_384, "fit_rows": 5898}, ["ours"]),
    ],
    "constraint": [({"batch": batch, "fit_rows": 5898}, ["constraint", "circe"]) for batch in (1024, 16_384)],
    "fit": [({"fit_rows": rows}, ["ours"]) for rows in (5898, 1_000_000)],
    "step": [({"batch": 1024, "steps": 5}, ["circe", "pytorch"])],
    "overhead": [
        ({"batch": batch, "steps": 5}, ["unpenalised", "constraint", "circe", "normalised"]) for batch in (256, 1024)
    ],
}
# Left to itself, PyTorch's step goes mostly to page faults. These make glibc keep freed memory.
_TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33), "MALLOC_TOP_PAD_": str(2**30)}
_ROUNDS = {"step": 5}  # these times are close, so the contestants take turns against the machine's drift
_PANELS = [
    ("test", "rows", "warm", "seconds"),
    ("test", "rows", "peak_gb", "peak memory (GB)"),
    ("penalty", "fit_rows", "warm", "seconds"),
]


def _ask_worker(request: dict[str, Any]) -> Any:
    command = [sys.executable, "-m", "experiments.benchmark.worker", json.dumps(request)]
    tuning = _TUNED_ALLOCATOR if request.get("who") == "pytorch" else {}
    worker = subprocess.run(command, capture_output=True, text=True, env=os.environ | tuning)
    if worker.returncode:
        reason = (worker.stderr.strip().splitlines() or [f"exit status {worker.returncode}"])[-1]
        return {"skipped": reason}
    return json.loads(worker.stdout.splitlines()[-1])


def _measure(case: str, who: str, arguments: dict[str, Any]) -> dict[str, Any]:
    start = time.time()
    timings = _ask_worker({"case": case, "who": who, **arguments})
    return timings if "skipped" in timings else {"cold_process": timings.pop("first_finished") - start, **timings}


def _contest(case: str, contestants: list[str], arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Each contestant's medians over the rounds."""
    if case == "overhead":
        answer = _ask_worker({"case": "step", "contestants": contestants, **arguments})
        return answer if isinstance(answer, list) else [answer] * len(contestants)
    rounds = [[_measure(case, who, arguments) for who in contestants] for _ in range(_ROUNDS.get(case, 1))]
    results = []
    for runs in zip(*rounds, strict=True):
        skipped = [run for run in runs if "skipped" in run]
        results.append(skipped[0] if skipped else pd.DataFrame(runs).median().to_dict())
    return results


def _plot(table: pd.DataFrame, path: Path) -> None:
    figure, panels = new_figure(len(_PANELS))
    for axes, (case, x, y, label) in zip(panels, _PANELS, strict=True):
        for who, rows in table[table["case"] == case].groupby("who", sort=False):
            rows = rows[rows["setting"].str.fullmatch(r"rows=\d+|batch=1024 fit_rows=\d+")].dropna(subset=y)
            if len(rows):
                axes.loglog(rows.sort_values(x)[x], rows.sort_values(x)[y], "o-", label=who)
                axes.legend(fontsize="x-small")
        axes.margins(y=0.2)  # room for the legend
        axes.set(
            xlabel={"fit_rows": "M"}.get(x, x),
            ylabel=label,
            title={"penalty": "CIRCE value and gradient"}.get(case, case),
        )
    save(figure, path)


def run(arguments: Sequence[str]) -> int:
    parser = Parser("scripts/benchmark", __doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(_PLAN))
    parser.add_argument("--workdir", type=Path, default=Path("runs/benchmark"))
    parser.add_argument("--tests", type=int, default=_TESTS, help="in each simulation")
    options = parser.parse_args(arguments)
    checks.count("--tests", options.tests)
    for case in options.cases:
        checks.one_of("case", case, _PLAN)
    options.workdir.mkdir(parents=True, exist_ok=True)
    # Asked of another process, so that this one holds no accelerator memory.
    devices = subprocess.check_output(
        [sys.executable, "-c", "import jax; print(jax.__version__, jax.devices())"], text=True
    )
    print(f"{platform.machine()}, {os.cpu_count()} cores, JAX {devices.strip()}")
    rows, failed = [], False
    for case in options.cases or _PLAN:
        for settings, contestants in _PLAN[case]:
            if case == "simulation":
                settings = {**settings, "tests": options.tests}
            setting = " ".join(f"{k}={v}" for k, v in settings.items())
            results = _contest(case, contestants, settings)
            for who, result in zip(contestants, results, strict=True):
                failed |= "skipped" in result and "ModuleNotFoundError" not in result["skipped"]
                if "warm" in result and "warm" in results[0]:
                    result.setdefault("ratio", result["warm"] / results[0]["warm"])
                rows.append({"case": case, "setting": setting, "who": who, **settings, **result})
                figures = "  ".join(f"{k} {v if isinstance(v, str) else format(v, '.3g')}" for k, v in result.items())
                print(f"{case:11}{setting:42}{who:22}{figures}", flush=True)
    table = pd.DataFrame(rows)
    write_table(table, options.workdir / "benchmark.csv")
    if "warm" in table and {case for case, *_ in _PANELS} & set(table["case"]):
        _plot(table, options.workdir / "benchmark.png")
    return int(failed)


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
