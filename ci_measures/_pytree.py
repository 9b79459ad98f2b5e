"""Frozen dataclasses that are pytrees."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

_T = TypeVar("_T")

# Saved penalties name their classes by these keys, so a class that is renamed needs an alias.
CLASSES: dict[str, type] = {}


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that is part of the tree's structure: hashable, and never traced."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def pytree(cls: type[_T]) -> type[_T]:
    """Make `cls` a frozen dataclass and a pytree.

    Unlike `jax.tree_util.register_dataclass`, rebuilding skips `__init__`. Constructors can then check
    their arguments, although JAX also rebuilds trees from gradients, axes and placeholders.
    """
    cls = dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    dynamic = [field.name for field in fields if not field.metadata.get("static")]
    fixed = [field.name for field in fields if field.metadata.get("static")]

    def flatten(node: _T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in dynamic]
        return children, tuple(getattr(node, name) for name in fixed)

    def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> _T:
        node = object.__new__(cls)
        vars(node).update(zip(dynamic + fixed, (*children, *structure), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    if cls.__module__.startswith("ci_measures."):
        CLASSES[cls.__name__] = cls
    return cls
