"""How a file is to be read."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Flag = Callable[[str], str]  # from an option's name to what the user types to set it, for advice in messages


def command_flag(option: str) -> str:
    return "--" + option.replace("_", "-")


class Options(NamedTuple):
    """The user's choices, and after them what the reader has found out about the file."""

    names: Sequence[str] = ()  # for a file without a header
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    date_order: str | None = None
    missing: Sequence[str] = ()
    merge_spellings: bool = False
    keep_rows: bool = False  # rows that are empty, dashes, short or the header again stay, with missing cells
    flag: Flag = command_flag
    code_page: str | None = None  # the only one that may be guessed, and afterwards the one that was
    file_decimal: str | None = None  # what other columns, or the separator, suggest
    is_decimal_assumed: bool = False  # whether only the separator suggests it
    usual_orders: Mapping[str, str | None] = {}  # of each column's dates in an earlier table
    has_number_type: bool = False  # so that digits kept as text are meant as labels
