"""The search for a jump across a plane in Y, as when a decision compares a score with a cut-off.

A step has no gradient, so the plane is turned to fit a sigmoid, which is made steeper for as long as it fits as well.
A gain is the sum of squares that a further term would explain, in units of the noise.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.core import ridge
from ci_measures.regression.additive.by_level import FEW_LEVELS
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.screening import leading, steepest
from ci_measures.regression.additive.terms import Condition, indicated

_FIRST_WIDTHS, _NARROWING = (0.3, 0.12), 0.75  # in the score's deviations; a quicker narrowing loses the plane
_FIRST_PLACES = np.linspace(0.04, 0.96, 12)  # quantiles of a score, which the first sigmoids can bridge
_LAST_ROWS = 3  # the sigmoid is a step once about so few rows lie on its slope
_LEAST_GAIN = 6  # noise seldom gains so much at the best of those places, which spares most fits the search
_LEAST_SHARE = 0.8  # of the best gain so far. A steeper sigmoid that gains less shows a smooth rise
_DAMPING, _STIFFNESS = 1e-3, 1e3  # of Gauss–Newton, across the plane's parameters and along them
_ROWS_PER_WEIGHT = 5  # with fewer, some plane separates any two sets of rows


class Start(NamedTuple):
    """A sigmoid across a first plane."""

    gain: float
    plane: Condition
    width: float


def _residuals(fit: Fit) -> np.ndarray:
    return leading(fit.unit_residuals, 1)[:, 0] / np.sqrt(fit.design_effect)


def _gains(fit: Fit, features: np.ndarray) -> np.ndarray:
    return (_residuals(fit) @ features) ** 2 / fit.unabsorbed(features)


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(values)) / 2


def _inputs(fit: Fit) -> Iterator[tuple[tuple[int, ...], tuple[float | None, ...]]]:
    """Yield the axes that a score may weigh, and the level of each that is a category. Numbers may be warped or not."""
    covariates, numbers = fit.covariates, steepest(fit, fit.covariates.numeric)
    labels = [c for c in range(covariates.columns) if covariates.is_category(c) and covariates.levels(c) <= FEW_LEVELS]
    flags = [(label, level) for label in labels for level in np.unique(covariates.values[:, label])[1:].tolist()]
    for axes in [[covariates.unwarped_of[number] for number in numbers], numbers][: 1 + bool(covariates.bent)]:
        if len(axes) + len(labels) > 1:
            yield (*axes, *(label for label, _ in flags)), (*[None] * len(axes), *(level for _, level in flags))


def starts(fit: Fit, is_inside: np.ndarray) -> Iterator[Start]:
    """Yield the best sigmoid within some rows along the targets' linear trend, and along the latest projection."""
    targets = leading(fit.targets - fit.targets.mean(axis=0), 1)
    guides = np.hstack([targets, fit.coordinates[:, len(fit.directions) :][:, -1:]])[is_inside]
    for axes, levels in _inputs(fit):
        if len(guides) < _ROWS_PER_WEIGHT * len(axes):
            continue
        y = indicated(fit.coordinates[:, axes], levels)
        centred = y[is_inside] - y[is_inside].mean(axis=0)
        for weights in ridge.solve(centred.T @ centred, _DAMPING * len(centred), centred.T @ guides).T:
            weights = weights / ((centred @ weights).std() + 1e-12)
            scores = y @ weights
            places, widths = np.reshape(
                np.meshgrid(np.quantile(scores[is_inside], _FIRST_PLACES), _FIRST_WIDTHS), (2, -1)
            )
            gains = _gains(fit, is_inside[:, None] * _sigmoid((scores[:, None] - places) / widths))
            if gains[best := gains.argmax()] > _LEAST_GAIN:
                yield Start(gains[best], Condition(axes, places[best], tuple(weights), levels), widths[best])


def _turned(
    fit: Fit, is_inside: np.ndarray, y: np.ndarray, plane: np.ndarray, width: float
) -> tuple[float, np.ndarray]:
    """Return the gain of a sigmoid across the plane, and the plane after one Gauss–Newton step on that sigmoid."""
    sigmoid = is_inside[:, None] * _sigmoid(y @ plane[:, None] / width)
    tangents = np.hstack([sigmoid, 2 * sigmoid * (1 - sigmoid) / width * y])
    absorbed = fit.smoother.root.T @ tangents
    gram, cross = tangents.T @ tangents - absorbed.T @ absorbed, _residuals(fit) @ tangents
    size = max(gram[0, 0], 1e-9)
    if (gain := cross[0] ** 2 / size) < _LEAST_GAIN:
        return gain, plane
    normal = gram[1:, 1:] - np.outer(gram[0, 1:], gram[0, 1:]) / size
    scale = (tangents[:, 1:] ** 2).sum(axis=0).mean() + 1e-12
    normal += _STIFFNESS * scale * np.outer(plane, plane) / (plane @ plane)  # such a step would only change the width
    plane = plane + ridge.solve(normal, _DAMPING * scale, (cross[1:] * size / cross[0] - gram[0, 1:])[:, None])[:, 0]
    return gain, plane / ((y @ plane)[is_inside].std() + 1e-12)


def annealed(fit: Fit, is_inside: np.ndarray, start: Start) -> Condition:
    """Return the plane, on the way from `start`, across which a step within some rows gains the most."""
    (gain, (axes, threshold, weights, levels), width), most = start, 0.0
    y = indicated(fit.coordinates[:, axes], levels)
    means = y[is_inside].mean(axis=0)
    y = np.column_stack([-np.ones(len(y)), y - means])
    planes = [np.append(threshold - means @ weights, weights)]
    while gain > max(_LEAST_SHARE * most, _LEAST_GAIN) and width > _LAST_ROWS / is_inside.sum():
        gain, plane = _turned(fit, is_inside, y, planes[-1], width)
        most, width = max(most, gain), _NARROWING * width
        planes.append(plane)
    best = planes[_gains(fit, 1.0 * is_inside[:, None] * (y @ np.transpose(planes) > 0)).argmax()]
    return Condition(axes, float(best[0] + means @ best[1:]), tuple(best[1:].tolist()), levels)
