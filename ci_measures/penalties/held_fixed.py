"""A guard against differentiating a fitted kernel without redoing its fit."""

import warnings
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.custom_derivatives import SymbolicZero

from ci_measures.features import Fourier, Landmarks

_Tree = TypeVar("_Tree")


class FittedKernelWarning(UserWarning):
    """A gradient was asked of a kernel that a fit depends on."""


def _is_map(node: Any) -> bool:
    return isinstance(node, Landmarks | Fourier)


def _moves(tangents: Any) -> bool:
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def _is_stale(tangent: Landmarks | Fourier) -> bool:
    """A gradient through a fit moves its solution with its kernel, and never moves `error`."""
    solution = tangent.transform if isinstance(tangent, Landmarks) else tangent.frequencies
    return _moves(tangent.error) or (_moves(tangent.kernel) and not _moves(solution))


@jax.custom_jvp
def _guarded(leaves: Any) -> Any:
    return leaves


def _guarded_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    if any(_is_stale(node) for node in jax.tree.leaves(tangents, is_leaf=_is_map) if _is_map(node)):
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
    """Return the tree with its gradient stopped, and a warning, if a kernel would move without its fitted weights."""
    leaves, rest = eqx.partition(fitted, eqx.is_inexact_array)
    return eqx.combine(_guarded(leaves), rest)
