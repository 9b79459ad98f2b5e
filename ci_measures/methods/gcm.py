"""The generalised covariance measure."""

import dataclasses
from typing import Any

from ci_measures.core.arrays import Array, matmul, namespace, row_products, stop_gradient
from ci_measures.core.batching import qr_triangle
from ci_measures.estimators import t_statistics
from ci_measures.kernels import Linear
from ci_measures.methods import diagnostics, nulls, splits
from ci_measures.methods.base import Outcome
from ci_measures.methods.published import Conditional, Evidence
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import ValidityWarning

_MAX_ENTRIES = 200_000_000


def _largest_t(terms: Array, draws: int, rng: Rng) -> tuple[Outcome, str]:
    """Return the test of the largest |t| among the columns of `terms`, and the name of its null distribution."""
    xp, statistic = namespace(terms), abs(t_statistics(terms)).max()
    if terms.shape[1] == 1:
        return Outcome(statistic, 2 * nulls.normal_tail(statistic), abs(rng.standard_normal((draws,)))), "normal"
    centred = stop_gradient(terms - terms.mean(axis=0, keepdims=True))
    norms = xp.linalg.norm(centred, axis=0, keepdims=True)
    scaled = centred / xp.where(norms == 0, 1, norms)
    root = qr_triangle(scaled) if len(scaled) > scaled.shape[1] else scaled
    null_draws = abs(matmul(rng.standard_normal((draws, len(root))), root)).max(axis=1)
    return Outcome(statistic, nulls.pvalue(statistic, null_draws), null_draws), "normal multiplier bootstrap"


class Gcm(Conditional):
    """The generalised covariance measure (Shah and Peters, arXiv:1804.07203). It sees linear dependence only.

    The statistic is the largest |√n · mean / sd| over the entries of (xᵢ − Ê[X | yᵢ]) ⊗ (zᵢ − Ê[Z | yᵢ]). By default
    there is no split, and a regressor from outside the library is cross-fitted.

    Attributes:
      regression_kernel_x: the default regression's kernel on Y for X, or a list to choose from.
    """

    _: dataclasses.KW_ONLY
    regression_kernel_x: Any = None

    def _run(self, sample: Sample, rng: Rng) -> Evidence:
        regressions = self._regressions(sample, self._targets(sample.x), self._targets(sample.z))
        if sample.rows * regressions[0].targets.shape[1] * regressions[1].targets.shape[1] > _MAX_ENTRIES:
            raise ValueError(f"gcm is limited to {_MAX_ENTRIES:,} rows × X columns × Z columns; use method='auto'")
        if self.split == "auto":
            split = self._automatic_split(regressions, sample, rng)
        else:
            split = splits.choose(False if self.split is None else self.split, sample, rng)
        if split.is_tested is not None:
            raise ValueError("in a direct call, Gcm needs a split of a fixed size")
        x, z = (regression.regress(split.training(regression.side, sample), split, rng) for regression in regressions)
        terms = nulls.by_unit(row_products(x.residuals, z.residuals), sample.groups, split.test)
        outcome, null = _largest_t(terms, self.draws, rng)
        return Evidence(outcome, null, split, (Linear(), Linear(), None), (x.residuals, z.residuals), (x, z))

    def _warnings(self, sample: Sample, evidence: Evidence, misfits: list[float]) -> tuple[ValidityWarning, ...]:
        return diagnostics.poor_regressions(misfits)  # its null distribution also holds for in-sample residuals
