"""The learner's steps: cut-offs on a score, and decision trees."""

import jax
import numpy as np
import pandas as pd
import pytest

from ci_measures import ci_test
from ci_measures.penalties import storage
from ci_measures.regression import Additive
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.terms import Condition, make_term, step

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

IS_CATEGORY = [False] * 4 + [True]
RULES = {
    "score": lambda y: y[0] - 2 * y[1] + y[2] > 0.5,
    "points_for_a_category": lambda y: y[0] + y[1] + np.array([0, 1.5, -1])[y[4].astype(int)] > 0,
    "grades": lambda y: np.digitize(y[:4].sum(axis=0), [-1.5, 1]),
    "score_and_a_limit": lambda y: (y[0] + y[1] > -0.5) & (y[3] < 0.7),
    "tree": lambda y: np.where(y[0] > 0, (y[1] > 0.3) & (y[4] != 1), y[2] / 2 - 1),
}


def table(rng, rows):
    return np.column_stack([rng.normal(size=(rows, 4)), rng.integers(3, size=rows)])


@pytest.mark.parametrize("name", RULES)
def test_a_rule_is_learned_sharply_enough_to_predict_new_rows(name, rng):
    y = table(rng, 3000)
    covariates, truth = Covariates.from_columns(y, IS_CATEGORY), RULES[name](y.T)[:, None]
    fit = learned.learn(covariates.take(np.arange(1000)), truth[:1000] + 0.2 * rng.normal(size=(1000, 1)))
    errors = fit.basis.weighted_sum(covariates.values[1000:], fit.coefficients) - truth[1000:]
    assert (np.abs(errors) > 0.15).mean() < 0.06


def test_steps_and_ramps_have_the_values_of_their_conditions(rng):
    covariates = Covariates.from_columns(table(rng, 200), IS_CATEGORY)
    y = covariates.values
    plane, below = Condition((0, 1, 4), 0.2, (1.0, -2.0, 0.7), (None, None, (1.5, 2.5))), Condition((2,), 0.5).negated()
    holds = (y[:, 0] - 2 * y[:, 1] + 0.7 * (y[:, 4] == 2) > 0.2) & (y[:, 2] < 0.5)
    for spec, expected in ((step(plane, below), holds), (step(plane, below, slope=0), holds * y[:, 0])):
        np.testing.assert_array_equal(make_term(spec, covariates, y, False).values[:, 0], expected)


def test_the_unabsorbed_sum_of_squares_is_that_of_the_hat_matrix(rng):
    covariates = Covariates.from_columns(table(rng, 60), IS_CATEGORY)
    fit = learned.first_fit(covariates, covariates.values[:, :1] + rng.normal(size=(60, 1)))
    features, rest = rng.normal(size=(60, 3)), fit.smoother.residuals(np.eye(60))
    np.testing.assert_allclose(fit.unabsorbed(features), np.diag(features.T @ rest @ features))


def test_a_fitted_rule_can_be_saved_and_jitted(rng, tmp_path):
    y = table(rng, 500)
    truth = RULES["tree"](y.T)[:, None]
    storage.save(
        Additive().fit(y, truth + 0.1 * rng.normal(size=truth.shape), labels=IS_CATEGORY), tmp_path / "mean.npz"
    )
    predictions = jax.jit(lambda mean, rows: mean(rows))(storage.load(tmp_path / "mean.npz"), y)
    assert (np.abs(np.asarray(predictions) - truth) > 0.1).mean() < 0.02


def test_a_cutoff_has_the_same_values_under_jit(rng):
    covariates = Covariates.from_columns(table(rng, 200), IS_CATEGORY)
    plane = Condition((0, 1, 1, 4), 0.2, (1.0, -2.0, 1.0, 0.7), (None, None, (0.3, np.inf), (1.5, np.inf)))
    term = make_term(step(plane), covariates, covariates.values, False)
    rows = covariates.values[:, plane.axes].astype(np.float32)
    np.testing.assert_array_equal(jax.jit(lambda features, rows: features(rows))(term.features, rows), term.values)


def test_the_regressor_does_not_memorise_noisy_labels(rng):
    y = rng.normal(size=(3000, 4))
    chance = 1 / (1 + np.exp(-2 * y.sum(axis=1, keepdims=True)))
    mean = Additive().fit(y[:600], 1.0 * (rng.random((600, 1)) < chance[:600]))
    assert ((mean(y[600:]) - chance[600:]) ** 2).mean() < 0.015


def test_two_decisions_on_one_sum_of_items_are_no_finding_unless_linked():
    def pvalue(seed, link):
        rng = np.random.default_rng(seed)
        items = np.rint(3 + 0.8 * rng.normal(size=(400, 1)) + rng.normal(size=(400, 9))).clip(1, 5)
        chance = 0.1 + 0.8 * (items.sum(axis=1) >= 30)
        x = rng.random(400) < chance
        return ci_test(x, rng.random(400) < (1 - link) * chance + link * x, items).pvalue

    assert sum(pvalue(seed, 0) <= 0.05 for seed in range(12)) <= 2  # about half, with smooth terms alone
    assert pvalue(0, 0.4) < 0.001


def scorecard(rng, rows, regions):
    """Return a table, and a score of unit variance that gives points for bands of its numbers and for its region."""
    numbers, region = rng.normal(size=(3, rows)), rng.integers(regions, size=rows)
    bands = [np.cumsum(rng.uniform(size=4))[np.digitize(number, [-0.9, 0.1, 0.8])] for number in numbers]
    score = sum(bands) + rng.normal(0, 0.4, regions)[region]
    given = pd.DataFrame(numbers.T, columns=["age", "income", "debt"]).assign(region=region.astype(str))
    return given, (score - score.mean()) / score.std()


@pytest.mark.parametrize("cutoffs, regions", [([0], 5), ([0], 20), ([-0.8, 0, 0.8], 5)])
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


def test_a_plane_gets_no_credit_for_the_rows_that_hold_it_in_place(rng):
    y = rng.normal(size=(2400, 12))
    covariates, labels = Covariates.from_columns(y, [False] * 12), 1.0 * (y.sum(axis=1, keepdims=True) > 0)
    fit = learned.learn(covariates.take(np.arange(400)), labels[:400])
    on_new_rows = ((fit.basis.weighted_sum(covariates.values[400:], fit.coefficients) - labels[400:]) ** 2).mean()
    assert (fit.residuals**2).mean() < on_new_rows / 3
    assert 0.5 < (fit.left_out**2).mean() / on_new_rows < 2
