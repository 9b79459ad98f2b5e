"""The counterfactual task. Set task.z_columns or task.y_columns for its multivariate forms."""

from ml_collections import ConfigDict

from ci_measures.training import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.task.update(name="counterfactual", holdout=2000, eval_size=2048)
    config.steps = 5000  # a strong penalty's gradient is noisy, and needs the steps to average out
    config.optimizer.update(learning_rate=5e-3, weight_decay=0.01)
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2]}
    return [
        {"regularizer.name": ["none"], "regularizer.gamma": [0], **seeds},
        {"regularizer.name": ["constraint"], "regularizer.gamma": [None], **seeds},
        {"regularizer.name": ["normalized_circe"], "regularizer.gamma": [0.3, 1, 3, 10, 100], **seeds},
        {"regularizer.name": ["hscic"], "regularizer.gamma": [100, 1000, 3000, 10_000, 100_000], **seeds},
        {"regularizer.name": ["gcm"], "regularizer.gamma": [0.3, 1, 3, 10, 100], **seeds},
    ]
