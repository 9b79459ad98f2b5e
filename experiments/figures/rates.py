"""The figures of tests' error rates. Bars are 95% intervals, and crosses are published values."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.stats
from matplotlib.figure import Figure

from ci_measures.studies.level_and_power import LEVEL
from ci_measures.system.plots import new_figure

# (protocol, method, split_z): the label and the colour.
_CURVES = {
    ("paper", "circe", False): ("CIRCE", "C3"),
    ("paper", "kci", False): ("KCI", "C2"),
    ("paper", "splitkci", True): ("SplitKCI", "C1"),
    ("paper", "splitkci", False): ("SplitKCI (A only)", "C5"),
    ("paper", "gcm", False): ("GCM", "C4"),
    ("defaults", "splitkci", False): ("SplitKCI at our defaults", "C9"),
    ("defaults", "auto", False): ("our default test", "C0"),
}
_DODGE = 0.07  # of the distance between two settings, so that intervals do not hide each other


def _interval(runs: pd.DataFrame, y: str) -> np.ndarray:
    """Clopper and Pearson's for a rate; for a p-value, its range over the splits."""
    if y == "median_pvalue":
        return runs[["least_pvalue", "greatest_pvalue"]].to_numpy().T
    counts = zip(runs[y], runs["repeats"], strict=True)
    return np.array([scipy.stats.binomtest(round(rate * n), n).proportion_ci() for rate, n in counts]).T


def _draw(axes: Any, table: pd.DataFrame, x: str, y: str = "error_rate") -> None:
    """One curve for each test, with the settings of `x` evenly spaced."""
    settings, curves = sorted(table[x].unique()), dict(list(table.groupby(["protocol", "method", "split_z"])))
    drawn = [key for key in _CURVES if key in curves]
    for index, key in enumerate(drawn):
        (label, colour), runs = _CURVES[key], curves[key].sort_values(x)
        places = runs[x].map(settings.index) + _DODGE * (index - (len(drawn) - 1) / 2)
        is_paper, distances = key[0] == "paper", np.abs(_interval(runs, y) - runs[y].to_numpy())
        line = ("-" if is_paper else "--") * pd.api.types.is_numeric_dtype(table[x])
        style = {"color": colour, "markersize": 4, "linewidth": 1, "markerfacecolor": colour if is_paper else "white"}
        axes.errorbar(places, runs[y], distances, fmt=f"o{line}", label=label, **style)
        axes.plot(places, runs["published"], "x", color=colour, markersize=8)
    axes.set_xticks(range(len(settings)), settings)


def _finished(figure: Figure, nulls: list[Any]) -> Figure:
    for axes in nulls:
        axes.axhline(LEVEL, color="0.5", linestyle=":")
    handles = {label: h for axes in figure.axes for h, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    labels = [label for label, _ in _CURVES.values() if label in handles]
    has_published = any(line.get_marker() == "x" and np.isfinite(line.get_ydata()).any() for line in nulls[0].lines)
    title = "filled: the paper's protocol" + "    × published" * has_published
    figure.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=3, title=title)
    figure.set_figheight(figure.get_figheight() + 1)
    return figure


def circle(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(2)
    for axes, (null, title) in zip(panels, {"gamma": "gamma null", "wild": "wild bootstrap"}.items(), strict=True):
        _draw(axes, table[table["null"] == null], "rows")
        axes.set(xlabel="N", ylabel="Type I error", title=title, ylim=(0, 0.7))
    return _finished(figure, panels)


def squared(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(2, 2)
    for axes, ((dependent, rows), runs) in zip(panels, table.groupby(["dependent", "rows"]), strict=True):
        _draw(axes, runs, "extra_rows", "rejection_rate")
        ylabel = "power" if dependent else "Type I error"
        axes.set(xlabel="extra regression pairs", ylabel=ylabel, title=f"{rows} test rows", ylim=(-0.03, 1.03))
    return _finished(figure, panels[:2])


def rat(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(2)
    for axes, (dependent, runs) in zip(panels, table.groupby("dependent"), strict=True):
        _draw(axes, runs, "rows")
        axes.set(xlabel="N", ylabel="Type II error" if dependent else "Type I error", ylim=(-0.03, 1.03))
    return _finished(figure, panels[:1])


def cars(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(3)
    table = table.assign(state=table["law"].str.removeprefix("cars:").str.upper())
    _draw(panels[0], table[~table["dependent"]], "state")
    panels[0].set(title="simulated null", ylabel="Type I error", ylim=(0, None))
    for axes, (grouped, runs) in zip(panels[1:], table[table["dependent"]].groupby("use_groups"), strict=True):
        _draw(axes, runs, "state", "median_pvalue")
        axes.set(title="real rows, " + ("by zip code" if grouped else "pooled"), ylabel="p-value", yscale="log")
    return _finished(figure, panels)
