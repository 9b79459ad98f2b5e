"""The base classes of the published tests. A direct call runs a test on JAX arrays, and `ci_test` on NumPy's."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ci_measures.core import checks
from ci_measures.core.arrays import Array, sample_indices, stop_gradient, to_device, to_host
from ci_measures.core.batching import call_compiled
from ci_measures.core.scales import standardize
from ci_measures.core.variables import Variable
from ci_measures.features import TOLERANCE, Landmarks, feature_map
from ci_measures.features.landmarks import ROUND_OFF
from ci_measures.kernels import Linear
from ci_measures.kernels.base import Kernel, as_float, describe, listed
from ci_measures.kernels.defaults import default_kernel
from ci_measures.methods import diagnostics, effect, row_order, split_rule
from ci_measures.methods.base import DRAWS, BuiltIn, Outcome, Progress
from ci_measures.methods.default.conditions import is_given_time
from ci_measures.methods.default.sides import Condition
from ci_measures.methods.regressions import SideFit, SideRegression
from ci_measures.methods.report import Kernels, Report, degenerate, untested
from ci_measures.methods.rng import KeyGenerator, Rng
from ci_measures.methods.sample import Sample, Side, as_matrices
from ci_measures.methods.splits import Split, as_request
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression import kernel_ridge
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import subset
from ci_measures.residuals.checks import is_step_function
from ci_measures.residuals.weights import y_weights

_CLIP = 20  # in robust standard deviations, since one outlier can ruin least squares
_NEIGHBOUR_ROWS = 256  # that a direct call checks: enough for a mean cosine, and cheap compared with the test


class Evidence(NamedTuple):
    """The outcome of one run of a test, and the intermediate results from which `ci_test` builds its report."""

    outcome: Outcome
    null: str
    split: Split
    kernels: tuple[Kernel, Kernel, Kernel | None]
    residuals: tuple[Array, Array]  # of X and Z on the test rows; None where the test needs none
    regressions: tuple[SideFit, ...] = ()
    maps: tuple[Landmarks, ...] = ()


class Published(BuiltIn):
    """A test from the literature. All its arguments are keywords.

    Attributes:
      draws: from the null. A bootstrap p-value is at least 1 / (draws + 1).
      tolerance: in `ci_test`, the largest relative error of a kernel entry. 0 is the dense form, in a direct call too.
      rank: the most features of any kernel. In a direct call it has the default that `LeaveOneOut` has.
    """

    _: dataclasses.KW_ONLY
    draws: int = eqx.field(static=True, default=DRAWS)
    tolerance: float = eqx.field(static=True, default=TOLERANCE, converter=as_float)
    rank: int | None = eqx.field(static=True, default=None)

    def __check_init__(self) -> None:
        checks.draws(self.draws)
        checks.approximation(self.tolerance, self.rank)
        for name, value in vars(self).items():
            if name.startswith(("kernel_", "regression_kernel_")) and value is not None:
                kernels = value if name.startswith("regression") and isinstance(value, list | tuple) else [value]
                if not all(isinstance(kernel, Kernel) for kernel in kernels):
                    raise ValueError(f"{name} must be a kernel from ci_measures.kernels, got {value!r}")

    @property
    def name(self) -> str:
        is_own = type(self).__module__.startswith("ci_measures.")
        return type(self).__name__.lower() if is_own else super().name

    @abc.abstractmethod
    def _run(self, sample: Sample, rng: Rng) -> Evidence: ...

    def __call__(self, key: PRNGKeyArray, x: Any, z: Any, y: Any = None) -> Outcome:
        """Run the test as a pure function, which `jit`, `vmap` and `grad` pass through.

        Unlike `ci_test`, this gives no warnings, and takes neither categories nor groups.
        If both X and Z look like functions of Y, so that their residuals are only regression error, the p-value is 1.

        Args:
          key: for the split and the draws from the null.
          x: (rows, columns), or (rows,).
          z: the same rows.
          y: the same rows.
        """
        return call_compiled(_run_in_jax, to_device(self), key, *as_matrices(x, z, y))

    def _feature_map(self, kernel: Kernel | None, variable: Variable) -> Landmarks:
        kernel = kernel or default_kernel(variable.values, variable.categorical)
        return feature_map(kernel, variable.values, self.tolerance, self.rank)

    def _warnings(self, sample: Sample, evidence: Evidence, misfits: list[float]) -> tuple[ValidityWarning, ...]:
        if evidence.split.in_sample(sample):
            return (ValidityWarning.IN_SAMPLE,)
        return (ValidityWarning.GIVEN_TIME,) if is_given_time(sample) else diagnostics.poor_regressions(misfits)

    def _residuals(self, sample: Sample, evidence: Evidence, rng: Rng) -> list[np.ndarray]:
        """Return both sides' residuals, which the effect size needs even where the statistic does not."""
        return list(evidence.residuals)

    def _report(self, sample: Sample, seed: int, progress: Progress) -> Report:
        progress("regressing and testing")
        if sample.timeline is not None:  # a split must keep whole blocks together, on both sides
            x, z = (dataclasses.replace(side, groups=sample.groups) for side in (sample.x, sample.z))
            sample = dataclasses.replace(sample, x=x, z=z)
        method, rng = to_host(self), np.random.default_rng(seed)
        evidence = method._run(sample, rng)
        outcome, test, sides = evidence.outcome, evidence.split.test, (sample.x, sample.z)
        if not all(side.values.take(test).varying().names for side in sides):
            return untested("X or Z is constant on the test rows", sample.rows)._replace(test_rows=len(test))

        progress("checking the regressions")
        residuals = method._residuals(sample, evidence, rng)
        y, groups = sample.y.take(test).varying(), subset(sample.groups, test)
        covariates = Covariates.from_columns(y.values, y.categorical, groups)
        neighbours = diagnostics.Neighbours(covariates)
        for side, values in zip(sides, residuals, strict=True):
            # The default test's regression is slow, so it only confirms a side that already looks like a function.
            is_step = all(is_step_function(column, covariates) for column in side.values.take(test).varying().values.T)
            is_suspect = is_step or neighbours.look_noiseless(values)
            if is_suspect and Condition.from_side(side).residualize(side).degenerate:
                return degenerate(side.values.varying().names, sample.rows)
        kernel_x, kernel_z, kernel_y = evidence.kernels
        first, second = map(effect.leading, residuals)
        measured = effect.measure(first, second, y_weights(covariates), groups)
        errors = [features.error for features in evidence.maps]
        bound = max(self.tolerance, ROUND_OFF, *(errors if self.rank else []))
        return Report(
            float(outcome.statistic),
            float(outcome.pvalue),
            evidence.null,
            outcome.null_draws,
            len(test),
            Kernels(describe(kernel_x), describe(kernel_z), None if kernel_y is None else describe(kernel_y)),
            measured._replace(rows=test, is_linear=isinstance(kernel_x, Linear) or isinstance(kernel_z, Linear)),
            tuple(regression.record() for regression in evidence.regressions),
            row_order.warnings(sample, [(first[np.argsort(test)], second[np.argsort(test)])], rows=np.sort(test))
            + method._warnings(sample, evidence, list(map(neighbours.misfit, residuals))),
            approximations=(f"kernel entries are exact to {bound:g}",) if errors else (),
            blocks=None if sample.timeline is None else len(test) if groups is None else len(groups.sizes),
            leading_residuals=[(first, second)],
        )


def _are_functions(evidence: Evidence, x: Array, z: Array, y: Array) -> Array:
    """Return whether X and Z both look like functions of Y, so that the statistic is only regression error."""
    if not evidence.regressions or any(residuals is None for residuals in evidence.residuals):
        return jnp.array(False)
    test, rows = evidence.split.test, sample_indices(len(evidence.split.test), _NEIGHBOUR_ROWS)
    x, z, y, *residuals = (a[rows] for a in stop_gradient((x[test], z[test], y[test], *evidence.residuals)))
    is_tested, points = evidence.split.masked(jnp.ones((len(test), 1), y.dtype))[rows, 0] > 0, standardize(y)
    distances = ((points[:, None] - points[None]) ** 2).sum(axis=2)
    nearest = jnp.where(is_tested[None] & ~np.eye(len(rows), dtype=bool), distances, jnp.inf).argmin(axis=1)
    of_x, of_z = (evidence.regressions[side].regression.targets for side in (0, -1))
    x_is_function = diagnostics.looks_like_function(x, residuals[0], of_x, nearest, is_tested)
    return x_is_function & diagnostics.looks_like_function(z, residuals[1], of_z, nearest, is_tested)


def _run_in_jax(method: Published, key: PRNGKeyArray, x: Array, z: Array, y: Array) -> Outcome:
    if isinstance(method, Conditional) and not y.shape[1]:
        raise ValueError(f"{type(method).__name__} needs y; Hsic is the unconditional test")
    evidence = method._run(Sample.from_arrays(x, z, y), KeyGenerator(key))
    outcome, split = evidence.outcome, evidence.split
    maps = [*evidence.maps, *(getattr(regression.mean, "features", None) for regression in evidence.regressions)]
    error = jnp.array([0.0, *(features.error for features in maps if isinstance(features, Landmarks))]).max()
    is_degenerate = (x == x[:1]).all() | (z == z[:1]).all() | _are_functions(evidence, x, z, y)
    # Every draw compares false with NaN, which would give the smallest p-value of all.
    is_finite = jnp.array([jnp.isfinite(values).all() for values in (x, z, y, outcome.statistic)]).all()
    pvalue = jnp.where(is_degenerate, 1, jnp.maximum(outcome.pvalue, jnp.finfo(x.dtype).tiny))
    rows = jnp.asarray(split.size).astype(int)
    return outcome._replace(pvalue=jnp.where(is_finite, pvalue, jnp.nan), test_rows=rows, kernel_error=error)


class Conditional(Published):
    """A published test that regresses on Y.

    Attributes:
      split: the test rows: False for all, "auto", a count, a fraction, indices or a mask, `(train, test)`, or
        `(first_half, second_half, test)`.
      regressor: any `Regressor`, or a pair for X and Z. By default `LeaveOneOut`.
      kernel_y: the default regression's, and the statistic's if it has one. By default the regression chooses its own.
      regression_kernel_z: the default regression's kernel on Y for Z, or a list to choose from.
      ridge: the default regression's. With one given kernel it makes that `KernelRidge`, which has no intercept.
    """

    _: dataclasses.KW_ONLY
    split: Any = eqx.field(static=True, default=None, converter=as_request)
    regressor: Any = None
    kernel_y: Kernel | None = None
    regression_kernel_z: Any = None
    ridge: Any = eqx.field(default=None, converter=as_float)

    def __check_init__(self) -> None:
        if isinstance(self.regressor, list | tuple) and len(self.regressor) != 2:
            raise ValueError("regressor must be one regressor, or a pair for X and Z")
        for side, kernels in enumerate((getattr(self, "regression_kernel_x", None), self.regression_kernel_z)):
            if self.regressor is not None and kernels is not None:
                raise ValueError(
                    f"regression_kernel_{'xz'[side]} belongs to the default regression, not to a regressor"
                )
            self._regressor(side, kernels)

    def _regressor(self, side: int, kernels: Any) -> Any:
        """Return the regressor of X (`side` 0) or of Z (`side` 1)."""
        given = self.regressor[side] if isinstance(self.regressor, list | tuple) else self.regressor
        kernels = tuple(listed(kernels)) if isinstance(kernels, list) else kernels
        return kernel_ridge.from_options(given, kernels, self.ridge, tolerance=self.tolerance, rank=self.rank)

    def _regressions(self, sample: Sample, x: Array, z: Array) -> tuple[SideRegression, SideRegression]:
        x_kernels = getattr(self, "regression_kernel_x", None) or self.kernel_y
        return (
            SideRegression(sample.x, x, self._regressor(0, x_kernels)),
            SideRegression(sample.z, z, self._regressor(1, self.regression_kernel_z or self.kernel_y)),
        )

    def _automatic_split(self, regressions: Sequence[SideRegression], sample: Sample, rng: Rng) -> Split:
        return split_rule.choose(
            regressions, lambda: self._feature_map(self.kernel_y, sample.y)(sample.y.values), sample, rng
        )

    def _targets(self, side: Side) -> Array:
        """Return standardised targets. With a given kernel and ridge they stay raw, as in the papers' formula."""
        values = side.values.with_indicators()
        return values if self.kernel_y and self.ridge is not None else standardize(values).clip(-_CLIP, _CLIP)
