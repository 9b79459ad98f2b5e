"""From a config to a fitted penalty and its strength."""

from typing import Any

from ci_measures.kernels import Gaussian, Kernel
from ci_measures.penalties import Circe, Gcm, Hscic, Hsic, NormalizedCirce, Penalty
from ci_measures.training.config import DEFAULT_GAMMA
from ci_measures.training.tasks import Task


def _is_normalized(regularizer: Any) -> bool:
    """The normalised penalty has one estimator and no random features, so asking for those turns it off."""
    standard = regularizer.centered and not regularizer.biased and regularizer.random_features is None
    return regularizer.name == "circe" and regularizer.normalized and standard and not regularizer.select_bandwidth_y


def gamma(regularizer: Any) -> float:
    return DEFAULT_GAMMA[regularizer.name] if regularizer.gamma is None else regularizer.gamma


def strength(regularizer: Any, task: Task) -> float:
    """What the penalty is multiplied by. A normalised γ counts in losses of the best constant prediction."""
    return gamma(regularizer) * (task.baseline_loss if _is_normalized(regularizer) else 1.0)


def fit(regularizer: Any, task: Task) -> Penalty | None:
    def kernel(role: str) -> Kernel | None:
        bandwidth = regularizer[f"bandwidth_{role}"]
        return None if bandwidth is None else Gaussian(bandwidth)

    z: dict[str, Any] = {"z": task.fit_rows.z, "z_labels": task.z_labels}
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
        case "hsic":
            return Hsic.fit(**z, **kernels, biased=regularizer.biased)
    return None
