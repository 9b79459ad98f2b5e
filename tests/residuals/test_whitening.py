"""Whitening, against dense formulas."""

import numpy as np

from ci_measures.residuals.whitening import locations_then_shapes


def test_shapes_are_uncorrelated_with_the_locations(rng):
    residuals = rng.normal(size=(500, 5)) @ rng.normal(size=(5, 5))

    def to_variance(variance):
        return lambda moments: variance**0.5 * np.linalg.inv(np.linalg.cholesky(moments)).T

    transform, locations = locations_then_shapes(residuals, 2, to_variance(1), to_variance(0.5))
    moments = (residuals @ transform).T @ (residuals @ transform) / 500
    assert locations == 2 and not transform[2:, :2].any()
    np.testing.assert_allclose(moments, np.diag([1, 1, 0.5, 0.5, 0.5]), atol=1e-9)
