"""From a config to a fitted constraint or penalty."""

import functools
import inspect
import warnings
from typing import Any

from ci_measures import _checks, kernels, plugins, regression
from ci_measures._arrays import sample_indices
from ci_measures.datasets.batch import Rows
from ci_measures.penalties import Circe, CirceConstraint, Gcm, Hscic, Hsic, NormalizedCirce, Objective, Penalty
from ci_measures.penalties.balancing import GroupDro, LogitAdjustment, Reweight
from ci_measures.penalties.baselines import Cdcor
from ci_measures.penalties.constraint.circe import OverlapWarning
from ci_measures.training.config import changed_fields
from ci_measures.training.last_layer import LastLayer
from ci_measures.training.task import Task

_BUILT_IN: dict[str, Any] = {
    "constraint": CirceConstraint,
    "normalized_circe": NormalizedCirce,
    "plain_circe": Circe,
    "hscic": Hscic,
    "gcm": Gcm,
    "hsic": Hsic,
    "cdcor": Cdcor,
    "reweight": Reweight,
    "group_dro": GroupDro,
    "logit_adjustment": LogitAdjustment,
    "last_layer": LastLayer,
    "none": None,
}
_CONSTRAINT_FIELDS = ("name", "layer", "tolerance", "criterion", "regressor")
_PLAIN_FIELDS = ("centered", "biased", "random_features", "select_bandwidth_y")
_PASSED_AS_THEY_ARE = ("ridge", "rank", "centered", "biased", "random_features", "tolerance", "criterion")


def _penalty_fields(section: Any) -> list[str]:
    return [field for field in changed_fields(section, "regularizer") if field not in _CONSTRAINT_FIELDS]


def _plain_fields(section: Any) -> list[str]:
    return [field for field in _penalty_fields(section) if field in (*_PLAIN_FIELDS, "normalized")]


def variant(section: Any) -> str:
    """The name of what runs. "circe" stands for whichever of its three variants the other fields suit."""
    if section.name != "circe":
        return section.name
    return "plain_circe" if _plain_fields(section) else "normalized_circe" if _penalty_fields(section) else "constraint"


def find(section: Any) -> Any:
    """The class or function that the section names, if its other fields agree with that."""
    name = variant(section)
    if not plugins.is_reference(name):
        _checks.one_of("regularizer.name", name, ["circe", *_BUILT_IN, "FILE.py:Name"])
    found = plugins.load(name) if plugins.is_reference(name) else _BUILT_IN[name]
    if not (found is None or callable(found)):
        raise ValueError(
            f"{name} must be an Objective, a Penalty, or a function (features, *, z, y); got a {type(found).__name__}"
        )
    changed = changed_fields(section, "regularizer")
    # An unpenalised run may be judged by any criterion.
    misplaced = [field for field in changed if field == "tolerance" or (field == "criterion" and found is not None)]
    if misplaced and not is_constraint(found):
        cause = "name" if section.name != "circe" else _penalty_fields(section)[0]
        raise ValueError(
            f"regularizer.{misplaced[0]} belongs to the constraint, but regularizer.{cause} asks for "
            f"{name if is_objective(found) else 'a penalty'} instead: leave one of them out"
        )
    if is_objective(found) and section.gamma is not None:
        raise ValueError(f"regularizer.name={name} has no gamma: leave regularizer.gamma out")
    foreign = {"constraint": _penalty_fields, "normalized_circe": _plain_fields}.get(name)
    for field in foreign(section) if foreign else ():
        raise ValueError(f"regularizer.name={name} has no {field}: leave regularizer.{field} out")
    return found


def is_constraint(found: Any) -> bool:
    return inspect.isclass(found) and issubclass(found, CirceConstraint)


def is_objective(found: Any) -> bool:
    return isinstance(found, Objective) or (inspect.isclass(found) and issubclass(found, Objective))


def _component(field: str, name: str, library: Any, **required: Any) -> Any:
    """A kernel or regressor: the library's by its class name, or a user's by reference."""
    if not plugins.is_reference(name):
        own = [key for key in library.__all__ if inspect.isclass(getattr(library, key))]
        _checks.one_of(f"regularizer.{field}", name, [*own, "FILE.py:Name"])
        name = f"{library.__name__}:{name}"
    return plugins.instance(name, **required)


def _needs_rows(function: Any) -> bool:
    """One that makes a kernel needs a bandwidth at most."""
    arguments = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in arguments) > 1


def _kernel(section: Any, role: str) -> Any:
    name, bandwidth = section[f"kernel_{role}"], section[f"bandwidth_{role}"]
    if not name and bandwidth is None:
        return None
    found = plugins.load(name) if plugins.is_reference(name) else None
    if inspect.isroutine(found) and _needs_rows(found):
        raise ValueError(f"regularizer.kernel_{role} must name a Kernel: make {name} the `gram` method of a subclass")
    widths = {} if bandwidth is None else {"bandwidth": bandwidth}
    kernel = _component(f"kernel_{role}", name or "Gaussian", kernels, **widths)
    if not isinstance(kernel, kernels.Kernel):
        raise ValueError(f"regularizer.kernel_{role} must name a Kernel, but {name} is a {type(kernel).__name__}")
    return kernel


def settings(section: Any) -> dict[str, Any]:
    """The arguments of `fit` that the section sets."""
    changed = changed_fields(section, "regularizer")
    result = {field: section[field] for field in _PASSED_AS_THEY_ARE if field in changed}
    result |= {f"kernel_{role}": _kernel(section, role) for role in "xyz"}
    if variant(section) == "plain_circe" and result["kernel_y"] is None:
        result["kernel_y"] = [kernels.Gaussian(float(width)) for width in section.select_bandwidth_y] or None
    if section.regressor:
        result["regressor"] = _component("regressor", section.regressor, regression)
    return {key: value for key, value in result.items() if value is not None}


def fit(section: Any, task: Task) -> Any:
    found, chosen, required = find(section), settings(section), section.kwargs.to_dict()
    if found is None:
        return None
    rows, weights = task.fit_rows, task.weights("train")
    facts: dict[str, Any] = {"z_labels": task.z_labels, "y_labels": task.y_labels}
    if is_constraint(found):
        facts["training_rows"] = task.training_rows
        facts |= {} if weights is None else {"weights": weights[sample_indices(len(weights), len(rows.target))]}
    elif is_objective(found):  # it may need to count rare cells, and so gets every row that is in memory
        rows = task.source.rows if isinstance(task.source, Rows) else rows
        facts |= {"target": rows.target, "classes": task.classes, "weights": weights, "loss": task.loss}
    if not isinstance(found, type):  # a function, or a penalty that is already fitted
        plugins.warn_unused(section.name, [f"regularizer.{key}" for key in chosen])
        return functools.partial(found, **required) if required else found
    make: Any = found  # with nothing to fit, the settings are its fields
    if inspect.getattr_static(found, "fit", None) not in (None, vars(Penalty)["fit"]):
        make, required = make.fit, {"z": rows.z, "y": rows.y, **required}
    if plugins.takes_any_keyword(make):
        required = {**facts, **chosen, **required}
    unused = chosen.keys() - plugins.parameters(make) - required.keys()
    plugins.warn_unused(section.name, [f"regularizer.{key}" for key in sorted(unused)])
    with warnings.catch_warnings(action="ignore", category=OverlapWarning):  # the summary says it, with names
        fitted = plugins.call(make, facts | chosen, required)
    if not callable(fitted):
        raise ValueError(f"{section.name}.fit must return the fitted penalty, got {fitted!r}")
    return fitted
