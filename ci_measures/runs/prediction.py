"""Predictions for new rows from a finished run."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from flax import nnx

from ci_measures.data.schema import Schema
from ci_measures.data.tables import columns
from ci_measures.data.tables.options import command_flag
from ci_measures.data.tasks import encoding, examples, frames
from ci_measures.runs import run_folder
from ci_measures.runs.config import completed
from ci_measures.system import sharding
from ci_measures.system.files import read_json
from ci_measures.training import checkpoints, models, step


class _NewRows(NamedTuple):
    inputs: np.ndarray  # of the complete rows, encoded
    complete: np.ndarray
    keys: dict[str, Any]


def _from_table(task: Any, record: dict[str, Any], path: str, keys: Sequence[str], drop_missing: bool) -> _NewRows:
    schema, code_page = Schema.from_json(record["inputs"]), record.get("code_page", examples.RELEASED_CODE_PAGE)
    cells = examples.read_table(
        task, path, [*schema.names, *keys], keep_rows=True, code_page=code_page, flag=command_flag
    )
    found = schema.read(cells)
    complete = columns.complete_rows(found, drop_missing, "--drop-missing", types="")
    inputs = encoding.inputs([column.take(complete) for column in found], record["inputs"])
    notes = [*cells.notes, *(column.note for column in found if column.note)]
    notes += [text for pair in zip(found, record["inputs"], strict=True) for text in encoding.unfamiliar(*pair)]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return _NewRows(inputs, complete, {name: cells.text(name) for name in keys})


def _from_arrays(task: Any, record: dict[str, Any], path: str, keys: Sequence[str], drop_missing: bool) -> _NewRows:
    (name,) = task.inputs or ("inputs",)
    loaded = examples.read_arrays(path, [name, *keys])
    array = examples.input_array(name, loaded[name], record["input_shape"])
    complete = columns.complete_rows([examples.finite_rows(name, array)], drop_missing, "--drop-missing")
    scaled = encoding.array_inputs(array[complete], record["inputs"]) if "inputs" in record else array[complete]
    return _NewRows(scaled, complete, examples.key_arrays(loaded, keys))


def _final_model(workdir: Path, config: Any, record: dict[str, Any]) -> nnx.Module:
    remedy = f"To train it again, delete {workdir / 'summary.json'} and repeat the run's command"
    if config.steps not in checkpoints.steps(workdir):
        raise ValueError(f"{workdir} has lost its last checkpoint, that of step {config.steps}. {remedy}")
    shape = tuple(record["input_shape"])
    model = models.build(config.model.name, config.model.kwargs.to_dict(), shape, record["outputs"], config.seed)
    graph, like = step.initial(model)
    try:
        state = checkpoints.load(workdir, config.steps, sharding.replicated(like, sharding.row_mesh()))
    except checkpoints.Unreadable as error:
        raise ValueError(f"{error}. {remedy}") from error
    return step.trained_model(graph, state)


def predict(
    workdir: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    drop_missing: bool = False,
    keys: str | Sequence[str] | None = None,
    missing: Sequence[str] = (),
    dates: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> pd.DataFrame:
    """A finished run's predictions, with one row for each row of a file, in its order.

    Args:
      workdir: the run's folder.
      path: a table with the columns that the run was trained on, or else an `.npz` with its array of inputs.
      drop_missing: leave the predictions of incomplete rows missing, instead of refusing them.
      keys: columns to put first, as the text that the file has: by default the run's `task.key_columns`. A prediction
        whose name is among them is called "predicted NAME".
      missing: marks for a missing value in this table, beside the run's `task.missing`.
      dates: the order in its dates, "dmy", "mdy" or "ymd", in place of `task.dates`.
      decimal: its decimal mark, in place of `task.decimal`.
      encoding: its encoding, in place of `task.encoding`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"predict reads a file, and got a {type(path).__name__}: save it as CSV or Parquet")
    workdir = Path(workdir)
    if not (workdir / "summary.json").exists():
        raise ValueError(f"{workdir} is not a finished run: it has no summary.json")
    config, record = (completed(read_json(workdir / "config.json")), run_folder.read(workdir / "model.json"))
    keys = config.task.key_columns if keys is None else [keys] if isinstance(keys, str) else keys
    config.task.missing += (missing,) if isinstance(missing, str) else tuple(missing)
    for field, value in {"dates": dates, "decimal": decimal, "encoding": encoding}.items():
        config.task[field] = value or config.task[field]
    read = _from_table if config.task.name == "table" else _from_arrays
    new = read(config.task, record, os.fspath(path), keys, drop_missing)
    if not len(new.inputs):
        raise ValueError(f"{path} has no complete rows")
    outputs = step.predictor(_final_model(workdir, config, record))(new.inputs)
    if not np.isfinite(outputs).all():
        raise FloatingPointError(f"the model's predictions for {path} are not finite")
    predictions = frames.predicted(outputs, frames.targets(record)).set_axis(np.flatnonzero(new.complete))
    every_row = range(len(new.complete))
    return frames.beside(pd.DataFrame(new.keys, every_row), predictions.reindex(every_row))
