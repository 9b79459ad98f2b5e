"""The published tests, on the same kernels, embeddings and estimators as the penalties."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from ci_measures._arrays import row_products, to_host
from ci_measures.embeddings.conditional_mean import default_candidates
from ci_measures.embeddings.ridge import subset
from ci_measures.estimators import Gram, Pairing, factor_gram, kernel_gram, t_statistics
from ci_measures.features import TOLERANCE, factorize
from ci_measures.inference import nulls, splits
from ci_measures.inference.diagnostics import published_doubts
from ci_measures.inference.query import Query, Side
from ci_measures.inference.regressors import Regressor, automatic_size
from ci_measures.inference.result import Kernels, Outcome, Regression
from ci_measures.kernels import Kernel, default_kernel, describe, listed
from ci_measures.scales import standardize
from ci_measures.tables.columns import Variable

MAX_TEST_ROWS = 50_000
_CLIP = 20  # robust deviations; least squares cannot recover from a wild value
_MAX_GCM_ENTRIES = 200_000_000


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword options of `ci_test` for the published methods."""

    split: Any = None
    null: str = "wild"
    biased: bool = False
    split_z: bool = False
    corrected: bool = True
    kernel_x: Kernel | None = None
    kernel_z: Kernel | None = None
    kernel_y: Kernel | None = None
    regression_kernel_x: Kernel | Sequence[Kernel] | None = None
    regression_kernel_z: Kernel | Sequence[Kernel] | None = None
    ridge: float | None = None
    tolerance: float = TOLERANCE


_HSIC = {"null", "biased", "kernel_x", "kernel_z", "tolerance"}
_REGRESSION = {"split", "kernel_y", "regression_kernel_z", "ridge", "tolerance"}
OPTIONS = {
    "splitkci": _HSIC | _REGRESSION | {"regression_kernel_x", "split_z"},
    "kci": _HSIC | _REGRESSION | {"regression_kernel_x"},
    "circe": _HSIC | _REGRESSION,
    "gcm": _REGRESSION | {"regression_kernel_x"},
    "rbpt2": _REGRESSION | {"regression_kernel_x", "corrected"},
    "hsic": _HSIC,
}


def _kernel(given: Kernel | None, variable: Variable) -> Kernel:
    return default_kernel(variable.values, variable.categorical) if given is None else to_host(given)


def _regressor(
    side: Side, targets: np.ndarray, kernel: Kernel | Sequence[Kernel] | None, options: Options
) -> Regressor:
    kernel = kernel or options.kernel_y
    if kernel is None:
        targets = targets - targets.mean(axis=0)  # stands in for an intercept
    candidates = default_candidates(side.y.values, side.y.categorical) if kernel is None else to_host(listed(kernel))
    return Regressor(side, targets, candidates, options.ridge, options.tolerance)


def _features(kernel: Kernel, variable: Variable, options: Options) -> np.ndarray:
    return factorize(kernel, variable.values, options.tolerance)(variable.values)


def _numbers(variable: Variable, options: Options) -> np.ndarray:
    """The values themselves; with a given kernel, exactly as they are."""
    values = variable.with_indicators()
    return values if options.kernel_y else np.clip(standardize(values), -_CLIP, _CLIP)


def _paired(
    x: Gram, z: Gram, query: Query, test: np.ndarray, options: Options, draws: int, rng: np.random.Generator
) -> tuple[float, float, str, np.ndarray]:
    if len(test) > MAX_TEST_ROWS:
        raise ValueError(
            f"this method is quadratic in its {len(test):,} test rows, and the limit is {MAX_TEST_ROWS:,}; "
            "use method='auto', or a smaller split"
        )
    x, z = x.cached(), z.cached()
    pairing = Pairing.of(z, biased=options.biased or options.null == "gamma")
    statistic = float(pairing(x))
    if options.null == "gamma":
        shape, scale = nulls.gamma_parameters(x, z)
        return (
            statistic,
            scipy.special.gammaincc(shape, max(statistic, 0) / scale),
            "gamma",
            rng.gamma(shape, scale, draws),
        )
    null_draws = nulls.wild_pairing(pairing, x, nulls.row_signs(rng, len(test), subset(query.groups, test), draws))
    return statistic, nulls.pvalue(statistic, null_draws), "wild bootstrap", null_draws


def _by_unit(terms: np.ndarray, query: Query, test: np.ndarray) -> np.ndarray:
    groups = subset(query.groups, test)
    return terms if groups is None else groups.sum(terms)


def _gcm(
    x: np.ndarray, z: np.ndarray, query: Query, test: np.ndarray, draws: int, rng: np.random.Generator
) -> tuple[float, float, str, np.ndarray]:
    if x.size * z.shape[1] > _MAX_GCM_ENTRIES:
        raise ValueError(f"gcm is limited to {_MAX_GCM_ENTRIES:,} rows × X columns × Z columns; use method='auto'")
    terms = _by_unit(row_products(x, z), query, test)
    statistic = float(np.abs(t_statistics(terms)).max())
    if terms.shape[1] == 1:
        return statistic, 2 * scipy.special.ndtr(-statistic), "normal", np.abs(rng.standard_normal(draws))
    scaled = (terms - terms.mean(axis=0)) / (terms.std(axis=0) * np.sqrt(len(terms)) + 1e-300)
    root = np.linalg.qr(scaled, mode="r") if len(scaled) > scaled.shape[1] else scaled
    null_draws = np.abs(rng.standard_normal((draws, len(root))) @ root).max(axis=1)
    return statistic, nulls.pvalue(statistic, null_draws), "normal multiplier bootstrap", null_draws


def _rbpt2(query: Query, options: Options, draws: int, rng: np.random.Generator) -> Outcome:
    if len(query.x.y.values) > query.rows:
        raise ValueError("rbpt2 regresses X on Z and Y together, so it cannot use extra_x")
    split = splits.choose(0.5 if options.split is None else options.split, query, rng)
    x, z, y = _numbers(query.x.values, options), query.z.values, query.z.y
    both = Variable(np.hstack([z.values, y.values]), z.categorical + y.categorical, z.names + y.names)
    on_both = dataclasses.replace(query.x, y=both.take(slice(query.rows)))
    full = _regressor(on_both, x, options.regression_kernel_x, dataclasses.replace(options, kernel_y=None))
    train = split.training(query.x, query.rows)
    g = full.fit(train)
    predictions = g(both.values)
    reduced = _regressor(query.z, predictions, options.regression_kernel_z, options)
    rows = split.training(query.z, query.rows)
    h = reduced.fit(rows)
    x_less_g, g_less_h = full.residuals(g, split.test), reduced.residuals(h, split.test)
    gains = ((x_less_g + g_less_h) ** 2 - x_less_g**2 + options.corrected * g_less_h**2).sum(axis=1, keepdims=True)
    statistic = float(t_statistics(_by_unit(gains, query, split.test))[0])
    regressions = (
        full.record(g, train),
        dataclasses.replace(reduced.record(h, rows), target=("the first regression",)),
    )
    kernels = Kernels("Linear()", describe(g.kernel), None)
    pvalue = scipy.special.ndtr(-statistic)
    return Outcome(statistic, pvalue, "normal", rng.standard_normal(draws), len(split.test), kernels, regressions)


def run(method: str, query: Query, options: Options, draws: int, seed: int) -> Outcome:
    rng = np.random.default_rng(seed)
    if method == "rbpt2":
        return _rbpt2(query, options, draws, rng)
    if method == "gcm":
        kernels = Kernels("Linear()", "Linear()", None)
        targets = [_numbers(side.values, options) for side in (query.x, query.z)]
    else:
        kernel_x, kernel_z = (_kernel(options.kernel_x, query.x.values), _kernel(options.kernel_z, query.z.values))
        kernels = Kernels(describe(kernel_x), describe(kernel_z), None)
        targets = [_features(kernel_x, query.x.values, options), _features(kernel_z, query.z.values, options)]
    approximations = () if method == "gcm" else (f"kernel entries are exact to {max(options.tolerance, 1e-13):g}",)
    if method == "hsic":
        grams = (factor_gram(values - values.mean(axis=0)) for values in targets)
        tested = _paired(next(grams), next(grams), query, np.arange(query.rows), options, draws, rng)
        return Outcome(*tested, query.rows, kernels, approximations=approximations)

    regressors = [
        _regressor(query.x, targets[0], options.regression_kernel_x, options),
        _regressor(query.z, targets[1], options.regression_kernel_z, options),
    ]
    request = options.split
    if request is None:
        has_extras = all(len(r.targets) > query.rows for r in regressors[method == "circe" :])
        request = False if has_extras or method == "gcm" else "auto" if method == "splitkci" else 0.5
    kernel_y = _kernel(options.kernel_y, query.y)
    if isinstance(request, str) and request == "auto":
        request = automatic_size(regressors, _features(kernel_y, query.y, options), query, rng)
    split = splits.choose(request, query, rng)
    test = split.test
    if any(not side.values.take(test).varying().names for side in (query.x, query.z)):
        note = "X or Z is constant on the test rows, so there is nothing to test."
        return Outcome(0.0, 1.0, "none", np.zeros(0), len(test), kernels, notes=(note,))

    halved = (method == "splitkci", method == "splitkci" and options.split_z)
    residuals = [[targets[0][test]]] if method == "circe" else []  # CIRCE does not regress X
    records: list[Regression] = []
    for regressor, in_halves in list(zip(regressors, halved, strict=True))[method == "circe" :]:
        parts = (
            split.halves(regressor.side, query.rows, rng) if in_halves else [split.training(regressor.side, query.rows)]
        )
        means = [regressor.fit(rows) for rows in parts]
        residuals.append([regressor.residuals(mean, test) for mean in means])
        records += map(regressor.record, means, parts)

    if method == "gcm":
        tested = _gcm(residuals[0][0], residuals[1][0], query, test, draws, rng)
    else:
        kernels = dataclasses.replace(kernels, y=describe(kernel_y))
        weighted = kernel_gram(kernel_y, query.y.values[test]) * factor_gram(*residuals[1])
        tested = _paired(factor_gram(*residuals[0]), weighted, query, test, options, draws, rng)
    doubts = published_doubts(method, [np.mean(parts, axis=0) for parts in residuals], query, split)
    return Outcome(*tested, len(test), kernels, tuple(records), doubts, approximations=approximations)
