"""Compares the groups of Z within each class of Y, so that a gap in a small cell is not lost in an average."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from ci_measures.data.tables.columns import Column, as_category
from ci_measures.data.units import MIN_GROUPS, units_of
from ci_measures.inference import subgroups
from ci_measures.inference.events import by_column, events_of, x_residuals
from ci_measures.inference.query import Query
from ci_measures.inference.rates import Differences, Sampling
from ci_measures.methods.default import conditions
from ci_measures.methods.default.gaps import MOST_GROUPS, MOST_TARGETS, charged
from ci_measures.methods.report import RawResiduals
from ci_measures.regression.groups import Groups, subset
from ci_measures.residuals.features import LARGE_ENTRIES

FEW_VALUES = 10  # a column of numbers with at most so many values is taken as codes or grades
_TAIL = 0.025  # of a 95% interval
_CLOSE = 0.2  # deviations. No range of either of two columns can follow so small a difference between them
_MOST_CELLS = 2000  # with more, some are almost always empty
_PROBED_ROWS = 1000  # enough to show that a column has many values, without sorting it all


@dataclasses.dataclass(frozen=True)
class Cell:
    """One group in one class, and its worst gap from another group in that class.

    Attributes:
      column: of Z.
      group: one of its levels.
      given: the class, as in "income=high". Empty if Y has no classes.
      rows: in the cell.
      units: how many independent rows, groups or stretches of time they lie in.
      event: whose rates are compared, as in "approved=yes" or "score above 0.4".
      against: the other group.
      gap: this group's rate less the other's. None if too few rows allow a comparison.
      interval: at 95%, for all gaps of all cells at once.
      bound: the far end of this gap's own 95% interval, as a distance from 0.
    """

    column: str
    group: str
    given: str
    rows: int
    units: int
    event: str | None = None
    against: str | None = None
    gap: float | None = None
    interval: tuple[float, float] | None = None
    bound: float | None = None

    @property
    def least(self) -> float:
        """The distance of the interval from 0."""
        return max(self.interval[0], -self.interval[1], 0.0) if self.interval else 0.0

    @property
    def name(self) -> str:
        size = f"{self.rows:,} row{'s' * (self.rows != 1)}" if self.rows else "no rows"
        size += f" in {self.units:,} unit{'s' * (self.units != 1)}" if self.units < self.rows else ""
        return f"{self.column}={self.group}{' with ' * bool(self.given)}{self.given} ({size})"

    def __str__(self) -> str:
        if self.gap is None or self.interval is None:
            return self.name
        return (
            f"{self.name} differs from {self.column}={self.against} in the rate of {self.event} "
            f"by {self.gap:+.3f} ({self.interval[0]:+.3f} to {self.interval[1]:+.3f})"
        )


class Comparison(NamedTuple):
    cells: tuple[Cell, ...] = ()  # the worst first
    obstacle: str = ""  # why Z's groups could not be compared
    is_adjusted: bool = False  # whether the gaps rest on regressions on Y's numbers
    is_stratified: bool = False  # whether Z is all groups and Y all classes, so that no regression was needed
    is_complete: bool = False  # whether the gaps cover all dependence: X and Z are one category each, and Y classes


class _Classes(NamedTuple):
    """The sets of rows within which groups are compared."""

    rows: Groups
    name: Callable[[int], str]  # of the class that a row is in

    @classmethod
    def of(cls, columns: list[Column], rows: int) -> Self:
        def name(row: int) -> str:
            return ", ".join(f"{c.name}={c.text(c.values[row])}" for c in columns)

        return cls(units_of(columns) if columns else Groups(np.zeros(rows, int)), name)

    @classmethod
    def of_subgroup(cls, name: str, holds: np.ndarray) -> Self:
        return cls(Groups.from_labels(holds), lambda row: name if holds[row] else f"anything but {name}")


class _Stratum(NamedTuple):
    """The cells of one class of Y and one column of Z that are large enough to compare."""

    cells: list[Cell]
    events: list[str]
    differences: Differences


def _has_few_values(values: np.ndarray) -> bool:
    return all(len(np.unique(some)) <= FEW_VALUES for some in (values[:_PROBED_ROWS], values))


def _class_columns(query: Query) -> list[Column]:
    classes = (column for column in query.y_columns if column.levels or _has_few_values(column.values))
    return [column if column.levels else as_category(column.name, column.values) for column in classes]


def needs_regression(query: Query) -> bool:
    """Return whether Y holds numbers, for which the gaps must be adjusted."""
    return len(_class_columns(query)) < len(query.y.names)


def _units(query: Query, classes: Groups, raw_residuals: RawResiduals | None) -> tuple[Groups | None, float]:
    """Return the units that are taken as independent, and the factor by which that understates a variance."""
    if query.timeline is None:
        return query.groups, 1.0
    sides = raw_residuals[:2] if raw_residuals else [side.values.with_indicators() for side in (query.x, query.z)]
    x, z = (values - (classes.sum(values) / classes.sizes[:, None])[classes.codes] for values in sides)
    x, z = (values / (np.abs(values).max(axis=0) + 1e-12) for values in (x, z))  # or their squares could overflow
    x, z = (values / (values.std(axis=0) + 1e-12) for values in (x, z))
    return query.timeline.memory([(x, z), (np.abs(x), z)])[:2]


def _cells(column: Column, given: str, members: np.ndarray, sampling: Sampling) -> list[Cell]:
    rows, units = np.count_nonzero(members, axis=0), np.count_nonzero(sampling.by_unit(members), axis=0)
    sizes = zip(column.levels or (), rows.tolist(), units.tolist(), strict=True)
    return [Cell(column.name, level, given, *size) for level, *size in sizes]


def _with_worst_gaps(stratum: _Stratum, comparisons: int, margin: float, bias_share: float) -> Iterator[Cell]:
    """Yield each cell with the gap that is furthest beyond the margin, or else the one that may be largest."""
    differences = stratum.differences
    gaps, low, high = charged(differences.gaps, *differences.limits(_TAIL / comparisons), bias_share)
    own_low, own_high = differences.limits(_TAIL)
    least, bound = np.maximum(low, -high), np.maximum(-own_low, own_high)
    # A gap beyond the margin outranks any bound, which is at most 1. A cell is never compared with itself.
    badness = np.where(least > margin, 1 + least, bound) - 3 * np.eye(len(stratum.cells))
    for index, cell in enumerate(stratum.cells):
        event, other = divmod(int(badness[:, index].argmax()), len(stratum.cells))
        at = event, index, other
        yield dataclasses.replace(
            cell,
            event=stratum.events[event],
            against=stratum.cells[other].group,
            gap=float(gaps[at].clip(-1, 1)),
            interval=(float(low[at]), float(high[at])),
            bound=float(bound[at]),
        )


def worst_first(cells: Sequence[Cell], margin: float) -> tuple[Cell, ...]:
    """Return the cells beyond the margin, then those too small to compare, then the rest."""

    def rank(cell: Cell) -> tuple[float, float, int, str]:
        beyond = cell.least if cell.least > margin else 0.0
        return -round(beyond, 9), -round(np.inf if cell.bound is None else cell.bound, 9), cell.units, cell.name

    return tuple(sorted(cells, key=rank))


def _in_classes(
    query: Query,
    classes: _Classes,
    raw_residuals: RawResiduals | None,
    x_parts: Sequence[np.ndarray | None],
    margin: float,
    weights: np.ndarray | None,
) -> Comparison:
    """Return the gaps between Z's groups within the classes. Any `raw_residuals` adjust them for Y's numbers."""
    x, z = query.x_columns, [column for column in query.z_columns if column.levels]
    widths = [len(column.levels or ()) for column in z]
    count = len(classes.rows.sizes) * sum(widths)
    if count > _MOST_CELLS or max(widths) > MOST_GROUPS or max(widths) * query.rows > LARGE_ENTRIES:
        return Comparison(obstacle=f"{count:,} cells of a class and a group are too many to compare; merge some")
    z_parts = by_column(raw_residuals and raw_residuals.groups, widths)
    units, inflation = _units(query, classes.rows, raw_residuals)
    weights = np.ones(query.rows) if weights is None else weights
    uncompared, strata = [], []
    for rows in np.split(classes.rows.order, classes.rows.starts[1:]):
        given, sampling = classes.name(rows[0]), Sampling(weights[rows], subset(units, rows), inflation)
        for column, width, part in zip(z, widths, z_parts, strict=True):
            members = (column.values[rows, None] == np.arange(width)).astype(float)
            found = _cells(column, given, members, sampling)
            large = np.flatnonzero([cell.units >= MIN_GROUPS for cell in found])
            uncompared += [cell for cell in found if cell.units < MIN_GROUPS and width > 1]
            if len(large) > 1:
                kept = members[:, large].any(axis=1)
                some = rows[kept]
                events = events_of(x, x_parts, some)
                differences = Differences.estimate(
                    events,
                    members[kept][:, large],
                    None if part is None else part[some][:, large],
                    Sampling(weights[some], subset(units, some), inflation),
                )
                strata.append(_Stratum([found[i] for i in large], [event.name for event in events], differences))
    comparisons = sum(len(s.events) * len(s.cells) * (len(s.cells) - 1) // 2 for s in strata)
    share = raw_residuals.bias_share if raw_residuals else 0.0
    compared = [cell for stratum in strata for cell in _with_worst_gaps(stratum, comparisons, margin, share)]
    is_stratified = raw_residuals is None and len(z) == len(query.z.values.names)
    return Comparison(
        worst_first(compared + uncompared, margin),
        is_adjusted=raw_residuals is not None,
        is_stratified=is_stratified,
        is_complete=is_stratified and len(x) == len(z) == 1 and x[0].levels is not None,
    )


def _scanned_columns(query: Query) -> Iterator[Column]:
    """Yield the columns of Y and of its calendar, and the percentiles of any difference between close columns."""
    y = conditions.widened(query.x.take(slice(query.rows)), _CLOSE)
    types = {own.name: own for own in query.y_types}
    for name, values in zip(y.names, y.values.T, strict=True):
        if name in types:
            yield dataclasses.replace(types[name], values=values)
        else:
            yield Column(f"percentile of the {name}", 100 * np.searchsorted(np.sort(values), values) // len(values))


def _subgroups(
    query: Query, raw_residuals: RawResiduals, x_parts: Sequence[np.ndarray | None], margin: float
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the subgroups of Y in which a gap is larger than its average."""
    events = np.column_stack([event.residual for event in events_of(query.x_columns, x_parts, np.arange(query.rows))])
    events, groups = (values - values.mean(axis=0) for values in (events, raw_residuals.groups))
    units, inflation = _units(query, Groups(np.zeros(query.rows, int)), raw_residuals)
    if units is not None:
        inflation *= max(units.design_effect(events * group[:, None]) for group in groups.T)
    return subgroups.Search(events, groups, inflation).subgroups(list(_scanned_columns(query)), margin)


def _finer_classes(
    query: Query,
    classes: list[Column],
    raw_residuals: RawResiduals | None,
    x_parts: Sequence[np.ndarray | None],
    margin: float,
) -> Iterator[_Classes]:
    """Yield classes that show a gap which the average hides, because it changes its sign or holds on few rows."""
    groups = [column for column in query.z_columns if column.levels]
    for column in groups if len(groups) > 1 else ():
        yield _Classes.of([*classes, column], query.rows)
    for name, holds in () if raw_residuals is None else _subgroups(query, raw_residuals, x_parts, margin):
        yield _Classes.of_subgroup(name, holds)


def compare(
    query: Query, raw_residuals: RawResiduals | None, margin: float, weights: np.ndarray | None = None
) -> Comparison:
    """Return the gaps between Z's groups within Y's classes. `raw_residuals` are used only if Y holds numbers."""
    if all(len(column.levels or ()) < 2 for column in query.z_columns):
        return Comparison()
    if len(query.x_columns) > MOST_TARGETS:
        return Comparison(obstacle=f"groups are compared in at most {MOST_TARGETS} columns of X")
    classes = _class_columns(query)
    if len(classes) == len(query.y.names):
        raw_residuals = None
    elif raw_residuals is None:
        return Comparison(
            obstacle=f"given numbers, only the default test compares groups, up to {MOST_GROUPS} of them in "
            f"{MOST_TARGETS} columns or levels of X"
        )
    x_parts = list(x_residuals(query, raw_residuals))
    found = _in_classes(query, _Classes.of(classes, query.rows), raw_residuals, x_parts, margin, weights)
    if not found.cells or any(cell.bound is None or cell.bound > margin for cell in found.cells):
        return found
    finer = _finer_classes(query, classes, raw_residuals, x_parts, margin)
    cells = (cell for own in finer for cell in _in_classes(query, own, raw_residuals, x_parts, margin, weights).cells)
    if large := [cell for cell in cells if cell.least > 0 and abs(cell.gap or 0) > margin]:
        return found._replace(
            obstacle=f"the gaps are small on average, but a search found that {max(large, key=lambda c: c.least)}"
        )
    return found
