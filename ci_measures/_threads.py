"""How the host's cores are shared between BLAS and blocks of rows."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import threadpoolctl

_THREADED_ROWS = 4000
_MOST_WORKERS = 8  # each holds a block, and they share the interpreter's lock


@functools.cache
def _pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def blas_threads(rows: int) -> contextlib.AbstractContextManager[Any]:
    """One BLAS thread for small problems, where NumPy's and SciPy's pools would only wait on each other."""
    return _pools().limit(limits=1) if rows < _THREADED_ROWS else contextlib.nullcontext()


def in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """`map`, in order, on the threads that BLAS is allowed: it would leave element-wise work to one core."""
    allowed = min((pool["num_threads"] for pool in _pools().info()), default=os.cpu_count() or 1)
    workers = min(allowed, len(items) // 4, _MOST_WORKERS)
    if workers < 2:
        yield from map(function, items)
        return
    with _pools().limit(limits=1), ThreadPoolExecutor(workers) as executor:
        yield from executor.map(function, items)
