"""Config files and `--config.field=value` overrides, with one clear line for each mistake."""

import ast
import copy
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ci_measures import _checks

OPEN_SECTION = "model.kwargs."  # the one place where new fields may be added
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted field name with its value."""
    for key, value in config.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _converted(field: str, value: Any, kind: type, optional: bool) -> Any:
    original = value
    if isinstance(value, str) and kind is tuple:
        value = literal(value) if value[:1] in ("(", "[") else [part.strip() for part in value.split(",") if part]
    elif isinstance(value, str) and kind is not str:
        value = _BOOLEANS.get(value.lower(), value) if kind is bool else literal(value)
    if value is None and optional:
        return None
    if kind is tuple:
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and (kind is float or (kind is int and float(value).is_integer())):
        return kind(value)
    if type(value) is not kind:
        wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
        raise ValueError(f"{field} must be {wanted}, got {original!r}")
    return value


def updated(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with some dotted fields changed."""
    result, known = copy.deepcopy(config), dict(flatten(config))
    for field, value in changes.items():
        section, _, name = field.rpartition(".")
        if field.startswith(OPEN_SECTION):
            with result.unlocked(), result.ignore_type():
                result.model.kwargs[name] = literal(value) if isinstance(value, str) else value
            continue
        if field not in known:
            same_name = [other for other in known if other.rpartition(".")[2] == name]
            raise _checks.unknown("config field", field, same_name or known)
        parent = result[section] if section else result
        parent[name] = _converted(field, value, parent.get_type(name), known[field] is None)
    return result


def load_file(name: str) -> tuple[ConfigDict, dict[str, Any]]:
    """The config of "file.py" or "file.py:variant", and the file's other names."""
    path, _, variant = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not Path(path).is_file():
        raise ValueError(f"there is no config file {path}")
    try:
        names = runpy.run_path(path)
        if "get_config" not in names:
            raise ValueError(f"{path} does not define get_config()")
        return ConfigDict(names["get_config"](*[variant] * bool(variant))), names
    except (AttributeError, KeyError, NameError, SyntaxError, TypeError) as error:
        raise ValueError(f"{path}: {type(error).__name__}: {error}") from error
