"""The trainer's default config, and the checks on a user's."""

import math
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from ci_measures import _checks
from ci_measures.datasets.dsprites import LAWS

DEFAULT_GAMMA = {"circe": 100.0, "hscic": 10.0, "gcm": 0.03, "hsic": 1.0, "cdcor": 1.0, "none": 0.0}


def default_config() -> ConfigDict:
    """Non-linear dSprites with the CIRCE constraint, sized for two CPU cores. docs/training.md explains every field."""
    return ConfigDict(
        {
            "seed": 0,
            "steps": 500,
            "batch_size": 256,
            "log_every": 25,
            "checkpoint_every": 100,
            "tensorboard": False,
            "task": {
                "name": "dsprites",
                "holdout": 5898,
                "eval_size": 4096,
                "data_dir": "",
                # dsprites
                "law": "nonlinear",
                "sprites": "rendered",
                "real_sprites": "",
                # fashion
                "shortcut": 0.9,
                # counterfactual
                "z_columns": 1,
                "y_columns": 1,
                # table and arrays
                "path": "",
                "target": (),
                "protected": (),
                "given": (),
                "inputs": (),
                "drop": (),
                "use_protected": True,
                "loss": "auto",
                "types": (),
                "drop_missing": False,
                "validation_fraction": 0.1,
                "test_fraction": 0.2,
                # table
                "names": (),
                "separator": "",
                "decimal": "",
                "encoding": "",
                "sheet": "",
            },
            "model": {"name": "auto", "kwargs": {}},
            "regularizer": {
                "name": "circe",
                "gamma": placeholder(float),
                "tolerance": 0.0,
                "normalized": True,
                "layer": "prediction",
                "bandwidth_x": placeholder(float),
                "bandwidth_y": placeholder(float),
                "bandwidth_z": placeholder(float),
                "select_bandwidth_y": (),
                "ridge": placeholder(float),
                "centered": True,
                "biased": False,
                "random_features": placeholder(int),
            },
            "optimizer": {"learning_rate": 2e-3, "weight_decay": 0.5, "warmup_steps": 20, "adaptive_decay": True},
        }
    )


_CHOICES = {
    "task.name": ("dsprites", "fashion", "counterfactual", "table", "arrays"),
    "task.law": LAWS,
    "task.loss": ("auto", "squared", "classification"),
    "regularizer.name": tuple(DEFAULT_GAMMA),
}
_RANGES: dict[str, tuple[float, float]] = {
    "seed": (0, 2**31 - 1),
    "steps": (1, 2**31 - 1),
    "batch_size": (4, 2**20),
    "log_every": (1, math.inf),
    "checkpoint_every": (1, math.inf),
    "task.holdout": (20, 10**7),
    "task.eval_size": (20, 10**6),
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
_POSITIVE = ("bandwidth_x", "bandwidth_y", "bandwidth_z", "ridge", "random_features")


def penalty_settings(regularizer: Any) -> list[str]:
    """The fields that were changed and that only a penalty has. With none, the regulariser is the constraint."""
    defaults = default_config().regularizer
    return [key for key in defaults if key not in ("layer", "tolerance") and regularizer[key] != defaults[key]]


def check(config: Any) -> None:
    for field, choices in _CHOICES.items():
        _checks.one_of(field, config[field], choices)
    for field, (low, high) in _RANGES.items():
        value = config[field]
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            wanted = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ValueError(f"{field} must be {wanted}, got {value}")
    for field in ("optimizer.learning_rate", *(f"regularizer.{name}" for name in _POSITIVE)):
        if config[field] is not None:
            _checks.positive(field, config[field])
    if config.regularizer.tolerance and (settings := penalty_settings(config.regularizer)):
        raise ValueError(
            f"regularizer.tolerance belongs to the constraint, but regularizer.{settings[0]} asks for a penalty "
            "instead: leave one of them out"
        )
