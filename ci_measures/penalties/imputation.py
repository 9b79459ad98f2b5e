"""Fills in missing values of Z by predictive mean matching (Little, 1988).

A regression predicts Z for every row. Each unlabelled row then copies the Z of a donor, which is a labelled row with a
similar prediction. That is a draw from p(z | inputs, y), and since the constraint is linear in features of Z, a draw
leaves its expectation unchanged. The likeliest value would not: where Z is hard to predict, that value is a function of
Y alone, and so constrains nothing.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ci_measures.core import checks, ridge
from ci_measures.core.arrays import sample_indices
from ci_measures.penalties.base import Labels, checked_rows
from ci_measures.regression.fit_rows import FitRows

_FEWEST_KNOWN = 10
_FITTED_ROWS = 1500  # the regression decomposes their Gram matrix. Any other labelled row can still be a donor
_BANDWIDTHS = (1.0, 4.0)  # to choose from, in typical distances between rows; the wider is nearly linear
_RIDGES = 10.0 ** np.arange(-4, 3.1, 0.5)  # in units of the centred Gram's diagonal
# The regression sees Y's classes at this small scale. At full scale they alone would explain the common (Y, Z) cells,
# and only the rare cells would teach it about the inputs. Donors are matched on Y, which makes up for this.
_CLASS_SCALE = 0.1
_DONORS = 3  # one of this many nearest labelled rows is drawn. With more, a rare cell would borrow from others
_JITTER = 1e-6  # breaks ties between donors, and changes nothing else
_BLOCK_ROWS = 4096  # rows are predicted in blocks, to bound the memory


def which_are_labels(z: np.ndarray, labels: Labels) -> list[bool]:
    """Return which columns are class labels. An array with NaN holds floats, so there whole numbers are integers."""
    if not np.isnan(z).any():
        return checked_rows("z", z, labels).categorical
    guesses = []
    for column, is_label in zip(z.T, np.broadcast_to(np.array(labels), z.shape[1]), strict=True):
        known = column[~np.isnan(column)]
        if len(known) < _FEWEST_KNOWN:
            raise ValueError(f"z is known on {len(known)} rows, and at least {_FEWEST_KNOWN} are needed")
        are_whole = (known == known.round()).all() and np.abs(known).max() < 2**53
        guesses += checked_rows("z", known.astype(np.int64) if are_whole else known, is_label).categorical
    return guesses


def _standardised(values: np.ndarray) -> np.ndarray:
    scale = values.std(axis=0)
    return (values - values.mean(axis=0)) / np.where(
        scale > 1e-6 * np.abs(values).max(axis=0, initial=0), scale, np.inf
    )


def _numbers_and_indicators(rows: FitRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised numbers, and an indicator for each class."""
    values, labels = np.asarray(rows.values), np.array(rows.categorical)
    indicators = [column[:, None] == np.unique(column) for column in values.T[labels]]
    return _standardised(values[:, ~labels]), np.hstack([np.zeros((len(values), 0)), *indicators])


def _unit_norm(values: np.ndarray) -> np.ndarray:
    """Return the values centred, and scaled to a mean squared norm of 1."""
    centred = values - values.mean(axis=0)
    return centred / (np.sqrt((centred**2).sum(axis=1).mean()) or 1)


def _gaussian(a: np.ndarray, b: np.ndarray, width: float) -> np.ndarray:
    a, b = a.astype(float), b.astype(float)
    return np.exp((a @ b.T - (a**2).sum(axis=1)[:, None] / 2 - (b**2).sum(axis=1) / 2) / width**2)


class _Fit(NamedTuple):
    error: float  # the mean squared leave-one-out error
    left_out: np.ndarray  # each row's leave-one-out prediction
    dual: np.ndarray  # the dual weights
    gram_means: np.ndarray  # for centring the kernel on new rows


def _fit(gram: np.ndarray, targets: np.ndarray) -> _Fit:
    """Return a kernel ridge regression of centred targets, with the ridge of least leave-one-out error.

    The intercept is removed by centring, and is not refitted. Otherwise a row's left-out prediction would fall as its
    own target rose, and where nothing can be predicted, donors would be sorted by that alone.
    """
    means = gram.mean(axis=0)
    centred = gram - means - means[:, None] + means.mean()
    size = centred.diagonal().mean() or 1
    vectors, roots = ridge.spectrum(centred + size / len(gram), _RIDGES * size)
    fits = []
    for inverse in roots**2:
        dual = vectors @ (inverse[:, None] * (vectors.T @ targets))
        residuals = dual / (vectors**2 @ inverse)[:, None]
        fits.append(_Fit(float((residuals**2).sum(axis=1).mean()), targets - residuals, dual, means))
    return min(fits, key=lambda fit: fit.error)


def _predicted(
    designs: list[np.ndarray], known: np.ndarray, targets: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's predicted targets, under the design matrix and bandwidth of least leave-one-out error.

    Copies of a row are merged first, so that neither a row's own target nor a copy's enters its prediction.
    """
    projection = rng.normal(size=designs[0].shape[1])  # rows with equal random projections are copies
    _, first, copy_of = np.unique((designs[0] * projection).sum(axis=1), return_index=True, return_inverse=True)
    totals, counts = np.zeros((len(first), targets.shape[1])), np.bincount(copy_of[known], minlength=len(first))
    np.add.at(totals, copy_of[known], targets)
    fitted = np.flatnonzero(counts)[sample_indices(int(np.count_nonzero(counts)), _FITTED_ROWS)]
    means = totals[fitted] / counts[fitted, None]
    candidates = [(design, design[first[fitted]], width) for design in designs for width in _BANDWIDTHS]
    fits = [_fit(_gaussian(rows, rows, width), means - means.mean(axis=0)) for _, rows, width in candidates]
    best = int(np.argmin([fit.error for fit in fits]))
    fit, (design, rows, width) = fits[best], candidates[best]
    blocks = np.array_split(first, -(-len(first) // _BLOCK_ROWS))
    predicted = np.concatenate(
        [(_gaussian(design[block], rows, width) - fit.gram_means) @ fit.dual for block in blocks]
    )
    predicted[fitted] = fit.left_out
    return predicted[copy_of] + means.mean(axis=0)


def _donors(inputs: np.ndarray, z: FitRows, known: np.ndarray, y: FitRows, rng: np.random.Generator) -> np.ndarray:
    """Return a donor for each row that is not `known`, as a position in `z`, which holds the known rows."""
    targets, (y_numbers, y_classes) = np.hstack(_numbers_and_indicators(z)), _numbers_and_indicators(y)
    given = np.hstack([_unit_norm(y_numbers), _CLASS_SCALE * _unit_norm(y_classes)]).astype(inputs.dtype)
    # Pixels and embeddings are best left on their common scale, and a table's columns are best standardised.
    designs = [np.hstack([_unit_norm(values), given]) for values in (inputs, _standardised(inputs))]
    predicted = _predicted(designs, known, targets, rng)
    # Distances in Y are scaled by the prediction's error. So if the inputs predict Z badly, donors have the same Y.
    # If they predict it well, a class with few labels can borrow from the other classes.
    error = np.sqrt(((predicted[known] - targets) ** 2).sum(axis=1).mean())
    points = np.hstack([predicted + _JITTER * rng.normal(size=predicted.shape), error * y_numbers, error * y_classes])
    nearest = KDTree(points[known]).query(points[~known], _DONORS)[1]
    return nearest[np.arange(len(nearest)), rng.integers(_DONORS, size=len(nearest))]


def impute_z(
    inputs: Any, z: Any, y: Any = None, *, z_labels: Labels = None, y_labels: Labels = None, seed: int = 0
) -> np.ndarray:
    """Return `z` as floats of the same shape, with each NaN replaced by a draw from p(z | inputs, y).

    Train on the result, but test on the known rows alone. A row takes its Z from a labelled row whose out-of-fold
    prediction of Z is near its own. Whether a label is missing may depend on the inputs and on Y, but not on Z itself.

    >>> import numpy as np
    >>> side = np.arange(200) % 2
    >>> inputs = side + np.random.default_rng(0).normal(0, 0.1, 200)
    >>> bool((impute_z(inputs, np.where(np.arange(200) < 40, side, np.nan)) == side).all())
    True

    Args:
      inputs: numbers that predict Z, with one example to a row: the model's inputs, or embeddings of them.
      z: numbers, or classes as codes, with NaN where they are not known.
      y: what independence is conditional on, for every row.
      z_labels: which columns are class labels. By default, those of whole numbers are guessed to be.
      y_labels: the same for `y`, as in `Circe.fit`.
      seed: of the draws.
    """
    checks.same_index(inputs=inputs, z=z, y=y)
    try:
        filled, inputs = np.array(z, float), np.asarray(inputs, np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError("inputs and z must be arrays of numbers; encode class labels as integers") from error
    checks.same_length(inputs=inputs, z=filled, y=y)
    shape, filled, inputs = filled.shape, filled.reshape(len(filled), -1), inputs.reshape(len(inputs), -1)
    missing, rng = np.isnan(filled), np.random.default_rng(seed)
    if not missing.any():
        return filled.reshape(shape)
    if not np.isfinite(inputs).all():
        raise ValueError("inputs has missing or infinite values, so z cannot be predicted from it")
    labels = np.array(which_are_labels(filled, z_labels))
    given = checked_rows("y", np.zeros(len(filled)) if y is None else y, y_labels)
    # Columns that are missing together are drawn together, and those that are drawn later are drawn given them.
    patterns, pattern_of = np.unique(missing.T, axis=0, return_inverse=True)
    for number in np.argsort(patterns.sum(axis=1), kind="stable"):
        known, columns = ~patterns[number], np.flatnonzero(pattern_of == number)
        labelled = FitRows(filled[np.ix_(known, columns)], labels[columns].tolist())
        if not known.all():
            if not (seen := _numbers_and_indicators(given)[1][known].any(axis=0)).all():
                warnings.warn(
                    f"z is known on no row of {(~seen).sum()} of y's classes, where it is drawn as in the others",
                    stacklevel=2,
                )
            filled[np.ix_(~known, columns)] = labelled.values[_donors(inputs, labelled, known, given, rng)]
        given = FitRows(np.hstack([given.values, filled[:, columns]]), given.categorical + labelled.categorical)
    return filled.reshape(shape)
