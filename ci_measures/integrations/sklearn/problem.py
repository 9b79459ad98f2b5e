"""The encoded data that the trees and the network are both fitted on."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from ci_measures.penalties import CirceConstraint

_FARTHEST = 10.0  # inputs are clipped at this many standard deviations, as in the trainer
# If more rows are equal than both limits allow, they are a common value of discrete inputs, which every fold needs.
_MOST_COPIES, _MOST_COPIES_SHARE = 10, 0.025


class Unseen(NamedTuple):
    """The positions of rows that a model did not train on, and that model's scores for them."""

    rows: np.ndarray
    scores: np.ndarray


class Problem(NamedTuple):
    inputs: np.ndarray  # numbers and the codes of levels, with NaN where one is missing
    categorical: list[bool]  # of the inputs' columns
    target: np.ndarray  # classes from 0, or a standardised quantity
    class_weights: np.ndarray  # in the loss alone; empty for a quantity
    weights: np.ndarray  # of the rows: positive, with mean 1
    units: np.ndarray  # codes from 0. The rows of one unit stay in one fold
    z: np.ndarray | None  # None leaves the model unconstrained
    z_labels: list[bool]
    tolerance: float
    criterion: str

    @property
    def classes(self) -> int:
        return len(self.class_weights)

    def folds(self, count: int, seed: int) -> np.ndarray:
        """Return each row's fold. Units are dealt out in order of their mean target, which stratifies the folds."""
        means = np.bincount(self.units, self.target) / np.bincount(self.units)
        turns = np.argsort(np.lexsort((np.random.default_rng(seed).random(len(means)), means)))
        return turns[self.units] % count

    def encoder(self) -> Any:
        """Return a fitted transformer that standardises numbers, and one-hot encodes levels and missing values."""
        imputer = SimpleImputer(strategy="median", add_indicator=True, keep_empty_features=True)
        bounds = FunctionTransformer(np.clip, kw_args={"a_min": -_FARTHEST, "a_max": _FARTHEST})
        levels = "levels", OneHotEncoder(handle_unknown="ignore", sparse_output=False), np.flatnonzero(self.categorical)
        transformer = ColumnTransformer([levels], remainder=make_pipeline(imputer, StandardScaler(), bounds))
        return transformer.set_output(transform="default").fit(self.inputs)

    def constraint(self, training_rows: float) -> CirceConstraint | None:
        if self.z is None:
            return None
        return CirceConstraint.fit(
            z=self.z,
            y=self.target,
            tolerance=self.tolerance,
            criterion=self.criterion,
            training_rows=training_rows,
            weights=self.weights,
            z_labels=self.z_labels,
            y_labels=bool(self.classes),
        )


def _ranks(rows: np.ndarray) -> np.ndarray:
    """Return each row's position among the distinct rows, in lexicographic order."""
    return np.unique(np.nan_to_num(rows, nan=np.inf), axis=0, return_inverse=True)[1]


def without_copies(
    inputs: np.ndarray, others: np.ndarray, weights: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the rows to keep, and their weights with those of their copies added.

    A copy in another fold would give away a row's label. Rows with the same `inputs` are copies if they all agree in
    `others` too. Rows of weight 0 are dropped. The rest are sorted and shuffled, so that their order cannot matter.
    """
    kept = np.flatnonzero(weights > 0)
    patterns = _ranks(inputs[kept])
    records = _ranks(np.column_stack([patterns, others[kept]]))
    equal_inputs, equal_rows = np.bincount(patterns)[patterns], np.bincount(records)[records]
    is_copy = (equal_inputs == equal_rows) & (equal_rows <= max(_MOST_COPIES, _MOST_COPIES_SHARE * len(kept)))
    order = np.lexsort((weights[kept], records))
    starts = np.flatnonzero(~is_copy[order] | (np.diff(records[order], prepend=-1) > 0))
    shuffled = np.random.default_rng(seed).permutation(len(starts))
    return kept[order][starts][shuffled], np.add.reduceat(weights[kept][order], starts)[shuffled]
