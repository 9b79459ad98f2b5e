"""Arrays, lists, series and frames as typed columns."""

import dataclasses
import datetime
import decimal
import functools
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import by_first_appearance
from ci_measures.core.integers import FEW_CLASSES
from ci_measures.core.variables import Variable
from ci_measures.data.revisions import revised
from ci_measures.data.tables import frames

MISSING_TEXT = frozenset({"", "?", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "null", "#N/A", "<NA>"})
BLANK = "(blank)"  # the level of an empty cell, in a column of the type "verbatim"
MAX_LEVELS = 1000
_AS_GROUPS = (
    "If it names units, use it as the groups. That does not condition on it: to remove each unit's own effect, also "
    "subtract the unit's mean from every other column"
)
TIMES = ("dates", "durations")  # a time of day is the duration since midnight
_EPOCH, _TIME_TYPES = datetime.date(1970, 1, 1), datetime.date | datetime.time | datetime.timedelta
_LOOKS_NUMERIC = re.compile(r"[-+−(]?\W?\s?[-+]?[\d.,' ]*\d[\d.,' ]*(e[-+]?\d+)?\s?[%€$£)]?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Column:
    """Numbers, or codes into `levels`, with NaN where a value is missing or infinite."""

    name: str
    values: np.ndarray
    levels: tuple[str, ...] | None = None
    is_single: bool = False  # whether the numbers came in single precision
    note: str = ""  # a warning about how it was typed
    measures: str = "numbers"  # or one of `TIMES`, which are in seconds, or "percentages", which are fractions
    decimal: str | None = None  # the decimal mark, if only one fits its text
    date_order: str | None = None  # the order of day, month and year, if only one fits its text
    utc_offsets: np.ndarray | None = None  # each date's, in seconds, if they have a time zone

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: np.ndarray) -> "Column":
        offsets = None if self.utc_offsets is None else self.utc_offsets[rows]
        return dataclasses.replace(self, values=self.values[rows], utc_offsets=offsets)

    def looked_up(self, by_level: Any) -> np.ndarray:
        """Return each row's entry of `by_level`, which has one for each level and a last one for missing rows."""
        return np.asarray(by_level)[np.nan_to_num(self.values, nan=-1).astype(int)]

    def labels(self) -> list[str]:
        """Return each row's value as text."""
        if self.levels is None:
            return ["" if np.isnan(value) else f"{value:.17g}" for value in self.values]
        return self.looked_up(np.array([*self.levels, ""], object)).tolist()

    def text(self, value: float) -> str:
        """Return one of the column's values as a reader would write it."""
        if self.levels is not None:
            return self.levels[int(value)]
        if self.measures not in TIMES or not np.isfinite(value):
            return f"{value:.15g}" if value % 1 == 0 else f"{value:.6g}"
        if self.measures == "dates":
            return str(np.datetime64(round(value), "s")).removesuffix("T00:00:00")
        return "-" * bool(value < 0) + str(datetime.timedelta(seconds=round(abs(value))))

    def relabelled(self, rename: Callable[[str], str | None], blank: str | None = None) -> "Column":
        """Return the column with its levels renamed, where None means missing. `blank` labels the missing rows."""
        if self.levels is None:
            return self
        renamed = category(self.name, [*map(rename, self.levels), blank if np.isnan(self.values).any() else None])
        return dataclasses.replace(self, values=self.looked_up(renamed.values), levels=renamed.levels)


def category(name: str, cells: Sequence[str | None]) -> Column:
    codes: dict[str, int] = {}
    values = [np.nan if cell is None else codes.setdefault(cell, len(codes)) for cell in cells]
    return Column(name, np.array(values, float), tuple(codes))


def number(name: str, values: Any, measures: str = "numbers") -> Column:
    is_single, values = getattr(values, "dtype", None) == np.float32, np.asarray(values, np.float64)
    return Column(name, np.where(np.isfinite(values), values, np.nan), is_single=is_single, measures=measures)


def as_category(name: str, numbers: np.ndarray) -> Column:
    """Return numbers as a category, whose levels are in their order."""
    values, codes = np.unique(numbers, return_inverse=True)
    return Column(name, codes, tuple(f"{value:.15g}" for value in values))


def looks_numeric(text: str) -> bool:
    return bool(_LOOKS_NUMERIC.fullmatch(text))


def as_codes(column: Column) -> Column:
    """Return a column of digits as labels. Codes seldom vary in length, so it gets a warning if these do."""
    if len(column.levels or ()) <= FEW_CLASSES or len(set(map(len, column.levels or ()))) == 1:
        return column
    note = f"{column.name} holds digits as text, so they are labels. If they are amounts, type them as numbers."
    return dataclasses.replace(column, note=note)


@revised
def merge_as_floats(integers: Iterable[int]) -> bool:
    """Return whether floating point would make some of these integers equal. They are then kept as labels."""
    return len(distinct := set(integers)) > len(set(map(float, distinct)))


def _is_missing(cell: Any) -> bool:
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or bool(cell != cell)


def _seconds(cell: Any) -> float:
    if hasattr(cell, "start_time"):  # a period of pandas
        cell = cell.start_time
    if isinstance(cell, datetime.time):
        cell = datetime.datetime.combine(_EPOCH, cell)
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    moment = cell if isinstance(cell, datetime.datetime) else datetime.datetime.combine(cell, datetime.time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()


def _from_objects(name: str, cells: list[Any], labels: bool, marks: frozenset[str]) -> Column:
    cells = [None if _is_missing(cell) or (isinstance(cell, str) and cell.strip() in marks) else cell for cell in cells]
    present = [cell for cell in cells if cell is not None]
    if not labels and present and all(isinstance(cell, _TIME_TYPES) or hasattr(cell, "start_time") for cell in present):
        measures = "durations" if isinstance(present[0], datetime.time | datetime.timedelta) else "dates"
        return number(name, [np.nan if cell is None else _seconds(cell) for cell in cells], measures)
    labels = labels or merge_as_floats(int(cell) for cell in present if isinstance(cell, numbers.Integral))
    is_number = [isinstance(cell, numbers.Real | decimal.Decimal) and not isinstance(cell, bool) for cell in present]
    if not labels and all(is_number):
        return number(name, np.array(cells, float))
    column = category(name, [None if cell is None else str(cell).strip() for cell in cells])
    levels = column.levels or ()
    if labels or len(levels) <= FEW_CLASSES or sum(map(looks_numeric, levels)) <= len(levels) / 2:
        return column
    if not any(is_number) and all(map(str.isdecimal, levels)):
        return as_codes(column)
    try:
        return number(name, np.array(cells, float))
    except ValueError as error:
        raise ValueError(
            f"{name} is mostly numbers stored as text ({error}); convert it to numbers, "
            "or to a categorical type if they are labels"
        ) from error


def _from_array(name: str, array: np.ndarray, labels: bool, marks: frozenset[str]) -> Column:
    kind = array.dtype.kind
    if kind == "c":
        raise ValueError(f"{name} is complex; pass its real and imaginary parts as two columns")
    if kind == "b":
        return Column(name, array.astype(float), ("False", "True"))
    if kind in "mM":
        return number(name, (array - array.dtype.type(0, "s")) / np.timedelta64(1, "s"), TIMES[kind == "m"])
    if kind in "OSUT":
        return _from_objects(name, array.tolist(), labels, marks)
    if labels or (kind in "iu" and merge_as_floats(array[abs(array) >= frames.EXACT_INTEGERS].tolist())):
        levels, codes = np.unique(array, return_inverse=True)
        return Column(name, np.where(np.isfinite(array), codes, np.nan), tuple(map(str, levels.tolist())))
    return number(name, array)


def from_frame(frame: Any, name: Any, labels: bool = False) -> Column:
    """Return one column of a frame that is in memory, or of a mapping."""
    checks.one_of("column", name, frames.names_of(frame))
    values = frame.get_column(name) if hasattr(frame, "get_column") else frame[name]
    if hasattr(values, "iloc") and values.ndim == 2 and list(frame.columns).count(name) > 1:
        values, *others = (series for _, series in values.items())
        if not all(map(values.equals, others)):
            raise ValueError(f"there are {1 + len(others)} columns named {name!r}, which differ; rename them")
    found = from_values(f"{name}", values, labels)
    if len(found) != 1:
        raise ValueError(f"column {name!r} is not one-dimensional")
    return dataclasses.replace(found[0], name=str(name))


def from_values(role: str, values: Any, labels: bool = False, marks: frozenset[str] = MISSING_TEXT) -> list[Column]:
    """Return the columns of an array, list, series or frame. With `labels`, numbers are categories too."""
    if isinstance(values, Column):
        return [values]
    if hasattr(type(values := frames.in_memory(values)), "columns"):
        return [from_frame(values, name, labels) for name in frames.names_of(values)]
    if (series := frames.as_series(values)) is not None:
        name, (array, is_categorical) = str(series.name or role), frames.exact_array(series, labels)
        if is_categorical:  # its levels are never missing values, not even "NA"
            return [_from_objects(name, array.tolist(), True, frozenset({""}))]
        column = _from_array(name, array, labels, marks)
        if getattr(series.dtype, "time_zone", None) and column.levels is None:
            local = _from_array(name, series.dt.replace_time_zone(None).to_numpy(), labels, marks)
            column = dataclasses.replace(column, utc_offsets=local.values - column.values)
        return [column]
    try:
        array = frames.as_array(values)
    except ValueError as error:
        raise ValueError(f"{role} has rows of different lengths") from error
    if isinstance(values, list | tuple) and array.dtype.kind in ("SUf" if labels else "SU"):
        array = np.array(values, object)  # or numbers would become text beside strings, and floats beside NaN
    if array.ndim == 0:
        raise ValueError(f"{role} must have one row per observation; for named columns, pass the table as data=")
    if array.size == 0:
        return []
    table = array.reshape(len(array), -1)
    names = [role] if table.shape[1] == 1 else [f"{role}[{i}]" for i in range(table.shape[1])]
    return [_from_array(name, column, labels, marks) for name, column in zip(names, table.T, strict=True)]


def complete_rows(columns: Sequence[Column], drop_missing: bool, how: str, types: str = "--types") -> np.ndarray:
    """Return a mask of the rows that have every value. Unless `drop_missing`, any other row is an error.

    The message offers `how` as the way to drop those rows, and the flag `types`, if any, to keep NA as a level.
    """
    counts = {column.name: int(np.isnan(column.values).sum()) for column in columns}
    if any(counts.values()) and not drop_missing:
        found = [f"{name} has {count}" for name, count in counts.items() if count]
        listed = ", ".join(found[:8]) + (f", and {len(found) - 8} more columns have some" if len(found) > 8 else "")
        label = next((column.name for column in columns if column.levels and counts[column.name]), None)
        keep = f". If NA or a blank is a level, keep it with {types}={label}:verbatim, or in a frame as a categorical"
        advice = f"use {how} to drop those rows{keep if label and types else ''}"
        raise ValueError(f"missing or infinite values: {listed}; {advice}")
    return functools.reduce(np.logical_and, (~np.isnan(column.values) for column in columns))


def check_levels(column: Column) -> None:
    """Refuse a category that has too many levels, or nearly one for each row, as identifiers do."""
    if column.levels is None or len(column.levels) <= FEW_CLASSES:
        return
    levels = len(np.unique(column.values))
    digits = ". If its digits are amounts, type them as numbers" * all(map(str.isdecimal, column.levels))
    if levels > max(FEW_CLASSES, len(column) / 2):
        raise ValueError(
            f"{column.name} looks like a column of unique identifiers ({levels:,} labels in "
            f"{len(column):,} rows); leave it out{digits}. {_AS_GROUPS}"
        )
    if levels > MAX_LEVELS:
        raise ValueError(
            f"{column.name} has {levels:,} categories and the limit is {MAX_LEVELS:,}; merge the rare ones{digits}. "
            f"{_AS_GROUPS}"
        )


def as_variable(columns: Sequence[Column], rows: int) -> Variable:
    """Return complete columns as one matrix. Categories are numbered as they first appear, whatever their names."""
    values = np.empty((rows, len(columns)))
    for index, column in enumerate(columns):
        values[:, index] = column.values if column.levels is None else by_first_appearance(column.values)
    return Variable(values, tuple(c.levels is not None for c in columns), tuple(c.name for c in columns))
