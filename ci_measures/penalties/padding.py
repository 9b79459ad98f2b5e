"""Sums, means and Gram matrices that leave out the rows which pad a batch to a fixed size."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ci_measures.core import checks
from ci_measures.core.arrays import Array, Scalar, as_rows
from ci_measures.core.pytree import Module
from ci_measures.estimators import Gram, Pairing, factor_gram

MIN_BATCH_ROWS = 4  # the unbiased HSIC estimator divides by rows − 3


class RealRows(Module):
    """Marks the rows of a batch that are not padding. Without a mask, each method is the plain operation."""

    flags: Any = None  # booleans of shape (rows, 1), or None if every row is real
    are_enough: Any = True  # whether at least MIN_BATCH_ROWS rows are real

    @classmethod
    def of(cls, mask: Any, **batch: Array) -> Self:
        """Return the rows that `mask` marks in the named arrays."""
        if mask is None:
            checks.same_length(**batch)
            return cls()
        flags = as_rows(mask if isinstance(mask, jax.Array) else np.asarray(mask), jnp)
        checks.same_length(**batch, mask=flags)
        if flags.shape[1] != 1:
            raise ValueError(f"mask must have one value for each row, got {flags.shape[1]}")
        if not isinstance(mask, jax.core.Tracer) and not np.isin(np.asarray(mask), (0, 1)).all():
            raise ValueError("mask must hold booleans, or 0 and 1: only the constraint takes weights")
        are_enough = (flags != 0).sum() >= MIN_BATCH_ROWS
        # With too few real rows, all rows count and `filled` makes them 0, so that the gradient never divides by zero.
        return cls((flags != 0) | ~are_enough, are_enough)

    def count(self, values: Any) -> Scalar:
        return float(len(values)) if self.flags is None else self.flags.sum().astype(float)

    def filled(self, values: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        """Return the values with a real row in place of the padding, which may be NaN or outside a kernel's domain."""
        if self.flags is None:
            return values
        return jnp.where(self.are_enough, jnp.where(self.flags, values, values[self.flags.argmax()][None]), 0)

    def zeroed(self, values: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        return values if self.flags is None else jnp.where(self.flags, values, 0)

    def mean(self, values: Float[Array, "rows columns"]) -> Float[Array, "1 columns"]:
        return values.mean(axis=0, keepdims=True, **({} if self.flags is None else {"where": self.flags}))

    def centred(self, values: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        return self.zeroed(values - self.mean(values))

    def matrix(self, gram: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
        """Return the matrix with zeros in the padding's rows and columns."""
        return gram if self.flags is None else jnp.where(self.flags & self.flags.T, gram, 0)

    def gram(self, gram: Gram) -> Gram:
        """Return the Gram with zeros in the padding's rows and columns, without forming it."""
        return gram if self.flags is None else gram * factor_gram(self.flags.astype(float))

    def pairing(self, gram: Gram, *, centered: bool = True, biased: bool = False) -> Pairing:
        """Return a pairing over the real rows. The other Gram must have passed through `self.gram`."""
        return Pairing.from_gram(self.gram(gram).cached(), centered=centered, biased=biased, size=self.count(gram))

    def result(self, value: Array) -> jax.Array:
        """Return the value, or 0 if the batch has too few real rows to estimate it."""
        return value if self.flags is None else jnp.where(self.are_enough, value, 0)


EVERY_ROW = RealRows()
