"""A fitted penalty or constraint as a differentiable PyTorch loss."""

from ci_measures.integrations.pytorch.constraint import TorchConstraint
from ci_measures.integrations.pytorch.penalty import TorchPenalty
from ci_measures.system import devices

__all__ = ["TorchConstraint", "TorchPenalty"]

devices.share_gpu_memory()
