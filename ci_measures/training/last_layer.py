"""The baseline that trains as usual, and then refits the last layer on reweighted rows."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from flax import nnx

from ci_measures.core.arrays import sample_indices
from ci_measures.data.tasks.task import Task
from ci_measures.datasets.batch import Batch, Rows
from ci_measures.penalties import Forward, Objective
from ci_measures.penalties.base import Labels
from ci_measures.penalties.cells import Cells
from ci_measures.training.models import predictor

_RIDGES = 10.0 ** np.arange(0, -6, -1)  # for standardised features and a mean loss
_FOLDS = 3
_ITERATIONS = 200
_MOST_ROWS = 10_000  # of each set: a linear layer gains little from more
_TRIAL_ROWS = 4  # enough to tell whether a prediction is constant


def _with_layer(model: nnx.Module, path: tuple[Any, ...], kernel: np.ndarray, bias: np.ndarray) -> nnx.Module:
    """Return a copy of the model in which the linear layer at `path` has this kernel and bias."""
    copy = nnx.clone(model)
    layer = dict(nnx.iter_graph(copy))[path]
    layer.kernel, layer.bias = nnx.Param(jnp.asarray(kernel, float)), nnx.Param(jnp.asarray(bias, float))
    layer.out_features = len(bias)
    return copy


def _last_layer(model: nnx.Module, inputs: Any, outputs: int) -> tuple[tuple[Any, ...], Any]:
    """Return the output layer's path, and the layer. It is the one whose constant output becomes the prediction."""
    marker = np.arange(outputs) - 7.5  # any values that a model would not predict by chance
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Linear) and node.use_bias and node.out_features == outputs:
            constant = _with_layer(model, path, np.zeros(node.kernel.shape), marker)
            if np.allclose(predictor(constant)(inputs), marker):
                return path, node
    raise ValueError("last_layer needs a model whose prediction is the output of an nnx.Linear with a bias")


def _loss(outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, are_logits: bool) -> tuple[float, np.ndarray]:
    """Return the weighted cross-entropy or half the squared error, and its gradient in the outputs."""
    if not are_logits:
        return (weights * (outputs - targets) ** 2).sum() / 2, weights * (outputs - targets)
    logs = scipy.special.log_softmax(outputs, axis=1)
    return -(weights * targets * logs).sum(), weights * (np.exp(logs) - targets)


def _ridge_path(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, are_logits: bool, ridges: Any
) -> list[Any]:
    """Return the coefficients at each ridge in turn. The design's last column is an unpenalised constant."""
    found = [np.zeros((design.shape[1], targets.shape[1]))]

    def objective(flat: np.ndarray, ridge: float) -> tuple[float, np.ndarray]:
        coefficients = flat.reshape(found[0].shape)
        value, slopes = _loss(design @ coefficients, targets, weights / weights.sum(), are_logits)
        gradient = design.T @ slopes
        gradient[:-1] += ridge * coefficients[:-1]
        return value + ridge * (coefficients[:-1] ** 2).sum() / 2, gradient.ravel()

    for ridge in ridges:
        result = scipy.optimize.minimize(
            objective, found[-1].ravel(), (ridge,), "L-BFGS-B", jac=True, options={"maxiter": _ITERATIONS}
        )
        found.append(result.x.reshape(found[0].shape))
    return found[1:]


def refit(features: np.ndarray, targets: np.ndarray, weights: np.ndarray, are_logits: bool) -> tuple[Any, Any]:
    """Return the kernel and bias of a weighted logistic or linear regression, with a cross-validated ridge."""
    centre, scale = features.mean(axis=0), features.std(axis=0)
    scale = np.where(scale > 1e-6 * scale.max(), scale, np.inf)  # a dead unit gets no weight
    design, weights = np.column_stack([(features - centre) / scale, np.ones(len(features))]), weights[:, None]
    # Rows are dealt out in the order of their weights, so that each fold has its share of a rare cell.
    folds, errors = np.argsort(np.argsort(weights[:, 0], kind="stable")) % _FOLDS, np.zeros(len(_RIDGES))
    for out in (folds == fold for fold in range(_FOLDS)):
        path = _ridge_path(design[~out], targets[~out], weights[~out], are_logits, _RIDGES)
        errors += [_loss(design[out] @ found, targets[out], weights[out], are_logits)[0] for found in path]
    best = _ridge_path(design, targets, weights, are_logits, _RIDGES[: errors.argmin() + 1])[-1]
    kernel = best[:-1] / scale[:, None]
    return kernel, best[-1] - centre @ kernel


def _rows(task: Task) -> tuple[Batch, np.ndarray]:
    """Return the validation rows whose Z is known, and the training rows if they are in memory, with their weights."""
    sets = {"validation": task.splits["validation"]} | (
        {"train": task.source.rows} if isinstance(task.source, Rows) else {}
    )
    parts = []
    for name, rows in sets.items():
        weights = task.weights(name)
        weights = np.ones(len(rows.z)) if weights is None else weights / weights.mean()
        rows = rows._replace(inputs=rows.inputs[:])  # reads a stream's lazy inputs
        usable = np.flatnonzero(~np.isnan(rows.z).any(axis=1) & (weights > 0))
        kept = usable[sample_indices(len(usable), _MOST_ROWS)]
        parts.append((rows.take(kept), weights[kept]))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


class LastLayer(Objective):
    """Deep feature reweighting (Kirichenko et al., arXiv:2204.02937), with rows weighted as by `Reweight`.

    The paper refits on held-out rows, since the model may have memorised its own. If those follow the training
    distribution, they hold few rows of a rare cell. So this refits on the training rows too.
    """

    title: ClassVar[str] = "last layer retraining"
    bins: int | None = eqx.field(static=True, default=None)

    @classmethod
    def fit(
        cls,
        *,
        z: Any,
        y: Any,
        z_labels: Labels = None,
        y_labels: Labels = None,
        loss: Any = None,
        bins: int | None = None,
    ) -> Self:
        if loss is not None:
            raise ValueError("last_layer refits by squared error or cross-entropy, and the task has a loss of its own")
        Cells.fit(z, y, z_labels, y_labels, bins=bins)  # so that its errors come before training, not after
        return cls(bins)

    def __call__(self, forward: Forward, state: None) -> tuple[jax.Array, None]:
        return (forward.weights * forward.loss(forward.prediction)).mean(), state

    def finish(self, model: nnx.Module, task: Task) -> None:
        rows, weights = _rows(task)
        path, layer = _last_layer(model, rows.inputs[:_TRIAL_ROWS], task.outputs)
        width, dtype = layer.in_features, layer.kernel.dtype
        features = predictor(_with_layer(model, path, np.eye(width), np.zeros(width)))(rows.inputs)
        cells = Cells.fit(rows.z, rows.y, task.z_labels, task.y_labels, weights, self.bins)
        targets = (rows.target == np.arange(task.classes) if task.classes else rows.target).astype(float)
        kernel, bias = refit(features, targets, weights * cells.ratios[cells(rows.z, rows.y)], bool(task.classes))
        layer.kernel[...], layer.bias[...] = jnp.asarray(kernel, dtype), jnp.asarray(bias, dtype)
