"""CIRCE, as a test."""

import numpy as np

from ci_measures.methods.paired import ResidualPairing
from ci_measures.methods.published import Evidence
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import ValidityWarning


class Circe(ResidualPairing):
    """The pairing of K_X with K_Y ∘ Kᶜ_Z (Pogodin, Deka, Li, Sutherland, Veitch and Gretton, arXiv:2212.08645).

    Only Z is regressed, so that regression's error alone can make it reject, and it is better as a penalty. By
    default half the rows are tested.
    """

    @property
    def _regression_counts(self) -> tuple[int, int]:
        return 0, 1

    def _residuals(self, sample: Sample, evidence: Evidence, rng: Rng) -> list[np.ndarray]:
        x, _ = self._regressions(sample, evidence.maps[0](sample.x.values.values), None)
        return [
            x.regress(evidence.split.training(sample.x, sample), evidence.split, rng).residuals,
            evidence.residuals[1],
        ]

    def _warnings(self, sample: Sample, evidence: Evidence, misfits: list[float]) -> tuple[ValidityWarning, ...]:
        return (ValidityWarning.ONE_REGRESSION,)
