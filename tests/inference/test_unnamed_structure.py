"""Units and time that the caller did not name, and sorted files that have neither."""

import numpy as np
import pytest
import scipy.signal

from ci_measures import ValidityWarning, ci_test
from ci_measures.methods import serial, sorting

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def following(rng, memory, lag=1, rows=700):
    """Two independent series, each of which follows its value of `lag` rows ago."""
    feedback = np.r_[1, np.zeros(lag - 1), -memory]
    return scipy.signal.lfilter([np.sqrt(1 - memory**2)], feedback, rng.normal(size=(2, 2 * rows)))[:, rows:]


def test_lag_scores_match_the_dense_formula(rng):
    values = rng.standard_t(4, size=(60, 3))
    centred = values - values.mean(axis=0)
    products = [np.diagonal(centred @ centred.T, lag) for lag in range(1, 31)]
    np.testing.assert_allclose(serial.lag_scores(values), [p.sum() / np.linalg.norm(p) for p in products], atol=1e-9)


def test_a_trend_of_steps_and_slopes_is_taken_out_whole():
    row = np.arange(400.0)
    trend = np.where(row < 170, row / 100, 9 - row / 50)[:, None]
    unsorted = sorting.Keys(np.zeros(2, bool), np.zeros(1, int))
    np.testing.assert_allclose(sorting.without_trend(trend, unsorted), 0, atol=1e-9)


@pytest.mark.parametrize(("memory", "lag"), [(0.9, 7), (-0.9, 1)])
def test_weekly_and_alternating_series_are_taken_as_in_time(rng, memory, lag):
    result = ci_test(*following(rng, memory, lag), rng.normal(size=700))
    assert result.time_blocks < 200 and result.groups == (lag if lag > 1 else None) and not result.validity_warnings


def test_a_slow_drift_under_noise_is_taken_as_in_time(rng):
    x, z = following(rng, 0.98, rows=1000) + rng.normal(size=(2, 1000))
    assert ci_test(x, z).time_blocks < 100


@pytest.mark.parametrize(("units", "waves"), [(40, 15), (300, 2)])
def test_a_panel_that_is_stored_by_wave_is_tested_as_if_it_were_named(rng, units, waves):
    wave, unit = np.divmod(np.arange(units * waves), units)
    x, z = rng.normal(size=(2, units))[:, unit] + rng.normal(size=(2, len(unit))) / 2
    y = rng.normal(size=len(unit))
    assert ci_test(x, z, y).pvalue == pytest.approx(ci_test(x, z, y, groups=unit, time=wave).pvalue, abs=0.05)


def test_a_sorted_file_is_not_taken_as_in_time(rng):
    y, a, b, shared = rng.normal(size=(4, 500))
    order = np.argsort(shared)
    result = ci_test((y + a + shared)[order], (y + b + shared)[order], y[order])
    assert result.time_blocks is None and result.pvalue < 1e-6


@pytest.mark.parametrize("keys", ["yzx", "yz", "yx", "x", "z"])
def test_a_file_that_is_sorted_by_its_columns_keeps_its_power(rng, keys):
    y, z = rng.integers(5, size=(2, 1000))
    table = {"x": y + 0.4 * z + rng.normal(size=1000), "z": z, "y": y}
    order = np.lexsort([table[key] for key in keys[::-1]])
    result = ci_test(*(column[order] for column in table.values()))
    assert result.time_blocks is None and result.pvalue < 1e-6 and result.trustworthy


def test_sorting_by_z_does_not_hide_repeated_units(rng):
    person = np.repeat(np.arange(40), 20)
    result = ci_test(rng.normal(size=40)[person] + 0.5 * rng.normal(size=800), person < 20, rng.normal(size=800))
    assert result.time_blocks is not None


@pytest.mark.parametrize("noise", [0, 0.5])
def test_a_property_of_units_groups_its_rows(rng, noise):
    unit, (effect, z), y = rng.integers(40, size=800), rng.normal(size=(2, 40)), rng.normal(size=800)
    x = effect[unit] + noise * (y + rng.normal(size=800))
    found, named = ci_test(x, z[unit], y), ci_test(x, z[unit], y, groups=unit)
    assert found.groups == 40 and found.pvalue == pytest.approx(named.pvalue, abs=0.1)
    assert ValidityWarning.REPEATED_UNITS in ci_test(x, z[unit], y, method="gcm").validity_warnings
    assert ci_test(np.exp(z[unit]), z[unit], y).pvalue < 0.01


@pytest.mark.parametrize("values", ["doses", "codes", "zeros"])
def test_values_that_repeat_for_other_reasons_mark_no_units(rng, values):
    level, (dose, effect) = rng.integers(40, size=2000), rng.normal(size=(2, 40))
    z, mean = {
        "doses": (dose[level], np.sin(dose[level])),
        "codes": (level, effect[level]),
        "zeros": (np.where(level < 20, 0, dose[level]), np.where(level < 20, 0, effect[level])),
    }[values]
    assert ci_test(mean + rng.normal(size=2000), z, rng.normal(size=2000)).groups is None


def test_the_scores_of_a_model_on_categories_mark_no_units(rng):
    cell, (score, share) = rng.integers(40, size=2000), rng.random((2, 40))
    result = ci_test(score[cell], rng.random(2000) < share[cell], rng.random(2000) < 0.5)
    assert result.groups is None and result.trustworthy


@pytest.mark.parametrize("doses", [2, 5, 24])
def test_doses_in_rotation_are_not_taken_as_time(rng, doses):
    dose, (y, noise) = np.arange(480) % doses / doses, rng.normal(size=(2, 480))
    result = ci_test(y + 3 * dose + noise, dose, y)
    assert result.time_blocks is None and result.pvalue < 1e-6 and result.trustworthy


def test_a_table_of_counts_may_be_written_out_in_any_order(rng):
    cells = rng.permutation(np.indices((2, 2, 3)).reshape(3, -1).T)
    result = ci_test(*np.repeat(cells, np.where(cells[:, 0] == cells[:, 1], 65, 35), axis=0).T)
    assert result.time_blocks is None and result.pvalue < 1e-4 and result.trustworthy


def test_sorting_by_a_property_of_units_does_not_hide_them(rng):
    unit, (x, effect) = np.repeat(np.arange(40), 15), rng.normal(size=(2, 40))
    assert ci_test(np.sort(x)[unit], effect[unit] + rng.normal(size=600), rng.normal(size=600)).time_blocks is not None


def test_a_label_in_a_few_runs_keeps_its_power_and_gets_a_warning(rng):
    label = np.arange(700) // 70 % 2 == 1
    result = ci_test(2 * label + following(rng, 0.8)[0], label, rng.random(700) < 0.5)
    assert result.pvalue < 1e-6 and result.validity_warnings == (ValidityWarning.ORDERED,)


def test_a_file_that_is_sorted_within_an_unused_column_keeps_its_power(rng):
    y, department, z = rng.normal(size=1000), rng.integers(8, size=1000), rng.random(1000) < 0.5
    x = y + rng.normal(size=1000) + 0.6 * z
    order = np.lexsort((x, z, department))
    result = ci_test(x[order], z[order], y[order])
    assert result.pvalue < 1e-8 and result.time_blocks is None
