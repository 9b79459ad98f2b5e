"""Communities and Crime (Michael Redmond, UCI repository, CC BY 4.0).

Predict violent crime, independently of `racepctblack` given the true rate. Give the file with
`--config.task.path=communities.data`. The seed picks the split.
"""

from ml_collections import ConfigDict

from ci_measures.training import default_config

_NAMED = {
    0: "state",
    1: "county",
    2: "community",
    3: "communityname",
    4: "fold",
    7: "racepctblack",
    127: "ViolentCrimesPerPop",
}
_NOT_PREDICTIVE = range(5)
_INCOMPLETE = (30, *range(101, 118), *range(121, 125), 126)  # all but the first are from a police survey


def get_config() -> ConfigDict:
    names = tuple(_NAMED.get(index, f"attribute{index + 1}") for index in range(128))  # the file has no header
    config = default_config()
    config.task.update(
        name="table",
        names=names,
        target=("ViolentCrimesPerPop",),
        protected=("racepctblack",),
        drop=tuple(names[index] for index in (*_NOT_PREDICTIVE, *_INCOMPLETE)),
    )
    config.steps = 300
    config.optimizer.update(learning_rate=1e-3, weight_decay=5.0)
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2, 3, 4]}
    return [
        {"regularizer.name": ["none"], "regularizer.gamma": [0], "task.use_protected": [True, False], **seeds},
        {"regularizer.name": ["constraint"], "regularizer.gamma": [None], **seeds},
        {"regularizer.name": ["normalized_circe"], "regularizer.gamma": [1, 10, 100], **seeds},
        {"regularizer.name": ["hscic"], "regularizer.gamma": [10, 100, 1000], **seeds},
        {"regularizer.name": ["gcm"], "regularizer.gamma": [0.01, 0.1, 1], **seeds},
        {"regularizer.name": ["hsic"], "regularizer.gamma": [1, 10, 100], **seeds},
    ]
