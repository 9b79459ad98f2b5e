"""Stops, with a warning, a gradient that would move a fitted kernel but not the weights that were solved for it."""

import warnings
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.custom_derivatives import SymbolicZero

from ci_measures.features import Fourier, Landmarks

_Tree = TypeVar("_Tree")


class FittedKernelWarning(UserWarning):
    """The caller differentiated a fitted penalty's kernel, whose regression would need a new fit."""


def _is_feature_map(node: Any) -> bool:
    return isinstance(node, Landmarks | Fourier)


def _has_tangent(tangents: Any) -> bool:
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def _is_stale(tangent: Landmarks | Fourier) -> bool:
    """Return whether a fitted feature map is itself being differentiated, as opposed to the call that fitted it.

    A gradient through `fit` reaches the solution whenever it reaches the kernel, and never reaches `error`.
    """
    solution = tangent.transform if isinstance(tangent, Landmarks) else tangent.frequencies
    return _has_tangent(tangent.error) or (_has_tangent(tangent.kernel) and not _has_tangent(solution))


@jax.custom_jvp
def _guarded(leaves: Any) -> Any:
    return leaves


def _guarded_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    if any(_is_stale(node) for node in jax.tree.leaves(tangents, is_leaf=_is_feature_map) if _is_feature_map(node)):
        warnings.warn(
            "A fitted penalty's regression, and the kernels that it was fitted with, are held fixed: their gradient "
            "is 0. To differentiate a bandwidth or the ridge, call fit(..., rank=...) inside the function.",
            FittedKernelWarning,
            stacklevel=1,
        )
        tangents = jax.tree.map(lambda leaf: SymbolicZero(jax.typeof(leaf).to_tangent_aval()), primals)
    return primals[0], tangents[0]


_guarded.defjvp(_guarded_jvp, symbolic_zeros=True)


def held_fixed(fitted: _Tree) -> _Tree:
    """Return the same tree. If a fitted kernel in it is differentiated, its whole gradient is 0, with a warning."""
    leaves, rest = eqx.partition(fitted, eqx.is_inexact_array)
    return eqx.combine(_guarded(leaves), rest)
