"""The search for a jump across a plane in Y, as when a decision compares a score with a cut-off.

A step has no gradient, so the plane is turned to fit a sigmoid, which is made steeper for as long as it fits as well.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.core import ridge
from ci_measures.regression.additive.by_level import FEW_LEVELS
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.screening import leading, steepest
from ci_measures.regression.additive.terms import Condition, indicated

_FIRST_WIDTHS, _NARROWING = (0.3, 0.12), 0.83  # in the score's deviations; a quicker narrowing loses the plane
_FIRST_PLACES = np.linspace(0.04, 0.96, 12)  # quantiles of a score, which the first sigmoid can bridge
_LAST_ROWS = 3  # the sigmoid is a step once about so few rows lie on its slope
_FIRST_GAIN = 6  # noise seldom gains so much at the best of those places, which spares most fits the search
_LEAST_SHARE = 0.8  # of the best gain so far. A steeper sigmoid that gains less shows a smooth rise
_DAMPING, _STIFFNESS = 1e-3, 1e3  # of Gauss–Newton, across the plane's parameters and along them
_ROWS_PER_WEIGHT = 5  # with fewer, some plane separates any two sets of rows


class _Problem(NamedTuple):
    fit: Fit
    rows: np.ndarray  # those that the step may raise
    residuals: np.ndarray  # at those rows
    y: np.ndarray  # the same, after a column of −1 for the threshold


def _gains(problem: _Problem, features: np.ndarray) -> np.ndarray:
    """Return the sum of squares that each feature would explain."""
    fit, rows, residuals, _ = problem
    everywhere = np.zeros((len(fit.targets), features.shape[1]))
    everywhere[rows] = features
    return (residuals @ features) ** 2 / fit.unabsorbed(everywhere)


def _turned(problem: _Problem, plane: np.ndarray, width: float) -> tuple[float, np.ndarray]:
    """Return the gain of a sigmoid across the plane, and the plane after one Gauss–Newton step on that sigmoid."""
    fit, rows, residuals, y = problem
    sigmoid = (1 + np.tanh(y @ plane[:, None] / width)) / 2
    tangents = np.hstack([sigmoid, 2 * sigmoid * (1 - sigmoid) / width * y])
    absorbed = fit.smoother.root[rows].T @ tangents
    gram, cross = tangents.T @ tangents - absorbed.T @ absorbed, residuals @ tangents
    size = max(gram[0, 0], 1e-9)
    height, normal = cross[0] / size, gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / size
    scale = np.abs(normal.diagonal()).mean() + 1e-12
    normal += _STIFFNESS * scale * np.outer(plane, plane) / (plane @ plane)  # such a step would only change the width
    plane = plane + ridge.solve(normal, _DAMPING * scale, (cross[1:] / height - gram[0, 1:])[:, None])[:, 0]
    return height * cross[0], plane / ((y @ plane).std() + 1e-12)


def _annealed(problem: _Problem, start: np.ndarray) -> np.ndarray | None:
    """Return the best plane on the way from the weights `start`, as its threshold and its weights."""
    scores = problem.y[:, 1:] @ start
    places, widths = (grid.ravel() for grid in np.meshgrid(np.quantile(scores, _FIRST_PLACES), _FIRST_WIDTHS))
    gains = _gains(problem, (1 + np.tanh((scores[:, None] - places) / (widths * scores.std() + 1e-12))) / 2)
    plane, planes = np.append(places[gains.argmax()], start) / (scores.std() + 1e-12), []
    width = widths[gains.argmax()]
    gain = most = gains.max()
    while gain > max(_LEAST_SHARE * most, _FIRST_GAIN) and width > _LAST_ROWS / len(scores):
        gain, plane = _turned(problem, plane, width)
        most, width = max(most, gain), _NARROWING * width
        planes.append(plane)
    return planes[_gains(problem, problem.y @ np.transpose(planes) > 0).argmax()] if planes else None


def _inputs(fit: Fit) -> Iterator[tuple[tuple[int, ...], tuple[float | None, ...]]]:
    """Yield the axes that a score may weigh, and the level of each that is a category. Numbers may be warped or not."""
    covariates, numbers = fit.covariates, steepest(fit, fit.covariates.numeric)
    labels = [c for c in range(covariates.columns) if covariates.is_category(c) and covariates.levels(c) <= FEW_LEVELS]
    flags = [(label, level) for label in labels for level in np.unique(covariates.values[:, label])[1:].tolist()]
    for axes in [[covariates.unwarped_of[number] for number in numbers], numbers][: 1 + bool(covariates.bent)]:
        if len(axes) + len(labels) > 1:
            yield (*axes, *(label for label, _ in flags)), (*[None] * len(axes), *(level for _, level in flags))


def search(fit: Fit, rows: np.ndarray) -> Iterator[Condition]:
    """Yield planes across which the residuals may jump within these rows.

    The starts are the targets' linear trend and the latest projection.
    """
    residuals = leading(fit.unit_residuals, 1)[rows, 0] / np.sqrt(fit.design_effect)
    targets = leading(fit.targets - fit.targets.mean(axis=0), 1)
    guides = np.hstack([targets, fit.coordinates[:, len(fit.directions) :][:, -1:]])[rows]
    for axes, levels in _inputs(fit):
        if len(rows) < _ROWS_PER_WEIGHT * len(axes):
            continue
        y = indicated(fit.coordinates[:, axes][rows], levels)
        means = y.mean(axis=0)
        y = y - means
        problem = _Problem(fit, rows, residuals, np.column_stack([-np.ones(len(y)), y]))
        for start in ridge.solve(y.T @ y, _DAMPING * len(y), y.T @ guides).T:
            if (plane := _annealed(problem, start)) is not None:
                yield Condition(axes, float(plane[0] + means @ plane[1:]), tuple(plane[1:].tolist()), levels)
