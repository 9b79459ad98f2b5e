"""The base classes of the tests whose statistic is `pair_grams` of two Gram matrices: HSIC, CIRCE, KCI and SplitKCI."""

import dataclasses
import itertools
from typing import ClassVar

import equinox as eqx

from ci_measures.core import checks
from ci_measures.core.arrays import namespace
from ci_measures.estimators import Gram, Pairing, factor_gram, kernel_gram
from ci_measures.kernels import Kernel
from ci_measures.kernels.defaults import default_kernel
from ci_measures.methods import nulls, power, split_rule, splits
from ci_measures.methods.base import Outcome
from ci_measures.methods.published import Conditional, Evidence, Published
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Sample
from ci_measures.methods.splits import Split
from ci_measures.regression.groups import subset

MAX_TEST_ROWS = 50_000


def check_test_rows(rows: int) -> None:
    if rows > MAX_TEST_ROWS:
        raise ValueError(
            f"this method is quadratic in its {rows:,} test rows, and the limit is {MAX_TEST_ROWS:,}; "
            "use method='auto', or a smaller split"
        )


class Paired(Published):
    """A published test whose statistic pairs two Grams.

    Attributes:
      null: "wild" for the wild bootstrap, or "gamma", which implies the biased estimator.
      biased: whether the pairing keeps the diagonals.
      kernel_x: by default a Gaussian at the default bandwidth, or delta for categories.
      kernel_z: likewise.
    """

    _: dataclasses.KW_ONLY
    null: str = eqx.field(static=True, default="wild")
    biased: bool = eqx.field(static=True, default=False)
    kernel_x: Kernel | None = None
    kernel_z: Kernel | None = None

    def __check_init__(self) -> None:
        checks.one_of("null", self.null, ("wild", "gamma"))

    def _test_pairing(self, x: Gram, z: Gram, sample: Sample, split: Split, rng: Rng) -> tuple[Outcome, str]:
        """Return the statistic with its p-value and null draws, and the name of the null distribution."""
        rows, groups = len(split.test), subset(sample.groups, split.test)
        check_test_rows(rows)
        if self.null == "gamma" and groups is not None:
            raise ValueError("the gamma null assumes independent rows: use null='wild' with groups")
        x, z = x.cached(), z.cached()
        pairing = Pairing.from_gram(z, biased=self.biased or self.null == "gamma", size=split.size)
        statistic = pairing(x)
        if self.null == "gamma":
            tested = split.masked(namespace(statistic).ones((rows, 1), statistic.dtype))
            shape, scale = nulls.gamma_parameters(Pairing.from_gram(x, biased=True, size=split.size), pairing, tested)
            pvalue = nulls.gamma_tail(statistic, shape, scale)
            return Outcome(statistic, pvalue, scale * rng.standard_gamma(shape, self.draws)), "gamma"
        draws = nulls.wild_pairing(pairing, x, nulls.row_signs(rng, rows, groups, self.draws))
        return Outcome(statistic, nulls.pvalue(statistic, draws), draws), "wild bootstrap"


class ResidualPairing(Paired, Conditional):
    """The pairing of X's Gram with K_Y ∘ Kᶜ_Z. Subclasses say how many regressions each side gets.

    Attributes:
      learn_kernels: learn the statistic's kernels on the training rows, to maximise an estimate of power. The search
        starts from `kernel_x`, `kernel_z` and `kernel_y`.
      reuse_kernel_y: the statistic takes the kernel on Y that Z's regression chose, as in the authors' code.
    """

    _: dataclasses.KW_ONLY
    learn_kernels: bool = eqx.field(static=True, default=False)
    reuse_kernel_y: bool = eqx.field(static=True, default=False)

    _default_split: ClassVar[float | str] = 0.5

    def __check_init__(self) -> None:
        if self.reuse_kernel_y and self.learn_kernels:
            raise ValueError("reuse_kernel_y and learn_kernels both choose the kernel on Y: give one of them")

    @property
    def _regression_counts(self) -> tuple[int, int]:
        """How often X and Z are each regressed on Y: not at all, once, or once on each half of the training rows."""
        return 1, 1

    def _requested_split(self, sample: Sample) -> object:
        if self.split is not None:
            return self.split
        if self.learn_kernels:
            return 0.5
        regressed = itertools.compress((sample.x, sample.z), self._regression_counts)
        if all(map(sample.has_extras, regressed)):
            return False
        return self._default_split if self.regressor is None else 0.5  # "auto" would refit it hundreds of times

    def _run(self, sample: Sample, rng: Rng) -> Evidence:
        request = self._requested_split(sample)
        split = None if request == "auto" and not self.learn_kernels else splits.choose(request, sample, rng)
        # Check before computing the features, which takes long on many rows.
        check_test_rows(split_rule.fewest_test_rows(sample.rows) if split is None else len(split.test))
        variables = sample.x.values, sample.z.values, sample.y
        given = self.kernel_x, self.kernel_z, self.kernel_y
        kernels = [k or default_kernel(v.values, v.categorical) for k, v in zip(given, variables, strict=True)]

        def regressions_for(kernels: list[Kernel]) -> tuple:
            maps = tuple(map(self._feature_map, kernels[:2], variables[:2]))
            return maps, self._regressions(sample, maps[0](variables[0].values), maps[1](variables[1].values))

        maps, regressions = regressions_for(kernels)
        if split is None:
            split = self._automatic_split(regressions, sample, rng)
        if self.learn_kernels:
            kernels = power.learn_kernels(kernels, regressions, sample, split)
            maps, regressions = regressions_for(kernels)

        fitted, residuals = [], []
        for regression, count in zip(regressions, self._regression_counts, strict=True):
            side = regression.side
            parts = split.halves(side, sample, rng) if count == 2 else [split.training(side, sample)] * count
            fitted.append([regression.regress(rows, split, rng) for rows in parts])
            residuals.append([fit.residuals for fit in fitted[-1]] or [split.masked(regression.targets[split.test])])
        if self.reuse_kernel_y:
            kernels[2] = fitted[1][0].kernel
        weighted = kernel_gram(kernels[2], sample.y.values[split.test]) * factor_gram(*residuals[1])
        outcome, null = self._test_pairing(factor_gram(*residuals[0]), weighted, sample, split, rng)
        x, z = (sum(parts) / len(fits) if fits else None for parts, fits in zip(residuals, fitted, strict=True))
        return Evidence(
            outcome, null, split, (kernels[0], kernels[1], kernels[2]), (x, z), (*fitted[0], *fitted[1]), maps
        )
