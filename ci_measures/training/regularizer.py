"""From a config to a fitted constraint, or to a fitted penalty and its strength."""

import warnings
from typing import Any

from ci_measures.kernels import Gaussian, Kernel
from ci_measures.penalties import Circe, CirceConstraint, Gcm, Hscic, Hsic, NormalizedCirce, Penalty
from ci_measures.penalties.baselines import Cdcor
from ci_measures.penalties.constraint.circe import OverlapWarning
from ci_measures.training.config import DEFAULT_GAMMA, penalty_settings
from ci_measures.training.tasks import Task

_METHODS = {
    "circe": "CIRCE",
    "hscic": "HSCIC",
    "gcm": "GCM",
    "hsic": "HSIC",
    "cdcor": "conditional distance correlation",
    "none": "no penalty",
}


def is_constraint(regularizer: Any) -> bool:
    return not penalty_settings(regularizer)


def _is_normalized(regularizer: Any) -> bool:
    """The normalised penalty has one estimator and no random features, so asking for those turns it off."""
    standard = regularizer.centered and not regularizer.biased and regularizer.random_features is None
    return regularizer.name == "circe" and regularizer.normalized and standard and not regularizer.select_bandwidth_y


def method(regularizer: Any) -> str:
    """The name of what really runs."""
    if is_constraint(regularizer):
        return "CIRCE constraint"
    return "normalised CIRCE" if _is_normalized(regularizer) else _METHODS[regularizer.name]


def gamma(regularizer: Any) -> float | None:
    if is_constraint(regularizer):
        return None
    return DEFAULT_GAMMA[regularizer.name] if regularizer.gamma is None else regularizer.gamma


def strength(regularizer: Any, task: Task) -> float:
    """What the penalty is multiplied by. A normalised γ counts in losses of the best constant prediction."""
    weight = gamma(regularizer)
    return 1.0 if weight is None else weight * (task.baseline_loss if _is_normalized(regularizer) else 1.0)


def fit(regularizer: Any, task: Task) -> CirceConstraint | Penalty | None:
    z: dict[str, Any] = {"z": task.fit_rows.z, "z_labels": task.z_labels}
    if is_constraint(regularizer):
        with warnings.catch_warnings(action="ignore", category=OverlapWarning):  # the summary says it, with names
            return CirceConstraint.fit(
                **z,
                y=task.fit_rows.y,
                y_labels=task.y_labels,
                tolerance=regularizer.tolerance,
                training_rows=task.training_rows,
            )

    def kernel(role: str) -> Kernel | None:
        bandwidth = regularizer[f"bandwidth_{role}"]
        return None if bandwidth is None else Gaussian(bandwidth)

    y: dict[str, Any] = {
        "y": task.fit_rows.y,
        "y_labels": task.y_labels,
        "kernel_y": kernel("y"),
        "ridge": regularizer.ridge,
    }
    kernels: dict[str, Any] = {"kernel_x": kernel("x"), "kernel_z": kernel("z")}
    if _is_normalized(regularizer):
        return NormalizedCirce.fit(**z, **y, **kernels)
    match regularizer.name:
        case "circe":
            y["kernel_y"] = y["kernel_y"] or [Gaussian(float(b)) for b in regularizer.select_bandwidth_y] or None
            form = {key: regularizer[key] for key in ("centered", "biased", "random_features")}
            return Circe.fit(**z, **y, **kernels, **form)
        case "hscic":
            return Hscic.fit(**z, **y, **kernels)
        case "gcm":
            return Gcm.fit(**z, **y)
        case "cdcor":
            return Cdcor.fit(**z, y=y["y"], y_labels=y["y_labels"], kernel_y=y["kernel_y"])
        case "hsic":
            return Hsic.fit(**z, **kernels, biased=regularizer.biased)
    return None
