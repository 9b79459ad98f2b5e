"""Pytrees in an `.npz`: the leaves as arrays, and the structure as JSON. Nothing is pickled."""

import json
import os
import zipfile
from typing import Any, BinaryIO, Self

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures._files import replacing
from ci_measures._pytree import CLASSES

FORMAT_VERSION = 1


def _encode(node: Any, arrays: dict[str, Any]) -> Any:
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, tuple) and not hasattr(node, "_asdict"):
        return [_encode(item, arrays) for item in node]
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        name = f"leaf_{len(arrays)}"
        arrays[name] = np.asarray(node)
        return {"array": name}
    if CLASSES.get(type(node).__name__) is not type(node):
        raise ValueError(f"cannot save a {type(node).__name__}: only the library's own kernels can be stored")
    fields = node._asdict() if hasattr(node, "_asdict") else vars(node)
    return {"class": type(node).__name__, "fields": {k: _encode(v, arrays) for k, v in fields.items()}}


def _decode(node: Any, arrays: Any) -> Any:
    if isinstance(node, list):
        return tuple(_decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return jnp.asarray(arrays[node["array"]])
    return CLASSES[node["class"]](**{k: _decode(v, arrays) for k, v in node["fields"].items()})


def write(tree: Any, file: BinaryIO) -> None:
    arrays: dict[str, Any] = {}
    header = json.dumps({"format_version": FORMAT_VERSION, "tree": _encode(tree, arrays)})
    np.savez(file, header=np.array(header), **arrays)


def read(file: BinaryIO, name: object) -> Any:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = json.loads(str(arrays["header"]))
            if header["format_version"] <= FORMAT_VERSION:
                return _decode(header["tree"], arrays)
    except (KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{name} is not a saved penalty or constraint, or is damaged ({error})") from error
    raise ValueError(f"{name} has format version {header['format_version']}: upgrade ci-measures to open it")


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        write(tree, file)


def load(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        return read(file, path)


class Storable:
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` archive at exactly `path`."""
        save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. `Penalty.load` accepts every kind of penalty."""
        loaded = load(path)
        if not isinstance(loaded, cls):
            raise ValueError(f"{path} holds a {type(loaded).__name__}, not a {cls.__name__}")
        return loaded
