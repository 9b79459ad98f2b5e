"""A classifier's errors in each protected group and class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ci_measures.data.tables.columns import Column
from ci_measures.training.scoring import intervals


def measure(
    wrong: np.ndarray,
    classes: np.ndarray,
    class_names: Sequence[str],
    protected: Sequence[Column],
    units: np.ndarray,
    weights: np.ndarray,
) -> list[dict[str, Any]]:
    """A record for each group and true class that has rows, and one whose class is None for the whole group."""

    def figures(rows: np.ndarray) -> dict[str, Any]:
        low, high = intervals.of_rate(wrong[rows], units[rows], weights[rows])
        rate = float(np.average(wrong[rows], weights=weights[rows]))
        return {"rows": len(rows), "error_rate": rate, "low": low, "high": high}

    records = []
    for column in protected:
        for group, members in pd.Series(np.arange(len(wrong))).groupby(column.values):
            rows, place = members.to_numpy(), {"column": column.name, "group": (column.levels or ())[int(group)]}
            records.append({**place, "class": None, **figures(rows)})
            for code in np.unique(classes[rows]):
                records.append({**place, "class": class_names[code], **figures(rows[classes[rows] == code])})
    return records


def over_cells(records: Sequence[Mapping[str, Any]]) -> dict[str, float | None]:
    """The least and the mean accuracy of a group in a class, and the widest gap: the equalised-odds gap."""
    if not records:
        return dict.fromkeys(("worst_group_accuracy", "mean_group_accuracy", "error_gap"))
    cells = pd.DataFrame(records).dropna(subset="class")
    rates = cells.groupby(["column", "class"])["error_rate"]
    return {
        "worst_group_accuracy": float(1 - cells["error_rate"].max()),
        "mean_group_accuracy": float(1 - cells["error_rate"].mean()),
        "error_gap": float((rates.max() - rates.min()).max()),
    }
