"""Writing a table so that a spreadsheet runs none of its cells as a formula."""

import os
import re
from pathlib import Path
from typing import Any

import pandas as pd

from ci_measures.system.files import replacing

# Bare signs, telephone numbers and a signed number or word can call no function, and must stay to serve as keys.
_FORMULA = re.compile(r"\s*(?![-+][-\d\s().,%]*(e[-+]?\d+)?\Z|[-+]+\Z|[-+@][-\w.]*\Z)[-+=@]", re.IGNORECASE)
_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", "", ".gz", ".bz2", ".xz", ".zip", ".zst")  # pandas packs by suffix


def _as_text(cell: Any) -> Any:
    """Return the cell, with a leading apostrophe if a spreadsheet would run it as a formula."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"cannot write {path}: tables are written as .csv, .tsv or .parquet")


def write_table(frame: pd.DataFrame, path: str | os.PathLike[str], name: str = "") -> list[str]:
    """Write the table in the format that its suffix names. Return a warning about `name` if a cell was changed."""
    path, safe, changed = Path(path), frame.rename(columns=_as_text), 0
    with replacing(path) as scratch:
        if path.suffix.lower() == ".parquet":
            frame.to_parquet(scratch, index=False)
            return []
        for place, (_, cells) in enumerate(frame.items()):
            if count := sum(_as_text(cell) is not cell for cell in cells):
                safe.isetitem(place, list(map(_as_text, cells)))
                changed += count
        safe.to_csv(scratch, sep="\t" if ".tsv" in map(str.lower, path.suffixes) else ",", index=False)
    cause = f"{changed:,} cells of {name or path.name} got a leading apostrophe, as a spreadsheet would run them."
    remedy = "To keep them as they are, give predict or screen an --output that ends in .parquet."
    return [f"{cause} {remedy}"] if changed else []
