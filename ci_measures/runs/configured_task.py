"""Builds the task that a config names: a built-in one, a user's file, or a user's function."""

import dataclasses
from typing import Any

import numpy as np

from ci_measures.core import checks
from ci_measures.data.tasks import builtin_tasks, class_weights, unlabelled, user_data
from ci_measures.data.tasks.file_spec import FILE_TASKS, FileSpec
from ci_measures.data.tasks.task import HOLDOUT, Task, make_task
from ci_measures.runs.config import changed_fields
from ci_measures.system import plugins

_FILE_FIELDS = (
    *("target", "protected", "given", "inputs", "ood", "key_columns", "weights"),
    *("groups", "time", "split", "split_by", "test_values", "validation_values"),
)
_SIZES = ("holdout", "eval_size")
_ALWAYS_OFFERED = ("path", "data_dir", *_SIZES)  # a user's function may name these, and gets them at their defaults too
_LOSSES = ("auto", "squared", "classification")


def check(section: Any) -> None:
    """Refuse a `task` section whose names are unknown, or whose fields do not belong to its task."""
    names = [*builtin_tasks.BY_NAME, *FILE_TASKS]
    for field, choices in {"name": names, "loss": _LOSSES}.items():
        if not plugins.is_reference(section[field]):
            checks.one_of(f"task.{field}", section[field], [*choices, "FILE.py:name"])
    if section.kwargs and section.name in names:
        raise ValueError(f"task.kwargs is for a task of your own, and task.name is {section.name}")
    misplaced = [field for field in changed_fields(section, "task") if field in _FILE_FIELDS]
    if misplaced and section.name in builtin_tasks.BY_NAME:
        raise ValueError(
            f"task.{misplaced[0]} is for a table or arrays, and task.name is {section.name}; set task.name=table"
        )


def _users_task(config: Any) -> Task:
    """Return the user's task. A field that is set must reach their function or `make_task`, or it is refused."""
    section, seed = config.task, config.seed
    found, kwargs = plugins.load(section.name), section.kwargs.to_dict()
    applied_later = (
        "name",
        "kwargs",
        "labelled",
        "class_weights",
        "loss" if plugins.is_reference(section.loss) else "",
    )
    unused = {key: section[key] for key in changed_fields(section, "task") if key not in applied_later}
    if callable(found):
        offered = {"seed": seed, "config": config, **{key: section[key] for key in _ALWAYS_OFFERED}, **unused}
        if plugins.takes_any_keyword(found):
            kwargs = {"seed": seed, **unused, **kwargs}
        taken = plugins.parameters(found) | kwargs.keys()
        unused = {} if "config" in taken else {key: value for key, value in unused.items() if key not in taken}
        found = plugins.call(found, offered, kwargs)
    elif kwargs:
        unused["kwargs"] = kwargs
    # `make_task` takes the sizes: both for a simulator, and only the first for arrays.
    sizes = () if isinstance(found, Task) else ("holdout",) if isinstance(found, tuple) else _SIZES
    if ignored := [key for key in unused if key not in sizes]:
        raise ValueError(
            f"task.{ignored[0]} would have no effect on {section.name}: leave it out, or give a function that takes it"
        )
    if isinstance(found, Task):
        return found
    holdout = None if section.holdout == HOLDOUT else section.holdout  # by default arrays are fitted whole
    return make_task(found, holdout=holdout, eval_size=section.eval_size, seed=seed, description=section.name)


def build_task(config: Any) -> Task:
    """Return the config's task, with missing values of Z filled in, and with its class weights and loss."""
    section, has_positive_class = config.task, config.regularizer.criterion == "equal_opportunity"
    if section.name in FILE_TASKS:
        unused = [f"task.{field}" for field in changed_fields(section, "task") if field in _SIZES]
        plugins.warn_unused(f"task.name={section.name}", unused)
        task = user_data.from_file(FileSpec.of(section), config.seed, sort_classes=has_positive_class)
    elif section.name in builtin_tasks.BY_NAME:
        task = plugins.call(builtin_tasks.BY_NAME[section.name], {**section, "seed": config.seed}, {})
    else:
        task = _users_task(config)
    if has_positive_class and not (task.classes == 2 and np.array_equal(task.fit_rows.y[:, :1], task.fit_rows.target)):
        raise ValueError(
            "equal_opportunity needs a target of two classes, which must be the first column of Y. A file's 0 and 1 "
            "are classes with task.loss=classification"
        )
    task = class_weights.applied(unlabelled.filled(task, config.seed, section.labelled), section.class_weights)
    return dataclasses.replace(task, loss=plugins.load(section.loss)) if plugins.is_reference(section.loss) else task


def data_name(section: Any) -> str:
    """Return what to call the task's data in a message."""
    return " or ".join([section.path or section.name, *section.ood])
