"""Reading a table from text, a workbook, Parquet, Stata or ARFF."""

import base64
import collections
import functools
import itertools
import os
import struct
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import scipy.io.arff

from ci_measures.core import checks
from ci_measures.data.tables import columns, layout, notation, rows, spellings, text_types
from ci_measures.data.tables.columns import Column
from ci_measures.data.tables.options import Options

# A reader takes some columns' positions. It returns series, or for a text file bytes with NUL after each cell.
Reader = Callable[[Sequence[int]], Iterable[bytearray | pd.Series]]

_BATCH_CELLS = 2**16  # held as Python's strings at a time, at some 60 bytes each


class Table(NamedTuple):
    """A file's columns. Each is read only when it is asked for, so a fault in an unused one does not matter."""

    places: dict[str, int]
    read: Reader
    read_as_written: Reader  # keeps padding and decomposed accents, so that keys still join
    options: Options
    notes: Sequence[str] = ()  # what was guessed about the file

    @property
    def names(self) -> list[str]:
        return list(self.places)

    def matching(self, name: str) -> list[str]:
        """Return this name, or name#1, name#2 and so on if the file gives it to different columns."""
        name = unicodedata.normalize("NFC", name)
        found = [name] if name in self.places else [n for n in self.places if n.rpartition("#")[:2] == (name, "#")]
        if found != [name] and len(found) < 2:
            raise checks.unknown("column", name, self.names)
        return found

    def _place(self, name: str) -> int:
        if len(found := self.matching(name)) > 1:
            raise ValueError(f"there are {len(found)} columns named {name!r}, which differ; use {' or '.join(found)}")
        return self.places[found[0]]

    def text(self, name: str) -> list[str]:
        """Return a column's cells as they were written. An empty cell is ""."""
        (cells,) = self.read_as_written([self._place(name)])
        return list(map(rows.plain, _iterate(cells)))

    def key(self, name: str) -> Any:
        """Return a column as it was written, in its own type if the format has types."""
        return next(iter(self.read([self._place(name)]))) if self.options.has_number_type else self.text(name)

    def declares_text(self, name: str) -> bool:
        """Return whether a format that has types holds this column as text. A text file declares nothing."""
        return any(isinstance(cells, pd.Series) and _holds_text(cells) for cells in self.read([self._place(name)]))

    def column(self, name: str, wanted: str | None = None) -> Column:
        return self.columns([name], {name: wanted} if wanted else {})[name]

    def columns(self, names: Sequence[str], types: Mapping[str, str]) -> dict[str, Column]:
        """Return typed columns. `types` are those of `--types`, or "labels" for a category whose NA is missing."""
        places, typed = {name: self._place(name) for name in (*types, *names)}, {}
        stored = iter(self.read([places[name] for name in dict.fromkeys(names)]))
        for name in dict.fromkeys(names):
            column = _typed(name, next(stored), types.get(name), self.options)
            column = column.relabelled(str, columns.BLANK) if types.get(name) == "verbatim" else column
            typed[name] = spellings.merged(column) if self.options.merge_spellings else column
        layout.check_no_summary(typed.values())
        return typed


def _holds_text(cells: pd.Series) -> bool:
    return cells.dtype.kind not in "biuf" and any(isinstance(cell, str) for cell in cells.dropna().unique())


def _iterate(cells: bytearray | pd.Series) -> Iterator[Any]:
    """Yield a column's cells. A missing one is ""."""
    if isinstance(cells, pd.Series):
        yield from cells.astype(object).where(cells.notna(), "")
        return
    end = -1
    while (start := end + 1) < len(cells):
        end = cells.index(0, min(start + _BATCH_CELLS, len(cells) - 1))
        yield from cells[start:end].decode().split("\0")


def _typed(name: str, cells: bytearray | pd.Series, wanted: str | None, options: Options) -> Column:
    marks = [notation.number(mark, ".", set()) for mark in options.missing]  # so that -999 stands for -999.0 too
    as_labels, text = wanted not in (None, "number"), functools.partial(_iterate, cells)
    if isinstance(cells, pd.Series):
        if not _holds_text(cells):
            cells = cells.mask(cells.isin(marks)) if marks else cells
            (column,) = columns.from_values(name, cells.rename(name), as_labels)
            return columns.number(name, cells.astype(float)) if wanted == "number" and column.levels else column
        wanted = "verbatim" if isinstance(cells.dtype, pd.CategoricalDtype) and wanted != "number" else wanted
        if "mixed" in pd.api.types.infer_dtype(cells):  # its digits were stored as numbers, so they are not labels
            options = options._replace(has_number_type=False)
        text = functools.partial(iter, list(map(str if as_labels else rows.plain, text())))
    column = text_types.typed(name, text, wanted, options)
    if column.levels is None:
        column.values[np.isin(column.values, marks)] = np.nan
    return column


def _parquet(path: Path) -> tuple[list[str], Reader]:
    # The values in folders' names are text, or pyarrow would take z=07 and z=7 for one number.
    keys = dict.fromkeys(folder.name.partition("=")[0] for folder in sorted(path.rglob("*=*/")))
    parts = pa.schema([(urllib.parse.unquote(key), pa.dictionary(pa.int32(), pa.string())) for key in keys])
    dataset = pq.ParquetDataset(path, partitioning=ds.partitioning(parts, flavor="hive", dictionaries="infer"))
    schema, files = dataset.schema, dataset.files
    # pyarrow restores only categories of text; the writer's own schema tells of the others.
    written = files and (pq.read_metadata(files[0]).metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(written))) if written else schema
    declared = {field.name for field in fields if pa.types.is_dictionary(field.type)}

    def frame(table: pa.Table) -> pd.DataFrame:
        found = table.to_pandas(integer_object_nulls=True)
        return found.reset_index(drop=found.index.names == [None]).rename(columns=str)

    def read(places: Sequence[int]) -> list[pd.Series]:
        names = [labels[place] for place in places]
        found = frame(dataset.read_pandas(columns=[name for name in schema.names if name in names]))
        return [found[name].astype("category") if name in declared else found[name] for name in names]

    return (labels := list(frame(schema.empty_table()).columns)), read


def _stata_or_arff(path: Path) -> tuple[list[str], Reader]:
    try:
        frame = pd.read_stata(path) if path.suffix.lower() == ".dta" else pd.DataFrame(scipy.io.arff.loadarff(path)[0])
    except (ValueError, NotImplementedError, StopIteration, IndexError, struct.error) as error:
        raise ValueError(f"{path} cannot be read as its suffix says ({error}); save it as CSV") from error
    frame = frame.apply(lambda cells: cells.str.decode("utf-8") if any(type(c) is bytes for c in cells[:1]) else cells)
    for name, cells in frame.select_dtypes("category").items():
        if not all(isinstance(level, str) for level in cells.cat.categories):  # Stata may label only some values
            frame[name] = np.asarray(cells)
    return list(frame), lambda places: [frame.iloc[:, place] for place in places]


def _places(labels: list[str], needed: Sequence[str], read: Reader) -> dict[str, int]:
    """Return each column's position by its name, in the letter case of `needed`.

    Identical columns of one name are one column, and different ones become name#1, name#2 and so on.
    """
    cases = collections.Counter(label.casefold() for label in set(labels))
    spelling = {n.casefold(): n for n in sorted(needed, key=labels.__contains__) if cases[n.casefold()] == 1}
    by_name, places = collections.defaultdict(list), {}
    for place, label in enumerate(labels):
        by_name[spelling.get(label.casefold(), label)].append(place)
    repeated = [place for found in by_name.values() if len(found) > 1 for place in found]
    cells = dict(zip(repeated, read(repeated) if repeated else (), strict=True))
    for name, (first, *others) in by_name.items():
        if all(list(_iterate(cells[first])) == list(_iterate(cells[other])) for other in others):
            places[name] = first
        else:
            places |= {f"{name}#{count}": place for count, place in enumerate([first, *others], 1)}
    return dict(sorted(places.items(), key=lambda item: item[1]))


def read_table(path: str | os.PathLike[str], *, needed: Sequence[str] = (), **given: Any) -> Table:
    """Open a table. The `needed` columns help to find its header, and the other keywords are `Options`."""
    path, options, notes = Path(path), Options(**given), []
    checks.one_of("decimal mark", options.decimal or ".", notation.MARKS)
    checks.one_of("order of dates", options.date_order or "dmy", notation.ORDERS)
    signature = b"PAR1" if path.is_dir() else np.fromfile(path, np.uint8, 4).tobytes()
    if signature == b"PAR1" or path.suffix.lower() in (".dta", ".arff"):
        labels, read = _parquet(path) if signature == b"PAR1" else _stata_or_arff(path)
        return Table(_places(labels, needed, read), read, read, options._replace(has_number_type=True))

    rows.check_size(path, path.stat().st_size)
    if is_sheet := signature in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") and path.suffix.lower() != ".zip":
        separator, sheet = "", rows.sheet_rows(path, options, needed)
    else:
        if (encoding := rows.encoding_of(rows.contents(path), options)) is None:
            raise ValueError(f"{path} is not text: it may be a pickle, an array, or compressed without a suffix")
        if not options.encoding and not encoding.lower().startswith(("ascii", "utf")):
            options = options._replace(code_page=encoding)
            remedy = f"If letters are wrong, name one with {options.flag('encoding')}."
            notes.append(f"The encoding was guessed to be {encoding}. {remedy}")
        options = options._replace(encoding=encoding)
        separator = options.separator or rows.separator_of(path, options, needed)
        if len(separator := "\t" if separator in ("tab", r"\t") else separator) != 1:
            raise ValueError(f"the separator must be one character or 'tab', got {separator!r}")

    def source(as_written: bool = False) -> Iterator[rows.Row]:
        return iter(sheet) if is_sheet else rows.text_rows(path, options, separator, as_written)

    header = layout.find_header(source(), path, needed, options, separator.isspace())
    if len(header.labels) > len(header.cells):
        notes.append("The header is one cell short, so each row's first cell was taken as its name, as R writes it.")

    def read_rows(places: Sequence[int], as_written: bool = False) -> Iterable[bytearray | pd.Series]:
        # A repeated header is known by its cells, so they must be read as the rows' are.
        repeated = dict(itertools.islice(source(as_written), header.line)).get(header.line, header.cells)
        body = layout.body(source(as_written), header._replace(cells=repeated), path, options.keep_rows)
        runs = [bytearray() for _ in places]
        if is_sheet:
            frame = pd.DataFrame([[row[place] for place in places] for row in body], dtype=object)
            return [cells.mask(cells == "") for _, cells in frame.items()]
        while batch := list(itertools.islice(body, 1 + _BATCH_CELLS // len(header.labels))):
            for place, run in zip(places, runs, strict=True):
                run += "\0".join([*(row[place] for row in batch), ""]).encode()
        return (runs.pop(0) for _ in places)  # so that each is freed once it is typed

    head = itertools.islice(layout.body(source(), header, path, options.keep_rows), rows.HEAD_ROWS)
    marks = notation.evident_marks(list({str(cell).strip() for row in head for cell in row}))
    decimal = marks if len(marks) == 1 else "." if separator == "," else None
    options = options._replace(file_decimal=decimal, is_decimal_assumed=not marks)
    as_written = functools.partial(read_rows, as_written=True)
    return Table(_places(header.labels, needed, read_rows), read_rows, as_written, options, notes)
