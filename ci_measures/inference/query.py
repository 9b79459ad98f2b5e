"""Checks the arguments of `ci_test`, and turns them into a `Query` of float64 columns."""

import dataclasses
import functools
import itertools
from collections.abc import KeysView
from typing import Any

import numpy as np

from ci_measures.core import checks
from ci_measures.core.variables import Variable
from ci_measures.data.schema import Schema
from ci_measures.data.tables import columns as tables
from ci_measures.data.tables import frames, spellings
from ci_measures.data.tables.columns import Column, as_category, as_variable
from ci_measures.data.units import MIN_GROUPS, as_time, as_unit, units_of
from ci_measures.inference import dates, repeats
from ci_measures.inference.repeats import Repeats
from ci_measures.inference.round_off import without_round_off
from ci_measures.methods.default.gaps import has_two_values
from ci_measures.methods.sample import Sample, Side, check_rows
from ci_measures.methods.serial import Timeline

_Roles = dict[str, list[Column]]  # the columns of "x", "z", "given", "groups" and "time"
_Types = tuple[Column, ...]  # columns with no rows, which name the codes of `as_variable` and say what numbers measure

MAX_ROWS = 20_000_000
MAX_COLUMNS = {"x": 2048, "z": 2048, "given": 1024}
MAX_CELLS = 400_000_000
TIED_TIMES = (
    "Rows share times, and were taken as unrelated to any one row at another time. If units recur, as in a panel, "
    "name them with groups= (--groups), or the p-value will be too small."
)


@dataclasses.dataclass(frozen=True)
class Query(Sample):
    """A `Sample`, with the names of its levels and the warnings about its input."""

    x_types: _Types
    z_types: _Types
    y_types: _Types  # of Y, and then of its calendar
    dropped_rows: int
    notes: tuple[str, ...]
    repeats: Repeats | None  # signs that rows repeat a unit which the caller did not name

    def _columns(self, variable: Variable, types: _Types) -> list[Column]:
        """Return each column at the tested rows. Numbers that have only two values become a category."""
        columns = (dataclasses.replace(own, values=v) for own, v in zip(types, variable.values.T, strict=False))
        columns = (as_category(c.name, c.values) if not c.levels and has_two_values(c.values) else c for c in columns)
        return [dataclasses.replace(column, values=column.values[: self.rows]) for column in columns]

    @functools.cached_property
    def x_columns(self) -> list[Column]:
        return self._columns(self.x.values, self.x_types)

    @functools.cached_property
    def z_columns(self) -> list[Column]:
        return self._columns(self.z.values, self.z_types)

    @functools.cached_property
    def y_columns(self) -> list[Column]:
        return self._columns(self.y, self.y_types)


def _names(value: Any, data: Any) -> list[Any] | None:
    """Return the column names that an argument holds, or None if it holds values."""
    known = frames.names_of(data)
    if isinstance(value, str | int | np.integer) or (isinstance(value, tuple) and value in known):
        return [value]
    if isinstance(value, list | tuple | range | KeysView) or type(value).__name__ in ("Index", "MultiIndex"):
        return list(value)
    is_short = getattr(value, "ndim", 0) == 1 and len(value) <= len(known)
    names = np.asarray(value).tolist() if is_short else []
    return names if is_short and len(set(names) & set(known)) == len(names) else None


def resolve(role: str, value: Any, data: Any, labels: bool = False) -> list[Column]:
    """Return the columns that an argument holds, or those that it names in `data`."""
    if value is None:
        return []
    if isinstance(value, list) and all(isinstance(column, Column) for column in value):
        return list(value)
    names = None if data is None else _names(value, data)
    if names is None:
        _check_size(role, getattr(value, "shape", ()))
        return tables.from_values(role, value, labels)
    return [tables.from_frame(data, name, labels) for name in names]


def _check_size(role: str, shape: tuple[int, ...]) -> None:
    rows, width = shape[0] if shape else 0, int(np.prod(shape[1:]))
    if rows > MAX_ROWS or rows * width > MAX_CELLS:
        raise ValueError(
            f"{role} has {rows:,} rows of {width:,} columns; the limits are {MAX_ROWS:,} rows and "
            f"{MAX_CELLS:,} cells. Test a random sample of the rows"
        )
    if width > MAX_COLUMNS.get(role, width):
        raise ValueError(
            f"{role} has {width:,} columns and the limit is {MAX_COLUMNS[role]:,}; "
            "select columns, or reduce them first, by PCA for instance"
        )


def _resolve_roles(passed: dict[str, Any], groups: Any, time: Any, data: Any) -> _Roles:
    """Return the columns of every role, after checking that they fit together and are within the limits."""
    checks.same_index(**passed, groups=groups, time=time, data=data)
    data = frames.in_memory(data)
    roles = {role: resolve(role, value, data) for role, value in passed.items()}
    roles |= {"groups": resolve("groups", groups, data, labels=True), "time": resolve_time(time, data)}
    for role in ("x", "z"):
        if not roles[role]:
            raise ValueError(f"{role} is empty")
    for first, second in itertools.combinations(passed, 2):
        if data is not None and (shared := {c.name for c in roles[first]} & {c.name for c in roles[second]}):
            raise ValueError(f"column {shared.pop()!r} is in two roles, {first} and {second}")
        if passed[first] is passed[second]:
            raise ValueError(f"the same column is in two roles, {first} and {second}")
    checks.same_length(**{role: found[0] for role, found in roles.items() if found})
    checks.same_length(**{column.name: column for found in roles.values() for column in found})
    for role, found in roles.items():
        _check_size(role, (len(roles["x"][0]), len(found)))
    return roles


def _take(roles: _Roles, rows: np.ndarray) -> _Roles:
    return {role: [column.take(rows) for column in found] for role, found in roles.items()}


def _appended(column: Column, extra: Column) -> Column:
    if column.levels is not None and extra.levels is None:
        raise ValueError(f"{extra.name} and {column.name} must both be numbers or both be categories")
    (extra,) = Schema.infer([column]).apply([extra])
    if column.levels is None:
        joined = tables.number(column.name, np.concatenate([column.values, extra.values]), column.measures)
        offsets = [np.zeros(len(part)) if part.utc_offsets is None else part.utc_offsets for part in (column, extra)]
        return dataclasses.replace(joined, utc_offsets=np.concatenate(offsets))
    return tables.category(column.name, column.labels() + extra.labels())


def _extra_columns(role: str, values: Any, known: list[Column]) -> list[Column]:
    """Return the columns of further rows. Any that has the name of a `known` column is put in that one's place."""
    found, names = tables.from_values(role, values), [column.name for column in known]
    if len(found) != len(known):
        raise ValueError(f"{role} must have {len(known)} columns, as the tested rows do; got {len(found)}")
    named = {column.name: column for column in found if column.name in names and names.count(column.name) == 1}
    others = (column for column in found if column is not named.get(column.name))
    return [named[name] if name in named else next(others) for name in names]


def _side(role: str, own: list[Column], y: list[Column], extra: Any, calendar: list[Column]) -> tuple[Side, _Types]:
    """Return X or Z with its Y and Y's `calendar`, and with any `extra` pairs appended, and its columns' types."""
    if extra is not None:
        if not isinstance(extra, tuple | list) or len(extra) != 2:
            raise ValueError(f"extra_{role} must be a pair ({role}, y)")
        checks.same_index(**{f"extra_{role}[0]": extra[0], f"extra_{role}[1]": extra[1]})
        more, more_y = (_extra_columns(f"extra_{role}[{i}]", extra[i], known) for i, known in enumerate((own, y)))
        checks.same_length(**{column.name: column for column in more + more_y})
        tables.complete_rows(more + more_y, False, "a filter of your own")
        own, y = list(map(_appended, own, more)), list(map(_appended, y, more_y))
        calendar = dates.calendar(y)
    rows = len(own[0])
    parts = as_variable(calendar, rows) if calendar else None
    side = Side(as_variable(own, rows), as_variable(y, rows), None, parts, dates.local_seconds(own))
    return side, tuple(map(_type, own))


def _is_row_number(column: Column) -> bool:
    values = column.values
    return bool(np.ptp(values) == len(values) - 1 and len(np.unique(np.floor(values))) == len(values))


def resolve_time(time: Any, data: Any) -> list[Column]:
    """Return the time column as numbers in a list, which is empty if there is no such column."""
    return as_time(resolve("time", time, data))


def _time_order(time: list[Column], units: list[Column]) -> np.ndarray:
    """Return the order by unit and then by time. Units are sorted by name, whatever the rows' order."""
    if np.ptp(time[0].values) == 0:
        raise ValueError(f"time is constant: {time[0].name} must say in which order the rows came")
    keys = [c.values if c.levels is None else np.argsort(np.argsort(c.levels))[c.values.astype(int)] for c in units]
    return np.lexsort([time[0].values, *keys])


def _type(column: Column) -> Column:
    firsts = column.values[np.sort(np.unique(column.values, return_index=True)[1])] if column.levels else ()
    return Column(column.name, np.zeros(0), tuple(map(column.text, firsts)) or None, measures=column.measures)


def build(
    x: Any,
    z: Any,
    given: Any,
    *,
    data: Any = None,
    groups: Any = None,
    time: Any = None,
    extra_x: Any = None,
    extra_z: Any = None,
    drop_missing: bool = False,
) -> Query:
    """Return the query that these arguments of `ci_test` describe. With `time`, it is sorted by unit and time."""
    roles = _resolve_roles({"x": x, "z": z, "given": given}, groups, time, data)
    if roles["time"] and (extra_x is not None or extra_z is not None):
        raise ValueError("extra_x and extra_z have no times, so they cannot be combined with time")

    used = [column for found in roles.values() for column in found]
    complete = tables.complete_rows(used, drop_missing, "drop_missing=True (--drop-missing)")
    rows, dropped = int(complete.sum()), int((~complete).sum())
    check_rows(rows, " complete" if dropped else "")
    notes = [f"{dropped:,} of {len(complete):,} rows were dropped for missing values."] if dropped else []
    notes += [remark for column in used for remark in spellings.remarks(column)]
    if dropped:
        roles = _take(roles, complete)
    if roles["time"]:
        order = _time_order(roles["time"], roles["groups"])
        roles = _take(roles, order)
    roles["given"] = [as_unit(column, roles["groups"]) for column in roles["given"]]
    for role in ("x", "z", "given"):
        for index, column in enumerate(roles[role]):
            roles[role][index] = without_round_off(column)
            if roles[role][index] is not column:
                notes.append(f"Values of {column.name} that differ by round-off alone were taken as equal.")
    for column in roles["x"] + roles["z"] + roles["given"]:
        tables.check_levels(column)
        if column.levels is None and not roles["time"] and _is_row_number(column):
            notes.append(f"{column.name} counts the rows one by one, like a column of unique identifiers.")

    units = units_of(roles["groups"]) if roles["groups"] else None
    if units is not None and len(units.sizes) < MIN_GROUPS and not roles["time"]:
        raise ValueError(f"too few groups: {len(units.sizes)}, and a test needs {MIN_GROUPS}")
    # A constant Y makes the test unconditional. Otherwise constant columns stay, since a kernel finds columns by place.
    if not any(np.ptp(column.values) > 0 for column in roles["given"]):
        roles["given"], extra_x, extra_z = [], None, None
    calendar = dates.calendar(roles["given"])
    x_side, x_types = _side("x", roles["x"], roles["given"], extra_x, calendar)
    z_side, z_types = _side("z", roles["z"], roles["given"], extra_z, calendar)
    x_side, z_side = x_side.in_groups(units), z_side.in_groups(units)
    for role, side in (("x", x_side), ("z", z_side)):
        if len(side.y.values) > rows and (copies := repeats.copies_beyond(side.values.joined(side.y), rows)):
            raise ValueError(
                f"extra_{role} repeats {copies:,} tested rows, which would hide dependence; leave them out"
            )
    y, timeline, repeated = x_side.y.take(slice(rows)), None, None
    if roles["time"]:
        timeline = Timeline.from_times(roles["time"][0].values, units, order)
        if timeline.has_unnamed_ties:
            notes.append(TIED_TIMES)
    elif units is None:
        repeated = repeats.with_equal_y(x_side.values.take(slice(rows)), z_side.values.take(slice(rows)), y)
    types = x_types, z_types, tuple(map(_type, roles["given"] + calendar))
    return Query(x_side, z_side, y, units, *types, dropped, tuple(notes), repeated, timeline=timeline)
