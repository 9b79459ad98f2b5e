"""`CirceConstraint`, which fits the constraint's parts, checks each call's arguments, and saves the state."""

import hashlib
import math
import os
import warnings
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import Array, is_traced, to_device
from ci_measures.penalties import base, storage
from ci_measures.penalties.constraint import covariance, sampling, step
from ci_measures.penalties.constraint.covariance import Moments, Pool
from ci_measures.penalties.constraint.multipliers import Controller, Multipliers
from ci_measures.penalties.constraint.sampling import Sampling
from ci_measures.penalties.constraint.step import Calls, ConstraintState
from ci_measures.regression import Regressor, kernel_ridge
from ci_measures.regression.fit_rows import FitRows
from ci_measures.residuals.encoding import Encoding, default_regressor, share_explained
from ci_measures.residuals.fitted import YSide, ZSide

_MOST_MULTIPLIERS = 2**26  # three copies in single precision are 0.8 GB
_MOST_COLUMNS = 4096  # each batch factorises their covariance
_MOST_CLASSES = 2000  # in Z or in Y: their indicators are whitened as a dense matrix
_OVERLAP_THRESHOLD = 0.9  # the R² of Y on Z at which the user is warned
# (class, group) cells with many more rows than this get equal weight. A smaller cell is mostly noise, and gets less.
_SMALL_CELL_ROWS = 50
CRITERIA = ("equalized_odds", "equal_opportunity", "demographic_parity")


class OverlapWarning(UserWarning):
    """Z nearly determines Y, so a model can use Z as a shortcut and still be independent of it given Y."""


def overlap_warning(y: FitRows, z: FitRows, y_name: str = "y", z_name: str = "z") -> str | None:
    """Return a warning if Z nearly determines Y, and None otherwise."""
    share = share_explained(y, z)
    if share < _OVERLAP_THRESHOLD:
        return None
    return (
        f"{z_name} alone nearly gives {y_name} away (R² {share:.2f}). A model can read {y_name} from {z_name} and "
        f"still be independent of it given {y_name}, so the shortcut may remain: check on rows where the two disagree."
    )


def _rows_for(criterion: str, z: FitRows, y: FitRows, weights: np.ndarray) -> tuple[FitRows, FitRows, np.ndarray]:
    """Return Z, Y and a column of weights, on the rows that the criterion applies to."""
    applies = weights > 0
    if criterion == "demographic_parity":
        y = FitRows(np.zeros((len(y.values), 1)), [False])
    if criterion == "equal_opportunity":
        if (classes := len(np.unique(y.values[:, 0]))) != 2:
            raise ValueError(f"equal_opportunity needs two classes in y, the larger being positive; got {classes:,}")
        applies &= y.values[:, 0] == y.values[:, 0].max()
        y = y._replace(categorical=[True, *y.categorical[1:]])
    if applies.sum() < 2:
        raise ValueError(f"{criterion} leaves {applies.sum()} rows of positive weight, and the constraint needs 2")
    return z._replace(values=z.values[applies]), y._replace(values=y.values[applies]), weights[applies, None]


class CirceConstraint(storage.Storable):
    """Constrains the features to be independent of Z given Y. It has no weight to choose.

    CIRCE is ‖C‖² for C = E[φ(X) ⊗ (ψ(Z) − μ(Y)) ⊗ χ(Y)]. This asks for C = 0 by adding ⟨Λ, Ĉ⟩ to the loss, where
    Ĉ is the batch's estimate, and the Lagrange multipliers Λ accumulate the estimates of past batches. The term can
    have either sign, so watch `state.dependence` instead.

    >>> import numpy as np
    >>> y, noise = np.random.default_rng(0).normal(size=(2, 1000))
    >>> constraint = CirceConstraint.fit(z=y + noise, y=y)
    >>> features = y + 0.5 * noise
    >>> state = constraint.init(features)
    >>> for _ in range(2):
    ...     term, state = constraint(features, state, z=y + noise, y=y)
    >>> bool(term > 0)
    True
    """

    z_side: ZSide
    y_side: YSide
    tolerance: Array
    row_share: Array  # 1 / the effective number of training rows
    controller: Controller
    conditional: bool = eqx.field(static=True)
    shape_weight: Array = 1.0  # of the features for spread, skew and peakedness. Indicators need none
    balance: Array = 0.0  # training rows / _SMALL_CELL_ROWS. At 0, each cell is weighted by its size
    class_counts: tuple[int, ...] = eqx.field(static=True, default=())  # for each of Y's columns of labels
    criterion: str = eqx.field(static=True, default=CRITERIA[0])

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        tolerance: float = 0.0,
        criterion: str = CRITERIA[0],
        training_rows: float | None = None,
        weights: Any = None,
        z_labels: base.Labels = None,
        y_labels: base.Labels = None,
        regressor: Regressor | None = None,
    ) -> Self:
        """Return the fitted constraint. Call it outside `jit`. It warns if Z nearly determines Y.

        Args:
          z: the training rows' values, or a sample of them.
          y: likewise. With `y=None` independence is unconditional.
          tolerance: the effect size that is accepted, on the scale of `ci_test`'s: from 0 to below 1.
          criterion: "equalized_odds" conditions on Y. "equal_opportunity" does so on the rows of the larger of two
            classes alone, which are in Y's first column. "demographic_parity" does not condition on Y.
          training_rows: how many different rows the model trains on: by default `len(z)`, and `math.inf` for a
            stream. The constraint leaves the dependence that so few rows would show by chance.
          weights: of these rows, if the calls will have weights.
          z_labels: which columns are class labels. The default is that of `Circe.fit`.
          y_labels: the same for `y`.
          regressor: of Z's features on Y, which it gets standardised and with classes as indicators. By default
            `LeaveOneOut`.
        """
        if is_traced(z, y):
            raise ValueError("z or y is traced: the constraint's shapes depend on them, so fit it outside jit")
        if not 0 <= tolerance < 1:
            raise ValueError(f"tolerance is an effect size: it must be at least 0 and below 1, got {tolerance}")
        if training_rows is not None and not training_rows >= 1:
            raise ValueError(f"training_rows must be at least 1, got {training_rows}")
        checks.one_of("criterion", criterion, CRITERIA)
        given = np.zeros(np.shape(z)[:1]) if y is None else y
        z_rows, y_rows = base.checked_pair(z, given, (z_labels, y_labels), (None, None))
        for name, side in (("z", z_rows), ("y", y_rows)):
            if (classes := sum(len(np.unique(column)) for column in side.values.T[side.categorical])) > _MOST_CLASSES:
                raise ValueError(f"{name} has {classes:,} classes, and the limit is {_MOST_CLASSES:,}: merge rare ones")
        class_counts = tuple(len(np.unique(column)) for column in y_rows.values.T[y_rows.categorical])
        sampled_share = len(z_rows.values) / (training_rows or len(z_rows.values))
        weights = checks.weights("weights", weights, len(z_rows.values))
        z_rows, y_rows, weights = _rows_for(criterion, z_rows, y_rows, weights)
        if message := overlap_warning(y_rows, z_rows):
            warnings.warn(message, OverlapWarning, stacklevel=2)

        y_encoding, z_encoding = Encoding.fit(y_rows), Encoding.fit(z_rows)
        indicators = y_encoding.cells(y_rows.values), z_encoding.cells(z_rows.values)
        shares = weights / weights.sum()
        effective_rows = 1 / (shares**2).sum()
        balance = effective_rows / max(sampled_share, 1) / _SMALL_CELL_ROWS
        cell_weights = sampling.cell_weights(*indicators, sampling.cell_shares(*indicators, shares), balance)
        weights = len(shares) * shares * cell_weights
        y_side = YSide.fit(y_rows, y_encoding, weights)
        if regressor is None:
            regressor = default_regressor(y_encoding(y_rows.values), y_encoding.columns)
        regressor = kernel_ridge.from_options(regressor, None, None)
        z_side = ZSide.fit(z_rows, z_encoding, y_rows, y_side, weights, regressor)
        fitted = cls(
            z_side,
            y_side,
            float(tolerance),
            row_share=sampled_share / effective_rows,
            controller=Controller(),
            conditional=y is not None and criterion != "demographic_parity",
            balance=balance,
            class_counts=class_counts,
            criterion=criterion,
        )
        return to_device(fitted)

    def _constrained_columns(self, columns: int) -> int:
        """Return how many columns are constrained. If the features are class scores, their decisions are added."""
        return 2 * columns if max(columns, 2) in self.class_counts else columns

    def _shape(self, columns: int) -> tuple[int, int, int]:
        """Return the shape of Λ and of C, for so many constrained columns."""
        return (1 + covariance.SHAPES) * columns, self.z_side.to_features.shape[1], 1 + self.y_side.to_weights.shape[1]

    def init(self, features: Any) -> ConstraintState:
        """Return the first state, which you keep beside the optimiser's.

        Args:
          features: a batch with the columns that will be constrained. Only its shape is read.
        """
        if not np.shape(features):
            raise ValueError("init needs a batch of features, with one row per example")
        columns = math.prod(np.shape(features)[1:])
        if not 0 < columns <= _MOST_COLUMNS:
            raise ValueError(
                f"features must have from 1 to {_MOST_COLUMNS:,} columns, got {columns:,}: pool a wider layer"
            )
        shape = self._shape(self._constrained_columns(columns))
        if (count := math.prod(shape)) > _MOST_MULTIPLIERS:
            raise ValueError(
                f"{columns:,} columns of features need {count:,} multipliers, and the limit is {_MOST_MULTIPLIERS:,}: "
                "constrain the prediction or a narrower layer"
            )
        basis, cells = self.y_side.basis_size, (self.y_side.encoding.cell_count, self.z_side.noise.encoding.cell_count)
        moments = (Moments.zeros(self._constrained_columns(columns), basis) for _ in range(2))
        calls = (Calls(Sampling.zeros(cells, basis, *shape[1:]), Pool.zeros(shape, basis)) for _ in range(2))
        return ConstraintState._make([Multipliers.zeros(shape), *moments, jnp.zeros(()), jnp.zeros(()), *calls])

    def __call__(
        self,
        features: Any,
        state: ConstraintState,
        *,
        z: Any,
        y: Any,
        mask: Any = None,
        weights: Any = None,
        held_out: tuple[Any, ...] | None = None,
    ) -> tuple[jax.Array, ConstraintState]:
        """Return the term to add to a mean loss, and the next state. Only the term has a gradient.

        A batch that is not finite gives a NaN term and leaves the state as it was.

        Args:
          features: a prediction or a layer, one row per example. For classes, the probabilities or their roots.
          state: from `init`, or from the previous batch.
          z: the batch's rows, with the columns that were fitted.
          y: likewise.
          mask: False for rows of padding, which may hold anything.
          weights: non-negative weights of the rows; only their ratios matter.
          held_out: (features, z, y), and optionally weights, of rows that the model does not train on. Where it has
            memorised its own rows, these show the dependence that remains. Give them on small data sets.
        """
        self._check_state(state)
        if held_out is not None and not (isinstance(held_out, tuple | list) and len(held_out) in (3, 4)):
            raise ValueError("held_out must be a tuple (features, z, y), or (features, z, y, weights)")
        batch = self._batch(state, features, z, y, weights, mask)
        held_out_batch = None if held_out is None else self._batch(state, *held_out)
        return step.term_and_state(self, state, batch, held_out_batch)

    def save_state(self, path: str | os.PathLike[str], state: ConstraintState) -> None:
        """Write a state to an `.npz` archive. It is valid only with this fitted constraint, so save both.

        Args:
          path: the exact name of the file.
          state: from the latest batch.
        """
        self._check_state(state)
        storage.save((state, self._fingerprint()), path)

    def load_state(self, path: str | os.PathLike[str]) -> ConstraintState:
        """Return the state that `save_state` wrote.

        Args:
          path: the file.
        """
        saved = storage.load(path)
        if not isinstance(saved, tuple):
            raise ValueError(f"{path} holds a {type(saved).__name__}, not a constraint's state")
        state, fingerprint = saved
        if fingerprint != self._fingerprint():
            raise ValueError(f"{path} is the state of another constraint: load the one that was saved beside it")
        return state if isinstance(state, ConstraintState) else storage.migrations().constraint_state(self, state)

    def _fingerprint(self) -> str:
        """Return a digest of the fitted features, which the entries of a state refer to."""
        axes = self.z_side.to_features, self.y_side.to_weights, self.y_side.to_basis
        return hashlib.sha256(b"".join(np.asarray(matrix, np.float32).tobytes() for matrix in axes)).hexdigest()

    def _check_state(self, state: ConstraintState) -> None:
        if not isinstance(state, ConstraintState):
            raise ValueError(f"state must come from constraint.init(features), got a {type(state).__name__}")
        basis, columns = state.moments.mean.shape
        if (*state.multipliers.integral.shape, basis) != (*self._shape(columns), self.y_side.basis_size):
            raise ValueError("this state belongs to another constraint")

    def _batch(
        self, state: ConstraintState, features: Any, z: Any, y: Any, weights: Any = None, mask: Any = None
    ) -> step.Inputs:
        """Return the checked batch. Rows of padding, and rows that the criterion ignores, get a weight of 0."""
        features = base.batch("features", features)
        if self._constrained_columns(features.shape[1]) != len(state.moments.variance):
            raise ValueError(f"features has {features.shape[1]} columns, unlike those that the state was made for")
        if len(features) < 2:
            raise ValueError(f"a batch of {len(features)} rows is too small: the constraint needs at least 2")
        z = base.batch("z", z, self.z_side.noise.encoding.columns)
        y = base.batch("y", y if self.conditional else np.zeros(len(z)), self.y_side.encoding.columns)
        given = {name: base.batch(name, v) for name, v in (("mask", mask), ("weights", weights)) if v is not None}
        checks.same_length(features=features, z=z, y=y, **given)
        for name, values in given.items():
            if values.shape[1] != 1:
                raise ValueError(f"{name} must have one value for each row, got {values.shape[1]}")
            if not isinstance(values, jax.core.Tracer) and (np.asarray(values) < 0).any():
                raise ValueError(f"{name} must not be negative")
        row_weights = jnp.where(given.get("mask", 1) != 0, given.get("weights", jnp.ones((len(z), 1))), 0)
        if self.criterion == "equal_opportunity":
            row_weights = jnp.where(y[:, :1].astype(float) < self.y_side.encoding.levels[0], 0, row_weights)
        return step.Inputs(*(values.astype(state.dependence.dtype) for values in (features, z, y, row_weights)))
