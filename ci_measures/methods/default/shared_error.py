"""How much of the residuals' covariance is error that the two regressions share. The largest estimate is charged."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.methods.default import learning_curve, neighbours, other_learner
from ci_measures.methods.default.pair import LOCATIONS, Direction, Kinds, Pair
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import SUSPECT_PVALUE, ValidityWarning
from ci_measures.regression.groups import Groups

_SHOWN_SHARE = 0.05  # a smaller charge hardly moves a p-value
_LARGEST_SHARE = 2 / 3  # of a covariance. If the bias may be larger, what is left may be the error of its estimate
_SMOOTH_DEGREES = 16  # of freedom. On one column, a fit with fewer has learned a smooth curve, and is spared the cost
# On one column, a fit with fewer rows for each follows jumps, ripples or copies of rows. Their few wild errors can
# fake any effect.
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


def _excesses(
    pair: Pair, direction: Direction, sample: Sample, weights: np.ndarray, groups: Groups | None
) -> Iterator[tuple[float, float]]:
    """Yield estimates of the usual and the largest excess in the direction's correlation, the quickest first."""
    (r, s, fits), covariates = direction, pair.covariates
    if of_cutoffs := _CUTOFF_ERROR * pair.cutoff_parameters / len(r):
        yield of_cutoffs, of_cutoffs
    yield neighbours.excess(r, s, (pair.x.smoother, pair.z.smoother), sample, covariates, weights)
    if covariates.columns == 1:
        if min(fit.smoother.leverage.mean() for fit in fits) >= 1 / _ROWS_PER_PARAMETER:
            yield 0.0, 1.0
        elif min(fit.smoother.degrees_of_freedom for fit in fits) < _SMOOTH_DEGREES:
            return
    curve = learning_curve.excess(fits, r, s, covariates, groups)
    # A label's own noise lies where its mean is steep, and so does any real dependence on it.
    is_continuous = pair.x.events is None and pair.z.events is None
    yield max(curve.charged, curve.local * is_continuous), curve.largest
    # The network takes longer than the rest of the test, and seldom finds anything unless the fits have missed some.
    if curve.is_falling:
        yield other_learner.excess(fits, r, s, groups)


def estimates(pair: Pair, sample: Sample, weights: np.ndarray, groups: Groups | None, kinds: Kinds) -> Iterator[Bias]:
    """Yield estimates of the bias along the two sides' most correlated features of those kinds."""
    direction = pair.most_correlated(kinds)
    scale, correlation = direction.r.std() * direction.s.std(), direction.correlation + 1e-300

    def bias(charged: float, worst: float) -> Bias:
        linear_share = min(charged / correlation, 1) * (kinds == LOCATIONS)
        return Bias(charged * scale, charged / correlation, worst / correlation, linear_share)

    yield from itertools.starmap(bias, _excesses(pair, direction, sample, weights, groups))
    # A cut-off can take the part of a rough function that showed the rest. So no more dependence is believed than
    # was left after the charge without it.
    if pair.before_cutoffs is not None and kinds == LOCATIONS:
        earlier = pair.before_cutoffs.most_correlated(kinds)
        for excesses in _excesses(pair.before_cutoffs, earlier, sample, weights, groups):
            errors = np.minimum(excesses, earlier.correlation - 1e-9)
            yield bias(*(correlation - (earlier.correlation - errors) / (1 - errors)) * (errors > 0))
