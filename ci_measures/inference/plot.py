"""Plots of one test's result, and of several tests' effect sizes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from ci_measures.inference.gaps import Gap
from ci_measures.inference.result import Result
from ci_measures.system.plots import literal, new_figure, save

_SHOWN_GAPS, _PANELS = 12, 3


def _draw_gaps(axes: Any, gaps: Sequence[Gap]) -> None:
    """Draw the gaps that are in the same units as the first."""
    shown = [(gap, gap.interval) for gap in gaps if gap.target == gaps[0].target and gap.interval][:_SHOWN_GAPS]
    for row, (gap, (low, high)) in enumerate(shown):
        colour = "0.5" if low <= 0 <= high else "C3"
        axes.plot([low, high], [row, row], color=colour)
        axes.plot(gap.gap, row, "o", color=colour)
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.set_yticks(range(len(shown)), [literal(f"{gap.column}={gap.group}") for gap, _ in shown])
    axes.set(xlabel=f"gap in {literal(gaps[0].target)} (simultaneous 95% intervals)", ylim=(len(shown) - 0.5, -0.5))


def plot_result(result: Result, pvalue: str, path: str | os.PathLike[str] | None) -> Figure:
    has_gaps = any(gap.interval for gap in result.gaps)
    profiles = result.profiles[: _PANELS - has_gaps] if result.test_rows else ()
    figure, (null_axes, *profile_axes) = new_figure(1 + has_gaps + len(profiles))
    if has_gaps:
        _draw_gaps(profile_axes.pop(0), result.gaps)
    figure.suptitle(literal(result.finding()), wrap=True, fontsize="medium")
    if result.null_draws:
        null_axes.hist(result.null_draws, bins=40, density=True, color="0.75", label="if independent")
    null_axes.axvline(result.statistic, color="C3", label=f"observed, p-value {pvalue}")
    null_axes.set(xlabel=f"statistic ({literal(result.method)})", ylabel="density")
    null_axes.legend()
    for axes, profile in zip(profile_axes, profiles, strict=True):
        is_category = isinstance(profile.places[0], str)
        places = [literal(str(place)) for place in profile.places] if is_category else list(profile.places)
        errors = [2 * error for error in profile.errors]
        axes.errorbar(places, profile.values, errors, fmt="o" if is_category else "o-", capsize=3)
        axes.axhline(0, color="0.6", linewidth=0.8)
        axes.set(xlabel=literal(profile.column), ylabel="local share of effect size² (± 2 s.e.)")
        axes.tick_params(axis="x", labelrotation=45 * is_category)
    if path is not None:
        save(figure, path)
    return figure


def plot_effects(
    title: str,
    results: Mapping[str, Result],
    adjusted: Mapping[str, float],
    level: float,
    path: str | os.PathLike[str] | None,
) -> Figure:
    """Plot the effect size and its interval for each of several results."""
    figure, (axes,) = new_figure(1)
    figure.set_size_inches(8, 1.7 + 0.25 * len(results))
    for row, (name, result) in enumerate(results.items()):
        if not result.test_rows:
            axes.text(0, row, " not testable", color="0.5", verticalalignment="center")
            continue
        colour = "C3" if adjusted[name] <= level else "0.5"
        axes.plot(result.effect_interval, [row, row], color=colour)
        face = colour if result.trustworthy else "white"
        axes.plot(result.effect_size, row, "o", color=colour, markerfacecolor=face, clip_on=False)
    axes.set_yticks(range(len(results)), [literal(name) for name in results])
    doubted = "" if all(result.trustworthy for result in results.values()) else "; hollow: see warning"
    axes.set(xlabel=f"effect size and 95% interval (red: adjusted p ≤ {level:g}{doubted})", title=literal(title))
    axes.set(xlim=(0, None), ylim=(len(results) - 0.5, -0.5))
    if path is not None:
        save(figure, path)
    return figure
