"""The baselines that remove a shortcut by changing the loss, using the joint distribution of Y and Z."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from ci_measures.core import checks
from ci_measures.core.arrays import Array, to_device
from ci_measures.penalties.base import Labels
from ci_measures.penalties.cells import Cells
from ci_measures.penalties.objective import Forward, Objective


class Reweight(Objective):
    """Weights each row by p(z) / p(z | y), which makes Z independent of Y (Idrissi et al., arXiv:2110.14503)."""

    title: ClassVar[str] = "reweighting"
    cells: Cells

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        z_labels: Labels = None,
        y_labels: Labels = None,
        weights: Any = None,
        bins: int | None = None,
    ) -> Self:
        return to_device(cls(Cells.fit(z, y, z_labels, y_labels, weights, bins)))

    def __call__(self, forward: Forward, state: None) -> tuple[jax.Array, None]:
        weights = forward.weights * self.cells.ratios[self.cells(forward.z, forward.y)]
        return (weights * forward.loss(forward.prediction)).mean(), state


class GroupDro(Objective):
    """Group DRO raises the weights of the (Y, Z) cells with the greatest loss (Sagawa et al., arXiv:1911.08731).

    The weights move by exponentiated gradient. The paper draws batches that are balanced over the cells. Here rows
    are weighted to the same effect, and a cell that is absent from a batch keeps its latest loss.
    """

    title: ClassVar[str] = "group DRO"
    cells: Cells
    step_size: Array
    adjustment: Array  # the paper's C: a cell of n rows is taken to generalise worse by C / √n

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        z_labels: Labels = None,
        y_labels: Labels = None,
        weights: Any = None,
        bins: int | None = None,
        step_size: float = 0.01,
        adjustment: float = 0.0,
    ) -> Self:
        checks.positive("step_size", step_size)
        if not 0 <= adjustment < np.inf:
            raise ValueError(f"adjustment must be finite and at least 0, got {adjustment}")
        return to_device(cls(Cells.fit(z, y, z_labels, y_labels, weights, bins), float(step_size), float(adjustment)))

    def init(self, model: Any) -> dict[str, jax.Array]:
        return dict.fromkeys(("log_weights", "losses"), jnp.zeros(self.cells.shares.size))

    def __call__(self, forward: Forward, state: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        cell, rows = self.cells(forward.z, forward.y), self.cells.rows.ravel()
        losses = forward.weights * forward.loss(forward.prediction)
        total, seen = (jnp.zeros(len(rows)).at[cell].add(v) for v in (jax.lax.stop_gradient(losses), forward.weights))
        latest = jnp.where(seen > 0, total / jnp.where(seen > 0, seen, 1), state["losses"])
        log_weights = state["log_weights"] + self.step_size * (latest + self.adjustment / jnp.sqrt(rows.clip(1)))
        ratios = jax.nn.softmax(log_weights, where=rows > 0) / self.cells.shares.ravel()
        return (ratios[cell] * losses).mean(), {"log_weights": log_weights - log_weights.max(), "losses": latest}


class LogitAdjustment(Objective):
    """Adds log p(y | z) to the logits, in the loss only, so that the model need not learn what Z says of the class.

    The model then predicts as if the classes were equally common. With `keep_prior` it keeps their shares.
    """

    title: ClassVar[str] = "logit adjustment"
    cells: Cells
    offsets: Array  # (groups or bins of Z, classes)

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        target: Any,
        classes: int,
        z_labels: Labels = None,
        weights: Any = None,
        bins: int | None = None,
        keep_prior: bool = False,
    ) -> Self:
        if not classes:
            raise ValueError("logit adjustment needs classes, and the target is a quantity: try reweight")
        target = np.ravel(target)
        present, pairs = np.unique(target), np.unique(np.column_stack([target, y]), axis=0)
        if not len(pairs) == len(present) == len(np.unique(pairs[:, 1:], axis=0)):
            raise ValueError("logit adjustment aims at independence given the class, and Y is something else")
        cells = Cells.fit(z, target, z_labels, True, weights, bins)
        shares = cells.shares / cells.shares.sum(axis=1, keepdims=True) if keep_prior else cells.shares
        offsets = np.zeros((cells.z.count, classes))  # a class without training rows is left as it is
        offsets[:, present] = np.log(shares / shares.mean(axis=0, keepdims=True)).T
        return to_device(cls(cells, offsets))

    def __call__(self, forward: Forward, state: None) -> tuple[jax.Array, None]:
        offsets = self.offsets[self.cells.z(forward.z)]
        if forward.prediction.shape != offsets.shape:
            raise ValueError(f"logit adjustment needs a logit for each class, got shape {forward.prediction.shape}")
        return (forward.weights * forward.loss(forward.prediction.astype(offsets.dtype) + offsets)).mean(), state
