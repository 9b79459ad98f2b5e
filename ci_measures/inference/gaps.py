"""The gap in X between each group of Z and the other rows, given Y, as a result reports it."""

import dataclasses

import numpy as np

from ci_measures.inference.query import Query


@dataclasses.dataclass(frozen=True)
class Gap:
    """How far a group's X lies from that of the other rows with the same Y.

    Attributes:
      column: of Z.
      group: one of its levels.
      rows: in the group.
      target: a column of X, or for a category the share of one level, as in "approved=yes".
      gap: in the target's units. None if Y nearly gives the group away, so that no rows compare with it.
      interval: at 95%, for all of a result's gaps at once.
    """

    column: str
    group: str
    rows: int
    target: str
    gap: float | None
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        found = "no comparable rows"
        if self.gap is not None and self.interval is not None:
            found = f"{self.gap:+.3g} ({self.interval[0]:+.3g} to {self.interval[1]:+.3g})"
        return f"{self.column}={self.group}, {self.rows:,} rows: {self.target} {found}"


def named(gaps: np.ndarray | None, query: Query) -> tuple[Gap, ...]:
    """Return the gaps of `methods.default.gaps.measure` with their names, the most certain first."""
    if gaps is None:
        return ()
    targets: list[str | None] = []
    for name, levels in ((column.name, column.levels or ()) for column in query.x_types):
        # Of two levels only one is reported, since the other's gap is its negative.
        targets += [None if len(levels) == 2 and v == min(levels) else f"{name}={v}" for v in levels] or [name]
    groups = [
        (column.name, level, int((column.values == code).sum()))
        for column in query.z_columns
        for code, level in enumerate(column.levels or ())
    ]
    found = []
    for group, row in zip(groups, np.moveaxis(gaps, 0, 2).tolist(), strict=True):
        for target, (gap, low, high) in zip(targets, row, strict=True):
            if target is not None and group[2]:
                values = (None, None) if np.isnan(high - low) else (gap, (low, high))
                # The gaps of two groups mirror each other only to about six digits. Rounded, the smaller comes first.
                certainty = -1.0 if values[0] is None else round(abs(low + high) / (high - low + 1e-300), 2)
                found.append(((-certainty, group[2], group[:2]), Gap(*group, target, *values)))
    return tuple(gap for _, gap in sorted(found, key=lambda item: item[0]))
