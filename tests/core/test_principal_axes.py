"""Whitening, against dense formulas."""

import numpy as np
import pytest

from ci_measures.core.whitening import Whitening


def test_the_components_are_those_of_the_singular_value_decomposition(rng):
    values = rng.normal(size=(200, 4)) * [3, 1, 0.3, 1e-4] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    left, singular, _ = np.linalg.svd(values / np.sqrt(200), full_matrices=False)
    whitening = Whitening.fit(values.T @ values / 200, weakest=1e-4)
    np.testing.assert_allclose(whitening.variances, singular[:3] ** 2)
    np.testing.assert_allclose(abs(values @ whitening.matrix), abs(left[:, :3]) * np.sqrt(200), atol=1e-9)
    assert Whitening.fit(values.T @ values, 1e-4, count=2).matrix.shape == (4, 2)


def test_strengths_even_out_only_the_strong_axes():
    strengths = Whitening(np.eye(4), np.array([10, 5, 0.1, 1e-4])).strengths(half=0.01)
    assert strengths == pytest.approx([1, 0.99, 0.505, 0.001], abs=1e-3)
