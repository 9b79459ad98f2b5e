"""Predict the rows of a table or .npz with the model of a finished run."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from ci_measures.cli.main import Parser
from ci_measures.cli.table_options import listed
from ci_measures.cli.training import set_up_process
from ci_measures.data.tables import writing
from ci_measures.records import run_folder
from ci_measures.runs.prediction import predict
from ci_measures.system.files import check_not_read


def run(arguments: Sequence[str]) -> None:
    parser = Parser("ci-measures predict", __doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--workdir", type=Path, required=True, help="the run's folder")
    parser.add_argument("--output", type=Path, required=True, help="CSV, TSV or Parquet, with a row per input row")
    parser.add_argument("--drop-missing", action="store_true", help="leave incomplete rows' predictions blank")
    parser.add_argument("--keys", type=listed, metavar="COLUMNS", help="to carry along; default task.key_columns")
    parser.add_argument("--missing", type=listed, default=[], metavar="MARKS", help="further marks, such as '*,-999'")
    parser.add_argument("--dates", metavar="dmy|mdy|ymd", help="the order in 01/02/03")
    parser.add_argument("--decimal", metavar=".|,", help="the decimal mark in 1.234")
    parser.add_argument("--encoding", help="such as utf-8 or cp1250")
    options = parser.parse_args(arguments)
    writing.check_format(options.output)
    check_not_read(options.output, [options.file])
    if (options.workdir / "summary.json").exists():
        run_folder.check_spared(options.workdir, options.output)
    set_up_process()
    keywords = {name: value for name, value in vars(options).items() if name not in ("file", "workdir", "output")}
    with warnings.catch_warnings(record=True) as raised:
        frame = predict(options.workdir, options.file, **keywords)
    for warning in (*(warning.message for warning in raised), *writing.write_table(frame, options.output)):
        print(f"Warning: {warning}", file=sys.stderr)
    blank = int(frame.iloc[:, -1].isna().sum())
    print(f"Wrote {len(frame):,} rows to {options.output}" + (f" ({blank:,} blank)" if blank else ""), file=sys.stderr)
