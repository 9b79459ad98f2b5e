"""The default test's charge for the error that its regressions share."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

from ci_measures import ValidityWarning, ci_test
from ci_measures.datasets import laws
from ci_measures.methods.default import learning_curve, neighbours
from ci_measures.methods.sample import Sample
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import Smoother
from ci_measures.residuals.residualize import FeatureFit

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def is_charged(result):
    return any("shared error" in text for text in result.approximations)


@pytest.mark.parametrize("name", ["network", "largest"])
def test_a_function_that_both_regressions_miss_is_no_finding(name, rng):
    result = ci_test(*laws.HOSTILE[name](rng, 500, False))  # without the charge, p is below 10⁻⁶
    assert result.pvalue > 0.05 and is_charged(result)
    assert result.effect_size < 0.1 < result.effect_interval[1] and result.verdict == "inconclusive"


def test_the_gain_is_the_slope_of_the_covariance_in_the_noise_variance(rng):
    y, noises = rng.normal(size=(300, 1)), rng.normal(size=(2, 300, 1))
    grams, targets = [np.exp(-((y - y.T) ** 2) / width) for width in (1, 3)], np.sin(4 * y) + noises / 2
    precisions = [np.linalg.inv(gram + np.eye(300)) for gram in grams]

    def covariance(step):
        p, q = (np.linalg.inv(np.linalg.inv(own) + step * 300 / own.trace() * np.eye(300)) for own in precisions)
        return np.vdot(p @ targets[0], q @ targets[1]) / np.trace(p @ q)

    probed = np.concatenate([targets, [rng.choice([-1, 1], (300, 48))] * 2], axis=2)
    sides = [learning_curve._Process(None, None, p, p @ t) for p, t in zip(precisions, probed, strict=True)]
    scale = np.prod([np.linalg.norm(side.duals[:, 0]) / np.linalg.norm(side.precision) for side in sides])
    gain = (covariance(1e-6) - covariance(0)) / 1e-6 / scale
    curve = learning_curve._curve(*sides, probed[0, :, 1:])
    assert gain > 0.03 and 0 < curve.standard_error < 0.01
    assert curve[:2] == pytest.approx((covariance(0) / scale, gain), abs=0.005)  # the traces come from random probes


def test_real_dependence_in_rows_beyond_the_curves_block_is_not_charged():
    def result(rng):
        cells, (a, b) = rng.integers([30, 12], size=(1500, 2)), rng.normal(size=(2, 1500))
        shared = rng.normal(size=(30, 12))[*cells.T]
        return ci_test(shared + a, shared + b + 0.5 * a, cells.astype(str))

    assert all(result(np.random.default_rng(seed)).effect_interval[0] > 0.15 for seed in range(3))


def test_more_rows_do_not_turn_a_shared_error_into_a_finding(rng):
    assert np.median([ci_test(*laws.HOSTILE["largest"](rng, 1500, False)).pvalue for _ in range(3)]) > 0.05


def test_a_finding_that_a_slow_curve_could_explain_is_not_trusted(rng):
    x, z, y = laws.HOSTILE["largest"](rng, 600, False)
    shared = 0.4 * rng.normal(size=600)
    result = ci_test(x + shared, z + shared, y)
    assert result.validity_warnings == (ValidityWarning.LARGE_BIAS,) and result.verdict == "inconclusive"


def test_a_noise_scale_that_both_regressions_miss_is_no_finding():
    def result(rng):
        y = rng.normal(size=(6, 600))
        leaves = np.where(y[0] > 0, np.where(y[1] > 0.3, 2, y[2] > 0), np.where(y[3] > -0.5, -1, y[4]))
        return ci_test(*y[:2] + np.exp(leaves) * rng.normal(size=(2, 600)), y.T)

    found = [result(np.random.default_rng(seed)) for seed in range(3)]
    assert min(result.pvalue for result in found) > 0.05 and sum(map(is_charged, found)) >= 2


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
def test_a_function_that_nothing_learns_is_no_finding(name, rng):
    result = ci_test(*laws.HOSTILE[name](rng, 400, False))  # without the charge, p is below 10⁻¹⁰
    assert result.pvalue > 0.05 and is_charged(result) and result.verdict == "inconclusive"


@pytest.mark.parametrize("rule", [lambda amount: amount % 10 < 2, lambda amount: amount % 1000 == 0])
def test_a_rule_on_the_last_digits_is_no_finding_and_hides_no_strong_one(rule, rng):
    amount = rng.integers(100_000, 900_000, 1500)
    amount -= amount % 1000 * (rng.random(1500) < 0.2)
    a, b = rng.normal(size=(2, 1500))
    assert ci_test(rule(amount) + a, rule(amount) + b, amount).pvalue > 0.05
    assert ci_test(rule(amount) + a, rule(amount) + a + b, amount).pvalue < 1e-6


def test_neighbours_show_no_shared_error_in_real_dependence(rng):
    y, (a, b) = rng.normal(size=(2000, 2)), rng.normal(size=(2, 2000))
    given, covariates = Sample.from_arrays(a[:, None], b[:, None], y), Covariates.from_columns(y, (False, False))
    assert neighbours.excess(a, a + b / 10, (None, None), given, covariates, np.zeros((2000, 0))) == (0, 0)
    missed = np.sign(np.sin(20 * y[:, 0])) / 3  # a tenth of each variance
    charged, _ = neighbours.excess(a + missed, b + missed, (None, None), given, covariates, np.zeros((2000, 0)))
    assert charged == pytest.approx(0.1, abs=2000**-0.5)


def test_a_shared_score_does_not_hide_the_rest_of_a_rough_function(rng):
    y, (a, b) = rng.normal(size=(1500, 7)), rng.normal(size=(2, 1500))
    result = ci_test(4 * np.median(y, axis=1) + a, 4 * np.median(y, axis=1) + b, y)
    assert "shared score" in result.regressions[0].kernel and result.pvalue > 0.05


def test_the_network_finds_the_shared_error_that_the_curve_misses():
    x, z, y = laws.HOSTILE["network"](np.random.default_rng(0), 4000, False)  # by the curve alone, p is about 10⁻⁸
    result = ci_test(x, z, y)
    assert result.pvalue > 0.01 and is_charged(result)


def test_a_deep_network_of_saturating_units_is_no_finding(rng):
    first, second, last = (1.5 * rng.normal(size=shape) / shape[0] ** 0.5 for shape in [(12, 16), (16, 16), (16,)])
    y, (a, b) = rng.normal(size=(2000, 12)), rng.normal(size=(2, 2000))
    mean = np.tanh(np.tanh(y @ first) @ second) @ last
    x, z = 2 * mean / mean.std() + [a, b]
    assert ci_test(x, z, y).pvalue > 0.05
    assert ci_test(x, z + a, y).pvalue < 1e-6


def test_an_effect_of_districts_on_a_map_is_no_finding(rng):
    centres, effects = rng.normal(size=(40, 1, 2)), rng.normal(size=40)
    y, noises = rng.normal(size=(600, 2)), rng.normal(size=(2, 600))
    result = ci_test(*effects[np.linalg.norm(y - centres, axis=2).argmin(axis=0)] + noises / 2, y)
    assert result.pvalue > 0.05 and is_charged(result)


def _flow(rng, rows):
    y = np.exp(rng.normal(size=(rows, 3)) * [0.8, 0.6, 0.5])
    reynolds = 2300 * y[:, 0] * y[:, 1] / y[:, 2]
    return 20 * np.log(np.where(reynolds < 2300, 64 / reynolds, 0.316 * reynolds**-0.25)), y


def _fringes(rng, rows):
    wavelengths = rng.uniform(400, 1600, rows // 3)
    return 2 * np.cos(2 * np.pi * 40_000 / wavelengths), wavelengths


def _chirp(rng, rows):
    y = rng.normal(size=rows // 2)
    return 3 * np.sin(8 * y**2), y


@pytest.mark.parametrize("law", [_flow, _fringes, _chirp])
def test_detail_at_the_spacing_of_the_rows_is_no_finding(law):
    def pvalue(rng):
        mean, y = law(rng, 900)
        return ci_test(*mean + rng.normal(size=(2, len(y))), y).pvalue

    assert sum(pvalue(np.random.default_rng(seed)) <= 0.05 for seed in range(4)) <= 1


def test_dependence_in_all_rows_is_found_beside_a_jump(rng):
    (mean, y), (a, b) = _flow(rng, 900), rng.normal(size=(2, 900))
    assert ci_test(mean + a, mean + a + b, y).pvalue < 1e-6


def test_days_that_are_special_every_year_are_no_finding(rng):
    days, (a, b) = rng.permutation(1095), rng.normal(size=(2, 1095))
    mean = 2 * (rng.random(365) < 0.15)[days % 365]
    result = ci_test(mean + a, mean + b, days)
    assert result.pvalue > 0.05 and is_charged(result)


def test_a_blocks_prior_is_the_searchs_kernel_given_the_other_rows(rng):
    features, targets = rng.normal(size=(30, 4)), rng.normal(size=(30, 1))
    covariance, smoother = features @ features.T + np.eye(30), Smoother.from_features(features, 1.0)
    fit = FeatureFit(np.arange(30), None, smoother, targets, 0)
    gain = covariance[:10, 10:] @ np.linalg.inv(covariance[10:, 10:])
    given_others = covariance[:10, :10] - gain @ covariance[10:, :10], targets[:10] - gain @ targets[10:]
    for own, expected in [(10, given_others), (30, (covariance[:10, :10], targets[:10]))]:
        found = learning_curve._under_search(fit, np.arange(10), slice(own))
        np.testing.assert_allclose(np.hstack(found), np.hstack(expected), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("is_panel", [False, True])
def test_a_shock_that_the_rows_of_one_day_share_is_not_taken_for_error(is_panel, rng):
    day, firm = np.divmod(np.arange(3000), 20)
    (y, a, b), (own, other) = rng.normal(size=(3, 150))[:, day], rng.normal(size=(2, 3000))
    result = ci_test(y + a + own, y + a + b + other, y, time=day, groups=firm if is_panel else None)
    assert result.pvalue < 1e-6 and result.trustworthy and not is_charged(result)


def test_noisy_copies_of_rows_give_no_trusted_finding():
    def result(rng):
        y, a, b = np.repeat(rng.normal(size=(3, 200)), 3, axis=1)[:, rng.permutation(600)]
        return ci_test(*[np.sin(y) + a, y + b, y] + 0.01 * rng.normal(size=(3, 600)))

    found = [result(np.random.default_rng(seed)) for seed in range(3)]
    assert all(result.pvalue > 0.05 or not result.trustworthy for result in found)


def test_a_small_table_is_charged_too():
    found = [ci_test(*laws.HOSTILE["tree"](np.random.default_rng(seed), 60, False)) for seed in range(5)]
    assert sum(result.pvalue <= 0.05 for result in found) <= 1  # without the charge, nine in ten are rejected


def test_the_groups_gaps_take_the_charge(rng):
    x, z, y = laws.HOSTILE["shells"](rng, 600, False)
    result = ci_test(x > np.median(x), z > np.median(z), y)
    assert result.pvalue > 0.05 and is_charged(result)
    for gap in (*result.gaps, *result.cells):
        low, high = gap.interval
        assert low < 0 < high and abs(gap.gap) < 0.05 and high - low > 0.5  # the far end keeps the uncharged gap


def test_a_label_that_leaks_beside_its_boundary_is_found():
    columns, label = load_breast_cancer(return_X_y=True)
    noises = np.random.default_rng(0).normal(size=(6, len(label)))
    assert sum(ci_test(label + noise / 2, label.astype(bool), columns).pvalue <= 0.05 for noise in noises) >= 4


def test_a_cause_that_y_fixes_in_most_rows_is_found():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        chain = 0.97 ** np.abs(np.subtract.outer(np.arange(25), np.arange(25)))
        variants = (rng.multivariate_normal(np.zeros(25), chain, (2, 1500)) < -0.5).sum(axis=0)
        return ci_test(variants[:, 12] + rng.normal(size=1500), variants[:, 12], np.delete(variants, 12, 1)).pvalue

    assert sum(pvalue(seed) <= 0.05 for seed in range(6)) >= 3  # none, if the probes are as strong in every row
