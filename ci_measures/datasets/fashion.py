"""Tinted Fashion-MNIST: tell clothes apart, although their colour usually gives the class away.

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, 2017), under the MIT licence.
"""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ci_measures.datasets import downloads
from ci_measures.datasets.batch import Batch

CLASSES = 10
FILES = tuple(f"{part}-{kind}-ubyte.gz" for part in ("t10k", "train") for kind in ("images-idx3", "labels-idx1"))
_SIDE = 14  # pixels: half the original, so that a run takes seconds
_HUE_NOISE = 0.03  # of the colour circle


class Photographs(NamedTuple):
    images: np.ndarray  # (rows, 14, 14), from 0 to 1
    labels: np.ndarray


def _read_idx(path: Path, item: tuple[int, ...]) -> np.ndarray:
    """Return the array in an IDX file, which holds a four-byte mark, each axis's length, and a byte for each value."""
    try:
        data = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(data, ">u4", 1 + len(item), offset=4).tolist()
        values = np.frombuffer(data, np.uint8, offset=8 + 4 * len(item))
    except (gzip.BadGzipFile, EOFError, ValueError, zlib.error) as error:
        raise ValueError(f"{path} is not a gzipped IDX file, or is damaged ({error})") from error
    if tuple(shape[1:]) != item or len(values) != math.prod(shape):
        raise ValueError(f"{path} does not hold whole items of shape {item}, as Fashion-MNIST's file does")
    return values.reshape(shape)


def _photographs(image_path: Path, label_path: Path) -> Photographs:
    images, labels = _read_idx(image_path, (2 * _SIDE, 2 * _SIDE)), _read_idx(label_path, ())
    if len(images) != len(labels) or labels.max(initial=0) >= CLASSES:
        raise ValueError(f"{label_path} does not give one of {CLASSES} classes to each image of {image_path}")
    return Photographs(images.reshape(-1, _SIDE, 2, _SIDE, 2).mean(axis=(2, 4), dtype=np.float32) / 255, labels)


def read(folder: str, data_dir: str) -> tuple[Photographs, Photographs]:
    """Return the training and the test photographs, from the `FILES` in `folder` or else from tensorflow-datasets."""
    paths = [Path(folder, name) for name in FILES] if folder else downloads.fetch("fashion_mnist", data_dir)
    return _photographs(*paths[2:]), _photographs(*paths[:2])


def tinted(photographs: Photographs, shortcut: float, rng: np.random.Generator) -> Batch:
    """Return the images, each multiplied by a hue that is near class / 10 with probability `shortcut`, or uniform.

    Z is the hue's cosine and sine.
    """
    images, labels = photographs
    typical = labels / CLASSES + _HUE_NOISE * rng.normal(size=len(labels))
    hue = np.where(rng.random(len(labels)) < shortcut, typical, rng.random(len(labels)))[:, None] % 1
    colour = np.clip(np.abs((6 * hue + [0, 4, 2]) % 6 - 3) - 1, 0, 1).astype(np.float32)
    z = np.hstack([np.cos(2 * np.pi * hue), np.sin(2 * np.pi * hue)]).astype(np.float32)
    target = labels[:, None].astype(np.int32)
    return Batch(images[..., None] * colour[:, None, None], target, z, target.astype(np.float32))
