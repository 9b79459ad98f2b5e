"""The ridge solver, against dense formulas."""

import dense
import jax
import jax.numpy as jnp
import jaxtyping
import numpy as np
import pytest

from ci_measures.core import ridge


@pytest.mark.parametrize("size", [1, 13, 130])  # JAX inverts large triangles in another way
def test_the_solver_matches_the_dense_formula(size, rng, float64):
    features, right, ridges = rng.normal(size=(20, size)), rng.normal(size=(size, 2)), rng.uniform(0.1, 1, size)
    gram, change = features.T @ features, np.cov(rng.normal(size=(size, 5))).reshape(size, size)
    inverse = np.linalg.inv(gram + np.diag(ridges))
    np.testing.assert_allclose(ridge.solve(gram, ridges, right), inverse @ right, atol=1e-10)
    solution, slope = jax.jit(lambda: jax.jvp(lambda g: ridge.solve(g, ridges, right), (gram,), (change,)))()
    np.testing.assert_allclose(solution, inverse @ right, atol=1e-10)
    np.testing.assert_allclose(slope, -inverse @ change @ inverse @ right, atol=1e-8)


def test_stated_shapes_are_checked_in_these_tests():
    with pytest.raises(jaxtyping.TypeCheckError):
        ridge.solve(np.eye(3), 0.1, np.ones(3))


def test_one_spectrum_gives_the_inverse_for_every_ridge(rng):
    features, ridges = rng.normal(size=(4, 6)), np.array([1e-3, 1, 1e3])
    vectors, scales = ridge.spectrum(features.T @ features, ridges)
    for strength, scale in zip(ridges, scales, strict=True):
        expected = np.linalg.inv(features.T @ features + strength * np.eye(6))
        np.testing.assert_allclose(vectors * scale**2 @ vectors.T, expected, rtol=1e-8, atol=1e-12)


def test_a_singular_gram_is_solved_in_float32(rng):
    y = rng.normal(size=(100, 1))
    gram, targets = dense.gaussian(y, y, 1.0), np.sin(y)
    fitted = jax.jit(lambda gram: gram @ ridge.solve(gram, 1e-12, jnp.asarray(targets)))(gram)
    np.testing.assert_allclose(fitted, targets, atol=0.01)
    with pytest.raises(ValueError, match="positive semi-definite"):
        ridge.inverse_root(-gram, 0.1)
