"""`ci_test`, which checks the input, runs a method and builds the result."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ci_measures import methods
from ci_measures.core import checks
from ci_measures.inference import cells, gaps, inferred_structure, verdict
from ci_measures.inference import query as queries
from ci_measures.inference.profiles import profiles
from ci_measures.inference.query import Query
from ci_measures.inference.result import MARGIN, Result, with_warnings
from ci_measures.methods import Method
from ci_measures.methods.published import Conditional
from ci_measures.methods.report import Report
from ci_measures.methods.splits import GivenRows

METHODS: dict[str, type[Method]] = {
    "auto": methods.Auto,
    "splitkci": methods.SplitKci,
    "kci": methods.Kci,
    "circe": methods.Circe,
    "gcm": methods.Gcm,
    "rbpt2": methods.Rbpt2,
    "hsic": methods.Hsic,
}
_FEW_UNITS = 40  # with fewer, the bootstrap's Type I error is only roughly right
_FEW = "With only {} independent rows, groups or stretches of time, the p-value is rough."


def _options_of(method: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(method)]


def build_method(method: str | Method, seed: int, draws: int | None, options: dict[str, Any]) -> Method:
    """Return the test that a name or an object stands for, with its fields replaced by `options`."""
    checks.count("seed", seed, least=0)
    options = options if draws is None else {**options, "draws": draws}
    if isinstance(method, str):
        checks.one_of("method", method, METHODS)
        method = METHODS[method]()  # type: ignore[abstract]
    elif not isinstance(method, Method):
        raise ValueError(f"method must be a name, or an instance of ci_measures.methods.Method, got {method!r}")
    for name in options.keys() - set(_options_of(method)):
        checks.one_of("option", name, {option for known in METHODS.values() for option in _options_of(known)})
        users = ", ".join(key for key, known in METHODS.items() if name in _options_of(known))
        raise ValueError(f"{name} does not apply to method={method.name!r}; it is an option of {users}")
    return dataclasses.replace(method, **options) if options else method


def _for_query(method: Method, query: Query) -> Method:
    """Return the method to run on this query. With no Y, a published conditional test becomes HSIC."""
    if isinstance(method, methods.Hsic) and query.y.names:
        raise ValueError("method='hsic' is unconditional: leave out given, or choose another method")
    if not isinstance(method, Conditional):
        return method
    if not query.y.names:
        return methods.Hsic(**{key: vars(method)[key] for key in _options_of(methods.Hsic) if key in vars(method)})
    if query.timeline is not None and isinstance(method.split, GivenRows):
        raise ValueError("a split given by rows cannot be combined with time, which orders them; give a fraction")
    if query.dropped_rows and isinstance(method.split, GivenRows):
        raise ValueError("a split given by rows cannot be combined with dropping rows; drop them first")
    return method


def ci_test(
    x: Any,
    z: Any,
    given: Any = None,
    *,
    data: Any = None,
    method: str | Method = "auto",
    margin: float = MARGIN,
    groups: Any = None,
    time: Any = None,
    seed: int = 0,
    draws: int | None = None,
    drop_missing: bool = False,
    extra_x: tuple[Any, Any] | None = None,
    extra_z: tuple[Any, Any] | None = None,
    progress: Callable[[str], object] | None = None,
    **options: Any,
) -> Result:
    """Test whether `x` is independent of `z` given `given`.

    >>> import numpy as np
    >>> y, a, b = np.random.default_rng(0).normal(size=(3, 500))
    >>> ci_test(np.sin(3 * y) + a, np.sin(3 * y) + b, given=y).pvalue > 0.05
    True
    >>> ci_test(np.sin(3 * y) + a, np.sin(3 * y) + a * b, given=y).pvalue < 1e-6
    True

    Args:
      x: an array, list, series or frame with one row per observation, or names of columns in `data`. Strings,
        booleans and categoricals are categories.
      z: the same for what `x` should not depend on.
      given: the same for what it may depend on. With none, the test is unconditional.
      data: a pandas or Polars frame, or a mapping of columns.
      method: a `ci_measures.methods.Method`, or the name of one: "auto", "splitkci", "kci", "circe", "gcm", "rbpt2"
        or "hsic".
      margin: the dependence that counts as negligible in the result's `verdict`: an effect size, and where `z` has
        groups, a gap between their rates too.
      groups: each row's unit, where rows repeat a unit. Without it, the default test groups the repeats that it finds.
      time: each row's time, as numbers or dates, where rows depend on earlier ones. The rows may be in any order.
        With `groups`, each unit is a series of its own. Without either, the default test takes the order of the rows
        as time if it finds them serially dependent.
      seed: for splits and the bootstrap. There is no other randomness.
      draws: from the null; by default the method's, which is 999. Only the default test resolves smaller p-values.
      drop_missing: drop the rows that have a missing value, instead of refusing them.
      extra_x: further (x, y) pairs, for the regression only.
      extra_z: further (z, y) pairs.
      progress: called with the name of each stage as it starts.
      **options: the method's own arguments, such as `regressor`.
    """
    test = build_method(method, seed, draws, options)
    verdict.check_margin(margin)
    query = queries.build(
        x, z, given, data=data, groups=groups, time=time, extra_x=extra_x, extra_z=extra_z, drop_missing=drop_missing
    )
    test, seed, progress = _for_query(test, query), int(seed), progress or (lambda _: None)
    query, report = inferred_structure.run(test, query, seed, progress)
    comparison = cells.compare(query, report.raw_residuals, margin)
    return verdict.decide(
        result_without_verdict(query, test.name, seed, report), comparison, margin, report.effect.is_linear
    )


def result_without_verdict(query: Query, method: str, seed: int, report: Report) -> Result:
    """Return the result that a method's report gives, before `verdict.decide` completes it."""
    groups = None if query.groups is None else len(query.groups.sizes)
    units = report.blocks or groups or query.rows
    few = [_FEW.format(units)] if units < _FEW_UNITS else []
    low, high = report.effect.interval
    result = Result(
        pvalue=max(report.pvalue, float(np.finfo(float).tiny)),
        statistic=report.statistic,
        effect_size=report.effect.size,
        effect_interval=(low if report.pvalue <= verdict.LEVEL else 0.0, high),
        trustworthy=True,
        warnings=(*report.notes, *query.notes, *few),
        x=query.x.values.names,
        z=query.z.values.names,
        given=query.y.names,
        method=method,
        null=report.null,
        seed=seed,
        rows=query.rows,
        test_rows=report.test_rows,
        dropped_rows=query.dropped_rows,
        groups=groups,
        kernels=report.kernels,
        regressions=report.regressions,
        approximations=report.approximations,
        profiles=profiles(report.effect, query),
        null_draws=tuple(report.null_draws.tolist()),
        gaps=gaps.named(report.gaps, query),
        time_blocks=report.blocks,
    )
    return with_warnings(result, *([query.repeats.warning] if query.repeats else []), *report.validity_warnings)
