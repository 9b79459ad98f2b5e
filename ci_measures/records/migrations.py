"""Migrates what earlier releases stored. The fields that a config.json lacks show which release wrote it."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import chardet
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from ml_collections import ConfigDict

from ci_measures.core.warp import Warp
from ci_measures.data import revisions, schema
from ci_measures.data.tables import columns, layout, notation, rows, text_types
from ci_measures.data.tasks import copies, examples
from ci_measures.penalties import CirceConstraint, storage
from ci_measures.penalties.constraint.step import ConstraintState
from ci_measures.system import overrides
from ci_measures.system.files import read_json

_RENAMED_FIELDS = {"unrest": "squared_violation_mean", "patience": "averaging_rate"}
# Powers of two, which round nothing. Divided by these, no value reaches a limit that `Warp` has and asinh had not.
_BEFORE_ASINH, _AFTER_ASINH = 2.0**20, 2.0**6
_RENAMED_LEAVES = {"constraint__multipliers__squared_violation_mean": "constraint__multipliers__unrest"}
_NEWER_LEAVES = ("constraint__calls__", "constraint__held_out_calls__")  # the starts of their names

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1")
_FIRST_DEFAULT_GAMMA = 100.0  # the default before there was a constraint
# "circe" stood for plain CIRCE if one of the first fields was changed, and for normalised CIRCE if one of the next was.
_PLAIN_CIRCE_DEFAULTS = {
    "normalized": True,
    "centered": True,
    "biased": False,
    "random_features": None,
    "select_bandwidth_y": (),
}
_PENALTY_FIELDS = ("gamma", "bandwidth_", "kernel_", "ridge", "rank", "kwargs.")
# Earlier releases kept no ledger of their outputs. These patterns match the first bytes of each.
_OUTPUT_STARTS = {
    ("training.png", "results.png", "tradeoff.png"): rb"(?s).{,200}pHYs\0\0\x10\xeb",  # 110 dots to the inch
    ("results.csv", "unpenalised/results.csv"): rb".*,status,error,run\b.*\n[^\0]*?[0-9a-f]{6}",
    ("predictions/*.csv", "error_rates.csv", "gaps.csv"): rb"row\W|(set,)?column,group,",
    ("*.log",): rb"Traceback",
}


def _meaning_of_circe(fields: dict[str, Any]) -> str:
    section = {key.removeprefix("regularizer."): v for key, v in fields.items() if key.startswith("regularizer.")}
    if any(bool(section.get(key, default)) != bool(default) for key, default in _PLAIN_CIRCE_DEFAULTS.items()):
        return "plain_circe"
    is_penalty = any(key.startswith(_PENALTY_FIELDS) and value not in (None, "") for key, value in section.items())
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
    """Return whether a stored field equals the wanted value. An earlier release stored `true` in `kwargs` as text."""
    return stored == wanted or (stored == "true" and wanted is True)


def model_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a model.json with the entries that this release reads."""
    either = {"measures": " or ".join(columns.TIMES)}
    inputs = [known | either if known.get("measures") == "times" else known for known in stored.get("inputs", ())]
    return {"code_page": None} | stored | ({"inputs": inputs} if inputs else {})


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a training run's summary with the entries that this release reads. Those that it lacked are empty."""
    if "ci_test" not in stored:
        raise ValueError("the folder's summary.json was not written by a training run; move it")
    test = stored["ci_test"]
    known = {"method": stored["penalty"], "warnings": test["warnings"], "test_trustworthy": test["trustworthy"]}
    known |= {"test_effect_size_interval": test["effect_interval"]}
    empty: dict[str, Any] = {"tolerance": None, "gamma_unit": None, "task_figures": [], "error_rates": []}
    empty |= {"parts": {}, "sets": {}, "verdicts": {}}
    return stored | {key: value for key, value in (known | empty).items() if key not in stored}


def checkpoint_names(leaves: Iterable[str], stored: Collection[str]) -> dict[str, str]:
    """Return the name under which a checkpoint holds each leaf. Leaves that are newer than it are left out."""
    return {
        leaf: leaf if leaf in stored else _RENAMED_LEAVES.get(leaf, leaf)
        for leaf in leaves
        if leaf in stored or not leaf.startswith(_NEWER_LEAVES)
    }


def unlisted_outputs(folder: Path) -> list[str]:
    """Return the outputs in a folder that has no ledger. Only a sweep, or a run that finished training, has any."""
    steps = read_json(folder / "config.json").get("steps") if (folder / "config.json").exists() else None
    if not ((folder / "checkpoints" / str(steps)).exists() or any(folder.glob("*/config.json"))):
        return []
    found = ((path, start) for names, start in _OUTPUT_STARTS.items() for name in names for path in folder.glob(name))
    return [path.relative_to(folder).as_posix() for path, start in found if re.match(start, path.read_bytes())]


def missing_fields(wanted: ConfigDict, workdir: Path) -> set[str]:
    """Return the fields of the config that are newer than the folder."""
    if not (workdir / "config.json").exists():
        return set()
    return dict(overrides.flatten(wanted)).keys() - dict(overrides.flatten(read_json(workdir / "config.json"))).keys()


def _encoding(data: bytes, options: Any) -> str | None:
    found = chardet.detect(data, max_bytes=rows.MAX_BYTES, include_encodings=_ENCODINGS, prefer_superset=True)
    return options.encoding or found["encoding"]


def _lines(*arguments: Any) -> Iterator[str]:
    return (line.strip("\ufeff\x1a") for line in inspect.unwrap(rows.lines_of)(*arguments))


def _level_finder(levels: Sequence[str], merge_spellings: bool) -> Callable[[str], str]:
    if merge_spellings:
        return inspect.unwrap(schema.level_finder)(levels, merge_spellings)
    return lambda label: f"{label}.0" if f"{label}.0" in levels else label


def earlier_rules(wanted: ConfigDict, workdir: Path) -> revisions.Rules:
    """Return the rules by which the run's release read and split its data, where they differ from this one's.

    Some of them misread a file. They are kept because the run's weights were learned from that reading.
    """
    missing, rules = missing_fields(wanted, workdir), dict[Any, Any]()
    # The rules changed in the same releases that added these two fields.
    if "task.weights" in missing:
        rules |= {
            rows.encoding_of: _encoding,
            rows.lines_of: _lines,
            layout.has_row_names: lambda *_: False,
            layout.check_no_summary: lambda _: None,
            notation.may_have_thousands_points: lambda _: False,
            notation.label_spellings: lambda _: None,
            notation.are_periods: lambda _: False,
            notation.timestamp: lambda text: pd.Timestamp(text).timestamp(),
            notation.with_short_year: lambda sample: None if re.search(r"\d{4}", sample[0]) else sample[0],
            text_types.marks_kept: lambda kind: columns.MISSING_TEXT - {""} if kind == "verbatim" else set(),
            schema.level_finder: _level_finder,
            examples.are_classes: lambda _: wanted.task.name == "arrays",
            copies.first_copies: lambda inputs, _: np.arange(len(inputs)),
        }
        rules |= {columns.merge_as_floats: lambda _: False} if wanted.task.name == "table" else {}
    if "task.groups" in missing:
        rules |= {text_types.has_leading_zeros: lambda _: False, examples.index_columns: lambda _: []}
    return rules


@contextlib.contextmanager
def as_begun(wanted: ConfigDict, workdir: Path) -> Iterator[ConfigDict]:
    """Yield the config with the meaning that it had when the run began. Within the block, data is read as it was."""
    is_constraint = wanted.regularizer.name in ("circe", "constraint") and wanted.regularizer.gamma is None
    if is_constraint and "regularizer.tolerance" in missing_fields(wanted, workdir):  # there was no constraint yet
        wanted = overrides.updated(
            wanted, {"regularizer.name": "normalized_circe", "regularizer.gamma": _FIRST_DEFAULT_GAMMA}
        )
    with revisions.reverted(earlier_rules(wanted, workdir)):
        yield wanted


def _warped_encoding(origins: Any, knees: Any, bent: Any, **others: Any) -> dict[str, Any]:
    """Return the fields of an `Encoding` whose warp is the asinh((value − origin) / knee) that it once had."""
    zeros, ones = jnp.zeros_like(origins), jnp.ones_like(origins)
    before, after = jnp.stack([origins, _BEFORE_ASINH * knees]), jnp.stack([zeros, _AFTER_ASINH * ones])
    warp = Warp(before, jnp.stack([ones, zeros, ones / _BEFORE_ASINH]), after, (False,) * len(origins))
    return others | {"warp": warp, "bent": jax.tree.map(lambda moment: moment / _AFTER_ASINH, bent)}


def instance(name: str, fields: dict[str, Any]) -> Any:
    """Return what a class and its fields stand for, in a saved penalty, constraint or state of format 1.

    A state that lacks some fields stays a dict, since only its constraint knows their shapes.
    """
    fields = {_RENAMED_FIELDS.get(key, key): value for key, value in fields.items()}
    if name == "MeanGiven":
        return storage.instance("ConditionalMean", vars(fields["rest"]) | {"intercept": fields["intercept"]})
    if name == "ConstraintState" and "calls" not in fields:
        return fields
    return storage.instance(name, _warped_encoding(**fields) if name == "Encoding" and "knees" in fields else fields)


def constraint_state(constraint: CirceConstraint, fields: dict[str, Any]) -> ConstraintState:
    """Return the state with these stored fields, and with the others as they start."""
    return constraint.init(np.zeros((1, len(fields["moments"].variance))))._replace(**fields)


def torch_state(constraint: CirceConstraint, fields: Any) -> tuple[CirceConstraint, Any, int | None]:
    """Return the constraint, its state and the features' columns, from an earlier `state_dict`."""
    if fields is None:
        return constraint, None, None
    return constraint, constraint_state(constraint, fields), len(fields["moments"].variance)
