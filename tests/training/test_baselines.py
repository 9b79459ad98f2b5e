"""Reweighting, group DRO, logit adjustment and last layer retraining."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from ci_measures.penalties.cells import Cells
from ci_measures.runs import regularizer, training_run
from ci_measures.training import Batch, make_task, train


def fitted(name, task, **kwargs):
    return regularizer.fit(training_run.checked({"regularizer": {"name": name, "kwargs": kwargs}}).regularizer, task)


def shortcut_weight(name, task):
    """The weight of the second input, which is Z, over that of the first."""
    model = nnx.Linear(2, task.outputs, rngs=nnx.Rngs(0))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 600))
    kernel = np.array(train(task, model, fitted(name, task), optimizer, steps=600, log_every=600).model.kernel[...])
    cue, shortcut = kernel[:, -1] - (kernel[:, 0] if task.classes else 0)
    return shortcut / cue


@pytest.fixture(scope="module")
def classes():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=8000)
    z = np.where(rng.random(8000) < 0.9, y, 1 - y)
    return make_task(Batch(np.column_stack([2 * y - 1 + rng.normal(size=8000), 2 * z - 1]), y, z, y))


@pytest.fixture(scope="module")
def quantities():
    y, cue, noise = np.random.default_rng(0).normal(size=(3, 20_000))
    z = y + 1.5 * noise
    return make_task(Batch(np.column_stack([y + cue, z]), y, z, y))


@pytest.mark.parametrize("name", ["reweight", "group_dro", "logit_adjustment", "last_layer"])
def test_a_baseline_drops_the_shortcut(name, classes):
    assert abs(shortcut_weight(name, classes)) < 0.15  # the Bayes rule's is log 9 / 2 = 1.1


@pytest.mark.parametrize("name", ["reweight", "last_layer"])
def test_numbers_are_binned(name, quantities):
    assert abs(shortcut_weight(name, quantities)) < 0.15  # least squares gives 1 / 1.5² = 0.44


def test_the_ratios_make_weighted_rows_independent(rng):
    y, site = rng.integers(3, size=(2, 30_000))
    z = np.column_stack([np.where(rng.random(30_000) < 0.5, y, site), np.exp(3 * (y / 2 + rng.normal(size=30_000)))])
    weights = 1 + 4 * (z[:, 0] == y)
    cells = Cells.fit(z, y, [True, False], True, weights)
    with_ratios = weights * cells.ratios[cells(z, y)]
    assert np.average(cells.ratios[cells(z, y)], weights=weights) == pytest.approx(1)
    for event in (z[:, 0] == 0, z[:, 1] > 4):
        assert np.ptp([np.average(event[y == c], weights=with_ratios[y == c]) for c in range(3)]) < 0.03
    assert (np.asarray(jax.jit(Cells.__call__)(cells, z, y)) == cells(z, y)).mean() > 0.999


def test_group_dro_evens_out_the_cells_losses(rng):
    """With a constant for a model, the mean loss is least at the cells' mean, and the worst at their midpoint."""
    cell = rng.choice(3, 2000)
    target = np.array([0.0, 1.0, 4.0])[cell]
    task = make_task(Batch(np.zeros(2000), target, np.zeros(2000), cell))
    trained = train(task, nnx.Linear(1, 1, rngs=nnx.Rngs(0)), fitted("group_dro", task), optax.sgd(0.1), steps=500)
    assert trained.model.bias[0] == pytest.approx(2, abs=0.1)


def test_logit_adjustment_may_keep_the_classes_shares(rng):
    y = (rng.random(4000) < 0.2).astype(int)
    task = make_task(Batch(y, y, rng.integers(2, size=4000), y))
    np.testing.assert_allclose(np.diff(fitted("logit_adjustment", task).offsets), np.log(0.25), atol=0.2)
    np.testing.assert_allclose(np.diff(fitted("logit_adjustment", task, keep_prior=True).offsets), 0, atol=0.2)


def test_a_baseline_is_refused_where_it_has_no_meaning(classes, quantities):
    rows = classes.fit_rows
    for name, task, message in (
        ("logit_adjustment", quantities, "needs classes"),
        ("logit_adjustment", make_task(rows._replace(y=rows.inputs[:, 0])), "Y is something else"),
        ("reweight", make_task(rows._replace(y=None)), "Y is constant or absent"),
        ("last_layer", dataclasses.replace(quantities, loss=optax.huber_loss), "a loss of its own"),
    ):
        with pytest.raises(ValueError, match=message):
            fitted(name, task)
    squashed = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.tanh)
    with pytest.raises(ValueError, match=r"output of an nnx\.Linear"):
        fitted("last_layer", classes).finish(squashed, classes)
    with pytest.raises(ValueError, match="has no gamma"):
        training_run.checked({"regularizer": {"name": "reweight", "gamma": 1.0}})
