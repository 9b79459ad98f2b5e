"""A user's columns as a network's numbers and back. An encoding is plain JSON, stored with the run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ci_measures import _checks
from ci_measures.scales import trimmed_moments
from ci_measures.tables.columns import Column

Encoding = dict[str, Any]
_INPUT_LIMIT = 10.0  # standard deviations


def moments(values: np.ndarray) -> Encoding:
    return dict(zip(("centre", "scale"), trimmed_moments(values), strict=True))


def learn(column: Column, rows: np.ndarray) -> Encoding:
    """Scales come from the training `rows`. Levels are in order of appearance, so their names do not matter."""
    if column.levels is None:
        return {"name": column.name, **moments(column.values[rows])}
    return {"name": column.name, "levels": list(dict.fromkeys(column.labels()))}


def codes(column: Column, encoding: Encoding) -> np.ndarray:
    """Standardised numbers, or the indices of levels."""
    if "levels" not in encoding:
        return (column.values - encoding["centre"]) / encoding["scale"]
    index, labels = {level: code for code, level in enumerate(encoding["levels"])}, column.labels()
    for label in set(labels) - set(index):
        raise _checks.unknown(f"level of {column.name}", label, index)
    return np.array([index[label] for label in labels])


def bounded(values: np.ndarray) -> np.ndarray:
    return np.clip(values, -_INPUT_LIMIT, _INPUT_LIMIT).astype(np.float32)


def inputs(columns: Sequence[Column], encodings: Sequence[Encoding]) -> np.ndarray:
    """Standardised numbers and one indicator per level."""
    parts = []
    for column, encoding in zip(columns, encodings, strict=True):
        values = codes(column, encoding)[:, None]
        parts.append(values == np.arange(len(encoding["levels"])) if "levels" in encoding else values)
    return bounded(np.hstack(parts))


def array_inputs(array: np.ndarray, encodings: Sequence[Encoding]) -> np.ndarray:
    """An array with one encoding per column, or images with one for all pixels."""
    centre, scale = (np.array([encoding[key] for encoding in encodings]) for key in ("centre", "scale"))
    return bounded((array - centre) / scale)


def decoded(prediction: np.ndarray, targets: Sequence[Encoding]) -> np.ndarray:
    """Predictions in the targets' own units."""
    return prediction * [target["scale"] for target in targets] + [target["centre"] for target in targets]
