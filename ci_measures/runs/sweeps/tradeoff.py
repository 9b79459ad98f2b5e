"""Draws tradeoff.png: a sweep's errors against its held-out dependence."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ci_measures.runs.sweeps import results
from ci_measures.runs.sweeps.results import GAMMA, TOLERANCE, UNPENALISED, as_text, grouped, optional
from ci_measures.system.plots import legend_beside, literal, new_figure, save

_DEPENDENCE = "test_effect_size"
_MARKERS = "os^vP<>"  # seven, beside ten colours, so that many curves stay apart
_MOST_NAMED_POINTS = 24  # more labels would cover the curves
_LABEL_OFFSETS = [(6, 6), (6, -12), (6, 16), (6, -22)]  # in points, in the order in which they are tried


def _draw_point(axes: Any, runs: pd.DataFrame, error: str, **style: Any) -> tuple[float, float]:
    """Draw the mean over seeds with its intervals, and a dot for each seed. An untrusted point is hollow."""
    x, y = runs[_DEPENDENCE].mean(), runs[error].mean()
    (x_low, x_high), (y_low, y_high) = (
        [optional(runs, f"{name}_{end}").mean() for end in ("low", "high")] for name in (_DEPENDENCE, error)
    )
    axes.plot([x_low, x_high, np.nan, x, x], [y, y, np.nan, y_low, y_high], color=style["color"], lw=0.9, alpha=0.45)
    if len(runs) > 1:
        axes.scatter(runs[_DEPENDENCE], runs[error], s=6, color=style["color"], alpha=0.5, linewidths=0)
    is_untrusted = (optional(runs, "test_trustworthy") == 0).any()
    axes.plot(x, y, linestyle="none", zorder=3, markerfacecolor="white" if is_untrusted else style["color"], **style)
    return x, y


def _curves(runs: pd.DataFrame, fields: Sequence[str]) -> Iterator[tuple[list[str], str | None, pd.DataFrame]]:
    """Yield one method's curves: the settings that name each, the field that it runs along, and its runs."""
    varied = [field for field in fields if runs[field].astype(str).nunique(dropna=False) > 1]
    numeric = [field for field in varied if runs[field].dtype.kind in "if" and runs[field].notna().all()]
    along = max(numeric, key=lambda field: field in (GAMMA, TOLERANCE), default=None)
    others = [field for field in varied if field != along]
    for values, part in grouped(runs, others):
        yield [f"{_short(field)}={value}" for field, value in zip(others, values, strict=True)], along, part


def _short(field: str) -> str:
    return "γ" if field == GAMMA else field.rpartition(".")[2]


def _draw(axes: Any, table: pd.DataFrame, fields: Sequence[str], error: str) -> None:
    curves = [
        (method, *curve)
        for method, runs in table.groupby("method", sort=False)
        for curve in _curves(runs, [f for f in fields if method != UNPENALISED or not f.startswith("regularizer.")])
    ]
    for number, ((method, settings, along, runs), marker) in enumerate(zip(curves, itertools.cycle(_MARKERS))):
        style = {"color": "black" if method == UNPENALISED else f"C{number}", "marker": marker, "markersize": 5}
        points = list(runs.groupby(along)) if along else [(None, runs)]
        places = [_draw_point(axes, part, error, **style) for _, part in points]
        label = ", ".join([method, *settings, *([f"by {_short(along)}"] if along else [])])
        axes.plot(*zip(*places, strict=True), label=literal(label), **style)
        if along:
            text = {"textcoords": "offset points", "fontsize": "x-small", "color": style["color"], "in_layout": False}
            for (value, _), place in zip(points, places, strict=True):
                axes.annotate(as_text(value), place, _LABEL_OFFSETS[0], **text)
    name, _, kind = error.rpartition("_")
    if np.isfinite(constant := optional(table, f"{name}_constant_{kind}").mean()):
        axes.axhline(constant, color="0.4", linestyle=":", label="best constant")
        axes.plot(0, constant, marker="x", color="0.4")  # a constant's dependence is 0
    is_chosen = optional(table, "chosen") == 1
    had_rivals = ~is_chosen.groupby(table["method"]).transform("all")
    if chosen := grouped(table[is_chosen & had_rivals], ["method", *fields]):
        ring = {"s": 150, "facecolors": "none", "edgecolors": "crimson", "zorder": 4}
        means = np.array([runs[[_DEPENDENCE, error]].mean() for _, runs in chosen])
        axes.scatter(*means.T, label="chosen on validation rows", **ring)
    if (optional(table, "test_trustworthy") == 0).any():
        axes.plot([], [], "o", color="0.4", markerfacecolor="white", label="p-value not to be trusted")
    ylabel = literal(error.replace("_mse", " MSE").replace("_", " "))
    axes.set(xlabel="dependence on the test rows (effect size)", ylabel=ylabel)


def _separate_labels(axes: Any) -> None:
    """Move each point's label to the first free place beside it, and remove one that has none."""
    taken: list[Any] = []
    offsets = _LABEL_OFFSETS if len(axes.texts) <= _MOST_NAMED_POINTS else []
    for label in list(axes.texts):
        for offset in offsets:
            label.set_position(offset)
            if not (box := label.get_window_extent().padded(1)).count_overlaps(taken):
                taken.append(box)
                break
        else:
            label.remove()


def plot(table: pd.DataFrame, fields: Sequence[str], path: Path) -> None:
    table = table[table["status"] == "ok"]
    table = table.assign(method=results.methods(table).mask(optional(table, "gamma") == 0, UNPENALISED))
    errors, fields = results.errors(table), [field for field in fields if field != "seed"]
    columns = min(len(errors), max(len(results.scored_sets(table)), 2))
    figure, panels = new_figure(columns, math.ceil(len(errors) / columns))
    figure.set_size_inches(1.2 * figure.get_size_inches())
    for axes, error in zip(panels, errors, strict=False):
        _draw(axes, table, fields, error)
    legend_beside(figure, panels[0], "Bars are 95% intervals")
    figure.draw_without_rendering()  # the labels' places are known only once the panels are laid out
    for axes in panels:
        _separate_labels(axes)
    save(figure, path)
