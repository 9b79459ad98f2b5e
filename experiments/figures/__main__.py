"""Make every figure, or those named, as PNG and PDF with a CSV of its numbers. Finished runs are reused."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from absl import app

from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from ci_measures.data.tables.writing import write_table
from ci_measures.system.plots import save
from experiments import keep_flags
from experiments.figures.drawing import DRAWINGS
from experiments.figures.protocols import PROTOCOLS, MissingData, Scale


def run(arguments: Sequence[str]) -> int:
    parser = Parser("python -m experiments.figures", __doc__)
    parser.add_argument("names", nargs="*", help=", ".join(PROTOCOLS))
    parser.add_argument("--quick", action="store_true", help="small runs, to see every figure soon")
    parser.add_argument("--redraw", action="store_true", help="run nothing: draw from the CSV files in the folder")
    parser.add_argument("--workdir", type=Path, help="default: runs/figures, or runs/figures-quick")
    parser.add_argument("--data-dir", type=Path, default=Path("runs/data"), help="rat cache and car insurance files")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=1, help="for each training setting")
    options = parser.parse_args(arguments)
    for name in options.names:
        checks.one_of("figure", name, PROTOCOLS)
    workdir = options.workdir or Path("runs/figures-quick" if options.quick else "runs/figures")
    workdir.mkdir(parents=True, exist_ok=True)
    scale, failures = Scale(options.quick, workdir, options.data_dir, options.workers, options.seeds), 0
    for name in options.names or PROTOCOLS:
        numbers = workdir / f"{name}.csv"
        try:
            if not options.redraw:
                write_table(PROTOCOLS[name](scale), numbers)
            elif not numbers.exists():
                raise MissingData(f"there is no {numbers}")
        except (MissingData, ModuleNotFoundError) as reason:
            print(f"{name}: skipped, because {reason}")
            continue
        table = pd.read_csv(numbers)
        if "status" in table:
            failures += (table["status"] != "ok").sum()
            table = table[table["status"] == "ok"]
        if table.empty:
            print(f"{name}: not drawn, because every run failed; see {numbers}")
            continue
        figure = DRAWINGS[name](table)
        for suffix in (".png", ".pdf"):
            save(figure, numbers.with_suffix(suffix))
        points = table[table["seed"] == 0] if "seed" in table else table
        verdicts = points.get("agrees", pd.Series()).dropna()
        tally = f"; {verdicts.sum()} of {len(verdicts)} published points agree" * bool(len(verdicts))
        print(f"{name}: {numbers.with_suffix('.png')}{tally}")
    return int(failures > 0)


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
