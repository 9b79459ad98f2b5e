"""How much of the residuals' covariance is error that the two regressions share. The largest estimate is charged."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.methods.default import learning_curve, neighbours, other_learners
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import SUSPECT_PVALUE, ValidityWarning
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups
from ci_measures.residuals.residualize import Residuals

_SHOWN_SHARE = 0.05  # a smaller charge hardly moves a p-value
_LARGEST_SHARE = 2 / 3  # of a covariance. If the bias may be larger, what is left may be the error of its estimate
# On one column, a fit with more rows has learned its function. One with fewer follows jumps, ripples or copies of
# rows, whose few wild errors can fake any effect.
_ROWS_PER_PARAMETER = 12


class Bias(NamedTuple):
    covariance: float = 0.0  # in the units of the whitened residuals
    share: float = 0.0  # of their covariance
    largest_share: float = 0.0  # the same if the mean is as hard to learn as any that has been seen
    linear_share: float = 0.0  # the share if it was measured on the locations, whose covariance the gaps are

    def describe(self) -> tuple[str, ...]:
        text = f"{min(self.share, 1):.0%} of the residuals' covariance was put down to the regressions' shared error"
        return (text,) if self.share >= _SHOWN_SHARE else ()

    def warnings(self, pvalue: float) -> tuple[ValidityWarning, ...]:
        return (ValidityWarning.LARGE_BIAS,) if pvalue <= SUSPECT_PVALUE and self.largest_share > _LARGEST_SHARE else ()


Kinds = tuple[str, str]  # of X's features and of Z's
Estimates = Callable[[Kinds], Iterator[Bias]]


def largest(biases: Iterable[Bias]) -> Bias:
    """Return the largest of each field, or 0."""
    return Bias(*map(max, zip(Bias(), *biases, strict=True)))


def most_correlated(x: Residuals, z: Residuals, kinds: Kinds, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each side's combination of those kinds of feature, such that the two have the largest covariance."""
    of_x, of_z = (np.eye(side.values.shape[1])[:, side.columns(kind)] for side, kind in zip((x, z), kinds, strict=True))
    left, _, right = np.linalg.svd(of_x.T @ (x.values[:rows].T @ z.values[:rows]) @ of_z, full_matrices=False)
    return of_x @ left[:, 0], of_z @ right[0]


def estimates(
    x: Residuals,
    z: Residuals,
    sample: Sample,
    covariates: Covariates,
    weights: np.ndarray,
    groups: Groups | None,
    kinds: Kinds,
) -> Iterator[Bias]:
    """Yield estimates of the bias along the two sides' most correlated features of those kinds, the quickest first."""
    assert x.feature_fit is not None and z.feature_fit is not None
    n = len(covariates)
    left, right = most_correlated(x, z, kinds, n)
    r, s = x.values[:n] @ left, z.values[:n] @ right
    fits, scale = [x.feature_fit.along(left), z.feature_fit.along(right)], r.std() * s.std()

    def bias(charged: float, worst: float) -> Bias:
        correlation = r @ s / n / scale + 1e-300
        linear_share = min(charged / correlation, 1) * (kinds == ("location", "location"))
        return Bias(charged * scale, charged / correlation, worst / correlation, linear_share)

    if x.cutoff_error:
        yield bias(x.cutoff_error, x.cutoff_error)
    yield bias(*neighbours.excess(r, s, (x.smoother, z.smoother), sample, covariates, weights))
    if covariates.columns == 1:
        if min(fit.smoother.leverage.mean() for fit in fits) < 1 / _ROWS_PER_PARAMETER:
            return
        yield bias(0.0, 1.0)
    curve = learning_curve.excess(fits, r, s, covariates, groups)
    yield bias(curve.charged, curve.largest)
    # The learners take longer than the rest of the test, and seldom find anything unless the fits have missed some.
    if curve.is_falling or x.cutoff_error:
        yield bias(*other_learners.excess(fits, r, s, groups))
