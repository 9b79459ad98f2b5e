"""The checked rows that a test works on."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import Rows, as_rows, is_traced
from ci_measures.core.variables import Variable
from ci_measures.methods.serial import Timeline
from ci_measures.regression.groups import Groups

MIN_ROWS = 20


def check_rows(rows: int, which: str = "") -> None:
    if rows < MIN_ROWS:
        raise ValueError(f"too few rows: {rows}{which}, and a test needs {MIN_ROWS}")


@dataclasses.dataclass(frozen=True)
class Side:
    """X or Z with its Y: the sample's rows first, then any extra pairs."""

    values: Variable
    y: Variable
    groups: Groups | None
    calendar: Variable | None = None  # the weekdays and so on of Y's dates
    dates: Variable | None = None  # the side's own dates, in seconds on the local clock

    def take(self, rows: Rows) -> "Side":
        """Return the side at these rows, without groups."""
        calendar, dates = (part and part.take(rows) for part in (self.calendar, self.dates))
        return Side(self.values.take(rows), self.y.take(rows), None, calendar, dates)

    def in_groups(self, groups: Groups | None) -> Self:
        """Return the side with these groups for the sample's rows, and each extra pair as a unit of its own."""
        return dataclasses.replace(self, groups=None if groups is None else groups.extended(len(self.y.values)))


@dataclasses.dataclass(frozen=True)
class Sample:
    x: Side
    z: Side
    y: Variable
    groups: Groups | None
    timeline: Timeline | None = dataclasses.field(default=None, kw_only=True)
    groups_are_inferred: bool = dataclasses.field(default=False, kw_only=True)

    @property
    def rows(self) -> int:
        return len(self.y.values)

    def has_extras(self, side: Side) -> bool:
        return len(side.y.values) > self.rows

    @classmethod
    def from_arrays(cls, x: Any, z: Any, y: Any) -> Self:
        """Return a sample of independent rows of numbers."""
        x_side, z_side, given = (
            Variable(values, (False,) * values.shape[1], tuple(f"{role}[{i}]" for i in range(values.shape[1])))
            for role, values in zip("xzy", (x, z, y), strict=True)
        )
        return cls(Side(x_side, given, None), Side(z_side, given, None), given, None)


def as_matrices(x: Any, z: Any, y: Any) -> tuple[jax.Array, ...]:
    """Return the arguments of a direct call, checked as far as traced arrays can be."""
    given = {"x": x, "z": z, "y": np.zeros((len(x), 0)) if y is None else y}
    for name, values in given.items():
        if not is_traced(values) and not np.isfinite(np.asarray(values, float)).all():
            raise ValueError(f"{name} has missing or infinite values")
    matrices = {name: as_rows(v if is_traced(v) else np.asarray(v), jnp).astype(float) for name, v in given.items()}
    checks.same_length(**matrices)
    check_rows(len(x))
    return tuple(matrices.values())
