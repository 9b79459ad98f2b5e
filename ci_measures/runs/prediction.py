"""Predicts new rows with the model of a finished run."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ci_measures.data.schema import Schema
from ci_measures.data.tables import columns
from ci_measures.data.tables.options import command_flag
from ci_measures.data.tasks import encoding, examples, frames
from ci_measures.data.tasks.file_spec import FileSpec
from ci_measures.records import migrations, run_folder
from ci_measures.runs.config import completed
from ci_measures.system.files import read_json
from ci_measures.training import checkpoints, models


class _NewRows(NamedTuple):
    inputs: np.ndarray  # of the complete rows, encoded
    complete: np.ndarray  # whether each row of the file has all its inputs
    keys: dict[str, Any]


def _from_table(spec: FileSpec, record: dict[str, Any], keys: Sequence[str]) -> _NewRows:
    schema, options = Schema.from_json(record["inputs"]), {"code_page": record["code_page"], "flag": command_flag}
    cells = examples.read_table(spec, spec.path, [*schema.names, *keys], keep_rows=True, **options)
    found = schema.read(cells)
    complete = columns.complete_rows(found, spec.drop_missing, "--drop-missing", types="")
    inputs = encoding.inputs([column.take(complete) for column in found], record["inputs"])
    notes = [*cells.notes, *(column.note for column in found if column.note)]
    notes += [text for pair in zip(found, record["inputs"], strict=True) for text in encoding.unfamiliar(*pair)]
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return _NewRows(inputs, complete, {name: cells.key(name) for name in keys})


def _from_arrays(spec: FileSpec, record: dict[str, Any], keys: Sequence[str]) -> _NewRows:
    (name,) = spec.inputs or ("inputs",)
    loaded = examples.read_arrays(spec.path, [name, *keys])
    array = examples.input_array(name, loaded[name], record["input_shape"])
    complete = columns.complete_rows([examples.finite_rows(name, array)], spec.drop_missing, "--drop-missing")
    scaled = encoding.array_inputs(array[complete], record["inputs"]) if "inputs" in record else array[complete]
    return _NewRows(scaled, complete, examples.key_arrays(loaded, keys))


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
    """Return a finished run's predictions, with one row for each row of a file, in its order.

    Args:
      workdir: the run's folder.
      path: a table with the columns that the run was trained on, or else an `.npz` with its array of inputs.
      drop_missing: leave the predictions of incomplete rows missing, instead of refusing them.
      keys: columns to put first, as the file has them: by default the run's `task.key_columns`. A prediction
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
    config = completed(read_json(workdir / "config.json"))
    record, spec = migrations.model_record(run_folder.read(workdir / "model.json")), FileSpec.of(config.task)
    spec = dataclasses.replace(
        spec,
        path=os.fspath(path),
        drop_missing=drop_missing,
        missing=(*spec.missing, *([missing] if isinstance(missing, str) else missing)),
        dates=dates or spec.dates,
        decimal=decimal or spec.decimal,
        encoding=encoding or spec.encoding,
    )
    keys = spec.key_columns if keys is None else [keys] if isinstance(keys, str) else keys
    with migrations.as_begun(config, workdir):
        new = (_from_table if spec.name == "table" else _from_arrays)(spec, record, keys)
    if not len(new.inputs):
        raise ValueError(f"{path} has no complete rows")
    shape = tuple(record["input_shape"])
    model = models.build(config.model.name, config.model.kwargs.to_dict(), shape, record["outputs"], config.seed)
    outputs = models.predictor(checkpoints.final_model(workdir, config.steps, model))(new.inputs)
    if not np.isfinite(outputs).all():
        raise FloatingPointError(f"the model's predictions for {path} are not finite")
    predictions = frames.predicted(outputs, frames.targets(record)).set_axis(np.flatnonzero(new.complete))
    every_row = range(len(new.complete))
    return frames.beside(pd.DataFrame(new.keys, every_row), predictions.reindex(every_row))
