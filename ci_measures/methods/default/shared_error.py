"""How much of the residuals' covariance is error that the two regressions share. The largest estimate is charged."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.methods.default import learning_curve, other_learners
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups
from ci_measures.residuals.residualize import Residuals

_SHOWN_SHARE = 0.05  # a smaller charge hardly moves a p-value


class Bias(NamedTuple):
    covariance: float = 0.0  # in the units of the whitened residuals
    share: float = 0.0  # of their covariance
    largest_share: float = 0.0  # the same if the mean is as hard to learn as any that has been seen

    def describe(self) -> tuple[str, ...]:
        text = f"{min(self.share, 1):.0%} of the residuals' covariance was put down to the regressions' shared error"
        return (text,) if self.share >= _SHOWN_SHARE else ()


def _most_correlated(x: Residuals, z: Residuals, kinds: tuple[str, str], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each side's combination of those kinds of feature, such that the two have the largest covariance."""
    of_x, of_z = (np.eye(side.values.shape[1])[:, side.columns(kind)] for side, kind in zip((x, z), kinds, strict=True))
    left, _, right = np.linalg.svd(of_x.T @ (x.values[:rows].T @ z.values[:rows]) @ of_z, full_matrices=False)
    return of_x @ left[:, 0], of_z @ right[0]


def estimates(
    x: Residuals, z: Residuals, kinds: tuple[str, str], covariates: Covariates, groups: Groups | None
) -> Iterator[Bias]:
    """Yield estimates of the bias along the two sides' most correlated features of those kinds, the quickest first."""
    assert x.feature_fit is not None and z.feature_fit is not None
    n = len(covariates)
    left, right = _most_correlated(x, z, kinds, n)
    r, s = x.values[:n] @ left, z.values[:n] @ right
    fits, scale = [x.feature_fit.along(left), z.feature_fit.along(right)], r.std() * s.std()

    def bias(charged: float, largest: float) -> Bias:
        covariance = r @ s / n + 1e-300
        return Bias(charged * scale, charged * scale / covariance, largest * scale / covariance)

    curve = learning_curve.excess(fits, r, s, covariates, groups)
    yield bias(curve.charged, curve.largest)
    if curve.is_falling:  # otherwise the learners seldom find anything, and they take longer than the rest of the test
        yield bias(*other_learners.excess(fits, r, s, groups))
