"""Ordinary data on which a test can be wrong with confidence."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from ci_measures import ValidityWarning, ci_test
from ci_measures.residuals import features

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def results(case, repeats, **options):
    return [ci_test(*case(np.random.default_rng(seed)), seed=seed, **options) for seed in range(repeats)]


def rejections(found):
    return sum(result.pvalue <= 0.05 for result in found)


@pytest.mark.parametrize("method", ["auto", "gcm"])
def test_a_surcharge_on_a_few_rows_of_a_formula_is_found(rng, method):
    size, is_charged = rng.uniform(10, 90, 800), rng.random(800) < 0.04
    assert ci_test(5 + 3 * size + 12 * is_charged, is_charged, size, method=method).pvalue < 0.01


def test_noise_in_a_part_of_the_range_is_tested(rng):
    size, group = rng.gamma(4, size=1200), rng.random(1200) < 0.5
    discretion = (size > 5) * (group + rng.normal(size=1200) / 2)
    assert ci_test(10 * size + discretion, group, size).pvalue < 0.001


def test_r_squared_is_that_of_new_rows(rng):
    y, noise = rng.normal(size=(300, 25)), rng.normal(size=(2, 300))
    x = np.tanh(y.sum(axis=1) / 5) + noise[0] / 2
    assert ci_test(x, noise[1], y).regressions[0].r_squared < 1 - (noise[0] / 2).var() / x.var() + 0.01


def test_levels_that_the_selection_sample_would_miss_are_fitted():
    def case(rng):
        shop = rng.permutation(np.r_[rng.integers(5, size=24_760), np.repeat(np.arange(5, 125), 2)])
        return *(5 * rng.normal(size=125)[shop] + rng.normal(size=(2, len(shop)))), np.char.add("s", shop.astype(str))

    assert min(result.pvalue for result in results(case, 2)) > 0.01


def test_a_band_too_narrow_to_fit_is_no_finding(rng):
    y = rng.uniform(0, 100, 260_000)
    x, z = np.sin(y / 10) + 8 * (abs(y - 40) < 0.012) + rng.normal(size=(2, len(y))) > 3
    assert ci_test(x, z, y).pvalue > 0.05


def test_many_levels_on_many_more_rows_are_no_cause_for_a_warning(rng):
    shop, (a, b) = rng.integers(750, size=20_000), rng.normal(size=(2, 20_000))
    shared = 2 * rng.normal(size=750)[shop]
    result = ci_test(shared + a, shared + b + 0.05 * a, shop.astype(str))
    assert result.pvalue < 1e-3 and result.trustworthy


def shops(rng, response, kind=str, dependence=0.0, levels=60, rows=1800):
    shop, (price, a, b) = rng.integers(levels, size=rows), rng.normal(size=(3, rows))
    base, slope = rng.normal(size=(2, levels))[:, shop]
    shared = base + slope * response(price)
    return shared + a, shared + b + dependence * a, pd.DataFrame({"shop": shop.astype(kind), "price": price})


@pytest.mark.parametrize("kind, response", [(str, np.positive), (int, np.positive), (str, np.square)])
def test_each_of_many_levels_may_have_its_own_slope(kind, response):
    assert min(result.pvalue for result in results(lambda rng: shops(rng, response, kind), 2)) > 0.005


def test_dependence_is_found_beside_the_levels_slopes(rng):
    result = ci_test(*shops(rng, np.positive, dependence=0.2))
    assert result.pvalue < 1e-3 and result.trustworthy and "slopes(shop, price)" in result.regressions[0].kernel


def test_curves_that_are_too_many_to_fit_are_charged_for(rng):
    result = ci_test(*shops(rng, lambda price: 3 * np.sin(4 * price), levels=40, rows=800))
    assert result.pvalue > 0.05 and "shared error" in result.approximations[0]


def jobs_in_cities(rng, levels, kind=str, dependence=0.0, rows=2000):
    """Each cell of some categories has an effect of its own, and Y has idle columns too."""
    codes, (a, b, *numbers) = rng.integers(levels, size=(rows, len(levels))).T, rng.normal(size=(6, rows))
    shared = 0.45 * rng.normal(size=levels)[*codes] + rng.normal(size=levels[0])[codes[0]]
    columns = [*codes.astype(kind), *rng.integers(4, size=(2, rows)).astype(kind), *numbers]
    return shared + a, shared + b + dependence * a, pd.DataFrame(dict(enumerate(columns))).add_prefix("c")


@pytest.mark.parametrize("levels, kind", [((30, 12), str), ((30, 12), int), ((5, 5, 5), int)])
def test_an_interaction_of_categories_is_fitted(levels, kind, rng):
    assert ci_test(*jobs_in_cities(rng, levels, kind)).pvalue > 0.005
    result = ci_test(*jobs_in_cities(rng, levels, kind, dependence=0.25))
    cells = ", ".join(f"c{index}" for index in range(len(levels)))
    assert result.pvalue < 1e-3 and all(f"({cells})" in regression.kernel for regression in result.regressions)


@pytest.mark.parametrize("kind", [str, int])
def test_cells_that_are_too_many_to_fit_are_charged_for(kind, rng):
    result = ci_test(*jobs_in_cities(rng, (60, 40), kind))
    assert result.pvalue > 0.01 and "shared error" in result.approximations[0]


@pytest.mark.parametrize("kind", [str, int])
def test_codes_made_of_digits_are_fitted_level_by_level(kind):
    def case(rng):
        code = rng.integers(60, size=500)
        return *(rng.normal(size=60)[code] + rng.normal(size=(2, 500))), (7000 + code).astype(kind)

    found = results(case, 5)
    assert min(result.pvalue for result in found) > 0.005
    assert all(40 < regression.degrees_of_freedom < 90 for result in found for regression in result.regressions)


def test_a_cycle_in_the_condition_is_fitted():
    def case(rng):
        hour = rng.uniform(0, 24 * 200, 600)
        return *(np.cos(2 * np.pi * hour / 24) + rng.normal(size=(2, 600))), hour

    found = results(case, 5)
    assert min(result.pvalue for result in found) > 0.005
    assert all("cycle" in regression.kernel for result in found for regression in result.regressions)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_off_is_no_variable(rng, dtype):
    y, z = rng.normal(size=(2, 400)).astype(dtype)
    result = ci_test((z + dtype(0.7)) - z, z, y)
    assert result.pvalue == 1 and any("round-off" in warning for warning in result.warnings)


def test_copied_rows_are_grouped_and_ties_are_not(rng):
    y, a, b = rng.normal(size=(3, 150))
    rows = rng.integers(150, size=450)
    copied = ci_test(a[rows], b[rows], y[rows] > 0)
    assert copied.pvalue == ci_test(a[rows], b[rows], y[rows] > 0, groups=rows).pvalue
    assert copied.groups == len(set(rows)) and "copies" in copied.warnings[0] and not copied.validity_warnings
    assert not ci_test(*rng.integers(5, size=(3, 450))).warnings


@pytest.mark.parametrize("hits", [2, 3, 5])
def test_rare_events_get_about_the_p_value_of_fishers_test(hits):
    exposed, event = np.arange(1500) < 15, (np.arange(1500) < hits) | (np.arange(1500) >= 1480)
    exact = scipy.stats.fisher_exact([[hits, 15 - hits], [20, 1465]]).pvalue
    assert exact / 2 < ci_test(event, exposed).pvalue < 6 * exact


def test_the_interval_holds_zero_whenever_the_test_accepts():
    def case(rng):
        y = rng.normal(size=600)
        return *(rng.random((2, 600)) < 0.01 * np.exp(y)), y

    found = results(case, 20)
    assert rejections(found) <= 3
    assert all(result.effect_interval[0] == 0 for result in found if result.pvalue > 0.05)


def test_dependence_that_one_column_of_many_switches_is_found():
    def case(rng):
        y, (a, b) = rng.normal(size=(500, 10)), rng.normal(size=(2, 500))
        return y[:, 0] + a, b + 0.4 * a * np.sign(y[:, 7]), y

    assert rejections(results(case, 4)) == 4


def test_rbpt2_is_not_trusted_on_its_own_training_rows(rng):
    y, a, b = rng.normal(size=(3, 200))
    assert ci_test(y + a, y + b, y, method="rbpt2", split=False).validity_warnings == (ValidityWarning.IN_SAMPLE,)
    assert not ci_test(y + a, y + b, y, method="rbpt2").validity_warnings


def test_a_validity_warning_is_text_and_spoils_only_a_small_pvalue(rng):
    y, a, b = rng.normal(size=(3, 300))
    large, small = (ci_test(a, b + link * a, y, method="circe") for link in (0, 1))
    assert (
        large.validity_warnings == small.validity_warnings == (ValidityWarning.ONE_REGRESSION,)
        and "method='auto'" in small.warnings[0]
    )
    assert large.pvalue > 0.1 and large.trustworthy and not small.trustworthy
    assert type(small.to_dict()["warnings"][0]) is str


def test_gaps_agree_with_least_squares(rng):
    y, noise = rng.normal(size=(2, 3000))
    group = np.where(rng.random(3000) < 0.01, "small", np.where(y + rng.normal(size=3000) > 0, "a", "b"))
    x = 100 * (2 * y + noise - 0.8 * (group == "small"))
    result = ci_test("pay", "group", "y", data={"pay": x, "group": group, "y": y})
    design = np.column_stack([group == "small", y, np.ones(3000)])
    error = 100 * np.sqrt(np.linalg.inv(design.T @ design)[0, 0])
    gap = result.gaps[0]
    assert (gap.column, gap.group, gap.target, gap.rows) == ("group", "small", "pay", (group == "small").sum())
    assert gap.gap == pytest.approx(np.linalg.lstsq(design, x)[0][0], abs=error / 4)
    assert gap.interval[1] - gap.gap == pytest.approx(2.4 * error, rel=0.25)  # three intervals hold at once
    assert "group=small" in str(result) and result.to_dict()["gaps"][0]["gap"] == gap.gap
    assert result.plot().axes[1].get_xlabel().startswith("gap in pay")


def test_gaps_cover_their_true_value():
    def case(rng):
        y = rng.normal(size=300)
        member = rng.logistic(size=300) < 2 * y
        return np.sin(2 * y) + member + rng.normal(size=300) / 2, member, y

    gaps = [next(gap for gap in result.gaps if gap.group == "True") for result in results(case, 40)]
    assert sum(gap.interval[0] <= 1 <= gap.interval[1] for gap in gaps) >= 35
    assert np.mean([gap.gap for gap in gaps]) == pytest.approx(1, abs=0.04)


def test_too_many_levels_on_both_sides_are_refused_before_any_regression(rng):
    x, z = np.char.add("k", rng.integers(1000, size=(2, 30_000)).astype(str))
    stages = []
    with pytest.raises(ValueError, match="beyond the limit"):
        ci_test(x, z, rng.normal(size=30_000), progress=stages.append)
    assert stages == []


def test_levels_beyond_memory_share_features_and_the_result_says_so(rng, monkeypatch):
    monkeypatch.setattr(features, "LARGE_ENTRIES", 2000 * 70)
    level, (y, noise) = rng.integers(100, size=2000), rng.normal(size=(2, 2000))
    names = np.char.add("k", level.astype(str))
    found = ci_test(y + noise + rng.normal(size=100)[level] / 2, names, y)
    assert found.pvalue < 0.001 and "share 70 random features" in found.approximations[0]
    assert ci_test(y + noise, names, y).pvalue > 0.05


def test_copies_of_rows_of_integers_are_told_from_close_dependence(rng):
    age, (a, b) = rng.integers(20, 40, 200), rng.integers(60, size=(2, 200))
    rows = rng.permutation(np.arange(400) // 2)
    assert "copies" in ci_test((age + a)[rows], (age + b)[rows], age[rows]).warnings[0]
    score = rng.integers(100, size=400)
    assert ci_test(score, score + (rng.random(400) < 0.2), rng.integers(3, size=400)).groups is None


def test_many_bands_in_one_column_are_fitted():
    def case(rng):
        y = rng.uniform(0, 24, 1500)
        return *(np.floor(y) + rng.normal(size=(2, 1500)) / 10), y

    assert min(result.pvalue for result in results(case, 4)) > 0.01


def test_rare_events_count_once_in_a_unit_that_shares_them():
    exposed, event = np.arange(1500) < 15, (np.arange(1500) < 5) | (np.arange(1500) >= 1480)
    assert ci_test(event, exposed, groups=np.arange(1500) % 500).pvalue < 1e-4
    assert ci_test(event, exposed, groups=np.arange(1500) // 5).pvalue > 0.02


@pytest.mark.parametrize("wild", [lambda rng: 1e6, lambda rng: 1e6 * rng.normal(size=1500)])
def test_wild_values_in_a_few_percent_of_the_rows_hide_no_dependence(wild, rng):
    y, (a, b) = rng.normal(size=(1500, 2)), rng.normal(size=(2, 1500))
    z = np.where(rng.random(1500) < 0.07, wild(rng), y[:, 0] + a)
    assert ci_test(y[:, 0] + b + a / 2, z, y).verdict == "beyond" and ci_test(y[:, 0] + b, z, y).pvalue > 0.01


def test_rows_of_zeros_are_neither_one_unit_nor_a_shared_error(rng):
    is_active, (a, b) = rng.random(1500) < 0.5, rng.normal(size=(2, 1500))
    y = is_active[:, None] * rng.lognormal(size=(1500, 3))
    x, z, linked = (is_active * np.exp(y[:, 0] ** 0.5 + noise) for noise in (a, b, b + a / 2))
    result = ci_test(x, linked, y)
    assert result.verdict == "beyond" and result.groups is None and ci_test(x, z, y).pvalue > 0.01


@pytest.mark.parametrize("departments", [2, 50])
@pytest.mark.parametrize("copies", [1, 3])
def test_zeros_in_many_cells_are_not_copies(departments, copies, rng):
    department, group, chance = rng.integers(departments, size=3000), rng.random(3000) < 0.5, rng.random(3000)
    amount, rows = rng.lognormal(size=3000), np.repeat(np.arange(3000), copies)
    fair, unfair = (
        ci_test(((chance < 0.35 + gap * group) * amount)[rows], group[rows], department[rows].astype(str))
        for gap in (0, 0.3)
    )
    assert fair.pvalue > 0.01 and unfair.pvalue < 1e-6
    assert unfair.groups is None if copies == 1 else unfair.groups == pytest.approx(3000, rel=0.02)


def test_gaps_in_huge_numbers_do_not_overflow(rng):
    y, noise = rng.normal(size=(2, 100))
    small, huge = (ci_test(scale * (y + noise), np.arange(100) % 2 == 0, y).gaps[0] for scale in (1, 1e200))
    assert np.divide(huge.interval, 1e200) == pytest.approx(small.interval)


def test_a_result_for_a_huge_y_can_be_saved(rng):
    y, a, b = rng.uniform(1, 1.7, (3, 200))
    assert all(
        1e307 < place < 2e307 for place in json.loads(ci_test(a, b, y * 1e307).to_json())["profiles"][0]["places"]
    )


def test_a_common_placeholder_hides_no_dependence_in_small_noise(rng):
    y, a, b = rng.normal(size=(3, 5000))
    x = np.where(rng.random(5000) < 0.3, -999, 10 * y + a)
    assert ci_test(x, 10 * y + b + 0.6 * a, y).verdict == "beyond"


def test_the_square_of_a_long_tailed_column_is_fitted():
    def case(rng, slope=0):
        y, (a, b) = rng.standard_cauchy(600), rng.normal(size=(2, 600))
        return y**2 + a, y**2 + b + slope * a, y

    assert min(result.pvalue for result in results(case, 8)) > 0.01
    assert all(result.pvalue < 1e-6 for result in results(lambda rng: case(rng, 0.6), 8))


def test_effects_that_add_on_another_scale_are_no_finding():
    def case(rng):
        codes = rng.integers(9, size=(4, 3000))
        index = 1.5 * np.take_along_axis(rng.normal(size=(4, 9)), codes, axis=1).sum(axis=0)
        return *(index + rng.logistic(size=(2, 3000)) > 0), codes.T.astype(str)

    found = results(case, 3)
    assert min(result.pvalue for result in found) > 0.01
    assert not any("shared error" in text for result in found for text in result.approximations)


@pytest.mark.parametrize("ratio", [10, 1000])
def test_rows_on_a_small_scale_count_like_the_others(ratio, rng):
    is_small, (a, b) = rng.random(2000) < 0.3, rng.normal(size=(2, 2000))
    scale = np.where(is_small, 1, ratio)
    assert ci_test(scale * (10 + a), scale * (10 + b), is_small).pvalue > 0.01
    result = ci_test(scale * (10 + a), scale * (10 + np.where(is_small, 0.9 * a + 0.44 * b, b)), is_small)
    assert result.pvalue < 1e-6 and result.verdict != "within"


def test_dependence_on_the_difference_of_two_close_columns_is_found(rng):
    y, price, discount, noise = rng.normal(size=(4, 600))
    z = np.column_stack([price, price - 0.02 * discount])
    assert ci_test(y + noise, z, y).pvalue > 0.01 and ci_test(y + noise + discount, z, y).verdict == "beyond"


def test_a_category_of_many_levels_hides_no_curve_in_a_number_beside_it():
    def case(rng):
        y, age, noise = rng.normal(size=(3, 1000))
        return y + noise + 0.6 * age**2, pd.DataFrame({"state": rng.integers(50, size=1000).astype(str), "age": age}), y

    assert max(result.pvalue for result in results(case, 4)) < 1e-3


def test_dependence_on_the_day_of_the_month_is_found(rng):
    days, (y, noise) = pd.to_datetime(rng.integers(18_000, 19_000, 1000), unit="D"), rng.normal(size=(2, 1000))
    assert ci_test(y + noise + 2 * (days.day <= 5), pd.Series(days), y).pvalue < 1e-6


def test_a_fee_that_y_adds_to_both_sides_is_neither_a_finding_nor_hides_one():
    def case(rng, dependence=0.0):
        y, (a, b) = rng.uniform(0, 10, (80, 2)), rng.normal(size=(2, 80))
        with_and_without = np.outer((y > 5).all(axis=1), [0, 0.1])
        return a[:, None] + with_and_without, (b + dependence * a)[:, None] + with_and_without, y

    assert rejections(results(case, 6)) <= 1 and rejections(results(lambda rng: case(rng, 0.8), 6)) == 6


def test_cells_of_one_row_each_are_no_finding():
    def case(rng):
        cells = rng.integers([10, 8], size=(80, 2))
        return *(2 * rng.normal(size=(10, 8))[*cells.T] + rng.normal(size=(2, 80))), cells.astype(str)

    assert rejections(results(case, 10)) <= 3


@pytest.mark.parametrize("step", [1, 0.25])
def test_coarse_rounding_is_neither_a_finding_nor_hides_one(step):
    def case(rng, dependence=0.0):
        y, (a, b) = rng.normal(50, 8, (400, 2)), rng.normal(size=(2, 400))
        return *(step * np.rint(y @ [0.7, 0.4] + 0.3 * noise) for noise in (a, b + dependence * a)), y

    assert rejections(results(case, 5)) <= 1 and rejections(results(lambda rng: case(rng, 0.5), 2)) == 2


def test_only_a_grid_that_is_coarser_than_the_noise_has_rounding_waves(rng):
    mean, noise = rng.normal(0, 10, 500), 0.3 * rng.normal(size=500)
    rounded = np.append(np.rint(mean + noise)[1:], 0.37)  # one value is off the grid
    waves = features.rounding_waves(rounded, np.rint(mean + noise) - mean)
    np.testing.assert_allclose(waves[:, 0], np.cos(2 * np.pi * mean), atol=1e-9)
    assert not features.rounding_waves(rounded, 5 * noise).size
    assert not features.rounding_waves(mean, 1e-4 * noise).size


def test_a_square_of_one_of_many_columns_is_beyond_the_margin(rng):
    y, z = rng.normal(size=1000), rng.normal(size=(1000, 18))
    assert ci_test(y + z[:, 11] ** 2 + 0.3 * rng.normal(size=1000), z, y).verdict == "beyond"


def test_a_short_survey_with_many_items_is_not_interpolated(rng):
    items, (a, b) = rng.integers(1, 6, (90, 36)), rng.normal(size=(2, 90))
    assert all(fit.degrees_of_freedom < 60 for fit in ci_test(a, b, items).regressions)


def test_one_coincidence_is_no_rarer_than_chance_makes_it():
    found = results(lambda rng: (np.arange(200) == 0, np.arange(200) == 0, rng.normal(size=200)), 3)
    assert min(result.pvalue for result in found) >= 1 / 200


def test_gaps_that_rest_on_the_regressions_are_beyond_only_with_a_small_pvalue():
    def case(rng):
        score = rng.normal(size=70)
        return *(score + 0.1 * rng.normal(size=(2, 70)) > 0), score

    unsupported = [result for result in results(case, 30) if result.pvalue > 0.05]
    assert any(cell.least > result.margin for result in unsupported for cell in result.cells)
    assert all(result.verdict == "inconclusive" for result in unsupported)


def test_more_columns_than_rows_are_named_as_the_cause(rng):
    results = [ci_test(*rng.normal(size=(2, 40)), rng.normal(size=(40, 70))) for _ in range(6)]
    exact = [result for result in results if result.pvalue == 1]  # the others are shrunk enough to leave residuals
    assert exact and all("70 conditioning columns can fit any 40 rows" in result.warnings[0] for result in exact)
    assert min(result.pvalue for result in results) > 0.05


@pytest.mark.parametrize("recorded", [np.rint, np.sign])
def test_coarse_values_in_matched_pairs_are_neither_a_finding_nor_hide_one(recorded):
    def case(rng, dependence=0.0):
        pair, (a, b) = rng.permutation(300) // 2, rng.normal(size=(2, 300))
        effect = 2 * rng.normal(size=150)[pair]
        return recorded(effect + a), recorded(effect + b + dependence * a), pair.astype(str)

    assert rejections(results(case, 6)) <= 1 and rejections(results(lambda rng: case(rng, 2.0), 2)) == 2


@pytest.mark.parametrize(("rows", "events"), [(60, 3), (150, 6)])
def test_a_few_exceptions_to_a_formula_of_whole_numbers_are_found(rows, events):
    def case(rng):
        score, is_flagged = np.rint(rng.normal(70, 12, rows)), rng.permutation(rows) < events
        return score + 2 * is_flagged, is_flagged, score

    assert rejections(results(case, 5)) >= 4


def test_the_regressions_do_not_inflate_the_effect_size_of_wide_sides():
    def case(rng):
        y = rng.normal(size=(200, 5))
        return *(y[:, :1] + rng.normal(size=(2, 200, 5))), y

    assert np.mean([result.effect_size for result in results(case, 6)]) < 0.085  # uncorrected, it is 0.12


@pytest.mark.parametrize(("size", "kind"), [(2, str), (2, int), (3, str)])
def test_a_treatment_of_one_in_each_block_is_neither_a_finding_nor_hidden(size, kind):
    def case(rng, effect=0.0):
        block, place = np.divmod(rng.permutation(40 * size), size)
        outcome = 3 * rng.normal(size=40)[block] + rng.normal(size=40 * size) + effect * (place == 0)
        return outcome, place == 0, block.astype(kind)

    assert rejections(results(case, 20)) <= 3 and rejections(results(lambda rng: case(rng, 1.2), 5)) >= 3


@pytest.mark.parametrize("kind", [str, int])
def test_one_winner_and_one_treated_row_in_each_pair_are_no_finding(kind):
    def case(rng):
        pair, place = np.divmod(rng.permutation(160), 2)
        return *(place == rng.integers(2, size=(2, 80))[:, pair]), pair.astype(kind)

    found = results(case, 15)
    assert rejections(found) <= 2 and all("80 small blocks" in str(result) for result in found)


def test_an_effect_within_pairs_is_found_beside_a_covariate():
    def case(rng):
        pair, (age, a, b) = np.arange(300) // 2, rng.normal(size=(3, 300))
        mean = age + rng.normal(size=150)[pair]
        return mean + a + 0.6 * b, mean + b, pd.DataFrame({"pair": pair.astype(str), "age": age})

    found = results(case, 4)
    assert rejections(found) == 4 and all(result.trustworthy for result in found)


def test_a_latin_square_is_no_finding():
    def case(rng):
        row, column = np.divmod(np.arange(36), 6)
        treatment = (rng.permutation(6)[row] + rng.permutation(6)[column]) % 6
        outcome = rng.normal(size=6)[row] + rng.normal(size=6)[column] + rng.normal(size=36) / 2
        return outcome, treatment.astype(str), np.column_stack([row, column]).astype(str)

    assert rejections(results(case, 20)) <= 2


@pytest.mark.parametrize("is_sorted", [False, True])
def test_more_integer_codes_than_can_be_fitted_are_no_finding(rng, is_sorted):
    family = (np.arange(2400) if is_sorted else rng.permutation(2400)) // 2
    assert ci_test(*(rng.normal(size=1200)[family] + rng.normal(size=(2, 2400))), family).pvalue > 0.05


def test_rare_events_that_never_coincide_are_no_finding():
    def case(rng):
        y = rng.normal(size=1000)
        return *(rng.random((2, 1000)) < 0.02 * np.exp(y / 2)), y

    assert rejections(results(case, 15)) <= 2  # their slightly negative covariance has almost no bootstrap variance


def test_a_weak_interaction_with_about_one_row_to_a_cell_is_charged_for():
    def case(rng):
        cells = rng.integers([60, 40], size=(2000, 2))
        return *(0.4 * rng.normal(size=(60, 40))[*cells.T] + rng.normal(size=(2, 2000))), cells.astype(str)

    assert rejections(results(case, 12)) <= 1


def test_bands_of_a_column_are_a_function_of_it_on_a_long_table_too(rng):
    y = rng.normal(size=(30_000, 2))
    result = ci_test(np.digitize(y[:, 0], [-1, 0, 1.2]), y[:, 1] + rng.normal(size=30_000), y)
    assert result.pvalue == 1 and "is a function of" in result.warnings[0]


def _rush_hours(hours):
    peaks = np.exp(-(((hours % 24 - 8) / 1.2) ** 2)) + np.exp(-(((hours % 24 - 17.5) / 1.5) ** 2))
    return 8 * peaks * np.where(hours // 24 % 7 < 5, 1, 0.2)


def _daylight(hours):
    return 12 * np.maximum(0, -np.cos(2 * np.pi * hours / 24) - 0.3 * np.cos(2 * np.pi * hours / 8760))


@pytest.mark.parametrize("profile", [_rush_hours, _daylight])
def test_a_daily_cycle_that_changes_with_the_week_or_the_season_is_fitted(profile, rng):
    hours, (a, b) = rng.uniform(0, 8760, 1000), rng.normal(size=(2, 1000))
    mean = profile(hours)
    result = ci_test(mean + a, mean + b, hours)
    assert result.pvalue > 0.01 and ci_test(mean + a, mean + b + a / 2, hours).pvalue < 1e-6
    assert (1 - result.regressions[0].r_squared) * np.var(mean + a) < 1.3
