"""Models trained under the constraint, in a user's own loop and by the trainer."""

import functools
import json

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from conftest import ROOT

import ci_measures as cim
from ci_measures.cli.main import main
from ci_measures.training import metrics, predict, train_and_evaluate
from experiments.constraint import four_classes, spread_only

STEPS = 1000


@functools.cache
def shortcut(tolerance=0.0):
    """Inputs of a noisy cue and of Z. The best fair weights are (1/2, 0), and the best of all (1/6, 2/3)."""
    y, a, b = np.random.default_rng(0).normal(size=(3, 20_000, 1)).astype(np.float32)
    z = y + 0.5 * b
    return cim.CirceConstraint.fit(z=z, y=y, tolerance=tolerance), np.hstack([y + a, z]), z, y


@functools.partial(jax.jit, static_argnames="size")
def linear_weights(constraint, inputs, z, y, loss_scale, size):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS))

    def step(carry, rows):
        def loss(weights):
            term, state = constraint(inputs[rows] @ weights, carry[2], z=z[rows], y=y[rows])
            return loss_scale * ((inputs[rows] @ weights - y[rows]) ** 2).mean() + term, state

        gradient, state = jax.grad(loss, has_aux=True)(carry[0])
        with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power
            updates, moments = optimizer.update(gradient, carry[1])
        return (carry[0] + updates, moments, state), None

    weights, batches = jax.numpy.zeros((2, 1)), jax.random.randint(jax.random.key(0), (STEPS, size), 0, len(y))
    return jax.lax.scan(step, (weights, optimizer.init(weights), constraint.init(y)), batches)[0][0][:, 0]


@pytest.mark.parametrize(("loss_scale", "size"), [(1.0, 256), (0.1, 256), (1000.0, 256), (1.0, 16)])
def test_the_best_fair_model_is_found_at_any_scale_of_loss(loss_scale, size, request):
    if size == 256:  # the program that six cases share
        request.getfixturevalue("optimised")
    np.testing.assert_allclose(linear_weights(*shortcut(), loss_scale, size), [0.5, 0], atol=0.06)


@pytest.mark.parametrize(("tolerance", "expected"), [(0.2, 0.2), (0.5, 0.5), (0.98, 0.894)])
def test_the_tolerance_is_the_partial_correlation_that_is_left(tolerance, expected, optimised):
    cue, on_z = linear_weights(*shortcut(tolerance), 1.0, 256)
    assert 0.5 * on_z / np.hypot(cue, 0.5 * on_z) == pytest.approx(expected, abs=0.06)


def test_held_out_rows_remove_the_shortcut_that_memorised_rows_hide(rng, standard_promotion):
    def draw(rows, agreement):
        y = rng.integers(2, size=rows)
        z = np.where(rng.random(rows) < agreement, y, 1 - y)
        return (
            rng.normal(size=(rows, 300)) + np.pad(np.column_stack([2 * y - 1, 3 * z - 1.5]), ((0, 0), (0, 298))),
            z,
            y,
        )

    seen, unseen, (inputs, z, y) = draw(2000, 0.95), draw(1000, 0.95), draw(8000, 0.5)
    constraint, optimizer = cim.CirceConstraint.fit(z=seen[1], y=seen[2]), optax.adamw(0.01, weight_decay=0.5)

    @jax.jit
    def step(weights, moments, state, batch, held_out):
        def loss(weights):
            logits = batch[0] @ weights
            others = held_out and (jax.nn.sigmoid(held_out[0] @ weights), *held_out[1:])
            term, after = constraint(jax.nn.sigmoid(logits), state, z=batch[1], y=batch[2], held_out=others)
            return optax.sigmoid_binary_cross_entropy(logits, batch[2]).mean() + term, after

        gradient, state = jax.grad(loss, has_aux=True)(weights)
        updates, moments = optimizer.update(gradient, moments, weights)
        return weights + updates, moments, state

    gaps = []
    for held_out in (None, unseen):
        weights = np.zeros(300, np.float32)
        carry = weights, optimizer.init(weights), constraint.init(y)
        for rows in rng.integers(2000, size=(400, 256)):
            carry = step(*carry, [part[rows] for part in seen], held_out)
        rates = pd.Series(inputs @ np.asarray(carry[0]) > 0).groupby([z, y]).mean()
        gaps.append((rates[1] - rates[0]).mean())
    assert gaps[0] > 0.2 and abs(gaps[1]) < 0.6 * gaps[0]


def train_on(table, workdir, protected, task=(), **config):
    workdir.mkdir(exist_ok=True)
    table.to_csv(workdir / "table.csv", index=False)
    roles = {"name": "table", "path": str(workdir / "table.csv"), "target": "label", "protected": protected}
    config = {"task": roles | dict(task), "checkpoint_every": 500, **config}
    return train_and_evaluate(config, workdir / "run", progress=False)


def with_and_without(table, tmp_path, protected, task=(), **config):
    return [
        train_on(table, tmp_path / n, protected, task, regularizer={"name": n}, **config) for n in ("circe", "none")
    ]


def test_classes_with_two_protected_columns(tmp_path, rng):
    table = four_classes(rng, 6000)
    fair, plain = with_and_without(table, tmp_path, "group,sex", {"use_protected": False})
    assert fair["test_effect_size"] < 0.3 * plain["test_effect_size"] and fair["test_accuracy"] > 0.45
    assert (fair["method"], fair["gamma"]) == ("CIRCE constraint", None)
    assert "P(label=A)" in fair["ci_test"]["x"] and "depends on group, sex, given label" in plain["finding"]
    assert metrics.read(tmp_path / "circe" / "run")[-1]["dependence"] < 0.2
    predicted = predict(tmp_path / "circe" / "run", tmp_path / "circe" / "table.csv")
    assert (predicted["label"] == table["label"]).mean() == pytest.approx(fair["test_accuracy"], abs=0.04)


def test_a_shortcut_in_the_spread_alone(tmp_path, rng):
    fair, plain = with_and_without(spread_only(rng), tmp_path, "site", {"use_protected": False})
    assert fair["test_effect_size"] < 0.3 * plain["test_effect_size"]
    assert fair["test_mse"] < 0.5 * fair["test_constant_mse"]


def test_it_holds_on_new_rows_when_the_model_could_memorise(tmp_path, rng):
    label, z = rng.normal(size=(2, 2400))
    columns = rng.normal(size=(2400, 20))
    columns[:, 0], columns[:, 1:3] = label + z + 0.3 * columns[:, 0], label[:, None] + 1.3 * columns[:, 1:3]
    table = pd.DataFrame(columns).add_prefix("x").assign(label=label, z=label + z)
    task = {"test_fraction": 0.5, "use_protected": False}
    curbed = train_on(table, tmp_path / "curbed", "z", task)
    free = train_on(table, tmp_path / "free", "z", task, optimizer={"adaptive_decay": False})
    assert max(curbed["test_effect_size"], free["test_effect_size"]) < 0.17
    assert curbed["test_mse"] < 0.95 * free["test_mse"]


def test_the_summary_owns_up(tmp_path, rng, capsys):
    outcome, noise, other = rng.normal(size=(3, 400))
    pd.DataFrame({"noise": noise, "$twin$": outcome + 0.1 * other, "out": 5 * outcome}).to_csv(tmp_path / "t.csv")
    task = {"name": "table", "path": tmp_path / "t.csv", "target": "out", "protected": "$twin$", "inputs": "noise"}
    flags = "--config.steps=100", *(f"--config.task.{k}={v}" for k, v in task.items())
    assert main(["train", f"--workdir={tmp_path / 'run'}", *flags]) == 0
    printed, summary = capsys.readouterr().out, json.loads((tmp_path / "run" / "summary.json").read_text())
    test_rows = np.random.default_rng(0).permutation(400)[:80]
    assert summary["test_constant_mse"] == pytest.approx((5 * outcome[test_rows]).var(), rel=1e-4)
    for text in ("best constant", "no better than a constant", "$twin$ alone nearly gives out away", "margin of 0.1"):
        assert text in printed


def test_a_penalty_that_fits_its_own_noise_is_reported(tmp_path, rng):
    table = pd.DataFrame(rng.normal(size=(120, 40))).add_prefix("x").assign(label=rng.normal(size=120))
    summary = train_on(table, tmp_path, "x0", steps=200, regularizer={"gamma": 100})
    assert summary["method"] == "normalised CIRCE"
    assert any("well below zero" in warning for warning in summary["warnings"])


def test_the_tint_is_ignored_on_fashion_mnist(tmp_path, shared, optimised):
    common = f"--config={ROOT}/configs/fashion.py", f"--config.task.path={shared('data/fashion_mnist')}"
    accuracy = {}
    for name in ("circe", "none"):
        flags = f"--workdir={tmp_path / name}", f"--config.regularizer.name={name}", "--config.steps=800"
        assert main(["train", *common, *flags]) == 0
        accuracy[name] = json.loads((tmp_path / name / "summary.json").read_text())["ood_accuracy"]
    assert accuracy["circe"] > max(0.72, accuracy["none"] + 0.08)
