"""Fitting the leaves of kernels to an objective: a scan of coarse scales, then gradient descent. Pure JAX."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ci_measures.core.arrays import Scalar, host_device, namespace, stop_gradient, to_device, to_host
from ci_measures.core.batching import call_compiled

_Tree = TypeVar("_Tree")

_LEARNING_RATE = 0.25  # in the logarithm of a bandwidth, so that thirty steps can cover `_MAX_MOVE`
_MOMENTA = 0.8, 0.9  # Adam's. With its usual ones, an irrelevant column stops widening as its gradient fades
_MAX_MOVE = 4.0  # of a logarithm. Beyond it, a Gram matrix is the identity or constant, to round-off
_NARROWINGS = (-1.2, -2.4, -3.6)  # a wide kernel has no gradient towards structure that is 3, 10 or 35 times finer
_WIDENING = 1.0  # of the other columns while one is tried, so that they do not drown it
_MOST_SCANNED = 128  # numbers in a leaf. A larger leaf is a network's weights, which mean nothing one at a time


def _is_scale(leaf: jax.Array) -> jax.Array:
    return (leaf > 0).all()


def _moved(leaf: jax.Array, step: jax.Array) -> jax.Array:
    """Return the leaf after a step. A positive one is a scale and is multiplied; any other is shifted."""
    size = jnp.sqrt((leaf**2).mean())
    return jnp.where(_is_scale(leaf), leaf * jnp.exp(step), leaf + jnp.where(size > 0, size, 1) * step / _MAX_MOVE)


def _starts(sizes: list[int]) -> np.ndarray:
    """Return the search's starting moves: none, then narrowing each whole leaf, then each of its numbers alone."""
    total = sum(sizes)
    starts = [np.zeros((1, total))]
    for size, end in zip(sizes, np.cumsum(sizes), strict=True):
        moves = [np.full((1, size), narrowing) for narrowing in _NARROWINGS]
        if 1 < size <= _MOST_SCANNED:
            moves += [np.where(np.eye(size), narrowing, _WIDENING) for narrowing in _NARROWINGS]
        starts.append(np.pad(np.vstack(moves), ((0, 0), (end - size, total - end))))
    return np.vstack(starts)


def minimize(
    objective: Callable[[_Tree], Scalar], start: _Tree, steps: int, penalty: Callable[[jax.Array], Scalar]
) -> _Tree:
    """Return the tree with the lowest objective that the search visits. Only its floating-point arrays change.

    For each positive leaf, `penalty` is applied to the change in its logarithm, to keep it from fitting noise.
    """
    import optax  # slow to import, and only learning needs it

    leaves, rest = eqx.partition(start, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(leaves)
    if not flat.size:
        return start

    def tree_at(position: jax.Array) -> _Tree:
        return eqx.combine(jax.tree.map(_moved, leaves, unravel(position)), rest)

    def loss(position: jax.Array) -> jax.Array:
        costs = jax.tree.map(lambda leaf, step: jnp.where(_is_scale(leaf), penalty(step), 0), leaves, unravel(position))
        value = objective(tree_at(position)) + sum(jax.tree.leaves(costs))
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, steps), *_MOMENTA)

    def descend(carry: tuple[jax.Array, Any], _: None) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        position, state = carry
        value, gradient = jax.value_and_grad(loss)(position)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes its integer count with floats
            update, state = optimizer.update(gradient, state)
        return (jnp.clip(position + update.astype(position.dtype), -_MAX_MOVE, _MAX_MOVE), state), (value, position)

    starts = jnp.asarray(_starts([leaf.size for leaf in jax.tree.leaves(leaves)]), flat.dtype)
    first = starts[jax.lax.map(loss, starts).argmin()]
    values, positions = jax.lax.scan(descend, (first, optimizer.init(first)), length=steps)[1]
    return tree_at(positions[values.argmin()])


def run_search(search: Callable[..., _Tree], *arguments: Any) -> _Tree:
    """Return the result of `search`, compiled and with no gradient. On NumPy arrays it runs eagerly, in float64."""
    if namespace(arguments) is jnp:
        return call_compiled(search, *stop_gradient(to_device(arguments)))
    with jax.core.eval_context(), jax.enable_x64(True), jax.default_device(host_device()):
        return to_host(call_compiled(search, *to_device(arguments)))
