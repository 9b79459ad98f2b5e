"""Deciding whether a compiled function may be shared between runs."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from flax import nnx

from ci_measures.core.pytree import is_user_defined, nodes


def _cannot_change(node: Any) -> bool:
    if isinstance(node, eqx.Module | nnx.Module):
        return not is_user_defined(node)  # a user's code may read a global, or an attribute of its class
    return node is None or eqx.is_array_like(node) or isinstance(node, str | tuple | list | dict)


def for_one_run(jitted: Any, *parts: Any) -> Callable[..., Any]:
    """Return `jitted`, an `eqx.filter_jit`, or a newly compiled copy if `parts` hold a user's code or object.

    JAX caches those by identity, so after a change to what they hold it would run a stale trace. Between calls
    of the result, only arrays may differ.
    """
    if all(map(_cannot_change, nodes(parts))):
        return jitted
    compiled = None

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        compiled = compiled or jax.jit(lambda traced: jitted.__wrapped__(*eqx.combine(traced, rest)))
        return compiled(arrays)

    return call
