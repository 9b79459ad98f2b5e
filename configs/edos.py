"""EDOS (Kirk, Yin, Vidgen and Röttger, CC0): sexist posts, on a frozen text encoder.

Give the file with `--config.task.path=edos_labelled_aggregated.csv`. The first run needs the `text` extra, and keeps
the embeddings in `--config.task.data_dir`.
"""

from ml_collections import ConfigDict

from ci_measures.training import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.name = "edos"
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
