"""Learning the mixture's weights and metric on a few rows, with dense matrices in NumPy or JAX."""

import numpy as np
from jaxtyping import Float
from scipy.linalg import get_lapack_funcs

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul, namespace
from ci_measures.core.batching import eigh
from ci_measures.regression.mixture.kernels import Coordinates, Metric, same_label

FIRST_WEIGHT = 0.2  # of each kernel, in units of the noise variance
_LONGEST_STEP, _DAMPING = 2.0, 0.5  # of Newton's method on the weights' logarithms
_LEAST_SHARE = 1e-4  # of the explained variance, so that no column or direction is lost for good


def inverse(covariance: Float[Array, "rows rows"]) -> Float[Array, "rows rows"]:
    """Return the inverse of a positive definite matrix. Single precision is kept, since it is twice as quick."""
    if isinstance(covariance, np.ndarray):
        factorize, invert = get_lapack_funcs(("potrf", "potri"), (covariance,))
        factor, failed = factorize(covariance.T, lower=True)
        if not failed:
            lower = invert(factor, lower=True, overwrite_c=True)[0]
            return lower.T + np.tril(lower, -1)
    root = ridge.inverse_root(covariance, 0.0)
    return matmul(root, root.T).astype(covariance.dtype)


def precision(grams: Float[Array, "kernels rows rows"], weights: Array, noise: Array) -> Float[Array, "rows rows"]:
    """Return (noise + Σ weightₖ gramₖ)⁻¹."""
    return inverse(noise + matmul(weights[None], grams.reshape(len(grams), -1)).reshape(noise.shape))


def newton_step(
    grams: Float[Array, "kernels rows rows"],
    weights: Float[Array, " kernels"],
    inverse_covariance: Float[Array, "rows rows"],
    targets: Float[Array, "rows outputs"],
    rows: Array | float,
) -> Float[Array, " kernels"]:
    """Return weights of a higher marginal likelihood, by the average information matrix (Gilmour et al., 1995).

    The noise variance is profiled out. `rows` is how many of the rows are not masked.
    """
    xp, count, outputs = namespace(grams), len(grams), targets.shape[1]
    duals = matmul(inverse_covariance, targets)
    variance = (duals * targets).sum() / (rows * outputs) + xp.finfo(targets.dtype).tiny ** 0.5
    parts = matmul(grams, duals[None]) * weights[:, None, None]
    flat, whitened = parts.reshape(count, -1), matmul(inverse_covariance[None], parts).reshape(count, -1)
    explained = matmul(flat, duals.ravel()) / variance
    expected = outputs * weights * matmul(grams.reshape(count, -1), inverse_covariance.ravel())
    information = matmul(flat, whitened.T) / variance - xp.outer(explained, explained) / (rows * outputs)
    step = xp.linalg.solve(information / 2 + _DAMPING * xp.eye(count, dtype=targets.dtype), (explained - expected) / 2)
    return weights * xp.exp(step.clip(-_LONGEST_STEP, _LONGEST_STEP))


def _shares(variances: Array) -> Array:
    """Return shares that follow the standard deviations. Shares of the variance would leave weak effects no room."""
    xp = namespace(variances)
    deviations = xp.sqrt(variances.clip(min=0) / (variances.sum() + xp.finfo(variances.dtype).tiny) + _LEAST_SHARE)
    return deviations / deviations.sum()


def by_relevance(rows: Coordinates, duals: Float[Array, "rows outputs"]) -> Metric:
    """Return the metric in which a column counts by its part in an additive fit, which has these dual coefficients."""
    xp, ramps = namespace(rows, duals), rows.ramps.transpose(1, 0, 2)
    parts = [6 * matmul(ramps, matmul(ramps.mT, duals[None]))]
    parts += [matmul(same_label(rows, rows, column), duals)[None] for column in range(rows.labels.shape[1])]
    relevance = _shares(xp.concatenate(parts).var(axis=1).sum(axis=1))
    return Metric(relevance, xp.diag(xp.sqrt(relevance[: len(ramps)])))


def by_gradients(metric: Metric, gradients: Float[Array, "samples numbers"]) -> Metric:
    """Return the metric that follows the fit's mean outer product of gradients (Radhakrishnan et al., 2024)."""
    xp = namespace(gradients)
    variances, vectors = eigh(matmul(gradients.T, gradients))
    of_numbers = metric.relevance[: len(vectors)].sum()
    return Metric(metric.relevance, vectors * xp.sqrt(of_numbers * _shares(variances))[None])
