"""Losses that see the whole batch, row weights, callbacks, and starting from another run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import ci_measures as cim
from ci_measures.runs import training_run, warm_start
from ci_measures.training import Batch, make_task, train, train_and_evaluate
from ci_measures.training.folder import Folder

SGD = optax.sgd(0.1)


def linear(inputs=1, outputs=1):
    return nnx.Linear(inputs, outputs, rngs=nnx.Rngs(0))


@pytest.fixture
def two_slopes(rng):
    """The target is x in group 0, and 3x in group 1."""
    x, z = rng.normal(size=600), np.arange(600) % 2
    return Batch(x, x * (1 + 2 * z), z, x)


class CountsSteps(cim.Objective):
    """Learns from group 1 alone, and adds the number of earlier steps to its value."""

    def init(self, model):
        return {"steps": jnp.zeros(())}

    def __call__(self, forward, state):
        kept = forward.weights * forward.z[:, 0].astype(float)
        return (kept * forward.loss(forward.prediction)).mean() + state["steps"], {"steps": state["steps"] + 1}

    def finish(self, model, task):
        model.bias[...] += 100


def test_an_objective_sees_z_and_resumes_with_its_state(two_slopes, tmp_path):
    class Killed(Exception):
        pass

    def kill(line):
        raise Killed

    task, lines = make_task(two_slopes), []
    settings = {"steps": 100, "log_every": 50, "checkpoint_every": 50, "workdir": tmp_path}
    with pytest.raises(Killed):
        train(task, linear(), CountsSteps(), SGD, callback=kill, **settings)
    for _ in range(2):  # a finished run is not finished again
        trained = train(task, linear(), CountsSteps(), SGD, callback=lines.append, **settings)
        assert trained.model.kernel[0, 0] == pytest.approx(3, abs=0.01)
        assert trained.model.bias[0] == pytest.approx(100, abs=0.01)
    assert lines == trained.curves[1:] and lines[0]["loss"] == pytest.approx(74.5, abs=0.01)
    assert trained.run["method"] == "CountsSteps"


def test_an_objective_that_breaks_its_contract_is_refused(two_slopes):
    class Stateless(cim.Objective):
        def __call__(self, forward, state):
            return forward.loss(forward.prediction).mean()

    class Growing(cim.Objective):
        def __call__(self, forward, state):
            return forward.loss(forward.prediction).mean(), forward.z

    task = make_task(two_slopes)
    for objective, message in ((Stateless(), "and its next state"), (Growing(), "keep the form")):
        with pytest.raises(ValueError, match=message):
            train(task, linear(), objective, SGD, steps=2)
    with pytest.raises(ValueError, match="has no gamma"):
        train(task, linear(), CountsSteps(), SGD, steps=2, gamma=1.0)


def test_rows_count_by_their_weights(two_slopes):
    weights = 1e6 * (1 + 8 * two_slopes.z)
    task = make_task(two_slopes, weights=weights)
    x, target, root = *task.fit_rows[:2], np.sqrt(weights[task.origins["train"].rows, None])
    slope = np.linalg.lstsq(root * np.hstack([x, x**0]), root * target)[0][0, 0]
    trained = train(task, linear(), None, optax.sgd(0.02), steps=400, batch_size=200)
    assert slope > 2.6 and trained.model.kernel[0, 0] == pytest.approx(slope, abs=0.02)
    assert task.record != make_task(two_slopes).record

    with pytest.raises(ValueError, match="a penalty cannot weigh rows"):
        train(task, linear(), lambda features, *, z, y: features.mean(), SGD, steps=2)
    averaged = make_task(two_slopes, weights=weights, loss=lambda a, b: ((a - b) ** 2).mean())
    with pytest.raises(ValueError, match="a value for each row"):
        train(averaged, linear(), None, SGD, steps=2)
    for bad, message in ((-weights, "negative"), (weights[1:], "must be 600 finite"), (0 * weights, "all zero")):
        with pytest.raises(ValueError, match=message):
            make_task(two_slopes, weights=bad)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"margin": 0.0}, "margin must be above 0"),
        ({"regularizer": {"criterion": "parity"}}, "unknown regularizer.criterion"),
        ({"regularizer": {"criterion": "equal_opportunity", "name": "hsic"}}, "has no criterion.*name=constraint"),
    ],
)
def test_settings_without_a_meaning_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        training_run.checked(config)


def test_a_run_starts_from_anothers_weights(two_slopes, tmp_path):
    config, task = training_run.checked({"steps": 20}), make_task(two_slopes)
    first = train(task, linear(), None, SGD, steps=20, workdir=Folder(tmp_path, config, task.record))
    with pytest.raises(ValueError, match="a finished run"):
        warm_start.load(linear(), tmp_path, task.record)
    (tmp_path / "summary.json").write_text("{}")
    warm_start.load(model := linear(), tmp_path, task.record)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), nnx.state(first.model))
    with pytest.raises(ValueError, match="other columns"):
        warm_start.load(linear(2), tmp_path, task.record | {"input_shape": [2]})
    assert not warm_start.warnings(tmp_path, "dsprites", "", seed=0)
    assert "another split" in warm_start.warnings(tmp_path, "dsprites", "", seed=1)[0]


def test_class_weights_and_the_margin_reach_the_run(tmp_path, rng):
    """With nothing to learn from, the model predicts each class's weighted share."""
    label, count = np.where(rng.random(600) < 0.2, "yes", "no"), rng.integers(1, 4, 600)
    pd.DataFrame({"x": 1.0, "z": np.arange(600) % 2, "label": label, "w": count}).to_csv(tmp_path / "t.csv")
    task = {"name": "table", "path": str(tmp_path / "t.csv"), "target": "label", "protected": "z", "inputs": "x"}
    config = {"steps": 200, "margin": 0.3, "regularizer": {"name": "none"}, "model": {"kwargs": {"hidden": ()}}}
    config |= {"optimizer": {"learning_rate": 0.1, "weight_decay": 0}}
    summary = train_and_evaluate(config | {"task": task | {"weights": "w", "class_weights": "yes:12"}}, tmp_path / "a")
    seen = pd.read_csv(tmp_path / "a/predictions/train.csv")
    share = np.average(seen["label"] == "yes", weights=(count * np.where(label == "yes", 12, 1))[seen["row"]])
    assert share > 0.7 and seen["P(label=yes)"].mean() == pytest.approx(share, abs=0.02)
    assert summary["sets"]["test"]["verdict"]["margin"] == 0.3

    balanced = training_run.build_task(
        training_run.checked({"task": task | {"weights": "w", "class_weights": "balanced"}})
    )
    assert np.ptp(np.bincount(balanced.fit_rows.target[:, 0], balanced.weights("train"))) < 1e-9
    for entries, message in (("maybe:2", "unknown class"), ("yes:0", "above 0"), ("yes", "CLASS:WEIGHT")):
        with pytest.raises(ValueError, match=message):
            training_run.build_task(training_run.checked({"task": task | {"class_weights": entries}}))


@pytest.mark.parametrize("first", ["yes", "no"])
def test_the_criterion_reaches_the_constraint_and_the_verdict(first, tmp_path, rng):
    """Z moves one input among the positive rows, and another among the negative ones. Only the first must go."""
    is_positive, z = rng.integers(2, size=(2, 20_000))
    cues = {
        name: 1.5 * is_positive - 0.75 + 1.5 * sign * z * (is_positive == of_class) + rng.normal(size=len(z))
        for name, of_class, sign in (("among_yes", 1, 1), ("among_no", 0, -1))
    }
    table = pd.DataFrame({**cues, "z": z, "label": np.where(is_positive, "yes", "no")})
    table.sort_values("label", ascending=first == "no").to_csv(tmp_path / "t.csv", index=False)
    task = {"name": "table", "path": str(tmp_path / "t.csv"), "target": "label", "protected": "z"}
    config = {"task": task | {"use_protected": False}, "regularizer": {"criterion": "equal_opportunity"}}
    config |= {"steps": 300, "model": {"kwargs": {"hidden": ()}}, "optimizer": {"learning_rate": 0.03}}
    summary = train_and_evaluate(config, tmp_path / "run")
    rates = pd.read_csv(tmp_path / "run/error_rates.csv").query("set == 'test'").groupby("class")["error_rate"]
    gaps = rates.max() - rates.min()
    assert gaps["yes"] < 0.06 and gaps["no"] > 0.15
    assert summary["verdicts"]["test"] != "beyond" and "label=yes" in str(
        summary["sets"]["test"]["verdict"]["worst_cell"]
    )
    with pytest.raises(ValueError, match="needs a target of two classes"):
        training_run.build_task(training_run.checked(config | {"task": task | {"target": "among_yes"}}))
