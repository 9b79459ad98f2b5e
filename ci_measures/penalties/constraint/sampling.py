"""Tracks the distribution of (Z, Y) over all calls, and weights the rows so that its (class, group) cells count alike.

A training loop may balance its domains, or give each domain its own call, so no single call shows that distribution.
Weights that depend on Z and Y alone do not change whether X is independent of Z given Y.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul

TINY = 1e-30  # added to a denominator that may be 0


def cell_shares(y_classes: Array, z_groups: Array, shares: Array) -> Array:
    """Return the share of the rows in each (class, group) cell, from the indicators of Y and of Z."""
    return matmul(y_classes.T, shares * z_groups)


def cell_weights(y_classes: Array, z_groups: Array, cells: Array, balance: Array) -> Array:
    """Return each row's weight, with mean 1. Cells whose share is well above 1 / `balance` get equal totals."""
    by_cell = 1 / (1 + balance * cells)
    return (matmul(y_classes, by_cell) * z_groups).sum(axis=1, keepdims=True) / ((cells * by_cell).sum() + TINY)


class Factors(NamedTuple):
    """The parts of Ĉ that depend on a call's Z and Y alone, with one row for each example."""

    shares: jax.Array  # (rows, 1): the rows' weights, whose sum is 1 on average over the calls
    z_residuals: jax.Array  # ψ(Z) − μ(Y)
    y_weights: jax.Array  # χ(Y)
    basis: jax.Array  # functions of Y to regress on
    basis_rank: jax.Array  # how many of the basis's columns are not padding

    @property
    def rows(self) -> jax.Array:
        """Return the effective sample size."""
        return self.shares.sum() ** 2 / ((self.shares**2).sum() + TINY)


class Sampling(NamedTuple):
    """Sums over past calls, which describe the distribution of (Z, Y). Each call has the same weight."""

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
        self, factors: Factors, indicators: tuple[jax.Array, jax.Array], balance: Array
    ) -> tuple[Factors, jax.Array, "Sampling"]:
        """Return the adjusted factors, each row's deviation from the running means, and the sums with this call added.

        The adjustment balances the cells, and centres Z's residuals given Y under the distribution of past calls.
        """
        cells = self.cells + cell_shares(*indicators, factors.shares)
        factors = factors._replace(shares=factors.shares * cell_weights(*indicators, cells / (self.calls + 1), balance))
        # The ridge shrinks the mean of Z's features towards 0, which is its value on the rows that were fitted.
        z_mean = ridge.solve(self.gram, factors.basis_rank * (1 + self.calls) / (1 + self.rows), self.z_products)
        centred, weighted = factors.z_residuals - matmul(factors.basis, z_mean), (factors.shares * factors.basis).T
        sums = Sampling(
            self.calls + 1,
            self.rows + factors.rows,
            cells,
            self.gram + matmul(weighted, factors.basis),
            self.z_products + matmul(weighted, factors.z_residuals),
            self.y_weights + matmul(factors.shares.T, factors.y_weights),
        )
        y_deviations = factors.y_weights - sums.y_weights / (sums.y_weights[0, 0] + TINY)
        return factors._replace(z_residuals=centred), jnp.concatenate([centred, y_deviations], axis=1), sums
