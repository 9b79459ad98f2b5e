"""Non-linear dSprites, sized for two CPU cores. Variants: `:linear`, and `:ood` to train on the test law."""

from ml_collections import ConfigDict

from ci_measures.training import default_config


def get_config(law: str = "nonlinear") -> ConfigDict:
    config = default_config()
    config.task.law = law
    if law == "ood":
        config.regularizer.name = "none"
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2]}
    return [
        {"regularizer.name": ["none"], "regularizer.gamma": [0], **seeds},
        {"regularizer.name": ["constraint"], "regularizer.gamma": [None], **seeds},
        {"regularizer.name": ["normalized_circe"], "regularizer.gamma": [10, 100, 1000], **seeds},
        {
            "regularizer.name": ["normalized_circe"],
            "regularizer.gamma": [10, 100],
            "regularizer.bandwidth_z": [0.7],
            **seeds,
        },
        {"regularizer.name": ["hscic"], "regularizer.gamma": [1, 10, 100], **seeds},
        {"regularizer.name": ["gcm"], "regularizer.gamma": [0.003, 0.03, 0.3], **seeds},
    ]
