"""The flags, the file reading and the printed report that `test` and `screen` share."""

import argparse
import csv
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ci_measures import __version__
from ci_measures.cli.main import Parser
from ci_measures.core import checks
from ci_measures.data.schema import Schema, parse_types
from ci_measures.data.tables import files, spellings
from ci_measures.data.tables.columns import Column
from ci_measures.inference import api
from ci_measures.methods.base import DRAWS
from ci_measures.system import plugins
from ci_measures.system.files import check_not_read, digest

_READING = ("names", "separator", "decimal", "encoding", "sheet", "date_order", "missing", "merge_spellings")


class Findings(NamedTuple):
    """A command's result as JSON values, as text, and as a function that plots it to a file."""

    record: dict[str, Any]
    text: str
    plot: Callable[[Path], object]


def listed(text: str) -> list[str]:
    """Return the names between commas. A name that has a comma of its own goes in double quotes."""
    return [name.strip() for name in next(csv.reader([text]), []) if name.strip()]


def add_columns(parser: Parser, name: str, text: str, required: bool = False) -> None:
    parser.add_argument(f"--{name}", type=listed, default=[], required=required, metavar="COLUMNS", help=text)


def parse(parser: Parser, arguments: Sequence[str], plot_file: str) -> argparse.Namespace:
    """Add the shared flags to the command's own, and parse and check them all before any file is read."""
    parser.add_argument("file", type=Path, help="CSV or TSV, also compressed; Excel, Parquet, Stata or ARFF")
    add_columns(parser, "groups", "the unit, where rows repeat one")
    add_columns(parser, "time", "numbers or dates, where rows depend on earlier ones; with --groups, a panel")
    parser.add_argument("--drop-missing", action="store_true", help="drop rows with a missing value")
    parser.add_argument("--method", default="auto", help=", ".join([*api.METHODS, "FILE.py:Name"]))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, help=f"from the null; default {DRAWS}, or what a correction needs")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path(plot_file), metavar="FILE", help="PNG, PDF or SVG")
    reading = parser.add_argument_group("reading the file (detected by default)")
    reading.add_argument("--types", type=listed, default=[], metavar="COLUMN:number|category|verbatim,...")
    reading.add_argument("--names", type=listed, default=[], metavar="COLUMNS", help="for a file with no header")
    for name in ("separator", "decimal", "encoding", "sheet"):
        reading.add_argument(f"--{name}")
    reading.add_argument("--dates", dest="date_order", metavar="dmy|mdy|ymd", help="the order in 01/02/03")
    reading.add_argument("--missing", type=listed, default=[], metavar="MARKS", help="further marks, such as '*,-999'")
    reading.add_argument("--merge-spellings", action="store_true", help="take male, MALE and male. as one level")
    options = parser.parse_args(arguments)
    method = plugins.instance(options.method) if ":" in options.method else options.method
    options.method = api.build_method(method, options.seed, options.draws, {})
    if options.plot is not None:
        checks.one_of("plot format", options.plot.suffix.lower(), (".png", ".pdf", ".svg"))
        check_not_read(options.plot, [options.file])
    return options


def settings(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords that `ci_test` and `screen` share."""
    return {name: getattr(options, name) for name in ("groups", "time", "method", "seed", "draws", "drop_missing")}


def read_table(options: argparse.Namespace, needed: Sequence[str]) -> files.Table:
    keywords = {name: getattr(options, name) for name in _READING}
    return files.read_table(options.file, needed=[*needed, *options.groups, *options.time], **keywords)


def typed(
    options: argparse.Namespace, table: files.Table, tested: Sequence[str], labels: Sequence[str] = ()
) -> dict[str, Column]:
    """Return the columns in use. Those that only group the rows are read as labels, whatever they hold."""
    labels = [name for name in (*options.groups, *labels) if name not in (*tested, *options.time)]
    types = dict.fromkeys(labels, "labels") | parse_types(options.types)
    data = table.columns([*tested, *labels, *options.time], types)
    for remark in (remark for column in data.values() for remark in spellings.remarks(column)):
        print("warning:", remark, file=sys.stderr)  # before a long test, and where the report goes to a file
    return data


def show(options: argparse.Namespace, table: files.Table, data: dict[str, Column], findings: Findings) -> None:
    schema = Schema.infer(data.values())
    if options.json:
        types = dict(zip(schema.names, schema.descriptions, strict=True))
        source = {"version": __version__, "input_sha256": digest(options.file), "columns": types}
        print(json.dumps(findings.record | source, indent=2))
        print(*(f"{note}\n" for note in table.notes), sep="", end="", file=sys.stderr)
    else:
        print("Columns (change a type with --types):", schema, *table.notes, "", findings.text, sep="\n")
    if options.plot is not None:
        findings.plot(options.plot)
        print(f"The plot is in {options.plot}", file=sys.stderr)
