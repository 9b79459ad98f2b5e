"""The default test where X and Z follow one cut-off on a score."""

import numpy as np
import pandas as pd
import pytest

from ci_measures import ci_test

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def test_two_decisions_on_one_sum_of_items_are_no_finding_unless_linked():
    def pvalue(seed, link):
        rng = np.random.default_rng(seed)
        items = np.rint(3 + 0.8 * rng.normal(size=(400, 1)) + rng.normal(size=(400, 9))).clip(1, 5)
        chance = 0.1 + 0.8 * (items.sum(axis=1) >= 30)
        x = rng.random(400) < chance
        return ci_test(x, rng.random(400) < (1 - link) * chance + link * x, items).pvalue

    assert sum(pvalue(seed, 0) <= 0.05 for seed in range(12)) <= 2  # about half, with smooth terms alone
    assert pvalue(0, 0.4) < 0.01


def scorecard(rng, rows, regions):
    """Return a table, and a score of unit variance that gives points for bands of its numbers and for its region."""
    numbers, region = rng.normal(size=(3, rows)), rng.integers(regions, size=rows)
    bands = [np.cumsum(rng.uniform(size=4))[np.digitize(number, [-0.9, 0.1, 0.8])] for number in numbers]
    score = sum(bands) + rng.normal(0, 0.4, regions)[region]
    given = pd.DataFrame(numbers.T, columns=["age", "income", "debt"]).assign(region=region.astype(str))
    return given, (score - score.mean()) / score.std()


@pytest.mark.parametrize("cutoffs, regions", [([0], 5), ([0], 20), ([-0.8, 0, 0.8], 5), (np.linspace(-1, 1, 5), 5)])
def test_two_outcomes_of_one_scorecard_are_no_finding_unless_linked(cutoffs, regions):
    def pvalue(seed, link):
        rng = np.random.default_rng(seed)
        (given, score), (a, b) = scorecard(rng, 800, regions), 0.2 * rng.normal(size=(2, 800))
        grade = np.digitize(score, cutoffs)
        return ci_test(grade + a, grade + b + link * a, given).pvalue

    assert sum(pvalue(seed, 0) <= 0.05 for seed in range(4)) <= 1
    assert pvalue(0, 0.3) < 0.001


def test_a_cutoff_on_one_side_alone_does_not_hide_a_groups_gap():
    def gap_and_truth(seed):
        rng = np.random.default_rng(seed)
        y, is_member = rng.normal(size=(600, 6)), rng.random(600) < 0.5
        score = y.sum(axis=1) / 6**0.5
        result = ci_test(1.0 * (score + 0.3 * is_member > 0), np.where(is_member, "in", "out"), y)
        return abs(result.gaps[0].gap), np.mean((score > -0.3) & (score <= 0))

    gap, truth = np.mean([gap_and_truth(seed) for seed in range(12)], axis=0)
    assert gap == pytest.approx(truth, rel=0.17)  # a fitted cut-off would hide a quarter


def test_a_group_that_follows_the_score_does_not_let_a_cutoff_memorise_a_biased_rule():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        is_member = rng.random(600) < 0.3
        y = rng.normal(size=(600, 3)) - 0.6 * is_member[:, None]
        return ci_test(y.sum(axis=1) - 0.4 * is_member > 0, np.where(is_member, "in", "out"), y).pvalue

    assert max(map(pvalue, range(8))) < 0.1


def test_decisions_that_a_cutoff_separates_are_not_called_independent(rng):
    y = rng.normal(size=(300, 4))
    result = ci_test(y.sum(axis=1) > 0, y.sum(axis=1) > 0, y)
    assert (result.pvalue, result.effect_interval, result.verdict) == (1, (0, 1), "inconclusive")
    assert "may hide dependence" in result.warnings[0] and "fits X or Z exactly" in result.reason


def test_an_exact_lookup_table_leaves_no_plane_to_turn():
    rng = np.random.default_rng(0)
    first, second, income = rng.integers(12, size=1500), rng.integers(10, size=1500), rng.lognormal(10, 0.5, 1500)
    x = (rng.random((12, 10)) < 0.5)[first, second]
    z = rng.random(1500) < np.where(x, 0.7, 0.3)
    assert ci_test(x, z, np.column_stack([first, second, income])).pvalue > 0.05


@pytest.mark.parametrize("flipped, regions, kind", [(0.2, 5, str), (0.05, 20, int)])
def test_two_noisy_decisions_from_one_scorecard_are_no_finding(flipped, regions, kind):
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        given, score = scorecard(rng, 600, regions)
        x, z = (score > 0) ^ (rng.random((2, 600)) < flipped)
        return ci_test(x, z, given.astype({"region": kind})).pvalue

    assert sum(pvalue(seed) <= 0.05 for seed in range(10)) <= 1


def test_a_cutoff_is_placed_by_all_the_rows_of_a_long_table(rng):
    y = rng.normal(size=(20_000, 4))
    x, z = (y @ [1, -2, 0.5, 1] > 0.5) + 0.1 * rng.normal(size=(2, 20_000))
    assert ci_test(x, z, y).pvalue > 0.01


def test_extra_pairs_get_the_cutoff_too(rng):
    y = rng.normal(size=(1500, 3))
    x, z = (y.sum(axis=1) > 0) + 0.1 * rng.normal(size=(2, 1500))
    result = ci_test(x[:600], z[:600], y[:600], extra_x=(x[600:], y[600:]))
    assert result.pvalue > 0.01 and all("shared cut-off" in side.kernel for side in result.regressions)


@pytest.mark.parametrize("seed", [0, 5, 8])  # on the last two, a link on each side seems to fit as well
def test_a_limit_for_each_of_many_codes_is_no_finding(seed):
    rng = np.random.default_rng(seed)
    code, amount = rng.integers(150, size=3000), rng.lognormal(4, 1, 3000)
    x, z = (amount > rng.lognormal(4, 1, 150)[code]) ^ (rng.random((2, 3000)) < 0.05)
    assert ci_test(x, z, pd.DataFrame({"code": code.astype(str), "amount": amount})).pvalue > 0.05


def test_a_plane_that_memorises_a_label_does_not_hide_its_leak():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=(600, 20))
        label = y.sum(axis=1) + rng.normal(size=600) > 0
        return ci_test(label + 0.5 * rng.normal(size=600), label, y).pvalue

    assert sum(pvalue(seed) <= 0.05 for seed in range(5)) >= 4


def test_grades_do_not_memorise_a_steep_line_and_hide_a_dependence():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        y, (a, b) = rng.normal(size=(500, 60)), rng.normal(size=(2, 500))
        return ci_test(0.3 * y.sum(axis=1) + a, 0.3 * y.sum(axis=1) + b + 0.3 * a, y).pvalue

    assert max(map(pvalue, range(3))) < 0.01


def test_a_logistic_curve_is_not_cut_into_steps_that_hide_an_effect():
    def result(seed):
        rng = np.random.default_rng(seed)
        y, (a, b) = rng.normal(size=(600, 10)), rng.logistic(size=(2, 600))
        z = a < (logit := 0.55 * y.sum(axis=1))
        return ci_test(b < logit - 0.7 + 1.3 * z, z, y)

    found = list(map(result, range(6)))
    assert sum(own.pvalue <= 0.05 for own in found) >= 5
    assert any("shared score" in own.regressions[0].kernel for own in found)


def test_two_decisions_that_need_both_of_two_scores_are_no_finding_unless_linked():
    def pvalue(seed, link):
        rng = np.random.default_rng(seed)
        (given, score), others = scorecard(rng, 800, 5), rng.normal(size=(2, 800))
        flips = rng.random((2, 800)) < 0.08
        flips[1] = np.where(rng.random(800) < link, *flips)
        x, z = ((score > -0.5) & (others.sum(axis=0) > -0.7)) ^ flips
        return ci_test(x, z, given.assign(savings=others[0], years=others[1])).pvalue

    assert sum(pvalue(seed, 0) <= 0.05 for seed in range(6)) <= 1  # about half, with no fold
    assert pvalue(0, 0.5) < 0.01


def test_two_limits_for_each_product_are_no_finding():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        product, y = (25 * rng.random(3000) ** 2).astype(int), rng.normal(size=(3000, 2))
        x, z = (y > rng.normal(-0.6, 0.6, (25, 2))[product]).all(axis=1) ^ (rng.random((2, 3000)) < 0.05)
        return ci_test(x, z, pd.DataFrame(y, columns=["amount", "score"]).assign(product=product.astype(str))).pvalue

    assert min(map(pvalue, range(3))) > 0.01


def test_grades_of_the_worse_of_two_scores_are_no_finding():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=(600, 6))
        worse = (y @ rng.normal(0, 0.4, (6, 2))).min(axis=1)
        return ci_test(*np.digitize(worse, [-1, -0.3, 0.4]) + 0.3 * rng.normal(size=(2, 600)), y).pvalue

    assert sum(pvalue(seed) <= 0.05 for seed in range(5)) <= 1
