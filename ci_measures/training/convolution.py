"""A 3×3 stride-2 convolution and 2×2 pooling for CPUs, where XLA's own convolution is slow.

Images are laid out as (channels, height, width, batch), so that every slice is a run of whole vectors.
"""

import jax
import jax.numpy as jnp


@jax.custom_vjp
def _patches(images: jax.Array) -> jax.Array:
    """The nine shifted, strided views of zero-padded images, stacked on a new first axis."""
    channels, height, width, batch = images.shape
    padded = jnp.pad(images, ((0, 0), (1, 0), (1, 0), (0, 0)))
    views = [
        jax.lax.slice(padded, (0, i, j, 0), (channels, i + height - 1, j + width - 1, batch), (1, 2, 2, 1))
        for i in range(3)
        for j in range(3)
    ]
    return jnp.stack(views)


def _merge_taps(taps: list[jax.Array], axis: int) -> list[jax.Array]:
    """Along one axis, even pixels fed the middle tap; odd pixels fed the last tap, and the next first one."""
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


def convolve(images: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Stride 2 and padding 1, for even sizes and a Flax kernel of shape (3, 3, in, out)."""
    patches = _patches(images)
    weights = kernel.reshape(-1, len(bias))
    return (weights.T @ patches.reshape(len(weights), -1) + bias[:, None]).reshape(-1, *patches.shape[2:])


def max_pool(images: jax.Array) -> jax.Array:
    channels, height, width, batch = images.shape
    return images.reshape(channels, height // 2, 2, width // 2, 2, batch).max(axis=(2, 4))
