"""Writing a table whole, in a form that a spreadsheet shows as it is."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from ci_measures.system.files import replacing

# Signs alone, signed numbers and telephone numbers can call no function, and must stay as they are to serve as keys.
_FORMULA = re.compile(r"\s*(?![-+][-\d\s().,%]*(e[-+]?\d+)?\Z|[-+]+\Z)[-+=@]", re.IGNORECASE)
_NOT_WRITTEN = (".xlsx", ".xls", ".ods", ".json", ".dta", ".arff", ".npz", ".feather")


def _as_text(cell: Any) -> Any:
    """Return the cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str], separator: str = ",") -> None:
    with replacing(path) as scratch:
        frame.map(_as_text).rename(columns=_as_text).to_csv(scratch, sep=separator, index=False, encoding="utf-8")


def check_format(path: Path) -> None:
    if path.suffix.lower() in _NOT_WRITTEN:
        raise ValueError(f"cannot write {path}: tables are written as .csv, .tsv or .parquet")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    """Write the table in the format that the file's suffix names."""
    if path.suffix.lower() != ".parquet":
        return write_csv(frame, path, "\t" if ".tsv" in map(str.lower, path.suffixes) else ",")
    with replacing(path) as scratch:
        frame.to_parquet(scratch, index=False)
