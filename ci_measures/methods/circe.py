"""CIRCE, as a test."""

import numpy as np

from ci_measures.methods.chance import Chance
from ci_measures.methods.doubts import Doubt
from ci_measures.methods.paired import ResidualPairing
from ci_measures.methods.published import Evidence
from ci_measures.methods.sample import Sample


class Circe(ResidualPairing):
    """The pairing of K_X with K_Y ∘ Kᶜ_Z (Pogodin, Deka, Li, Sutherland, Veitch and Gretton, arXiv:2212.08645).

    Only Z is regressed, so that regression's error alone can make it reject: a good penalty, and a poor test. By
    default half the rows are tested.
    """

    @property
    def _fits(self) -> tuple[int, int]:
        return 0, 1

    def _residuals(self, sample: Sample, evidence: Evidence, chance: Chance) -> list[np.ndarray]:
        x, _ = self._regressions(sample, evidence.maps[0](sample.x.values.values), None)
        return [
            x.regress(evidence.split.training(sample.x, sample), evidence.split, chance).residuals,
            evidence.residuals[1],
        ]

    def _doubts(self, sample: Sample, evidence: Evidence, misfits: list[float]) -> tuple[Doubt, ...]:
        return (Doubt.ONE_REGRESSION,)
