"""64×64 sprites at a given position: drawn by a renderer, or looked up in the real dSprites.

dSprites is by Matthey, Higgins, Hassabis and Lerchner (2017), under the Apache License 2.0.
"""

import functools
import os
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core.arrays import Array
from ci_measures.core.pytree import Module
from ci_measures.datasets import downloads
from ci_measures.system.optional import require

SIZE = 64
POSITIONS = 32
_GRID, _REACH = 256, 14.0  # the outlines are tabulated on a square of this half-width, in pixels


@functools.cache
def _outlines() -> np.ndarray:
    """Return the square, ellipse and heart at scale 1, indexed by [shape, up, right]."""
    up, right = np.meshgrid(*2 * [(np.arange(_GRID) + 0.5) * 2 * _REACH / _GRID - _REACH], indexing="ij")
    square = np.maximum(abs(up), abs(right)) <= 19.25 / 2
    ellipse = np.hypot(right / 12.75, up / 7.2) <= 1

    def heart_height(t: np.ndarray) -> np.ndarray:
        return 0.68 * (13 * np.cos(t) - 5 * np.cos(2 * t) - 2 * np.cos(3 * t) - np.cos(4 * t)) + 1.2

    t = np.arcsin(np.minimum(np.cbrt(abs(right) / 9.6), 1))  # the curve has right = 9.6 sin³ t
    heart = (abs(right) <= 9.6) & (heart_height(np.pi - t) <= up) & (up <= heart_height(t))
    return np.stack([square, ellipse, heart])


def render(shape: Array, scale: Array, angle: Array, x: Array, y: Array) -> jax.Array:
    """Return Boolean images. `shape` is 0, 1 or 2, `angle` is anticlockwise, and `x` and `y` run from 0 to 1."""
    shape, scale, angle, x, y = (jnp.asarray(value)[:, None, None] for value in (shape, scale, angle, x, y))
    pixels = jnp.arange(SIZE, dtype=float)
    right, up = pixels[None, None, :] - (15.5 + 32 * x), (15.5 + 32 * y) - pixels[None, :, None]
    cos, sin = (f(angle) * _GRID / (2 * _REACH * scale) for f in (jnp.cos, jnp.sin))
    row, column = (
        jnp.clip(value + _GRID / 2, 0, _GRID - 1).astype(int)
        for value in (cos * up - sin * right, cos * right + sin * up)
    )
    return jnp.asarray(_outlines().ravel()).at[(shape * _GRID + row) * _GRID + column].get(mode="promise_in_bounds")


class Rendered(Module):
    """Every shape, scale and orientation of dSprites, with nothing to download."""

    @property
    def available(self) -> np.ndarray:
        return np.ones((POSITIONS, POSITIONS), bool)

    def draw(self, key: jax.Array, x: Array, y: Array, shift: Array) -> jax.Array:
        """Return a random sprite at each pair of position classes, moved down by `shift` pixels."""
        shape, scale, angle = jax.random.randint(key, (3, len(x)), 0, jnp.array([[3], [6], [40]]))
        scale, angle, x, y, shift = (jnp.asarray(classes, float) for classes in (scale, angle, x, y, shift))
        return render(shape, 0.5 + scale / 10, angle * 2 * np.pi / 39, x / 31, y / 31 + shift / 32)


class Stored(Module):
    """Real sprites, eight pixels to a byte, sorted by position."""

    bits: Array
    counts: Array  # [x, y]

    @classmethod
    def from_images(cls, bits: np.ndarray, positions: np.ndarray) -> Self:
        cells = positions[:, 0] * POSITIONS + positions[:, 1]
        counts = np.bincount(cells, minlength=POSITIONS**2).reshape(POSITIONS, POSITIONS)
        return cls(jnp.asarray(bits[np.argsort(cells, kind="stable")]), jnp.asarray(counts))

    @property
    def available(self) -> np.ndarray:
        return np.asarray(self.counts) > 0

    def draw(self, key: jax.Array, x: Array, y: Array, shift: Array) -> jax.Array:
        starts = self.counts.cumsum().reshape(self.counts.shape) - self.counts
        chosen = starts[x, y] + jax.random.randint(key, x.shape, 0, self.counts[x, y])
        rows = jnp.arange(SIZE)[None, :] - shift[:, None]
        bits = self.bits[chosen[:, None], jnp.clip(rows, 0, SIZE - 1)]
        return (jnp.unpackbits(bits, axis=2) > 0) & ((rows >= 0) & (rows < SIZE))[:, :, None]


def _packed(images: Any, values: Any, path: Path) -> tuple[np.ndarray, np.ndarray]:
    if images.shape[1:] != (SIZE, SIZE) or len(values) != len(images):
        raise ValueError(f"{path} does not hold 64×64 images with a row of latent values for each")
    bits = [np.packbits(images[start : start + 8192] > 0, axis=2) for start in range(0, len(images), 8192)]
    return np.concatenate(bits), np.rint(np.asarray(values)[:, -2:] * (POSITIONS - 1)).astype(int)


def read(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return packed images and their (x, y) position classes, from dSprites' `.npz` or `.hdf5` layout."""
    path = Path(path)
    with path.open("rb") as file:
        signature = file.read(4)
    try:
        if signature == b"\x89HDF":
            with require("h5py", extra="dsprites").File(path) as file:
                return _packed(file["imgs"], file["latents/values"], path)
        if signature.startswith(b"PK"):
            with np.load(path, allow_pickle=False) as file:
                return _packed(file["imgs"], file["latents_values"], path)
    except KeyError as error:
        raise ValueError(f"{path} does not have the layout of dSprites: {error.args[0]}") from error
    raise ValueError(f"{path} is neither an .npz nor an .hdf5 file")


def download(data_dir: str | None = None) -> Path:
    """Return the path of the real data set's file, and download it if it is absent."""
    (path,) = downloads.fetch("dsprites", data_dir)
    return path
