"""Level and power of the default test and its peers. Add laws of your own with --config.laws_file=FILE."""

from ci_measures.datasets import laws
from experiments.study import check, default_config, run

__all__ = ["check", "get_config", "get_sweep", "run"]

get_config = default_config


def get_sweep() -> list[dict[str, list]]:
    return [
        {"law": list(laws.ORDINARY), "dependent": [False, True]},
        {"law": list(laws.HOSTILE), "dependent": [False]},
        {"law": ["repeated_units"], "dependent": [False, True], "use_groups": [True, False]},
    ]
