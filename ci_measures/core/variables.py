"""Columns of numbers and class labels."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, Rows, is_traced, namespace

Classes: TypeAlias = tuple[tuple[float, ...], ...]  # each column's class labels; empty for a quantity


def classes_of(values: Float[Array, "rows columns"], categorical: Sequence[bool]) -> Classes:
    if any(categorical) and is_traced(values):
        raise ValueError("traced class labels cannot be listed: fit outside jit, or give their indicators as floats")
    return tuple(tuple(np.unique(values[:, i]).tolist()) if is_label else () for i, is_label in enumerate(categorical))


def with_indicators(values: Float[Array, "rows columns"], classes: Classes) -> Float[Array, "rows encoded"]:
    """Return the numeric columns as they are, and each column of labels one-hot encoded."""
    if not any(classes):
        return values
    xp, columns = namespace(values), (values[:, i, None] for i in range(len(classes)))
    parts = [c == xp.asarray([levels], c.dtype) if levels else c for c, levels in zip(columns, classes, strict=True)]
    return xp.concatenate([part.astype(values.dtype) for part in parts], axis=1)


class Variable(NamedTuple):
    """A matrix with no missing value, whose columns have names and are each numbers or class labels."""

    values: Float[Array, "rows columns"]
    categorical: tuple[bool, ...]
    names: tuple[str, ...]

    def take(self, rows: Rows) -> "Variable":
        return self._replace(values=self.values[rows])

    def varying(self) -> "Variable":
        """Return the variable without the columns that are constant."""
        return self.only(np.flatnonzero((self.values != self.values[:1]).any(axis=0)))

    def only(self, kept: np.ndarray) -> "Variable":
        """Return the columns at these positions."""
        if len(kept) == len(self.names):
            return self
        return Variable(
            self.values[:, kept], tuple(self.categorical[i] for i in kept), tuple(self.names[i] for i in kept)
        )

    def joined(self, other: "Variable") -> "Variable":
        """Return the variable with the other's columns after its own."""
        if not other.names:  # which copies nothing
            return self
        return Variable(
            np.hstack([self.values, other.values]), self.categorical + other.categorical, self.names + other.names
        )

    def with_indicators(self) -> Float[Array, "rows encoded"]:
        return with_indicators(self.values, classes_of(self.values, self.categorical))
