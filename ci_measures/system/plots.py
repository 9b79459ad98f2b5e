"""What every plot shares. Figures are made without pyplot, so no display or global state is involved."""

import os
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ci_measures.system.files import replacing

_LOG_RATIO = 100  # a narrower log axis could have one power of ten to label, or none


def new_figure(columns: int, rows: int = 1) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(max(4.2 * columns, 6), 3.4 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).ravel())
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def literal(text: str) -> str:
    """Return the text escaped, so that matplotlib does not read it as mathematics."""
    return text.replace("$", r"\$")


def whole_ticks(axes: Any) -> None:
    """Put the x axis's ticks on integers."""
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def log_if_wide(axes: Any) -> None:
    """Make the y axis logarithmic, if what has been drawn spans enough powers of ten."""
    low, high = axes.dataLim.intervaly
    if 0 < _LOG_RATIO * low < high:
        axes.set_yscale("log")


def legend_beside(figure: Figure, axes: Any, title: str | None = None) -> None:
    """Put the legend of `axes` to the right of every panel, and enlarge the figure to hold it."""
    legend = figure.legend(
        *axes.get_legend_handles_labels(), loc="outside right center", fontsize="small", frameon=False, title=title
    )
    box = legend.get_window_extent()
    width, height = box.width / figure.dpi, box.height / figure.dpi
    figure.set_size_inches(figure.get_figwidth() + width, max(figure.get_figheight(), height + 0.5))


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110, format=Path(path).suffix[1:] or "png")
