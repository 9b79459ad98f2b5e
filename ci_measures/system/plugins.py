"""Loading a user's code, which is named as "file.py:Name" or "package.module:Name"."""

import hashlib
import importlib
import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ci_measures.core import checks
from ci_measures.system.files import digest

_FILES: set[str] = set()  # of all the users' code that has been run


def is_reference(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def loaded_files() -> list[str]:
    return sorted(_FILES)


def digests(references: Iterable[str]) -> dict[str, str]:
    """Return the digest of each file that the references name."""
    places = (reference.rpartition(":")[0] for reference in references)
    return {place: digest(place) for place in places if place.endswith(".py")}


def load_file(path: str | Path) -> ModuleType:
    """Return a file as a module. It is run again only if it has changed, so that its classes keep their identity."""
    path = Path(path).resolve()
    name = f"{path.stem}_{hashlib.sha256(f'{path}{digest(path)}'.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        _FILES.add(str(path))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        sys.path.append(str(path.parent))  # it may import the files beside it
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.pop()
    return sys.modules[name]


def load(reference: str) -> Any:
    place, _, attribute = reference.rpartition(":")
    module = load_file(place) if place.endswith(".py") else importlib.import_module(place)
    _FILES.add(str(module.__file__))
    checks.one_of(f"name in {place}", attribute, [key for key in vars(module) if not key.startswith("_")])
    return getattr(module, attribute)


def parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


def warn_unused(name: str, fields: Iterable[str]) -> None:
    for field in fields:
        logging.getLogger(__name__).warning("Warning: %s has no effect, because %s does not take it", field, name)


def call(function: Callable[..., Any], offered: Mapping[str, Any], required: Mapping[str, Any]) -> Any:
    """Return the function's result for the `required` keywords, and for those of `offered` that it takes."""
    signature = inspect.signature(function)
    keywords = {**{key: value for key, value in offered.items() if key in signature.parameters}, **required}
    try:
        signature.bind(**keywords)
    except TypeError as error:
        name, given = getattr(function, "__qualname__", function), ", ".join(f"{key}=" for key in keywords)
        more = f" It may also take {', '.join(offered)}." if offered else ""
        raise ValueError(f"cannot call {name}({given}): {error}.{more}") from None
    return function(**keywords)


def instance(reference: str, **required: Any) -> Any:
    """Return the named object, or the result of calling it if it is a class or a function."""
    found = load(reference)
    return call(found, {}, required) if required or inspect.isclass(found) or inspect.isroutine(found) else found


def passed_through_users_code(error: BaseException) -> bool:
    frames = traceback.extract_tb(error.__traceback__)
    return any(frame.filename in _FILES for frame in frames)
