"""Config files and `--config.field=value` overrides, with one clear line for each mistake."""

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, FieldReference

from ci_measures.core import checks
from ci_measures.system import plugins

_OPEN_SECTION = ".kwargs."  # the only places where new fields may be added
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def is_open(field: str) -> bool:
    """Return whether the field lies in a `kwargs` section, to which any name may be added."""
    return _OPEN_SECTION in field


def flatten(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted field name with its value. Within `kwargs`, an empty dict is a value too."""
    for key, value in config.items():
        if not isinstance(key, str) or (is_open(prefix) and "." in key):
            raise ValueError(f"{prefix}{key}: the keys of a config must be text without dots, got {key!r}")
        if isinstance(value, Mapping | ConfigDict) and (len(value) or not is_open(prefix)):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def literal(text: str) -> Any:
    """Return a Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def untyped(value: Any) -> Any:
    """Return what a flag's text stands for in a field of `kwargs`, which has no declared type."""
    if not isinstance(value, str):
        return value
    return value == "true" if value in ("true", "false") else literal(value)


def converted(value: Any, kind: type) -> Any:
    """Return text or a Python object as a value of the type `kind`. None stays None."""
    original = value
    if isinstance(value, str) and kind is tuple:
        value = literal(value) if value[:1] in ("(", "[") else [part.strip() for part in value.split(",") if part]
    elif isinstance(value, str) and kind is not str:
        value = _BOOLEANS.get(value.lower(), value) if kind is bool else literal(value)
    if value is None:
        return None
    if kind is tuple:
        return tuple(value) if isinstance(value, list | tuple) else (value,)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and (kind is float or (kind is int and float(value).is_integer())):
        return kind(value)
    if type(value) is not kind:
        wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "text")
        raise ValueError(f"must be {wanted}, got {original!r}")
    return value


def check_fields(config: ConfigDict, fields: Iterable[str]) -> None:
    known = dict(flatten(config))
    for field in fields:
        if field == "regularizer.normalized":
            raise ValueError(f"there is no {field}: set regularizer.name to plain_circe or normalized_circe")
        if field not in known and not (is_open(field) and "kwargs" in config.get(field.partition(".")[0], ())):
            same_name = [other for other in known if other.rpartition(".")[2] == field.rpartition(".")[2]]
            raise checks.unknown("config field", field, same_name or known)


def _add(config: ConfigDict, field: str, value: Any) -> None:
    *sections, name = field.split(".")
    with config.unlocked(), config.ignore_type():
        for section in sections:
            if section not in config:
                config[section] = ConfigDict()
            config = config[section]
        config[name] = value


def updated(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Return a copy of `config` with some dotted fields changed."""
    check_fields(config, changes)
    result = copy.deepcopy(config)
    for field, value in changes.items():
        if is_open(field):
            _add(result, field, value)
            continue
        section, _, name = field.rpartition(".")
        parent = result[section] if section else result
        try:
            value = converted(value, parent.get_type(name))
        except ValueError as error:
            raise ValueError(f"{field} {error}") from None
        is_placeholder = isinstance(dict(parent.items(preserve_field_references=True))[name], FieldReference)
        if value is None and config[field] is not None and not is_placeholder:
            raise ValueError(f"{field} must not be None")
        parent[name] = value
    return result


def load_file(name: str) -> tuple[ConfigDict, dict[str, Any]]:
    """Return the config of "file.py" or "file.py:variant", and the file's other names."""
    path, _, variant = name.rpartition(":") if ".py:" in name else (name, "", "")
    if not Path(path).is_file():
        raise ValueError(f"there is no config file {path}")
    names = vars(plugins.load_file(path))
    if "get_config" not in names:
        raise ValueError(f"{path} does not define get_config()")
    if variant and not plugins.parameters(names["get_config"]):
        raise ValueError(f"{path} has no variants: its get_config() takes no argument")
    config = names["get_config"](*[variant] if variant else [])
    dict(flatten(config))  # names a bad key, where ConfigDict would raise a TypeError
    return ConfigDict(config), names
