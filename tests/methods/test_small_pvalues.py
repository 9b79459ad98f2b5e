import numpy as np
import pytest
import scipy.stats

from ci_measures import ci_test
from ci_measures.methods import tails


@pytest.mark.parametrize("degrees", [1, 4, 40])
def test_the_saddlepoint_follows_the_chi_square_law(degrees):
    chances = np.array([1e-2, 1e-5, 1e-8, 1e-12])
    found = tails.Spectrum.of_normal(3 * np.eye(degrees)).minus_log_tail(3 * scipy.stats.chi2.isf(chances, degrees))
    np.testing.assert_allclose(np.exp(-found), chances, rtol=0.15)


@pytest.mark.parametrize("width", [1, 6, 90])
def test_the_tail_of_random_signs_agrees_with_draws(rng, width):
    terms = (rng.normal(size=(150, 1)) * rng.normal(size=(150, width)) / np.arange(1, width + 1)).astype(np.float32)
    draws = np.concatenate([((np.sign(rng.random((50_000, 150), "f") - 0.5) @ terms) ** 2).sum(1) for _ in range(6)])
    chances = np.array([1e-2, 1e-3, 1e-4])
    law = tails.Spectrum.of_signs(lambda: [terms.astype(float)], width, draws[:999].var())
    ratios = np.exp(-law.minus_log_tail(np.quantile(draws, 1 - chances))) / chances
    assert ratios.min() > 0.6 and ratios.max() < 2.5


def test_a_small_p_value_agrees_with_many_draws_and_says_that_it_is_approximate(rng):
    y, a, b = rng.normal(size=(3, 1000))
    x, z = y + a, y**2 + b
    results = (ci_test(x, z + leak * a, y) for leak in np.arange(0.05, 0.3, 0.01))
    leak, result = next((0.05 + 0.01 * i, r) for i, r in enumerate(results) if r.pvalue < 5e-4)
    drawn = ci_test(x, z + leak * a, y, draws=200_000)
    assert tails.APPROXIMATED in result.approximations and not drawn.approximations
    assert 0.6 < result.pvalue / drawn.pvalue < 2.5
    assert ci_test(x, z + 0.3 * a, y).pvalue < 1e-8
