"""How much of the residuals' covariance is error that the two regressions share. The largest estimate is charged."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.methods.default import learning_curve, neighbours, other_learners
from ci_measures.methods.default.pair import LOCATIONS, Kinds, Pair
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import SUSPECT_PVALUE, ValidityWarning
from ci_measures.regression.groups import Groups

_SHOWN_SHARE = 0.05  # a smaller charge hardly moves a p-value
_LARGEST_SHARE = 2 / 3  # of a covariance. If the bias may be larger, what is left may be the error of its estimate
# On one column, a fit with more rows has learned its function. One with fewer follows jumps, ripples or copies of
# rows, whose few wild errors can fake any effect.
_ROWS_PER_PARAMETER = 12
# Each parameter of a shared cut-off seldom moves the residuals' sum of products by more than this, either way.
_CUTOFF_ERROR = 1.5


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


Estimates = Callable[[Kinds], Iterator[Bias]]


def largest(biases: Iterable[Bias]) -> Bias:
    """Return the largest of each field, or 0."""
    return Bias(*map(max, zip(Bias(), *biases, strict=True)))


def estimates(pair: Pair, sample: Sample, weights: np.ndarray, groups: Groups | None, kinds: Kinds) -> Iterator[Bias]:
    """Yield estimates of the bias along the two sides' most correlated features of those kinds, the quickest first."""
    (r, s, fits), covariates = pair.most_correlated(kinds), pair.covariates
    scale, correlation = r.std() * s.std(), r @ s / (len(r) * r.std() * s.std()) + 1e-300

    def bias(charged: float, worst: float) -> Bias:
        linear_share = min(charged / correlation, 1) * (kinds == LOCATIONS)
        return Bias(charged * scale, charged / correlation, worst / correlation, linear_share)

    if of_cutoffs := _CUTOFF_ERROR * pair.cutoff_parameters / len(r):
        yield bias(of_cutoffs, of_cutoffs)
    yield bias(*neighbours.excess(r, s, (pair.x.smoother, pair.z.smoother), sample, covariates, weights))
    if covariates.columns == 1:
        if min(fit.smoother.leverage.mean() for fit in fits) < 1 / _ROWS_PER_PARAMETER:
            return
        yield bias(0.0, 1.0)
    curve = learning_curve.excess(fits, r, s, covariates, groups)
    yield bias(curve.charged, curve.largest)
    # The learners take longer than the rest of the test, and seldom find anything unless the fits have missed some.
    if curve.is_falling:
        yield bias(*other_learners.excess(fits, r, s, groups))
