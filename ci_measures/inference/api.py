"""`ci_test`, and the steps that every method shares."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ci_measures import _checks
from ci_measures._threads import blas_threads
from ci_measures.embeddings.covariates import Covariates
from ci_measures.inference import auto, diagnostics, effect, published
from ci_measures.inference import query as queries
from ci_measures.inference.query import Query, Side
from ci_measures.inference.residuals import Residuals, residualize
from ci_measures.inference.result import Kernels, Outcome, Result
from ci_measures.kernels import Kernel

METHODS = ("auto", *published.OPTIONS)
DRAWS = 999


class Condition(NamedTuple):
    """What the default test needs of Y, which queries with the same Y can share."""

    covariates: Covariates
    names: tuple[str, ...]

    @classmethod
    def of(cls, side: Side) -> "Condition":
        y = side.y.varying()
        return cls(Covariates.of(y.values, y.categorical, side.groups), y.names)

    def residualize(self, side: Side) -> Residuals:
        return residualize(side.values.varying(), self.covariates, self.names)


def check_settings(method: str, seed: int, draws: int, options: dict[str, Any]) -> published.Options:
    _checks.one_of("method", method, METHODS)
    for name, value, least in (("seed", seed, 0), ("draws", draws, 19)):
        if not isinstance(value, int | np.integer) or not least <= value <= (10**6 if name == "draws" else np.inf):
            raise ValueError(
                f"{name} must be an integer from {least}{' to 1,000,000' * (name == 'draws')}, got {value!r}"
            )
    for name, value in options.items():
        _checks.one_of("option", name, [field.name for field in dataclasses.fields(published.Options)])
        if name not in published.OPTIONS.get(method, ()):
            users = ", ".join(key for key, names in published.OPTIONS.items() if name in names)
            raise ValueError(f"{name} does not apply to method={method!r}; it is an option of {users}")
        kernels = value if name.startswith("regression") and isinstance(value, list | tuple) else [value]
        if "kernel" in name and not all(isinstance(kernel, Kernel | None) for kernel in kernels):
            raise ValueError(f"{name} must be a kernel from ci_measures.kernels, got {value!r}")
    checked = published.Options(**options)
    _checks.one_of("null", checked.null, ("wild", "gamma"))
    if checked.ridge is not None:
        _checks.positive("ridge", checked.ridge)
    return checked


def ci_test(
    x: Any,
    z: Any,
    given: Any = None,
    *,
    data: Any = None,
    method: str = "auto",
    groups: Any = None,
    seed: int = 0,
    draws: int = DRAWS,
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
    >>> ci_test(np.sin(3 * y) + a, np.sin(3 * y) + a * b, given=y).pvalue
    0.001

    Args:
      x, z, given: arrays, lists, series or frames with one row per observation, or names of columns in `data`.
        Strings, booleans and categoricals are categories. With no `given`, the test is unconditional.
      data: a pandas or Polars frame, or a mapping of columns.
      method: "auto", or a published test: "splitkci", "kci", "circe", "gcm", "rbpt2" or "hsic".
      groups: each row's unit, where rows repeat a unit.
      seed: for splits and the bootstrap. There is no other randomness.
      draws: from the null. A bootstrap p-value is at least 1 / (draws + 1).
      drop_missing: drop the rows that have a missing value, instead of refusing them.
      extra_x, extra_z: further (x, y) or (z, y) pairs, for the regressions only.
      progress: called with the name of each stage as it starts.
      **options: for the published methods; see docs/testing.md.
    """
    settings = check_settings(method, seed, draws, options)
    query = queries.build(
        x, z, given, data=data, groups=groups, extra_x=extra_x, extra_z=extra_z, drop_missing=drop_missing
    )
    if method == "hsic" and query.y.names:
        raise ValueError("method='hsic' is unconditional: leave out given, or choose another method")
    if method != "auto" and not query.y.names:
        method = "hsic"
    if settings.null == "gamma" and query.groups is not None:
        raise ValueError("the gamma null assumes independent rows: use null='wild' with groups")
    with blas_threads(query.rows):
        return _run(query, method, settings, int(draws), int(seed), progress or (lambda _: None))


def _run(
    query: Query, method: str, options: published.Options, draws: int, seed: int, progress: Callable[[str], object]
) -> Result:
    for side in (query.x, query.z):
        if not side.values.take(slice(query.rows)).varying().names:
            return _untested(query, method, seed, f"{', '.join(side.values.names)} is constant")
    progress("regressing X on Y")
    condition = Condition.of(query.x)
    x = condition.residualize(query.x)
    progress("regressing Z on Y")
    has_extras = max(len(query.x.y.values), len(query.z.y.values)) > query.rows
    z = (Condition.of(query.z) if has_extras else condition).residualize(query.z)
    for residuals in (x, z):
        if residuals.degenerate:
            reason = f"Degenerate: {', '.join(residuals.regression.target)} is a function of the conditioning columns"
            return _untested(query, method, seed, reason)

    progress("drawing from the null")
    covariates = Condition.of(Side(query.y, query.y, query.groups)).covariates if has_extras else condition.covariates
    weights = auto.y_weights(covariates)
    measured = effect.measure(x, z, weights, query.groups)
    if method == "auto":
        outcome = auto.run(x, z, weights, query.groups, draws, seed)
        outcome = outcome._replace(
            regressions=(x.regression, z.regression) if query.y.names else (),
            doubts=tuple(diagnostics.doubts(x, z, covariates, outcome.pvalue, measured.size)),
            approximations=tuple(dict.fromkeys(x.approximations + z.approximations)),
        )
    else:
        outcome = published.run(method, query, options, draws, seed)
    return _result(query, method, seed, outcome, measured)


def _untested(query: Query, method: str, seed: int, reason: str) -> Result:
    note = f"{reason}, so there is nothing to test."
    outcome = Outcome(0.0, 1.0, "none", np.zeros(0), 0, Kernels("none", "none", None), notes=(note,))
    return _result(query, method, seed, outcome, effect.Effect(0.0, (0.0, 0.0), np.zeros(query.rows)))


def _result(query: Query, method: str, seed: int, outcome: Outcome, measured: effect.Effect) -> Result:
    groups = None if query.groups is None else len(query.groups.sizes)
    doubts = query.doubts + outcome.doubts
    return Result(
        pvalue=max(float(outcome.pvalue), float(np.finfo(float).tiny)),
        statistic=outcome.statistic,
        effect_size=measured.size,
        effect_interval=measured.interval,
        trustworthy=not doubts,
        warnings=(*doubts, *outcome.notes, *query.notes, *diagnostics.few_units(groups or query.rows)),
        x=query.x.values.names,
        z=query.z.values.names,
        given=query.y.names,
        method=method,
        null=outcome.null,
        seed=seed,
        rows=query.rows,
        test_rows=outcome.test_rows,
        dropped_rows=query.dropped_rows,
        groups=groups,
        kernels=outcome.kernels,
        regressions=outcome.regressions,
        approximations=outcome.approximations,
        profiles=effect.profiles(measured, query),
        null_draws=tuple(outcome.null_draws.tolist()),
    )
