"""Checks on a user's kernel. Without them, an invalid kernel would raise no error and give wrong answers."""

from typing import Any

import jax
import numpy as np

from ci_measures.core.arrays import is_traced, sample_indices, to_host
from ci_measures.core.pytree import is_user_defined, nodes
from ci_measures.kernels.base import Kernel, describe, listed

_ROWS = 48  # enough to show a negative eigenvalue, and next to no work
_ROUND_OFF = 1e-3  # of the largest entry: a kernel may work in float32, and take a square root there


def has_users_kernel(tree: Any) -> bool:
    return any(isinstance(node, Kernel) and is_user_defined(node) for node in nodes(tree))


def _fault(kernel: Kernel, rows: np.ndarray) -> str | None:
    """Return why the function is not a valid kernel on these rows, or None if it is one."""
    gram = kernel(rows)
    if not np.isfinite(gram).all():
        return "its entries are not all finite"
    slack, left, right = _ROUND_OFF * np.abs(gram).max(), slice(1 + len(rows) // 4), slice(len(rows) // 2, None)
    if np.abs(kernel(rows[left], rows[right]) - gram[left, right]).max() > slack:
        return "k(a, b) changes with the other rows. Work out any bandwidth or centre beforehand, and make it a field"
    if np.abs(gram - gram.T).max() > slack:
        return "it is not symmetric"
    if (least := np.linalg.eigvalsh(gram)[0]) < -slack:
        return f"it is not positive semi-definite, as a Gram of {len(rows)} rows has the eigenvalue {least:.3g}"
    return None


def check(kernels: Any, rows: Any = None) -> None:
    """Refuse anything but None, a kernel or a list of them. A user's kernel is also tried on a few untraced `rows`."""
    for kernel in () if kernels is None else listed(kernels):
        if rows is None or not len(rows) or not has_users_kernel(kernel) or is_traced(kernel, rows):
            continue
        try:
            fault = _fault(to_host(kernel), np.asarray(rows)[sample_indices(len(rows), _ROWS)].astype(float))
        except jax.errors.TracerArrayConversionError:  # `gram` closes over a traced value
            continue
        if fault:
            raise ValueError(f"{describe(kernel)} is not a kernel on these rows: {fault}")
