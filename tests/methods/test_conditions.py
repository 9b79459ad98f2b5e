"""Conditions that name the unit or the time."""

import numpy as np
import pandas as pd
import pytest
import scipy.signal

from ci_measures import ValidityWarning, ci_test

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


@pytest.mark.parametrize("kind", [int, "category"])
@pytest.mark.parametrize("index", [{"groups": "shop"}, {"groups": "shop", "time": "week"}])
def test_the_effects_of_units_that_are_given_are_no_dependence(index, kind, rng):
    shop, week = np.divmod(np.arange(800), 8)
    effect, (a, b) = 2 * rng.normal(size=100)[shop], rng.normal(size=(2, 800))
    data = pd.DataFrame({"x": effect + a, "z": effect + b, "linked": effect + b + 0.3 * a, "shop": shop, "week": week})
    null, linked = (ci_test("x", z, "shop", data=data.astype({"shop": kind}), **index) for z in ("z", "linked"))
    assert null.pvalue > 0.01 and null.effect_size < 0.1
    assert linked.pvalue < 1e-4 and linked.trustworthy and linked.groups == 100


def test_a_season_is_no_dependence_given_the_date(rng):
    days, (a, b) = np.arange(730), rng.normal(size=(2, 730))
    season, dates = np.sin(2 * np.pi * days / 365) + (days % 7 > 4), pd.Series(pd.date_range("2021", periods=730))
    null, linked = (ci_test(season + a, season + b + slope * a, dates, time=dates) for slope in (0, 0.3))
    assert null.pvalue > 0.01 and null.effect_size < 0.1
    assert linked.pvalue < 1e-4 and linked.trustworthy


def test_serial_noise_is_no_sign_of_a_poor_fit_on_time(rng):
    days, (w, a, b) = np.arange(730), scipy.signal.lfilter([1], [1, -0.9], rng.normal(size=(3, 730)))
    result = ci_test(w + a, w + b + 0.5 * a, np.column_stack([days, w]), time=days)
    assert result.pvalue < 1e-4 and result.trustworthy


def test_a_code_whose_value_is_a_side_marks_no_units(rng):
    codes = rng.integers(100, size=1500)
    effect = rng.normal(size=100)[codes]
    assert ci_test(effect + rng.normal(size=1500), effect, codes).pvalue == 1


@pytest.mark.parametrize("day", ["is_month_start", "is_month_end"])
def test_a_day_of_the_month_is_no_dependence_given_the_date(day, rng):
    dates, (a, b) = pd.Series(pd.date_range("2021", periods=1095)), rng.normal(size=(2, 1095))
    spike = 3.0 * getattr(dates.dt, day)
    null, linked = (ci_test(spike + a, spike + b + slope * a, dates) for slope in (0, 0.2))
    assert null.pvalue > 0.01 and linked.pvalue < 1e-3


@pytest.mark.parametrize("method", ["splitkci", "kci", "rbpt2"])
def test_a_published_test_says_that_it_cannot_fit_a_given_time(method, rng):
    days = np.arange(730)
    x, z = 2 * np.sin(2 * np.pi * days / 90) + rng.normal(size=(2, 730))
    assert ci_test(x, z, days, time=days, method=method).validity_warnings == (ValidityWarning.GIVEN_TIME,)
