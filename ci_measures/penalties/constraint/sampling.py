"""The law of (Z, Y) that the calls draw their rows from, and the weights that even out its cells.

A loop may balance its domains, or give each its own call, so the law is gathered over all calls and never taken
from one. Weights that depend on Z and Y alone leave X independent of Z given Y if it was, and dependent if not.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul

TINY = 1e-30


def cell_shares(y_classes: Array, z_groups: Array, shares: Array) -> Array:
    """The share of the rows in each (class, group) cell, from both sides' indicators."""
    return matmul(y_classes.T, shares * z_groups)


def cell_weights(y_classes: Array, z_groups: Array, cells: Array, balance: Array) -> Array:
    """Each row's weight, with mean 1. Cells count alike once their share is well above 1 / `balance`."""
    by_cell = 1 / (1 + balance * cells)
    return (matmul(y_classes, by_cell) * z_groups).sum(axis=1, keepdims=True) / ((cells * by_cell).sum() + TINY)


class Sides(NamedTuple):
    """All that a call's Z and Y contribute, with one row for each example."""

    shares: jax.Array  # (rows, 1): the rows' weights, whose sum is 1 on average over the calls
    z_residuals: jax.Array  # ψ(Z) − μ(Y)
    y_weights: jax.Array  # χ(Y)
    basis: jax.Array  # functions of Y to regress on
    basis_rank: jax.Array

    @property
    def rows(self) -> jax.Array:
        """How many rows of equal weight would tell as much."""
        return self.shares.sum() ** 2 / ((self.shares**2).sum() + TINY)


class Sampling(NamedTuple):
    """Sums over past calls, each of which counts alike."""

    calls: jax.Array
    rows: jax.Array
    cells: jax.Array  # (classes, groups)
    gram: jax.Array  # of the basis
    z_products: jax.Array  # of the basis with Z's features
    y_weights: jax.Array

    @classmethod
    def zeros(cls, cells: tuple[int, int], basis: int, z_features: int, y_features: int) -> Self:
        return cls(*map(jnp.zeros, [(), (), cells, (basis, basis), (basis, z_features), (1, y_features)]))

    def adjust(
        self, sides: Sides, members: tuple[jax.Array, jax.Array], balance: Array
    ) -> tuple[Sides, jax.Array, "Sampling"]:
        """The sides, with even cells and Z centred under this law; each row's departure from it; and the next law."""
        cells = self.cells + cell_shares(*members, sides.shares)
        sides = sides._replace(shares=sides.shares * cell_weights(*members, cells / (self.calls + 1), balance))
        # The ridge shrinks the mean of Z's features towards 0, which it is under the fitted law.
        z_mean = ridge.solve(self.gram, sides.basis_rank * (1 + self.calls) / (1 + self.rows), self.z_products)
        centred, weighted = sides.z_residuals - matmul(sides.basis, z_mean), (sides.shares * sides.basis).T
        law = Sampling(
            self.calls + 1,
            self.rows + sides.rows,
            cells,
            self.gram + matmul(weighted, sides.basis),
            self.z_products + matmul(weighted, sides.z_residuals),
            self.y_weights + matmul(sides.shares.T, sides.y_weights),
        )
        y_departures = sides.y_weights - law.y_weights / (law.y_weights[0, 0] + TINY)
        return sides._replace(z_residuals=centred), jnp.concatenate([centred, y_departures], axis=1), law
