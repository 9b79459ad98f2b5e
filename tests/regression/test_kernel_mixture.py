import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from ci_measures.regression import KernelMixture, LeaveOneOut
from ci_measures.regression.mixture import likelihood


def test_newtons_method_maximises_the_marginal_likelihood(rng):
    features = rng.normal(size=(2, 80, 10))
    grams, noise = features @ features.mT / 10, np.eye(80)
    targets = features[0] @ rng.normal(size=(10, 2)) + features[1] @ rng.normal(size=(10, 2)) / 4
    targets += rng.normal(size=(80, 2))

    def deviance(logs):
        covariance = noise + np.tensordot(np.exp(logs), grams, 1)
        return np.linalg.slogdet(covariance)[1] + 80 * np.log(np.vdot(targets, np.linalg.solve(covariance, targets)))

    weights = np.ones(2)
    for _ in range(12):
        weights = likelihood.newton_step(grams, weights, likelihood.precision(grams, weights, noise), targets, 80)
    np.testing.assert_allclose(weights, np.exp(scipy.optimize.minimize(deviance, np.zeros(2)).x), rtol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: np.cos(y[:4].sum(axis=0)),
        lambda y: np.where(y[0] > 0, 2 * (y[1] > 0), -1.0),
        lambda y: np.where(y[5] == 1, np.sin(2 * y[0]), y[5] / 2),
    ],
    ids=["projection", "tree", "curve in one class"],
)
def test_it_follows_what_one_kernel_cannot(function, rng):
    y = np.column_stack([rng.normal(size=(800, 5)), rng.integers(3, size=800)])
    truth, labels = function(y.T)[:, None], [False] * 5 + [True]
    targets = truth[:300] + 0.2 * rng.normal(size=(300, 1))
    mixture, single = (regressor.fit(y[:300], targets, labels=labels) for regressor in (KernelMixture(), LeaveOneOut()))
    assert ((mixture(y) - truth)[300:] ** 2).mean() < 0.6 * ((single(y) - truth)[300:] ** 2).mean()


def test_classes_alone_and_constant_targets_are_fitted(rng):
    y = rng.integers(3, size=(90, 1)).astype(float)
    np.testing.assert_allclose(KernelMixture().fit(y, y**2, labels=True)(y), y**2, atol=0.01)
    np.testing.assert_allclose(KernelMixture().fit(rng.normal(size=(90, 2)), np.ones(90))(np.zeros((1, 2))), 1)


def test_it_fits_under_jit_vmap_and_grad(rng):
    y = np.concatenate([rng.normal(size=(2, 50, 2)), rng.integers(2, size=(2, 50, 1))], axis=2)
    targets, labels = np.sin(y[..., :1] + y[..., 1:2]) + y[..., 2:] + rng.normal(size=(2, 50, 1)) / 4, (0, 0, 1)

    def prediction(targets, y):
        return KernelMixture().fit(y, targets, labels=np.array(labels, bool))(y[:1])[0, 0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(prediction)))(jnp.asarray(targets), jnp.asarray(y))
    np.testing.assert_allclose(values, list(map(prediction, targets, y)), atol=0.02)
    # Given its kernel and ridge, the fit is linear in the targets.
    np.testing.assert_allclose((np.asarray(slopes) * targets).sum(axis=(1, 2)), values, atol=1e-3)
