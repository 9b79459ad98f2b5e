"""What the library leaves of a process's threads, and asks of its devices."""

import jax
import jax.numpy as jnp
import threadpoolctl

import ci_measures as cim
from ci_measures.core import arrays
from ci_measures.system import threads


def test_blas_gets_its_threads_back_whichever_test_ends_first():
    with threadpoolctl.threadpool_limits(2, "blas"):
        first, second = threads.blas_threads(100), threads.blas_threads(100)
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads._blas_count() == 1 and threads._cores() == 2
        second.__exit__(None, None, None)
        assert threads._blas_count() == 2


def test_host_work_needs_no_cpu_back_end(monkeypatch):
    for platforms, device in (("cuda", None), ("cuda,cpu", "cpu"), (None, "cpu")):
        monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
        with arrays.on_host():
            assert jax.config.jax_default_device == device


def test_a_users_kernel_multiplies_at_full_precision():
    class Dot(cim.kernels.Kernel):
        def gram(self, a, b):
            return a @ b.T

    for function in (Dot(), Dot().diagonal, jax.grad(lambda a: (2 * Dot())(a).sum())):
        program = str(jax.make_jaxpr(function)(jnp.ones((3, 2))))
        assert program.count("dot_general") == program.count("precision=(Precision.HIGHEST") > 0
