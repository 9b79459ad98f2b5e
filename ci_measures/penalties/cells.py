"""Divides the rows into (Y, Z) cells, for reweighting and the related baselines. Continuous columns are binned."""

import math
import warnings
from typing import Any, Self

import equinox as eqx
import numpy as np
from scipy.cluster.vq import kmeans2

from ci_measures.core import checks
from ci_measures.core.arrays import Array, as_rows, namespace, sample_indices
from ci_measures.core.pytree import Module
from ci_measures.penalties.base import Labels, checked_pair
from ci_measures.regression.fit_rows import FitRows

_RANKS = 256  # a continuous column is replaced by its position among this many quantiles
_FEW_VALUES = 10  # a column with at most this many values holds codes or grades, so each value is a class
_CLUSTERED_ROWS = 8192  # k-means runs on a sample of this size


def _levels(rows: FitRows) -> list[np.ndarray | None]:
    """Return each column's classes, or None if it must be binned."""
    found = zip(map(np.unique, rows.values.T), rows.categorical, strict=True)
    return [levels if is_label or len(levels) <= _FEW_VALUES else None for levels, is_label in found]


class Partition(Module):
    """Gives each row a group number, from its class labels and the bin of its continuous columns.

    The bins are k-means clusters of the ranks, so they hold about equally many rows however skewed a column is.
    """

    edges: tuple[Array, ...]  # for each column: the midpoints between its classes, or its quantiles
    centres: Array  # (bins, binned columns)
    is_binned: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def fit(cls, rows: FitRows, bins: int) -> Self:
        levels, quantiles = _levels(rows), np.arange(1, _RANKS) / _RANKS
        edges = tuple(
            np.quantile(column, quantiles) if found is None else (found[1:] + found[:-1]) / 2
            for column, found in zip(rows.values.T, levels, strict=True)
        )
        partition = cls(edges, np.zeros((1, 0)), tuple(found is None for found in levels))
        if not any(partition.is_binned):
            return partition
        ranks = partition._codes(rows.values[sample_indices(len(rows.values), _CLUSTERED_ROWS)])[1]
        with warnings.catch_warnings(action="ignore"):  # an empty bin does no harm
            centres, _ = kmeans2(ranks, min(bins, len(np.unique(ranks, axis=0))), minit="++", seed=0)
        return cls(edges, centres, partition.is_binned)

    @property
    def count(self) -> int:
        classes = (len(edges) + 1 for edges, is_binned in zip(self.edges, self.is_binned, strict=True) if not is_binned)
        return len(self.centres) * math.prod(classes)

    def _codes(self, values: Array) -> tuple[Array, Array]:
        """Return the number of each row's combination of classes, and its ranks."""
        xp = namespace(self, values)
        combination, ranks = xp.zeros(len(values), int), [xp.zeros((len(values), 0))]
        for column, edges, is_binned in zip(values.T, self.edges, self.is_binned, strict=True):
            position = xp.searchsorted(edges, column).astype(int)
            if is_binned:
                ranks.append(position[:, None].astype(float))
            else:
                combination = combination * (len(edges) + 1) + position
        return combination, xp.hstack(ranks)

    def __call__(self, values: Any) -> Array:
        combination, ranks = self._codes(as_rows(values, namespace(self, values)).astype(float))
        nearest = ((ranks[:, None] - self.centres[None]) ** 2).sum(axis=2).argmin(axis=1)
        return combination * len(self.centres) + nearest


class Cells(Module):
    """The partitions of Y and of Z, and the size of each cell in their cross table."""

    y: Partition
    z: Partition
    shares: Array  # p(y, z), of shape (Y's groups, Z's groups). An empty cell gets the share of one row
    rows: Array  # the count of rows in each cell

    @classmethod
    def fit(
        cls, z: Any, y: Any, z_labels: Labels, y_labels: Labels, weights: Any = None, bins: int | None = None
    ) -> Self:
        """Return the rows' cells. Y and Z each get `bins` bins, by default so that n rows make about √n cells."""
        sides = checked_pair(z, y, (z_labels, y_labels), (None, None))
        n, levels = len(sides[0].values), list(map(_levels, sides))
        classes = math.prod(len(found) for side in levels for found in side if found is not None)
        if classes > n:
            raise ValueError(f"the classes of Y and Z make {classes:,} cells of {n:,} rows: merge rare ones")
        if bins is None:
            binned_sides = sum(any(found is None for found in side) for side in levels)
            bins = max(2, round((n**0.5 / classes) ** (1 / max(binned_sides, 1))))
        checks.count("bins", bins, 2)
        z_groups, y_groups = (Partition.fit(side, bins) for side in sides)
        if y_groups.count == 1:
            raise ValueError("Y is constant or absent, so there is nothing to balance Z against: use the constraint")
        places = y_groups(sides[1].values), z_groups(sides[0].values)
        rows, shares = np.zeros((2, y_groups.count, z_groups.count))
        np.add.at(rows, places, 1)
        np.add.at(shares, places, 1 if weights is None else np.asarray(weights, float))
        return cls(y_groups, z_groups, np.where(shares > 0, shares / shares.sum(), 1 / n), rows)

    def __call__(self, z: Any, y: Any) -> Array:
        """Return each row's cell, as a position in `shares.ravel()`."""
        return self.y(y) * self.z.count + self.z(z)

    @property
    def ratios(self) -> Array:
        """Return p(z) / p(z | y) for each cell, scaled to have mean 1 over the rows."""
        independent = self.shares.sum(axis=1, keepdims=True) * self.shares.sum(axis=0, keepdims=True)
        return (independent / self.shares).ravel() / namespace(self).where(self.rows > 0, independent, 0).sum()
