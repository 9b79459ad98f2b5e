"""Encoding a user's columns as a network's numbers, and decoding them. An encoding is JSON, stored with the run."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ci_measures.core import checks
from ci_measures.core.scales import trimmed_moments
from ci_measures.data.tables.columns import Column

Encoding = dict[str, Any]
_INPUT_LIMIT = 10.0  # standard deviations
_SAME_UNITS = 1e-6  # in standard deviations. Single precision would not show a smaller difference
_MOMENTS = ("centre", "scale")


def moments(values: np.ndarray) -> Encoding:
    return dict(zip(_MOMENTS, trimmed_moments(values), strict=True))


def learn(column: Column, rows: np.ndarray) -> Encoding:
    """Return a column's encoding: its scale on the training `rows`, or its levels in order of appearance."""
    if column.levels is None:
        seen = column.values[rows]
        notation = {"measures": column.measures, "decimal": column.decimal, "date_order": column.date_order}
        return {"name": column.name, **moments(seen[~np.isnan(seen)]), **notation}
    return {"name": column.name, "levels": list(dict.fromkeys(filter(None, column.labels())))}


def new_levels(column: Column, encoding: Encoding) -> list[str]:
    if "levels" not in encoding:
        return []
    known = set(encoding["levels"])
    return [label for label in dict.fromkeys(column.labels()) if label and label not in known]


def extended(column: Column, encoding: Encoding) -> Encoding:
    """Return the encoding with the column's new levels after the known ones."""
    new = new_levels(column, encoding)
    return {**encoding, "levels": encoding["levels"] + new} if new else encoding


def labels(encoding: Encoding) -> Any:
    """Return the levels as booleans or numbers if that is how they are all written, or else as text."""
    levels = encoding["levels"]
    for parse in () if encoding.get("is_text") else ("True".__eq__, int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if [str(parse(level)) for level in levels] == levels:
                return pd.array([parse(level) for level in levels])  # nullable, for rows with no prediction
    return np.array(levels, object)


def codes(column: Column, encoding: Encoding) -> np.ndarray:
    """Return standardised numbers, or the indices of levels. A missing value is NaN."""
    if "levels" not in encoding:
        return (column.values - encoding["centre"]) / encoding["scale"]
    index, labels = {level: code for code, level in enumerate(encoding["levels"])}, column.labels()
    if unknown := set(labels) - {*index, ""}:
        raise checks.unknown(f"level of {column.name}", min(unknown), index)
    return np.array([index.get(label, np.nan) for label in labels])


def unfamiliar(column: Column, encoding: Encoding) -> list[str]:
    """Return a warning if the column has new levels, or numbers so far from training's that they are clipped."""
    if new := new_levels(column, encoding):
        return [
            f"{column.name} has {len(new):,} levels that training lacks, such as {new[0]!r}. The model sees them as "
            "none of the known levels."
        ]
    far = 0 if "levels" in encoding else int((np.abs(codes(column, encoding)) > _INPUT_LIMIT).sum())
    return [
        f"{column.name} is over {_INPUT_LIMIT:g} standard deviations from its mean in training in {far:,} of "
        f"{len(column):,} rows, where it was clipped. Check its units."
    ] * bool(far)


def bounded(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -_INPUT_LIMIT, _INPUT_LIMIT).astype(np.float32)


def inputs(columns: Sequence[Column], encodings: Sequence[Encoding]) -> np.ndarray:
    """Return standardised numbers and one indicator per level. A new level sets none of them."""
    parts = []
    for column, encoding in zip(columns, encodings, strict=True):
        values = codes(column, extended(column, encoding))[:, None]
        parts.append(values == np.arange(len(encoding["levels"])) if "levels" in encoding else values)
    return bounded(np.hstack(parts))


def array_inputs(array: np.ndarray, encodings: Sequence[Encoding]) -> np.ndarray:
    """Return a standardised array. It has one encoding per column, or for images one for all pixels."""
    centre, scale = (np.array([encoding[key] for encoding in encodings]) for key in _MOMENTS)
    return bounded((array - centre) / scale)


def agree(first: Sequence[Encoding], second: Sequence[Encoding]) -> bool:
    """Return whether two lists of encodings have the same levels, and the same units up to round-off."""

    def same(a: Encoding, b: Encoding) -> bool:
        if "levels" in a or "levels" in b:
            return a.get("levels") == b.get("levels")
        return all(abs(a[key] - b[key]) <= _SAME_UNITS * (a["scale"] + _SAME_UNITS * abs(a[key])) for key in _MOMENTS)

    return len(first) == len(second) and all(map(same, first, second))
