"""`predict`, and run folders that have lost something."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ci_measures.cli import config_flags
from ci_measures.cli.main import main
from ci_measures.data.tasks import encoding
from ci_measures.runs import training_run
from ci_measures.training import predict, train_and_evaluate

CONFIG = {
    "steps": 40,
    "checkpoint_every": 20,
    "task": {"name": "table", "path": "data.csv", "target": "grade", "protected": "z", "loss": "classification"},
    "regularizer": {"name": "none"},
    "model": {"kwargs": {"hidden": ()}},
    "optimizer": {"learning_rate": 0.1},
}
NESTED = """
from flax import nnx

class Net(nnx.Linear):
    def __init__(self, *, input_shape, outputs, rngs, **given):
        assert given == {"enc": {"width": 8, "name": "4", "extra": {}}, "dec": {"width": 4}}, given
        super().__init__(input_shape[0], outputs, rngs=rngs)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    x, z = np.random.default_rng(0).normal(size=(2, 300))
    pd.DataFrame({"x": x, "z": z, "grade": np.where(x > 0, 7, -1)}).to_csv(folder / "data.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train_and_evaluate(CONFIG, "run")
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "copy"))


def test_each_row_gets_its_own_prediction_and_keys(capsys):
    Path("new.csv").write_text("id,x,z\n007,2,0\n,,\n-,-,-\n\n008,3\n9007199254740993,-2,0\n")
    command = ["predict", "new.csv", "--workdir=run", "--output=out.csv", "--keys=id"]
    assert main(command) == 1 and "--drop-missing" in capsys.readouterr().err
    assert main([*command, "--drop-missing"]) == 0 and "6 rows to out.csv (4 blank)" in capsys.readouterr().err
    written = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert written["grade"].tolist() == ["7", "", "", "", "", "-1"]
    assert written["id"][[0, 4, 5]].tolist() == ["007", "008", "9007199254740993"]


def test_a_repeated_header_and_a_new_level_keep_their_rows():
    pd.read_csv("data.csv").assign(city=["Łódź", "Gdańsk", "Kraków"] * 100).to_csv("data.csv", encoding="cp1250")
    summary = train_and_evaluate(CONFIG, "cities")
    assert summary["input_sha256"] == {"data.csv": hashlib.sha256(Path("data.csv").read_bytes()).hexdigest()}
    Path("new.csv").write_text("x,z,city\n2,0,Gdańsk\nx,z,city\n-2,0,Oslo\n", encoding="cp1250")
    with pytest.warns(UserWarning, match="guessed"), pytest.warns(UserWarning, match="1 levels .* such as 'Oslo'"):
        assert predict("cities", "new.csv", drop_missing=True)["grade"].fillna(0).tolist() == [7, 0, -1]


def test_keys_come_back_as_they_were(capsys):
    keys = ["  7", "7", " 7 ", "-A12", "@bob", "Jo\u0308rg", "=1+1"]
    Path("new.csv").write_text("x,id,z\n" + "".join(f"1,{key},0\n" for key in keys), encoding="utf-8")
    assert main(["predict", "new.csv", "--workdir=run", "--output=out.csv", "--keys=id"]) == 0
    assert pd.read_csv("out.csv", dtype=str)["id"].tolist() == [*keys[:-1], "'=1+1"]
    assert "1 cells of out.csv" in capsys.readouterr().err
    new = pd.DataFrame({"id": pd.array([2**53 + 1, None], "Int64"), "x": 1.0, "z": 0.0})
    new.to_parquet("new.parquet")
    for output in ("out.parquet", "out.csv"):
        assert main(["predict", "new.parquet", "--workdir=run", f"--output={output}", "--keys=id"]) == 0
    assert pd.read_parquet("out.parquet")["id"].equals(new["id"]) and f"{2**53 + 1}," in Path("out.csv").read_text()
    new.assign(id=[1, 2]).to_stata("new.dta")
    assert predict("run", "new.dta", keys="id")["id"].tolist() == [1, 2]


@pytest.mark.parametrize("name", ["error_rates.csv", "predictions/test.csv", "training.png"])
def test_a_resumed_run_spares_a_file_that_only_looks_like_its_own(name):
    Path("run/summary.json").unlink()
    path = Path("run", name)
    path.write_bytes(edited := path.read_bytes() + b"my notes\n")
    with pytest.raises(ValueError, match=f"{path.name} was not written by"):
        train_and_evaluate(CONFIG, "run")
    assert path.read_bytes() == edited


def test_labels_keep_their_type_beside_the_true_ones():
    truth, predicted = pd.read_csv("data.csv")["grade"], predict("run", "data.csv", keys="grade")
    assert predicted["predicted grade"].dtype == "Int64" and (predicted["predicted grade"] == truth).mean() > 0.9
    with pytest.raises(ValueError, match="did you mean 'grade'"):
        predict("run", "data.csv", keys="grad")


@pytest.mark.parametrize("labels", [[True, False], [0, 1], [0.5, 2.0], ["01", "2"], ["True", "maybe"]])
def test_levels_are_turned_back_only_if_nothing_is_lost(labels):
    found = pd.Series(encoding.labels({"levels": list(map(str, labels))})).tolist()
    assert found == labels and list(map(type, found)) == list(map(type, labels))


def test_new_rows_are_read_as_the_training_file_was():
    data = pd.read_csv("data.csv").astype({"grade": str}).assign(sex=["male", "MALE", "male", "female"] * 75)
    data.assign(z=data["z"].mask(data.index == 0, -999)).to_parquet("data.parquet")
    task = {**CONFIG["task"], "path": "data.parquet", "missing": "-999", "drop_missing": True}
    assert "--config.task.merge_spellings" in training_run.build_task(training_run.checked({"task": task})).notes[0]
    assert "1 dropped" in train_and_evaluate({**CONFIG, "task": {**task, "merge_spellings": True}}, "other")["data"]
    Path("new.csv").write_text("x,z,sex\n2,0,MALE\n2,-999,Female\n*,0,male\n")
    labels = predict("other", "new.csv", drop_missing=True, missing="*")["grade"]
    assert labels[0] == "7" and labels[1:].isna().all()


def test_a_finished_run_without_its_last_checkpoint_is_refused():
    shutil.rmtree("run/checkpoints/40")
    with pytest.raises(ValueError, match="lost its last checkpoint, that of step 40"):
        predict("run", "data.csv")


def truncate(step, pattern="*"):
    for path in filter(Path.is_file, Path("run/checkpoints", str(step)).rglob(pattern)):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("pattern", ["*", "d/*"])
def test_a_truncated_checkpoint_is_named_and_made_again(pattern):
    before, summary = predict("run", "data.csv"), Path("run/summary.json").read_text()
    truncate(40, pattern)
    with pytest.raises(ValueError, match=r"checkpoints/40 is damaged"):
        predict("run", "data.csv")
    Path("run/summary.json").unlink()
    Path("run/checkpoints/40/notes.txt").write_text("mine")
    assert train_and_evaluate(CONFIG, "run") == json.loads(summary) and predict("run", "data.csv").equals(before)
    assert [path.read_text() for path in Path("run").glob("damaged-checkpoint-*/40/notes.txt")] == ["mine"]


def test_a_checkpoint_that_holds_a_users_file_is_kept():
    def annotate(line):
        for folder in Path("noted").glob("checkpoints/0"):
            (folder / "notes.txt").write_text("mine")

    train_and_evaluate(CONFIG | {"checkpoint_every": 10, "log_every": 5}, "noted", callback=annotate)
    assert {path.name for path in Path("noted/checkpoints").iterdir()} == {"0", "30", "40"}
    assert Path("noted/checkpoints/0/notes.txt").read_text() == "mine"


def test_checkpoints_are_kept_if_none_can_be_read():
    Path("run/summary.json").unlink()
    for step in (20, 40):
        truncate(step)
    with pytest.raises(ValueError, match="No earlier one can be read"):
        train_and_evaluate(CONFIG, "run")
    assert {path.name for path in Path("run/checkpoints").iterdir()} == {"20", "40"}


def test_other_labels_are_other_data():
    pd.read_csv("data.csv", dtype=str).replace({"grade": {"7": "8"}}).to_csv("data.csv", index=False)
    with pytest.raises(ValueError, match="other contents"):
        train_and_evaluate(CONFIG, "run")


def test_nested_kwargs_are_kept_as_given():
    Path("net.py").write_text(NESTED)
    kwargs = {"enc": {"width": 8, "name": "4", "extra": {}}, "dec": {"width": 4}}
    train_and_evaluate({**CONFIG, "model": {"name": "net.py:Net", "kwargs": kwargs}}, "nested")
    assert len(predict("nested", "data.csv")) == 300
    config = training_run.checked({"model": {"kwargs": kwargs}})
    changes = config_flags.changes(config, ["--config.model.kwargs.dec.width=2", "--config.model.kwargs.head.bias=0.5"])
    assert changes == {"model.kwargs.dec.width": 2, "model.kwargs.head.bias": 0.5}
    with pytest.raises(ValueError, match="must be text without dots"):
        training_run.checked({"model": {"kwargs": {"weights": {0: 1.0}}}})


@pytest.fixture(scope="module")
def notated(tmp_path_factory):
    folder, v = tmp_path_factory.mktemp("notated"), np.arange(100)
    rows = [f"2023-03-{1 + i % 28:02};{i}%;{1 + i % 9}.{100 + i},50;{i % 2};{i % 7}" for i in v]
    (folder / "data.csv").write_text("\n".join(["day;share;pay;z;grade", *rows]))
    train_and_evaluate(CONFIG | {"task": CONFIG["task"] | {"path": str(folder / "data.csv")}}, folder / "run")
    return folder / "run"


@pytest.mark.parametrize(
    ("row", "flags", "status", "message"),
    [
        ("2023-03-02,60%,4500", [], 0, ""),
        ("45232,60%,4500", [], 1, "day holds numbers, where the first table had dates"),
        ("2023-03-02,0.6,4500", [], 0, "share holds numbers, where the first table had percentages"),
        ("2023-03-02,60%,450000", [], 0, "pay is over 10 standard deviations"),
        ("2023-03-02,60%,4.500", [], 1, "pay is ambiguous"),
        ("2023-03-02,60%,4.500", ["--decimal=,"], 0, ""),
        ("2023-03-02;60%;4.500", [], 0, ""),
    ],
)
def test_a_new_file_is_held_to_the_training_files_notation(notated, capsys, row, flags, status, message):
    separator = row[row.index("%") + 1] if "%" in row else ","
    Path("new.csv").write_text(f"{separator.join(['day', 'share', 'pay', 'z'])}\n{row}{separator}1\n")
    assert main(["predict", "new.csv", f"--workdir={notated}", "--output=out.csv", *flags]) == status
    said = capsys.readouterr().err
    assert message in said if message else said.startswith("Wrote")


def test_a_run_of_release_1_keeps_reading_padded_digits_as_numbers():
    table = pd.read_csv("data.csv")
    table.assign(x=np.resize([1, 2, 10], 300)).to_csv("data.csv", index=False)
    summary = train_and_evaluate(CONFIG, "old")
    stored = json.loads(Path("old/config.json").read_text())
    del stored["task"]["groups"], stored["task"]["weights"]
    Path("old/config.json").write_text(json.dumps(stored))
    table.assign(x=np.resize(["01", "02", "10"], 300)).to_csv("data.csv", index=False)
    assert train_and_evaluate(CONFIG, "old")["test_mse"] == summary["test_mse"]
