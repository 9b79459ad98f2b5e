"""Low-rank factors, against the Gram matrices that they stand for."""

import numpy as np
import pytest
from example_kernels import ALL, RADIAL

from ci_measures import features
from ci_measures import kernels as k


@pytest.mark.parametrize("tolerance", [1e-3, 1e-6, 0])
@pytest.mark.parametrize("kernel", ALL)
def test_a_factor_meets_its_tolerance(kernel, tolerance, rng):
    rows = rng.normal(size=(150, 2))
    factor = features.factorize(kernel, rows, tolerance)(rows)
    assert np.abs(factor @ factor.T - kernel(rows)).max() <= max(tolerance, 1e-8) * kernel(rows).max()


def test_the_tolerance_holds_on_rows_outside_the_pool(rng):
    rows = rng.standard_t(3, size=(40_000, 1))
    feature_map = features.factorize(k.Gaussian(), rows)
    assert feature_map.rank < 200
    assert (1 - (feature_map(rows) ** 2).sum(axis=1)).max() <= 1.01e-6


def test_a_rank_beyond_the_limit_is_refused_not_truncated(rng):
    with pytest.raises(ValueError, match="more than 2048 features"):
        features.factorize(k.Gaussian(), rng.normal(size=(9000, 10)))


@pytest.mark.parametrize("kernel", RADIAL)
def test_random_features_approach_the_kernel(kernel, rng):
    rows = rng.normal(size=(40, 2))
    factor = features.random_fourier(kernel, rows, 40_000, seed=0)(rows)
    np.testing.assert_allclose(factor @ factor.T, kernel(rows), atol=0.03)
