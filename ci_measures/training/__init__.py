"""The trainer: Flax models, tasks, the step and the loop."""

from ci_measures.training.config import default_config
from ci_measures.training.loop import train_and_evaluate
from ci_measures.training.prediction import predict

__all__ = ["default_config", "predict", "train_and_evaluate"]
