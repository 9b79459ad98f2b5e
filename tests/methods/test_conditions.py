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


def in_new_york(times):
    return times.tz_localize("UTC").tz_convert("America/New_York")


# From time stamps and a flag, each gives the columns of Y and the mean that X and Z share.
CALENDAR_EFFECTS = {
    "first_of_month": lambda t, flag: ({"t": t.floor("D")}, t.is_month_start),
    "last_of_month": lambda t, flag: ({"t": t.floor("D")}, t.is_month_end),
    "weekend_for_some": lambda t, flag: ({"t": t.floor("D"), "flag": flag}, flag & (t.day_of_week > 4)),
    "digits": lambda t, flag: ({"t": t.strftime("%Y%m%d").astype(int)}, t.day_of_week > 4),
    "rush_hour": lambda t, flag: ({"t": in_new_york(t)}, in_new_york(t).hour.isin([8, 17])),
    "rush_hour_in_utc": lambda t, flag: ({"t": t}, in_new_york(t).hour.isin([8, 17])),
    "counted_days": lambda t, flag: (
        {"t": (t - t.min().floor("D")).days, "flag": flag},
        (flag - 0.5) * (t.day_of_week > 4),
    ),
    "unix_time": lambda t, flag: ({"t": t.as_unit("s").astype(int)}, (t.hour > 8) & (t.day_of_week < 5)),
    "unknown_times": lambda t, flag: (
        {"t": t.as_unit("s").astype(int) * (t.second > 0)},
        t.day_of_week * t.second.to_numpy().clip(max=1) > 4,
    ),
    "age": lambda t, flag: ({"t": t, "born": t[::-1] - pd.Timedelta(days=365)}, t > t[::-1]),
    "duration": lambda t, flag: ({"start": t, "end": t + pd.to_timedelta(t.second, "min")}, t.second / 50),
}


@pytest.mark.parametrize("effect", CALENDAR_EFFECTS)
def test_an_effect_of_the_calendar_is_no_dependence_given_the_date(effect, rng):
    times = pd.Timestamp("2021") + pd.to_timedelta(rng.integers(2 * 365 * 86_400, size=1200), "s")
    (given, mean), (a, b) = CALENDAR_EFFECTS[effect](times, rng.random(1200) < 0.5), rng.normal(size=(2, 1200))
    mean = 3.0 * np.asarray(mean)
    null, linked = (ci_test(mean + a, mean + b + slope * a, pd.DataFrame(given)) for slope in (0, 0.3))
    assert null.pvalue > 0.01 and linked.pvalue < 1e-4


@pytest.mark.parametrize("method", ["splitkci", "kci", "rbpt2"])
def test_a_published_test_says_that_it_cannot_fit_a_given_time(method, rng):
    days = np.arange(730)
    x, z = 2 * np.sin(2 * np.pi * days / 90) + rng.normal(size=(2, 730))
    assert ci_test(x, z, days, time=days, method=method).validity_warnings == (ValidityWarning.GIVEN_TIME,)


def test_a_panel_of_one_unit_is_a_series(rng):
    y, (a, b, shared), days = rng.normal(size=(600, 4)), rng.normal(size=(3, 600)), np.arange(600)
    x, z, given = 2 * y.max(axis=1) + shared + a, 2 * y.max(axis=1) + shared + b, np.column_stack([y, days])
    panel, series = (ci_test(x, z, given, time=days, groups=groups) for groups in (np.zeros(600), None))
    assert panel.effect_size == pytest.approx(series.effect_size) and panel.pvalue < 1e-6


def test_a_dependence_that_changes_its_sign_at_weekends_is_beyond(rng):
    dates, (a, b) = (
        pd.Timestamp("2020") + pd.to_timedelta(rng.integers(1400, size=3000), "D"),
        rng.normal(size=(2, 3000)),
    )
    assert ci_test(a, b + a * np.where(dates.day_of_week > 4, 0.75, -0.3), dates).verdict == "beyond"


def days(counts):
    return pd.Series(pd.Timestamp("2020") + pd.to_timedelta(counts, unit="D"))


def test_a_side_with_extra_pairs_has_a_calendar_too(rng):
    day = days(rng.integers(0, 1400, 1200))
    x, z = 3 * (day.dt.day == 1).to_numpy() + rng.normal(size=(2, 1200))
    result = ci_test(x[:800], z[:800], day[:800], extra_x=(x[800:], day[800:]), extra_z=(z[800:], day[800:]))
    assert result.pvalue > 0.01 and all("day of the month" in fit.kernel for fit in result.regressions)


@pytest.mark.parametrize("written", [lambda day: day, lambda day: day.dt.strftime("%Y%m%d").astype(int)])
def test_dependence_on_a_dates_weekday_is_found(written, rng):
    day, (y, noise) = days(rng.integers(0, 1400, 800)), rng.normal(size=(2, 800))
    assert ci_test(written(day), y + noise + (day.dt.day_of_week > 4), y).verdict == "beyond"


def test_two_dates_that_follow_a_count_of_days_share_no_time_of_day(rng):
    count = rng.uniform(0, 1400, 800)
    assert ci_test(*(days(count + rng.exponential(0.1, 800)) for _ in "xz"), count).pvalue > 0.01
