"""The trainer: `train` from Python objects, and `train_and_evaluate` from a config."""

import importlib
from typing import TYPE_CHECKING, Any

from ci_measures.data.tasks.stream import Stream
from ci_measures.data.tasks.task import Task, make_task
from ci_measures.datasets.batch import Batch
from ci_measures.training.loop import train
from ci_measures.training.trained import Trained

if TYPE_CHECKING:
    from ci_measures.runs.config import default_config
    from ci_measures.runs.prediction import predict
    from ci_measures.runs.training_run import train_and_evaluate

__all__ = [
    "Batch",
    "Stream",
    "Task",
    "Trained",
    "default_config",
    "make_task",
    "predict",
    "train",
    "train_and_evaluate",
]

# `runs` builds on this package, so its entry points are imported when they are first used.
_IN_RUNS = {"default_config": "config", "predict": "prediction", "train_and_evaluate": "training_run"}


def __getattr__(name: str) -> Any:
    if name not in _IN_RUNS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"ci_measures.runs.{_IN_RUNS[name]}"), name)
