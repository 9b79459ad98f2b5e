"""A quick test of each column in a wide screen, so that only likely discoveries need the full default test.

The slow part of the default test is its search for the terms of each regression. Here the target is regressed on all
columns once. With one column held at its median, that fit is a function of the others, and replaces the search. A small
p-value from here is never reported, so a poor fit costs time or power, but cannot raise the false discovery rate.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import numpy as np

from ci_measures.methods import Auto
from ci_measures.methods.base import Progress
from ci_measures.methods.default import conditions
from ci_measures.methods.default.pair import Pair
from ci_measures.methods.default.sides import Condition, scaled_targets, with_predictions_in_y
from ci_measures.methods.report import Report
from ci_measures.methods.sample import Sample
from ci_measures.regression import Additive

FEWEST_COLUMNS = 16  # with fewer, a search costs little more than this test
APPROXIMATION = "this column showed no sign of dependence in a quick test, so its regressions made no search"


class FirstPass(Auto):
    """`Auto` with no search, for the target as X and one screened column as Z."""

    predict_without: Callable[[str], np.ndarray] = eqx.field(static=True, kw_only=True)

    _is_charged: ClassVar[bool] = False  # only small p-values are charged, and those go on to the full test

    @classmethod
    def fit(cls, sample: Sample, draws: int) -> Self:
        """Return the test, after regressing the sample's X, which is the target, on its Z and Y together."""
        values, labels, names = sample.z.values.joined(sample.y)
        mean = Additive().fit(values, scaled_targets(sample.x), labels=labels, groups=sample.groups)

        def predict_without(name: str) -> np.ndarray:
            held, column = values.copy(), names.index(name)
            held[:, column] = np.quantile(values[:, column], 0.5, method="lower")
            return mean(held)

        return cls(draws=draws, predict_without=predict_without)

    def _residuals(self, sample: Sample, progress: Progress, seed: int, raw: tuple[Any, Any]) -> Pair:
        target, column = conditions.for_regressions(sample, conditions.widened(sample.x))
        target = with_predictions_in_y(target, self.predict_without(column.values.names[0]), "the fit on all columns")
        of_target, of_column = Condition.from_side(target), Condition.from_side(column)
        x = of_target.residualize(target, raw[0], search=False)
        return Pair(x, of_column.residualize(column, raw[1], search=False), of_column.covariates)

    def _report(self, sample: Sample, seed: int, progress: Progress) -> Report:
        report = super()._report(sample, seed, progress)
        return report._replace(approximations=(APPROXIMATION, *report.approximations))
