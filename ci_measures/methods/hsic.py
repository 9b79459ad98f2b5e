"""HSIC."""

from ci_measures.estimators import factor_gram
from ci_measures.methods import splits
from ci_measures.methods.paired import Paired, check_test_rows
from ci_measures.methods.published import Evidence
from ci_measures.methods.rng import Rng
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import ValidityWarning


class Hsic(Paired):
    """The centred pairing of K_X and K_Z (Gretton et al., 2005). It is unconditional, and ignores `y`."""

    def _run(self, sample: Sample, rng: Rng) -> Evidence:
        variables, split = (sample.x.values, sample.z.values), splits.choose(False, sample, rng)
        check_test_rows(sample.rows)
        maps = tuple(map(self._feature_map, (self.kernel_x, self.kernel_z), variables))
        features = (feature_map(variable.values) for feature_map, variable in zip(maps, variables, strict=True))
        x, z = (values - values.mean(axis=0, keepdims=True) for values in features)
        outcome, null = self._test_pairing(factor_gram(x), factor_gram(z), sample, split, rng)
        return Evidence(outcome, null, split, (maps[0].kernel, maps[1].kernel, None), (x, z), maps=maps)

    def _warnings(self, sample: Sample, evidence: Evidence, misfits: list[float]) -> tuple[ValidityWarning, ...]:
        return ()
