"""The `Task` that the trainer learns, and `make_task`, which builds one from a user's data."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import sample_indices
from ci_measures.core.pytree import is_user_defined
from ci_measures.data.tables import columns
from ci_measures.data.tasks import splitting, stream, tracing, unlabelled
from ci_measures.data.tasks.origin import Origin
from ci_measures.data.tasks.splitting import MIN_SPLIT_ROWS, SHARES, split_sizes
from ci_measures.data.tasks.stream import Stream
from ci_measures.data.units import as_time
from ci_measures.datasets.batch import Batch, Drawn, Rows, Source, as_matrices, check_simulator
from ci_measures.penalties.base import Labels, checked_rows
from ci_measures.penalties.imputation import which_are_labels

Data: TypeAlias = Batch | Stream | Source | Callable[[jax.Array, int], Batch]
Loss: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]
Predictor: TypeAlias = Callable[[Any], np.ndarray]

HOLDOUT = 5898  # as in the CIRCE paper: 1% of its training images
EVAL_SIZE = 4096  # an effect size then has a standard error near 0.02
_DRAWN_CHUNK = 1024
_BEYOND_STEPS = 2**31  # added to the number of a drawn set, so that its key differs from every training step's
_RESERVED_FIGURES = (  # names that the summary uses for each scored set
    *("mse", "constant_mse", "accuracy", "constant_accuracy", "worst_group_accuracy", "error_gap", "loss"),
    *("mean_group_accuracy", "pvalue", "effect_size", "trustworthy", "verdict", "warnings"),
    *(f"{name}_{part}" for name in ("mse", "accuracy", "effect_size") for part in ("interval", "low", "high")),
)
_RESERVED_ENTRIES = (  # names that a summary or a sweep's table uses
    *("format_version", "data", "penalty", "method", "gamma", "gamma_unit", "tolerance", "steps", "parts", "finding"),
    *("ci_test", "task_figures", "warnings", "seed", "status", "error", "run", "chosen", "code_changed"),
    *("sets", "error_rates", "criterion", "margin", "verdicts"),
)


@dataclasses.dataclass(frozen=True)
class Task:
    """Data to train on, and to score on. `make_task` builds one.

    Attributes:
      source: where training batches come from.
      fit_rows: a sample of the training rows, on whose `z` and `y` to fit a penalty or the constraint.
      splits: the scored sets by name: "validation", "test" and any others.
      description: for the summary.
      z_labels: which columns of `z` are class labels.
      y_labels: the same for `y`.
      classes: how many the target has, or 0 for regression.
      encodings: how a file's columns became numbers, and a digest of the data.
      z_names: the names of Z's columns in the summary.
      y_names: the same for Y.
      loss: as in `make_task`.
      metrics: as in `make_task`.
      model_metrics: as in `make_task`.
      unseen: held-out rows, on which the constraint detects memorising. None for a simulator, which repeats no row.
      origins: for "train" and the scored sets, where each row came from, and its group and time.
      notes: warnings about the data, for the summary.
      given_z: the training rows' Z with its NaN, if some of it was missing. In `source` and `fit_rows` it is filled in.
    """

    source: Source | Stream
    fit_rows: Batch
    splits: dict[str, Batch]
    description: str
    z_labels: tuple[bool, ...] | bool = False
    y_labels: tuple[bool, ...] | bool = False
    classes: int = 0
    encodings: dict[str, Any] = dataclasses.field(default_factory=dict)
    z_names: tuple[str, ...] = ()
    y_names: tuple[str, ...] = ()
    loss: Loss | None = None
    metrics: Mapping[str, Callable[[np.ndarray, Batch], Any]] = dataclasses.field(default_factory=dict)
    model_metrics: Mapping[str, Callable[[Predictor], Any]] = dataclasses.field(default_factory=dict)
    unseen: Source | Stream | None = None
    origins: Mapping[str, Origin] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    given_z: np.ndarray | None = None

    def __post_init__(self) -> None:
        figures = [f"{split}_{name}" for split in self.splits for name in (*_RESERVED_FIGURES, *self.metrics)]
        always = [] if "ood" in self.splits else ["ood_mse"]
        for name, count in collections.Counter([*_RESERVED_ENTRIES, *always, *figures, *self.model_metrics]).items():
            if count > 1:
                raise ValueError(f"the name {name!r} is the summary's own, or another metric's: choose another")

    def origin(self, name: str) -> Origin:
        """Return where a set's rows came from. Rows that were drawn, or given as a set, are simply numbered.

        Args:
          name: the name of a scored set.
        """
        return self.origins.get(name) or Origin(np.arange(len(self.splits[name].target)))

    def weights(self, name: str) -> np.ndarray | None:
        """Return the weights of a set's rows, or None if they count equally.

        Args:
          name: "train", or the name of a scored set.
        """
        return self.origins[name].weights if name in self.origins else None

    @property
    def record(self) -> dict[str, Any]:
        """The shapes and encodings that a run's folder keeps."""
        shapes = {"input_shape": list(self.input_shape), "outputs": self.outputs, "classes": self.classes}
        return shapes | self.encodings

    @property
    def training_rows(self) -> float:
        """How many different rows the model can see, for `CirceConstraint.fit`."""
        if isinstance(self.source, Stream):
            return len(self.source)
        return len(self.source.rows.target) if isinstance(self.source, Rows) else math.inf

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.splits["test"].inputs.shape[1:]

    @property
    def outputs(self) -> int:
        """The columns that the model must predict."""
        return self.classes or self.fit_rows.target.shape[1]

    @property
    def baseline_loss(self) -> float:
        """The squared error or cross-entropy of the best constant prediction."""
        target = np.asarray(self.fit_rows.target)
        if not self.classes:
            return float(target.var(axis=0).mean())
        shares = np.unique(target, return_counts=True)[1] / len(target)
        return float(-(shares * np.log(shares)).sum())


def digest(batches: Sequence[Sequence[Any]]) -> str:
    """Return the SHA-256 of the arrays that are in memory."""
    result = hashlib.sha256()
    for array in (array for batch in batches for array in batch if isinstance(array, np.ndarray)):
        result.update(np.ascontiguousarray(array).data)
    return result.hexdigest()


@eqx.filter_jit
def _chunk(source: Source, key: jax.Array, with_inputs: bool) -> Batch:
    batch = source.sample(key, _DRAWN_CHUNK)
    return batch if with_inputs else batch._replace(inputs=None)


def _draw(source: Source, seed: int, number: int, size: int, with_inputs: bool = True) -> Batch:
    """Return `size` rows from a simulator. Each `number` gives other rows."""
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), _BEYOND_STEPS + number), -(-size // _DRAWN_CHUNK))
    chunk = tracing.for_one_run(_chunk, source)
    chunks = [chunk(source, key, with_inputs) for key in keys]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:size], *chunks)


def _checked_data(name: str, data: Any) -> Batch | Stream | Source:
    """Return a `Batch`, a `Stream` or a `Source`, from any form that `make_task` accepts."""
    is_source = isinstance(data, Source) and not hasattr(data, "columns")  # a frame has `sample` too
    if isinstance(data, Stream) or (is_source and not is_user_defined(data)):
        return data
    if isinstance(data, tuple) and not is_source:
        return as_matrices(data)
    if not (is_source or callable(data)):
        raise ValueError(f"{name} must be a Batch, a Stream or a function (key, size), got a {type(data).__name__}")
    source = data if is_source else Drawn(data)
    check_simulator(name, source)
    return source


def _origin(train: Any, groups: Any, time: Any, weights: Any) -> Origin | None:
    """Return the groups, time and weights of the rows, or None if they are not in memory."""
    if not isinstance(train, Batch):
        if weights is not None:
            raise ValueError("weights are for the rows of a Batch, and train is a stream or a simulator")
        return None
    weights = None if weights is None else checks.weights("weights", weights, len(train.target))
    units = [] if groups is None else columns.from_values("groups", groups, labels=True)
    times = [] if time is None else as_time(columns.from_values("time", time))
    if units or times:
        checks.same_length(train=train.target, **{column.name: column for column in units + times})
        columns.complete_rows(units + times, False, "a filter of your own")
    return Origin.from_columns(np.arange(len(train.target)), units, times, {}, weights)


def _split_off(
    train: Any, origin: Origin | None, names: Sequence[str], eval_size: int, seed: int
) -> tuple[dict[str, Any], dict[str, Origin]]:
    """Return the named sets and the training rows that remain, and for a `Batch` the origin of each."""
    shares = {name: SHARES[name] for name in names}
    if origin is not None:
        sets = splitting.drawn(train, origin.groups, origin.time, shares, seed)
        return {n: train.take(rows) for n, rows in sets.items()}, {n: origin.take(rows) for n, rows in sets.items()}
    if not isinstance(train, Stream):
        return dict.fromkeys([*names, "train"], train), {}
    ends = np.cumsum([0, *split_sizes(len(train), shares, eval_size).values()]).tolist()
    parts = (stream.part(train, part, seed) for part in map(slice, ends, [*ends[1:], None]))
    return dict(zip([*names, "train"], parts, strict=True)), {}


def _count_classes(sets: Sequence[Batch]) -> int:
    """Return the number of classes, or 0 if the first set's target is not of an integer type."""
    if sets[0].target.dtype.kind not in "biu":
        return 0
    values = np.unique(np.concatenate([batch.target for batch in sets]))
    if not np.array_equal(values, np.arange(len(values))):
        raise ValueError(
            f"the target holds integers from {values[0]} to {values[-1]}, which are not classes numbered from 0 "
            "without gaps: give classes=0 if it is a quantity, or else the number of classes"
        )
    return len(values)


def check_batch(name: str, batch: Batch, like: Batch, classes: int, may_lack_z: bool = False) -> None:
    """Refuse rows on the host that would give a wrong figure or a NaN, or that are shaped unlike the others."""
    for field, values, other in zip(Batch._fields, batch, like, strict=True):
        if values is not None and values.shape[1:] != other.shape[1:]:
            raise ValueError(f"{field} has rows of shape {values.shape[1:]} in {name}, and {other.shape[1:]} in test")
        if not isinstance(values, np.ndarray):
            continue
        if field == "z" and not may_lack_z and np.isnan(values).any():
            raise ValueError(f"z has missing values in {name}: for a stream or a simulator, fill them in by impute_z")
        if bad := np.count_nonzero(np.isinf(values) if field == "z" else ~np.isfinite(values)):
            raise ValueError(f"{field} has {bad:,} missing or infinite values in {name}")
    if classes and (batch.target.shape[1] != 1 or not np.isin(batch.target, np.arange(classes)).all()):
        raise ValueError(f"the target must be one column of classes from 0 to {classes - 1} in {name}; see classes=")


def _fit_rows(source: Any, size: int, seed: int) -> Batch:
    """Return all of a `Batch`, or `size` rows of a stream or a simulator as training would see them."""
    if isinstance(source, Stream):
        return stream.as_batch(stream.augmented_once(stream.part(source, slice(size), seed), seed))
    return source if isinstance(source, Batch) else _draw(source, seed, 0, size, with_inputs=False)


def _scored_rows(data: Any, size: int, seed: int, number: int) -> Batch:
    """Return all of a `Batch` or a stream, or `size` rows of a simulator."""
    if isinstance(data, Stream):
        return stream.as_batch(data)
    return data if isinstance(data, Batch) else _draw(data, seed, number, size)


def _unseen(source: Any, validation: Any, in_memory: Batch) -> Source | Stream:
    """Return the validation rows, augmented as the training rows are, since the constraint was fitted on those."""
    if isinstance(source, Stream) and source.augment is not None:
        return stream.augmented_like(source, validation if isinstance(validation, Stream) else in_memory)
    return dataclasses.replace(validation, augment=None) if isinstance(validation, Stream) else Rows(in_memory)


def make_task(
    train: Data,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    scored: Mapping[str, Data] | None = None,
    groups: Any = None,
    time: Any = None,
    weights: Any = None,
    loss: Loss | None = None,
    metrics: Mapping[str, Callable[[np.ndarray, Batch], Any]] | None = None,
    model_metrics: Mapping[str, Callable[[Predictor], Any]] | None = None,
    classes: int | None = None,
    z_labels: Labels = None,
    y_labels: Labels = None,
    holdout: int | None = None,
    eval_size: int = EVAL_SIZE,
    seed: int = 0,
    description: str = "a task of your own",
) -> Task:
    """Return a task from your own data, which is used as it is: nothing is standardised.

    In a `Batch`, `z` may be NaN where it is not known. Training then draws it, by `impute_z`; scores leave it out.

    Args:
      train: a `Batch` in memory, a `Stream`, or a simulator `(key, size) -> Batch` written in JAX.
      validation: in any of those forms. By default a tenth of `train` is held out at random, or a simulator draws it.
      test: likewise, by default a fifth.
      scored: further sets by name, such as "ood". The summary has their errors, as in `ood_mse`.
      groups: each row's unit, if `train` is a `Batch` that is split into all three sets. No unit is then
        in two sets, and the held-out test and the intervals take units, not rows, as independent.
      time: each row's time, likewise. Without `groups`, the latest rows are the test set.
      weights: how much each row of `train`, a `Batch`, counts in the loss, the constraint and the figures. Only their
        ratios matter. The rows of a set that is given apart count equally.
      loss: `(prediction, target)` to a number, or to numbers that are averaged. For a quantity both are matrices.
        For classes they are logits, (rows, classes), and integers, (rows,). By default the squared error, or the
        cross-entropy.
      metrics: by name, `(prediction, batch)` to a number, where `prediction` and `batch.target` are shaped as for
        `loss`. Each is taken on each scored set, as in `test_NAME`.
      model_metrics: by name, functions of `predict`, which maps inputs to predictions.
      classes: how many the target has, or 0 for regression. By default an integer target is read as classes.
      z_labels: which columns are class labels, as in `Circe.fit`.
      y_labels: the same for `y`.
      holdout: the most training rows on which a penalty or the constraint is fitted. By default all of a `Batch`,
        and 5,898 of a stream or simulator.
      eval_size: the rows that a simulator draws for a scored set, and the most that are split off a stream for one.
      seed: of the split, and of those draws.
      description: for the summary.
    """
    fit_size = HOLDOUT if holdout is None else holdout
    checks.count("holdout", fit_size, MIN_SPLIT_ROWS)
    checks.count("eval_size", eval_size, MIN_SPLIT_ROWS)
    if taken := {*(scored or ())} & {*SHARES, "train"}:
        raise ValueError(f"the name {min(taken)!r} is the summary's own: choose another")
    given = {"validation": validation, "test": test, **(scored or {})}
    missing = [name for name in SHARES if given[name] is None]
    checks.same_index(
        **(train._asdict() if isinstance(train, Batch) else {}), groups=groups, time=time, weights=weights
    )
    whole = _checked_data("train", train)
    if (groups is not None or time is not None) and not (isinstance(whole, Batch) and len(missing) == len(SHARES)):
        raise ValueError(
            "groups and time are for splitting one Batch: give all rows as train, and no validation or test"
        )
    origin = _origin(whole, groups, time, weights)
    parts, origins = _split_off(whole, origin, missing, eval_size, seed)
    for name, part in origins.items():
        if part.weights is not None and not part.weights.any():
            raise ValueError(f"the weights are all zero in {name}")
    source = parts["train"]
    sets = {name: parts[name] if name in missing else _checked_data(name, data) for name, data in given.items()}

    named = {"train": _fit_rows(source, fit_size, seed)}
    named |= {name: _scored_rows(data, eval_size, seed, i) for i, (name, data) in enumerate(sets.items(), 1)}
    # An `augment` that blurs class labels must not turn the task into a regression.
    unaugmented = named["test" if isinstance(source, Stream) else "train"]
    classes = _count_classes([unaugmented, *named.values()]) if classes is None else classes
    for name, batch in named.items():
        may_lack_z = isinstance(source, Batch) or name not in ("train", "validation")
        check_batch(name, batch, named["test"], classes, may_lack_z)
        checks.count(f"the rows in {name}", len(batch.target), MIN_SPLIT_ROWS)
        if classes:
            named[name] = batch._replace(target=batch.target.astype(np.int32))
    fit_rows = named.pop("train")
    if (fit_rows.target == fit_rows.target[:1]).all():
        raise ValueError("the target is constant")
    is_finite = isinstance(source, Batch | Stream)
    metadata = () if origin is None else (origin.groups, origin.time, origin.weights)
    record = {"data_sha256": digest([fit_rows, *(named[name] for name in SHARES), metadata])} if is_finite else {}
    if isinstance(source, Batch) and holdout is not None:
        fit_rows = fit_rows.take(sample_indices(len(fit_rows.target), holdout))
    task = Task(
        Rows(source) if isinstance(source, Batch) else source,
        fit_rows,
        named,
        description,
        tuple(which_are_labels(fit_rows.z, z_labels)),
        tuple(checked_rows("y", fit_rows.y, y_labels).categorical),
        classes,
        record,
        loss=loss,
        metrics=dict(metrics or {}),
        model_metrics=dict(model_metrics or {}),
        unseen=_unseen(source, sets["validation"], named["validation"]) if is_finite else None,
        origins=origins,
    )
    return unlabelled.filled(task, seed)
