"""The task's loss: squared error, cross-entropy, or the user's own function."""

import jax
import jax.numpy as jnp
import optax

from ci_measures.core.arrays import Array
from ci_measures.data.tasks.task import Loss


def typed_target(target: Array, prediction: Array, classification: bool) -> Array:
    """Return classes as a vector of integers, and quantities as a matrix in at least single precision."""
    target = target.astype(int if classification else jnp.promote_types(prediction.dtype, "float32"))
    return target[:, 0] if classification else target


def _losses(prediction: Array, target: Array, classification: bool, loss: Loss | None) -> jax.Array:
    target = typed_target(target, prediction, classification)
    if loss is not None:
        values = jnp.asarray(loss(jnp.asarray(prediction), jnp.asarray(target)))
        if values.size > prediction.size:  # as when a column and a vector are broadcast to a matrix
            raise ValueError(f"the loss gave shape {values.shape} for shapes {prediction.shape} and {target.shape}")
        return values
    if classification:
        return optax.softmax_cross_entropy_with_integer_labels(prediction, target)
    return optax.squared_error(prediction.astype(target.dtype), target)


def per_row(prediction: Array, target: Array, classification: bool, loss: Loss | None) -> jax.Array:
    """Return one loss for each row."""
    values = _losses(prediction, target, classification, loss)
    if values.shape[:1] != (len(target),):
        raise ValueError(f"to be weighted, the loss must give a value for each row, but it gave shape {values.shape}")
    return values.reshape(len(target), -1).mean(axis=1).astype(float)


def mean(prediction: Array, target: Array, classification: bool, loss: Loss | None, weights: Array | None) -> jax.Array:
    """Return the mean loss. `weights` have mean 1 over their whole set, so that a batch's mean is unbiased."""
    if weights is None:
        return _losses(prediction, target, classification, loss).mean()
    return (weights * per_row(prediction, target, classification, loss)).mean()
