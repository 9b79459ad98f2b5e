"""Imports of the dependencies that are extras."""

import importlib
from types import ModuleType


def require(module: str, *, extra: str) -> ModuleType:
    """Return the imported module, or raise an error that names the extra which provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: install ci-measures with its [{extra}] extra"
        ) from error
