"""Every migration of what earlier releases stored. The fields that a config.json lacks show which release wrote it."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ci_measures.data.tables import notation
from ci_measures.data.tables.columns import MISSING_TEXT
from ci_measures.data.tasks import copies, examples
from ci_measures.data.tasks.file_spec import FILE_TASKS, FileSpec
from ci_measures.penalties import CirceConstraint
from ci_measures.system import overrides
from ci_measures.system.files import read_json

# A checkpoint may lack the leaves whose names start so. The run then goes on with empty ones.
OPTIONAL_LEAVES = ("constraint__calls__", "constraint__held_out_calls__")

_CODE_PAGE = "cp1252"  # the only one that was ever guessed
_GAMMA = 100.0  # the default before there was a constraint
# Setting one of these fields made "circe" stand for the penalty that has it. Plain CIRCE's come with their defaults.
_PLAIN = {"normalized": True, "centered": True, "biased": False, "random_features": None, "select_bandwidth_y": ()}
_OF_ANY_PENALTY = ("gamma", "bandwidth_", "kernel_", "ridge", "rank", "kwargs.")


def _meaning_of_circe(fields: dict[str, Any]) -> str:
    section = {key.removeprefix("regularizer."): v for key, v in fields.items() if key.startswith("regularizer.")}
    if any(bool(section.get(key, default)) != bool(default) for key, default in _PLAIN.items()):
        return "plain_circe"
    is_penalty = any(key.startswith(_OF_ANY_PENALTY) and value not in (None, "") for key, value in section.items())
    return "normalized_circe" if is_penalty else "constraint"


def with_method_named(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a config's dotted fields with "circe" replaced by the method that it stood for, and without `normalized`.

    A valid config of this release keeps its meaning, so a stored config and a new one can be compared after this.
    """
    named = {"regularizer.name": _meaning_of_circe(fields)} if fields.get("regularizer.name") == "circe" else {}
    return {key: value for key, value in (fields | named).items() if key != "regularizer.normalized"}


def config(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a config's dotted fields as this release names them. Every earlier release stored `normalized`."""
    if "regularizer.normalized" not in fields:
        return fields
    return with_method_named({"regularizer.name": "circe"} | fields)


def is_same_value(stored: Any, wanted: Any) -> bool:
    """Return whether a stored field means the wanted value. In `kwargs`, the flag value `true` was kept as text."""
    return stored == wanted or (stored == "true" and wanted is True)


def model_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a model.json with the entries that this release reads."""
    return {"code_page": _CODE_PAGE} | stored


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a training run's summary with the entries that this release reads. Those that it lacked are empty."""
    test = stored["ci_test"]
    known = {"method": stored["penalty"], "warnings": test["warnings"], "test_trustworthy": test["trustworthy"]}
    known |= {"test_effect_size_interval": test["effect_interval"]}
    empty: dict[str, Any] = {"tolerance": None, "gamma_unit": None, "task_figures": [], "error_rates": []}
    empty |= {"parts": {}, "sets": {}, "verdicts": {}}
    return stored | {key: value for key, value in (known | empty).items() if key not in stored}


def missing_fields(wanted: ConfigDict, workdir: Path) -> set[str]:
    """Return the fields of the config that are newer than the folder."""
    if not (workdir / "config.json").exists():
        return set()
    return dict(overrides.flatten(wanted)).keys() - dict(overrides.flatten(read_json(workdir / "config.json"))).keys()


def _array_reading(spec: FileSpec) -> dict[str, Any]:
    """Return the changes under which an `.npz` is read as it was, when any integers were classes."""
    arrays = examples.read_arrays(spec.path, spec.role_columns)
    classes = [name for name, array in arrays.items() if array.dtype.kind in "iu" and name not in spec.declared_types]
    return {"task.types": [*spec.types, *(f"{name}:category" for name in classes)]}


def _table_reading(spec: FileSpec, record: Mapping[str, Any], is_first_release: bool) -> dict[str, Any]:
    """Return the changes that read a table as it was: integers as numbers, months as labels, NA missing."""
    cells = examples.read_table(spec, spec.path, spec.role_columns)
    is_text, changes = not cells.options.has_number_type, {}
    stored = {known["name"]: known for known in (*record["inputs"], *record["targets"])}
    categories = [name for name, known in stored.items() if "levels" in known]
    untyped = [n for n in (*categories, *spec.role_columns, *spec.design()["time"]) if n not in spec.declared_types]
    dates = [name for name, column in cells.columns(untyped, {}).items() if column.measures == "dates"]
    labels = [n for n in dates if notation.are_periods([*{*map(str.strip, cells.text(n))} - MISSING_TEXT])]
    others = cells.columns([name for name in spec.role_columns if name not in (*stored, *labels)], spec.declared_types)
    numbers = [name for name, known in stored.items() if "levels" not in known]
    numbers += [name for name, column in others.items() if column.levels is None]
    if is_first_release and is_text:  # it read 01 as the number 1
        undeclared = cells.columns([name for name in spec.role_columns if name not in spec.declared_types], {})
        numbers += [name for name, c in undeclared.items() if c.levels and all(map(str.isdecimal, c.levels))]
    inputs = [known["name"] for known in record["inputs"]]
    if is_first_release and examples.index_columns(inputs):  # it took an index as an input like any other
        changes["task.inputs"] = inputs
    return changes | {
        "task.types": [*spec.types, *(f"{name}:number" for name in numbers), *(f"{name}:category" for name in labels)],
        "task.missing": [*spec.missing, "NA"] if is_text else spec.missing,
        "task.encoding": _CODE_PAGE if cells.options.code_page else spec.encoding,
    }


@contextlib.contextmanager
def as_begun(wanted: ConfigDict, workdir: Path) -> Iterator[ConfigDict]:
    """Yield the config with the meaning that it had when the run began. Meanwhile, rows are split as they were then."""
    missing, spec = missing_fields(wanted, workdir), FileSpec.of(wanted.task)
    changes: dict[str, Any] = {}
    is_constraint = wanted.regularizer.name in ("circe", "constraint") and wanted.regularizer.gamma is None
    if is_constraint and "regularizer.tolerance" in missing:  # there was no constraint yet
        changes |= {"regularizer.name": "normalized_circe", "regularizer.gamma": _GAMMA}
    is_older = "task.weights" in missing
    if is_older and spec.name in FILE_TASKS and (workdir / "model.json").exists():
        record, is_first = read_json(workdir / "model.json"), "task.groups" in missing
        changes |= _table_reading(spec, record, is_first) if spec.name == "table" else _array_reading(spec)
    with copies.ignored() if is_older else contextlib.nullcontext():
        yield overrides.updated(wanted, changes)


def torch_state(constraint: CirceConstraint, state: Any) -> tuple[CirceConstraint, Any, int | None]:
    """Return the constraint, the state and the features' columns, from the pair that a `state_dict` of bytes holds."""
    if state is None:
        return constraint, None, None
    columns, fields = len(state.moments.variance), {k: v for k, v in state._asdict().items() if v is not None}
    return constraint, constraint.init(np.zeros((1, columns)))._replace(**fields), columns
