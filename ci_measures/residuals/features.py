"""Linear and non-linear features of a variable's noise, and indicators of its categories."""

import numpy as np

from ci_measures.core.arrays import fixed_generator, matmul, sample_indices
from ci_measures.core.scales import standardize
from ci_measures.features import pivoted_cholesky, weighted_sum
from ci_measures.kernels import Gaussian, Kernel
from ci_measures.residuals.whitening import SMALLEST_SCALE, Whitening, squashed
from ci_measures.system import sharding

LARGE_ENTRIES = 40_000_000  # of an array of features, of which a test holds about ten at once
_FEWEST_INDICATORS = 64
BOUND = 2.5  # features are squashed into this many robust deviations
_TAIL, _HEAVIEST = 10, 1.5  # a robust scale is widened where the deviation within ±_TAIL exceeds it by more than this
_ATOM_SHARE, _ATOM_ROWS = 0.1, 3  # a column with a value this common has no location to remove
_NO_VARIANCE = 1e-6  # of the leading component; a weaker one is round-off
_SAMPLE_ROWS, _LANDMARK_ROWS = 8192, 4096

# More features would see finer dependence, but each one dilutes the plain kinds. They grow with the columns.
MOST_FEATURES, _FEWEST_SHAPES = 16, 4
_LANDMARKS_PER_COLUMN, _SHAPE_LANDMARKS, _TOLERANCE = 12, 64, 1e-3
_SHAPE_WIDTH = 0.8  # times √columns: it tells spread from location


def bounded_noise(noise: np.ndarray) -> np.ndarray:
    """Return standardised residuals, bounded smoothly so that no single row can carry the statistic."""
    noise = standardize(noise)
    noise /= np.maximum(1, np.sqrt((np.clip(noise, -_TAIL, _TAIL) ** 2).mean(axis=0)) / _HEAVIEST)
    return squashed(noise, BOUND)


def shape_features(location: np.ndarray) -> np.ndarray:
    """Return non-linear functions of the location features, which see spread, skew and the like."""
    width = location.shape[1]
    count, landmarks = min(_FEWEST_SHAPES + 2 * width, MOST_FEATURES), _LANDMARKS_PER_COLUMN * (1 + width)
    return leading_features(Gaussian(_SHAPE_WIDTH * np.sqrt(width)), location, count, min(landmarks, _SHAPE_LANDMARKS))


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
    counts = np.unique(column[sample_indices(len(column), _SAMPLE_ROWS)], return_counts=True)[1]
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
