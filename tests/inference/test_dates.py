"""The calendar's view of dates."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ci_measures import ci_test
from ci_measures.data.tables import columns, files
from ci_measures.inference import dates

TIMES = pd.date_range("1969-12-30 00:30", periods=400, freq="1001min", tz="America/New_York")


def from_file(path):
    pd.DataFrame({"t": TIMES, "other": 1}).to_csv(path, index=False)
    return [files.read_table(path, needed=["t"]).column("t")]


@pytest.mark.parametrize("source", ["pandas", "polars", "file"])
def test_the_calendar_is_that_of_the_local_clock(source, tmp_path):
    series = pl.from_pandas(pd.Series(TIMES)) if source == "polars" else pd.Series(TIMES)
    (column,) = from_file(tmp_path / "t.csv") if source == "file" else columns.from_values("t", series)
    rows = np.arange(400)[::-3]
    found, local = columns.as_variable(dates.calendar([column.take(rows)]), len(rows)).values.T, TIMES[rows]
    weekday, day = (pd.factorize(v)[0] for v in (local.day_of_week, np.where(local.is_month_end, 31, local.day)))
    np.testing.assert_array_equal(found, [3600 * local.hour + 60 * local.minute, weekday, day, local.day_of_year - 1])


@pytest.mark.parametrize("values", [[20230703, 20231332], [20230703, 30230703], [1.5, 2.5]])
def test_other_numbers_are_no_dates(values):
    assert dates.calendar([columns.number("n", np.array(values))]) == []


def test_a_date_that_marks_an_open_end_has_a_calendar():
    ends = np.array(["2020-01-01T08:30", "0001-01-01", "9999-12-31T23:59"], "datetime64[s]")
    assert np.isfinite([part.values for part in dates.calendar(columns.from_values("end", ends))]).all()


@pytest.mark.parametrize("first_day", ["2019-03-17", "2022-11-05"])
def test_a_count_of_days_gets_its_months(first_day, rng):
    days, (a, b) = rng.permutation(1000), rng.normal(size=(2, 1000))
    mean = 4 * np.exp(-(pd.Timestamp(first_day) + pd.to_timedelta(days, "D")).day.to_numpy() / 4)
    result = ci_test(mean + a / 2, mean + b / 2, days)
    assert result.pvalue > 0.01 and "day of the month" in result.regressions[0].kernel
    assert ci_test(mean + a / 2, mean + (a + 2 * b) / 4, days).pvalue < 1e-6
    assert "day of the month" not in ci_test(a, a + b, days).regressions[0].kernel
