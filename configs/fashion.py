"""Tinted Fashion-MNIST. Variant: `:ood`, to train on random hues.

The images come through tensorflow-datasets, or from the folder of IDX files in `--config.task.path`.
"""

from ml_collections import ConfigDict

from ci_measures.training import default_config


def get_config(variant: str = "tinted") -> ConfigDict:
    if variant not in ("tinted", "ood"):
        raise ValueError(f"unknown variant {variant!r}; choose from 'tinted', 'ood'")
    config = default_config()
    config.task.name = "fashion"
    config.model.name, config.model.kwargs = "mlp", ConfigDict({"hidden": (128,)})
    config.steps, config.log_every, config.checkpoint_every = 3000, 100, 1000
    config.optimizer.weight_decay = 0.01
    if variant == "ood":
        config.task.shortcut, config.regularizer.name = 0.0, "none"
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2]}
    penalty = {"regularizer.layer": ["probabilities"], **seeds}
    return [
        {"regularizer.name": ["none"], "regularizer.gamma": [0], "task.shortcut": [0.9, 0.0], **seeds},
        {"regularizer.name": ["constraint"], "regularizer.gamma": [None], **seeds},
        {"regularizer.name": ["normalized_circe"], "regularizer.gamma": [1, 3, 10], **penalty},
        {"regularizer.name": ["hscic"], "regularizer.gamma": [100, 300, 1000], **penalty},
        {"regularizer.name": ["cdcor"], "regularizer.gamma": [0.3, 1, 3], **penalty},
    ]
