"""The Rao-Blackwellised predictor test."""

import dataclasses
from typing import Any

import equinox as eqx
import numpy as np

from ci_measures.core.arrays import namespace
from ci_measures.core.variables import Variable
from ci_measures.estimators import t_statistics
from ci_measures.kernels import Kernel, Linear
from ci_measures.methods import nulls, splits
from ci_measures.methods.base import Outcome
from ci_measures.methods.published import Conditional, Evidence
from ci_measures.methods.regressions import SideFit, SideRegression
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Sample


class Rbpt2(Conditional):
    """How much Z improves a prediction of X, in the form that SplitKCI's paper compares with (arXiv:2402.13196).

    With g = Ê[X | Z, Y] and h = Ê[g | Y], it is a one-sided t test of ‖x − h‖² − ‖x − g‖². By default half the rows
    are tested.

    Attributes:
      regression_kernel_x: the default regression's kernel for g, on the columns of Z and then Y, or a list.
      corrected: add ‖g − h‖² to each term, which removes its bias under the null.
    """

    _: dataclasses.KW_ONLY
    regression_kernel_x: Any = None
    corrected: bool = eqx.field(static=True, default=True)

    def _run(self, sample: Sample, rng: Rng) -> Evidence:
        if sample.has_extras(sample.x):
            raise ValueError("rbpt2 regresses X on Z and Y together, so it cannot use extra_x")
        split = splits.choose(0.5 if self.split is None else self.split, sample, rng)
        z, y = sample.z.values, sample.z.y
        values = namespace(z.values).hstack([z.values, y.values])
        both = Variable(values, z.categorical + y.categorical, z.names + y.names)
        on_both = dataclasses.replace(sample.x, y=both.take(slice(sample.rows)))
        first = SideRegression(on_both, self._targets(sample.x), self._regressor(0, self.regression_kernel_x))
        rows = split.training(sample.x, sample)
        g = first.fit(rows)
        full = SideFit(first, g, rows, split.test, first.residuals(g, split.test))

        named = dataclasses.replace(sample.z, values=z._replace(names=("the first regression",)))
        second = self._regressions(sample, None, g(values))[1]._replace(side=named)
        reduced = second.regress(split.training(sample.z, sample), split, rng)
        x_minus_h = full.residuals + reduced.residuals
        gains = x_minus_h**2 - full.residuals**2 + float(self.corrected) * reduced.residuals**2
        statistic = t_statistics(nulls.by_unit(gains.sum(axis=1, keepdims=True), sample.groups, split.test))[0]
        outcome = Outcome(statistic, nulls.normal_tail(statistic), rng.standard_normal((self.draws,)))
        kernel = getattr(g, "kernel", None)
        kernels = Linear(), kernel if isinstance(kernel, Kernel) else Linear(), None
        return Evidence(outcome, "normal", split, kernels, (x_minus_h, None), (full, reduced))

    def _residuals(self, sample: Sample, evidence: Evidence, rng: Rng) -> list[np.ndarray]:
        _, z = self._regressions(sample, None, self._targets(sample.z))
        return [
            evidence.residuals[0],
            z.regress(evidence.split.training(sample.z, sample), evidence.split, rng).residuals,
        ]
