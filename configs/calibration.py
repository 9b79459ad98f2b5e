"""Level and power of the default test, beside causal-learn's KCI and RCIT, on the twelve calibration laws."""

from ci_measures.datasets import laws
from experiments.study import check, default_config, run

__all__ = ["check", "get_config", "get_sweep", "run"]

get_config = default_config


def get_sweep() -> list[dict[str, list]]:
    common = {"method": ["auto", "causal-learn:kci", "causal-learn:rcit"], "law": list(laws.CALIBRATION)}
    return [{**common, "dependent": [False], "repeats": [300]}, {**common, "dependent": [True], "repeats": [100]}]
