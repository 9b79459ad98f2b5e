"""A screen for jumps, as in a tariff or a decision rule, which no smooth term can follow.

A step is 1 where all its conditions hold. The fit's steps mark out parts of Y, and a proposal adds a condition or a
slope within one part, or within all of Y. So the steps can grow into a decision tree.
"""

import functools
from collections.abc import Container, Iterator

import numpy as np
import scipy.ndimage

from ci_measures.regression.additive.by_level import FEW_LEVELS
from ci_measures.regression.additive.fit import LEAST_UNABSORBED, Fit
from ci_measures.regression.additive.screening import leading, steepest
from ci_measures.regression.additive.terms import Condition, Spec, step

_BAR = 4  # for each output and one more, above the 2 log n that the best of n thresholds gains by chance
_MOST_STEPS, _OUTPUTS = 4, 3  # proposals for one fit, and principal components of the residuals
_MOST_GROWN, _MOST_CONDITIONS = 3, 4  # each step that is grown costs a few passes over every column
_NOISE_WINDOW = 41  # rows, which give a local variance to about a quarter
_EDGE_ROWS = 4  # a step needs rows on both sides
_STRETCHES, _STRETCHES_OF_A_PART = 12, 2  # of a column, in each of which one threshold is tried

_Part = tuple[Condition, ...]


def _parts(fit: Fit) -> list[_Part]:
    """Return all of Y, and each strong step's part: as it is, and with one condition dropped or negated."""
    sizes = {t.spec.conditions: t.weight * np.var(np.asarray(t.values)) for t in fit.terms if t.spec.conditions}
    parts: list[_Part] = [()]
    for own in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_GROWN]:
        parts.append(own)
        for index, condition in enumerate(own):
            parts += [own[:index] + changed + own[index + 1 :] for changed in ((), (condition.negated(),))]
    return [part for part in dict.fromkeys(parts) if len(part) < _MOST_CONDITIONS]


def _peaks(values: np.ndarray, residuals: np.ndarray, stretches: int) -> Iterator[tuple[float, float]]:
    """Yield the thresholds among sorted `values` where the residuals' running sum peaks, and the variance there."""
    # Differences of neighbours measure the local noise, and a jump hardly shows in them.
    noise = scipy.ndimage.uniform_filter1d((np.diff(residuals) ** 2).mean(axis=0) / 2, _NOISE_WINDOW).clip(1)
    sums = np.cumsum(residuals - residuals.mean(axis=1, keepdims=True), axis=1)[:, :-1]
    jumps = (sums**2).sum(axis=0) * (np.diff(values) > 0) / noise
    jumps[:_EDGE_ROWS] = jumps[-_EDGE_ROWS:] = 0
    peaks = np.flatnonzero((jumps == scipy.ndimage.maximum_filter1d(jumps, len(values) // stretches + 1)) & (jumps > 0))
    # Near an end, the same sum takes fewer rows, and so a larger jump.
    for place in peaks[np.argsort(-jumps[peaks] / ((peaks + 1) * (len(values) - peaks - 1)))[:_MOST_STEPS]]:
        yield float(values[place : place + 2].mean()), noise[place]


def _part_rows(fit: Fit) -> Iterator[tuple[_Part, np.ndarray]]:
    """Yield each part that has enough rows for a step, and whether each row is in it."""
    for part in _parts(fit):
        is_inside = np.all([np.ones(len(fit.targets), bool), *(c.holds(fit.coordinates) for c in part)], axis=0)
        if is_inside.sum() > 2 * _EDGE_ROWS:
            yield part, is_inside


def _sides(part: _Part, condition: Condition) -> list[Spec]:
    """Return the steps for a further condition. The fit may lack the part's own step, and then its two sides differ."""
    return [step(*part, condition), step(*part, condition.negated())][: 2 if part else 1]


def _within(fit: Fit, part: _Part, is_inside: np.ndarray, residuals: np.ndarray) -> Iterator[tuple[Spec, float]]:
    """Yield the part's steps and ramps, each with the noise variance around it."""
    covariates = fit.covariates
    for axis in steepest(fit, covariates.numeric):
        order = fit.order_along(axis)[is_inside[fit.order_along(axis)]]
        values, stretches = fit.coordinates[order, axis], _STRETCHES_OF_A_PART if part else _STRETCHES
        for threshold, noise in _peaks(values, residuals.T.take(order, axis=1), stretches):
            yield from ((spec, noise) for spec in _sides(part, Condition(axis, threshold)))
    for column in steepest(fit, list(range(covariates.columns))) if part else ():
        if not covariates.is_category(column):
            yield step(*part, slope=covariates.unwarped_of[column]), 1.0
        elif covariates.levels(column) <= FEW_LEVELS:
            for level in np.unique(covariates.values[is_inside, column]).tolist():
                is_level = Condition(column, level - 0.5, level + 0.5)
                yield from ((spec, 1.0) for spec in _sides(part, is_level))


def _best(fit: Fit, residuals: np.ndarray, noises: dict[Spec, float]) -> list[Spec]:
    """Return the steps that explain more than chance would, the best first."""
    if not noises:
        return []
    holds = functools.cache(lambda condition: condition.holds(fit.coordinates))
    features = np.array([np.all(list(map(holds, spec.conditions)), axis=0) for spec in noises], float)
    for feature, spec in zip(features, noises, strict=True):
        feature *= fit.coordinates[:, spec.axes[-1]] if spec.kind == "ramp" else 1
    sizes = fit.unabsorbed(features.T)  # at its floor for a step that the fit already has
    gains = ((features @ residuals) ** 2).sum(axis=1) / sizes / fit.design_effect * (sizes > LEAST_UNABSORBED)
    bar = 2 * np.log(len(residuals) * max(len(fit.covariates.numeric), 1)) + _BAR * (residuals.shape[1] + 1)
    scores = dict(zip(noises, gains / list(noises.values()), strict=True))
    return [spec for spec in sorted(scores, key=scores.__getitem__, reverse=True) if scores[spec] > bar]


def steps(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose the best few steps and ramps."""
    residuals = leading(fit.unit_residuals, _OUTPUTS)
    found = (pair for part, is_inside in _part_rows(fit) for pair in _within(fit, part, is_inside, residuals))
    return _best(fit, residuals, {spec: noise for spec, noise in found if spec not in tried})[:_MOST_STEPS]
