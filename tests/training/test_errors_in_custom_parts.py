"""A user's own parts never give a wrong result in silence, and what is not supported says so."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import ci_measures as cim
from ci_measures.data.tasks import stream
from ci_measures.runs import training_run
from ci_measures.runs.sweeps import report as sweep_report
from ci_measures.training import Batch, Stream, make_task, train, train_and_evaluate
from ci_measures.training.scoring import report

Y, A, B = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float32)
ROWS = Batch(np.column_stack([Y + A, Y + B]), Y, Y + B, Y)
CLASSES = ROWS._replace(target=(Y > 0).astype(int))
SGD = optax.sgd(0.2)
IDEA = """
import numpy as np, optax
import ci_measures as cim
from ci_measures.training import Batch, make_task

y, a, b = np.random.default_rng(0).normal(size=(3, 200))
rows = Batch(np.column_stack([y + a, y + b]), y, y + b, y)
made = make_task(rows)

def keywords(**kwargs):
    return make_task(rows, description=repr(sorted(kwargs.items())))

def named(shortcut=0.1):
    return make_task(rows, description=str(shortcut))

def huber(prediction, target):
    return optax.huber_loss(prediction, target)

def plain(a, b):
    return a @ b.T
"""


@pytest.fixture
def idea(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "idea.py").write_text(IDEA)


def fit(task, regularizer=None, optimizer=SGD, model=None, **options):
    model = model or nnx.Linear(2, task.outputs, rngs=nnx.Rngs(0))
    return train(task, model, regularizer, optimizer, **{"steps": 60, "batch_size": 256, **options})


@dataclasses.dataclass
class Shifted:
    """Not a pytree, and not hashable."""

    shift: float = 0.0

    def loss(self, prediction, target):
        return (prediction - target - self.shift) ** 2

    def __call__(self, key, size):
        y = jax.random.normal(key, (size, 1))
        return Batch(jnp.hstack([y, -y]), y + self.shift, y, y)


@pytest.mark.parametrize("part", ["loss", "simulator"])
def test_a_second_run_sees_what_has_changed_in_a_callable(part):
    own = Shifted()
    loss = own.loss
    for own.shift in (0.0, 5.0):
        task = make_task(ROWS, loss=loss) if part == "loss" else make_task(own, holdout=200, eval_size=200)
        assert fit(task).model.bias[0] == pytest.approx(own.shift, abs=0.3)
        if part == "simulator":
            assert task.splits["test"].target.mean() == pytest.approx(own.shift, abs=0.3)


def test_classes_reach_a_loss_and_metrics_as_a_vector():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    metrics = {"hits": lambda logits, batch: (logits.argmax(-1) == batch.target).mean()}
    summary = fit(make_task(CLASSES, loss=loss, metrics=metrics)).evaluate()
    assert summary["test_hits"] == summary["test_accuracy"] > 0.7 and summary["parts"] == {"loss": "loss"}


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (lambda key, size: jax.random.normal(key, (size,)) + np.random.normal(size=size), "as np.random would"),
        (lambda key, size: jax.random.normal(jax.random.key(0), (size,)), "same inputs for different keys"),
    ],
)
def test_a_simulator_that_compiling_would_freeze_is_refused(noise, message):
    with pytest.raises(ValueError, match=message):
        make_task(lambda key, size: Batch(*[noise(key, size)] * 4))


@pytest.mark.parametrize("validation", [None, ROWS])
def test_augment_gets_a_copy_and_reaches_all_rows_that_are_learned_from(validation):
    def in_place(example, rng):
        example.z[...] += 100
        return example

    data = ROWS._replace(z=ROWS.z[:, None].copy())
    task = make_task(Stream(range(200), data.take, in_place), validation=validation)
    drawn = [batch for source in (task.source, task.unseen) for batch in stream.batches(source, 0, 100, slice(3))]
    assert all(abs(batch.z.mean() - 100) < 1 for batch in (task.fit_rows, *drawn))
    assert np.array_equal(data.z[:, 0], ROWS.z) and task.splits["validation"].z.max() < 10


class Sigmoid(cim.kernels.Kernel):
    def gram(self, a, b):
        return jnp.tanh(a @ b.T + 1)


class Lopsided(cim.kernels.Kernel):
    def gram(self, a, b):
        return jnp.exp(-((a - 2 * b.T) ** 2))


class SelfScaled(cim.kernels.Kernel):
    def gram(self, a, b):
        return jnp.exp(-((a - b.T) ** 2) / (0.1 + jnp.mean((a - b.T) ** 2)))


USES = {
    "test x": lambda kernel: cim.ci_test(A, B, Y, method="kci", kernel_x=kernel),
    "test y": lambda kernel: cim.ci_test(A, B, Y, method="kci", kernel_y=kernel),
    "pure fit": lambda kernel: cim.Circe.fit(z=B, y=Y, kernel_z=kernel, rank=8),
    "hsic": lambda kernel: cim.Hsic.fit(z=B, kernel_z=kernel),
    "features": lambda kernel: cim.Hsic.fit(z=B, kernel_x=kernel)(A, z=B),
    "trainer": lambda kernel: fit(make_task(ROWS), cim.Hsic.fit(z=B, kernel_x=kernel)),
}


@pytest.mark.parametrize("use", USES)
def test_an_invalid_kernel_is_refused(use):
    for kernel, message in [
        (Sigmoid(), "not positive semi-definite"),
        (Lopsided() * cim.kernels.Gaussian(3.0), "not symmetric"),
        (SelfScaled(), "changes with the other rows"),
        (cim.kernels.Gaussian, "got (the |<)class"),
        (lambda a, b: a @ b.T, "kernel from ci_measures.kernels"),
    ]:
        with pytest.raises(ValueError, match=message):
            USES[use](kernel)


def test_metrics_cannot_spoil_each_other_or_the_summary():
    def spoil(prediction, batch):
        prediction[...] = batch.target[...] = 0
        return np.nan

    metrics = {"spoilt": spoil, "least": lambda prediction, batch: min(prediction.std(), batch.target.std())}
    task = make_task(ROWS, metrics=metrics)
    summary = fit(task).evaluate()
    assert summary["test_least"] > 0.3 and summary["test_spoilt"] is None
    assert "The metric test_spoilt is NaN or infinite." in summary["warnings"]
    for name in [*summary, "penalty", "format_version"]:
        with pytest.raises(ValueError, match="choose another"):
            dataclasses.replace(task, model_metrics={name: len})


def built(name, **fields):
    return training_run.build_task(training_run.checked({"seed": 3, "task": {"name": name, **fields}}))


def test_task_fields_are_passed_or_refused(idea, caplog, monkeypatch):
    assert built("idea.py:keywords", law="linear").description == "[('law', 'linear'), ('seed', 3)]"
    assert [built("idea.py:named", **fields).description for fields in ({}, {"shortcut": 0.5})] == ["0.1", "0.5"]
    assert [len(built("idea.py:rows", **fields).fit_rows.z) for fields in ({}, {"holdout": 50})] == [140, 50]
    for name, field, value in [
        ("named", "holdout", 50),
        ("rows", "test_fraction", 0.3),
        ("rows", "eval_size", 50),
        ("made", "loss", "squared"),
        ("made", "kwargs", {"depth": 1}),
    ]:
        with pytest.raises(ValueError, match=f"task.{field} would have no effect"):
            built(f"idea.py:{name}", **{field: value})
    monkeypatch.setattr(logging.getLogger("ci_measures"), "propagate", True)
    np.savez("rows.npz", **ROWS._asdict())
    built("arrays", path="rows.npz", inputs="inputs", target="y", protected="z", holdout=50)
    assert "task.holdout has no effect" in caplog.text


def test_a_function_named_as_a_kernel_is_refused(idea):
    with pytest.raises(ValueError, match="the `gram` method"):
        training_run.checked({"regularizer": {"gamma": 1, "kernel_z": "idea.py:plain"}})


def test_the_summary_names_ones_own_parts(idea):
    config = {"steps": 2, "task": {"name": "idea.py:rows", "loss": "idea.py:huber"}, "optimizer": {"name": "sgd"}}
    config["model"] = {"kwargs": {"hidden": ()}}
    plain = train_and_evaluate({**config, "regularizer": {"name": "none", "gamma": 5}}, "plain")
    assert plain["parts"] == {"task": "idea.py:rows", "loss": "idea.py:huber", "optimizer": "sgd"}
    assert "idea.py:huber" in report.describe(plain) and "γ" not in report.describe(plain) and plain["gamma"] == 0
    section = {"name": "plain_circe", "kernel_z": "Laplace", "regressor": "LeaveOneOut"}
    parts = train_and_evaluate({**config, "regularizer": section}, "circe")["parts"]
    assert (parts["kernel_z"], parts["regressor"]) == ("Laplace", "LeaveOneOut")


@pytest.mark.plotted
def test_plots_show_every_scored_set_with_plain_ticks(tmp_path, monkeypatch):
    drawn = []
    for module in (report, sweep_report):
        monkeypatch.setattr(module, "save", lambda figure, _: drawn.append(figure))
    summary = fit(make_task(CLASSES, scored={"far": CLASSES})).evaluate(tmp_path / "run.png")
    loss, _, _, far = drawn[0].axes[:4]
    assert far.get_title() == f"far: accuracy {summary['far_accuracy']:.3f}" and not (far.get_xticks() % 1).any()
    assert loss.get_yscale() == "linear"
    table = pd.DataFrame([{**summary, "status": "ok", "regularizer.gamma": gamma} for gamma in (0, 3, 300)])
    sweep_report.plot(table, ["regularizer.gamma"], tmp_path / "sweep.png")
    accuracies = [f"{name}_{kind}" for kind in ("accuracy", "worst_group_accuracy") for name in ("test", "far")]
    assert [axes.get_ylabel() for axes in drawn[1].axes] == [*accuracies, "test_error_gap", "test_effect_size"]
    assert [label.get_text() for label in drawn[1].axes[0].get_xticklabels()] == ["0", "3", "300"]


class Projection(cim.Penalty):
    key: jax.Array
    weight: jax.Array

    def __call__(self, features, *, z, y):
        return self.weight.astype(float) * jnp.mean(features * z * jax.random.normal(self.key, z.shape)) ** 2


def test_a_penalty_with_a_key_and_bfloat16_is_saved_and_trains(tmp_path):
    penalty = Projection(jax.random.key(7, impl="rbg"), jnp.asarray(1.5, jnp.bfloat16))
    penalty.save(tmp_path / "saved")
    loaded = cim.Penalty.load(tmp_path / "saved")
    assert loaded.key == penalty.key and loaded.weight.dtype == jnp.bfloat16 and loaded.weight == 1.5
    assert fit(make_task(ROWS), loaded).curves[-1]["penalty"] > 0


def test_a_loss_may_take_other_outputs_than_the_prediction():
    class Normal(nnx.Linear):
        def __call__(self, inputs):
            both = super().__call__(inputs)
            return {"prediction": both[:, 0], "for_loss": both}

    def likelihood(outputs, target):
        mean, log_variance = outputs.T
        return (log_variance + (target[:, 0] - mean) ** 2 / jnp.exp(log_variance)) / 2

    model = Normal(2, 2, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    trained = fit(make_task(ROWS, loss=likelihood), optimizer=optax.sgd(0.05), model=model, steps=300)
    assert np.exp(trained.model.bias[1]) == pytest.approx(1 / 3, abs=0.1)
    assert trained.evaluate()["test_loss"] < 0.2


def test_a_line_search_finds_the_least_squares_fit(standard_promotion):
    task = make_task(ROWS)
    inputs, target = task.fit_rows[:2]
    best = np.linalg.lstsq(np.column_stack([inputs, np.ones(len(inputs))]), target)[0]
    np.testing.assert_allclose(fit(task, optimizer=optax.lbfgs(), steps=10).model.kernel[...], best[:2], atol=1e-3)


def test_a_schedule_as_gamma_and_a_nan_gradient_are_explained():
    def norm_of_zero(features, *, z, y):
        return jnp.linalg.norm(0 * features)

    with pytest.raises(ValueError, match="not a schedule"):
        fit(make_task(ROWS), norm_of_zero, gamma=optax.linear_schedule(0, 1, 10))
    with pytest.raises(FloatingPointError, match="look for a NaN gradient"):
        fit(make_task(ROWS), norm_of_zero)
