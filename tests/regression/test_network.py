"""The networks that look for what a regression missed."""

import functools

import jax
import numpy as np
import pytest

from ci_measures.regression import network

LEARNERS = {
    functools.partial(network.cross_fitted, network.soft_absolute): lambda y: y.max(axis=1),
    functools.partial(network.cross_fitted, network.tanh): lambda y: np.tanh(
        2 * y[:, 0] + 3 * np.tanh(y[:, 1] - y[:, 2])
    ),
}


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_learner_follows_an_interaction(learner, rng):
    y = rng.normal(size=(1500, 4))
    mean = 100 + 10 * LEARNERS[learner](y)
    assert np.mean((learner(y, mean + rng.normal(size=1500), np.arange(1500) % 3) - mean) ** 2) < 0.05 * mean.var()


@pytest.mark.parametrize("learner", LEARNERS)
def test_a_prediction_does_not_see_its_own_noise(learner, rng):
    y, noise = rng.normal(size=(600, 8)), rng.normal(size=600)
    assert abs(np.corrcoef(learner(y, noise, np.arange(600) % 3), noise)[0, 1]) < 0.15


@pytest.mark.parametrize(
    ("activation", "bend"),
    [(network.soft_absolute, lambda sums: (sums**2 + 0.1) ** 0.5 - 0.1**0.5), (network.tanh, jax.numpy.tanh)],
)
def test_the_networks_gradients_are_those_of_its_squared_error(activation, bend, rng):
    inputs, targets, *layers = (rng.normal(size=(1, *shape)) for shape in [(20, 3), (20, 1), (3, 5), (5, 4), (4, 1)])

    def loss(layers):
        return ((bend(bend(inputs @ layers[0]) @ layers[1]) @ layers[2] - targets) ** 2).mean() / 2

    with jax.enable_x64(True):
        expected = jax.grad(loss)(layers)
    for found, exact in zip(network._gradients(activation, layers, inputs, targets)[0], expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-10)
