"""Finding rows that are copies of each other, as after oversampling or a join, so that a split keeps them together."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ci_measures.data.revisions import revised

_MOST_DISAGREEING = 0.1  # copies have equal outcomes, so if a larger share of rows differ, the inputs tie by chance
_FEWEST_DISTINCT = 60  # fewer distinct inputs could not fill three sets
_LARGEST_SHARE = 0.05  # of the rows. Inputs that are so common will recur in new data, and would swamp one set


def _codes(values: np.ndarray) -> np.ndarray:
    """Return a number for each row that equal rows share."""
    return pd.factorize(np.array([hash(row.tobytes()) for row in values]))[0]


@revised
def first_copies(inputs: np.ndarray, outcomes: Sequence[np.ndarray]) -> np.ndarray:
    """Return, for each row, the position of the first row with the same inputs.

    In a table of a few categories, independent rows tie by chance, and new rows will tie with them as often. Such ties
    show in `outcomes` (the target, Z and Y) that differ between equal inputs, and each row then stands for itself.
    """
    own, codes = np.arange(len(inputs)), _codes(inputs)
    _, first, sizes = np.unique(codes, return_index=True, return_counts=True)
    if not _FEWEST_DISTINCT <= len(first) < len(inputs):
        return own
    outcome = _codes(np.column_stack(outcomes))
    disagrees = np.isin(codes, codes[outcome != outcome[first[codes]]])
    is_common = sizes[codes] > _LARGEST_SHARE * len(inputs)
    if disagrees[~is_common].mean() > _MOST_DISAGREEING:
        return own
    return np.where(is_common, own, first[codes])
