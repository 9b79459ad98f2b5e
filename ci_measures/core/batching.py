"""A `vmap` rule that runs the elements one after another on a CPU.

On a CPU, batching evicts each element from the cache, and makes a while loop wait for the slowest element. Worse,
two batched LAPACK calls can deadlock, each holding a thread that the other needs (jaxlib 0.10 on two cores).
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.custom_batching import custom_vmap

from ci_measures.core.arrays import Array, stop_gradient


def _with_vmap_rule(function: Callable[[list[Array]], list[Array]]) -> Callable[[list[Array]], list[Array]]:
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(size: int, is_batched: list[list[bool]], arrays: list[Array]) -> tuple[list[Array], list[bool]]:
        batched, shared = eqx.partition(arrays, is_batched[0])
        results = jax.lax.platform_dependent(
            batched,
            cpu=functools.partial(jax.lax.map, lambda element: wrapped(eqx.combine(element, shared))),
            default=jax.vmap(lambda element: function(eqx.combine(element, shared))),
        )
        return results, [True] * len(results)

    return wrapped


def sequential_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with a `vmap` rule that loops on a CPU and batches elsewhere. It has no reverse mode."""

    def call(*arguments: Any) -> Any:
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        traced, shapes = jax.make_jaxpr(lambda a: function(*eqx.combine(a, rest)), return_shape=True)(arrays)
        # Constants become arguments, because `cond` may batch them, and `custom_vmap` refuses batched constants.
        jaxpr, count = traced.jaxpr, len(traced.consts)
        flat = _with_vmap_rule(lambda values: jax.core.eval_jaxpr(jaxpr, values[:count], *values[count:]))
        return jax.tree.unflatten(jax.tree.structure(shapes), flat([*traced.consts, *jax.tree.leaves(arrays)]))

    return call


@eqx.filter_jit
def call_compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` under `jit` and `sequential_on_cpu`. Under `grad`, it is batched as usual."""

    @eqx.filter_custom_jvp
    def call(arguments: Any) -> Any:
        return sequential_on_cpu(function)(*arguments)

    @call.def_jvp
    def _(primals: Any, tangents: Any) -> Any:
        return eqx.filter_jvp(function, *primals, *tangents)

    return call(arguments)


_eigh = jax.jit(sequential_on_cpu(jax.numpy.linalg.eigh))
_qr_triangle = jax.jit(sequential_on_cpu(functools.partial(jax.numpy.linalg.qr, mode="r")))


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return ascending eigenvalues and their vectors, with no gradient, since that is NaN at repeated eigenvalues."""
    if isinstance(matrix, np.ndarray):
        return np.linalg.eigh(matrix)
    return _eigh(stop_gradient(matrix))


def qr_triangle(matrix: Array) -> Array:
    """Return the R of a QR decomposition, for which RᵀR = matrixᵀ · matrix. There is no gradient."""
    if isinstance(matrix, np.ndarray):
        return np.linalg.qr(matrix, mode="r")
    return _qr_triangle(stop_gradient(matrix))
