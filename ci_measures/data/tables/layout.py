"""Finding the table within a file's rows, among titles, blank rows, repeated headers and notes at the end."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ci_measures.data.revisions import revised
from ci_measures.data.tables.columns import TIMES, Column, looks_numeric
from ci_measures.data.tables.options import Options
from ci_measures.data.tables.rows import HEAD_ROWS, Row, is_filled, plain

_FULL_ENOUGH = 0.75  # a header fills this share of a usual row's cells; it may leave some columns unnamed
_SUMMARY_ROWS = 3  # the last rows that may be summaries, such as a count, a total and a mean
_FEWEST_SUMMED = 5  # in a shorter column, such as 1, 2, 3, the last value is often the sum by chance
_ROUNDING = 0.01  # how far a printed summary may be off, as a share of the total or of a standard deviation
_REMEDY = f"remove it, or if it is an observation, move it above the last {_SUMMARY_ROWS} rows"
_SUMMARY_LABEL = re.compile(r"\s*((grand )?totals?|sum|mean|average)[\s:]*", re.IGNORECASE)


class Header(NamedTuple):
    line: int  # 0 if the file has none
    cells: list[Any]
    labels: list[str]


@revised
def has_row_names(header: list[Any], below: list[list[Any]], is_tsv: bool) -> bool:
    """Return whether each row starts with a name that the header has no cell for, as R writes a table."""
    firsts = [row[0] for row in below if len(row) == len(header) + 1]
    # A last cell that is always empty may instead follow a trailing separator.
    are_counted = is_tsv and firsts == [str(count + 1) for count in range(len(below))]
    return len(set(firsts)) == len(below) > 1 and (are_counted or any(row[-1] for row in below))


def find_header(rows: Iterable[Row], path: Path, needed: Sequence[str], options: Options, is_tsv: bool) -> Header:
    """Return the first row that names the needed columns, or else the first that is nearly as full as the rest."""
    if not (head := list(itertools.islice((row for row in rows if is_filled(row[1])), HEAD_ROWS))):
        raise ValueError(f"{path} is empty")
    matches = [len(set(needed) & {plain(cell).strip() for cell in row}) for _, row in head]
    counts = [sum(is_filled([cell]) for cell in row) for _, row in head]
    usual = sorted(counts)[len(counts) // 2]
    full = next(i for i, count in enumerate(counts) if count >= min(usual, max(2, _FULL_ENOUGH * usual)))
    line, cells = head[matches.index(max(matches)) if max(matches) > 1 else full]
    line, cells = (0, list(options.names)) if options.names and not matches[0] else (line, cells)
    width = max((i + 1 for i, cell in enumerate(cells) if is_filled([cell])), default=0)
    labels = [plain(cell).strip() for cell in cells[:width]]
    if not options.names and sum(map(looks_numeric, labels)) > len(labels) / 2 and not set(needed) & set(labels):
        remedy = f"name the columns with {options.flag('names')}"
        raise ValueError(f"{path} has no header row: its first row is numbers; {remedy}")
    if line and has_row_names(cells, [row for number, row in head if number > line], is_tsv):
        labels.insert(0, "")
    return Header(line, cells, [label or f"column {i + 1}" for i, label in enumerate(labels)])


def body(rows: Iterable[Row], header: Header, path: Path, keep_rows: bool) -> Iterator[list[Any]]:
    """Yield the data rows, each at least as wide as the header. With `keep_rows`, other rows become empty ones."""
    width, waiting, totals, line = len(header.labels), [], [], 0
    for number, cells in itertools.dropwhile(lambda row: row[0] <= header.line, rows):
        # Where files were joined, something may stand before the first name of a repeated header.
        is_header = cells[1:] == header.cells[1:] != [] and str(header.cells[0]) in str(cells[0])
        is_data = is_filled(cells) and cells != header.cells and not is_header
        if is_data or keep_rows:
            waiting.append((number, cells if is_data else []))
        is_note = is_data and width > 2 and not is_filled(cells[1:]) and not looks_numeric(str(cells[0]))
        if not cells if keep_rows else is_note or not is_data:  # such a row counts only if data follows it
            continue
        for line, row in waiting:
            row += [""] * (width - len(row)) * keep_rows
            if len(row) != width and (len(row) < width or is_filled(row[width:])):
                hint = "look for a stray separator or quote, or a file that was cut short"
                raise ValueError(f"line {line} of {path} has {len(row)} cells where the header has {width}; {hint}")
            if _SUMMARY_LABEL.fullmatch(str(row[0])):  # its values may be too coarse for `check_no_summary`
                totals.append(line)
            yield row
        waiting.clear()
    if not line:
        raise ValueError(f"{path} has a header but no rows")
    if totals == [line]:
        raise ValueError(f"line {line} of {path} looks like a row of totals; {_REMEDY}")
    yield from ([""] for _ in waiting if width == 1)  # here a blank line is an empty cell


def _summary_strength(above: np.ndarray, last: float) -> int:
    """Return 2 if `last` is a sum too large to be an observation, 1 if it is another sum or a mean, or else 0."""
    if not len(above := above[~np.isnan(above)]) or last in above:
        return 0
    if abs(last - above.sum()) <= _ROUNDING * abs(last) and abs(last) > 3 * abs(above).max():
        return 2
    return int(min(abs(last - above.sum()), abs(last - above.mean())) < _ROUNDING * above.std())


@revised
def check_no_summary(columns: Iterable[Column]) -> None:
    """Refuse a last row that sums up those above it, whatever its label."""
    amounts = [column.values for column in columns if column.levels is None and column.measures not in TIMES]
    for row in range(_FEWEST_SUMMED, len(amounts[0]) if amounts else 0)[-_SUMMARY_ROWS:]:
        strengths = [_summary_strength(values[:row], values[row]) for values in amounts]
        if max(strengths) > 1 or (len(strengths) > 1 and all(strengths)):
            raise ValueError(f"data row {row + 1:,} holds the totals or means of the rows above it; {_REMEDY}")
