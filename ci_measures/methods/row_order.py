"""Tests on rows in time: blocks for the regressions, and warnings of serial dependence."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from ci_measures.core.arrays import sample_indices, squared_lengths
from ci_measures.core.scales import standardize
from ci_measures.core.variables import Variable
from ci_measures.features import weighted_sum
from ci_measures.methods import serial
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import principal_components
from ci_measures.residuals.features import bounded_noise
from ci_measures.system import sharding

_Sample = TypeVar("_Sample", bound=Sample)

_PILOT_ROWS, _PILOT_COLUMNS, _PILOT_CLIP = 8192, 4, 10
_CHECKED_ROWS, _CHECKED_LAGS = 16_384, 24
_HARMLESS = 1.2  # a variance so much too small makes a 5% test a 7% one
_SERIAL_SCORE = 3.5  # the largest of those lags' normal scores passes it by chance once in a hundred times
_FADING_SCORE = 2.0  # a normal score, which both sides must pass
_STEPS_PER_SCORE = 3  # k steps in a sorted file give a score of k / 3 at most
_FEWEST_TURNS = 6  # a side that rises, or falls, less often than this is what the file is arranged by, and no series
_MOSTLY = 0.8
_FEWEST_STRETCHES = 30  # independent rows' worth; a random walk has about ten, however long it is


def _pilot_residuals(variable: Variable, covariates: Covariates) -> np.ndarray:
    """Return the residuals of a fit that is too smooth to memorise a stretch of time."""
    targets = standardize(variable.with_indicators()).clip(-_PILOT_CLIP, _PILOT_CLIP)
    targets, rows = principal_components(targets, _PILOT_COLUMNS), sample_indices(len(targets), _PILOT_ROWS)
    fit = learned.first_fit(covariates.take(rows), targets[rows])
    return bounded_noise(
        targets - sharding.map_over_rows(weighted_sum, (fit.basis, fit.coefficients), covariates.values)
    )


def in_blocks(sample: _Sample) -> _Sample:
    """Return the sample with stretches of time as its groups: each side's own for its regression, and shared ones."""
    if sample.timeline is None:
        return sample
    y = sample.y.varying()
    covariates = Covariates.from_columns(y.values, y.categorical)
    x, z = (_pilot_residuals(side.values.varying(), covariates) for side in (sample.x, sample.z))
    x_side, z_side = (
        dataclasses.replace(side, groups=sample.timeline.memory([(own, own)]).blocks)
        for side, own in ((sample.x, x), (sample.z, z))
    )
    shared = sample.timeline.memory([(x, z), (np.abs(x), np.abs(z))], serial.HELD_UNSCALED).blocks
    return dataclasses.replace(sample, x=x_side, z=z_side, groups=shared)


def _serial_score(values: np.ndarray) -> float:
    padded = np.zeros((values.shape[1], len(values) + _CHECKED_LAGS))
    padded[:, : len(values)] = (values - values.mean(axis=0)).T
    shifted = np.lib.stride_tricks.sliding_window_view(padded, len(values), axis=1)
    products = np.einsum("ci,cli->li", shifted[:, 0], shifted[:, 1:])
    return float((np.abs(products.sum(axis=1)) / np.sqrt(squared_lengths(products) + 1e-300)).max())


def _is_sorted(variable: Variable, rows: int) -> bool:
    steps = np.diff(variable.varying().values[:rows], axis=0)
    return bool(((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any())


def _is_arranged(variable: Variable) -> bool:
    """Return whether the rows are sorted by it within a few stretches, or it hardly ever changes."""
    steps = np.diff(variable.varying().values, axis=0)
    return bool((np.minimum((steps > 0).sum(axis=0), (steps < 0).sum(axis=0)) < _FEWEST_TURNS).all())


def _both_autocorrelated(first: np.ndarray, second: np.ndarray) -> bool:
    first, second = first[:_CHECKED_ROWS], second[:_CHECKED_ROWS]
    is_serial = all(_serial_score(values) > _SERIAL_SCORE for values in (first, second))
    return is_serial and serial.factor_in_row_order((first, second)) > _HARMLESS


def _autocorrelation_decays(values: np.ndarray) -> bool:
    """Return whether a row is usually nearer to the next than to one a little later, by a sign test.

    That holds all along a series. In a sorted file, whose mean drifts slowly or moves in a few steps, it does not.
    """
    values = values[:_CHECKED_ROWS]
    lag = max(round(len(values) ** 0.5 / _STEPS_PER_SCORE), 2)
    near, far = (squared_lengths(values[step:][: len(values) - lag] - values[:-lag]) for step in (1, lag))
    return bool(np.sign(far - near).sum() > _FADING_SCORE * np.count_nonzero(far - near) ** 0.5)


def _units_recur(timeline: serial.Timeline, pair: serial.Pair) -> bool:
    """Return whether rows resemble the row in the same position at the next time, as in an unnamed panel."""
    moments, rows = timeline.moments, np.arange(len(pair[0]))
    first, second = (values - (moments.sum(values) / moments.sizes[:, None])[moments.codes] for values in pair)
    by_place = np.argsort(rows - moments.starts[moments.codes], kind="stable")
    orders = [by_place] if timeline.arrival is None else [by_place, np.argsort(timeline.arrival)]
    # Taking out a mean makes the rows of one moment unlike, so an order that keeps them together says nothing.
    apart = (order for order in orders if np.mean(np.diff(moments.codes[order]) != 0) > _MOSTLY)
    return any(_both_autocorrelated(first[order], second[order]) for order in apart)


def warnings(sample: Sample, pairs: Sequence[serial.Pair], factor: float | None = None) -> tuple[ValidityWarning, ...]:
    """Return warnings of serial dependence in `pairs` of residuals, whose variance `factor` may be known."""
    pairs = [pair for pair in pairs if pair[0].size and pair[1].size]
    if sample.timeline is not None:
        whole = [pair for pair in pairs if len(pair[0]) == sample.rows and sample.timeline.has_unnamed_ties]
        if any(_units_recur(sample.timeline, pair) for pair in whole):
            return (ValidityWarning.RECURRING_UNITS,)
        rows = sample.rows if factor else len(pairs[0][0])
        factor = factor or max(map(serial.factor_in_row_order, pairs))
        return (ValidityWarning.WANDERING,) if rows / factor < min(_FEWEST_STRETCHES, rows / 3) else ()
    if sample.groups is not None and not sample.groups_are_inferred:
        return ()
    if sample.groups is not None:  # the units that were found may themselves follow each other in time
        pairs = [(first[sample.groups.firsts], second[sample.groups.firsts]) for first, second in pairs]
    pairs = [pair for pair in pairs if _both_autocorrelated(*pair)]
    if not pairs:
        return ()
    sides = sample.x.values, sample.z.values
    for own, other in ((0, 1), (1, 0)):
        # In a file that is sorted by X, real dependence makes Z follow the order too, but only in its mean.
        if _is_sorted(sides[own], sample.rows):
            is_clustered = not _is_arranged(sides[other]) and any(_autocorrelation_decays(p[other]) for p in pairs)
            return (ValidityWarning.SERIAL,) if is_clustered else ()
    decays = any(all(map(_autocorrelation_decays, pair)) for pair in pairs)
    return (ValidityWarning.SERIAL if decays and not any(map(_is_arranged, sides)) else ValidityWarning.ORDERED,)
