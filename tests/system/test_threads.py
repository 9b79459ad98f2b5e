"""Tasks that run side by side."""

import threading

import pytest
import threadpoolctl

from ci_measures.system import threads

ROWS, LEVELS = 120, 9


@pytest.fixture
def three_cores():
    with threadpoolctl.threadpool_limits(3):
        yield


def test_nested_tasks_keep_their_order_and_raise_their_errors(three_cores):
    used = set()

    def inner(pair):
        used.add(threading.get_ident())
        return pair[0] / pair[1]

    def outer(first):
        return list(threads.concurrently(inner, [(first, first + i) for i in range(40)]))

    before = threadpoolctl.threadpool_info()
    assert list(threads.concurrently(outer, range(1, 6))) == [[i / (i + j) for j in range(40)] for i in range(1, 6)]
    assert len(used) <= 3 and threading.get_ident() not in used
    with pytest.raises(ZeroDivisionError):
        list(threads.concurrently(outer, [1, -20]))
    assert threadpoolctl.threadpool_info() == before
