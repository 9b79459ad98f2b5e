"""The published tests' regressions: one kernel on Y and one ridge, fitted on a chosen part of the rows."""

from typing import NamedTuple

import numpy as np

from ci_measures._arrays import spread
from ci_measures.embeddings.conditional_mean import ConditionalMean, fit_conditional_mean
from ci_measures.embeddings.ridge import subset
from ci_measures.inference import nulls, splits
from ci_measures.inference.query import Query, Side
from ci_measures.inference.result import Regression
from ci_measures.kernels import Kernel, describe


class Regressor(NamedTuple):
    """Everything needed to regress one side's targets on some of its rows."""

    side: Side
    targets: np.ndarray
    candidates: list[Kernel]
    ridge: float | None
    tolerance: float

    def fit(self, rows: np.ndarray) -> ConditionalMean:
        y, targets, groups = self.side.y.values[rows], self.targets[rows], subset(self.side.groups, rows)
        return fit_conditional_mean(
            y, targets.__getitem__, self.candidates, self.ridge, groups=groups, tolerance=self.tolerance
        )

    def residuals(self, mean: ConditionalMean, rows: np.ndarray) -> np.ndarray:
        return self.targets[rows] - mean(self.side.y.values[rows])

    def record(self, mean: ConditionalMean, rows: np.ndarray) -> Regression:
        sample = self.side.y.values[rows[spread(len(rows), 1024)]]
        spectrum = np.linalg.svdvals(mean.features(sample)) ** 2 / len(sample)
        explained = 1 - mean.loo_error / max(self.targets[rows].var(axis=0).sum(), 1e-12)
        kernel = f"{describe(mean.kernel)}, ridge {mean.ridge:.2g}"
        if mean.selection_rows < mean.rows:
            kernel += f", chosen on {mean.selection_rows:,} of the rows"
        degrees = float((spectrum / (spectrum + mean.ridge)).sum())
        return Regression(self.side.values.names, kernel, len(rows), float(explained), degrees)


def automatic_size(regressors: list[Regressor], y_features: np.ndarray, query: Query, rng: np.random.Generator) -> int:
    """SplitKCI's rule: the largest test size at which both sides' residuals seldom still depend on Y."""
    # Each side's kernel and ridge are chosen once, which looks at no association between X and Z.
    means = [regressor.fit(np.arange(len(regressor.targets))) for regressor in regressors]
    centred = y_features - y_features.mean(axis=0)

    def depends_on_y(regressor: Regressor, mean: ConditionalMean, split: splits.Split) -> bool:
        rows = split.training(regressor.side, query.rows)
        fixed = regressor._replace(candidates=[mean.kernel], ridge=mean.ridge * mean.rows / len(rows))
        residuals, weights = regressor.residuals(fixed.fit(rows), split.test), centred[split.test]
        null_draws, _ = nulls.squared_norms([(residuals, weights)], subset(query.groups, split.test), 199, rng)
        return nulls.pvalue(((residuals.T @ weights) ** 2).sum(), null_draws[:, 0]) <= 0.05

    return splits.largest_passing(
        query, rng, lambda split: all(depends_on_y(r, m, split) for r, m in zip(regressors, means, strict=True))
    )
