"""Checks on what callers pass in, with messages that name the cause."""

import difflib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def unknown(what: str, name: object, choices: Iterable[object]) -> ValueError:
    """Return the error for a name that is not among `choices`. It suggests the nearest one."""
    names = [str(choice) for choice in choices]
    by_lower_case = {choice.lower(): choice for choice in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return ValueError(f"unknown {what} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?")
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return ValueError(f"unknown {what} {name!r}; choose from {listed}")


def one_of(what: str, name: object, choices: Iterable[object]) -> None:
    choices = list(choices)
    if name not in choices:
        raise unknown(what, name, choices)


def positive(what: str, value: Any) -> None:
    """Refuse a value that is not finite and above zero. A traced value cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not array.size or not np.all(np.isfinite(array) & (array > 0)):
        raise ValueError(f"{what} must be positive and finite, got {value!r}")


def count(what: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < least:
        raise ValueError(f"{what} must be an integer from {least}, got {value!r}")


def weights(what: str, values: Any, rows: int) -> np.ndarray:
    """Return the rows' weights as floats, or ones if there are none."""
    array = np.ones(rows) if values is None else np.asarray(values, float)
    if array.shape != (rows,) or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{what} must be {rows:,} finite numbers, none of them negative")
    if not array.any():
        raise ValueError(f"{what} must not be all zero")
    return array


def same_length(**arrays: Any) -> None:
    lengths = {name: len(array) for name, array in arrays.items() if array is not None}
    if len(set(lengths.values())) > 1:
        raise ValueError("different lengths: " + ", ".join(f"{k} has {n} rows" for k, n in lengths.items()))


def same_index(**values: Any) -> None:
    """Refuse pandas objects that would be paired by position although their indexes differ."""
    indexed = [(name, value.index) for name, value in values.items() if hasattr(value, "iloc")]
    for name, index in indexed[1:]:
        if len(index) == len(indexed[0][1]) and not index.equals(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have different indexes; align them, "
                "or pass .to_numpy() to pair rows by position"
            )


def approximation(tolerance: float, rank: int | None) -> None:
    """Refuse a tolerance or a rank that no low-rank approximation of a kernel can have."""
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, got {tolerance}")
    if rank is not None:
        count("rank", rank)


def draws(value: Any) -> None:
    """Refuse a number of draws that is out of range. Fewer than 19 could never reject at 5%."""
    if not isinstance(value, int | np.integer) or not 19 <= value <= 10**6:
        raise ValueError(f"draws must be an integer from 19 to 1,000,000, got {value!r}")
