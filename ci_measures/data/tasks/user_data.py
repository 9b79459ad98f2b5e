"""Tasks on a user's own table or `.npz` of arrays."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ci_measures.core import checks
from ci_measures.data.tables import columns
from ci_measures.data.tasks import encoding, examples, splitting
from ci_measures.data.tasks.encoding import Encoding
from ci_measures.data.tasks.examples import ROLES, Examples
from ci_measures.data.tasks.file_spec import FileSpec
from ci_measures.data.tasks.origin import Origin
from ci_measures.data.tasks.task import Task, digest
from ci_measures.datasets.batch import Batch, Rows
from ci_measures.system import files

_SCALED_CELLS, _SCALED_EXAMPLES = 2**24, 256  # enough for an array's centre and scale, in little memory


def _unencoded(data: Examples) -> Batch:
    def matrix(found: Sequence[columns.Column]) -> np.ndarray:
        return np.column_stack([column.values for column in found])

    inputs = matrix(data.inputs) if isinstance(data.inputs, list) else data.inputs
    return Batch(inputs, *(matrix(data.roles[role]) for role in ROLES))


def _split(spec: FileSpec, data: Examples, seed: int) -> splitting.Sets:
    shares = {"test": spec.test_fraction, "validation": spec.validation_fraction}

    def drawn(rows: Any, shares: Mapping[str, float]) -> splitting.Sets:
        origin = data.origin.take(rows)
        groups = None if spec.split_by == "time" else origin.groups
        return splitting.drawn(_unencoded(data).take(rows), groups, origin.time, shares, seed)

    if not spec.split:
        return drawn(slice(None), shares)
    held_out = {"test": spec.test_values, "validation": spec.validation_values}
    sets = splitting.as_marked(data.roles["split"][0], held_out, seed)
    if "validation" in sets:
        return sets
    within = drawn(sets["train"], {"validation": shares["validation"]})
    return {"test": sets["test"], **{name: sets["train"][rows] for name, rows in within.items()}}


def _shared_groups(spec: FileSpec, origins: Mapping[str, Origin]) -> Iterator[str]:
    """Yield a warning for each held-out set that shares groups with the training set."""
    seen = origins["train"].groups
    for name in splitting.SHARES if spec.split_by != "time" else ():
        held = origins[name].groups
        if seen is not None and held is not None and (shared := len(np.intersect1d(seen, held))):
            yield (
                f"{spec.split} puts {shared:,} of the {name} set's {origins[name].group_count:,} groups in training "
                f"too, so its figures do not hold for a new {', '.join(spec.groups)}."
            )


def _absent_classes(target: columns.Column, sets: splitting.Sets) -> Iterator[str]:
    """Yield a warning for each set that lacks a class."""
    for name, rows in sets.items() if target.levels else ():
        present = set(target.take(rows).labels())
        if absent := [label for label in dict.fromkeys(target.labels()) if label not in present]:
            yield (
                f"The {name} set has no row with {target.name}={', '.join(absent[:5])}{', ...' * (len(absent) > 5)}, "
                "so none of its figures, not even worst-group accuracy, covers those. "
                "Try another seed, or task.split."
            )


def _ood_names(paths: Sequence[str]) -> list[str]:
    names = ["ood"] if len(paths) == 1 else [f"ood_{Path(path).stem}" for path in paths]
    if len(set(names)) < len(names):
        raise ValueError("the files of task.ood are reported under their names, so those must differ")
    return names


def _ood_notes(spec: FileSpec, data: Examples, encodings: Sequence[Encoding]) -> Iterator[str]:
    yield from (f"{data.path}: {note}" for note in data.notes)
    if data.dropped:
        yield f"{data.dropped:,} rows of {data.path} were dropped for missing values."
    if len(data.roles["groups"]) < len(spec.groups):
        yield f"{data.path} lacks the groups' columns, so its intervals may be too narrow."
    if spec.weights and data.origin.weights is None:
        yield f"{data.path} lacks the column {spec.weights}, so its rows count equally."
    for column, known in zip(data.inputs, encodings, strict=True) if isinstance(data.inputs, list) else ():
        yield from (f"{data.path}: {warning}" for warning in encoding.unfamiliar(column, known))


def _check_columns(data: Examples) -> None:
    inputs = data.inputs if isinstance(data.inputs, list) else []
    for column in (*inputs, *(column for role in ROLES for column in data.roles[role])):
        columns.check_levels(column)
    for column in data.roles["target"]:
        if np.ptp(column.values) == 0:
            raise ValueError(f"the target {column.name} is constant")
        if column.levels is not None and len(data.roles["target"]) > 1:
            raise ValueError("a classification task takes one target column")


def _check_sets(data: Examples, sets: splitting.Sets) -> None:
    for name, rows in sets.items():
        if data.origin.weights is not None and not data.origin.weights[rows].any():
            raise ValueError(f"the weights in {data.roles['weights'][0].name} are all zero in the {name} set")
    for column in data.roles["protected"]:
        if np.isnan(column.values[sets["train"]]).all():
            raise ValueError(f"the protected column {column.name} is missing in every training row")


def _learn_encodings(data: Examples, rows: np.ndarray) -> dict[str, list[Encoding]]:
    """Return the encodings of the inputs and of each role, from the training `rows`."""
    encodings = {role: [encoding.learn(column, rows) for column in data.roles[role]] for role in ROLES}
    encodings["target"][0] |= {"is_text": True} if data.has_text_target else {}
    if isinstance(data.inputs, list):
        return encodings | {"inputs": [encoding.learn(column, rows) for column in data.inputs]}
    seen = data.inputs[rows[: max(_SCALED_CELLS // data.inputs[0].size, _SCALED_EXAMPLES)]].astype(np.float64)
    return encodings | {"inputs": [encoding.moments(values) for values in (seen.T if seen.ndim == 2 else [seen])]}


def _sorted_levels(known: Encoding, is_text: bool) -> list[str]:
    return [known["levels"][code] for code in np.argsort(encoding.labels(known | {"is_text": is_text}))]


def _encoded(data: Examples, encodings: Mapping[str, list[Encoding]]) -> Batch:
    def side(role: str) -> np.ndarray:
        pairs = [(c, encoding.extended(c, known)) for c, known in zip(data.roles[role], encodings[role], strict=True)]
        values = np.column_stack([encoding.codes(*pair) for pair in pairs])
        return np.where(["levels" in known for _, known in pairs], values, encoding.bounded(values)).astype(np.float32)

    if isinstance(data.inputs, list):
        inputs = encoding.inputs(data.inputs, encodings["inputs"])
    else:
        inputs = encoding.array_inputs(data.inputs, encodings["inputs"])
    target = np.column_stack(list(map(encoding.codes, data.roles["target"], encodings["target"])))
    target = target.astype(np.int32 if "levels" in encodings["target"][0] else np.float32)
    return Batch(inputs, target, side("protected"), side("given"))


def _origin(data: Examples) -> Origin:
    return dataclasses.replace(data.origin, given=tuple(data.roles["given"]))


def _description(data: Examples) -> str:
    rows, dropped = f"{data.path}: {len(data.origin.rows):,}", f"({data.dropped:,} dropped)"
    if not isinstance(data.inputs, list):
        return f"{rows} examples {dropped} of shape {data.inputs.shape[1:]}"
    used = [*data.inputs, *(column for role in ROLES for column in data.roles[role])]
    categories = ", ".join(dict.fromkeys(column.name for column in used if column.levels is not None))
    return f"{rows} rows {dropped}, {len(data.inputs)} input columns; read as categories: {categories or 'none'}"


def from_file(spec: FileSpec, seed: int, sort_classes: bool) -> Task:
    """Return the task that `spec` describes. Unless sorted, classes are numbered as they appear."""
    reader = examples.from_table if spec.name == "table" else examples.from_arrays
    spec.check()
    data = reader(spec, spec.path)
    sets = _split(spec, data, seed)
    _check_columns(data)
    _check_sets(data, sets)
    encodings = _learn_encodings(data, sets["train"])
    if sort_classes:
        for known in (*encodings["target"], *encodings["given"]):
            if "levels" in known:
                known["levels"] = _sorted_levels(known, data.has_text_target)
    whole = _encoded(data, encodings)
    batches = {name: whole.take(rows) for name, rows in sets.items()}
    origins = {name: _origin(data).take(sets[name]) for name in ("train", "validation", "test")}
    notes = [*data.notes, *_shared_groups(spec, origins), *_absent_classes(data.roles["target"][0], sets)]
    # A random split follows from the seed, so only a split by a column enters the digest.
    digested: list[Sequence[Any]] = [
        whole,
        [data.origin.groups, data.origin.time, data.origin.weights, *(sets.values() if spec.split else ())],
    ]
    for name, path in zip(_ood_names(spec.ood), spec.ood, strict=True):
        try:
            other = reader(spec, path, data)
            checks.count("the number of complete rows", len(other.origin.rows), splitting.MIN_SPLIT_ROWS)
            batches[name], origins[name] = _encoded(other, encodings), _origin(other)
        except ValueError as error:
            raise ValueError(f"in task.ood, {path}: {error}") from error
        notes += _ood_notes(spec, other, encodings["inputs"])
        digested += [batches[name], [other.origin.groups, other.origin.time, other.origin.weights]]
    train = batches.pop("train")
    record = {
        "inputs": encodings["inputs"],
        "targets": encodings["target"],
        "code_page": data.code_page,
        "data_sha256": digest(digested),
        "input_sha256": {path: files.digest(path) for path in (spec.path, *spec.ood)},
    }
    return Task(
        Rows(train),
        train,
        batches,
        _description(data),
        z_labels=tuple("levels" in known for known in encodings["protected"]),
        y_labels=tuple("levels" in known for known in encodings["given"]),
        classes=len(encodings["target"][0].get("levels", ())),
        encodings=record,
        z_names=tuple(column.name for column in data.roles["protected"]),
        y_names=tuple(column.name for column in data.roles["given"]),
        unseen=Rows(batches["validation"]),
        origins=origins,
        notes=tuple(notes),
    )
