"""Test whether the columns --x are independent of the columns --z, given the columns --given."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ci_measures.cli import table_options
from ci_measures.cli.main import Parser
from ci_measures.cli.table_options import Findings
from ci_measures.core import checks
from ci_measures.data.tables import columns
from ci_measures.data.tables.columns import Column
from ci_measures.inference import api, multiplicity, verdict
from ci_measures.inference.result import FORMAT_VERSION, MARGIN, Result

_MAX_STRATA = 1000
_LEVEL = 0.05


def _parser() -> Parser:
    parser = Parser("ci-measures test", __doc__)
    table_options.add_columns(parser, "x", "the outcome, such as a price or a prediction", required=True)
    table_options.add_columns(parser, "z", "what it should not depend on", required=True)
    table_options.add_columns(parser, "given", "what it may depend on")
    parser.add_argument(
        "--margin", type=float, default=MARGIN, help=f"the negligible effect size or gap in rates; default {MARGIN}"
    )
    parser.add_argument("--by", metavar="COLUMN", help="one test for each value of this column")
    parser.add_argument(
        "--correction", default="holm", help="for --by: holm (default); bh or by for the false discovery rate"
    )
    return parser


def _test(options: argparse.Namespace, data: dict[str, Column], **overrides: Any) -> Result:
    settings = table_options.settings(options) | overrides
    return api.ci_test(options.x, options.z, options.given, data=data, margin=options.margin, **settings)


def _once(options: argparse.Namespace, data: dict[str, Column]) -> Findings:
    with tqdm(total=3, delay=1, leave=False, disable=None, bar_format="{desc} [{elapsed}]") as bar:
        result = _test(options, data, progress=lambda stage: (bar.set_description_str(stage, False), bar.update()))
    return Findings(result.to_dict(), str(result), result.plot)


def _by_value(options: argparse.Namespace, data: dict[str, Column]) -> Findings:
    """Return the findings of one test for each value of --by, with p-values adjusted for their number."""
    checks.one_of("correction", options.correction, multiplicity.CORRECTIONS)
    by = data[options.by]
    usable = columns.complete_rows(list(data.values()), options.drop_missing, "--drop-missing")
    labels = np.array(by.labels())
    values = sorted(set(labels.tolist()) - {""})
    if len(values) > _MAX_STRATA:
        raise ValueError(f"{by.name} has {len(values):,} values, and --by is limited to {_MAX_STRATA:,}")
    draws = options.draws or multiplicity.enough_draws(options.method, len(values))
    results, skipped = {}, {}
    for value in tqdm(values, delay=1, leave=False, disable=None, unit="test"):
        try:
            results[value] = _test(options, {name: c.take(labels == value) for name, c in data.items()}, draws=draws)
        except ValueError as error:
            skipped[value] = str(error)
    if not results:
        raise ValueError(f"no value of {by.name} could be tested: {next(iter(skipped.values()), 'it is empty')}")
    adjusted = dict(
        zip(results, multiplicity.adjust([r.pvalue for r in results.values()], options.correction), strict=True)
    )

    dropped = int((~usable).sum())
    lines = [
        *multiplicity.table(by.name, results, adjusted, _LEVEL),
        f"Evidence of dependence in {sum(p <= _LEVEL for p in adjusted.values())} of {len(results)}, after "
        f"{multiplicity.CORRECTIONS[options.correction]}. No evidence does not show independence."
        + (f" {dropped:,} rows were dropped for missing values." if dropped else ""),
        "Each verdict stands alone, with no correction for their number:",
        *(f"  {value}: {result.conclusion()}" for value, result in results.items()),
        *multiplicity.warnings(results),
        *(f"Not tested, {value}: {reason}" for value, reason in skipped.items()),
    ]
    record = {
        "format_version": FORMAT_VERSION,
        "by": by.name,
        "correction": options.correction,
        "dropped_rows": dropped,
        "results": [{"value": v, "adjusted_pvalue": adjusted[v], **r.to_dict()} for v, r in results.items()],
        "not_tested": skipped,
    }

    def plot(path: Path) -> None:
        from ci_measures.inference.plot import plot_effects  # matplotlib is slow to import

        plot_effects(by.name, results, adjusted, _LEVEL, path)

    return Findings(record, "\n".join(lines), plot)


def run(arguments: Sequence[str]) -> None:
    options = table_options.parse(_parser(), arguments, "ci_test.png")
    verdict.check_margin(options.margin)
    tested, by = [*options.x, *options.z, *options.given], [options.by] if options.by else []
    if options.by in tested:
        raise ValueError(f"column {options.by!r} is in two roles: it is tested, and is constant within --by")
    table = table_options.read_table(options, tested + by)
    data = table_options.typed(options, table, tested, by)
    table_options.show(options, table, data, (_by_value if options.by else _once)(options, data))
