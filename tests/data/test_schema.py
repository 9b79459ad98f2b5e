"""One schema and one rule for integers, from a file to a prediction."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ci_measures.integrations.sklearn import inputs
from ci_measures.records import migrations
from ci_measures.runs import training_run

NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(50, 5, (90, 3)).round(1), columns=list("xzy"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_estimators_schema_decides_how_later_frames_are_read():
    days = pd.date_range("2024-01-01", periods=90)
    frame = pd.DataFrame({"day": days, "price": NUMBERS["x"].astype(str), "region": pd.Categorical(["NA", "EU"] * 45)})
    schema = pickle.loads(pickle.dumps(inputs.Schema.of(frame)))
    assert "region  category, 2 levels (NA, EU)" in str(schema)
    np.testing.assert_array_equal(schema.encode(frame[:10].astype({"region": str})), schema.encode(frame)[:10])
    with pytest.raises(ValueError, match="day holds numbers, where the first table had dates"):
        schema.encode(frame.assign(day=days.astype("int64")))
    np.testing.assert_array_equal(inputs.Schema(schema.levels).encode(frame), schema.encode(frame))  # an older pickle


def task_of(frame, name, **fields):
    frame.to_csv("table", index=False)
    with open("arrays", "wb") as file:
        np.savez(file, **{column: frame[column].to_numpy() for column in frame})
    return {"name": name, "path": name, "target": "t", "protected": "z", "inputs": "x", **fields}


def built(frame, name, **fields):
    return training_run.build_task(training_run.checked({"task": task_of(frame, name, **fields)}))


@pytest.fixture
def counts(rng):
    return pd.DataFrame({"x": rng.normal(size=1200), "z": 101 + np.arange(1200) % 24, "t": rng.poisson(50, 1200)})


@pytest.mark.parametrize("name", ["table", "arrays"])
def test_the_trainer_judges_integers_by_the_one_rule(counts, name):
    task = built(counts, name, loss="squared", ood=name)
    assert (task.z_labels, task.y_labels, task.classes) == ((True,), (False,), 0)
    assert len(np.unique(task.splits["ood"].z)) == 24
    assert built(counts, name, loss="squared", types="z:number").z_labels == (False,)
    ages = built(counts.assign(z=np.arange(1200) % 90), name, loss="squared")
    assert ages.z_labels == (False,) and "read as a quantity" in ages.notes[0]


def test_many_integers_as_the_target_of_an_npz_are_asked_about(counts):
    with pytest.raises(ValueError, match=r"classes or a quantity.*task\.loss"):
        built(counts, "arrays")
    assert built(counts.assign(t=counts["t"] % 3), "arrays").classes == 3


@pytest.mark.parametrize(
    ("name", "then"), [("arrays", {"types": "t:category"}), ("table", {"types": "z:number", "missing": "NA"})]
)
def test_an_older_run_keeps_reading_its_file_as_it_did(counts, name, then):
    config = training_run.checked({"task": task_of(counts, name, drop_missing=True)})
    Path("table").write_text(Path("table").read_text() + '"NA",101,50\n')
    record = training_run.build_task(training_run.checked({"task": config.task.to_dict() | then})).record
    stored = config.to_dict()
    del stored["task"]["weights"]
    Path("config.json").write_text(json.dumps(stored))
    Path("model.json").write_text(json.dumps(record))
    with migrations.as_begun(config, Path()) as begun:
        assert training_run.build_task(begun).record == record


def test_a_set_without_a_class_names_it(rng):
    patients = np.arange(600) // 10
    frame = pd.DataFrame({"x": rng.normal(size=600), "z": patients % 2, "t": 1 * (patients < 2), "patient": patients})
    task = built(frame, "table", groups="patient", loss="classification")
    lacking = {name for name, batch in task.splits.items() if len(np.unique(batch.target)) < 2}
    assert lacking and {note.split()[1] for note in task.notes if "no row with t=1" in note} >= lacking
