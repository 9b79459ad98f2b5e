"""The network that looks for what a regression missed."""

import jax
import numpy as np

from ci_measures.regression import network


def test_the_network_follows_an_interaction(rng):
    y = rng.normal(size=(1500, 4))
    mean = 100 + 10 * np.tanh(2 * y[:, 0] + 3 * np.tanh(y[:, 1] - y[:, 2]))
    predictions = network.cross_fitted(y, mean + rng.normal(size=1500), np.arange(1500) % 3)
    assert np.mean((predictions - mean) ** 2) < 0.05 * mean.var()


def test_a_prediction_does_not_see_its_own_noise(rng):
    y, noise = rng.normal(size=(600, 8)), rng.normal(size=600)
    assert abs(np.corrcoef(network.cross_fitted(y, noise, np.arange(600) % 3), noise)[0, 1]) < 0.15


def test_the_gradients_are_those_of_the_squared_error(rng):
    inputs, targets, *layers = (rng.normal(size=(1, *shape)) for shape in [(20, 3), (20, 1), (3, 5), (5, 4), (4, 1)])

    def loss(layers):
        hidden = jax.numpy.tanh(jax.numpy.tanh(inputs @ layers[0]) @ layers[1])
        return ((hidden @ layers[2] - targets) ** 2).mean() / 2

    with jax.enable_x64(True):
        expected = jax.grad(loss)(layers)
    for found, exact in zip(network._gradients(layers, inputs, targets)[0], expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-10)
