"""Examples that are read as they are needed, through Grain."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ci_measures.core.arrays import LazyRows
from ci_measures.datasets.batch import Batch, as_matrices
from ci_measures.system.optional import require

_READ_AHEAD = 4  # batches, each with a thread: enough to hide a disk's latency, in little memory
_CHUNK_ROWS = 256  # of a set that is read for its labels


def _stacked(examples: Sequence[Batch]) -> Batch:
    return as_matrices(Batch(*(None if part[0] is None else np.stack(part) for part in zip(*examples, strict=True))))


def _example(value: Any) -> Batch:
    if not isinstance(value, tuple) or len(value) != len(Batch._fields):
        raise ValueError(f"a Stream's example must be a Batch(inputs, target, z, y), got a {type(value).__name__}")
    return Batch(*value)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A data set that need not fit in memory. It needs the `stream` extra.

    The order of the examples and their augmentation depend on the seed and the step alone, so a run resumes exactly.

    Attributes:
      source: any records with `len` and indexing: a `tfds.data_source`, a Grain source or `MapDataset`, or a `range`
        of positions in your own files.
      to_example: from a record to a `Batch` of one example, without the leading axis. It must not be random.
      augment: `(example, rng) -> example`, with a NumPy generator. It gets a copy, afresh in each epoch. It is also
        applied to the rows that a penalty or the constraint learns from, but never for a score.
    """

    source: Any
    to_example: Callable[[Any], Batch] | None = None
    augment: Callable[[Batch, np.random.Generator], Batch] | None = None

    def __post_init__(self) -> None:
        if not (hasattr(self.source, "__len__") and hasattr(self.source, "__getitem__")):
            raise ValueError(
                "a Stream's source needs len() and indexing, so that a run can resume, but got a "
                f"{type(self.source).__name__}. From tensorflow-datasets, use tfds.data_source"
            )

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Batch:
        record = self.source[index]
        return _example(record if self.to_example is None else self.to_example(record))


def _grain() -> Any:
    return require("grain", extra="stream")


def _iterate(batches: Any) -> Iterator[Batch]:
    return iter(batches.to_iter_dataset(_grain().ReadOptions(_READ_AHEAD, _READ_AHEAD)))


def part(stream: Stream, rows: slice, seed: int) -> Stream:
    """Return some rows of one fixed shuffle. A slice of a shuffled `MapDataset` would change with the epoch."""
    order = _grain().MapDataset.range(len(stream)).shuffle(seed)
    return Stream(range(len(stream))[rows], lambda position: stream[order[position]], stream.augment)


def _augment(stream: Stream, example: Batch, rng: np.random.Generator) -> Batch:
    # The example may be a view of the source, and `augment` may work in place.
    return example if stream.augment is None else _example(stream.augment(copy.deepcopy(example), rng))


def augmented_once(stream: Stream, seed: int) -> Stream:
    """Return examples as training sees them, but the same at each reading."""
    return Stream(range(len(stream)), lambda i: _augment(stream, stream[i], np.random.default_rng([seed, i])))


def augmented_like(stream: Stream, rows: Batch | Stream) -> Stream:
    """Return other rows, under the `augment` of `stream`."""
    if isinstance(rows, Stream):
        return dataclasses.replace(rows, augment=stream.augment)
    shapes = [None if part is None else np.shape(part) for part in stream[0]]

    def example(index: int) -> Batch:
        return Batch(*(None if s is None else part[index].reshape(s) for part, s in zip(rows, shapes, strict=True)))

    return Stream(range(len(rows.target)), example, stream.augment)


def as_batch(stream: Stream) -> Batch:
    """Return the targets, Z and Y in memory, and inputs that are read again when they are sliced."""
    chunks = _grain().MapDataset.source(stream).batch(_CHUNK_ROWS, batch_fn=_stacked)
    labels = [chunk._replace(inputs=None) for chunk in _iterate(chunks)]

    def inputs(rows: slice) -> np.ndarray:
        return _stacked([stream[index] for index in range(len(stream))[rows]]).inputs

    lazy = LazyRows(inputs, (len(stream), *inputs(slice(1)).shape[1:]))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *labels)._replace(inputs=lazy)


def batches(stream: Stream, seed: int, size: int, steps: slice) -> Iterator[Batch]:
    """Yield the batches of some training steps."""
    examples = _grain().MapDataset.source(stream).seed(seed).shuffle()
    if stream.augment is not None:
        examples = examples.random_map(lambda example, rng: _augment(stream, example, rng))
    # No batch spans two epochs: a repeated row would bias the penalties' unbiased estimators.
    epoch = examples.batch(min(size, len(stream)), drop_remainder=True, batch_fn=_stacked)
    return _iterate(epoch.repeat()[steps])
