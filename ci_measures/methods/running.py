"""Running any test on checked rows, with all that `ci_test` reports."""

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.methods import effect, row_order
from ci_measures.methods.base import BuiltIn, Method, Outcome, Progress
from ci_measures.methods.default.sides import both_residuals
from ci_measures.methods.report import Kernels, Report, untested
from ci_measures.methods.sample import Sample
from ci_measures.residuals.weights import y_weights
from ci_measures.system.threads import blas_threads


def _users_test(method: Method, sample: Sample, seed: int, progress: Progress) -> Report:
    """Return the report of a test that gives only a p-value. The default test's regressions measure the effect."""
    name = method.name
    if sample.groups is not None or sample.timeline or sample.has_extras(sample.x) or sample.has_extras(sample.z):
        raise ValueError(f"{name} is called on independent rows: it cannot use groups, time, extra_x or extra_z")
    progress("testing")
    with jax.enable_x64(True):
        arrays = [jnp.asarray(v.with_indicators()) for v in (sample.x.values, sample.z.values, sample.y)]
        outcome = method(jax.random.key(seed), *arrays)
    if not isinstance(outcome, Outcome):
        raise ValueError(f"{name} must return a ci_measures.methods.Outcome, got {outcome!r}")
    statistic, pvalue = float(outcome.statistic), float(outcome.pvalue)
    if not (0 <= pvalue <= 1 and np.isfinite(statistic)):
        raise ValueError(f"{name} returned the statistic {statistic} and the p-value {pvalue}")
    progress("measuring the effect")
    pair = both_residuals(sample)
    return Report(
        statistic,
        pvalue,
        "its own null",
        np.asarray([] if outcome.null_draws is None else outcome.null_draws, float).ravel(),
        sample.rows if outcome.test_rows is None else int(outcome.test_rows),
        Kernels("", "", None),
        effect.measure(pair.x.for_effect(), pair.z.for_effect(), y_weights(pair.covariates), None),
        validity_warnings=row_order.warnings(sample, pair.leading()),
        notes=(f"{name} is not one of the library's tests, and no check was made of its p-value.",),
    )


def run_method(method: Method, sample: Sample, seed: int, progress: Progress = lambda _: None) -> Report:
    """Return the test's report, from the host. `progress` is called with the name of each stage as it starts."""
    for side in (sample.x, sample.z):
        if not side.values.take(slice(sample.rows)).varying().names:
            return untested(f"{', '.join(side.values.names)} is constant", sample.rows)
    with blas_threads(sample.rows):
        if isinstance(method, BuiltIn):
            return method._report(row_order.in_blocks(sample), seed, progress)
        return _users_test(method, sample, seed, progress)
