"""A score of Y with cut-offs that divide it into grades. `cutoffs.py` searches for one."""

from typing import NamedTuple

import numpy as np

from ci_measures.regression.additive.terms import Condition


class Fold(NamedTuple):
    """The distance from a plane.

    The larger of two scores is their mean plus such a distance, and the smaller is their mean minus it. So one cut-off
    on a score with a fold can approve where either of two scores does, or only where both do.
    """

    inputs: tuple[int | Condition, ...]
    plane: np.ndarray  # a weight for each input, and then an offset

    def heights(self, rows: np.ndarray) -> np.ndarray:
        return input_values(self.inputs, rows) @ self.plane[:-1] + self.plane[-1]

    def tangents(self, rows: np.ndarray) -> np.ndarray:
        """Return the distance's derivatives as the plane turns. Its length is left to the fold's weight."""
        y = np.column_stack([input_values(self.inputs, rows), np.ones(len(rows))])
        heights = y @ self.plane[:, None]
        return np.sign(heights) * (y - heights * self.plane / (self.plane @ self.plane))


Input = int | Condition | Fold  # an integer is an axis, and a condition counts as 1 where it holds


def input_values(inputs: tuple[Input, ...], rows: np.ndarray) -> np.ndarray:
    def value(own: Input) -> np.ndarray:
        if isinstance(own, Fold):
            return np.abs(own.heights(rows))
        return own.holds(rows) if isinstance(own, Condition) else rows[:, own]

    return np.array(list(map(value, inputs)), float).T


class Grades(NamedTuple):
    """A weighted sum of some inputs, and the cut-offs that divide it."""

    inputs: tuple[Input, ...]
    weights: np.ndarray
    cutoffs: np.ndarray

    @property
    def axes(self) -> list[int]:
        return [own for own in self.inputs if not isinstance(own, Condition | Fold)]

    @property
    def folds(self) -> dict[int, Fold]:
        """The folds, by their place among the inputs."""
        return {place: own for place, own in enumerate(self.inputs) if isinstance(own, Fold)}

    @property
    def size(self) -> int:
        """How many weights the score has, with those of its folds' planes."""
        return len(self.weights) + sum(len(fold.inputs) for fold in self.folds.values())

    @property
    def parameters(self) -> int:
        return self.size + len(self.cutoffs) - 1

    def score(self, rows: np.ndarray) -> np.ndarray:
        return input_values(self.inputs, rows) @ self.weights

    def of(self, rows: np.ndarray) -> np.ndarray:
        """Return the number of cut-offs below each row's score."""
        return np.searchsorted(np.sort(self.cutoffs), self.score(rows))

    def distances(self, rows: np.ndarray) -> np.ndarray:
        """Return how far each row's score is from the nearest cut-off."""
        return np.abs(self.score(rows)[:, None] - self.cutoffs).min(axis=1)
