"""How a file is to be read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Flag = Callable[[str], str]  # from an option's name to what the user types to set it, for advice in messages


def command_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


class Options(NamedTuple):
    """The user's choices. The fields from `code_page` on hold what the reader has found out about the file."""

    names: Sequence[str] = ()  # for a file without a header
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    date_order: str | None = None
    missing: Sequence[str] = ()
    merge_spellings: bool = False
    keep_rows: bool = False  # keep empty rows, rows of dashes, short rows and repeated headers, as missing cells
    flag: Flag = command_flag
    code_page: str | None = None  # the code page that was guessed, for this file or for the one that was trained on
    file_decimal: str | None = None  # the decimal mark that other columns, or else the separator, suggest
    is_decimal_assumed: bool = False  # whether only the separator suggests it
    usual_orders: Mapping[str, str | None] = {}  # each column's order of dates in the file that was trained on
    has_number_type: bool = False  # whether the format can store numbers, in which case digits as text are labels
