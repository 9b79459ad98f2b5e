"""The residuals of X and Z together, and the one direction of each along which they covary most."""

from typing import NamedTuple

import numpy as np

from ci_measures.regression.additive.covariates import Covariates
from ci_measures.residuals.residualize import LEADING_LOCATIONS, FeatureFit, Residuals

Kinds = tuple[str, str]  # of X's features and of Z's, as `Residuals.columns` names them
LOCATIONS = ("location", "location")
_LEAST_SCORE = 1.6  # a z-score of the residuals' covariance. A smaller one is no finding


def correlation(r: np.ndarray, s: np.ndarray) -> float:
    """Return the correlation of two residuals, whose means are taken to be 0."""
    return float(r @ s / (np.linalg.norm(r) * np.linalg.norm(s) + 1e-300))


class Direction(NamedTuple):
    """One combination of each side's features."""

    r: np.ndarray  # X's residuals at the tested rows
    s: np.ndarray  # Z's
    fits: tuple[FeatureFit, FeatureFit]  # the regressions that left them

    @property
    def correlation(self) -> float:
        return correlation(self.r, self.s)


class Pair(NamedTuple):
    """The two sides' residuals, given the same Y."""

    x: Residuals
    z: Residuals
    covariates: Covariates  # of the tested rows
    cutoff_parameters: int = 0  # of any cut-offs that were fitted to both sides together
    before_cutoffs: "Pair | None" = None

    def leading(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the two sides' leading locations, and their leading shapes."""
        rows, sides = len(self.covariates), (self.x, self.z)
        parts = [np.hsplit(side.values[:rows, side.leading], [min(side.location, LEADING_LOCATIONS)]) for side in sides]
        return list(zip(*parts, strict=True))

    def most_correlated(self, kinds: Kinds) -> Direction:
        """Return each side's combination of those kinds of feature, such that the two have the largest covariance."""
        assert self.x.feature_fit is not None and self.z.feature_fit is not None
        x, z = self.x.values[: len(self.covariates)], self.z.values[: len(self.covariates)]
        of_x, of_z = np.eye(x.shape[1])[:, self.x.columns(kinds[0])], np.eye(z.shape[1])[:, self.z.columns(kinds[1])]
        left, _, right = np.linalg.svd(of_x.T @ (x.T @ z) @ of_z, full_matrices=False)
        left, right = of_x @ left[:, 0], of_z @ right[0]
        return Direction(x @ left, z @ right, (self.x.feature_fit.along(left), self.z.feature_fit.along(right)))

    def suspect(self) -> Direction | None:
        """Return the most correlated locations, if they covary enough to be worth a search for a shared cause."""
        if not all(side.feature_fit and side.location for side in (self.x, self.z)):
            return None
        r, s, _ = direction = self.most_correlated(LOCATIONS)
        return direction if r @ s > _LEAST_SCORE * np.linalg.norm(r * s) else None
