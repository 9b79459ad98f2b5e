"""Marks the rules for reading and splitting data that have changed, so that a stored run can keep the earlier ones."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

Rules = Mapping[Callable[..., Any], Callable[..., Any]]  # from a revised function to its earlier version
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_EARLIER = contextvars.ContextVar[Rules]("earlier_rules")


def revised(rule: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Return the function in a form that `reverted` can replace. Its earlier version is in `records/migrations.py`."""

    @functools.wraps(rule)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        return _EARLIER.get({}).get(call, rule)(*arguments, **keywords)

    return call


@contextlib.contextmanager
def reverted(rules: Rules) -> Iterator[None]:
    """Use earlier versions in this thread. A context is needed, since a user's own task calls `make_task` itself."""
    token = _EARLIER.set(rules)
    try:
        yield
    finally:
        _EARLIER.reset(token)
