"""Saves pytrees in `.npz` files, with the leaves as arrays and the structure as JSON. Nothing is pickled."""

import dataclasses
import json
import os
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core.arrays import is_key
from ci_measures.core.pytree import Module
from ci_measures.system.files import replacing

FORMAT_VERSION = 2

RECORDS: dict[str, Any] = {}  # the library's named tuples that may be saved, by name
_Build = Callable[[str, dict[str, Any]], Any]  # from the name of one of the library's classes, and its fields


def migrations() -> Any:
    """Return the module of migrations. It lies above this layer and loads pandas, so only earlier files import it."""
    from ci_measures.records import migrations

    return migrations


class Unsavable(ValueError):
    """A tree holds something that only pickling could store."""


class _NotDefined(Exception):
    """A file names a user's class that this process has not met."""


def _origin(cls: type) -> str | None:
    """Return the file name of a user's class. It is None for the library's classes, so that they can be moved."""
    if cls.__module__.startswith("ci_measures."):
        return None
    return Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or cls.__module__).name


def _subclasses(base: type) -> Iterator[type]:
    subclasses: list[type] = base.__subclasses__()
    for cls in subclasses:
        yield cls
        yield from _subclasses(cls)


def _find(name: str, origin: str | None, fields: dict[str, Any]) -> type:
    """Return the class from among those already defined. Importing the module that a file names would run its code."""
    found = [
        cls
        for cls in _subclasses(eqx.Module)
        if cls.__name__ == name
        and (_origin(cls) is None) == (origin is None)
        and fields.keys() <= {field.name for field in dataclasses.fields(cls)}
    ]
    if not found:
        raise KeyError(name) if origin is None else _NotDefined(f"{name}({', '.join(fields)}), from {origin}")
    return max(reversed(found), key=lambda cls: _origin(cls) == origin)


def _encode(node: Any, arrays: dict[str, Any]) -> Any:
    """Return the tree as JSON values. Its arrays are added to `arrays`, and the JSON refers to them by name."""
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        name = f"leaf_{len(arrays)}"
        if is_key(node):
            arrays[name] = np.asarray(jax.random.key_data(node))
            return {"key": name, "generator": str(jax.random.key_impl(node))}
        array = arrays[name] = np.asarray(node)
        if array.dtype.type.__module__ == "numpy":
            return {"array": name}
        arrays[name] = array.view(f"V{array.itemsize}")  # an `.npz` cannot name bfloat16 and its like
        return {"array": name, "dtype": array.dtype.name}
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if type(node) in (tuple, list):
        items = [_encode(item, arrays) for item in node]
        return items if isinstance(node, tuple) else {"list": items}
    if type(node) is dict and all(isinstance(key, str) for key in node):
        return {"dict": {key: _encode(value, arrays) for key, value in node.items()}}
    cls = type(node)
    if not isinstance(node, eqx.Module) and RECORDS.get(cls.__name__) is not cls:
        raise Unsavable(
            f"cannot save a {cls.__name__}: nothing is pickled, so a field must be an array, a number, text, "
            "a ci_measures.Module, or a tuple, list or dict of those"
        )
    fields = vars(node) if isinstance(node, eqx.Module) else node._asdict()
    record = {"class": cls.__name__, "fields": {key: _encode(value, arrays) for key, value in fields.items()}}
    return record if _origin(cls) is None else {**record, "origin": _origin(cls)}


def instance(name: str, fields: dict[str, Any], origin: str | None = None) -> Any:
    """Return an object of the named class. A field that the file lacks keeps its default."""
    if origin is None and name in RECORDS:
        return RECORDS[name](**fields)
    # This skips `__init__`, as JAX does when it rebuilds a pytree, since its arguments need not be the fields.
    module: Any = object.__new__(_find(name, origin, fields))
    vars(module).update(
        {f.name: fields[f.name] if f.name in fields else getattr(module, f.name) for f in dataclasses.fields(module)}
    )
    return module


def _decode(node: Any, arrays: Any, build: _Build) -> Any:
    """Return the tree that `_encode` turned into these JSON values and arrays."""
    if isinstance(node, list):
        return tuple(_decode(item, arrays, build) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        array = arrays[node["array"]]
        return jnp.asarray(array.view(node.get("dtype", array.dtype)))
    if "key" in node:
        return jax.random.wrap_key_data(arrays[node["key"]], impl=node["generator"])
    if "list" in node:
        return list(_decode(node["list"], arrays, build))
    if "dict" in node:
        return {key: _decode(value, arrays, build) for key, value in node["dict"].items()}
    fields = {key: _decode(value, arrays, build) for key, value in node["fields"].items()}
    return instance(node["class"], fields, node["origin"]) if "origin" in node else build(node["class"], fields)


def write(tree: Any, file: BinaryIO) -> None:
    arrays: dict[str, Any] = {}
    header = json.dumps({"format_version": FORMAT_VERSION, "tree": _encode(tree, arrays)})
    np.savez(file, header=np.array(header), **arrays)


def read(file: BinaryIO, name: object) -> Any:
    try:
        with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            header = json.loads(str(arrays["header"]))
            if (version := header["format_version"]) <= FORMAT_VERSION:
                return _decode(header["tree"], arrays, instance if version == FORMAT_VERSION else migrations().instance)
    except _NotDefined as error:
        raise ValueError(f"{name} holds a {error}: import or define that class before loading") from None
    except (AttributeError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"{name} is not a saved penalty or constraint, or is damaged ({error})") from error
    raise ValueError(f"{name} has format version {version}: upgrade ci-measures to open it")


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        write(tree, file)


def load(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        return read(file, path)


class Storable(Module):
    """A module that can be saved and loaded."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an `.npz` archive.

        Args:
          path: the exact name of the file.
        """
        save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return what `save` wrote. `Penalty.load` accepts every kind of penalty.

        Args:
          path: the file. Any of your own classes that it holds must already be imported.
        """
        loaded = load(path)
        if not isinstance(loaded, cls):
            raise ValueError(f"{path} holds a {type(loaded).__name__}, not a {cls.__name__}")
        return loaded
