import json
import time

import filelock
import jax
import numpy as np
import pandas as pd
import pytest
from conftest import SHARED
from flax import nnx

from ci_measures.cli.main import main
from ci_measures.training import metrics, models, predict, step, train_and_evaluate

SMALL = {"steps": 200, "batch_size": 64, "task.name": "counterfactual", "task.holdout": 200, "task.eval_size": 200}
SMALL["checkpoint_every"] = 200
OWN_MODEL = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, *, input_shape, outputs, rngs, width):
        self.first, self.last = nnx.Linear(input_shape[0], width, rngs=rngs), nnx.Linear(width, outputs, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(width, momentum=0.9, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, inputs):
        features = nnx.relu(self.norm(self.first(inputs)))
        return {"features": features, "prediction": self.last(self.drop(features))}
"""


def flags(workdir, settings):
    return ["train", f"--workdir={workdir}", *(f"--config.{field}={value}" for field, value in settings.items())]


def summary(workdir):
    return json.loads((workdir / "summary.json").read_text())


@pytest.fixture
def refused(capsys):
    def check(arguments, message):
        assert main(arguments) == 1
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith("error: ") and message in last

    return check


@pytest.fixture
def table(rng):
    skill, protected, noise = rng.normal(size=(3, 1500))
    outcome = skill + protected + 0.5 * noise
    columns = {"skill": 1e6 + skill, "protected": protected, "town": rng.choice(["a", "é"], 1500)}
    return pd.DataFrame({**columns, "=outcome$": 100 + 10 * outcome})


def table_task(path):
    return {**SMALL, "task.name": "table", "task.path": path, "task.target": "=outcome$", "task.protected": "protected"}


@pytest.mark.parametrize("shape", [(64, 64, 1), (28, 20, 3)])
def test_the_cpu_convolution_equals_the_native_one(shape, rng):
    images, results = rng.normal(size=(37, *shape)).astype(np.float32), []
    for native in (False, True):
        model = models.ConvNet(input_shape=shape, outputs=2, rngs=nnx.Rngs(0), native=native)
        for layer in model.convolutions:
            layer.bias[...] += 0.1  # keeps the padding off the activation's kink
        results.append(nnx.jit(nnx.value_and_grad(lambda model: (model(images)["prediction"] ** 2).mean()))(model))
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-3 * np.abs(theirs).max())


@pytest.mark.plotted
def test_circe_removes_the_shortcut_on_dsprites(tmp_path, optimised):
    real = SHARED / "data/dsprites/dsprites_subset.npz"
    task = {"holdout": 1000, "eval_size": 256, "real_sprites": str(real) if real.exists() else ""}
    config = {"steps": 200, "batch_size": 64, "task": task, "regularizer": {"gamma": 30}}
    penalised = train_and_evaluate(config, tmp_path / "circe")
    compiled = step.train_steps._cached._cache_size()
    plain = train_and_evaluate({**config, "seed": 1, "steps": 100, "regularizer": {"gamma": 0}}, tmp_path / "plain")
    assert step.train_steps._cached._cache_size() == compiled
    assert penalised["ood_mse"] < 0.06 and plain["ood_mse"] > 1.5 * penalised["ood_mse"]
    if real.exists():
        assert penalised["real_ood_mse"] == pytest.approx(penalised["ood_mse"], rel=0.3)
    assert plain["test_pvalue"] < 0.01 and plain["test_effect_size"] > 2 * penalised["test_effect_size"]
    assert "renderer" in plain["data"] and (tmp_path / "plain" / "training.png").exists()


@pytest.mark.parametrize(
    "regularizer",
    [
        {"name": "plain_circe", "gamma": 1e4},
        {"name": "hscic", "gamma": 1e4},
        {"name": "gcm", "gamma": 30},
        {"name": "hsic", "gamma": 3e3},
    ],
    ids=lambda regularizer: regularizer["name"],
)
def test_each_penalty_lowers_the_vcf(regularizer, tmp_path):
    settings = {**SMALL, "optimizer.learning_rate": 0.01, **{f"regularizer.{k}": v for k, v in regularizer.items()}}
    assert main(flags(tmp_path, settings)) == 0
    result = summary(tmp_path)
    assert result["vcf"] < 8  # the best predictor's is 25
    assert result["test_mse"] < 0.7 * result["test_constant_mse"]  # the best fair predictor's is a third of it


def test_a_killed_run_resumes_to_the_same_result(tmp_path, start):
    settings = {**SMALL, "steps": 600, "checkpoint_every": 200, "tensorboard": True, "model.kwargs.hidden": "(8,)"}
    process = start("-m", "experiments.train", *flags(tmp_path / "killed", settings)[1:])
    while len(metrics.read(tmp_path / "killed")) < 9:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    process.kill()
    process.wait()
    assert not (tmp_path / "killed" / "summary.json").exists()
    for name in ("killed", "whole"):
        assert main(flags(tmp_path / name, settings)) == 0
    assert summary(tmp_path / "killed") == summary(tmp_path / "whole")
    assert metrics.read(tmp_path / "killed") == metrics.read(tmp_path / "whole")
    assert list((tmp_path / "whole" / "tensorboard").iterdir())


def test_a_tolerance_beside_a_penalty_is_refused(tmp_path, refused):
    refused(flags(tmp_path, {"regularizer.tolerance": 0.1, "regularizer.gamma": 1}), "name=constraint and no gamma")


def test_folders_are_never_overwritten(tmp_path, refused):
    settings = {**SMALL, "regularizer.name": "none"}
    (tmp_path / "notes.txt").write_text("mine")
    refused(flags(tmp_path, settings), "not a run folder")
    (tmp_path / "run").mkdir()
    with filelock.FileLock(tmp_path / "run" / ".lock"):
        refused(flags(tmp_path / "run", settings), "in use")
    assert main(flags(tmp_path / "run", settings)) == 0
    refused(flags(tmp_path / "run", {**settings, "seed": 5}), "seed is 0 there and 5 here")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(tmp_path, refused):
    refused(flags(tmp_path, {**SMALL, "regularizer.name": "none", "optimizer.learning_rate": 1e30}), "non-finite")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["0"]
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.regularizer.gama=1", "did you mean 'regularizer.gamma'"),
        ("--config.gamma=1", "regularizer.gamma"),
        ("--config.regularizer.name=cirse", "did you mean 'circe'"),
        ("--config.steps=0.5", "whole number"),
        ("--config.regularizer.gamma=nan", "must be a number"),
        ("--config.batch_size=2", "batch_size must be from 4"),
        ("--config.regularizer.layer=hiden1", "did you mean 'hidden1'"),
        ("--config.regularizer.tolerance=2", "tolerance must be from 0"),
        ("--config.optimizer.name=adma", "did you mean 'adam'"),
        ("--config.regularizer.regressor=Aditive", "did you mean 'Additive'"),
        ("--config.regularizer.name=absent.py:Mine", "absent.py: No such file"),
        ("--config.steps=None", "must not be None"),
        ("config.steps=5", "unknown argument"),
        ("--config=absent.py", "no config file"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(argument, message, tmp_path, refused):
    refused([*flags(tmp_path / "run", SMALL), argument], message)
    assert not (tmp_path / "run").exists()


def test_a_table_trains_fairly_and_predicts_new_rows(table, tmp_path, refused):
    table.to_csv(tmp_path / "data.csv", sep=";", decimal=",", index=False, encoding="cp1252")
    settings = {**table_task(tmp_path / "data.csv"), "batch_size": 256, "optimizer.learning_rate": 0.01}
    for gamma in (0, 30):
        assert main(flags(tmp_path / str(gamma), {**settings, "regularizer.gamma": gamma})) == 0
    plain, fair = summary(tmp_path / "0"), summary(tmp_path / "30")
    assert plain["test_mse"] == pytest.approx(25, rel=0.3) and fair["test_mse"] < 150
    assert plain["test_pvalue"] < 0.01 and fair["test_effect_size"] < plain["test_effect_size"]

    new = (
        table[:50]
        .drop(columns="=outcome$")
        .iloc[:, ::-1]
        .assign(skill=lambda rows: rows["skill"].mask(rows.index == 7))
    )
    new.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", str(tmp_path / "new.csv"), f"--workdir={tmp_path / '0'}", f"--output={tmp_path / 'out.csv'}"]
    refused(command, "skill has 1")
    assert main([*command, "--drop-missing"]) == 0
    predictions = pd.read_csv(tmp_path / "out.csv")["'=outcome$"]
    assert predictions.isna().tolist() == [row == 7 for row in range(50)]
    assert ((predictions - table["=outcome$"][:50]) ** 2).mean() < 50
    table[1:].to_csv(tmp_path / "data.csv", index=False)
    refused(flags(tmp_path / "0", {**settings, "regularizer.gamma": 0}), "other contents")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda t: t.assign(skill=t["skill"].mask(t.index < 2, np.inf)), {}, "skill has 2"),
        (lambda t: t.assign(id=[f"n{i}" for i in t.index]), {}, "identifiers"),
        (lambda t: t[:30], {}, "too few rows"),
        (lambda t: t.assign(**{"=outcome$": 1}), {}, "constant"),
        (lambda t: t, {"task.given": "protected"}, "two roles"),
        (lambda t: t, {"task.protected": "protectd"}, "did you mean 'protected'"),
    ],
)
def test_bad_tables_are_refused(change, settings, message, table, tmp_path, refused):
    change(table).to_csv(tmp_path / "data.csv", index=False)
    refused(flags(tmp_path / "run", {**table_task(tmp_path / "data.csv"), **settings}), message)


def test_an_outlier_and_a_constant_condition_do_not_break_training(table, tmp_path):
    table.loc[::500, ["skill", "protected"]] = 1e15
    table.assign(same=1).to_csv(tmp_path / "data.csv", index=False)
    assert (
        main(
            flags(tmp_path / "run", {**table_task(tmp_path / "data.csv"), "task.given": "same", "regularizer.gamma": 3})
        )
        == 0
    )
    assert summary(tmp_path / "run")["test_mse"] < table["=outcome$"].var()


@pytest.mark.plotted
def test_own_model_classifies_with_a_penalty_on_a_layer(table, tmp_path):
    (tmp_path / "net.py").write_text(OWN_MODEL)
    table["=outcome$"] = np.where(table["=outcome$"] > 100, "high", "low")
    table.to_parquet(tmp_path / "data.parquet")
    model = {"model.name": f"{tmp_path / 'net.py'}:Net", "model.kwargs.width": 8, "regularizer.layer": "features"}
    settings = {
        **table_task(tmp_path / "data.parquet"),
        **model,
        "task.protected": "town",
        "optimizer.learning_rate": 0.01,
    }
    assert main(flags(tmp_path / "run", {**settings, "regularizer.gamma": 3})) == 0
    assert summary(tmp_path / "run")["test_accuracy"] > 0.8 and (tmp_path / "run" / "training.png").exists()
    first, again = (predict(tmp_path / "run", tmp_path / "data.parquet") for _ in range(2))
    assert first.equals(again) and (first["=outcome$"] == table["=outcome$"]).mean() > 0.8


def test_images_in_an_npz(rng, tmp_path, refused):
    label, domain = rng.integers(0, 2, (2, 300))
    images = (rng.integers(0, 100, (300, 12, 12)) + 100 * label[:, None, None]).astype(np.uint8)
    np.savez(tmp_path / "data.npz", images=images, label=label, domain=domain, bad=np.array([{}] * 300))
    task = {"task.name": "arrays", "task.path": tmp_path / "data.npz", "task.inputs": "images", "task.target": "label"}
    settings = {**SMALL, **task, "steps": 40, "regularizer.gamma": 1}
    refused(flags(tmp_path / "run", {**settings, "task.protected": "bad"}), "pickled")
    assert main(flags(tmp_path / "run", {**settings, "task.protected": "domain"})) == 0
    assert (predict(tmp_path / "run", tmp_path / "data.npz")["label"] == label).mean() > 0.95
