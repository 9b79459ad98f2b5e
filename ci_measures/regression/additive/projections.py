"""Projection pursuit: directions in Y along which a fit's residuals still have structure."""

from typing import NamedTuple, Self

import numpy as np
import scipy.sparse

from ci_measures.core import ridge
from ci_measures.core.arrays import fixed_generator, row_products, sample_indices
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.screening import leading, normal_score
from ci_measures.regression.design import Design

_SEARCH_ROWS = 2000  # a direction that so many rows cannot show is too faint to bias a test
_OUTPUTS = 3  # principal components of the residuals, which hold any shared structure
_BINS, _BINNED_RANGE = 12, 4.5  # a rough first look along each start, over this many deviations
_BUMPS, _BUMP_RANGE, _BUMP_RIDGE = 12, 2.6, 0.1  # a ridge function, out to the 99% range of a projection
_FARTHEST_SQUARED = 100  # bump widths²; beyond, exp would give subnormal numbers
_FEWEST_STARTS, _MOST_STARTS = 6, 96  # random ones, doubling with each column
_WHITENING_RIDGE = 1e-3  # so that collinear columns give no wild start
_DESCENTS, _LEAST_SCORE = 3, 2.5  # the best starts, if they stand out by this normal score
_DESCENT_STEPS, _LEAST_PROGRESS = 8, 1.01
_DAMPING = 1e-6  # of Gauss–Newton, whose matrix is singular along a direction's own length
_CHANCE_PER_COLUMN, _CHANCE_PER_BUMP = 3.0, 1.5  # the sum of squares that a search explains of pure noise
_FEWEST_FOR_TREND = 3  # columns; on two, a term on the pair follows any curve


class Curve(NamedTuple):
    """A regression on Gaussian bumps along one index, with what a Gauss–Newton step on that index needs."""

    root: np.ndarray  # of its hat matrix
    residuals: np.ndarray
    slopes: np.ndarray  # along the index

    @classmethod
    def fit(cls, index: np.ndarray, centres: np.ndarray, penalty: float, targets: np.ndarray) -> Self:
        width = centres[1] - centres[0]
        offsets = (index - centres) / width
        bumps = np.exp(-0.5 * np.minimum(offsets**2, _FARTHEST_SQUARED))
        inverse = ridge.inverse_root(bumps.T @ bumps, penalty)
        root = bumps @ inverse
        projected = root.T @ targets
        return cls(root, targets - root @ projected, (-offsets * bumps / width) @ (inverse @ projected))


def _unit(y: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the directions, scaled so that the projections have unit variance."""
    return directions / ((y @ directions).std(axis=0) + 1e-12)


def _starts(y: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the targets' linear trends and random directions, both taken in whitened coordinates."""
    rows, columns = y.shape
    whitening = ridge.inverse_root(y.T @ y / rows, _WHITENING_RIDGE)
    random = fixed_generator().normal(size=(columns, min(_FEWEST_STARTS * 2 ** (columns - 1), _MOST_STARTS)))
    return _unit(y, whitening @ np.hstack([whitening.T @ (y.T @ targets), random]))


def _binned_scores(y: np.ndarray, starts: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    places = y @ (starts * _BINS / _BINNED_RANGE) + _BINS / 2
    bins = places.clip(0, _BINS - 1, out=places).astype(np.int32)
    bins += _BINS * np.arange(starts.shape[1], dtype=np.int32)
    ends = starts.shape[1] * np.arange(len(y) + 1, dtype=np.int32)
    members = scipy.sparse.csc_array((np.ones(bins.size), bins.ravel(), ends), (_BINS * starts.shape[1], len(y)))
    sums = members @ np.column_stack([(residuals**2).mean(axis=1), residuals])
    ratios = (sums[:, 1:] ** 2).sum(axis=1) / (sums[:, 0] + 1)
    return normal_score(ratios.reshape(-1, _BINS).sum(axis=1), _BINS * residuals.shape[1])


def _gauss_newton(y: np.ndarray, slopes: np.ndarray, residuals: np.ndarray, root: Design) -> np.ndarray:
    """Return the step in the directions, for (rows, directions, outputs) slopes, with the span of `root` refitted."""
    size = slopes.shape[1] * y.shape[1]
    normal, gradient = np.zeros((size, size)), np.zeros(size)
    for output in range(residuals.shape[1]):
        jacobian = row_products(slopes[:, :, output], y)
        absorbed = root.T @ jacobian
        normal += jacobian.T @ jacobian - absorbed.T @ absorbed
        gradient += jacobian.T @ residuals[:, output]
    # The subtraction can leave an eigenvalue below 0 by round-off.
    values, vectors = np.linalg.eigh(normal)
    values = values.clip(0) + _DAMPING * np.abs(values).mean() + 1e-12
    return (vectors @ (gradient @ vectors / values)).reshape(-1, y.shape[1]).T


def _descend(y: np.ndarray, direction: np.ndarray, residuals: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit a ridge function and its direction in turn. Returns the sum of squares explained."""
    best, best_direction = 0.0, direction
    for _ in range(_DESCENT_STEPS):
        curve = Curve.fit(y @ direction, np.linspace(-_BUMP_RANGE, _BUMP_RANGE, _BUMPS), _BUMP_RIDGE, residuals)
        explained = float(np.vdot(residuals - curve.residuals, residuals))
        if explained < best * _LEAST_PROGRESS:
            break
        best, best_direction = explained, direction
        direction = _unit(y, direction + _gauss_newton(y, curve.slopes[:, None, :], curve.residuals, curve.root))
    return best, best_direction


def trend(fit: Fit) -> np.ndarray | None:
    """Return the direction in which the fit rises, as a column of weights on `covariates.values`."""
    covariates, fitted = fit.covariates, fit.targets - fit.residuals
    if len(covariates.numeric) < _FEWEST_FOR_TREND:
        return None
    fitted = leading(fitted - fitted.mean(axis=0), 1)
    best, best_direction = 0.0, None
    for columns in (covariates.numeric, covariates.unwarped):
        y = covariates.values[:, columns] - covariates.values[:, columns].mean(axis=0)
        direction = ridge.solve(y.T @ y, _WHITENING_RIDGE * len(y), y.T @ fitted)
        if (explained := float(np.vdot(y @ direction, fitted))) > max(best, 1e-9):
            best, best_direction = explained, np.zeros((covariates.values.shape[1], 1))
            best_direction[columns] = _unit(y, direction)
    return best_direction


def search(fit: Fit) -> np.ndarray | None:
    """Return a new direction, as a column of weights on `covariates.values`, or None if none stands out."""
    covariates = fit.covariates
    if len(covariates.numeric) < 2:
        return None
    rows = sample_indices(len(covariates), _SEARCH_ROWS)
    residuals = leading(fit.unit_residuals, _OUTPUTS)[rows] / np.sqrt(fit.design_effect)
    values = covariates.values[rows]
    best, best_direction = (
        _CHANCE_PER_COLUMN * len(covariates.numeric) + _CHANCE_PER_BUMP * _BUMPS * residuals.shape[1],
        None,
    )
    # An index may be linear in the warped columns or in the original ones.
    for columns in [covariates.numeric, covariates.unwarped][: 1 + bool(covariates.bent)]:
        y = values[:, columns] - values[:, columns].mean(axis=0)
        starts = _starts(y, leading(fit.targets - fit.targets.mean(axis=0), _OUTPUTS)[rows])
        scores = _binned_scores(y, starts, residuals)
        for start in np.argsort(-scores)[:_DESCENTS]:
            if scores[start] < _LEAST_SCORE:
                break
            explained, direction = _descend(y, starts[:, [start]], residuals)
            if explained > best:
                best, best_direction = explained, np.zeros((values.shape[1], 1))
                best_direction[columns] = direction
    return best_direction


def refined(fit: Fit) -> np.ndarray:
    """Return all the directions after one Gauss–Newton step on the whole fit."""
    covariates, directions = fit.covariates, fit.directions.copy()
    for columns in (covariates.numeric, covariates.unwarped):
        moved = np.flatnonzero(directions[columns].any(axis=0)).tolist()
        if not len(moved):
            continue
        slopes = fit.slopes([len(directions) + index for index in moved]).swapaxes(0, 1) / fit.noise
        flat = slopes.reshape(-1, len(fit.noise))
        mixing = np.linalg.eigh(flat.T @ flat)[1][:, -_OUTPUTS:]
        y, cells = covariates.values[:, columns], np.ix_(columns, moved)
        step = _gauss_newton(y, slopes @ mixing, fit.unit_residuals @ mixing, fit.smoother.root)
        # Changing a direction's length would only change the term's width.
        directions[cells] = _unit(y, directions[cells] + step)
    return directions
