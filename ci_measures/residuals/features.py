"""Linear and non-linear features of a variable's noise, and indicators of its categories."""

from collections.abc import Sequence

import numpy as np

from ci_measures.core.arrays import Array, fixed_generator, matmul, namespace, sample_indices
from ci_measures.core.scales import robust_scale, standardize
from ci_measures.core.whitening import Whitening
from ci_measures.features import pivoted_cholesky, weighted_sum
from ci_measures.kernels import Gaussian, Kernel
from ci_measures.residuals.whitening import SMALLEST_SCALE, squashed
from ci_measures.system import sharding

LARGE_ENTRIES = 40_000_000  # of an array of features, of which a test holds about ten at once
_FEWEST_INDICATORS = 64
BOUND = 2.5  # features are squashed into this many robust deviations
FAR = 10  # robust deviations, beyond which a value is wild
_HEAVIEST = 1.5  # a robust scale is widened where the deviation within ±FAR exceeds it by more than this
_ATOM_SHARE, _ATOM_ROWS = 0.1, 3  # a column with a value this common has no location to remove
_NO_VARIANCE = 1e-6  # of the leading component; a weaker one is round-off
_SAMPLE_ROWS, _LANDMARK_ROWS = 8192, 4096

# More features would see finer dependence, but each one dilutes the plain kinds. They grow with the columns.
MOST_FEATURES, _FEWEST_SHAPES = 16, 4
_LANDMARKS_PER_COLUMN, _SHAPE_LANDMARKS, _TOLERANCE = 12, 64, 1e-3
SHAPE_WIDTH = 0.8  # times √columns: it tells spread from location
_STEP_QUANTILE, _ON_GRID = 0.25, 0.01  # of the gaps between values, so that a few off the grid do not hide its step
_HARMONICS = 3  # the shapes are too smooth to follow more
_PERIODS = 86_400 * np.array([0.5, 1, 3.5, 7, 365.25 / 12, 365.25])  # with the halves, waves can follow a weekend
_WAVE_SIZE = 0.4  # gives a wave about the variance of a leading Gaussian feature


def bounded_noise(noise: np.ndarray) -> np.ndarray:
    """Return standardised residuals, bounded smoothly so that no single row can carry the statistic."""
    noise = standardize(noise)
    noise /= np.maximum(1, np.sqrt((np.clip(noise, -FAR, FAR) ** 2).mean(axis=0)) / _HEAVIEST)
    return squashed(noise, BOUND)


def shape_features(location: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Return non-linear functions of the location features, which see spread, skew and the like.

    `widths` has the number of features from each column. A category counts as one column, however many its levels.
    """
    width = location.shape[1]
    count, landmarks = min(_FEWEST_SHAPES + 2 * width, MOST_FEATURES), _LANDMARKS_PER_COLUMN * (1 + width)
    kernel = Gaussian(SHAPE_WIDTH * np.sqrt(len(widths) * np.repeat(widths, widths)))
    return leading_features(kernel, location, count, min(landmarks, _SHAPE_LANDMARKS))


def bumps(numbers: Array) -> Array:
    """Return a Gaussian bump on each number, since a joint kernel on many of them hardly resolves any one."""
    return namespace(numbers).exp(-0.5 * numbers**2)


def rounding_waves(values: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return functions of where a rounded column's fitted mean lies between two of the values that it can take.

    That place sets the mean and the shape of the noise, by a function of Y that repeats too often to be learned. There
    are no such functions unless the `values` lie on a grid whose step is above the deviation of their `noise`.
    """
    gaps = np.diff(np.unique(values[sample_indices(len(values), _SAMPLE_ROWS)]))
    step = np.quantile(gaps, _STEP_QUANTILE, method="lower") if gaps.size else 0.0
    scale = robust_scale(noise[:, None])[0]
    is_coarse = step > noise.clip(-FAR * scale, FAR * scale).std()
    if not is_coarse or np.median(np.abs(gaps / step - np.rint(gaps / step))) > _ON_GRID:
        return np.zeros((len(values), 0))
    # A value is a whole number of steps, so its noise has the phase of the fitted mean.
    angles = 2 * np.pi * np.outer(noise / step, np.arange(1, _HARMONICS + 1))
    return np.hstack([np.cos(angles), np.sin(angles)])


def calendar_waves(seconds: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the cosine and sine of a date's place in the day, the week, the month and the year.

    `noise` is what Y leaves of the standardised date. A period that is longer than twice its deviation is left out: Y
    nearly fixes the place in it, by a function that a regression might not learn.
    """
    deviation = robust_scale(np.column_stack([seconds, noise])).prod()
    periods = _PERIODS[_PERIODS / deviation < 2]
    angles = 2 * np.pi * (seconds[:, None] % periods) / periods
    waves = _WAVE_SIZE * np.hstack([np.cos(angles), np.sin(angles)])
    return waves[:, np.ptp(waves, axis=0) > 0]


def leading_features(kernel: Kernel, rows: np.ndarray, count: int, landmarks: int) -> np.ndarray:
    """Return the kernel's first centred principal components, each scaled by its standard deviation."""
    sample = rows[sample_indices(len(rows), _LANDMARK_ROWS)]
    features, values = pivoted_cholesky(kernel, sample, _TOLERANCE, landmarks)
    mean = values.mean(axis=0)
    values = values - mean
    vectors = Whitening.fit(values.T @ values / len(values), _NO_VARIANCE, count).axes
    if len(sample) == len(rows):
        return matmul(values, vectors)
    mapped = sharding.map_over_rows(weighted_sum, (features, vectors), rows)
    mapped -= mean @ vectors
    return mapped


def has_atom(column: np.ndarray) -> bool:
    """Return whether one value is common. A wild one, such as −999 for a missing value, is an outlier instead."""
    sample = column[sample_indices(len(column), _SAMPLE_ROWS)]
    counts = np.unique(sample[np.abs(standardize(sample[:, None])[:, 0]) < FAR], return_counts=True)[1]
    return bool(counts.max() > max(_ATOM_SHARE * counts.sum(), _ATOM_ROWS))


def indicator_count(codes: np.ndarray) -> int:
    """Return the number of indicators: one for each level, or as many as memory allows."""
    levels = int(codes.max()) + 1
    return 1 if levels == 2 else min(levels, max(LARGE_ENTRIES // len(codes), _FEWEST_INDICATORS))


def indicators(codes: np.ndarray) -> np.ndarray:
    """Return standardised indicators. Levels that share one get random signs, so their effects do not cancel."""
    count, codes = indicator_count(codes), codes.astype(int)
    if count == 1:
        indicators = codes[:, None]
    elif count > codes.max():
        indicators = codes[:, None] == np.arange(count)
    else:
        signs = fixed_generator().choice(np.array([-1, 1], np.int8), codes.max() + 1)
        indicators = (codes[:, None] % count == np.arange(count)) * signs[codes, None]
    return (indicators - indicators.mean(axis=0)) / np.maximum(indicators.std(axis=0), SMALLEST_SCALE)
