"""The published tests with the settings of the SplitKCI paper's experiments (arXiv:2402.13196)."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ci_measures import methods
from ci_measures.core import checks
from ci_measures.features import pivoted_cholesky
from ci_measures.kernels import Delta, Gaussian, Kernel
from ci_measures.kernels.base import listed
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression import LeaveOneOut
from ci_measures.regression.base import ConditionalMean, Problem
from ci_measures.regression.smoother import leave_out_errors
from ci_measures.system.optional import require

_METHODS = {"circe": methods.Circe, "kci": methods.Kci, "splitkci": methods.SplitKci}
_LAWS = ("circle", "squared", "rat", "cars")
_PRECISIONS = (0.1, 0.2, 0.5, 1.0, 1.5, 2.0)
_RIDGES = np.finfo(np.float32).eps * np.logspace(1, 7, 7)  # times the Gram's largest eigenvalue
_POSITION, _HEADING = [0, 1], [2, 3]
_SQUARED_VARIANCES, _CAR_VARIANCES = (0.5, 1.0, 2.0, 5.0), (0.5, 1.0, 2.0)
_CAR_TEST_SHARE = 0.3


class _PaperRidge(LeaveOneOut):
    """`LeaveOneOut` on the authors' grid of ridges, which is coarse and starts from float32's round-off."""

    def _fit(self, problem: Problem) -> ConditionalMean:
        choices = []
        for kernel in listed(self.kernels):
            features, values = pivoted_cholesky(kernel, problem.y, self.tolerance, len(problem.y))
            ridges = _RIDGES * np.linalg.eigvalsh(values.T @ values)[-1]
            errors = leave_out_errors(values, problem.targets, problem.rows * ridges) / problem.rows
            choices.append((features, ridges[errors.argmin()], errors.min()))
        return problem.solve(*min(choices, key=lambda choice: choice[2]))


class _RawGcm(methods.Gcm):
    def _targets(self, side: Side) -> Any:
        return side.values.values


class _Logistic:
    def fit(self, y: np.ndarray, targets: np.ndarray) -> Self:
        models = require("sklearn.linear_model", extra="sklearn")
        self.model = models.LogisticRegression(solver="liblinear").fit(y, targets.ravel())
        return self

    def predict(self, y: np.ndarray) -> np.ndarray:
        return self.model.predict_proba(y)[:, 1:]


def _by_precision(columns: int, precision: float = 1.0) -> Kernel:
    """Return exp(−precision² · the mean squared difference of the columns)."""
    return Gaussian(np.sqrt(columns / 2) / precision)


def _by_variance(variance: float) -> Kernel:
    """Return exp(−d² / variance)."""
    return Gaussian(np.sqrt(variance / 2))


def _kernels(law: str, x: np.ndarray, z: np.ndarray, y: np.ndarray) -> tuple[Kernel, Kernel, list, list]:
    """Return the kernels on X and on Z, and then the kernels on Y that each one's regression chooses from."""
    if law == "cars":
        on_y = [_by_variance(share * y.var()) for share in _CAR_VARIANCES]
        return _by_variance(x.var()), Delta(), on_y, on_y
    if law == "squared":
        on_y = list(map(_by_variance, _SQUARED_VARIANCES))
        return _by_variance((x**2).sum(axis=1).mean()), _by_variance((z**2).sum(axis=1).mean()), on_y, on_y
    on_y = [_by_precision(y.shape[1], precision) for precision in _PRECISIONS]
    parts = (_POSITION, _HEADING) if law == "rat" else ()
    on_parts = [_by_precision(len(part), precision).on(part) for part in parts for precision in _PRECISIONS]
    return _by_precision(x.shape[1]), _by_precision(z.shape[1]), on_y + on_parts, on_y


def check(config: Any) -> None:
    checks.one_of("law, with protocol='paper',", config.law.partition(":")[0], _LAWS)
    checks.one_of("method, with protocol='paper',", config.method, [*_METHODS, "gcm"])


def _method(config: Any, sample: Sample, split: Any) -> Any:
    law = config.law.partition(":")[0]
    kernel_x, kernel_z, *on_y = _kernels(law, sample.x.values.values, sample.z.values.values, sample.y.values)
    regressors: Any = tuple(_PaperRidge(kernels, intercept=False) for kernels in on_y)
    if config.method == "gcm":
        if law == "cars":
            regressors = require("sklearn.linear_model", extra="sklearn").LinearRegression(), _Logistic()
        return _RawGcm(split=split, regressor=regressors)
    options = {"kernel_x": kernel_x, "kernel_z": kernel_z, "reuse_kernel_y": True, "null": config.null}
    if config.method == "splitkci":
        options["split_z"] = config.split_z
    return _METHODS[config.method](split=split, regressor=regressors, **options)


def _sample(tested: Sequence[np.ndarray], *extras: Sequence[np.ndarray]) -> Sample:
    """Return the sample, in which `extras` are further rows of (x, z, y) for X's regression and for Z's."""

    def of(*parts: Sequence[np.ndarray]) -> Sample:
        joined = map(np.concatenate, zip(*parts, strict=True))
        return Sample.from_arrays(*(values.astype(float).reshape(len(values), -1) for values in joined))

    whole = of(tested)
    return Sample(of(tested, extras[0]).x, of(tested, extras[1]).z, whole.y, None) if extras else whole


def outcome(config: Any, rows: Sequence[np.ndarray], extras: Any, rng: np.random.Generator) -> methods.Outcome:
    """Return the outcome of one test on the rows of (x, z, y). As in the paper, nothing checks the regressions."""
    sample, split = _sample(rows), config.test_rows or ("auto" if config.method == "splitkci" else False)
    if extras:
        sample, split = _sample(rows, extras, extras), config.test_rows or False
    elif config.law.startswith("cars:"):
        split = config.test_rows or round(_CAR_TEST_SHARE * sample.rows)
        if config.dependent and config.method != "gcm":  # on the pooled rows, the two regressions share none
            tested, training = np.split(rng.permutation(sample.rows), [split])
            parts = ([values[part] for values in rows] for part in (tested, *np.array_split(training, 2)))
            sample, split = _sample(*parts), False
    evidence = _method(config, sample, split)._run(sample, rng)
    return evidence.outcome._replace(test_rows=len(evidence.split.test))
