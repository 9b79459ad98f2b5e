"""Whitening, against dense formulas."""

import numpy as np
import pytest

from ci_measures.residuals.whitening import locations_then_shapes


def test_shapes_are_uncorrelated_with_the_locations(rng):
    residuals = rng.normal(size=(500, 5)) @ rng.normal(size=(5, 5))
    transform, locations = locations_then_shapes(residuals, 2)
    moments = (residuals @ transform).T @ (residuals @ transform) / 500
    assert locations == 2 and not transform[2:, :2].any()
    np.testing.assert_allclose(moments, np.diag(moments.diagonal()), atol=1e-9)
    assert moments.diagonal()[[0, 2]] == pytest.approx(1)
