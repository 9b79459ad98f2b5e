"""The trainer's default config, and the checks on a user's."""

import dataclasses
import math
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from ci_measures.core import checks
from ci_measures.data.tasks import task
from ci_measures.data.tasks.file_spec import FileSpec
from ci_measures.datasets.dsprites import LAWS
from ci_measures.inference.result import MARGIN
from ci_measures.penalties.constraint.circe import CRITERIA
from ci_measures.penalties.padding import MIN_BATCH_ROWS
from ci_measures.records import migrations
from ci_measures.system import overrides
from ci_measures.training import optimizers


def default_config() -> ConfigDict:
    """Return the config of non-linear dSprites under the constraint. docs/training.md explains every field."""
    return ConfigDict(
        {
            "seed": 0,
            "steps": 500,
            "batch_size": 256,
            "log_every": 25,
            "checkpoint_every": 100,
            "tensorboard": False,
            "margin": MARGIN,
            "init_from": "",
            "task": {
                **dataclasses.asdict(FileSpec()),
                "name": "dsprites",
                "holdout": task.HOLDOUT,
                "eval_size": task.EVAL_SIZE,
                "data_dir": "",
                "labelled": 1.0,
                "class_weights": (),
                "kwargs": {},
                # dsprites
                "law": "nonlinear",
                "sprites": "rendered",
                "real_sprites": "",
                # fashion
                "shortcut": 0.9,
                # counterfactual
                "z_columns": 1,
                "y_columns": 1,
            },
            "model": {"name": "auto", "kwargs": {}},
            "regularizer": {
                "name": "circe",
                "gamma": placeholder(float),
                "tolerance": 0.0,
                "criterion": CRITERIA[0],
                "layer": "prediction",
                "bandwidth_x": placeholder(float),
                "bandwidth_y": placeholder(float),
                "bandwidth_z": placeholder(float),
                "select_bandwidth_y": (),
                "ridge": placeholder(float),
                "centered": True,
                "biased": False,
                "random_features": placeholder(int),
                "kernel_x": "",
                "kernel_y": "",
                "kernel_z": "",
                "regressor": "",
                "rank": placeholder(int),
                "kwargs": {},
            },
            "optimizer": {
                "name": "adamw",
                "learning_rate": optimizers.LEARNING_RATE,
                "weight_decay": optimizers.WEIGHT_DECAY,
                "warmup_steps": optimizers.WARMUP_STEPS,
                "adaptive_decay": True,
                "kwargs": {},
            },
        }
    )


_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**31 - 1),
    "steps": (1, 2**31 - 1),
    "batch_size": (MIN_BATCH_ROWS, 2**20),
    "log_every": (1, math.inf),
    "checkpoint_every": (1, math.inf),
    "task.holdout": (20, 10**7),
    "task.eval_size": (20, 10**6),
    "task.labelled": (0, 1),
    "task.shortcut": (0, 1),
    "task.z_columns": (1, 256),
    "task.y_columns": (1, 256),
    "task.validation_fraction": (0.01, 0.45),
    "task.test_fraction": (0.01, 0.5),
    "regularizer.gamma": (0, math.inf),
    "regularizer.tolerance": (0, 0.99),
    "optimizer.weight_decay": (0, math.inf),
    "optimizer.warmup_steps": (0, math.inf),
}
_POSITIVE = ("bandwidth_x", "bandwidth_y", "bandwidth_z", "ridge", "random_features", "rank")


def changed_fields(section: Any, name: str) -> list[str]:
    """Return the fields of one section that differ from their defaults."""
    defaults = default_config()[name]
    return [key for key in defaults if section[key] != defaults[key]]


def completed(config: Any) -> ConfigDict:
    """Return the config with a default for each field that it lacks, after checking its values."""
    config = overrides.updated(default_config(), migrations.config(dict(overrides.flatten(config))))
    checks.one_of("task.law", config.task.law, LAWS)
    checks.one_of("task.split_by", config.task.split_by, ("auto", "groups", "time"))
    checks.one_of("regularizer.criterion", config.regularizer.criterion, CRITERIA)
    if not 0 < config.margin < 1:
        raise ValueError(f"margin must be above 0 and below 1, got {config.margin}")
    for field, (low, high) in _RANGES.items():
        value = config[field]
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            wanted = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{field} must be {wanted}, got {value}")
    for field in ("optimizer.learning_rate", *(f"regularizer.{name}" for name in _POSITIVE)):
        if config[field] is not None:
            checks.positive(field, config[field])
    return config
