"""Describes a fitted regularizer for the summary: its name, its weight γ, and any parts that the user wrote."""

import math
from typing import Any

from ci_measures.core.pytree import is_user_defined, nodes
from ci_measures.data.tasks.task import Task
from ci_measures.features import Fourier
from ci_measures.kernels import Kernel
from ci_measures.penalties import Circe, CirceConstraint, Gcm, Hscic, Hsic, NormalizedCirce, Objective
from ci_measures.penalties.baselines import Cdcor
from ci_measures.penalties.constraint.circe import CRITERIA

_CIRCE_GAMMA = 100.0
# The title and the default γ of each method. Each γ is near the best of a sweep on dSprites.
_BUILT_IN: dict[type, tuple[str, float]] = {
    NormalizedCirce: ("normalised CIRCE", _CIRCE_GAMMA),
    Circe: ("plain CIRCE", _CIRCE_GAMMA),
    Hscic: ("HSCIC", 10.0),
    Gcm: ("GCM", 0.03),
    Hsic: ("HSIC", 1.0),
    Cdcor: ("conditional distance correlation", 1.0),
    CirceConstraint: ("CIRCE constraint", 1.0),
    type(None): ("no penalty", 0.0),
}


def _name(part: Any) -> str:
    part = getattr(part, "func", part)  # unwraps a `functools.partial`
    return getattr(part, "__name__", type(part).__name__)


def own_parts(regularizer: Any, task: Task) -> dict[str, str]:
    """Return the names of the user's loss, and of their kernels and regressors within the regularizer."""
    own = [node for node in nodes(regularizer) if is_user_defined(node)]
    parts: dict[str, list[Any]] = {
        "loss": [] if task.loss is None else [task.loss],
        "kernel": [node for node in own if isinstance(node, Kernel)],
        "regressor": [node for node in own if hasattr(node, "predict")],
    }
    return {role: ", ".join(sorted(set(map(_name, found)))) for role, found in parts.items() if found}


def _method(regularizer: Any) -> str:
    if type(regularizer) not in _BUILT_IN:
        return getattr(regularizer, "title", _name(regularizer))
    forms = {
        "biased": getattr(regularizer, "biased", False),
        "uncentred": not getattr(regularizer, "centered", True),
        "random features": isinstance(getattr(regularizer, "z_features", None), Fourier),
    }
    used = ", ".join(form for form, is_used in forms.items() if is_used)
    return _BUILT_IN[type(regularizer)][0] + (f" ({used})" if used else "")


def describe(regularizer: Any, gamma: float | None, task: Task) -> dict[str, Any]:
    """Return the summary's entries on the method. A penalty is multiplied by `gamma` times `gamma_unit`."""
    run: dict[str, Any] = {"method": _method(regularizer), "gamma": None, "gamma_unit": None, "tolerance": None}
    run["criterion"] = getattr(regularizer, "criterion", CRITERIA[0])
    if isinstance(regularizer, CirceConstraint):
        if gamma is not None:
            raise ValueError("the constraint has no gamma: leave it out, or give a penalty")
        return run | {"tolerance": float(f"{float(regularizer.tolerance):.6g}")}  # as it was typed, before float32
    if isinstance(regularizer, Objective):
        if gamma is not None:
            raise ValueError(f"{run['method']} has no gamma: leave it out, or give a penalty")
        return run
    if gamma is None:
        gamma = next((default for cls, (_, default) in _BUILT_IN.items() if isinstance(regularizer, cls)), 1.0)
    if callable(gamma):
        raise ValueError("gamma must be one number, not a schedule. The constraint adapts its own weight as it trains")
    if not 0 <= gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, got {gamma}")
    gamma = 0.0 if regularizer is None else gamma
    unit = task.baseline_loss if isinstance(regularizer, NormalizedCirce) else 1.0
    return run | {"gamma": float(gamma), "gamma_unit": unit}
