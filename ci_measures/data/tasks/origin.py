"""Where a set's rows came from, and which of them depend on each other."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ci_measures.data.tables.columns import Column
from ci_measures.data.units import MIN_GROUPS, units_of

_TIME_BLOCKS = 12  # for batch means: each block outlasts the autocorrelation, and there are enough for a variance


@dataclasses.dataclass(frozen=True)
class Origin:
    rows: np.ndarray  # positions in the user's file or arrays, from 0
    groups: np.ndarray | None = None  # a code for each row's unit
    time: np.ndarray | None = None
    columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # in the user's own units and labels
    weights: np.ndarray | None = None  # how much each row counts, in the loss, the constraint and the figures
    given: tuple[Column, ...] = ()  # Y as a file has it, before it was encoded

    @classmethod
    def from_columns(
        cls, rows: np.ndarray, groups: list[Column], time: list[Column], columns: Mapping[str, np.ndarray], weights: Any
    ) -> Self:
        return cls(rows, units_of(groups).codes if groups else None, time[0].values if time else None, columns, weights)

    def take(self, rows: np.ndarray) -> Self:
        groups, time, weights = (None if v is None else v[rows] for v in (self.groups, self.time, self.weights))
        columns = {name: values[rows] for name, values in self.columns.items()}
        return type(self)(self.rows[rows], groups, time, columns, weights, tuple(c.take(rows) for c in self.given))

    @property
    def group_count(self) -> int | None:
        return None if self.groups is None else len(np.unique(self.groups))

    @property
    def units(self) -> np.ndarray:
        """Each row's independent unit, for confidence intervals: its group, its block of time, or the row itself."""
        if self.time is not None and np.ptp(self.time) and (self.group_count or 0) < MIN_GROUPS:
            earlier_rows = np.searchsorted(np.sort(self.time), self.time)
            return earlier_rows * _TIME_BLOCKS // len(self.time)
        return np.arange(len(self.rows)) if self.groups is None else self.groups
