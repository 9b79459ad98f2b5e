"""The default test under strain: further and hostile laws, many columns, repeated units, and few or many rows."""

from ci_measures.datasets import laws
from ci_measures.studies.level_and_power import check, default_config, run

__all__ = ["check", "get_config", "get_sweep", "run"]

get_config = default_config


def get_sweep() -> list[dict[str, list]]:
    twelve, some = list(laws.CALIBRATION), ["faint_square", "uneven_noise", "wave", "student_t2", "logistic"]
    return [
        {"law": list(laws.ORDINARY), "repeats": [80]},
        {"law": list(laws.ORDINARY), "dependent": [True], "repeats": [20]},
        {"law": list(laws.HOSTILE), "repeats": [40]},
        {"law": ["network", "tree", "largest", *laws.ROUGH], "rows": [100, 600, 1500], "repeats": [20]},
        {"law": list(laws.WIDE), "rows": [1000], "repeats": [20]},
        {"law": list(laws.HE), "dependent": [False, True], "repeats": [200]},
        {"law": ["repeated_units"], "rows": [800], "use_groups": [True, False], "repeats": [200]},
        {"law": twelve, "rows": [100], "repeats": [200]},
        {"law": twelve, "rows": [2000], "repeats": [60]},
        {"law": twelve, "rows": [20_000], "repeats": [20]},
        {"law": some, "rows": [100_000], "repeats": [20]},
    ]
