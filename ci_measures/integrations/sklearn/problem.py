"""What either model is given to learn, and the constraint that suits it."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from ci_measures.core.arrays import Array
from ci_measures.penalties import CirceConstraint

_FARTHEST = 10.0  # standard deviations, as in the trainer
# More equal rows than both of these are a common case of discrete inputs. No fold should be without them.
_MOST_COPIES, _MOST_COPIES_SHARE = 10, 0.025


class Unseen(NamedTuple):
    """Scores for rows that the model which gave them did not train on."""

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
        """Each row's fold. Units take turns along their mean target, so that each fold has its share of every class."""
        means = np.bincount(self.units, self.target) / np.bincount(self.units)
        turns = np.argsort(np.lexsort((np.random.default_rng(seed).random(len(means)), means)))
        return turns[self.units] % count

    def encoder(self) -> Any:
        """A fitted transformer to standardised numbers, and indicators of levels and of missing values."""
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
    """Each row's place among the distinct rows, in lexicographic order."""
    return np.unique(np.nan_to_num(rows, nan=np.inf), axis=0, return_inverse=True)[1]


def without_copies(
    inputs: np.ndarray, others: np.ndarray, weights: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows to keep, and their weights with their copies' added.

    A copy in another fold would give away a row's label. Rows are copies if all with their `inputs` also agree in the
    `others`. Rows of weight 0 go. The rest are sorted and then shuffled, so that their first order cannot matter.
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


def informative(by_class: Array) -> Array:
    """Of two classes, the second's column says it all."""
    return by_class[..., 1:] if by_class.shape[-1] == 2 else by_class
