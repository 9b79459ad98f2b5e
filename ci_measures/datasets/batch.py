"""The `Batch` of training rows, and the sources that draw batches."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from ci_measures.core import checks
from ci_measures.core.pytree import Module

_TRIAL_ROWS = 64  # enough that even binary draws differ between two keys


class Batch(NamedTuple):
    """Rows of data. The model predicts `target` from `inputs`, and should be independent of `z` given `y`.

    Attributes:
      inputs: an array of any shape, with one example to a row.
      target: numbers in one or more columns, or integer classes from 0.
      z: what the prediction should not depend on.
      y: what it may depend on: usually the target. With None, independence is unconditional.
    """

    inputs: Any
    target: Any
    z: Any
    y: Any

    def take(self, rows: Any) -> "Batch":
        """Return some of the rows.

        Args:
          rows: their positions, a mask or a slice.
        """
        return jax.tree.map(lambda values: values[rows], self)


def as_matrices(batch: Any) -> Batch:
    """Return a user's batch, checked, as arrays of at least two axes in JAX's precision."""
    if not isinstance(batch, tuple) or len(batch) != len(Batch._fields):
        raise ValueError(f"expected a Batch(inputs, target, z, y), got a {type(batch).__name__}")
    given = {name: part for name, part in zip(Batch._fields, batch, strict=True) if part is not None or name != "y"}
    checks.same_index(**given)
    arrays: dict[str, Any] = {k: v if isinstance(v, jax.core.Tracer) else np.asarray(v) for k, v in given.items()}
    for name, array in arrays.items():
        if array.dtype.kind in "OSUMmc" or not array.ndim or not array.size:
            raise ValueError(f"{name} must be one array of numbers, with a row for each example")
        shape = array.shape if name == "inputs" and array.ndim > 1 else (len(array), -1)
        arrays[name] = array.reshape(shape).astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    checks.same_length(**arrays)
    return Batch(**{"y": np.zeros((len(arrays["z"]), 1), np.float32), **arrays})


@runtime_checkable
class Source(Protocol):
    """A pytree that draws batches, on the device."""

    def sample(self, key: jax.Array, size: int) -> Batch: ...


class Drawn(Module):
    """A `Source` that calls a user's function `(key, size) -> Batch`."""

    draw: Callable[[jax.Array, int], Batch]

    def sample(self, key: jax.Array, size: int) -> Batch:
        batch = as_matrices(self.draw(key, size))
        if len(batch.target) != size:
            raise ValueError(f"a task's function was asked for {size} rows, and gave {len(batch.target)}")
        return batch


def check_simulator(name: str, source: Source) -> None:
    """Refuse a simulator that draws from anything but its key, since compiling would freeze those draws."""
    first, second = (jax.jit(lambda key: source.sample(key, _TRIAL_ROWS)) for _ in range(2))
    batch, again, other = first(jax.random.key(0)), second(jax.random.key(0)), first(jax.random.key(1))
    if not all(np.allclose(a, b, equal_nan=True) for a, b in zip(*map(jax.tree.leaves, (batch, again)), strict=True)):
        fault = "gave different rows for the same key, as np.random would"
    elif np.array_equal(batch.inputs, other.inputs):
        fault = "gave the same inputs for different keys"
    else:
        return
    raise ValueError(
        f"the simulator of {name} {fault}. It is compiled, and must draw with its key alone, through jax.random; "
        "for NumPy code, give a Batch or a Stream"
    )


class Rows(Module):
    """A finite data set, drawn from without replacement within a batch.

    A repeated row would pair with itself, and bias the penalties' unbiased estimators.
    """

    rows: Batch
    weights: Any = None  # of each row, with mean 1

    def positions(self, key: jax.Array, size: int) -> Any:
        """Return the positions of a batch's rows."""
        n = len(self.rows.target)
        if size >= n:
            return slice(None)
        # One row from each of `size` strata of the shuffled data, which needs no sort.
        start_key, offset_key = jax.random.split(key)
        stride = n // size
        offsets = stride * jax.numpy.arange(size) + jax.random.randint(offset_key, (size,), 0, stride)
        return (jax.random.randint(start_key, (), 0, n) + offsets) % n

    def sample(self, key: jax.Array, size: int) -> Batch:
        return self.rows.take(self.positions(key, size))


def weighted_sample(source: Source, key: jax.Array, size: int) -> tuple[Batch, jax.Array | None]:
    """Return a batch, and its rows' weights if the source has any."""
    if isinstance(source, Rows) and source.weights is not None:
        return source.sample(key, size), source.weights[source.positions(key, size)]
    return source.sample(key, size), None
