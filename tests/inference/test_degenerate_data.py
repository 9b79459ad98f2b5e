"""Inputs that break other independence tests."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import ci_measures as cim
from ci_measures import ci_test

METHODS = ["auto", "kci", "gcm"]
Y, A, B = np.random.default_rng(3).normal(size=(3, 300))
X, Z, DEPENDENT = np.sin(Y) + A, Y + B, Y + B + A


@pytest.mark.parametrize("method", METHODS)
def test_a_constant_variable_gives_one_with_a_warning(method):
    for result in (ci_test(np.ones(300), Z, Y, method=method), ci_test(X, ["a"] * 300, Y, method=method)):
        assert result.pvalue == 1 and "constant" in result.warnings[0]
        assert result.to_json() and result.plot()


@pytest.mark.parametrize("method", METHODS)
def test_no_condition_is_the_unconditional_test(method):
    pvalues = {ci_test(A, B, given, method=method).pvalue for given in (None, [], np.zeros((300, 0)), np.ones(300))}
    assert len(pvalues) == 1 and pvalues.pop() > 0.05
    assert ci_test(X, Z, method=method).pvalue < 0.01
    assert ci_test(X, Z, method=method, groups=np.arange(300) // 3).pvalue < 0.01


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "function",
    [
        lambda y: 2 * y + 1,
        lambda y: (y / 3).astype(np.float32),
        np.exp,
        np.abs,
        lambda y: np.sin(3 * y),
        lambda y: y > 0,
        np.floor,
    ],
)
def test_a_function_of_the_condition_is_degenerate(function, method):
    for z in (Z, function(Y) * 3):
        result = ci_test(function(Y), z, Y, method=method)
        assert result.pvalue == 1 and "Degenerate" in result.warnings[0]


def test_a_function_of_several_columns_or_of_a_category_is_degenerate():
    levels = np.array(list("abc"))[np.arange(300) % 3]
    for x, given in (
        (Y - 2 * A, np.column_stack([Y, A])),
        (Y * A, np.column_stack([Y, A])),
        (np.arange(300) % 3 * 1.5, levels),
    ):
        assert "Degenerate" in ci_test(x, x**2, given).warnings[0]


def test_tiny_noise_is_not_degenerate():
    assert ci_test(Y + 1e-5 * A, Y + 1e-5 * (A + B), Y).pvalue < 0.01


@pytest.mark.parametrize("method", METHODS)
def test_mixed_types_are_tested_and_renaming_levels_changes_nothing(method):
    codes = np.digitize(Z, [-1, 0, 1])

    def pvalue(names, dtype):
        frame = pd.DataFrame({"x": X, "z": pd.Series(np.array(names)[codes], dtype=dtype), "y": Y, "flag": B > 1})
        return ci_test("x", "z", ["y", "flag"], data=frame, method=method).pvalue

    assert pvalue(list("abcd"), object) == pvalue(["9", "2", "é", "0"], "string") == pvalue([4, 1, 3, 2], "category")


def test_dates_are_numbers_in_any_time_zone():
    dates = pd.Series(pd.to_datetime(1e9 + 1e6 * Y, unit="s", utc=True))
    of_dates, of_numbers = (ci_test(X, Z, y, method="gcm") for y in (dates.dt.tz_convert("Asia/Tokyo"), Y))
    assert of_dates.pvalue == pytest.approx(of_numbers.pvalue, abs=0.01)  # the default would add the local calendar


def test_the_largest_floats_do_not_overflow():
    assert ci_test(np.append(X[:-1], 1e308), DEPENDENT, np.append(1e308, Y[1:])).pvalue < 0.01


def test_identifiers_are_named():
    with pytest.raises(ValueError, match="identifiers"):
        ci_test(X, Z, [f"id{i}" for i in range(300)])
    assert any("identifiers" in warning for warning in ci_test(X, Z, np.arange(300)).warnings)


@pytest.mark.parametrize("bad", [np.nan, np.inf, None, "", "NA", "?"])
def test_missing_values_are_counted_or_dropped(bad):
    frame = pd.DataFrame({"x": [bad, bad, *X[2:]], "z": Z, "y": Y, "unused": np.nan})
    with pytest.raises(ValueError, match="x has 2"):
        ci_test("x", "z", "y", data=frame)
    result = ci_test("x", "z", "y", data=frame, drop_missing=True)
    assert (result.dropped_rows, result.pvalue) == (2, ci_test(X[2:], Z[2:], Y[2:]).pvalue)


def test_numbers_with_stray_text_are_not_categories():
    with pytest.raises(ValueError, match="mostly numbers"):
        ci_test([*X[1:], "oops"], Z, Y)


@pytest.mark.parametrize("method", METHODS)
def test_ties_units_precision_and_outliers_keep_the_decision(method):
    def with_outlier(values):
        return np.append(values[:-1], 1e12)

    changes = [lambda v: v * 1e-12, lambda v: v * 1e9 + 1e12, lambda v: v.astype(np.float32), with_outlier]
    for change in changes:
        assert ci_test(change(X), change(DEPENDENT), change(Y), method=method).pvalue < 0.01
        assert ci_test(change(X), Z, Y, method=method).pvalue > 0.05
        assert ci_test(X, Z, change(Y), method=method).pvalue > 0.05
    assert ci_test(np.maximum(X, 0.5), np.maximum(DEPENDENT, 0.5), np.maximum(Y, 0.3), method=method).pvalue < 0.01


@pytest.mark.parametrize("key", [X, Y])
def test_sorted_rows_change_only_the_bootstrap(key):
    order = np.argsort(key)
    assert ci_test(X[order], Z[order], Y[order]).pvalue == pytest.approx(ci_test(X, Z, Y).pvalue, abs=0.08)
    assert ci_test(X[order], DEPENDENT[order], Y[order], method="splitkci").pvalue < 0.01


def test_answers_repeat_and_touch_no_global_state():
    state = np.random.get_state()[1].copy()
    first = ci_test(X, Z, Y)
    ci_test(Y, A, B)
    assert ci_test(X, Z, Y) == first and ci_test(Z, X, Y).pvalue == first.pvalue
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize("options", [{}, {"method": "gcm"}, {"method": "kci", "null": "gamma"}])
def test_overwhelming_dependence_leaves_p_positive(options):
    y, a = np.random.default_rng(0).normal(size=(2, 4000))
    assert 0 < ci_test(np.sign(a), np.sign(a) + 1e-3 * a, y, **options).pvalue <= 0.001


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ci_test(X[1:], Z, Y), "x has 299 rows, z has 300"),
        (lambda: ci_test(X[:5], Z[:5], Y[:5]), "too few rows"),
        (lambda: ci_test(X, Z, X), "two roles"),
        (lambda: ci_test("x", "z", "z", data={"x": X, "z": Z}), "'z' is in two roles"),
        (lambda: ci_test("premum", "z", data={"premium": X, "z": Z}), "did you mean 'premium'"),
        (lambda: ci_test("x", "z"), "data="),
        (lambda: ci_test(X, Z, Y, method="splitkic"), "did you mean 'splitkci'"),
        (lambda: ci_test(X, Z, Y, method="kci", rigde=1), "did you mean 'ridge'"),
        (lambda: ci_test(X, Z, Y, ridge=1), "does not apply"),
        (lambda: ci_test(X, Z, Y, method="hsic"), "unconditional"),
        (lambda: ci_test(X, Z, Y, groups=Y > 0), "too few groups"),
        (lambda: ci_test(pd.Series(X), pd.Series(Z)[::-1], Y), "different indexes"),
        (lambda: ci_test(X, Z, np.zeros((300, 1025))), "the limit is 1,024"),
        (lambda: ci_test(np.broadcast_to(0.0, 10**9), Z, Y), "the limits are 20,000,000 rows"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_every_container_gives_the_same_result():
    x, z, y = (values.astype(np.float32) for values in (X, Z, Y))
    containers = [
        np.ndarray.tolist,
        lambda v: v[:, None],
        jnp.asarray,
        pd.Series,
        pl.Series,
        pd.DataFrame,
        pl.DataFrame,
    ]
    pvalues = {ci_test(make(x), make(z), make(y)).pvalue for make in containers}
    columns = {"x": x, "z": z, "y": y}
    pvalues |= {ci_test("x", "z", "y", data=make(columns)).pvalue for make in (pd.DataFrame, pl.DataFrame)}
    assert pvalues == {ci_test(x, z, y).pvalue}


def test_many_queries_compile_nothing_and_keep_nothing(unchecked_shapes):
    compilations = []

    def listen(event, *_, **__):
        compilations.extend([event] * ("compile" in event))

    cim.ci_test(X, Z, Y)
    jax.monitoring.register_event_duration_secs_listener(listen)
    tracemalloc.start()
    for n in range(200, 300, 4):
        ci_test(X[:n], Z[:n], Y[:n])
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    jax.monitoring.unregister_event_duration_listener(listen)
    assert compilations == [] and held < 250_000


def test_numbers_that_y_nearly_decides_are_still_tested(rng):
    y, noise = rng.normal(size=(1500, 3)), rng.logistic(size=1500)
    x, z = (1.0 * (noise + offset < 3 * y.sum(axis=1)) for offset in (0, 0.5))
    assert ci_test(x, z, y).pvalue < 0.001
