"""With a static rank, fitting a penalty is a pure function."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.kernels import Gaussian
from ci_measures.penalties.held_fixed import FittedKernelWarning

FITTED = [cim.Circe, cim.NormalizedCirce, cim.Gcm, cim.Hscic]
Y, NOISE, OTHER = np.random.default_rng(0).normal(size=(3, 160, 1))
Z = np.sin(2 * Y) + NOISE
X = Y + NOISE + OTHER
FIT, BATCH = slice(120), slice(120, None)


def value(cls, bandwidth, ridge, z=Z, y=Y, **options):
    """The penalty of one batch, after a fit to the other rows."""
    kernels = {"kernel_y": Gaussian(bandwidth)} | ({} if cls is cim.Gcm else {"kernel_z": Gaussian(1.5 * bandwidth)})
    return cls.fit(z=z[FIT], y=y[FIT], ridge=ridge, **kernels, **options)(X[BATCH], z=z[BATCH], y=y[BATCH])


@pytest.mark.parametrize("cls", FITTED)
@pytest.mark.filterwarnings("error")
def test_the_gradient_through_a_fit_matches_finite_differences(cls, float64):
    def along(steps):
        return value(cls, 0.8 + steps[0], 0.01 * jnp.exp(steps[1]), Z + steps[2] * OTHER, Y + steps[3] * OTHER, rank=8)

    function = jax.jit(jax.value_and_grad(along))
    slopes = [(function(step)[0] - function(-step)[0]) / 2e-6 for step in 1e-6 * np.eye(4)]
    assert np.abs(slopes).min() > 1e-5
    np.testing.assert_allclose(function(np.zeros(4))[1], slopes, rtol=1e-4)


@pytest.mark.parametrize("cls", FITTED)
def test_batched_fits_in_float32_agree_with_the_host_and_survive_tiny_ridges(cls):
    bandwidths, ridges = np.array([0.8, 1.5, 0.8, 30], np.float32), np.array([1e-2, 1e-3, 1e-9, 1e-30], np.float32)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(lambda *both: value(cls, *both, rank=24), (0, 1))))(
        bandwidths, ridges
    )
    assert values.dtype == np.float32 and np.isfinite([values, *gradients]).all()
    assert values[0] == pytest.approx(float(jax.jit(lambda: value(cls, 0.8, 1e-2))()), rel=5e-3)
    assert 0.2 < values[2] / values[0] < 5


def test_a_pure_fit_makes_the_hosts_choices_and_shows_missing_values():
    def fitted(z, y):
        penalty = cim.Circe.fit(z=z, y=y, rank=32)
        return penalty(X, z=Z, y=Y), penalty.embedding.kernel.bandwidth, penalty.embedding.ridge

    host, with_gap = cim.Circe.fit(z=Z, y=Y), np.vstack([[np.nan], Z[1:]])
    found, *broken = np.column_stack(jax.jit(jax.vmap(fitted))(np.stack([Z, with_gap, Z]), np.stack([Y, Y, with_gap])))
    expected = jax.jit(lambda: host(X, z=Z, y=Y))(), host.embedding.kernel.bandwidth[0], host.embedding.ridge
    np.testing.assert_allclose(found, expected, rtol=5e-3)
    assert np.isnan(np.array(broken)[:, 0]).all()


@pytest.mark.parametrize("options", [{}, {"random_features": 16}])
def test_differentiating_a_fitted_kernel_warns_and_gives_zero(options):
    penalty = cim.Circe.fit(z=Z, y=Y, kernel_x=Gaussian(1.0), kernel_y=Gaussian(1.0), ridge=0.01, **options)
    with pytest.warns(FittedKernelWarning, match="rank="):
        gradient = jax.jit(jax.grad(lambda penalty: penalty(X, z=Z, y=Y)))(penalty)
    assert not any(leaf.any() for leaf in jax.tree.leaves((gradient.embedding, gradient.z_features)))
    assert gradient.kernel_x.bandwidth != 0


@pytest.mark.parametrize("cls", FITTED)
def test_only_a_gradient_of_the_fit_warns(cls):
    penalty, rows = cls.fit(z=Z, y=Y), np.tile(X, (4, 1))  # enough for a batch's regression to use the fitted factor

    def trace(argument):
        jax.eval_shape(jax.grad(lambda p, rows: p(rows, z=rows, y=rows), argument), penalty, rows)

    with warnings.catch_warnings(action="error"):
        trace(1)
    with pytest.warns(FittedKernelWarning):
        trace(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: cim.Circe.fit(z=Z, y=Y, kernel_y=Gaussian(t)), "give a static rank="),
        (lambda t: cim.Gcm.fit(z=Z, y=Y, ridge=t), "give a static rank="),
        (lambda t: cim.Circe.fit(z=t * Z, y=Y, rank=0), "rank must be"),
        (lambda t: cim.Circe.fit(z=t * Z, y=Y, rank=8, random_features=8), "leave out rank"),
        (lambda t: cim.Circe.fit(z=Z, y=(t * Y).astype(int), rank=8), "y_labels"),
        (lambda t: cim.Gcm.fit(z=t * Z > 0, y=Y, rank=8), "indicators"),
        (lambda t: cim.CirceConstraint.fit(z=t * Z, y=Y), "outside jit"),
    ],
)
def test_what_cannot_be_traced_says_so(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call, 1.0)
