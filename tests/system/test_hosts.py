"""What the library leaves of a process's threads, and asks of its devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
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


@pytest.mark.parametrize("method", ["kci", "splitkci", "hsic"])
def test_too_many_rows_are_refused_before_any_feature_is_made(method, rng, monkeypatch):
    monkeypatch.delattr(cim.methods.published.Published, "_feature_map")
    x, z, y = rng.normal(size=(3, 600_000))
    with pytest.raises(ValueError, match="the limit is 50,000"):
        cim.ci_test(x, z, None if method == "hsic" else y, method=method)


def test_a_direct_call_does_not_reject_functions_of_y(rng):
    def pvalues(noise):
        for seed, (y, shared) in enumerate(rng.normal(size=(8, 2, 300))):
            x, z = np.sin(3 * y) + noise * shared, np.cos(y) + noise * shared
            yield float(cim.methods.Kci()(jax.random.key(seed), x, z, y).pvalue)

    assert min(pvalues(0)) == 1 and np.median([*pvalues(0.2)]) < 0.01
