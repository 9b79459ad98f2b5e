"""The base of the library's pytrees, and of those that users add."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx


class Module(eqx.Module):
    """An Equinox module: a frozen dataclass that is a pytree, whose fields are declared as annotations.

    A module compares by identity, so that `jax.jit` accepts it as a function although it holds arrays.
    """

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


def nodes(tree: Any) -> Iterator[Any]:
    """Yield a tree and every object within it, including those in static fields."""
    yield tree
    held = vars(tree) if isinstance(tree, eqx.Module) else tree
    for child in held.values() if isinstance(held, dict) else held if isinstance(held, tuple | list) else ():
        yield from nodes(child)


def is_user_defined(value: object) -> bool:
    """Return whether the value's class is defined outside the library."""
    return not type(value).__module__.startswith("ci_measures.")
