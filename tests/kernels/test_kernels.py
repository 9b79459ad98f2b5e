import jax
import jax.numpy as jnp
import numpy as np
import pytest
from example_kernels import ALL, RADIAL
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

from ci_measures import kernels as k


def matern(nu):
    return lambda d: 2 ** (1 - nu) / gamma(nu) * (np.sqrt(2 * nu) * d) ** nu * kv(nu, np.sqrt(2 * nu) * d)


@pytest.mark.parametrize("columns", [2, 12])
@pytest.mark.parametrize(
    ("kernel", "profile"),
    list(
        zip(
            RADIAL,
            [
                lambda d: np.exp(-(d**2) / 2),
                lambda d: np.exp(-d),
                matern(1.5),
                matern(2.5),
                lambda d: (1 + d**2) ** -0.5,
            ],
            strict=True,
        )
    ),
)
def test_radial_kernels_match_their_formulas(kernel, profile, columns, rng):
    a, b = rng.normal(size=(2, 9, columns)) / np.sqrt(columns)
    expected = profile(cdist(a, b) / 0.7)
    np.testing.assert_allclose(kernel(a, b), expected, atol=1e-12)
    np.testing.assert_allclose(jax.jit(lambda kernel: kernel(jnp.array(a), b))(kernel), expected, atol=1e-5)


def test_compositions_and_bandwidths_per_column_match_their_formulas(rng):
    a = rng.normal(size=(6, 3))
    kernel = k.Gaussian([1, 2]).on([0, 2]) * k.Polynomial(2, 0.5) + 3 * k.Linear().on(1)
    scaled = a[:, [0, 2]] / [1, 2]
    expected = np.exp(-cdist(scaled, scaled, "sqeuclidean") / 2) * (0.5 + a @ a.T) ** 2 + 3 * np.outer(a[:, 1], a[:, 1])
    np.testing.assert_allclose(kernel(a), expected)


@pytest.mark.parametrize("kernel", ALL)
def test_grams_are_positive_with_the_stated_diagonal(kernel, rng):
    a = rng.normal(size=(30, 2)).round(0)
    assert np.linalg.eigvalsh(kernel(a)).min() > -1e-9
    np.testing.assert_allclose(kernel.diagonal(a), np.diag(kernel(a)))


@pytest.mark.parametrize("columns", [2, 12])
@pytest.mark.parametrize("kernel", ALL)
def test_gradients_are_finite_at_duplicate_rows(kernel, columns):
    gradients = jax.grad(lambda kernel, a: kernel(a).sum(), argnums=(0, 1))(kernel, jnp.ones((4, columns)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_many_columns_survive_an_offset_in_single_precision(rng):
    a = (rng.normal(size=(20, 16)) + 1000).astype(np.float32)
    np.testing.assert_allclose(k.Gaussian(4.0)(jnp.array(a)), k.Gaussian(4.0)(a.astype(float)), atol=1e-4)


def test_default_bandwidth_survives_ties_units_and_outliers(rng):
    values = np.column_stack([rng.normal(size=500), rng.random(500) < 0.02, np.ones(500)])
    bandwidth = k.default_bandwidth(values)
    assert (bandwidth > 0).all()
    np.testing.assert_allclose(k.default_bandwidth(values * 1e-9 + 1e-6)[:2], bandwidth[:2] * 1e-9, rtol=1e-6)
    values[0, 0] = 1e12
    np.testing.assert_allclose(k.default_bandwidth(values), bandwidth, rtol=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: k.Gaussian(0.0), "bandwidth must be positive"),
        (lambda: k.Gaussian([1, np.nan]), "bandwidth must be positive"),
        (lambda: k.Matern(nu=2), "nu"),
        (lambda: k.Gaussian([1, 2])(np.ones((3, 3))), "2 bandwidths but the data has 3"),
        (lambda: k.Linear().on(5)(jnp.ones((3, 3))), "reads columns"),
    ],
)
def test_bad_kernels_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
