"""Builds and prints a sweep's table, which has one row for each run."""

import collections
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

GAMMA, TOLERANCE = "regularizer.gamma", "regularizer.tolerance"
UNPENALISED = "no penalty"
_WARNINGS = ("warnings", "validation_warnings")
_SEPARATOR = " | "
_LAST = (*_WARNINGS, "status", "error", "run")
_PRINTED_WARNINGS = 6


def figures(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return a summary's numbers, the ends of its intervals, its method, its verdicts and its warnings."""
    row: dict[str, Any] = {}
    for key, value in summary.items():
        if key == "method" or (isinstance(value, int | float) and key != "format_version"):
            row[key] = value
        elif key.endswith("_interval") and isinstance(value, list) and len(value) == 2:
            row[key.removesuffix("interval") + "low"], row[key.removesuffix("interval") + "high"] = value
        elif key in _WARNINGS and isinstance(value, list):
            row[key] = _SEPARATOR.join(map(str, value))
    return row | {f"{name}_verdict": verdict for name, verdict in summary.get("verdicts", {}).items()}


def ordered(table: pd.DataFrame, fields: Sequence[str]) -> pd.DataFrame:
    last = [column for column in _LAST if column in table]
    return table[[*fields, *(column for column in table if column not in (*fields, *last)), *last]]


def optional(table: pd.DataFrame, column: str) -> pd.Series:
    """Return a column of numbers, which is NaN in runs that do not have it."""
    return table[column].astype(float) if column in table else pd.Series(np.nan, table.index)


def grouped(table: pd.DataFrame, fields: Sequence[str]) -> list[tuple[Any, pd.DataFrame]]:
    """Return the values and the runs of each combination of the fields. Missing values form a group too."""
    if not fields:
        return [((), table)] if len(table) else []
    return list(table.groupby([table[field].astype(str).fillna("None") for field in fields], sort=False))


def as_text(value: Any) -> str:
    """Return a swept value as a table or a legend shows it."""
    if isinstance(value, float):
        return "–" if np.isnan(value) else f"{value:.10g}"
    return "–" if value is None else str(value)


def methods(table: pd.DataFrame) -> pd.Series:
    """Return each run's method. Two of a user's that have the same name are told apart by their files."""
    names = table.get("regularizer.name", pd.Series("penalty", table.index))
    titles = table.get("method", names).fillna(names)  # a failed run has no method
    is_ambiguous = names.str.contains(":") & (names.groupby(titles).transform("nunique") > 1)
    return titles.mask(is_ambiguous, names).mask(names == "none", UNPENALISED)


def scored_sets(table: pd.DataFrame) -> list[str]:
    """Return the names of the sets whose figures are reported: "test", and then any others but the validation sets."""
    names = [column.removesuffix("_constant_mse") for column in table if column.endswith("_constant_mse")]
    return [name for name in dict.fromkeys(["test", *names]) if name not in ("validation", "ood_validation")]


def verdicts(runs: pd.DataFrame, name: str) -> pd.Series:
    """Return the verdicts on one set. A run that an earlier release finished has none."""
    return runs.get(f"{name}_verdict", pd.Series(index=runs.index, dtype=object)).fillna("not judged")


def counted(words: pd.Series) -> str:
    """Return a count such as "2 within, 1 inconclusive"."""
    return ", ".join(f"{count} {word}" for word, count in words.value_counts().items())


def _present(table: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    return [column for column in dict.fromkeys(columns) if optional(table, column).notna().any()]


def errors(table: pd.DataFrame) -> list[str]:
    """Return the columns that score each set: accuracy and worst-group accuracy for classes, or else the MSE."""
    has_classes = optional(table, "test_accuracy").notna()[table["status"] == "ok"]
    kinds = ["accuracy", "worst_group_accuracy"] if has_classes.any() else []
    kinds += [] if has_classes.all() else ["mse"]
    return _present(table, [f"{name}_{kind}" for kind in kinds for name in scored_sets(table)])


def main_figures(table: pd.DataFrame) -> list[str]:
    """Return the columns that a plot or a paper's table shows."""
    own = [name for name in table.attrs.get("task_figures", ()) if not name.startswith("validation_")]
    return _present(table, [*errors(table), "vcf", *own, "test_error_gap", "test_effect_size", "rejection_rate"])


def describe(table: pd.DataFrame, fields: Sequence[str]) -> str:
    """Return the main columns, and the commonest warnings."""
    shown = [column for column in table if column not in ("run", "error", *_WARNINGS)]
    if "test_mse" in table:
        judged = [f"{name}_verdict" for name in ("validation", *scored_sets(table))]
        shown = [c for c in (*fields, "method", *main_figures(table), *judged, "chosen", "status") if c in table]
    lines = [table[shown].to_string(index=False, float_format="{:.4g}".format)]
    cells = table["warnings"].dropna() if "warnings" in table else ()
    counts = collections.Counter(warning for cell in cells if cell for warning in cell.split(_SEPARATOR))
    for warning, count in counts.most_common(_PRINTED_WARNINGS):
        lines.append(textwrap.fill(f"Warning, in {count} of {len(table)} runs: {warning}", 120, subsequent_indent="  "))
    if len(counts) > _PRINTED_WARNINGS:
        lines.append(f"results.csv has {len(counts) - _PRINTED_WARNINGS} more warnings, each beside its run.")
    return "\n".join(lines)
