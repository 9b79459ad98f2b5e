"""Inferring the type of a column of text. Its cells are streamed in blocks, to keep memory low."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ci_measures.data.revisions import revised
from ci_measures.data.tables import columns, notation
from ci_measures.data.tables.columns import Column
from ci_measures.data.tables.options import Options
from ci_measures.data.tables.rows import QUOTED_NA, plain

_BOOLEANS = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro"), 1.0)
_BOOLEANS |= dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), 0.0)
_BLOCK_ROWS = 2**15
_SAMPLE = 2000  # distinct cells, from which the type is inferred
_HALF_A_CENTURY = 50 * 365.25 * 86400


class _Cells(NamedTuple):
    name: str
    text: Callable[[], Iterator[str]]
    is_missing: Callable[[str], object]
    options: Options

    def read(self, convert: Callable[[str], float], in_bulk: Callable[[pa.Array], Any] | None = None) -> np.ndarray:
        """Return each row's value. `in_bulk` reads many cells at once, and gives NaN for those left to `convert`."""
        rows, found = self.text(), bytearray()  # which grows in place
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            cells = pa.array(block, pa.large_string()).dictionary_encode()
            values = np.array(in_bulk(cells.dictionary)) if in_bulk else np.full(len(cells.dictionary), np.nan)
            values[np.asarray(pc.is_in(cells.dictionary, pa.array(self.options.missing, pa.large_string())))] = np.nan
            others = map(str.strip, cells.dictionary.filter(np.isnan(values)).to_pylist())
            values[np.isnan(values)] = [np.nan if self.is_missing(cell) else convert(cell) for cell in others]
            found += values[np.asarray(cells.indices)].tobytes()
        return np.frombuffer(found)

    def category(self) -> Column:
        codes: dict[str, int] = {}
        return Column(self.name, self.read(lambda cell: codes.setdefault(plain(cell), len(codes))), tuple(codes))

    def _first(self, rows: np.ndarray) -> str:
        row = int(rows.argmax())
        return f"data row {row + 1} has {next(itertools.islice(self.text(), row, None)).strip()!r}"

    def choose(self, readings: Mapping[str, np.ndarray], kind: str, option: str, usual: str | None) -> np.ndarray:
        """Return the one of `readings` that fits every cell. If several fit and differ, `usual` decides."""
        flag = self.options.flag
        failed = {way: np.isinf(values) for way, values in readings.items()}
        if (stray := np.all(list(failed.values()), axis=0)).any():
            raise ValueError(
                f"{self.name} holds {kind}, but {self._first(stray)}; correct that cell, name it as a mark with "
                f"{flag('missing')}, or read the column as labels with {flag('types')}={self.name}:category"
            )
        if not (fitting := {way: values for way, values in readings.items() if not failed[way].any()}):
            examples = "; ".join(dict.fromkeys(map(self._first, failed.values())))
            raise ValueError(f"{self.name} mixes {option} formats ({examples}); use one")
        first, *others = fitting.values()
        differs = np.any([(first != other) & ~np.isnan(first) for other in others], axis=0)
        if differs.any() and usual not in fitting:
            choices = " or ".join(f"{flag(option)}={way}" for way in fitting)
            raise ValueError(f"{self.name} is ambiguous: {self._first(differs)}; say how it is written with {choices}")
        return fitting.get(usual or "", first)


def _sample(cells: Iterator[str]) -> list[str]:
    found: dict[str, None] = {}
    while len(found) < _SAMPLE and (block := dict.fromkeys(itertools.islice(cells, _SAMPLE))):
        found |= block
    return list(dict.fromkeys(map(str.strip, found)))


def _numbers(cells: _Cells, sample: list[str]) -> Column:
    marks, units = cells.options.decimal or notation.evident_marks(sample) or notation.MARKS, set[str]()
    readings = {
        mark: cells.read(*(partial(read, mark=mark, units=units) for read in (notation.number, notation.plain_numbers)))
        for mark in marks
    }
    is_undecided = len(marks) > 1 and cells.options.is_decimal_assumed and notation.may_have_thousands_points(sample)
    values = cells.choose(readings, "numbers", "decimal", None if is_undecided else cells.options.file_decimal)
    if len(units - {""}) > 1 or units == {"%", ""}:
        raise ValueError(f"{cells.name} mixes units ({', '.join(sorted(unit or 'none' for unit in units))}); use one")
    measures = "percentages" if "%" in units else "numbers"
    return Column(cells.name, values, measures=measures, decimal=marks if len(marks) == 1 else None)


def _dates(cells: _Cells, sample: list[str]) -> Column:
    orders = [cells.options.date_order] if cells.options.date_order else notation.ORDERS
    readings = {order: cells.read(partial(notation.seconds, order=order), notation.iso_seconds) for order in orders}
    values = cells.choose(readings, "dates", "dates", cells.options.usual_orders.get(cells.name))
    fitting = [order for order in orders if not np.isinf(readings[order]).any()]
    short = notation.with_short_year(sample)
    unclear = f"{cells.name} has dates such as {short!r}, whose century is unclear"
    if short and np.nanmax(values) - np.nanmin(values) > _HALF_A_CENTURY:
        raise ValueError(f"{unclear}; write whole years")
    note = f"{unclear}, and some were read as in the future. If they are of the last century, write whole years."
    note = note if short and np.nanmax(values) > time.time() else ""
    is_duration = notation.DURATION.fullmatch(sample[0]) or notation.TIME_OF_DAY.fullmatch(sample[0])
    order = fitting[0] if len(fitting) == 1 else None
    offsets = cells.read(notation.utc_offset) if any(map(notation.utc_offset, sample)) else None
    measures = "durations" if is_duration else "dates"
    return Column(cells.name, values, measures=measures, note=note, date_order=order, utc_offsets=offsets)


@revised
def marks_kept(wanted: str | None) -> set[str]:
    """Return the marks for a missing value that count as levels in a column of the `wanted` type."""
    return {QUOTED_NA, *{"category": {"NA"}, "verbatim": columns.MISSING_TEXT - {""}}.get(wanted or "", ())}


@revised
def has_leading_zeros(sample: list[str]) -> bool:
    return any(re.fullmatch(r"0\d+", cell) for cell in sample)


def typed(name: str, text: Callable[[], Iterator[str]], wanted: str | None, options: Options) -> Column:
    """Return the column as booleans, labels, dates, codes or numbers: the first of these that fits."""
    marks = {*columns.MISSING_TEXT, QUOTED_NA, *options.missing}
    cells = _Cells(name, text, marks.__contains__, options)
    sample = [cell for cell in _sample(text()) if cell not in marks]
    if sample and all(cell.lower() in _BOOLEANS for cell in sample):
        values = cells.read(lambda cell: _BOOLEANS[cell.lower()])
        return Column(name, values, None if wanted == "number" else ("False", "True"))

    levels = {mark for mark in marks_kept(wanted) if plain(mark) not in options.missing}
    labels = cells._replace(is_missing=(marks - levels).__contains__)
    if wanted not in (None, "number"):
        return labels.category()

    amounts = cells._replace(is_missing=lambda cell: cell in marks or notation.MISSING.fullmatch(cell))
    sample = [cell for cell in sample if not amounts.is_missing(cell)]
    if notation.are_dates(sample):
        return _dates(amounts, sample)
    if wanted == "number":
        return _numbers(amounts, sample)
    are_codes = sample and all(map(str.isdecimal, sample)) and (options.has_number_type or has_leading_zeros(sample))
    long_integers = (int(cell) for cell in sample if re.fullmatch(r"[-+]?\d{16,300}", cell))
    if are_codes or columns.merge_as_floats(long_integers):
        return columns.as_codes(amounts.category())
    if not notation.are_numbers(sample):
        return labels.category()
    if pair := notation.label_spellings(sample):
        choice = f"{options.flag('types')}={name}"
        raise ValueError(
            f"{name} holds {pair[1]!r}, which as a version or grade differs from {pair[0]!r}; "
            f"say {choice}:category if they are labels, or {choice}:number"
        )
    return _numbers(amounts, sample)
