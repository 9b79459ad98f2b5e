"""Each figure from its table. Crosses mark published values."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ci_measures.runs.sweeps.report import draw_band
from ci_measures.runs.sweeps.results import GAMMA
from ci_measures.system.plots import new_figure
from experiments.figures import overview, rates

_COLOURS = {"splitkci": "C1", "kci": "C2", "circe": "C3", "gcm": "C4", "hscic": "C5"}


def _colour(name: object) -> str:
    return _COLOURS[str(name).lower()]


def _log_ticks(axes: Any, values: pd.Series) -> None:
    axes.set_xscale("log")
    axes.set_xticks(values.unique(), [f"{value:,}" for value in values.unique()])
    axes.minorticks_off()


def witnesses(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(3, 2)
    pairs = [("x", "z"), ("x", "f"), ("z", "g"), ("f", "g"), ("z", "g_given_y"), ("f_given_y", "g_given_y")]
    names = {"f": "f(x)", "g": "g(z)", "f_given_y": "f(x), given Y", "g_given_y": "g(z, y), centred given Y"}
    for axes, (first, second) in zip(panels, pairs, strict=True):
        points = axes.scatter(table[first], table[second], c=table["y"], s=3, cmap="coolwarm", rasterized=True)
        axes.set(xlabel=names.get(first, first), ylabel=names.get(second, second))
        if first not in "xz" or second == "z":
            axes.set_title(f"correlation {table[first].corr(table[second]):.2f}")
    figure.colorbar(points, ax=panels, label="y")
    return figure


def _dsprites_panel(axes: Any, runs: pd.DataFrame, error: str) -> None:
    for (protocol, name), curve in runs.groupby(["protocol", "regularizer.name"]):
        if name == "none":
            axes.axhline(curve[error].mean(), color="0.3", linestyle="--", label="no penalty")
        elif protocol == "paper":
            style = {"linestyle": "-" if curve[GAMMA].nunique() > 1 else "", "color": _colour(name)}
            draw_band(axes, curve, GAMMA, error, label=str(name).upper(), **style)
        elif protocol == "narrow":
            style = {"linestyle": "--", "color": "C1", "markerfacecolor": "white"}
            draw_band(axes, curve, GAMMA, error, label="CIRCE, bandwidth 0.07 on Z", **style)
        else:
            style = {"linestyle": "--", "color": "C9", "markerfacecolor": "white"}
            draw_band(axes, curve, GAMMA, error, label="normalised CIRCE at our defaults", **style)
            axes.axhline(curve.loc[curve[GAMMA].isna(), error].mean(), color="C0", label="our default, the constraint")
        if error == "ood_mse":  # no penalty has no γ, so its cross stands at the least
            places = curve[GAMMA].replace(0, runs.loc[runs[GAMMA] > 0, GAMMA].min())
            axes.plot(places, curve["published"], "x", color=_COLOURS.get(str(name), "0.3"))


def dsprites(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(2, 2)
    floor = table.loc[table["task.law"] == "ood", "ood_mse"].mean()
    errors = {"ood_mse": "OOD MSE", "test_mse": "in-domain MSE"}
    for axes, (error, law) in zip(panels, itertools.product(errors, ("linear", "nonlinear")), strict=True):
        _dsprites_panel(axes, table[table["task.law"] == law], error)
        axes.axhline(floor, color="0.3", linestyle=":", label="trained on OOD")
        axes.set(xscale="log", xlabel="γ", ylabel=errors[error], title=law, ylim=(0, None))
    title = "filled: the paper's protocol    × published"
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, title=title)
    return figure


def bandwidths(table: pd.DataFrame) -> Figure:
    figure, (axes,) = new_figure(1)
    grid = table.pivot_table("ood_mse", "regularizer.bandwidth_x", GAMMA)
    figure.colorbar(axes.imshow(grid, cmap="YlOrRd", aspect="auto", origin="lower"), label="OOD MSE")
    for (row, column), value in np.ndenumerate(grid):
        axes.text(column, row, f"{value:.3f}", ha="center", va="center", backgroundcolor="white")
    axes.set_xticks(range(grid.shape[1]), [f"{value:g}" for value in grid.columns])
    axes.set_yticks(range(grid.shape[0]), [f"{value:g}" for value in grid.index])
    axes.set(xlabel="γ", ylabel="bandwidth on the prediction", title="CIRCE, non-linear dSprites")
    return figure


def kernels(table: pd.DataFrame) -> Figure:
    figure, (axes,) = new_figure(1)
    labels = [
        f"Z: bandwidth {z:g}" if z > 0 else f"features: bandwidth {x:g}" if x > 0 else "combined (default)"
        for x, z in zip(table["regularizer.bandwidth_x"], table["regularizer.bandwidth_z"], strict=True)
    ]
    axes.bar_label(axes.barh(labels, table["ood_mse"]), fmt="%.3f", padding=2)
    axes.set(xlabel="OOD MSE", title="normalised CIRCE, linear dSprites")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    return figure


def counterfactual(table: pd.DataFrame) -> Figure:
    figure, (axes,) = new_figure(1)
    for name, runs in table.groupby("regularizer.name"):
        means = runs.groupby(GAMMA)[["vcf", "test_mse"]].mean()
        axes.plot(means["vcf"], means["test_mse"], "o-", label=name, color=_COLOURS.get(str(name), "k"))
    constrained = table[table[GAMMA].isna()]
    axes.plot(constrained["vcf"].mean(), constrained["test_mse"].mean(), "*", markersize=12, label="constraint")
    axes.set(xscale="log", xlabel="VCF", ylabel="MSE", title="counterfactual task, one point for each γ")
    axes.legend()
    return figure


def convergence(table: pd.DataFrame) -> Figure:
    figure, panels = new_figure(3)
    layouts = {
        "batch": ("std", "batch size (M = 2,000)", "CIRCE, mean ± s.d."),
        "fit": ("std", "M (batch 1,024)", "CIRCE, mean ± s.d."),
        "bias": ("sem", "regression rows", "value under the null, mean ± s.e."),
    }
    for axes, (panel, (error, xlabel, ylabel)) in zip(panels, layouts.items(), strict=True):
        for name, rows in table[table["panel"] == panel].groupby("measure"):
            axes.errorbar(rows["size"], rows["mean"], rows[error], fmt="o-", capsize=3, label=name, color=_colour(name))
        axes.set(xlabel=xlabel, ylabel=ylabel)
        _log_ticks(axes, rows["size"])
    panels[2].axhline(0, color="0.5", linestyle=":")
    panels[2].legend()
    return figure


_OF_RATES = (rates.circle, rates.squared, rates.rat, rates.cars)
DRAWINGS: dict[str, Callable[[pd.DataFrame], Figure]] = {
    draw.__name__: draw for draw in (witnesses, dsprites, bandwidths, kernels, counterfactual, convergence, *_OF_RATES)
} | {"overview": overview.draw, "positions": dsprites}
