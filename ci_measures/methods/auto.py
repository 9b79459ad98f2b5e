"""The default test."""

import dataclasses
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from ci_measures.core import checks
from ci_measures.core.arrays import as_rows, is_traced
from ci_measures.methods import effect, row_order, running
from ci_measures.methods.base import DRAWS, BuiltIn, Outcome, Progress
from ci_measures.methods.default import blocks, gaps, shared_error, statistic
from ci_measures.methods.default.pair import Pair
from ci_measures.methods.default.sides import both_residuals
from ci_measures.methods.report import RawResiduals, Report, degenerate, separated, untested
from ci_measures.methods.sample import Sample, as_matrices
from ci_measures.regression.kernel_ridge import from_options
from ci_measures.residuals.weights import all_weights


class Auto(BuiltIn):
    """Several KCI statistics on in-sample residuals, with learned kernels on Y, under one wild bootstrap.

    Each is ‖Σᵢ rᵢ ⊗ sᵢ ⊗ w(yᵢ)‖², for linear or non-linear residual features r and s of the two sides, and constant or
    smooth weights w. They are combined by their weighted smallest p-value, after a charge, which is a bias
    correction for the error that the two regressions share. The search for the kernels branches on the data, so this
    test cannot be traced.

    Attributes:
      regressor: a `Regressor` whose cross-fitted predictions of each side are offered to that side's learner, beside Y.
        They are used only where they lower its leave-out error by a tenth.
      draws: from the null. Where fewer than ten reach the statistic, the tail is approximated.
    """

    _: dataclasses.KW_ONLY
    regressor: Any = None
    draws: int = eqx.field(static=True, default=DRAWS)

    _is_charged: ClassVar[bool] = True

    def __check_init__(self) -> None:
        checks.draws(self.draws)
        if self.regressor is not None:
            from_options(self.regressor, None, None)

    @property
    def name(self) -> str:
        return "auto"

    def __call__(self, key: PRNGKeyArray, x: Any, z: Any, y: Any = None) -> Outcome:
        if is_traced(key, x, z, y):
            raise ValueError("Auto searches from Python, so it cannot be traced; the published tests can")
        with jax.enable_x64(True):
            sample = Sample.from_arrays(*(as_rows(values, np) for values in as_matrices(x, z, y)))
        report = running.run_method(self, sample, int(np.asarray(jax.random.bits(key))))
        return Outcome(report.statistic, report.pvalue, report.null_draws, report.test_rows)

    def _residuals(self, sample: Sample, progress: Progress, seed: int, raw: tuple[Any, Any]) -> Pair:
        return both_residuals(sample, progress, self.regressor, seed, raw)

    def _report(self, sample: Sample, seed: int, progress: Progress) -> Report:
        statistic.check_size(sample, self.draws)
        raw: tuple[Any, Any] = None, None
        if gaps.are_wanted(sample):
            raw = sample.x.values.with_indicators(), gaps.grouping(sample.z.values).with_indicators()
        pair = self._residuals(sample, progress, seed, raw)
        progress("drawing from the null")
        x, z, covariates, rows = pair.x, pair.z, pair.covariates, sample.rows
        pairs, weights = pair.leading(), all_weights(covariates)
        groups, inflation, variance_factor = (
            sample.timeline.memory(pairs, is_scaled=True) if sample.timeline else (sample.groups, 1.0, 1.0)
        )
        approximations, ordered = x.approximations + z.approximations, sample
        if groups is None and sample.timeline is None and (groups := blocks.find(covariates, *pairs[0])):
            approximations += (f"a column of Y marks {len(groups.sizes):,} small blocks, which were tested as groups",)
            ordered = dataclasses.replace(sample, groups=groups, groups_are_inferred=True)
        estimates = functools.partial(shared_error.estimates, pair, sample, weights.smooth, groups)
        # With no Y, or with one category, a regression can miss nothing.
        is_charged = self._is_charged and covariates.categorical not in ((), (True,))
        tested = statistic.run(x, z, weights, groups, inflation, self.draws, seed, estimates if is_charged else None)
        if tested is None and len(covariates.numeric) >= rows:
            return untested(f"Degenerate: {covariates.columns:,} conditioning columns can fit any {rows:,} rows", rows)
        if tested is None:
            side = x if x.degenerate else z
            return (separated if pair.cutoff_parameters else degenerate)(side.regression.target, sample.rows)
        found, bias = tested
        degrees = min((side.regression.degrees_of_freedom or 0.0) * rows / side.regression.rows for side in (x, z))
        features = x.for_effect(), z.for_effect()
        measured = effect.measure(*features, weights.smooth, groups, inflation, bias.covariance, degrees)
        approximations += found.approximations + bias.describe()
        group_gaps = raw_residuals = None
        if x.raw is not None and z.raw is not None:
            gap, low, high = gaps.measure(x, z, raw[1][:rows], groups, inflation, gaps.count(sample))
            group_gaps = gaps.charged(gap, low, high, bias.linear_share)
            raw_residuals = RawResiduals(x.raw[:rows], z.raw[:rows], bias.linear_share, x.by_number)
        return Report(
            *found[:4],
            sample.rows,
            statistic.KERNELS if weights.smooth.size else dataclasses.replace(statistic.KERNELS, y=None),
            measured,
            regressions=(x.regression, z.regression) if sample.y.names else (),
            validity_warnings=row_order.warnings(ordered, pairs, variance_factor) + bias.warnings(found.pvalue),
            approximations=tuple(dict.fromkeys(approximations)),
            gaps=group_gaps,
            blocks=None if sample.timeline is None else sample.rows if groups is None else len(groups.sizes),
            raw_residuals=raw_residuals,
            leading_residuals=pairs,
        )
