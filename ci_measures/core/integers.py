"""The one rule for whole numbers, which may be the codes of classes or a quantity."""

import numpy as np

FEW_CLASSES = 20


def _counts(values: np.ndarray) -> np.ndarray:
    """Return how often each value occurs, or an empty array if any value is not an integer."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    return counts if (distinct == np.rint(distinct)).all() else counts[:0]


def are_classes(values: np.ndarray) -> bool:
    """Return whether the values are integers, and either few, or each in at least as many rows as there are values.

    Classes can express any function of a quantity, so with enough rows they are right under either reading.
    """
    counts = _counts(values)
    return len(counts) > 0 and bool(len(counts) <= FEW_CLASSES or counts.min() >= len(counts))


def ambiguity(name: str, values: np.ndarray) -> str:
    """Return a warning if the values are many integers that repeat, as both ages and codes do, or else ""."""
    counts = _counts(values)
    if not FEW_CLASSES < len(counts) <= counts.sum() / 2:
        return ""
    reading = "unordered classes" if are_classes(values) else "a quantity"
    return f"{name} holds {len(counts):,} different integers, which are read as {reading}."
