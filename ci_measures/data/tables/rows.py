"""The rows of a text file or a spreadsheet, each with its line number."""

import collections
import csv
import io
import itertools
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet
from pandas.io.common import get_handle

from ci_measures.core import checks
from ci_measures.data.revisions import revised
from ci_measures.data.tables.options import Options
from ci_measures.system.optional import require

Row = tuple[int, list[Any]]

MAX_BYTES = 2 * 2**30
HEAD_ROWS = 200  # read to find the header and the separator; more than any file has title rows
QUOTED_NA = "N\x01A"  # stands in for a quoted NA, which in R's files is a level: csv.reader drops the quotes
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp932", "gb18030")  # more would make wrong guesses commoner
_SEPARATORS = "\t;,| "  # on a tie the earlier wins, since cells are less likely to contain it
_REGULAR = 0.9  # the share of rows that have one width under the right separator; titles and notes differ


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} is too large: the limit is {MAX_BYTES >> 30} GiB. Save fewer columns, or use Parquet")


def plain(cell: Any) -> str:
    """Return a cell as it was written. A spreadsheet holds 7 as 7.0."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).replace(QUOTED_NA, "NA")


def is_filled(row: Sequence[Any]) -> bool:
    """Return whether a row holds anything but blanks and dashes."""
    return any(str(cell).strip().strip("-") for cell in row)


def contents(path: Path) -> bytes:
    """Return a file's bytes, unpacked if its suffix names a compression."""
    data = io.BytesIO()  # whose `getvalue` makes no copy
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            while block := file.handle.read(2**20):
                data.write(block)
                check_size(path, data.tell())
    except (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be unpacked ({error})") from error
    return data.getvalue()


@revised
def encoding_of(data: bytes, options: Options) -> str | None:
    """Return a form of Unicode if one fits, or else the known or likeliest code page. None means it is not text."""
    pages = [known] if (known := options.encoding or options.code_page) else _CODE_PAGES
    found = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=(*_UNICODE, *pages), no_match_encoding=pages[0])
    return found["encoding"]


@revised
def lines_of(path: Path, options: Options, as_written: bool = False) -> Iterator[str]:
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            for line in io.TextIOWrapper(file.handle, options.encoding):
                if "\0" in line:
                    raise ValueError(f"{path} has NUL bytes: it is damaged, or is not a text table")
                yield line if as_written else unicodedata.normalize("NFC", line)
    except (UnicodeError, LookupError) as error:
        remedy = f"name its encoding with {options.flag('encoding')}"
        raise ValueError(f"{path} is not {options.encoding} text ({error}); {remedy}") from error


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES - 1))  # its own is below a long document's size
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def separator_of(path: Path, options: Options, needed: Sequence[str]) -> str:
    """Return the separator that yields the needed names, or else gives most rows one width.

    Title rows mislead the sniffers of `csv` and pandas.
    """
    lines, shares = list(itertools.islice(filter(str.strip, lines_of(path, options)), 2 * HEAD_ROWS)), {}
    for separator in _SEPARATORS:
        head = list(itertools.islice(filter(is_filled, _reader(lines, separator)), HEAD_ROWS))
        if len(set(needed)) > 1 and any(set(needed) <= set(map(str.strip, row)) for row in head):
            return separator
        width, count = max(collections.Counter(map(len, head)).items(), key=lambda item: item[1], default=(0, 0))
        shares[separator] = count / len(head) if width > 1 else 0
    spaces, best = shares.pop(" "), max(shares.values())
    if best == 0:
        return " " if spaces > _REGULAR else ","
    return next(separator for separator, share in shares.items() if share >= _REGULAR * best)


def text_rows(path: Path, options: Options, separator: str, as_written: bool = False) -> Iterator[Row]:
    """Yield the rows. Unless `as_written`, accents are composed and the spaces before a cell are dropped."""
    lines, same_lines = itertools.tee(lines_of(path, options, as_written))
    reader, done = _reader((line.replace('"NA"', f'"{QUOTED_NA}"') for line in lines), separator), 0
    try:
        for row in reader:
            if len(spanned := list(itertools.islice(same_lines, reader.line_num - done))) > 1:
                _check_quotes(spanned, separator, len(row))
            if as_written and separator != " ":  # a quote after spaces hides separators from this second reading
                padded = next(csv.reader(spanned, delimiter=separator))
                if len(padded) == len(row):
                    row = [wide if wide.lstrip(" ") == cell else cell for wide, cell in zip(padded, row, strict=True)]
            yield done + 1, row
            done = reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {done + 1} of {path} has a stray quote, or one never closed ({error})") from error


def _check_quotes(lines: list[str], separator: str, width: int) -> None:
    """Refuse a cell of many lines if it is really several rows that follow a stray quote."""
    padding = re.compile(f'(?<=") +(?={re.escape(separator)}|$)')
    next(_reader((padding.sub("", line) for line in lines), separator, strict=True))
    if len(lines) > 2 and width > 1 and all(line.count(separator) == width - 1 for line in lines):
        raise csv.Error("each line in the quotes looks like a row")


def sheet_rows(path: Path, options: Options, needed: Sequence[str]) -> list[Row]:
    """Return the rows of the chosen sheet, or else of the only one that names the needed columns."""
    calamine = require("python_calamine", extra="tables")
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()))
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        checks.one_of("sheet", options.sheet or book.sheet_names[0], book.sheet_names)
        names = [options.sheet] if options.sheet else book.sheet_names
        filled = {name: rows for name in names if (rows := book.get_sheet_by_name(name).to_python(False))}
    except calamine.CalamineError as error:
        raise ValueError(f"{path} is not a readable spreadsheet: {error}") from error
    for row in itertools.chain(*filled.values()):
        row[:] = (unicodedata.normalize("NFC", cell) if isinstance(cell, str) else cell for cell in row)
    fitting = [name for name, rows in filled.items() if any(set(needed) <= set(row) for row in rows)]
    if len(filled) > 1 and len(fitting) != 1:
        raise ValueError(f"{path} has several sheets ({', '.join(filled)}); choose one with {options.flag('sheet')}")
    return [row for name in fitting or filled for row in enumerate(filled[name], 1)]
