"""The default test's charge for the error that its regressions share."""

import numpy as np
import pytest

from ci_measures import ValidityWarning, ci_test
from ci_measures.datasets import laws

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def is_charged(result):
    return any("shared error" in text for text in result.approximations)


@pytest.mark.parametrize("name", ["tree", "largest"])
def test_a_function_that_both_regressions_miss_is_no_finding(name, rng):
    result = ci_test(*laws.HOSTILE[name](rng, 500, False))  # without the charge, p is below 10⁻⁶
    assert result.pvalue > 0.05 and is_charged(result)
    assert result.effect_size < 0.1 < result.effect_interval[1] and result.verdict == "inconclusive"


def test_real_dependence_is_found_beside_such_a_function(rng):
    x, z, y = laws.HOSTILE["tree"](rng, 500, False)
    shared = rng.normal(size=500)
    result = ci_test(x + shared, z + shared, y)
    assert result.pvalue < 1e-8 and result.trustworthy and result.verdict == "beyond"


@pytest.mark.parametrize("grouped", [False, True])
def test_good_regressions_pay_almost_nothing(grouped, rng):
    unit = np.arange(600) // (2 if grouped else 1)
    y, (a, b) = rng.normal(size=(600, 3))[unit], rng.normal(size=(2, 600))[:, unit]
    x, z, groups = np.sin(y[:, 0]) + a, y[:, 0] + b + 0.4 * a, unit if grouped else None
    charged, on_one_column = (ci_test(x, z, given, groups=groups) for given in (y, y[:, 0]))
    assert charged.effect_size == pytest.approx(on_one_column.effect_size, abs=0.03)
    assert charged.pvalue < 1e-5 and not charged.warnings


@pytest.mark.parametrize("name", ["parity", "shells"])
def test_a_function_that_nothing_learns_is_reported(name, rng):
    assert ci_test(*laws.HOSTILE[name](rng, 400, False)).validity_warnings == (ValidityWarning.SIMILAR_NEIGHBOURS,)
