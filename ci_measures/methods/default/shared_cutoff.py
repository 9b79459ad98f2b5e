"""A cut-off on a score that X and Z both follow, as two decisions from one scorecard do.

Smooth fits miss such a jump on both sides alike. So would two separate searches for it, since neither can place the
rows beside it. It is therefore fitted once, to the sum of the two sides. Least squares then fits that sum at least as
well as the true cut-off does, so that its error seldom adds covariance. What error remains is charged.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.scales import standardize
from ci_measures.core.variables import Variable
from ci_measures.core.warp import Warp
from ci_measures.features import row_blocks
from ci_measures.methods.default.pair import Pair
from ci_measures.methods.sample import MIN_ROWS, Sample
from ci_measures.regression.additive import cutoffs
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import LEAST_UNABSORBED
from ci_measures.regression.additive.grades import Grades
from ci_measures.regression.groups import Groups, subset
from ci_measures.residuals.features import FAR
from ci_measures.residuals.residualize import FeatureFit

# The sum of squares, in units of the noise, that the search takes from each side by chance, for each of its parameters.
_CHANCE_GAIN = 4.0
_CHANCE_GAIN_ALONE = 9.0  # times the square of the doubt. A clear jump has few rows in doubt
# With fewer rows for each number in the score, a plane can separate a label that is in doubt on a tenth of the rows.
# Each such row then hands the other side a whole jump, which is several times its noise.
_ROWS_TO_SEPARATE, _SEPARATED_CHANCE = 40, 8
_SEPARATED = 0.1  # the share of a label's variance that is left if one row in 40 is wrong
_CLEAR_RISE = 6.0  # the sum of squares that two curves take from noise once in twenty times
_DOUBTFUL_ROWS = 10  # for each parameter: about so many of the fitted rows lie where a cut-off's place is uncertain
_MOST_ROWS = 2**17  # on a longer table, those nearest to a cut-off are the ones that place it


class SharedCutoff(NamedTuple):
    warp: Warp
    grades: Grades
    is_smooth: bool = False  # whether both sides follow a curve of the score, with no jump

    def _at(self, y: Variable, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.concatenate([function(self.warp(y.values[rows])) for rows in row_blocks(*y.values.shape)])

    def column(self, y: Variable) -> np.ndarray:
        """Return the grade of each row or, for a smooth curve, its score."""
        return self._at(y, self.grades.score if self.is_smooth else self.grades.of)

    def on_all_rows(self, sample: Sample, chosen: np.ndarray, total: np.ndarray) -> Self:
        """Return the cut-off fitted again to the rows nearest to it. It was found for `total` on the `chosen` rows."""
        near = np.argsort(self._at(sample.y, self.grades.distances))[:_MOST_ROWS]
        # The other rows have no `total`, so a linear function of both sides' own columns stands in for it.
        x, z = (side.values.take(np.append(chosen, near)) for side in (sample.x, sample.z))
        columns = standardize(x.joined(z).with_indicators()).clip(-FAR, FAR)
        known, others = np.split(columns - columns[: len(chosen)].mean(axis=0), [len(chosen)])
        targets = others @ ridge.solve(known.T @ known, 1.0, known.T @ total)
        covariates = Covariates.from_warped(self.warp(sample.y.values[near]), sample.y.categorical, None)
        doubtful = _DOUBTFUL_ROWS * self.grades.parameters * sample.rows // len(chosen)
        return self._replace(grades=cutoffs.refined(self.grades, covariates, targets, doubtful))


class _Explained(NamedTuple):
    """What some grades explain of one side. A gain is a sum of squares."""

    gain: float  # beside the side's regression
    left: np.ndarray  # the residuals after that
    gain_alone: float  # in place of the regression, which can hide a jump under many terms
    unexplained: float  # the share of the variance that the grades alone leave
    doubt: float  # the same within two adjacent grades, since many small steps leave little of a steep line too

    @classmethod
    def of(cls, fit: FeatureFit, rows: np.ndarray, grades: Groups) -> Self:
        places, steps = np.searchsorted(fit.rows, rows), np.zeros((len(fit.rows), len(grades.sizes) - 1))
        steps[places] = grades.codes[:, None] > np.arange(steps.shape[1])
        residuals, rest = fit.smoother.residuals(fit.targets), fit.smoother.residuals(steps)
        heights = ridge.solve(steps.T @ rest, LEAST_UNABSORBED, steps.T @ residuals)
        targets, left_out = fit.targets[places, 0], fit.smoother.left_out(residuals)[places, 0]
        means = grades.sum(targets) / grades.sizes
        alone, left = targets - means[grades.codes], (residuals - rest @ heights)[places]
        gain, gain_alone = np.vdot(residuals, steps @ heights), left_out @ left_out - alone @ alone
        squares, sizes = grades.sum(alone**2), grades.sizes
        within, between = (
            (squares[1:] + squares[:-1]).sum(),
            np.diff(means) ** 2 @ (1 / (1 / sizes[1:] + 1 / sizes[:-1])),
        )
        return cls(gain, left, gain_alone, alone.var() / (targets.var() + 1e-300), within / (within + between + 1e-300))


def _is_smooth_rise(grades: Grades, covariates: Covariates, total: np.ndarray) -> bool:
    """Return whether `total` goes on rising within the grades, and jumps no more between them than chance would.

    A logistic curve does so. Steps that were fitted to it would only memorise the noise where it is steep.
    """
    scores = grades.score(covariates.values)[:, None]
    offsets = (scores - grades.cutoffs) / (scores.std() + 1e-12)
    steps, curves = 1.0 * (offsets > 0), np.hstack([offsets[:, :1], np.tanh(offsets)])

    def left(*terms: np.ndarray) -> float:
        design = np.hstack([np.ones_like(scores), *terms])
        return float(((total - design @ np.linalg.lstsq(design, total, rcond=None)[0]) ** 2).sum())

    least = left(steps, curves)
    rise, jump = ((left(terms) - least) * len(total) / (least + 1e-300) for terms in (steps, curves))
    return rise > _CLEAR_RISE and jump / 2 < _CHANCE_GAIN * grades.parameters  # each side has half of the sum's gain


def _evidence(
    fits: Sequence[FeatureFit], rows: np.ndarray, covariates: Covariates, grades: Grades, is_first: bool
) -> float:
    """Return how much more the grades explain than chance would, on the side where that is less.

    Only the first score may stand in place of the regressions. A later one that could would be the same score again.
    """
    levels = Groups(np.unique(grades.of(covariates.values), return_inverse=True)[1])
    if len(levels.sizes) < 2:
        return 0.0
    x, z = (_Explained.of(fit, rows, levels) for fit in fits)
    # The search saw the noise of the sum, which real dependence and repeated units make larger.
    noise, units = x.left + z.left, covariates.groups
    variance = noise.var() / 2 * (1 if units is None else units.design_effect(noise))
    chance = grades.parameters * variance
    is_one_separated = (x.unexplained < _SEPARATED) != (z.unexplained < _SEPARATED)
    if is_one_separated and len(rows) < _ROWS_TO_SEPARATE * len(grades.axes):
        chance *= _SEPARATED_CHANCE
    beside = _CHANCE_GAIN * chance * (len(levels.sizes) - 1)  # each cut-off has rows of its own to memorise

    def beyond_chance(side: _Explained, fit: FeatureFit) -> float:
        # A link is a fitted score too, so its leave-out error is too small by Mallows' two variances for each weight.
        alone = side.gain_alone + 2 * variance * min(fit.index_weights, grades.parameters)
        return max(side.gain - beside, is_first * alone - _CHANCE_GAIN_ALONE * side.doubt**2 * chance)

    return min(map(beyond_chance, (x, z), fits))


def find(sample: Sample, pair: Pair) -> SharedCutoff | None:
    """Return the cut-offs that explain more of both sides than chance would, if their residuals are correlated."""
    if len(sample.y.names) < 2 or not (direction := pair.suspect()):
        return None
    fits = direction.fits
    rows = np.intersect1d(fits[0].rows, fits[1].rows[fits[1].rows < sample.rows])
    if len(rows) < MIN_ROWS:  # among very many extra pairs, the regressions may have chosen hardly any tested row
        return None
    total, y = np.add(*(fit.targets[np.searchsorted(fit.rows, rows)] for fit in fits)), sample.y.take(rows)
    warp = Warp.fit(y.values, y.categorical)
    covariates = Covariates.from_warped(warp(y.values), y.categorical, subset(sample.groups, rows))
    found = list(cutoffs.search(covariates, standardize(total)))
    evidence = [_evidence(fits, rows, covariates, grades, pair.before_cutoffs is None) for grades in found]
    if not max(evidence, default=0) > 0:
        return None
    best = SharedCutoff(warp, found[np.argmax(evidence)])
    if _is_smooth_rise(best.grades, covariates, total):
        return SharedCutoff(warp, cutoffs.softened(best.grades, covariates, standardize(total)), is_smooth=True)
    return best.on_all_rows(sample, rows, total) if len(rows) < sample.rows else best
