"""The plot of a test's result."""

import os
from collections.abc import Mapping

from matplotlib.figure import Figure

from ci_measures._plots import literal, new_figure, save
from ci_measures.inference.result import Result


def plot_result(result: Result, path: str | os.PathLike[str] | None) -> Figure:
    profiles = result.profiles[:3] if result.test_rows else ()
    figure, (null_axes, *profile_axes) = new_figure(1 + len(profiles))
    figure.suptitle(literal(result.finding()), wrap=True, fontsize="medium")
    if result.null_draws:
        null_axes.hist(result.null_draws, bins=40, density=True, color="0.75", label="if independent")
    null_axes.axvline(result.statistic, color="C3", label=f"observed, p = {result.pvalue:.3g}")
    null_axes.set(xlabel=f"statistic ({result.method})", ylabel="density")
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
    column: str, results: Mapping[str, Result], adjusted: Mapping[str, float], path: str | os.PathLike[str]
) -> None:
    """One effect size and interval for each value of a column."""
    figure, (axes,) = new_figure(1)
    figure.set_size_inches(8, 1.5 + 0.25 * len(results))
    for row, (value, result) in enumerate(results.items()):
        colour = "C3" if adjusted[value] <= 0.05 else "0.5"
        axes.plot(result.effect_interval, [row, row], color=colour)
        axes.plot(result.effect_size, row, "o", color=colour)
    axes.set_yticks(range(len(results)), [literal(value) for value in results])
    axes.set(xlabel="effect size and 95% interval (red: adjusted p ≤ 0.05)", title=literal(column), xlim=(0, None))
    axes.invert_yaxis()
    save(figure, path)
