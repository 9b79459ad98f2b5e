"""dSprites with the CIRCE paper's settings and scale, for an accelerator. Variant: `:linear`."""

import math

from ml_collections import ConfigDict

from ci_measures.training import default_config


def _bandwidth(sigma_squared: float) -> float:
    return math.sqrt(sigma_squared / 2)


def get_config(law: str = "nonlinear") -> ConfigDict:
    config = default_config()
    config.task.law = law
    config.batch_size = 1024
    config.steps = 200 * 589_824 // config.batch_size
    config.log_every = 576
    config.checkpoint_every = 5760
    config.optimizer.update(learning_rate=1e-4, weight_decay=0.01, warmup_steps=0)
    # The authors choose the kernel on Y and the ridge by leave-one-out error, among the ridges that exceed float32's
    # round-off. On both laws that gives these. With smaller ridges allowed, it gives a wider and weaker kernel.
    config.regularizer.update(
        name="plain_circe",
        gamma=1000.0,
        bandwidth_x=_bandwidth(0.01),
        bandwidth_y=_bandwidth(0.01),
        bandwidth_z=_bandwidth(1.0),
        ridge=1 / config.task.holdout,
    )
    return config


def get_sweep() -> list[dict[str, list]]:
    seeds = {"seed": [0, 1, 2]}
    narrow: dict[str, list] = {"regularizer.bandwidth_z": [_bandwidth(0.01)], "regularizer.ridge": [None]}
    return [
        {"regularizer.name": ["none"], "regularizer.gamma": [0], **seeds},
        {"regularizer.name": ["plain_circe"], "regularizer.gamma": [1, 10, 100, 1000, 10_000], **seeds},
        {"regularizer.name": ["hscic"], "regularizer.gamma": [0.1, 1, 10, 100, 1000], **narrow, **seeds},
        {"regularizer.name": ["gcm"], "regularizer.gamma": [0.001, 0.01, 0.1, 1, 10], **seeds},
    ]
