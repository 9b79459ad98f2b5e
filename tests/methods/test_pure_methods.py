"""The published tests, called directly, are pure JAX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import ci_measures as cim
from ci_measures import methods
from ci_measures.kernels import Gaussian

ROWS, NULLS = 220, 60  # enough rows for SplitKci to choose among several splits
KEY = jax.random.key(0)
GIVEN = {"kernel_y": Gaussian(1.0), "ridge": 1e-3, "rank": 16}  # choosing them is slow to compile, so only some do


def simulated(count, columns=1):
    """Independent given Y."""
    y, a, b = np.random.default_rng(0).normal(size=(3, count, ROWS, 1)).astype(np.float32)
    return np.concatenate([np.sin(y) + a, np.cos(y) + a[:, ::-1]], axis=2)[..., :columns], y + b, y


@pytest.mark.parametrize(
    "method",
    [
        methods.SplitKci(rank=16),
        methods.Kci(null="gamma", **GIVEN),
        methods.Circe(**GIVEN),
        methods.Gcm(rank=16),
        methods.Rbpt2(regression_kernel_x=Gaussian(2.0), **GIVEN),
        methods.Hsic(rank=16),
    ],
    ids=lambda method: method.name,
)
def test_vmap_runs_a_batch_of_tests(method):
    """One compilation answers several questions: the first five samples are special, and the others true nulls."""
    x, z, y = simulated(5 + NULLS, columns=2 if method.name == "gcm" else 1)
    x -= np.float32(method.name == "hsic") * np.sin(y)
    x[0] += 2 * (z[0] - y[0])
    x[1], x[2, 0], z[3, 0], y[4, 0] = 1, np.nan, np.inf, np.nan
    keys = jax.random.split(KEY, len(x))
    traced = jax.jit(jax.vmap(method)).trace(keys, x, z, y)
    outcome = jax.device_get(traced.lower().compile()(keys, x, z, y))
    assert outcome.pvalue[0] < 0.01 and outcome.pvalue[1] == 1 and np.isnan(outcome.pvalue[2:5]).all()
    assert (outcome.pvalue[5:] <= 0.05).sum() <= 9 and 0.3 < outcome.pvalue[5:].mean() < 0.75

    single = jax.device_get(method(keys[5], x[5], z[5], y[5]))
    assert single.statistic == pytest.approx(outcome.statistic[5], rel=5e-3, abs=1e-7)
    assert single.pvalue == pytest.approx(outcome.pvalue[5], abs=0.003) and single.test_rows == outcome.test_rows[5]

    assert "callback" not in str(traced.jaxpr)
    program = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "lapack" not in program and "xf64>" not in program
    products = re.findall(r"stablehlo.dot_general.*", program)
    assert products and all("HIGHEST" in product for product in products)


def test_a_direct_call_agrees_with_ci_test_and_has_a_gradient(float64):
    x, z, y = (values[0, :60].astype(float) for values in simulated(1))

    def method(bandwidth):
        kernels = dict.fromkeys(("kernel_x", "kernel_z", "kernel_y"), Gaussian(bandwidth))
        return methods.SplitKci(split=tuple(np.split(np.arange(60), [15, 30])), ridge=0.01, tolerance=0, **kernels)

    low, middle, high = (cim.ci_test(x, z, y, method=method(0.7 + step)).statistic for step in (-1e-3, 0, 1e-3))
    statistic, slope = jax.jit(jax.value_and_grad(lambda bandwidth: method(bandwidth)(KEY, x, z, y).statistic))(0.7)
    assert statistic == pytest.approx(middle, rel=1e-5)
    assert slope == pytest.approx((high - low) / 2e-3, rel=1e-3)


def test_batched_gradients_of_gcm_match_finite_differences(float64):
    x, z, y = (values.astype(float) for values in simulated(8, columns=2))
    method = methods.Gcm(kernel_y=Gaussian(1.0), ridge=0.01, rank=8)
    function = jax.vmap(jax.value_and_grad(lambda t, x, z, y: method(KEY, x + t * z, z, y).statistic), (None, 0, 0, 0))
    low, middle, high = map(jax.jit(lambda t: function(t, x, z, y)), (0.1 - 1e-6, 0.1, 0.1 + 1e-6))
    np.testing.assert_allclose(middle[1], (high[0] - low[0]) / 2e-6, rtol=1e-4)


def test_the_default_test_can_be_called_but_not_traced():
    x, z, y = (values[0] for values in simulated(1))
    assert methods.Auto()(KEY, x, z, y).statistic == pytest.approx(cim.ci_test(x, z, y).statistic, abs=0.15)
    assert methods.Auto()(KEY, x + z, z, y).pvalue < 1e-8
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.eval_shape(methods.Auto(), KEY, x, z, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: methods.Kci()(KEY, x, x), "needs y"),
        (lambda x: methods.Kci()(KEY, x[1:], x, x), "different lengths"),
        (lambda x: methods.Kci()(KEY, x[:5], x[:5], x[:5]), "too few rows"),
        (lambda x: methods.Kci()(KEY, x, x, jnp.full(ROWS, np.nan)), "y has missing"),
        (lambda x: methods.Kci(regressor=Ridge(), rank=4)(KEY, x, x, x), "use ci_test"),
        (lambda x: methods.Kci(regressor=cim.regression.Additive(), rank=4)(KEY, x, x, x), "cannot be traced"),
        (lambda x: methods.Kci(null="wilde"), "did you mean 'wild'"),
        (lambda x: methods.Kci(kernel_x=1.0), "must be a kernel"),
        (lambda x: methods.Kci(regressor=Ridge), "must be an object"),
        (lambda x: methods.Kci(regressor=Ridge(), ridge=0.1), "set it on the regressor"),
        (lambda x: methods.Gcm(draws=5), "draws must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.linspace(0, 1, ROWS))
