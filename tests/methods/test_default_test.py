import dataclasses
import json

import numpy as np
import pytest
import threadpoolctl

import ci_measures as cim
from ci_measures.datasets import laws
from ci_measures.inference import multiplicity
from ci_measures.kernels import Linear
from ci_measures.methods import tails
from ci_measures.system import sharding

QUICK_LAWS = {
    **laws.PUBLISHED,
    **{name: laws.ORDINARY[name] for name in ("additive", "tight_curve", "step", "rare_events", "cauchy")},
}


def results(law, dependent, repeats, rows=300, first_seed=0):
    seeds = range(first_seed, first_seed + repeats)
    return [cim.ci_test(*law(np.random.default_rng(seed), rows, dependent), seed=seed) for seed in seeds]


def test_level(unchecked_shapes):
    """configs/calibration.py is this study at full size."""
    nulls = [results(law, False, 25, 200, first_seed=60 * i) for i, law in enumerate(QUICK_LAWS.values())]
    rejections = [sum(result.pvalue <= 0.05 for result in null) for null in nulls]
    assert sum(rejections) <= 15  # of 200: a 5% level passes with probability 0.96, and a 10% level with 0.14
    assert max(rejections) <= 5
    assert max(sum(bool(result.validity_warnings) for result in null) for null in nulls) <= 3


@pytest.mark.parametrize("name", QUICK_LAWS)
def test_power(name):
    assert sum(result.pvalue <= 0.05 for result in results(QUICK_LAWS[name], True, 4, 600)) >= 3


@pytest.mark.parametrize("name", ["fast_wave", "checkerboard"])
def test_defeated_regressions_are_reported(name):
    for result in results(laws.HOSTILE[name], False, 3, 400):
        assert result.pvalue > 0.05 or (not result.trustworthy and "would help" in result.warnings[0])


def test_groups_hold_the_level_and_are_found_if_not_named():
    samples = [laws.repeated_units(np.random.default_rng(i), 640, False) for i in range(20)]
    grouped = [cim.ci_test(x, z, y, groups=units) for x, z, y, units in samples]
    assert sum(result.pvalue <= 0.05 for result in grouped) <= 3
    assert grouped[0].groups == 80
    unnamed = cim.ci_test(*samples[0][:3])
    assert (unnamed.groups, unnamed.pvalue) == (80, grouped[0].pvalue) and "were grouped" in unnamed.warnings[0]
    assert cim.ValidityWarning.REPEATED_UNITS in cim.ci_test(*samples[0][:3], method="gcm").warnings
    x, z, y, units = laws.repeated_units(np.random.default_rng(0), 1600, True)
    assert cim.ci_test(x, z, y, groups=units).pvalue < 0.01


def test_a_discrete_condition_is_not_mistaken_for_repeated_units(rng):
    age = rng.integers(18, 80, 2000)
    assert cim.ci_test(age + rng.normal(size=2000), rng.random(2000) < age / 100, age).warnings == ()


def test_a_rare_label_at_few_levels_is_not_mistaken_for_repeated_units(rng, unchecked_shapes):
    for _ in range(40):
        level = np.rint(3 * rng.normal(size=1000))
        label = rng.random(1000) < np.where(np.abs(level) > 5, 0.5, 0.005)
        result = cim.ci_test(rng.normal(size=1000), label, level, method="gcm", kernel_y=Linear())
        assert not any("groups=" in warning for warning in result.warnings)


def test_the_effect_size_is_comparable_and_its_interval_covers(rng):
    def effect(n, rho, unit=1.0):
        y, a, b = rng.normal(size=(3, n))
        return cim.ci_test(unit * (y**2 + a), np.sin(y) + rho * a + np.sqrt(1 - rho**2) * b, y)

    truth = effect(30_000, 0.5).effect_size
    assert truth == pytest.approx(0.5, abs=0.08)
    intervals = [effect(500, 0.5, 1e6).effect_interval for _ in range(30)]
    assert sum(low <= truth <= high for low, high in intervals) >= 25
    assert max(high - low for low, high in intervals) < 0.3
    assert effect(3000, 0.0).effect_interval[0] == 0


def test_a_regression_does_not_see_the_other_side(rng):
    x, z, y = laws.talk(rng, 300, True)
    assert cim.ci_test(x, z, y).regressions[0] == cim.ci_test(x, rng.permutation(z), y).regressions[0]


def test_extra_pairs_go_to_the_regression(rng):
    (x, z, y), (more_x, _, more_y) = laws.talk(rng, 200, True), laws.talk(rng, 500, True)
    result = cim.ci_test(x, z, y, extra_x=(more_x, more_y))
    assert [regression.rows for regression in result.regressions] == [700, 200]
    assert result.test_rows == 200 and result.pvalue < 0.05


def test_long_tables_agree_with_the_true_residuals_and_say_what_was_approximated(rng):
    for rows, approximations in ((8000, 0), (16_000, 1), (60_000, 2)):
        y, a, b = rng.normal(size=(3, rows))
        b += 2 * a / np.sqrt(rows)
        fitted, known = cim.ci_test(np.sin(3 * y) + a, abs(y) + b, y), cim.ci_test(a, b, y)
        assert fitted.statistic == pytest.approx(known.statistic, abs=0.25, rel=0.1)  # on the scale of −log p
        assert len(set(fitted.approximations) - {tails.APPROXIMATED}) == approximations


@pytest.mark.parametrize("compiled", [False, True])
def test_passes_over_rows_agree_with_the_dense_product(rng, monkeypatch, compiled):
    monkeypatch.setattr(sharding, "uses_devices", lambda rows: compiled)
    rows, weights = rng.normal(size=(40_001, 3)), rng.normal(size=(3, 2))
    with threadpoolctl.threadpool_limits(2):
        mapped = sharding.map_over_rows(lambda w, block: block @ w, weights, rows)
        summed = sharding.sum_over_rows(lambda _, block: block.T @ block, None, rows)
    np.testing.assert_allclose(mapped, rows @ weights, atol=1e-12)
    np.testing.assert_allclose(summed, rows.T @ rows, atol=1e-8)


def test_the_result_is_immutable_readable_and_json(rng, tmp_path):
    y, a, b = rng.normal(size=(3, 600))
    result = cim.ci_test("cost $x^$", "z", "y<é$", data={"cost $x^$": a, "z": b + a * (y > 0.5), "y<é$": y})
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.pvalue = 1
    assert json.loads(result.to_json())["pvalue"] == result.pvalue
    (profile,) = result.profiles
    assert min(profile.values[-2:]) > max(profile.values[:4])
    assert len(result.plot(tmp_path / "plot.png").axes) == 2 and (tmp_path / "plot.png").stat().st_size
    assert "does not show that they are independent" in str(cim.ci_test(a, b, y))


def test_corrections_for_several_tests():
    assert multiplicity.adjust([0.04, 0.01, 0.03], "holm") == pytest.approx([0.06, 0.03, 0.06])
    assert multiplicity.adjust([0.04, 0.01, 0.03], "bh") == pytest.approx([0.04, 0.03, 0.04])
