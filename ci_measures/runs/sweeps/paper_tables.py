"""Writes means and standard deviations over seeds as Markdown and LaTeX tables."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ci_measures.runs.sweeps import results
from ci_measures.system.files import replacing

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "γ": r"$\gamma$", "–": "--"},
    **{"×": r"$\times$", "↑": r"$\uparrow$", "↓": r"$\downarrow$"},
}


def mean_and_deviation(values: pd.Series, largest: float) -> str:
    """Return "mean ± sd", to the decimal place that gives the `largest` comparable value three digits."""
    values = values.dropna()
    if values.empty:
        return "–"
    decimals = max(0, 2 - math.floor(math.log10(largest))) if largest > 0 else 3
    return f"{values.mean():.{decimals}f}" + (f" ± {values.std():.{decimals}f}" if len(values) > 1 else "")


def of_sweep(table: pd.DataFrame, fields: Sequence[str]) -> pd.DataFrame:
    """Return a row of text for each setting: its method, its fields, its figures and a count of its verdicts."""
    table = table[table["status"] == "ok"].assign(method=results.methods)
    shown = [field for field in fields if field not in ("seed", "regularizer.name")]
    rows = []
    for (method, *_), runs in results.grouped(table, ["method", *shown]):
        row = {"method": method, **{field: results.as_text(runs[field].iloc[0]) for field in shown}}
        row["seeds"] = str(len(runs))
        for name in results.main_figures(table):
            row[name] = mean_and_deviation(runs[name], table[name].abs().max())
        row |= {f"{n}_verdict": results.counted(results.verdicts(runs, n)) for n in results.scored_sets(table)}
        rows.append(row)
    return pd.DataFrame(rows).rename(columns=lambda name: name.removeprefix("regularizer.").replace("_", " "))


def _lines(cells: pd.DataFrame) -> list[list[str]]:
    return [[" ".join(text.split()) for text in line] for line in [list(cells.columns), *cells.to_numpy().tolist()]]


def markdown(cells: pd.DataFrame, bold: Sequence[tuple[int, int]] = ()) -> str:
    """Return the table as Markdown. `bold` holds the row and the column of each cell to print in bold."""
    header, *rows = ([re.sub(r"([\\`*_|<\[$&~])", r"\\\1", text) for text in line] for line in _lines(cells))
    for row, column in bold:
        rows[row][column] = f"**{rows[row][column]}**"
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])


def latex(cells: pd.DataFrame, bold: Sequence[tuple[int, int]] = ()) -> str:
    """Return the table as a `tabular` for the package booktabs."""
    header, *rows = ([text.translate(str.maketrans(_LATEX)) for text in line] for line in _lines(cells))
    for row, column in bold:
        rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
    first, *body = (" & ".join(line) + r" \\" for line in [header, *rows])
    begin = rf"\begin{{tabular}}{{{'l' * len(header)}}}"
    return "\n".join(
        [
            "% This needs the package booktabs.",
            begin,
            r"\toprule",
            first,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]
    )


FORMATS = {".md": markdown, ".tex": latex}


def write(cells: pd.DataFrame, stem: Path, bold: Sequence[tuple[int, int]] = ()) -> None:
    """Write `stem`.md and `stem`.tex."""
    for suffix, render in FORMATS.items():
        with replacing(stem.with_suffix(suffix)) as scratch:
            scratch.write_text(render(cells, bold) + "\n", encoding="utf-8")
