"""The features that the default test takes of a variable, and their scaling."""

import numpy as np

from ci_measures import sharding
from ci_measures._arrays import spread
from ci_measures.features import pivoted_cholesky, times
from ci_measures.kernels import Gaussian, Kernel
from ci_measures.scales import standardize

_BOUND = 2.5  # features are squashed into this many robust deviations
_ATOM_SHARE = 0.1  # a column with a value this common has no location to remove


def squashed(noise: np.ndarray) -> np.ndarray:
    """Standardised residuals, bounded smoothly so that no single row can carry the statistic."""
    noise = standardize(noise)
    noise /= np.maximum(1, np.sqrt((np.clip(noise, -10, 10) ** 2).mean(axis=0)) / 1.5)
    return _BOUND * np.tanh(noise / _BOUND)


def shape_features(location: np.ndarray) -> np.ndarray:
    """Non-linear functions of the location features, which see spread, skew and the like."""
    width = location.shape[1]
    return leading_features(Gaussian(0.8 * np.sqrt(width)), location, min(4 + 2 * width, 16), min(12 + 12 * width, 64))


def leading_features(kernel: Kernel, rows: np.ndarray, count: int, landmarks: int) -> np.ndarray:
    """The kernel's first centred principal components, each scaled by its standard deviation."""
    sample = rows[spread(len(rows), 4096)]
    features, values = pivoted_cholesky(kernel, sample, 1e-3, landmarks)
    mean = values.mean(axis=0)
    variances, vectors = np.linalg.eigh((values - mean).T @ (values - mean))
    vectors = vectors[:, variances > 1e-6 * variances[-1] + 1e-9][:, ::-1][:, :count]
    if len(sample) == len(rows):
        return (values - mean) @ vectors
    return sharding.map_over_rows(times, (features, vectors), rows) - mean @ vectors


def has_atom(column: np.ndarray) -> bool:
    counts = np.unique(column[spread(len(column), 8192)], return_counts=True)[1]
    return bool(counts.max() > max(_ATOM_SHARE * counts.sum(), 3))


def indicators(codes: np.ndarray) -> np.ndarray:
    indicators = codes[:, None] == np.arange(1, codes.max() + 1)
    if indicators.shape[1] > 1:  # keep every level, so that none is special
        indicators = np.column_stack([codes == 0, indicators])
    return (indicators - indicators.mean(axis=0)) / np.maximum(indicators.std(axis=0), 0.1)


def _whitening(residuals: np.ndarray, softness: float) -> np.ndarray:
    """Evens out the strong directions and leaves the weak ones weak; the strongest gets variance 1."""
    variances, vectors = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    top = max(variances[-1], 1e-12)
    soft = softness * max(variances.mean(), 1e-12)
    kept = variances > 1e-3 * soft
    return (vectors[:, kept] * np.sqrt((top + soft) / top / (variances[kept] + soft)))[:, ::-1]


def whitened(residuals: np.ndarray, location: int) -> tuple[np.ndarray, int]:
    first = residuals[:, :location] / np.maximum(residuals[:, :location].std(axis=0), 0.1)
    first = first @ _whitening(first, 0.5)
    rest = residuals[:, location:]
    if rest.shape[1] and first.shape[1]:
        if first.shape[1] <= len(first) / 10:
            rest = rest - first @ np.linalg.solve(first.T @ first, first.T @ rest)
        if rest[spread(len(rest), 65_536)].var(axis=0).sum() > 1e-4:
            return np.hstack([first, rest @ _whitening(rest, 1.0)]), first.shape[1]
    return first, first.shape[1]
