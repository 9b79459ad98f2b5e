"""Dominoes: two Fashion-MNIST images side by side, of which the right one is a shortcut.

The images come through tensorflow-datasets, or from the folder of IDX files in `--config.task.path`.
"""

from ml_collections import ConfigDict

from ci_measures.training import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.name = "dominoes"
    config.model.name, config.model.kwargs = "mlp", ConfigDict({"hidden": (64,)})
    config.steps, config.log_every, config.checkpoint_every = 600, 50, 600
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2]}
    baselines = ["none", "reweight", "group_dro", "logit_adjustment", "last_layer"]
    return [
        {"regularizer.name": ["constraint"], **seeds},
        {"regularizer.name": baselines, "optimizer.weight_decay": [0.5, 5, 15], **seeds},
    ]
