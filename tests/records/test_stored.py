"""Files written by each released format still open, and give the values that they gave then."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.cli.main import main
from ci_measures.data.schema import Schema
from ci_measures.data.tables import columns, files
from ci_measures.records import migrations
from ci_measures.residuals.encoding import Standardizer
from ci_measures.runs.config import completed
from ci_measures.training import checkpoints, predict, step, train_and_evaluate
from ci_measures.training.scoring import report

STORED = Path(__file__).parents[1] / "stored"
VALUES = json.loads((STORED / "v1-values.json").read_text())


@pytest.mark.parametrize("name", ["Circe", "NormalizedCirce", "Hscic", "Gcm", "Hsic"])
def test_a_saved_penalty(name):
    y = np.linspace(-1, 1, 24)
    z = np.cos(7 * y)
    assert float(cim.Penalty.load(STORED / f"v1-{name}.npz")(z + y, z=z, y=y)) == pytest.approx(VALUES[name], rel=1e-3)


def test_a_saved_constraint_and_its_state():
    y = np.linspace(-1, 1, 24)
    z = np.cos(7 * y) + np.sin(40 * y)
    constraint = cim.CirceConstraint.load(STORED / "v1-CirceConstraint.npz")
    term, _ = constraint(z + y, constraint.load_state(STORED / "v1-ConstraintState.npz"), z=z, y=y)
    # The release that saved it also centred each batch on itself, so the same multipliers gave a slightly smaller term.
    assert float(term) == pytest.approx(VALUES["CirceConstraint"], rel=0.06)


def test_renamed_fields_keep_their_saved_values():
    constraint = cim.CirceConstraint.load(STORED / "v1-CirceConstraint.npz")
    state = constraint.load_state(STORED / "v1-ConstraintState.npz")
    assert constraint.controller.averaging_rate.item() == np.float32(0.05)  # the default is a float, and no array
    assert state.multipliers.squared_violation_mean == np.float32(0.010429655)


def test_an_earlier_encoding_bends_long_tails_as_it_did():
    values = np.array([[-1e12, 0.5], [-3.0, 7.0], [2.0, 1e9], [40.0, -2.0]])
    origins, knees, centre, scale = np.array([[2.0, -2.0], [1e-3, 5.0], [1.0, 0.5], [4.0, 0.7]])
    standardizer = Standardizer(jnp.array(centre), jnp.array(scale))
    fields = {"origins": jnp.array(origins), "knees": jnp.array(knees), "bent": standardizer, "straight": standardizer}
    fields |= {"levels": jnp.zeros(0), "number_columns": (0, 1), "level_columns": ()}
    expected = ((np.arcsinh((values - origins) / knees) - centre) / scale).clip(-10, 10)
    np.testing.assert_allclose(migrations.instance("Encoding", fields)(jnp.array(values)), expected, rtol=1e-5)


def test_a_renamed_leaf_keeps_its_value_in_a_checkpoint():
    constraint = cim.CirceConstraint.load(STORED / "v1-constrained/constraint.npz")
    like = step.State(None, None, None, constraint=constraint.init(np.zeros((1, 1))))
    state = checkpoints.load(STORED / "v1-constrained", 20, like).constraint
    assert constraint.controller.averaging_rate.item() == np.float32(0.05)
    assert state.multipliers.squared_violation_mean == np.float32(0.21259619)


def test_a_users_field_is_not_renamed(tmp_path):
    class Waiting(cim.Penalty):
        patience: int

        def __call__(self, features, *, z, y):
            return features.sum()

    Waiting(3).save(tmp_path / "own.npz")
    assert cim.Penalty.load(tmp_path / "own.npz").patience == 3


def test_a_run_folder_predicts_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert predict("v1-run", "table.csv")["t"][:3].tolist() == pytest.approx(VALUES["predictions"], rel=1e-4)
    config, summary = (json.loads(Path("v1-run", name).read_text()) for name in ("config.json", "summary.json"))
    Path("v1-run", "summary.json").unlink()
    assert train_and_evaluate(config, "v1-run")["test_mse"] == pytest.approx(summary["test_mse"], rel=1e-4)


def test_an_unfinished_run_resumes_with_the_penalty_that_it_began_with(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    task = (f"--config.task.{flag}" for flag in ("name=table", "path=table.csv", "target=t", "protected=b"))
    settings = "--config.steps=40", "--config.checkpoint_every=20", "--config.model.kwargs.hidden=[2]"
    command = ["train", "--workdir=v1-unfinished", *task, *settings]
    for newer in ("regularizer.tolerance=0.1", "optimizer.name=sgd"):
        assert main([*command, f"--config.{newer}"]) == 1 and "another config" in capsys.readouterr().err
    for _ in range(2):  # as if it were killed again
        assert main(command) == 0
        summary = json.loads(Path("v1-unfinished/summary.json").read_text())
        assert summary["test_mse"] == pytest.approx(VALUES["unfinished_test_mse"], rel=1e-4)
        assert "normalised CIRCE, γ = 100" in capsys.readouterr().out
        Path("v1-unfinished/summary.json").unlink()
        shutil.rmtree("v1-unfinished/checkpoints/40")


def test_an_unfinished_run_resumes_with_its_constraint_and_multipliers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    lines = []
    config = json.loads(Path("v1-constrained/config.json").read_text())
    summary = train_and_evaluate(config, "v1-constrained", callback=lines.append)
    assert lines[0]["step"] == 25 and lines[0]["penalty"] != 0
    assert summary["test_mse"] == pytest.approx(3.6633, rel=0.02)  # as the release that began it finished it


def test_a_run_that_misread_its_file_predicts_and_resumes_as_it_began(tmp_path, monkeypatch):
    """The file has UTF-8 under the name cp1252, thousands points, months, GMT+2, a quoted NA and a row of totals."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    predicted = predict("v1-misread", "misread.csv", drop_missing=True)["t"]
    assert predicted[:3].tolist() == pytest.approx([67.92806, 63.27036, 52.15141], rel=1e-4)
    config, summary = (json.loads(Path("v1-misread", name).read_text()) for name in ("config.json", "summary.json"))
    with pytest.raises(ValueError, match="price is ambiguous"):
        train_and_evaluate(config, "new")
    Path("v1-misread/summary.json").unlink()
    train_and_evaluate(config, "v1-misread")  # scored again, over the outputs that it had
    Path("v1-misread/summary.json").unlink()
    shutil.rmtree("v1-misread/checkpoints/20")
    assert train_and_evaluate(config, "v1-misread")["test_mse"] == pytest.approx(summary["test_mse"], rel=1e-4)


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        (b"a,b\n1.1,x\n1.10,x\n", ["1.1000000000000001"] * 2),
        (b"a,b\n9007199254740992,x\n9007199254740993,x\n", ["9007199254740992"] * 2),
        (b"a,b\n25/01/1975,x\n20/01/62,x\n", ["159840000", "2904940800"]),
        (b"a\tb\n1\t7\t\n2\t8\t\n", ["1", "2"]),
        ("a,b\nŁódź,x\nGdańsk,x\n".encode("cp1250"), ["£ódŸ", "Gdañsk"]),
        ("a,b\n1,x\n\ufeff2,x\n\x1a".encode(), ["1", "2"]),
    ],
)
def test_a_stored_run_keeps_each_earlier_reading(content, labels, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    config = completed(json.loads((STORED / "v1-misread/config.json").read_text()))
    with migrations.as_begun(config, STORED / "v1-misread"):
        assert files.read_table(tmp_path / "t.csv").column("a").labels() == labels


def test_a_stored_column_of_times_takes_dates_and_durations_alone():
    record = migrations.model_record({"inputs": [{"name": "t", "measures": "times"}]})
    schema = Schema.from_json(record["inputs"])
    for kind in ("M8[s]", "m8[s]"):
        assert schema.apply(columns.from_values("t", np.array([5], kind)))[0].values == 5
    with pytest.raises(ValueError, match="holds numbers, where the first table had dates or durations"):
        schema.apply(columns.from_values("t", [5]))


def test_a_stored_summary_is_described():
    assert "circe, γ = 100" in report.describe(
        migrations.summary(json.loads((STORED / "v1-run/summary.json").read_text()))
    )


def test_a_run_that_took_an_unnamed_index_as_an_input_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    Path("table.csv").write_text(Path("table.csv").read_text().removeprefix("a"))
    Path("v1-run/model.json").write_text(Path("v1-run/model.json").read_text().replace('"a"', '"column 1"'))
    config, summary = (json.loads(Path("v1-run", name).read_text()) for name in ("config.json", "summary.json"))
    Path("v1-run", "summary.json").unlink()
    assert train_and_evaluate(config, "v1-run")["test_mse"] == pytest.approx(summary["test_mse"], rel=1e-4)
