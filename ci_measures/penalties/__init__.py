"""Penalties for training. Each is fitted once, and is then a pytree that passes through `jit`, `grad` and `vmap`."""

from ci_measures.penalties.base import Penalty
from ci_measures.penalties.baselines import Gcm, Hscic, Hsic
from ci_measures.penalties.circe import Circe
from ci_measures.penalties.constraint.circe import CirceConstraint
from ci_measures.penalties.normalized import NormalizedCirce
from ci_measures.penalties.objective import Forward, Objective

__all__ = ["Circe", "CirceConstraint", "Forward", "Gcm", "Hscic", "Hsic", "NormalizedCirce", "Objective", "Penalty"]
