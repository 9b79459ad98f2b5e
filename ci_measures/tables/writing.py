"""Writing a table whole, in a form that a spreadsheet shows as it is."""

import os
from typing import Any

import pandas as pd

from ci_measures._files import replacing


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str) or not cell.startswith(("=", "+", "-", "@")):
        return cell
    return cell if cell[1:].replace(".", "", 1).isdigit() and cell[0] == "-" else "'" + cell


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    with replacing(path) as scratch:
        frame.map(_as_text).rename(columns=_as_text).to_csv(scratch, index=False, encoding="utf-8")
