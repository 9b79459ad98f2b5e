"""Screens for what no smooth term can follow: bands, cycles, numbers that are codes, and a slope for each level."""

import itertools
from collections.abc import Container, Iterator

import numpy as np
import scipy.fft
import scipy.ndimage

from ci_measures.core.arrays import sample_indices
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.screening import leading, normal_score
from ci_measures.regression.additive.terms import Spec, polynomial

MOST_LEVELS = 1000
_LEVELS_SCORE = 2.5  # a needless term costs a fit of up to MOST_LEVELS features
_NO_NOISE = 0.01  # of the variance, within levels. Then they are repeated units, which a term would memorise

_FEWEST_SLOPES, _MOST_SLOPES = 8, 2100  # a smooth term on the pair follows fewer; more, in all, make a fit too slow
_SLOPES_SCORE, _SLOPE_OUTPUTS, _DEGREES = 3.0, 3, (1, 2, 3)
_ROWS_PER_SLOPE = 3  # on average; a level and a slope fit any two rows
_NO_SPREAD = 1e-9

_MOST_AXES = 32  # each costs a few passes over the rows
_EDGE_ROWS, _EDGE_SCORE, _NOISE_ROWS = (2, 6, 18), 4.0, 61  # on each side of a jump; noise seldom scores so much
_FEWEST_EDGES, _MOST_EDGES = 4, 128  # fewer are the plain screen's

_CYCLE_ROWS = 4096  # a cycle that so many rows cannot show is too faint to bias a test
_BINS_PER_ROW, _MOST_BINS = 16, 2**16  # half of them are padding, so up to four cycles to a row are seen
_MOST_CYCLE_LEVELS = 12  # of all categories together; each costs a periodogram for each column
_FEWEST_CYCLES = 6  # fewer are a smooth term's
_CYCLE_BAR = 8  # above the 2 log(frequencies) that the best of them gains by chance
_CYCLE_WIDTHS = (2.0, 0.4, 0.08)  # on the unit circle: nearly a sine, a daily profile, and one with edges
_REFINEMENTS, _GRID = 4, np.linspace(-1, 1, 9)  # each narrows the frequency fourfold
_CENTRAL = (0.002, 0.998)  # a stray value must not stretch the bins


def _levels_score(codes: np.ndarray, residuals: np.ndarray, design_effect: float) -> float:
    """Return a z-score for the products of residuals that share a level. One wild residual cannot raise it."""
    counts, sums, squares, fourths = (np.bincount(codes, residuals**power) for power in (0, 1, 2, 4))
    if (squares - sums**2 / counts).sum() <= _NO_NOISE * (len(codes) - len(counts)):
        return 0.0
    variance = 2 * ((squares**2 - fourths) / counts**2).sum()
    return float(((sums**2 / design_effect - squares) / counts).sum() / np.sqrt(max(variance, 1e-300)))


def levels(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose an effect for each value of a number whose values repeat, as postcodes do."""
    covariates, residuals, found = fit.covariates, leading(fit.unit_residuals, 1)[:, 0], []
    for column, axis in covariates.unwarped_of.items():
        spec = Spec("levels", (axis,))
        if 2 < covariates.levels(column) <= min(MOST_LEVELS, len(covariates) / 2) and spec not in tried:
            codes = np.unique(covariates.values[:, axis], return_inverse=True)[1]
            if _levels_score(codes, residuals, fit.design_effect) > _LEVELS_SCORE:
                found.append(spec)
    return found


def _slopes_score(codes: np.ndarray, values: np.ndarray, residuals: np.ndarray, design_effect: float) -> float:
    """Return a normal score for each level's own slope on `values`, under noise that may change along them."""
    centred = values - (np.bincount(codes, values) / np.bincount(codes))[codes]
    spreads = np.bincount(codes, centred**2)
    weights = (spreads > _NO_SPREAD) / spreads.clip(_NO_SPREAD)
    products = [centred * column for column in residuals.T]
    found = sum(np.bincount(codes, product) ** 2 @ weights for product in products)
    expected = sum(np.bincount(codes, product**2) @ weights for product in products) * design_effect
    degrees = int(np.count_nonzero(weights)) * len(products)
    return float(normal_score(np.asarray(degrees * found / expected), degrees)) if expected else 0.0


def slopes(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose a slope or a bend for each of many levels, as when each shop has its own response to price."""
    covariates, found = fit.covariates, []
    room = _MOST_SLOPES - sum(term.features.rank for term in fit.terms if term.spec.kind == "slopes")
    labels = [axis for axis in range(covariates.columns) if covariates.is_category(axis)]
    labels += [term.spec.axes[0] for term in fit.terms if term.spec.kind == "levels"]
    shapes = [(axis, 1) for axis in covariates.unwarped[:_MOST_AXES]]
    shapes += itertools.product(covariates.numeric[:_MOST_AXES], _DEGREES)
    for label in labels:
        if _FEWEST_SLOPES <= covariates.levels(label) <= min(room, len(covariates) / _ROWS_PER_SLOPE):
            codes = np.unique(covariates.values[:, label], return_inverse=True)[1]
            residuals = leading(fit.unit_residuals, _SLOPE_OUTPUTS)
            for axis, degree in shapes:
                if (spec := Spec("slopes", (label, axis), degree=degree)) not in tried:
                    values = polynomial(covariates.values[:, axis], degree)
                    found.append((_slopes_score(codes, values, residuals, fit.design_effect), spec))
    return [spec for score, spec in sorted(found)[-1:] if score > _SLOPES_SCORE]


def _edges(column: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the places where the mean of the next few sorted rows differs clearly from that of the last few."""
    noise = scipy.ndimage.uniform_filter1d(np.abs(np.diff(residuals)), _NOISE_ROWS) * np.sqrt(np.pi) / 2
    noise, sums, found = np.maximum(noise, np.median(noise) + 1e-12), np.cumsum(residuals), np.zeros(0)
    places = np.arange(len(noise))
    for rows in _EDGE_ROWS:
        inside = (places >= rows) & (places < len(sums) - rows) & (np.diff(column) > 0)
        jumps = np.abs(sums.take(places + rows, mode="clip") - 2 * sums[:-1] + sums.take(places - rows, mode="clip"))
        jumps, bar = jumps * inside, _EDGE_SCORE * noise * np.sqrt(2 * rows)
        peaks = np.flatnonzero((jumps > bar) & (jumps == scipy.ndimage.maximum_filter1d(jumps, 2 * rows + 1)))
        if len(peaks) > len(found):
            found = (column[peaks] + column[peaks + 1]) / 2
    return found


def bands(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose many jumps along one column at once. A few at a time would lose to a curve that blurs them all."""
    covariates, residuals = fit.covariates, leading(fit.unit_residuals, 1)[:, 0]
    best: list[Spec] = []
    for axis in covariates.numeric if len(covariates.numeric) <= _MOST_AXES else ():
        order = fit.order_along(axis)
        edges = _edges(fit.coordinates[order, axis], residuals[order])
        specs = [spec for edge in edges.tolist() if (spec := Spec("step", (axis,), threshold=edge)) not in tried]
        if max(len(best), _FEWEST_EDGES - 1) < len(specs) <= _MOST_EDGES:
            best = specs
    return best


def _strongest_frequency(column: np.ndarray, residuals: np.ndarray) -> float | None:
    """Return the frequency of the periodogram's peak, or None if none stands out."""
    low, high = np.quantile(column, _CENTRAL, method="nearest")
    inside = (low <= column) & (column <= high)
    column, residuals = column[inside] - low, residuals[inside] - residuals[inside].mean()
    bins = min(scipy.fft.next_fast_len(_BINS_PER_ROW * len(column), True), _MOST_BINS)
    if high == low:
        return None
    binned = np.bincount(np.rint(column / (high - low) * bins / 2).astype(int), residuals, bins)
    power = np.abs(scipy.fft.rfft(binned.astype(np.float32))) ** 2
    # Evenly spaced values repeat each peak at higher frequencies, so the lowest that is nearly as high is taken.
    peak = int(np.argmax(power >= 0.8 * power.max()))
    if peak < 2 * _FEWEST_CYCLES or 2 * power.max() < (2 * np.log(bins / 4) + _CYCLE_BAR) * (binned**2).sum():
        return None
    step = 1 / (2 * (high - low))
    frequency = peak * step
    for _ in range(_REFINEMENTS):
        grid = frequency + step * _GRID
        frequency, step = grid[np.abs(np.exp(2j * np.pi * np.outer(grid, column)) @ residuals).argmax()], step / 4
    return float(frequency)


def _subsets(covariates: Covariates, rows: np.ndarray) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yield all the rows, and then those of each level, with its column. Cycles of several levels can cancel."""
    yield (), rows
    labels = [axis for axis in range(covariates.columns) if covariates.is_category(axis)]
    if sum(map(covariates.levels, labels)) <= _MOST_CYCLE_LEVELS:
        for label, codes in zip(labels, covariates.values[rows].T[labels], strict=True):
            yield from (((label,), rows[codes == code]) for code in np.unique(codes))


def cycles(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose periodic terms along a column, as for a week in a count of days. Each level may have its own."""
    covariates, residuals = fit.covariates, leading(fit.unit_residuals, 1)[:, 0]
    axes = covariates.unwarped if len(covariates.unwarped) <= _MOST_AXES else ()
    for labels, rows in _subsets(covariates, sample_indices(len(covariates), _CYCLE_ROWS)):
        for axis in axes:
            if frequency := _strongest_frequency(covariates.values[rows, axis], residuals[rows]):
                specs = [Spec("cycle", (axis, *labels), width, frequency=frequency) for width in _CYCLE_WIDTHS]
                if specs[0] not in tried:
                    return specs
    return []
