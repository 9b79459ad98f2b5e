"""The search for a jump across a plane in Y, as when a decision compares a score with a cut-off.

A step has no gradient, so the plane is turned to fit a sigmoid, which is made steeper for as long as it fits as well.
On the way the score may gain bins, as a scorecard gives points for an age below 25, and further cut-offs.
A gain is the sum of squares that a further term would explain, in units of the noise.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import squared_lengths
from ci_measures.regression.additive.fit import LEAST_UNABSORBED, Fit
from ci_measures.regression.additive.screening import leading, steepest
from ci_measures.regression.additive.terms import Bin, Condition, indicated

_FIRST_WIDTHS, _NARROWING = (0.3, 0.12), 0.75  # in the score's deviations; a quicker narrowing loses the plane
_FIRST_PLACES = np.linspace(0.04, 0.96, 12)  # quantiles of a score, which the first sigmoids can bridge
_FURTHER_PLACES, _NO_WIDTH = np.linspace(0.04, 0.96, 24), 1e-12  # quantiles again; and a sigmoid that is a step
_LAST_ROWS = 3  # the sigmoid is a step once about so few rows lie on its slope
_LEAST_GAIN = 6  # noise seldom gains so much at the best of those places, which spares most fits the search
_LEAST_SHARE = 0.8  # of the best gain so far. A steeper sigmoid that gains less shows a smooth rise
_DAMPING, _STIFFNESS = 1e-3, 1e3  # of Gauss–Newton, across the plane's parameters and along them
_ROWS_PER_WEIGHT = 5  # with fewer, some plane separates any two sets of rows
_MOST_BINS = 100  # that a score starts with, since a step costs the square of its inputs
_CHANCE = 10  # about the most that noise gains from a bin or a plane. Twice as much misses those of a noisy decision
_GROWTH = 3  # bins, and planes, that each of about a dozen steps may add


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


def _level_bins(fit: Fit, column: int) -> list[tuple[int, Bin]]:
    """Return a bin for each of the column's values but the first."""
    values = np.unique(fit.coordinates[:, column])
    edges = [*((values[1:] + values[:-1]) / 2).tolist(), np.inf]
    return [(column, ends) for ends in itertools.pairwise(edges)]


def _inputs(fit: Fit, rows: int) -> Iterator[tuple[tuple[int, ...], tuple[Bin, ...]]]:
    """Yield the axes and bins that a score may weigh: the numbers, warped or not, and the fit's levels."""
    covariates, numbers = fit.covariates, steepest(fit, fit.covariates.numeric)
    if (room := min(rows // _ROWS_PER_WEIGHT - len(numbers), _MOST_BINS)) < 0:
        return
    codes = (term.spec.axes[0] for term in fit.terms if term.spec.kind == "levels" and len(term.spec.axes) == 1)
    bins: list[tuple[int, Bin]] = []
    for label in sorted({*filter(covariates.is_category, range(covariates.columns)), *codes}, key=covariates.levels):
        bins += _level_bins(fit, label) if len(bins) + covariates.levels(label) <= room else []
    for axes in [[covariates.unwarped_of[number] for number in numbers], numbers][: 1 + bool(covariates.bent)]:
        if len({*numbers, *(axis for axis, _ in bins)}) > 1:
            yield (*axes, *(axis for axis, _ in bins)), (*[None] * len(axes), *(ends for _, ends in bins))


def starts(fit: Fit, is_inside: np.ndarray) -> Iterator[Start]:
    """Yield the best sigmoid within some rows along the targets' linear trend, and along the latest projection."""
    targets = leading(fit.targets - fit.targets.mean(axis=0), 1)
    guides = np.hstack([targets, fit.coordinates[:, len(fit.directions) :][:, -1:]])[is_inside]
    for axes, bins in _inputs(fit, len(guides)):
        y = indicated(fit.coordinates[:, axes], bins)
        centred = y[is_inside] - y[is_inside].mean(axis=0)
        for weights in ridge.solve(centred.T @ centred, _DAMPING * len(centred), centred.T @ guides).T:
            weights = weights / ((centred @ weights).std() + 1e-12)
            scores = y @ weights
            places, widths = np.reshape(
                np.meshgrid(np.quantile(scores[is_inside], _FIRST_PLACES), _FIRST_WIDTHS), (2, -1)
            )
            gains = _gains(fit, is_inside[:, None] * _sigmoid((scores[:, None] - places) / widths))
            if gains[best := gains.argmax()] > _LEAST_GAIN:
                yield Start(gains[best], Condition(axes, places[best], tuple(weights.tolist()), bins), widths[best])


class _Sigmoids(NamedTuple):
    """A sum of sigmoids across parallel planes, within some rows, as a further term of a fit."""

    planes: list[Condition]
    width: float
    gain: float
    residuals: np.ndarray  # that the term leaves
    basis: np.ndarray  # orthonormal, of what the fit cannot follow of the sigmoids
    slopes: np.ndarray  # of each sigmoid, times its height


def _fitted(fit: Fit, is_inside: np.ndarray, planes: list[Condition], width: float) -> _Sigmoids:
    margins = planes[0].score(fit.coordinates)[:, None] - [plane.threshold for plane in planes]
    sigmoids, residuals = is_inside[:, None] * _sigmoid(margins / width), _residuals(fit)
    rest = fit.smoother.residuals(sigmoids)
    root = ridge.inverse_root(rest.T @ sigmoids, _DAMPING)
    projected = residuals @ sigmoids @ root
    heights = root @ projected
    slopes = 2 * sigmoids * (1 - sigmoids) * heights / width
    return _Sigmoids(planes, width, projected @ projected, residuals - rest @ heights, rest @ root, slopes)


def _tangents(fit: Fit, is_inside: np.ndarray, term: _Sigmoids) -> tuple[np.ndarray, np.ndarray]:
    """Return the term's derivatives by each threshold and each centred input's weight, and the inputs' means."""
    y = indicated(fit.coordinates[:, term.planes[0].axes], term.planes[0].bins)
    means = y[is_inside].mean(axis=0)
    return np.hstack([-term.slopes, term.slopes.sum(axis=1, keepdims=True) * (y - means)]), means


def _turned(fit: Fit, is_inside: np.ndarray, term: _Sigmoids) -> _Sigmoids:
    """Return the term after one Gauss–Newton step on its thresholds and weights."""
    (tangents, means), first = _tangents(fit, is_inside, term), term.planes[0]
    absorbed = np.vstack([fit.smoother.root.T @ tangents, term.basis.T @ tangents])
    normal, scale = tangents.T @ tangents - absorbed.T @ absorbed, squared_lengths(tangents.T).mean() + 1e-12
    vector = np.append([plane.threshold - means @ first.weights for plane in term.planes], first.weights)
    normal += _STIFFNESS * scale * np.outer(vector, vector) / (vector @ vector)  # such a step only changes the width
    vector += ridge.solve(normal, _DAMPING * scale, (term.residuals @ tangents)[:, None])[:, 0]
    thresholds, weights = np.split(vector, [len(term.planes)])
    size = first._replace(weights=tuple(weights)).score(fit.coordinates)[is_inside].std() + 1e-12
    thresholds, weights = (thresholds + means @ weights) / size, weights / size
    planes = [first._replace(threshold=at, weights=tuple(weights.tolist())) for at in thresholds.tolist()]
    return _fitted(fit, is_inside, planes, term.width)


def _with_threshold(fit: Fit, is_inside: np.ndarray, term: _Sigmoids) -> list[Condition]:
    """Return the planes and a further one, if any beats chance."""
    scores = term.planes[0].score(fit.coordinates)
    places = np.quantile(scores[is_inside], _FURTHER_PLACES)
    sigmoids = is_inside[:, None] * _sigmoid((scores[:, None] - places) / term.width)
    sizes = (fit.unabsorbed(sigmoids) - squared_lengths(sigmoids.T @ term.basis)).clip(LEAST_UNABSORBED)
    gains = (term.residuals @ sigmoids) ** 2 / sizes
    is_found = gains.max() > _CHANCE * term.residuals.var()
    return [*term.planes, term.planes[0]._replace(threshold=float(places[gains.argmax()]))] if is_found else []


def _with_bin(fit: Fit, is_inside: np.ndarray, term: _Sigmoids) -> list[Condition]:
    """Return the planes with one more input, which says whether a number is above a threshold, if any beats chance."""
    (axes, _, weights, bins), tangents = term.planes[0], _tangents(fit, is_inside, term)[0]
    gram = tangents.T @ tangents
    basis = tangents @ ridge.inverse_root(gram, _DAMPING * gram.diagonal().mean() + 1e-12)
    residuals, slopes = term.residuals - basis @ (term.residuals @ basis), term.slopes.sum(axis=1, keepdims=True)
    # A bin's tangent is the slopes within it, so running sums of these give the gain at every threshold.
    products = slopes * np.column_stack([residuals, slopes, basis])
    least = LEAST_UNABSORBED * (slopes**2).max() + 1e-12
    best, found = _CHANCE * residuals.var(), []
    for axis in steepest(fit, fit.covariates.numeric):
        order = fit.order_along(axis)[::-1]
        values, sums = fit.coordinates[order, axis], products[order].cumsum(axis=0)[:-1]
        gains = sums[:, 0] ** 2 / (sums[:, 1] - squared_lengths(sums[:, 2:]) + least) * (np.diff(values) < 0)
        if gains[place := gains.argmax()] > best:
            best, above = gains[place], (float(values[place : place + 2].mean()), np.inf)
            found = [Condition((*axes, axis), own.threshold, (*weights, 0.0), (*bins, above)) for own in term.planes]
    return found


def annealed(fit: Fit, is_inside: np.ndarray, start: Start, most_planes: int = 1) -> list[Condition]:
    """Return the parallel planes, on the way from `start`, across which steps within some rows gain the most."""
    term, rows = _fitted(fit, is_inside, [start.plane], start.width), is_inside.sum()
    path, most = [term.planes], 0.0
    while term.gain > max(_LEAST_SHARE * most, _LEAST_GAIN) and term.width > _LAST_ROWS / rows:
        most, term = max(most, term.gain), _turned(fit, is_inside, term)
        room = most_planes - len(term.planes), rows // _ROWS_PER_WEIGHT - len(term.planes[0].axes)
        for grown, count in zip((_with_threshold, _with_bin), room, strict=True):
            for _ in range(min(count, _GROWTH)):
                if not (planes := grown(fit, is_inside, term)):
                    break
                term = _turned(fit, is_inside, _fitted(fit, is_inside, planes, term.width))
        path.append(term.planes)
        term = _fitted(fit, is_inside, term.planes, _NARROWING * term.width)
    best = max(path, key=lambda planes: _fitted(fit, is_inside, planes, _NO_WIDTH).gain)
    return list({plane.holds(fit.coordinates).sum(): plane for plane in best}.values())  # two may divide the rows alike
