"""The learner's steps: cut-offs on a score, and decision trees."""

import jax
import numpy as np
import pandas as pd
import pytest

from ci_measures.penalties import storage
from ci_measures.regression import Additive
from ci_measures.regression.additive import cutoffs, learned
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.terms import Condition, make_term, step

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

IS_CATEGORY = [False] * 4 + [True]
SCORES = {
    "score": lambda y: y[0] - 2 * y[1] + y[2] > 0.5,
    "points_for_a_category": lambda y: y[0] + y[1] + np.array([0, 1.5, -1])[y[4].astype(int)] > 0,
    "grades": lambda y: np.digitize(y[:4].sum(axis=0), [-1.5, 1]),
    "score_and_a_limit": lambda y: (y[0] + y[1] > -0.5) & (y[3] < 0.7),
}
RULES = {
    "both_limits": lambda y: (y[0] > -0.5) & (y[3] < 0.7),
    "tree": lambda y: np.where(y[0] > 0, (y[1] > 0.3) & (y[4] != 1), y[2] / 2 - 1),
}


def table(rng, rows):
    return np.column_stack([rng.normal(size=(rows, 4)), rng.integers(3, size=rows)])


@pytest.mark.parametrize("name", RULES)
def test_a_rule_is_learned_sharply_enough_to_predict_new_rows(name):
    def share_of_large_errors(rng):
        y = table(rng, 3000)
        covariates, truth = Covariates.from_columns(y, IS_CATEGORY), RULES[name](y.T)[:, None]
        fit = learned.learn(covariates.take(np.arange(1000)), truth[:1000] + 0.2 * rng.normal(size=(1000, 1)))
        errors = fit.basis.weighted_sum(covariates.values[1000:], fit.coefficients) - truth[1000:]
        return (np.abs(errors) > 0.15).mean()

    assert np.median([share_of_large_errors(np.random.default_rng(seed)) for seed in range(5)]) < 0.02


def test_steps_and_ramps_have_the_values_of_their_conditions(rng):
    covariates = Covariates.from_columns(table(rng, 200), IS_CATEGORY)
    y = covariates.values
    level, below = Condition(4, 1.5, 2.5), Condition(2, 0.5).negated()
    holds = (y[:, 4] == 2) & (y[:, 2] < 0.5)
    for spec, expected in ((step(level, below), holds), (step(level, below, slope=0), holds * y[:, 0])):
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


def test_a_step_has_the_same_values_under_jit(rng):
    covariates = Covariates.from_columns(table(rng, 200), IS_CATEGORY)
    spec = step(Condition(1, 0.3), Condition(4, 0.5, 1.5).negated())
    term, rows = make_term(spec, covariates, covariates.values, False), covariates.values[:, spec.axes].astype("f")
    np.testing.assert_array_equal(jax.jit(lambda features, rows: features(rows))(term.features, rows), term.values)


@pytest.mark.parametrize("name", SCORES)
def test_grades_are_learned_sharply_enough_to_predict_new_rows(name, rng):
    y = table(rng, 3000)
    covariates, truth = Covariates.from_columns(y, IS_CATEGORY), 1 * SCORES[name](y.T)
    found = cutoffs.search(covariates.take(np.arange(1000)), truth[:1000, None] + 0.2 * rng.normal(size=(1000, 1)))

    def error_rate(grades):
        predicted = pd.Series(truth[:1000]).groupby(grades[:1000]).median().reindex(grades[1000:])
        return (predicted != truth[1000:]).mean()

    assert min(error_rate(grades.of(covariates.values)) for grades in found) < 0.06


def test_the_regressor_does_not_memorise_noisy_labels(rng):
    y = rng.normal(size=(3000, 4))
    chance = 1 / (1 + np.exp(-2 * y.sum(axis=1, keepdims=True)))
    mean = Additive().fit(y[:600], 1.0 * (rng.random((600, 1)) < chance[:600]))
    assert ((mean(y[600:]) - chance[600:]) ** 2).mean() < 0.015
