"""Writing a table whole, in a form that a spreadsheet shows as it is."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from ci_measures.system.files import replacing

# Bare signs, telephone numbers and a signed number or word can call no function, and must stay to serve as keys.
_FORMULA = re.compile(r"\s*(?![-+][-\d\s().,%]*(e[-+]?\d+)?\Z|[-+]+\Z|[-+@][-\w.]*\Z)[-+=@]", re.IGNORECASE)
_WRITTEN = (".csv", ".tsv", ".txt", ".parquet", "")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst")  # pandas packs a text table by its suffix


def _as_text(cell: Any) -> Any:
    """Return the cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str], separator: str = ",") -> int:
    """Write the table, and return how many cells had to be changed."""
    safe, changed = frame.rename(columns=_as_text), 0
    for place, (_, cells) in enumerate(frame.items()):
        if count := sum(_as_text(cell) is not cell for cell in cells):
            safe.isetitem(place, list(map(_as_text, cells)))
            changed += count
    with replacing(path) as scratch:
        safe.to_csv(scratch, sep=separator, index=False, encoding="utf-8")
    return changed


def warnings(changed: int, name: str) -> list[str]:
    return [
        f"{changed:,} cells of {name} got a leading apostrophe, as a spreadsheet would run them. "
        "To keep them as they are, give predict or screen an --output that ends in .parquet."
    ] * bool(changed)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITTEN + _COMPRESSED:
        raise ValueError(f"cannot write {path}: tables are written as .csv, .tsv or .parquet")


def write_table(frame: pd.DataFrame, path: Path) -> list[str]:
    """Write the table in the format that the file's suffix names, and return any warning."""
    if path.suffix.lower() != ".parquet":
        return warnings(write_csv(frame, path, "\t" if ".tsv" in map(str.lower, path.suffixes) else ","), path.name)
    with replacing(path) as scratch:
        frame.to_parquet(scratch, index=False)
    return []
