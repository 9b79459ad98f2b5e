"""A small tanh network, for the effects that saturate along many directions, which kernels are slowest to learn.

It predicts each row from the other folds. It runs in NumPy, since a compilation would take longer than a fit. It is
regularised only lightly: its predictions are used for their low bias, and their noise averages out.
"""

import itertools

import numpy as np
from jaxtyping import Float, Int

from ci_measures.core.arrays import fixed_generator

_WIDTHS = (32, 32)  # a second layer finds more of a deep function
_STEPS, _BATCH_ROWS = 400, 128  # more steps find little more
_RATE, _WARM_UP_STEPS, _ROTATION_STEPS = 0.06, 30, 20
_DECAYS = (0.9, 0.99)  # of Adam's two moments
_PENALTY = 0.15  # on the absolute weights, against the sum of the squared errors. Twice as much rounds off jumps


def _forward(layers: list[np.ndarray], inputs: np.ndarray) -> list[np.ndarray]:
    """Return each layer's inputs, and then the outputs."""
    values = [inputs]
    for weights in layers[:-1]:
        values.append(np.tanh(values[-1] @ weights))
    return [*values, values[-1] @ layers[-1]]


def _gradients(
    layers: list[np.ndarray], inputs: np.ndarray, targets: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the gradient of half the mean squared error for each layer, and each layer's inputs."""
    *values, outputs = _forward(layers, inputs)
    errors = [(outputs - targets) / targets.shape[1]]
    for weights, below in zip(layers[:0:-1], values[:0:-1], strict=True):
        errors.insert(0, (errors[0] @ weights.mT) * (1 - below**2))
    return [below.mT @ error for below, error in zip(values, errors, strict=True)], values


def cross_fitted(
    inputs: Float[np.ndarray, "rows columns"], targets: Float[np.ndarray, " rows"], folds: Int[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Return the predictions of networks, one for each fold, which are trained side by side.

    Adam works along the principal axes of each layer's inputs, as in SOAP (Vyas et al., 2024). It then learns weak
    interactions in the few steps that it has.
    """
    rng, rows, count = fixed_generator(), len(targets), folds.max() + 1
    centre, scale = targets.mean(), targets.std() + 1e-12
    inputs = np.column_stack([inputs, np.ones(rows)]).astype(np.float32)  # the constant stands in for every bias
    targets = ((targets[:, None] - centre) / scale).astype(np.float32)
    shapes = itertools.pairwise((inputs.shape[1], *_WIDTHS, 1))
    layers = [rng.standard_normal((count, *shape), np.float32) / (2 * shape[0]) ** 0.5 for shape in shapes]
    moments = [np.zeros((2, *weights.shape), np.float32) for weights in layers]
    batches = [rng.choice(np.flatnonzero(folds != fold), (_STEPS, _BATCH_ROWS)) for fold in range(count)]
    for step, batch in enumerate(np.stack(batches, axis=1), start=1):
        rate = _RATE * min(step / _WARM_UP_STEPS, 1, 2 * (1 - step / _STEPS)) * (1 - _DECAYS[1] ** step) ** 0.5
        gradients, values = _gradients(layers, inputs[batch], targets[batch])
        if step % _ROTATION_STEPS == 1:
            rotations = [np.linalg.eigh(below.mT @ below)[1] for below in values]
        for weights, gradient, (mean, square), axes in zip(layers, gradients, moments, rotations, strict=True):
            gradient += _PENALTY / rows * np.sign(weights)
            mean += (1 - _DECAYS[0]) * (gradient - mean)
            square += (1 - _DECAYS[1]) * ((axes.mT @ gradient) ** 2 - square)
            weights -= rate * axes @ (axes.mT @ mean / (np.sqrt(square) + 1e-7))
    return centre + scale * _forward(layers, inputs[None])[-1][folds, np.arange(rows), 0]
