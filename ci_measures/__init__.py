"""Is X independent of Z given Y? Penalties to train for it, and tests to check it."""

from ci_measures import estimators, kernels, methods, regression
from ci_measures._version import __version__ as __version__
from ci_measures.core.pytree import Module
from ci_measures.inference.api import ci_test
from ci_measures.inference.lags import lagged
from ci_measures.inference.result import Result
from ci_measures.inference.screening import Screening, screen
from ci_measures.methods.validity import ValidityWarning
from ci_measures.penalties import Circe, CirceConstraint, Forward, Gcm, Hscic, Hsic, NormalizedCirce, Objective, Penalty
from ci_measures.penalties.imputation import impute_z
from ci_measures.system.devices import join_cluster

__all__ = [
    "Circe",
    "CirceConstraint",
    "Forward",
    "Gcm",
    "Hscic",
    "Hsic",
    "Module",
    "NormalizedCirce",
    "Objective",
    "Penalty",
    "Result",
    "Screening",
    "ValidityWarning",
    "ci_test",
    "estimators",
    "impute_z",
    "join_cluster",
    "kernels",
    "lagged",
    "methods",
    "regression",
    "screen",
]
