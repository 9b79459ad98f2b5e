"""Skewed columns, whose mean the default test may fit on a log scale."""

import numpy as np
import pytest

from ci_measures import ci_test
from ci_measures.core.scales import standardize
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.residuals.logarithms import Logarithm
from ci_measures.residuals.selection import Selection

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def fitted(x, y):
    column, selection = standardize(x[:, None]), Selection.of(Covariates.from_columns(y, [False] * y.shape[1]))
    left_out = learned.learn(selection.selected, column).left_out
    return column[:, 0], Logarithm.fit(column[:, 0], left_out[:, 0], selection)


@pytest.mark.parametrize("origin, unit", [(0, 1), (-50, 1e-3), (1e4, -7)])
def test_the_logarithm_is_found_whatever_the_origin_and_unit(origin, unit, rng):
    y = rng.normal(size=(500, 3))
    logs = y.sum(axis=1) / 2 + 0.1 * rng.normal(size=500)
    column, logarithm = fitted(origin + unit * np.exp(logs), y)
    assert np.corrcoef(logarithm(column), logs)[0, 1] > 0.999
    np.testing.assert_allclose(logarithm.inverse(logarithm(column)), column, atol=1e-9)


def test_a_skewed_mean_with_even_noise_keeps_its_scale(rng):
    y = rng.normal(size=(500, 3))
    assert fitted(np.exp(y.sum(axis=1) / 2) + 0.1 * rng.normal(size=500), y)[1] is None


def test_two_products_of_the_same_columns_are_a_finding_only_if_linked():
    def pvalue(seed, link):
        rng = np.random.default_rng(seed)
        y, (a, b) = rng.lognormal(0, 0.8, (500, 3)), 0.05 * rng.normal(size=(2, 500))
        return ci_test(y.prod(axis=1) * np.exp(a), y.prod(axis=1) * np.exp(b + link * a), y).pvalue

    assert sum(pvalue(seed, 0) <= 0.05 for seed in range(4)) <= 1
    assert max(pvalue(seed, 0.25) for seed in range(2)) < 0.01


def test_a_gaps_interval_reaches_further_on_the_side_of_a_long_tail(rng):
    y, is_member = rng.normal(size=300), np.arange(300) < 45
    gaps = ci_test(rng.lognormal(0, 1.5, 300) * (1 + 2 * is_member), np.where(is_member, "in", "out"), y).gaps
    (gap,) = (gap for gap in gaps if gap.group == "in")
    assert gap.interval[1] - gap.gap > 1.1 * (gap.gap - gap.interval[0]) > 0


def test_a_gap_in_an_amount_stays_in_its_units_and_stays_precise(rng):
    y, is_member = rng.normal(size=(1000, 3)), rng.random(1000) < 0.5
    base = 40_000 * np.exp(y.sum(axis=1) / 3)
    pay = base * (1 + 0.04 * is_member) * (1 + 0.05 * rng.normal(size=1000))
    low, high = sorted(np.abs(ci_test(pay, np.where(is_member, "in", "out"), y).gaps[0].interval))
    assert low < 0.04 * base.mean() < high < low + 0.02 * base.mean()
