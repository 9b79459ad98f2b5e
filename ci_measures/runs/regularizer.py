"""Fits the constraint, penalty or objective that a config names."""

import functools
import inspect
import warnings
from typing import Any

from ci_measures import kernels, regression
from ci_measures.core import checks
from ci_measures.core.arrays import sample_indices
from ci_measures.data.tasks.task import Task
from ci_measures.datasets.batch import Rows
from ci_measures.penalties import Circe, CirceConstraint, Gcm, Hscic, Hsic, NormalizedCirce, Objective, Penalty
from ci_measures.penalties.balancing import GroupDro, LogitAdjustment, Reweight
from ci_measures.penalties.baselines import Cdcor
from ci_measures.penalties.constraint.circe import OverlapWarning
from ci_measures.runs.config import changed_fields
from ci_measures.system import plugins
from ci_measures.training.last_layer import LastLayer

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
_KERNEL_FIELDS = ("ridge", "rank", *(f"{kind}_{role}" for kind in ("bandwidth", "kernel") for role in "xyz"))
_PLAIN_FIELDS = ("centered", "biased", "random_features", "select_bandwidth_y")
_PASSED_AS_THEY_ARE = ("ridge", "rank", "centered", "biased", "random_features", "tolerance", "criterion")
# The method to suggest to a user who sets a field that theirs does not have.
_METHOD_WITH_FIELD = {
    **dict.fromkeys(("tolerance", "criterion"), "constraint"),
    **dict.fromkeys(_PLAIN_FIELDS, "plain_circe"),
    **dict.fromkeys(("gamma", "kwargs", *_KERNEL_FIELDS), "normalized_circe"),
}


def variant(section: Any) -> str:
    """Return the name of what runs. "circe" is the constraint without a γ, and the normalised penalty with one."""
    if section.name != "circe":
        return section.name
    return "constraint" if section.gamma is None else "normalized_circe"


def _refused_fields(name: str, found: Any) -> tuple[str, ...]:
    """Return the fields that a method must not be given. Any others that its `fit` does not take get a warning."""
    if name == "constraint":
        return (*_PLAIN_FIELDS, *_KERNEL_FIELDS, "gamma", "kwargs")
    if is_constraint(found):
        return ()
    if found is None:  # an unpenalised run may be judged by any criterion
        return ("tolerance",)
    if is_objective(found):
        return ("tolerance", "criterion", "gamma", *((*_PLAIN_FIELDS, *_KERNEL_FIELDS) if name in _BUILT_IN else ()))
    return ("tolerance", "criterion", *(_PLAIN_FIELDS if name == "normalized_circe" else ()))


def find(section: Any) -> Any:
    """Return the class or function that the section names, and refuse a field that belongs to another method."""
    name = variant(section)
    if not plugins.is_reference(name):
        checks.one_of("regularizer.name", name, ["circe", *_BUILT_IN, "FILE.py:Name"])
    found = plugins.load(name) if plugins.is_reference(name) else _BUILT_IN[name]
    if not (found is None or callable(found)):
        raise ValueError(
            f"{name} must be an Objective, a Penalty, or a function (features, *, z, y); got a {type(found).__name__}"
        )
    changed = changed_fields(section, "regularizer")
    if refused := [field for field in _refused_fields(name, found) if field in changed]:
        field, owner = refused[0], _METHOD_WITH_FIELD[refused[0]]
        gamma = "no gamma" if section.gamma is None else "a gamma"
        rule = "" if name == section.name else f", which with {gamma} is {name},"
        remedy = f"set regularizer.name={owner}" + (" and no gamma" if owner == "constraint" else "")
        raise ValueError(
            f"regularizer.name={section.name}{rule} has no {field}: leave regularizer.{field} out, or {remedy}"
        )
    return found


def is_constraint(found: Any) -> bool:
    return inspect.isclass(found) and issubclass(found, CirceConstraint)


def is_objective(found: Any) -> bool:
    return isinstance(found, Objective) or (inspect.isclass(found) and issubclass(found, Objective))


def _component(field: str, name: str, library: Any, **required: Any) -> Any:
    """Return a kernel or regressor: the library's by its class name, or a user's by reference."""
    if not plugins.is_reference(name):
        own = [key for key in library.__all__ if inspect.isclass(getattr(library, key))]
        checks.one_of(f"regularizer.{field}", name, [*own, "FILE.py:Name"])
        name = f"{library.__name__}:{name}"
    return plugins.instance(name, **required)


def _takes_rows(function: Any) -> bool:
    """Return whether a function takes two sets of rows, as a Gram function does. A kernel's factory does not."""
    arguments = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in arguments) > 1


def _kernel(section: Any, role: str) -> Any:
    """Return the kernel that the section sets for "x", "y" or "z", or None for the method's default."""
    name, bandwidth = section[f"kernel_{role}"], section[f"bandwidth_{role}"]
    if not name and bandwidth is None:
        return None
    found = plugins.load(name) if plugins.is_reference(name) else None
    if inspect.isroutine(found) and _takes_rows(found):
        raise ValueError(f"regularizer.kernel_{role} must name a Kernel: make {name} the `gram` method of a subclass")
    widths = {} if bandwidth is None else {"bandwidth": bandwidth}
    kernel = _component(f"kernel_{role}", name or "Gaussian", kernels, **widths)
    if not isinstance(kernel, kernels.Kernel):
        raise ValueError(f"regularizer.kernel_{role} must name a Kernel, but {name} is a {type(kernel).__name__}")
    return kernel


def settings(section: Any) -> dict[str, Any]:
    """Return the arguments of `fit` that the section sets."""
    changed = changed_fields(section, "regularizer")
    result = {field: section[field] for field in _PASSED_AS_THEY_ARE if field in changed}
    result |= {f"kernel_{role}": _kernel(section, role) for role in "xyz"}
    if variant(section) == "plain_circe" and result["kernel_y"] is None:
        result["kernel_y"] = [kernels.Gaussian(float(width)) for width in section.select_bandwidth_y] or None
    if section.regressor:
        result["regressor"] = _component("regressor", section.regressor, regression)
    return {key: value for key, value in result.items() if value is not None}


def fit(section: Any, task: Task) -> Any:
    """Return the regularizer fitted on the task. Its `fit` gets the settings and the task's facts that it takes."""
    found, chosen, required = find(section), settings(section), section.kwargs.to_dict()
    if found is None:
        return None
    rows, weights = task.fit_rows, task.weights("train")
    from_task: dict[str, Any] = {"z_labels": task.z_labels, "y_labels": task.y_labels}
    if is_constraint(found):
        from_task["training_rows"] = task.training_rows
        if weights is not None:  # `fit_rows` is this same sample of the training rows
            from_task["weights"] = weights[sample_indices(len(weights), len(rows.target))]
    elif is_objective(found):  # it may need to count rare cells, and so gets every row that is in memory
        rows = task.source.rows if isinstance(task.source, Rows) else rows
        from_task |= {"target": rows.target, "classes": task.classes, "weights": weights, "loss": task.loss}
    if not isinstance(found, type):  # a function, or a penalty that is already fitted
        plugins.warn_unused(section.name, [f"regularizer.{key}" for key in chosen])
        return functools.partial(found, **required) if required else found
    make: Any = found  # a class with no `fit` of its own takes the settings as its fields
    if inspect.getattr_static(found, "fit", None) not in (None, vars(Penalty)["fit"]):
        make, required = make.fit, {"z": rows.z, "y": rows.y, **required}
    if plugins.takes_any_keyword(make):
        required = {**from_task, **chosen, **required}
    unused = chosen.keys() - plugins.parameters(make) - required.keys()
    plugins.warn_unused(section.name, [f"regularizer.{key}" for key in sorted(unused)])
    with warnings.catch_warnings(action="ignore", category=OverlapWarning):  # the summary repeats it by name
        fitted = plugins.call(make, from_task | chosen, required)
    if not callable(fitted):
        raise ValueError(f"{section.name}.fit must return the fitted penalty, got {fitted!r}")
    return fitted
