"""Sharing the host's cores between BLAS and the library's own threads."""

import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import threadpoolctl

_THREADED_ROWS = 4000  # smaller problems run faster on one BLAS thread
_MOST_WORKERS = 8  # each holds a block, and they share the interpreter's lock
_FEWEST_BLOCKS = 8  # with fewer, starting threads costs more than it saves
_OFFERED = 16  # items that are offered to other threads at a time; all their results are held in memory
_REUSED_BYTES = 31 * 2**20  # just below 32 MiB, the most to which glibc raises its mmap threshold
_POOL = contextvars.ContextVar[ThreadPoolExecutor | None]("pool", default=None)  # the pool that this thread belongs to


@functools.cache
def _blas_libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _blas_count() -> int:
    return min((pool.num_threads for pool in _blas_libraries().lib_controllers), default=os.cpu_count() or 1)


class _Limits:
    """The limits on BLAS's threads that are in force.

    The count is process-wide, and `threadpool_limits` would restore a wrong one if two threads left out of order.
    """

    def __init__(self) -> None:
        self.lock, self.counts, self.usual = threading.Lock(), list[int](), list[int]()

    def _apply(self) -> None:
        for pool, usual in zip(_blas_libraries().lib_controllers, self.usual, strict=True):
            pool.set_num_threads(min([usual, *self.counts]))

    @contextlib.contextmanager
    def at_most(self, count: int) -> Iterator[None]:
        with self.lock:
            if not self.counts:
                self.usual = [pool.num_threads for pool in _blas_libraries().lib_controllers]
            self.counts.append(count)
            self._apply()
        try:
            yield
        finally:
            with self.lock:
                self.counts.remove(count)
                self._apply()


_LIMITS = _Limits()


def _cores() -> int:
    """Return how many cores BLAS may otherwise use, since that is how users and sweeps limit a process."""
    with _LIMITS.lock:
        return min(_LIMITS.usual) if _LIMITS.counts and _LIMITS.usual else _blas_count()


@contextlib.contextmanager
def blas_threads(rows: int) -> Iterator[None]:
    """Limit BLAS to one thread for small problems, where NumPy's and SciPy's pools would only wait on each other."""
    # Freeing a large array raises glibc's mmap threshold, so that smaller ones reuse memory and cause no page faults.
    np.empty(_REUSED_BYTES, np.uint8)
    with _LIMITS.at_most(1) if rows < _THREADED_ROWS else contextlib.nullcontext():
        yield


def _nested_map(pool: ThreadPoolExecutor, function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Any]:
    """Yield results from within one of the pool's threads, which itself runs every item that no idle thread takes."""
    for start in range(0, len(items), _OFFERED):
        first, *rest = items[start : start + _OFFERED]
        offers = {index: pool.submit(function, item) for index, item in reversed(list(enumerate(rest)))}
        yield function(first)
        own = {index: function(item) for index, item in enumerate(rest) if offers[index].cancel()}
        yield from (own[index] if index in own else offers[index].result() for index in range(len(rest)))


def in_threads(function: Callable[[Any], Any], items: Sequence[Any], fewest: int = _FEWEST_BLOCKS) -> Iterator[Any]:
    """Yield `function` of each item in order, on several threads if there are at least `fewest` items.

    BLAS's threads would leave element-wise work to one core. Nested calls share the same threads, so that a slow item
    gets the cores that the others have freed.
    """
    workers = min(_cores(), _MOST_WORKERS)
    if len(items) >= fewest and (pool := _POOL.get()):
        yield from _nested_map(pool, function, items)
    elif len(items) >= fewest and workers > 1:
        share = max(_blas_count() // min(workers, len(items)), 1)
        executor: ThreadPoolExecutor = ThreadPoolExecutor(workers, initializer=lambda: _POOL.set(executor))
        with _LIMITS.at_most(share), executor:
            yield from executor.map(function, items)
    else:
        yield from map(function, items)


def concurrently(function: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    """Return `in_threads` for tasks that take so long that even two are worth starting threads for."""
    return in_threads(function, tasks, fewest=2)
