"""The rows of a long table on which the kernel is chosen."""

import numpy as np
import pytest

from ci_measures.core.variables import Variable
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.residuals import selection
from ci_measures.residuals.residualize import residualize


@pytest.mark.parametrize("binary", [False, True])
def test_a_narrow_band_that_the_selection_sample_misses_is_fitted(rng, binary):
    y = rng.uniform(0, 100, (12_000, 1))
    is_inside = abs(y[:, 0] - 40) < 0.2
    x = np.sin(y / 10) + 6 * is_inside[:, None] + rng.normal(size=y.shape)
    side, sample = Variable(1.0 * (x > 2) if binary else x, (binary,), ("x",)), np.flatnonzero(~is_inside)[:400]
    found = residualize(side, Covariates.from_columns(y, [False]), ("y",), None, sample)
    assert abs(found.values[is_inside, 0].mean()) < 0.5 and np.isfinite(found.misfit)


def test_rare_events_and_uneven_noise_pass_for_no_missed_band(rng):
    y = rng.normal(size=(200_000, 1))
    chance = np.where(y > 2, 0.1, 0.001)
    noises = np.hstack([(rng.random(y.shape) < chance) - chance, np.exp(y) * (rng.exponential(size=y.shape) - 1)])
    assert not len(selection.missed_rows(noises, Covariates.from_columns(y, [False])))
