"""Penalties for training: fitted once, then pytrees that pass through `jit`, `grad` and `vmap`."""

from ci_measures.penalties.base import Penalty
from ci_measures.penalties.baselines import Gcm, Hscic, Hsic
from ci_measures.penalties.circe import Circe
from ci_measures.penalties.constraint.circe import CirceConstraint
from ci_measures.penalties.normalized import NormalizedCirce

__all__ = ["Circe", "CirceConstraint", "Gcm", "Hscic", "Hsic", "NormalizedCirce", "Penalty"]
