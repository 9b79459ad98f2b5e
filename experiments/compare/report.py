"""The comparison's table and figure, from the runs of each method's chosen setting."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ci_measures.runs.sweeps import paper_tables
from ci_measures.system.plots import literal, new_figure, save
from experiments.compare.studies import STUDIES

_PANELS_IN_A_ROW = 4
_THREE_DECIMALS = 0.1  # every figure is below 1


def is_better_when_lower(figure: str) -> bool:
    return figure.endswith(("mse", "gap", "effect_size"))


def _rows(chosen: pd.DataFrame) -> Iterator[tuple[str, str, str, pd.DataFrame]]:
    """Yield each task's title with each of its figures, that figure's label, and the task's runs."""
    for name, runs in chosen.groupby("study", sort=False):
        study = STUDIES[str(name)]
        for figure, label in study.figures.items():
            yield study.title, figure, f"{label} {'↓' if is_better_when_lower(figure) else '↑'}", runs


def table(chosen: pd.DataFrame) -> tuple[pd.DataFrame, list[tuple[int, int]]]:
    """Return the table's text, and the place of the best mean in each row."""
    methods, lines, best = list(chosen["method"].unique()), [], []
    for row, (title, figure, label, runs) in enumerate(_rows(chosen)):
        values = [runs.loc[runs["method"] == method, figure] for method in methods]
        cells = [paper_tables.mean_and_deviation(column, _THREE_DECIMALS) for column in values]
        means = np.array([column.mean() for column in values])
        best.append((row, 3 + int(np.nanargmin(means if is_better_when_lower(figure) else -means))))
        lines.append([title, label, str(runs["seed"].nunique()), *cells])
    return pd.DataFrame(lines, columns=["task", "figure", "seeds", *methods]), best


def plot(chosen: pd.DataFrame, path: Path) -> None:
    methods, rows = list(chosen["method"].unique()), list(_rows(chosen))
    columns = min(len(rows), _PANELS_IN_A_ROW)
    figure, panels = new_figure(columns, math.ceil(len(rows) / columns))
    for number, (axes, (title, name, label, runs)) in enumerate(zip(panels, rows, strict=False)):
        for place, method in enumerate(methods):
            values = runs.loc[runs["method"] == method, name]
            axes.plot(values, np.full(len(values), place), ".", color=f"C{place}", alpha=0.4)
            axes.plot(values.mean(), place, "|", color=f"C{place}", markersize=18, markeredgewidth=2.5)
        axes.set_yticks(range(len(methods)), list(map(literal, methods)))
        axes.tick_params(labelleft=number % columns == 0)
        axes.locator_params(axis="x", nbins=5)
        axes.set(title=title, xlabel=label, ylim=(len(methods) - 0.5, -0.5))
    for axes in panels[len(rows) :]:
        axes.remove()
    figure.supxlabel("A dot is one seed, and a bar is the mean.", fontsize="medium")
    save(figure, path)
