"""A 3×3 stride-2 convolution and 2×2 pooling for CPUs.

With XLA's own convolution, the gradient of the dSprites network takes 2.6 times as long (JAX 0.10, batch 256).
Images are laid out as (channels, height, width, batch), so that every slice is a run of whole vectors.
"""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

POOLED = "pooled"  # marks what the backward pass keeps: a quarter of a convolution's output, to save redoing it


@jax.custom_vjp
def _patches(images: jax.Array) -> jax.Array:
    """Return the nine shifted, strided views of zero-padded images, stacked on a new first axis."""
    channels, height, width, batch = images.shape
    padded = jnp.pad(images, ((0, 0), (1, 0), (1, 0), (0, 0)))
    views = [
        jax.lax.slice(padded, (0, i, j, 0), (channels, i + height - 1, j + width - 1, batch), (1, 2, 2, 1))
        for i in range(3)
        for j in range(3)
    ]
    return jnp.stack(views)


def _merge_taps(taps: list[jax.Array], axis: int) -> list[jax.Array]:
    """Return the gradients of the even and of the odd pixels along one axis, from those of the kernel's three taps."""
    padding = [(-1, 1, 0) if i == axis else (0, 0, 0) for i in range(taps[0].ndim)]
    return [taps[1], taps[2] + jax.lax.pad(taps[0], jnp.zeros((), taps[0].dtype), padding)]


def _patches_backward(_: None, cotangent: jax.Array) -> tuple[jax.Array]:
    # Autodiff would sum nine dilated paddings, which takes a quarter of the step.
    channels, height, width, batch = cotangent.shape[1:]
    by_row_tap = [_merge_taps(list(cotangent[3 * i : 3 * i + 3]), axis=2) for i in range(3)]
    even, odd = (_merge_taps([taps[parity] for taps in by_row_tap], axis=1) for parity in range(2))
    rows = [jnp.stack([even[parity], odd[parity]], axis=3) for parity in range(2)]
    return (jnp.stack(rows, axis=2).reshape(channels, 2 * height, 2 * width, batch),)


_patches.defvjp(lambda images: (_patches(images), None), _patches_backward)


def convolve(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return the convolution with stride 2 and padding 1, for even sizes and a Flax kernel of shape (3, 3, in, out)."""
    patches = _patches(images)
    weights = kernel.reshape(-1, kernel.shape[-1])
    return (weights.T @ patches.reshape(len(weights), -1)).reshape(-1, *patches.shape[2:])


@jax.custom_vjp
def max_pool(images: jax.Array) -> jax.Array:
    return _largest_and_place(images)[0]


def _largest_and_place(images: jax.Array) -> tuple[jax.Array, jax.Array]:
    channels, height, width, batch = images.shape
    windows = images.reshape(channels, height // 2, 2, width // 2, 2, batch)
    a, b, c, d = (windows[:, :, row, :, column] for row in range(2) for column in range(2))
    largest = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    place = jnp.where(a == largest, 0, jnp.where(b == largest, 1, jnp.where(c == largest, 2, 3))).astype(jnp.int8)
    return checkpoint_name(largest, POOLED), checkpoint_name(place, POOLED)


def _max_pool_backward(place: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    channels, height, width, batch = cotangent.shape
    chosen = place[:, :, None, :, None] == jnp.arange(4, dtype=jnp.int8).reshape(1, 1, 2, 1, 2, 1)
    return (jnp.where(chosen, cotangent[:, :, None, :, None], 0).reshape(channels, 2 * height, 2 * width, batch),)


max_pool.defvjp(_largest_and_place, _max_pool_backward)
