"""Frames, series and tensors of any library, read through narwhals so that none of those libraries is imported."""

import sys
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

EXACT_INTEGERS = 2**53  # a float64 cannot tell larger integers from their neighbours


def in_memory(data: Any) -> Any:
    """Return the data, collected if it is a lazy frame, whose rows could come in another order at each reading."""
    if hasattr(data, "iloc"):  # pandas may repeat a name, which narwhals refuses
        return data
    frame = nw.from_native(data, pass_through=True)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def names_of(frame: Any) -> list[Any]:
    return list(dict.fromkeys(frame.columns if hasattr(frame, "columns") else frame.keys()))


def as_series(values: Any) -> Any:
    """Return the values as a narwhals series, or None if they are no series."""
    library = type(values).__module__.partition(".")[0]
    if library == "pandas" and not hasattr(values, "iloc"):  # an index or an extension array
        values = sys.modules[library].Series(values)
    if library == "pyarrow":
        values = sys.modules[library].chunked_array(getattr(values, "chunks", [values]), values.type)
    series = nw.from_native(values, pass_through=True, series_only=True)
    return series if isinstance(series, nw.Series) else None


def exact_array(series: Any, labels: bool) -> tuple[np.ndarray, bool]:
    """Return the series as an array, and whether it is a categorical."""
    is_categorical = series.dtype in (nw.Categorical, nw.Enum)
    has_gaps = series.dtype.is_integer() and series.null_count()
    # `to_numpy` would turn integers with missing values into floats, which respells labels and merges long ones.
    if is_categorical or (has_gaps and (labels or (series.cast(nw.Float64).abs() >= EXACT_INTEGERS).any())):
        return np.fromiter(series.to_list(), object), is_categorical
    return np.asarray(series.to_native().to_numpy()), False


def as_array(values: Any) -> np.ndarray:
    if hasattr(values, "toarray"):  # SciPy's sparse matrices
        values = values.toarray()
    if hasattr(values, "detach"):  # PyTorch
        values = values.detach().cpu().to_dense()
        values = values.float() if "bfloat16" in str(values.dtype) else values
    array = np.asarray(values.tolist() if np.ma.isMaskedArray(values) else values)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
