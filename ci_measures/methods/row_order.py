"""Tests on rows in time: blocks for the regressions, and warnings of serial dependence."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import scipy.special

from ci_measures.core.arrays import sample_indices
from ci_measures.core.scales import standardize
from ci_measures.core.variables import Variable
from ci_measures.features import weighted_sum
from ci_measures.methods import serial, sorting
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import principal_components
from ci_measures.residuals.features import bounded_noise
from ci_measures.system import sharding

_Sample = TypeVar("_Sample", bound=Sample)

_PILOT_ROWS, _PILOT_COLUMNS, _PILOT_CLIP = 8192, 4, 10
_CHECKED_ROWS = 16_384
HARMLESS = 1.2  # a variance so much too small makes a 5% test a 7% one
_BY_CHANCE = 0.02  # that independent rows look autocorrelated, on one side
_OF_A_SERIES = 0.05  # an autocorrelation; a step that the trend missed leaves less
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


def _autocorrelations(values: np.ndarray) -> np.ndarray:
    """Return the significant ones, among each lag's and their means up to each lag. Long lags get less of the level."""
    scores = serial.lag_scores(values)
    lags = np.arange(1, len(scores) + 1)
    means = np.stack([scores, scores.cumsum() / lags])
    tails = scipy.special.ndtr(-np.abs(means) * np.sqrt([np.ones_like(lags), lags]))
    return means[tails * lags * (lags + 1) < _BY_CHANCE / 2] / np.sqrt(len(values))


def _both_autocorrelated(first: np.ndarray, second: np.ndarray) -> bool:
    pair = first[:_CHECKED_ROWS], second[:_CHECKED_ROWS]
    return all(_autocorrelations(values).size for values in pair) and serial.factor_in_row_order(pair) > HARMLESS


def _units_recur(timeline: serial.Timeline, pair: serial.Pair) -> bool:
    """Return whether rows resemble the row in the same position at the next time, as in an unnamed panel."""
    moments, rows = timeline.moments, np.arange(len(pair[0]))
    first, second = (values - (moments.sum(values) / moments.sizes[:, None])[moments.codes] for values in pair)
    by_place = np.argsort(rows - moments.starts[moments.codes], kind="stable")
    orders = [by_place] if timeline.arrival is None else [by_place, np.argsort(timeline.arrival)]
    # Taking out a mean makes the rows of one moment unlike, so an order that keeps them together says nothing.
    apart = (order for order in orders if np.mean(np.diff(moments.codes[order]) != 0) > _MOSTLY)
    return any(_both_autocorrelated(first[order], second[order]) for order in apart)


def _given_other_side(residuals: np.ndarray, other: Variable, other_residuals: np.ndarray) -> np.ndarray:
    """Return what the other side does not explain: by a mean for each of a few values, or else by its residuals."""
    values, codes = np.unique(other.values, axis=0, return_inverse=True)
    design = np.eye(len(values))[codes] if len(values) < sorting.FEWEST_UNITS else other_residuals
    return residuals - design @ np.linalg.lstsq(design, residuals, rcond=None)[0]


def _unnamed_order(sample: Sample, pairs: Sequence[serial.Pair], rows: np.ndarray) -> tuple[ValidityWarning, ...]:
    """Return the warning for residuals of these `rows`, which were taken as independent."""
    pairs = [(first[:_CHECKED_ROWS], second[:_CHECKED_ROWS]) for first, second in pairs]
    if not (ordered := [pair for pair in pairs if _both_autocorrelated(*pair)]):
        return ()
    x, z, y = (variable.take(rows[:_CHECKED_ROWS]) for variable in (sample.x.values, sample.z.values, sample.y))
    # If a side follows the order only through the other, as under doses in rotation, its noise is independent.
    of_x, of_z = map(np.hstack, zip(*pairs, strict=True))
    noises = ((_given_other_side(r, z, of_z), _given_other_side(s, x, of_x)) for r, s in ordered)
    pairs = [pair for pair, own in zip(ordered, noises, strict=True) if all(_autocorrelations(v).size for v in own)]
    if not pairs:
        return ()
    keys = sorting.keys(x, z, y)
    unsorted = np.flatnonzero(~keys.sides)
    if len(unsorted) == 2 and any(map(sorting.is_in_few_runs, (x, z))):
        return (ValidityWarning.ORDERED,)
    # A fit leaves neighbouring residuals negatively correlated, so only a positive correlation is a sign of time.
    for pair in pairs if len(unsorted) else ():
        remains = (sorting.without_trend(pair[side], keys) for side in unsorted)
        if all((_autocorrelations(values) > _OF_A_SERIES).any() for values in remains):
            return (ValidityWarning.SERIAL,)
    return (ValidityWarning.ORDERED,) if len(unsorted) == 2 else ()


def warnings(
    sample: Sample, pairs: Sequence[serial.Pair], factor: float | None = None, rows: np.ndarray | None = None
) -> tuple[ValidityWarning, ...]:
    """Return warnings of serial dependence in `pairs` of residuals, whose variance `factor` may be known.

    They are of all the sample's rows, or of the given `rows`, in their order.
    """
    pairs = [pair for pair in pairs if pair[0].size and pair[1].size]
    rows = np.arange(sample.rows) if rows is None else rows
    if sample.timeline is not None:
        is_checked = len(rows) == sample.rows and sample.timeline.has_unnamed_ties
        if is_checked and any(_units_recur(sample.timeline, pair) for pair in pairs):
            return (ValidityWarning.RECURRING_UNITS,)
        factor = factor or max(map(serial.factor_in_row_order, pairs))
        return (ValidityWarning.WANDERING,) if len(rows) / factor < min(_FEWEST_STRETCHES, len(rows) / 3) else ()
    if sample.groups is None:
        return _unnamed_order(sample, pairs, rows)
    if not sample.groups_are_inferred:
        return ()
    firsts = sample.groups.firsts  # the units that were found may themselves follow each other in time
    return _unnamed_order(sample, [(first[firsts], second[firsts]) for first, second in pairs], firsts)
