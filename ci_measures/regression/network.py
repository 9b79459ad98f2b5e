"""A small network, which can follow interactions that a sum of kernels misses.

It predicts each row from the other folds. It runs in NumPy, since a compilation would take longer than a fit. It is
regularised only lightly: its predictions are used for their low bias, and their noise averages out.
"""

import itertools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from ci_measures.core.arrays import fixed_generator

_WIDTHS = (32, 32)  # one hidden layer cannot follow a maximum
_SOFTNESS = 0.1  # rounds the corner of an absolute value
_STEPS, _BATCH_ROWS = 400, 128  # more steps find little more
_RATE, _WARM_UP_STEPS, _ROTATION_STEPS = 0.06, 30, 20
_DECAYS = (0.9, 0.99)  # of Adam's two moments
_PENALTY = 0.15  # on the absolute weights, against the sum of the squared errors. Twice as much rounds off jumps

_Activation = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # gives its values and its slopes
_Layers = list[np.ndarray]


def soft_absolute(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An even activation, which finds products and ranges. In so few steps, a ReLU finds less of them."""
    lengths = np.sqrt(sums**2 + _SOFTNESS)
    return lengths - _SOFTNESS**0.5, sums / lengths


def tanh(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An odd activation, which finds effects that saturate. The even one finds half as much of them."""
    values = np.tanh(sums)
    return values, 1 - values**2


def _forward(activation: _Activation, layers: _Layers, inputs: np.ndarray) -> tuple[_Layers, _Layers]:
    """Return each layer's inputs and then the outputs, and the slopes of the hidden layers' activations."""
    values, slopes = [inputs], []
    for weights in layers[:-1]:
        value, slope = activation(values[-1] @ weights)
        values.append(value)
        slopes.append(slope)
    return [*values, values[-1] @ layers[-1]], slopes


def _gradients(
    activation: _Activation, layers: _Layers, inputs: np.ndarray, targets: np.ndarray
) -> tuple[_Layers, _Layers]:
    """Return the gradient of half the mean squared error for each layer, and each layer's inputs."""
    (*values, outputs), slopes = _forward(activation, layers, inputs)
    errors = [(outputs - targets) / targets.shape[1]]
    for weights, slope in zip(layers[:0:-1], slopes[::-1], strict=True):
        errors.insert(0, (errors[0] @ weights.mT) * slope)
    return [below.mT @ error for below, error in zip(values, errors, strict=True)], values


def cross_fitted(
    activation: _Activation,
    inputs: Float[np.ndarray, "rows columns"],
    targets: Float[np.ndarray, " rows"],
    folds: Int[np.ndarray, " rows"],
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
        gradients, values = _gradients(activation, layers, inputs[batch], targets[batch])
        if step % _ROTATION_STEPS == 1:
            rotations = [np.linalg.eigh(below.mT @ below)[1] for below in values]
        for weights, gradient, (mean, square), axes in zip(layers, gradients, moments, rotations, strict=True):
            gradient += _PENALTY / rows * np.sign(weights)
            mean += (1 - _DECAYS[0]) * (gradient - mean)
            square += (1 - _DECAYS[1]) * ((axes.mT @ gradient) ** 2 - square)
            weights -= rate * axes @ (axes.mT @ mean / (np.sqrt(square) + 1e-7))
    return centre + scale * _forward(activation, layers, inputs[None])[0][-1][folds, np.arange(rows), 0]
