"""Screens for what no smooth term can follow: bands and cycles."""

from collections.abc import Container, Iterator

import numpy as np
import scipy.fft
import scipy.ndimage

from ci_measures.core.arrays import sample_indices
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.screening import leading
from ci_measures.regression.additive.terms import Condition, Spec, step

_MOST_AXES = 32  # each costs a few passes over the rows
_EDGE_ROWS, _EDGE_SCORE, _NOISE_ROWS = (2, 6, 18), 4.0, 61  # on each side of a jump; noise seldom scores so much
_FEWEST_EDGES, _MOST_EDGES = 4, 128  # fewer are the plain screen's

_CYCLE_ROWS = 4096  # a cycle that so many rows cannot show is too faint to bias a test
_BINS_PER_ROW, _MOST_BINS = 16, 2**16  # half of them are padding, so up to four cycles to a row are seen
_MOST_CYCLE_LEVELS = 12  # of all categories together; each costs a periodogram for each column
_FEWEST_CYCLES = 6  # fewer are a smooth term's
_CYCLE_BAR = 8  # above the 2 log(frequencies) that the best of them gains by chance
_CYCLE_WIDTHS = (2.0, 0.4, 0.08)  # on the unit circle: nearly a sine, a daily profile, and one with edges
_MODULATED_WIDTHS = ((2.0, 1.0), (2.0, 0.3), (0.4, 1.0), (0.4, 0.4))  # of a cycle, and of a slower one that changes it
_HARMONICS = 8  # multiples of a peak's frequency that are read, and the highest harmonic that the peak itself may be
_HARMONIC_BAR, _ORDER_COST = 6, 10  # in units of the noise, which gives each harmonic 2 on average
_REFINEMENTS, _GRID = 4, np.linspace(-1, 1, 9)  # each narrows the frequency fourfold
_CENTRAL = (0.002, 0.998)  # a stray value must not stretch the bins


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
        specs = [spec for edge in edges.tolist() if (spec := step(Condition(axis, edge))) not in tried]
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
    return _refined(column, residuals, peak / (2 * (high - low)), 1)


def _energy(column: np.ndarray, residuals: np.ndarray, frequency: float, harmonics: int) -> float:
    """Return how much more of the residuals a cycle's first harmonics explain than noise would."""
    waves = np.cumprod(np.broadcast_to(np.exp(2j * np.pi * frequency * column), (harmonics, len(column))), axis=0)
    return (2 * np.abs(waves @ residuals) ** 2 / (residuals @ residuals) - _HARMONIC_BAR).clip(0).sum()


def _refined(column: np.ndarray, residuals: np.ndarray, frequency: float, harmonics: int) -> float:
    step = 1 / (2 * harmonics * np.ptp(column))
    for _ in range(_REFINEMENTS):
        frequency = max(frequency + step * _GRID, key=lambda near: _energy(column, residuals, near, harmonics))
        step /= 4
    return float(frequency)


def _fundamental(column: np.ndarray, residuals: np.ndarray, peak: float) -> float:
    """Return the frequency of which the peak is a harmonic, as that of twelve hours is in a day with two rush hours."""
    orders = range(1, int(np.clip(peak * np.ptp(column) / _FEWEST_CYCLES, 1, _HARMONICS)) + 1)
    order = max(orders, key=lambda k: _energy(column, residuals, peak / k, k * _HARMONICS) - _ORDER_COST * k)
    return _refined(column, residuals, peak / order, order * _HARMONICS)


def _modulated(fit: Fit, axes: tuple[int, ...], peak: float) -> list[Spec]:
    """Return the fit's strongest cycle times a slower one, which would leave this peak beside one of its harmonics."""
    parts = zip(fit.terms, fit.basis.split(fit.coefficients), strict=True)
    sizes = {t.spec: np.var(t.values @ own) for t, own in parts if t.spec.kind == "cycle" and t.spec.axes == axes}
    if not sizes:
        return []
    fast = max(sizes, key=sizes.__getitem__).frequencies[0]
    slow = abs(peak - fast * round(peak / fast))
    return [Spec("cycle", axes, 1.0, widths, frequencies=(fast, slow)) for widths in _MODULATED_WIDTHS]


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
    numbers = covariates.unwarped if len(covariates.unwarped) <= _MOST_AXES else ()
    for labels, rows in _subsets(covariates, sample_indices(len(covariates), _CYCLE_ROWS)):
        for axis in numbers:
            column, axes = covariates.values[rows, axis], (axis, *labels)
            if peak := _strongest_frequency(column, residuals[rows]):
                frequency = _fundamental(column, residuals[rows] - residuals[rows].mean(), peak)
                specs = [Spec("cycle", axes, 1.0, (width,), frequencies=(frequency,)) for width in _CYCLE_WIDTHS]
                if specs[0] not in tried:
                    return specs + _modulated(fit, axes, peak)
    return []
