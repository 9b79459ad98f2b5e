"""A published test's regression of one side on Y, fitted on a chosen part of the rows."""

from typing import Any, NamedTuple

import numpy as np

from ci_measures.core.arrays import Array, namespace, sample_indices
from ci_measures.kernels.base import Kernel, describe
from ci_measures.methods import splits
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Side
from ci_measures.regression.base import ConditionalMean, KernelRegressor, Regression
from ci_measures.regression.foreign import fit_any
from ci_measures.regression.groups import subset

_FOLDS = 5
_SPECTRUM_ROWS = 1024


class SideRegression(NamedTuple):
    """One side's targets and the regressor to fit them with."""

    side: Side
    targets: Array
    regressor: Any

    def fit(self, rows: Array, mask: Array | None = None) -> Any:
        y, groups = self.side.y, subset(self.side.groups, rows)
        return fit_any(self.regressor, y.values[rows], self.targets[rows], y.categorical, groups, mask)

    def residuals(self, mean: Any, rows: Array) -> Array:
        return self.targets[rows] - mean(self.side.y.values[rows])

    def regress(self, rows: Array, split: splits.Split, rng: Rng) -> "SideFit":
        """Return a fit on `rows`. If those are the test rows, a regressor from outside the library is cross-fitted."""
        if rows is split.test and not isinstance(self.regressor, KernelRegressor):
            return SideFit(self, None, rows, rows, self.cross_fitted(rows, rng))
        mean = self.fit(rows, split.training_mask(rows))
        return SideFit(self, mean, rows, split.test, split.masked(self.residuals(mean, split.test)))

    def cross_fitted(self, rows: Array, rng: Rng) -> Array:
        """Return each row's residual from a fit that has not seen it. A forest's in-sample residuals are too small."""
        xp, folds = namespace(self.targets), splits.folds(len(rows), subset(self.side.groups, rows), _FOLDS, rng)
        others = (xp.concatenate(folds[:i] + folds[i + 1 :]) for i in range(_FOLDS))
        parts = [self.residuals(self.fit(rows[rest]), rows[fold]) for fold, rest in zip(folds, others, strict=True)]
        return xp.concatenate(parts)[xp.concatenate(folds).argsort()]


class SideFit(NamedTuple):
    """A regression that was fitted on `rows`, and its residuals on the `test` rows."""

    regression: SideRegression
    mean: Any  # None if cross-fitted
    rows: Array
    test: Array
    residuals: Array

    @property
    def kernel(self) -> Kernel:
        if not isinstance(self.mean, ConditionalMean) or not isinstance(self.mean.kernel, Kernel):
            raise ValueError(f"reuse_kernel_y needs a kernel, and {type(self.regression.regressor).__name__} has none")
        return self.mean.kernel

    def record(self) -> Regression:
        """Return the description of the fit that a `Result` shows."""
        (side, targets, regressor), mean, count = self.regression, self.mean, len(self.rows)
        if not isinstance(mean, ConditionalMean):
            explained = 1 - (self.residuals**2).mean(axis=0).sum() / max(targets[self.test].var(axis=0).sum(), 1e-12)
            name = type(regressor).__name__ + (f", cross-fitted in {_FOLDS} folds" if mean is None else "")
            return Regression(side.values.names, name, count, float(explained), None)
        sample = side.y.values[self.rows[sample_indices(count, _SPECTRUM_ROWS)]]
        spectrum = np.linalg.svdvals(mean.features(sample)) ** 2 / len(sample)
        explained = 1 - mean.loo_error / max(targets[self.rows].var(axis=0).sum(), 1e-12)
        parts = [f"{describe(mean.kernel)}, ridge {mean.ridge:.2g}" if isinstance(mean.kernel, Kernel) else mean.kernel]
        if mean.intercept is None:
            parts.append("no intercept")
        if mean.selection_rows < mean.rows:
            parts.append(f"chosen on {mean.selection_rows:,.0f} of the rows")
        degrees = float((spectrum / (spectrum + mean.ridge)).sum())
        return Regression(side.values.names, ", ".join(parts), count, float(explained), degrees)
