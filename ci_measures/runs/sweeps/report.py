"""Draws results.png: a sweep's figures along one swept field, with bands across seeds."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ci_measures.runs.sweeps.results import GAMMA, grouped, main_figures
from ci_measures.system.plots import legend_beside, literal, new_figure, save

_MOST_TICKS = 8  # this many labelled values fit along an axis
_PANELS_IN_A_ROW = 3
_REPLICATES = ("seed", "repeats")


def draw_band(axes: Any, runs: pd.DataFrame, x: str, y: str, **style: Any) -> None:
    """Draw the mean over rows with the same `x`, in a band from the least to the greatest."""
    bounds = runs.groupby(x)[y].agg(["mean", "min", "max"])
    (line,) = axes.plot(bounds.index, bounds["mean"], **{"marker": "o", "markersize": 4, **style})
    band = axes.vlines if line.get_linestyle() == "None" else functools.partial(axes.fill_between, linewidth=0)
    band(bounds.index, bounds["min"], bounds["max"], color=line.get_color(), alpha=0.2)


def _label_values(axes: Any, values: pd.Series) -> None:
    """Put a tick at each swept number, unless its label would touch the previous one."""
    positive = values[values > 0]
    if len(positive) and positive.max() > 10 * positive.min():
        axes.set_xscale("symlog", linthresh=positive.min())
    ticks = np.sort(values.dropna().unique())
    if not 0 < len(ticks) <= _MOST_TICKS:
        return
    places, kept = axes.xaxis.get_transform().transform(ticks), [0]
    for index, place in enumerate(places[1:], 1):
        if place - places[kept[-1]] >= np.ptp(places) / _MOST_TICKS:
            kept.append(index)
    axes.set_xticks(ticks[kept], [f"{tick:g}" for tick in ticks[kept]])
    axes.minorticks_off()


def plot(table: pd.DataFrame, fields: Sequence[str], path: Path) -> None:
    table = table[table["status"] == "ok"].copy()
    counts = {field: table[field].astype(str).nunique(dropna=False) for field in fields if field not in _REPLICATES}
    varied = [field for field, count in counts.items() if count > 1]
    numeric = [field for field in varied if table[field].dtype.kind in "if"]
    # The field with the most values goes along the axis, which leaves the fewest lines.
    x = max(varied, key=lambda field: (field == GAMMA, counts[field], field in numeric), default="run")
    if x not in numeric:
        table[x] = table[x].map(lambda value: literal(str(value)))
    others = [field for field in varied if field != x]
    if x == GAMMA and "method" in table and table[GAMMA].isna().any() and "regularizer.name" not in others:
        others.append("method")  # the constraint has no place along γ
    lines, figures = grouped(table, others), main_figures(table)
    rows = math.ceil(len(figures) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(figures) / rows)
    figure, panels = new_figure(columns, rows)
    for axes, name in zip(panels, figures, strict=False):
        for number, (values, runs) in enumerate(lines):
            label = literal(", ".join(f"{f.rpartition('.')[2]}={v}" for f, v in zip(others, values, strict=True)))
            style = {"label": label, "color": f"C{number}"}
            if x in numeric and not runs[x].fillna(0).any():  # a method without this field, or with it switched off
                axes.axhline(runs[name].mean(), linestyle="--", **style)
            else:
                draw_band(axes, runs, x, name, linestyle="-" if x in numeric else "none", **style)
        if x in numeric:
            _label_values(axes, table[x])
        else:
            axes.tick_params(axis="x", labelrotation=90)
        axes.set(xlabel=x, ylabel=literal(name))
    for axes in panels[len(figures) :]:
        axes.remove()
    width, height = figure.get_size_inches()
    if x not in numeric:  # room for the labels
        width, height = width + columns * table[x].nunique() / 8, height + rows * table[x].str.len().max() / 14
    figure.set_size_inches(width, height)
    if others:
        legend_beside(figure, panels[0])
    save(figure, path)
