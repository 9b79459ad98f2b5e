"""Reading a user's table or `.npz`: its complete rows, with each column in its role."""

import dataclasses
import re
import zipfile
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ci_measures.core import checks, integers
from ci_measures.data.revisions import revised
from ci_measures.data.schema import Schema
from ci_measures.data.tables import columns, files, spellings
from ci_measures.data.tables.columns import Column
from ci_measures.data.tasks.file_spec import FileSpec
from ci_measures.data.tasks.origin import Origin
from ci_measures.data.units import as_time

ROLES = ("target", "protected", "given")
are_classes = revised(integers.are_classes)
_task_flag = "--config.task.{}".format
_DROP_HINT = "--config.task.drop_missing=true"
# What pandas, Arrow and R's readr call an index that was written without a name, and then read back.
_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")


class Examples(NamedTuple):
    """A file's complete rows, typed but not yet encoded."""

    path: str
    inputs: list[Column] | np.ndarray
    roles: dict[str, list[Column]]  # the three of `ROLES`, and "groups", "time", "split" and "weights" if given
    origin: Origin
    dropped: int
    schema: Schema = Schema(())  # of the columns as they were read, before any whole numbers became classes
    code_page: str | None = None  # the file's encoding, if it was guessed
    notes: tuple[str, ...] = ()
    has_text_target: bool = False  # so that the label "1" is not given back as a number


def _listed(names: Mapping[str, Sequence[str]]) -> list[str]:
    return [name for group in names.values() for name in group]


def _classes(column: Column) -> Column:
    return columns.category(column.name, [label or None for label in column.labels()])


def _with_classes(data: Examples, undeclared: Container[str], like: Examples | None) -> Examples:
    """Return the data with integer columns as classes, where `are_classes` says so or the file `like` had them so."""
    roles, notes = {role: list(found) for role, found in data.roles.items()}, list(data.notes)
    for role in ROLES:
        for index, column in enumerate(roles[role]):
            if column.levels is not None or (like is None and column.name not in undeclared):
                continue
            if like.roles[role][index].levels if like else are_classes(column.values):
                roles[role][index] = _classes(column)
            elif like is None and (question := integers.ambiguity(column.name, column.values)):
                if role == "target":
                    raise ValueError(
                        f"the target {column.name} holds many different integers, which may be classes or a quantity; "
                        "say which with --config.task.loss=classification or --config.task.loss=squared"
                    )
                notes.append(f"{question} If they are codes, set task.types to {column.name}:category.")
    shown = {column.name: _as_given(column) for role in ("protected", "given", "target") for column in roles[role]}
    origin = dataclasses.replace(data.origin, columns={**data.origin.columns, **shown})
    return data._replace(roles=roles, origin=origin, notes=tuple(dict.fromkeys(notes)))


def _as_given(column: Column) -> np.ndarray:
    return column.values if column.levels is None else column.looked_up([*column.levels, None])


def _weights(found: Sequence[Column]) -> np.ndarray | None:
    if not found:
        return None
    (column,) = found
    if column.levels is not None or (column.values < 0).any() or not column.values.any():
        raise ValueError(f"the weights in {column.name} must be numbers that are not negative, and not all zero")
    return column.values


def _complete(
    spec: FileSpec,
    path: str,
    inputs: list[Column] | np.ndarray,
    roles: dict[str, list[Column]],
    keys: Mapping[str, Any],
) -> Examples:
    """Return the examples, without the rows that lack a value. Z may be missing, unless such rows are to be dropped."""
    is_table = isinstance(inputs, list)
    used = inputs if isinstance(inputs, list) else [finite_rows(spec.inputs[0], inputs)]
    hint = f"--config.task.drop to leave columns out, or {_DROP_HINT}" if is_table else _DROP_HINT
    needed = [c for role, found in roles.items() if spec.drop_missing or role != "protected" for c in found]
    complete = columns.complete_rows([*used, *needed], spec.drop_missing, hint, _task_flag("types") if is_table else "")
    roles = {role: [column.take(complete) for column in found] for role, found in roles.items()}
    shown = {name: np.asarray(values)[complete] for name, values in keys.items()}
    weights = _weights(roles["weights"])
    origin = Origin.from_columns(np.flatnonzero(complete), roles["groups"], roles["time"], shown, weights)
    inputs = [column.take(complete) for column in inputs] if isinstance(inputs, list) else inputs[complete]
    return Examples(path, inputs, roles, origin, int((~complete).sum()))


def read_table(spec: FileSpec, path: str, needed: Sequence[str], **options: Any) -> files.Table:
    """Return the table at `path`, which is read as `spec` says. `options` go to `files.read_table`."""
    options |= {field: getattr(spec, field) or None for field in ("separator", "decimal", "encoding", "sheet")}
    options |= {"names": spec.names, "date_order": spec.dates or None, "merge_spellings": spec.merge_spellings}
    options.setdefault("flag", _task_flag)
    return files.read_table(path, needed=needed, missing=list(map(str, spec.missing)), **options)


@revised
def index_columns(names: Sequence[str]) -> list[str]:
    """Return the columns that only number the rows. The reader calls a first column without a header "column 1"."""
    is_blank = names[0] == "column 1" and "column 2" not in names
    return [name for i, name in enumerate(names) if _INDEX_NAME.fullmatch(name) or (is_blank and not i)]


def _inputs(spec: FileSpec, table: files.Table) -> tuple[list[str], dict[str, Column], list[str]]:
    """Return the names of the model's inputs, all columns in use, and a warning for each that had to be left out."""
    unwanted = {match for name in spec.drop for match in table.matching(name)} | {*spec.target}
    unwanted |= set() if spec.use_protected else {*spec.protected}
    unwanted |= set() if spec.inputs else set(_listed(spec.metadata())) - {*spec.protected}
    indexes = [] if spec.inputs else [name for name in index_columns(table.names) if name not in unwanted]
    inputs = [name for name in spec.inputs or table.names if name not in unwanted and name not in indexes]
    typed = table.columns([*inputs, *spec.role_columns], spec.declared_types)
    # A protected column may have missing values, but an input may not.
    partial = [n for n in spec.protected if n in inputs and not spec.drop_missing and np.isnan(typed[n].values).any()]
    if not (inputs := [name for name in inputs if name not in partial]):
        raise ValueError("no columns are left to be the model's inputs")
    note = "{!r} has no name of its own and was left out of the inputs, as an index. To use it, list it in task.inputs."
    left_out = [f"{name} has missing values, so it was left out of the model's inputs." for name in partial]
    return inputs, typed, [*map(note.format, indexes), *left_out]


def from_table(spec: FileSpec, path: str, like: Examples | None = None) -> Examples:
    """Return a table's examples. For a file to score on, `like` is the training file, whose types it then gets."""
    names = spec.roles
    table = read_table(spec, path, spec.role_columns, code_page=like and like.code_page)
    if like is None:
        (input_names, typed, notes), metadata = _inputs(spec, table), spec.metadata()
    else:
        input_names, notes, metadata = [column.name for column in like.inputs], [], spec.metadata(table.names)
        typed = {column.name: column for column in like.schema.read(table)}
    roles = {role: [typed[name] for name in found] for role, found in names.items()}
    roles |= {role: [table.column(name, "labels") for name in metadata[role]] for role in ("groups", "split")}
    roles["time"] = as_time([table.column(name, spec.declared_types.get(name)) for name in metadata["time"]])
    roles["weights"] = [table.column(name, "number") for name in metadata["weights"]]
    keys = {name: np.array(table.text(name), object) for role in ("keys", "groups", "time") for name in metadata[role]}
    data = _complete(spec, path, [typed[name] for name in input_names], roles, keys)
    used = [*typed.values(), *roles["groups"], *roles["time"]]
    notes += (*table.notes, *(text for column in used for text in spellings.remarks(column, _task_flag)))
    is_text = roles["target"][0].levels is not None and table.declares_text(names["target"][0])
    schema, code_page = Schema.infer(typed.values()), table.options.code_page
    data = data._replace(schema=schema, code_page=code_page, notes=tuple(notes), has_text_target=is_text)
    # A file of text cannot say that a target is classes, so a target of numbers is always a quantity.
    return _with_classes(data, set(spec.role_columns) - {*spec.target, *spec.declared_types}, like)


def read_arrays(path: str, keys: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for key in keys:
                checks.one_of(f"array in {path}", key, archive.files)
            arrays = {key: archive[key] for key in (*keys, *optional) if key in archive.files}
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not an .npz file, or is damaged") from error
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(f"{path} holds pickled objects, which are never loaded; save plain arrays") from error
    for key, array in arrays.items():
        if array.ndim == 0:
            raise ValueError(f"{key} in {path} must have one row per example")
    checks.same_length(**arrays)
    return arrays


def finite_rows(name: str, array: np.ndarray) -> Column:
    """Return a column that is missing wherever an example has a value that is not finite."""
    return columns.number(name, np.where(np.isfinite(array).reshape(len(array), -1).all(axis=1), 0, np.nan))


def input_array(name: str, array: np.ndarray, shape: Sequence[int] | None = None) -> np.ndarray:
    """Return the array with at least two axes. Refuse it unless its examples have the `shape` that a model takes."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    array = array[:, None] if array.ndim == 1 else array
    if shape is not None and array.shape[1:] != tuple(shape):
        raise ValueError(f"{name} has examples of shape {array.shape[1:]}, but the model takes {tuple(shape)}")
    return array


def key_arrays(arrays: Mapping[str, np.ndarray], names: Sequence[str]) -> dict[str, np.ndarray]:
    for name in names:
        if arrays[name].size != len(arrays[name]):
            raise ValueError(f"{name} must have one value for each example, but has shape {arrays[name].shape}")
    return {name: arrays[name].ravel() for name in names}


def from_arrays(spec: FileSpec, path: str, like: Examples | None = None) -> Examples:
    """Return an `.npz`'s examples. For a file to score on, `like` is the training file, whose types it then gets."""
    names, metadata_names = spec.roles, _listed(spec.metadata())
    if len(spec.inputs) != 1:
        raise ValueError("task.inputs must name one array")
    (key,) = spec.inputs
    loaded = read_arrays(path, [key, *spec.role_columns, *(() if like else metadata_names)], metadata_names)
    metadata, types = spec.metadata(loaded if like else None), spec.declared_types
    flat = key_arrays(loaded, _listed(metadata))

    typed = {n: columns.from_values(n, loaded[n], labels=types.get(n, "number") != "number") for n in spec.role_columns}
    used = [column for found in typed.values() for column in found]
    if like and [column.name for column in used] != list(like.schema.names):
        raise ValueError(f"{', '.join(typed)} must have the columns that they have in {like.path}")
    by_name = {column.name: column for column in (like.schema.apply(used) if like else used)}
    roles = {role: [by_name[c.name] for name in found for c in typed[name]] for role, found in names.items()}
    roles |= {r: [columns.from_values(n, flat[n], labels=True)[0] for n in metadata[r]] for r in ("groups", "split")}
    roles["time"] = as_time([columns.from_values(name, flat[name])[0] for name in metadata["time"]])
    roles["weights"] = [columns.from_values(name, flat[name])[0] for name in metadata["weights"]]
    inputs = input_array(key, loaded[key], None if like is None else np.asarray(like.inputs).shape[1:])
    data = _complete(spec, path, inputs, roles, {n: flat[n] for r in ("keys", "groups", "time") for n in metadata[r]})
    data = data._replace(schema=Schema.infer(used), has_text_target=loaded[names["target"][0]].dtype.kind == "U")
    undeclared = {
        c.name for n, found in typed.items() if loaded[n].dtype.kind in "iu" and n not in types for c in found
    }
    return _with_classes(data, undeclared, like)
