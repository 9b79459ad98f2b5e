"""Fits the trainer's MLP under the constraint."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ci_measures.core import checks
from ci_measures.core.arrays import on_host, to_host
from ci_measures.data.tasks.origin import Origin
from ci_measures.data.tasks.task import MIN_SPLIT_ROWS, SHARES
from ci_measures.integrations.sklearn.problem import Problem, Unseen
from ci_measures.training import Batch, make_task, optimizers, train
from ci_measures.training.models import Mlp

STEPS = 1000
_DEFAULTS = {"hidden": (64, 64), "batch_size": 256, "weight_decay": optimizers.WEIGHT_DECAY}  # the trainer's


class Network(NamedTuple):
    encoder: Any
    model: Any  # in float64 on the host, so that a row's score depends on neither the device nor the other rows

    def scores(self, inputs: np.ndarray) -> np.ndarray:
        """Return the prediction as a column, or a logit for each class."""
        with on_host():
            return np.array(self.model(self.encoder.transform(inputs))["prediction"])


def _split(problem: Problem, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on, and those to hold out."""
    rows = len(problem.target)
    order = np.random.default_rng(seed).permutation(rows)
    if problem.z is None:  # nothing is held out. A tiny table is repeated until it has the rows that `make_task` needs
        everything = np.tile(order, -(-MIN_SPLIT_ROWS // rows))
        return everything, everything
    folds = problem.folds(round(1 / SHARES["validation"]), seed)[order]
    is_held_out = folds <= np.sort(folds)[MIN_SPLIT_ROWS - 1]
    return order[~is_held_out], order[is_held_out]


def _class_weighted_loss(class_weights: np.ndarray) -> Any:
    def loss(logits: Any, target: Any) -> Any:
        weights = jnp.asarray(class_weights, logits.dtype)[target]
        return weights * optax.softmax_cross_entropy_with_integer_labels(logits, target)

    return None if (class_weights == 1).all() else loss


def fit(
    problem: Problem, steps: int, learning_rate: float | None, seed: int, options: Mapping[str, Any]
) -> tuple[Network, Unseen]:
    """Return the trained network, and its scores for the held-out rows."""
    for name in options:
        checks.one_of("key of model_params", name, _DEFAULTS)
    settings: dict[str, Any] = {**_DEFAULTS, **options}
    encoder, (seen, unseen) = problem.encoder(), _split(problem, seed)
    z = np.zeros(len(problem.target)) if problem.z is None else problem.z
    data = Batch(encoder.transform(problem.inputs), problem.target, z, problem.target)
    task = make_task(
        data.take(seen),
        validation=data.take(unseen),
        test=data.take(unseen),
        weights=problem.weights[seen] if np.ptp(problem.weights) else None,
        loss=_class_weighted_loss(problem.class_weights),
        classes=problem.classes,
        z_labels=problem.z_labels or False,
        y_labels=bool(problem.classes),
    )
    if np.ptp(problem.weights):
        origins = {**task.origins, "validation": Origin(unseen, weights=problem.weights[unseen])}
        task = dataclasses.replace(task, origins=origins)
    model = Mlp(input_shape=task.input_shape, outputs=task.outputs, rngs=nnx.Rngs(seed), hidden=settings["hidden"])
    schedule = optimizers.Schedule.over(steps, learning_rate or optimizers.LEARNING_RATE)
    optimizer = optimizers.AdamW(schedule, np.float32(settings["weight_decay"]))
    run = {"steps": steps, "batch_size": settings["batch_size"], "seed": seed}
    network = Network(encoder, to_host(train(task, model, problem.constraint(len(seen)), optimizer, **run).model))
    return network, Unseen(unseen, network.scores(problem.inputs[unseen]))
