"""Test each column against --target, given all the other columns, with control of false discoveries."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ci_measures.cli import table_options
from ci_measures.cli.main import Parser
from ci_measures.data.tables import writing
from ci_measures.inference.screening import screen
from ci_measures.system import plugins
from ci_measures.system.files import check_not_read


def _parser() -> Parser:
    parser = Parser("ci-measures screen", __doc__)
    table_options.add_columns(parser, "target", "what the columns may say something about", required=True)
    table_options.add_columns(parser, "columns", "those to test; by default, all that have no other role")
    table_options.add_columns(parser, "exclude", "neither tested nor conditioned on, such as an identifier")
    table_options.add_columns(parser, "given", "conditioned on, but not tested")
    parser.add_argument("--correction", default="bh", help="bh (default) or by for the false discovery rate; holm")
    parser.add_argument("--level", type=float, default=0.05, help="the largest adjusted p-value of a discovery")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the table too, as CSV, TSV or Parquet")
    return parser


def run(arguments: Sequence[str]) -> None:
    options = table_options.parse(_parser(), arguments, "screen.png")
    if options.output is not None:
        writing.check_format(options.output)
        check_not_read(options.output, [options.file, *plugins.loaded_files()])
        if options.plot is not None and options.plot.resolve() == options.output.resolve():
            raise ValueError(f"--output and --plot both name {options.output}; give each its own file")
    table = table_options.read_table(options, options.target + options.columns + options.given + options.exclude)
    excluded = {found for name in options.exclude for found in table.matching(name)}
    taken = {*options.target, *options.given, *options.groups, *options.time}
    columns = options.columns or [name for name in table.names if name not in taken]
    columns = [name for name in columns if name not in excluded]
    data = table_options.typed(options, table, options.target + columns + options.given)
    found = screen(
        options.target,
        columns,
        data=data,
        given=options.given,
        correction=options.correction,
        level=options.level,
        **table_options.settings(options),
    )
    table_options.show(options, table, data, table_options.Findings(found.to_dict(), str(found), found.plot))
    if options.output is not None:
        warnings = writing.write_table(found.to_frame(), options.output)
        print(*warnings, f"The table is in {options.output}", sep="\n", file=sys.stderr)
