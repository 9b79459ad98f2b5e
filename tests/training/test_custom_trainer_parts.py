"""The trainer with a user's own parts."""

import json
import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import ci_measures as cim
from ci_measures.cli import config_flags
from ci_measures.cli.main import main
from ci_measures.data.tasks import stream
from ci_measures.runs import regularizer as regularizers
from ci_measures.runs.training_run import checked
from ci_measures.training import Batch, Stream, default_config, make_task, predict, train, train_and_evaluate
from ci_measures.training.adaptive_decay import shrunk
from ci_measures.training.description import describe

IDEA = """
import jax.numpy as jnp, numpy as np, optax
import ci_measures as cim
from ci_measures.training import Batch, make_task

def rows(seed, offset=0.0):
    y, a, b = np.random.default_rng(seed).normal(size=(3, 400))
    return Batch(np.column_stack([y + a, y + b]), offset + y + np.abs(a), y + b, y)

def named(seed):
    return make_task(rows(seed), scored={"far": rows(1, 100.0)}, metrics={"top": lambda p, batch: batch.target.max()})

class Moment(cim.Penalty):
    order: int = 2
    def __call__(self, features, *, z, y):
        return sum(jnp.mean(features * (z - y) ** power) ** 2 for power in range(1, self.order, 2))

def broken(features, *, z, y):
    raise ValueError("my own mistake")

def per_row(features, *, z, y):
    return features[:, 0]

def pinball(prediction, target):
    return jnp.maximum(0.9 * (target - prediction), 0.1 * (prediction - target))

def heavy_ball(learning_rate, momentum):
    return optax.sgd(learning_rate, momentum)

class Flat(cim.kernels.Kernel):
    bandwidth: float
    def gram(self, a, b):
        return 1 + a @ b.T / self.bandwidth
"""
OWN_TASK = ["--config.task.name=idea.py:rows", "--config.model.kwargs.hidden=()", "--config.steps=200"]


@pytest.fixture(autouse=True)
def idea(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "idea.py").write_text(IDEA)
    return tmp_path / "idea.py"


def summary(workdir):
    with open(f"{workdir}/summary.json") as file:
        return json.load(file)


def rows(count=300):
    y, a, b = np.random.default_rng(0).normal(size=(3, count))
    return Batch(np.column_stack([y + a, y + b]), y, y + b, y)


def linear(outputs=1):
    return nnx.Linear(2, outputs, rngs=nnx.Rngs(0))


def test_a_sweep_of_ones_own_parts_runs_in_workers_and_notices_an_edit(idea, capsys):
    command = ["sweep", *OWN_TASK, "--config.task.name=idea.py:named", "--config.regularizer.name=idea.py:Moment"]
    command += ["--config.optimizer.name=idea.py:heavy_ball", "--config.optimizer.kwargs.momentum=0.5"]
    command += ["--config.optimizer.learning_rate=0.02", "--config.regularizer.kwargs.order=3"]
    command += ["--sweep.regularizer.gamma=0,20", "--workers=2"]
    assert main(command) == 0
    table = pd.read_csv("runs/sweep/results.csv")
    assert table["method"].tolist() == ["Moment"] * 2 and (table["far_top"] > 100).all()
    assert table["test_effect_size"][1] < 0.5 * table["test_effect_size"][0]
    assert "has changed" not in capsys.readouterr().out
    idea.write_text(IDEA + "# edited")
    assert main(command) == 0 and "has changed since 2 of these runs" in capsys.readouterr().out
    with open(f"runs/sweep/{table['run'][0]}/config.json") as file:
        again = train_and_evaluate(json.load(file), f"runs/sweep/{table['run'][0]}")
    assert "idea.py has changed" in again["warnings"][-1]


def test_ones_own_loss_is_minimised_and_the_run_predicts():
    settings = ["--config.task.loss=idea.py:pinball", "--config.regularizer.name=none", "--config.optimizer.name=adam"]
    assert main(["train", *OWN_TASK, *settings, "--config.optimizer.learning_rate=0.1", "--workdir=run"]) == 0
    y, a, b = np.random.default_rng(5).normal(size=(3, 2000))
    np.savez("new.npz", inputs=np.column_stack([y + a, y + b]))
    assert (predict("run", "new.npz")["prediction"] > y + np.abs(a)).mean() == pytest.approx(0.9, abs=0.04)
    assert 0 < summary("run")["test_loss"] < 0.3


def test_an_error_in_ones_own_code_keeps_its_traceback(capsys):
    assert main(["train", *OWN_TASK, "--config.regularizer.name=idea.py:broken", "--workdir=run"]) == 1
    assert 'raise ValueError("my own mistake")' in capsys.readouterr().err
    assert main(["train", *OWN_TASK, "--config.regularizer.name=idea.py:per_row", "--workdir=run"]) == 1
    errors = capsys.readouterr().err
    assert "must return one number" in errors and "step.py" not in errors


@pytest.mark.parametrize(
    ("section", "method"),
    [
        ({"regressor": "LeaveOneOut"}, "CIRCE constraint"),
        ({"name": "normalized_circe"}, "normalised CIRCE"),
        ({"gamma": 1, "kernel_z": "idea.py:Flat", "bandwidth_z": 2.0}, "normalised CIRCE"),
        ({"name": "plain_circe", "kernel_z": "Laplace"}, "plain CIRCE"),
        ({"name": "plain_circe", "biased": True, "centered": False}, "plain CIRCE (biased, uncentred)"),
        ({"name": "idea.py:broken"}, "broken"),
    ],
)
def test_the_summary_names_what_runs(section, method):
    task = make_task(rows(100))
    fitted = regularizers.fit(checked({"regularizer": section}).regularizer, task)
    run = describe(fitted, None, task)
    assert run["method"] == method
    if "kernel_z" in section:
        assert section["kernel_z"].rpartition(":")[2] in repr(fitted)
    if method != "CIRCE constraint":
        assert run["gamma_unit"] == pytest.approx(task.fit_rows.target.var() if "normalised" in method else 1)


def test_a_setting_that_has_no_effect_is_named(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ci_measures"), "propagate", True)
    section = checked({"regularizer": {"name": "idea.py:Moment", "ridge": 0.1}}).regularizer
    regularizers.fit(section, make_task(rows()))
    assert "regularizer.ridge has no effect" in caplog.text


def test_flags_keep_their_spellings():
    config = config_flags.load_config(None, {"regularizer.gamma": 1, "model.kwargs.depth": 1})[0]
    options = config_flags.common("runs")
    arguments = ["--config.steps", "1e3", "--config.tensorboard", "--config.task.target=a,b", "--workdir", "here"]
    arguments += ["--config.task.drop=['c,d']", "--config.model.kwargs.depth=(1, 2)", "--config.task.path=7"]
    arguments += ["--config.task.kwargs.norm=false", "--config.regularizer.ridge=None", "--config.seed=1"]
    changes = config_flags.changes(config, config_flags.parse(options, [*arguments, "--config.seed=2"], ""))
    assert options.workdir == "here"
    assert changes == {
        "steps": 1000,
        "tensorboard": True,
        "task.target": ("a", "b"),
        "task.drop": ("c,d",),
        "model.kwargs.depth": (1, 2),
        "task.path": "7",
        "task.kwargs.norm": False,
        "regularizer.ridge": None,
        "seed": 2,
    }
    assert config_flags.changes(default_config(), []) == {}


def numbered(count, augment=None):
    """The first input is the row's number."""
    data = rows(count)
    return Stream(
        range(count), lambda i: Batch([float(i), data.inputs[i, 0]], data.y[i], data.z[i], data.y[i]), augment
    )


def test_a_stream_keeps_its_sets_apart_and_augments_training_alone():
    task = make_task(numbered(200, lambda example, rng: example._replace(z=rng.uniform(10, 11))))
    held = [set(batch.inputs[:][:, 0]) for batch in task.splits.values()]
    epochs = [list(stream.batches(task.source, 0, 35, slice(start, start + 4))) for start in (0, 4, 8)]
    seen = [
        {i: z for batch in epoch for i, z in zip(batch.inputs[:, 0], batch.z[:, 0], strict=True)} for epoch in epochs
    ]
    assert sorted(map(len, held)) == [20, 40] and all(len(epoch) == 140 for epoch in seen)
    assert set().union(*held, seen[0]) == set(range(200)) and seen[0].keys() == seen[1].keys() == seen[2].keys()
    assert list(seen[0]) != list(seen[1]) and all(10 < z != seen[1][i] for i, z in seen[0].items())
    assert all(batch.z.max() < 10 <= task.fit_rows.z.min() for batch in task.splits.values())


def test_a_stream_resumes_exactly():
    data = rows()
    source = Stream(range(300), data.take, lambda example, rng: example._replace(inputs=example.inputs + rng.normal()))
    task, optimizer = make_task(source), optax.adam(0.01)
    constraint = cim.CirceConstraint.fit(z=task.fit_rows.z, y=task.fit_rows.y)
    settings = {"steps": 20, "batch_size": 32, "log_every": 5, "checkpoint_every": 10, "workdir": "run"}
    whole = train(task, linear(), constraint, optimizer, **settings)
    shutil.rmtree("run/checkpoints/20")
    resumed = train(task, nnx.Linear(2, 1, rngs=nnx.Rngs(7)), constraint, optimizer, **settings)
    assert resumed.curves == whole.curves and np.array_equal(resumed.predict(data.inputs), whole.predict(data.inputs))
    assert resumed.evaluate()["test_mse"] > 0
    with pytest.raises(ValueError, match="batch_size is 32 there"):
        train(task, linear(), constraint, optimizer, **settings | {"batch_size": 16})


def test_extra_decay_spares_frozen_weights():
    frozen, free = shrunk([jnp.ones((2, 2))] * 2, [jnp.zeros((2, 2)), jnp.eye(2)], 0.25)
    assert (frozen == 1).all() and (free == 0.75).all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rows()._replace(y=np.r_[np.nan, np.zeros(299)]), {}, "y has 1 missing"),
        (rows()._replace(z=np.zeros(5)), {}, "different lengths"),
        (rows()._replace(z=np.array(["a"] * 300)), {}, "z must be one array of numbers"),
        (rows()._replace(target=np.arange(300) % 3 + 1), {}, "give classes=0"),
        (rows()._replace(target=np.arange(300) % 3), {"classes": 2}, "classes from 0 to 1"),
        (rows(), {"scored": {"ood": rows()._replace(inputs=np.zeros((300, 3)))}}, r"shape \(3,\) in ood"),
        (rows(), {"metrics": {"mse": len}}, "summary's own"),
        (
            Stream(range(300), lambda i: Batch(i, i % 2, i, None), lambda row, _: row._replace(target=row.target / 2)),
            {},
            "give classes=0",
        ),
        (rows(40), {}, "too few rows"),
        (lambda key, size: rows(size), {}, "must draw with its key"),
        (pd.DataFrame({"a": [1]}), {}, "must be a Batch"),
    ],
)
def test_bad_tasks_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        make_task(data, **options)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"model": linear(2)}, "predicts 2 columns"),
        ({"regularizer": cim.Circe}, "fitted"),
        ({"optimizer": optax.adam}, "Optax optimiser"),
        ({"task": make_task(rows(), loss=lambda prediction, target: prediction[:, 0] - target)}, "the loss gave shape"),
    ],
)
def test_bad_parts_are_refused(parts, message):
    usual = {"task": make_task(rows()), "model": linear(), "regularizer": None, "optimizer": optax.sgd(0.1)}
    with pytest.raises(ValueError, match=message), jax.numpy_rank_promotion("allow"):
        train(**usual | parts, steps=1)
