import json

import numpy as np
import pandas as pd
import pytest
import scipy.signal

from ci_measures import ValidityWarning, ci_test, lagged
from ci_measures.cli.main import main
from ci_measures.methods.serial import Timeline

pytestmark = pytest.mark.usefixtures("unchecked_shapes")


def autoregressive(rng, shape, memory=0.85):
    return scipy.signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=shape))


def series(seed, link=0.0, rows=400):
    y, a, b = autoregressive(np.random.default_rng(seed), (3, rows))
    return np.sin(y) + a, y + b + link * a, y


def test_the_memory_is_that_of_bartletts_formula(rng):
    a, b = autoregressive(rng, (2, 40_000), 0.8)
    memory = Timeline.from_times(np.arange(40_000), None).memory([(a[:, None], b[:, None])])
    assert memory.factor == pytest.approx((1 + 0.8**2) / (1 - 0.8**2), rel=0.08)


def test_time_holds_the_level_and_keeps_power():
    time = np.arange(400)
    nulls = [ci_test(*series(seed), time=time) for seed in range(30)]
    assert sum(result.pvalue <= 0.05 for result in nulls) <= 4  # as independent rows, about 15
    assert sum(bool(result.validity_warnings) for result in nulls) <= 2
    assert sum(ci_test(*series(seed, 0.8), time=time).pvalue <= 0.05 for seed in range(8)) >= 7


def test_the_default_takes_serially_dependent_rows_as_in_time():
    found, named = ci_test(*series(0)), ci_test(*series(0), time=np.arange(400))
    assert (found.pvalue, found.time_blocks) == (named.pvalue, named.time_blocks)
    assert "taken as time" in found.warnings[0] and not found.validity_warnings


@pytest.mark.parametrize("method", ["gcm", "kci"])
def test_a_published_test_reports_serial_dependence(method):
    assert ValidityWarning.SERIAL in ci_test(*series(0), method=method).validity_warnings
    assert ci_test(*series(0), method=method, time=np.arange(400)).time_blocks < 100


def test_a_slow_season_leaves_enough_blocks(rng):
    a, b = np.sin(np.arange(730) / 58) + rng.normal(size=(2, 730)) / np.array([[1], [5]])
    assert 40 <= ci_test(a, b, time=np.arange(730)).time_blocks < 100


def test_series_that_wander_are_reported_even_with_time(rng):
    steps = rng.normal(size=(3, 500))
    assert "wander" in ci_test(*steps.cumsum(axis=1), time=np.arange(500)).warnings[0]
    assert not ci_test(*steps, time=np.arange(500)).validity_warnings


def test_a_panel_holds_its_level():
    unit, time = np.divmod(np.arange(480), 80)
    panels = (autoregressive(np.random.default_rng(seed), (3, 6, 80)).reshape(3, -1) for seed in range(25))
    assert sum(ci_test(y + a, y + b, y, groups=unit, time=time).pvalue <= 0.05 for y, a, b in panels) <= 4


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_panel_whose_units_are_not_named_is_reported(rng, order):
    x, z = (rng.normal(size=(2, 10, 1)) + rng.normal(size=(2, 10, 50))).reshape(2, -1, order=order)
    time = np.indices((10, 50))[1].ravel(order)
    assert "units seem to recur" in ci_test(x, z, time=time).warnings[0]
    shocked = autoregressive(rng, (2, 50), 0.3)[:, time] + rng.normal(size=(2, 500))
    assert not ci_test(*shocked, time=time).validity_warnings


def test_conditioning_on_time_itself_is_no_cause_for_a_warning(rng):
    time = np.arange(500)
    assert not any(
        ci_test(*(time / 100 + autoregressive(rng, (2, 500), 0.7)), time, time=time).validity_warnings for _ in range(5)
    )


def test_lags_count_time_across_absent_days_but_not_weekends():
    days = pd.bdate_range("2024-01-01", periods=30)
    values = pd.Series(np.arange(30.0), days, name="v").drop(days[12])
    np.testing.assert_array_equal(lagged(values).v_lag1, values.reindex(days).shift(1).drop(days[12]))


def test_lags_follow_an_index_of_dates():
    newest_first = pd.Series([3.0, 2.0, 1.0], pd.date_range("2024-01-01", periods=3)[::-1], name="v")
    assert lagged(newest_first).v_lag1.tolist()[:2] == [2.0, 1.0]


def test_any_order_and_form_of_time_gives_one_answer(rng, tmp_path, capsys):
    frame = pd.DataFrame(dict(zip("xzy", series(1), strict=True)))
    expected = ci_test("x", "z", "y", data=frame, time=np.arange(400)).pvalue
    days, quarters = pd.date_range("2020-01-01", periods=400), pd.period_range("1900Q1", periods=400, freq="Q")
    for time in (quarters, days.date, days.strftime("%Y-%m-%d"), days):
        shuffled = frame.assign(when=time).iloc[rng.permutation(400)]
        assert ci_test("x", "z", "y", data=shuffled, time="when").pvalue == expected
    shuffled.to_csv(tmp_path / "days.csv", index=False)
    assert main(["test", str(tmp_path / "days.csv"), "--x=x", "--z=z", "--given=y", "--time=when", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["pvalue"] == pytest.approx(expected, abs=0.002)


def test_lags_agree_with_shifting_a_complete_panel(rng):
    grid = pd.MultiIndex.from_product([list("abc"), range(2000, 2012)], names=["unit", "year"])
    whole = pd.DataFrame({"v": rng.normal(size=36), "kind": rng.choice(["p", "q"], 36)}, grid)
    frame = whole.sample(30, random_state=0)
    past = lagged(["v", "kind"], [1, 3], data=frame.reset_index(), time="year", groups="unit")
    for lag in (1, 3):
        expected = frame.reindex(grid).groupby("unit").shift(lag).loc[frame.index]
        np.testing.assert_array_equal(past[f"v_lag{lag}"], expected.v)
        assert past[f"kind_lag{lag}"].astype(object).fillna("").tolist() == expected.kind.fillna("").tolist()
    assert lagged(frame.v).index.equals(frame.index)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ci_test(*series(0), time=["mon", "tue"] * 200), "numbers or dates"),
        (lambda: ci_test(*series(0), time=np.ones(400)), "time is constant"),
        (lambda: ci_test(*series(0), time=np.arange(399)), "time has 399 rows"),
        (lambda: lagged([1, 2, 3], time=[1, 1, 2]), "groups="),
        (lambda: lagged([1, 2, 3], time=[1, None, 2]), "missing"),
        (lambda: lagged([1, 2, 3, 4], time=[1, 3, 2, 4], groups=list("aabb")), "do not share their times"),
        (lambda: lagged([1, 2, 3], 0), "lags must be"),
        (lambda: lagged([1, 2, 3], 3), "leaves none"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
