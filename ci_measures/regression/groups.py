"""Groups of rows that belong to one unit, such as a patient, and so are not independent."""

import dataclasses
import functools
from typing import Self

import numpy as np

from ci_measures.core.arrays import by_first_appearance


@dataclasses.dataclass(frozen=True)
class Groups:
    """Each row's unit, as `codes` that number the units from 0."""

    codes: np.ndarray
    reach: int = 0  # how many neighbouring units a unit depends on: 1 for blocks of time

    @classmethod
    def from_labels(cls, labels: np.ndarray) -> Self:
        """Return the groups, numbered as they first appear so that their names do not matter."""
        return cls(by_first_appearance(labels))

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes)

    @functools.cached_property
    def order(self) -> np.ndarray:
        """The rows' positions, sorted by unit."""
        return np.argsort(self.codes, kind="stable")

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @functools.cached_property
    def by_size(self) -> list[np.ndarray]:
        """For each size that a unit has, the positions of those units' rows, as a (units, size) array."""
        return [self.order[self.starts[self.sizes == s, None] + np.arange(s)] for s in np.unique(self.sizes)]

    @property
    def firsts(self) -> np.ndarray:
        """The position of each unit's first row."""
        return self.order[self.starts]

    def extended(self, rows: int) -> Self:
        """Return the groups of so many rows, where each row beyond these is a unit of its own."""
        further = len(self.sizes) + np.arange(rows - len(self.codes))
        return dataclasses.replace(self, codes=np.append(self.codes, further)) if len(further) else self

    def sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of the values within each unit."""
        return np.add.reduceat(values[self.order], self.starts, axis=0)

    def design_effect(self, residuals: np.ndarray) -> float:
        """Return how many rows are worth one independent row, given how alike a unit's residuals are."""
        return max(1.0, float((self.sum(residuals) ** 2).sum() / max((residuals**2).sum(), 1e-300)))


def subset(groups: Groups | None, rows: np.ndarray) -> Groups | None:
    """Return the groups of some rows, numbered anew."""
    return None if groups is None else Groups(by_first_appearance(groups.codes[rows]), groups.reach)
