"""Row weights, protected values that are missing, and whole numbers in each role."""

import numpy as np
import pandas as pd
import pytest

from ci_measures.integrations.sklearn import inputs
from ci_measures.penalties.base import checked_rows
from ci_measures.runs import training_run


@pytest.fixture
def table(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, age, t = rng.normal(size=(3, 200)).round(3)
    return pd.DataFrame({"x": x, "age": age, "sex": rng.choice(["f", "m"], 200), "w": np.arange(200.0), "t": t})


def built(frame, name="table", **fields):
    path = "data.csv" if name == "table" else "data.npz"
    frame.to_csv("data.csv", index=False)
    np.savez("data.npz", **{column: np.array(frame[column].tolist()) for column in frame})
    task = {"name": name, "path": path, "target": "t", "protected": "age", "inputs": () if name == "table" else "x"}
    return training_run.build_task(training_run.checked({"task": task | fields}))


def input_names(task):
    return [known["name"] for known in task.encodings["inputs"]]


@pytest.mark.parametrize("name", ["table", "arrays"])
def test_weights_follow_their_rows_and_are_checked(table, name):
    task = built(table, name, weights="w")
    assert all(origin.weights.tolist() == origin.rows.tolist() for origin in task.origins.values())
    assert name == "arrays" or input_names(task) == ["x", "age", "sex"]
    assert task.record["data_sha256"] != built(table.assign(w=1.0), name, weights="w").record["data_sha256"]
    for weights, message in ((table["w"] - 1, "not negative"), (0.0, "all zero"), (table["w"].shift(), "w has 1")):
        with pytest.raises(ValueError, match=message):
            built(table.assign(w=weights), name, weights="w")
    with pytest.raises(ValueError, match="two roles, weights and protected"):
        built(table, name, weights="age")


@pytest.mark.parametrize(("name", "protected"), [("table", "age"), ("table", "sex"), ("arrays", "age")])
def test_rows_without_a_protected_value_are_kept(table, name, protected):
    table[protected] = table[protected].mask(table.index % 4 == 0)
    task = built(table, name, protected=protected)
    assert sum(len(origin.rows) for origin in task.origins.values()) == 200
    assert np.isnan(task.given_z[:, 0]).tolist() == (task.origins["train"].rows % 4 == 0).tolist()
    assert np.isfinite(task.fit_rows.z).all()
    assert name == "arrays" or (protected not in input_names(task) and "left out" in task.notes[0])
    assert "(50 dropped)" in built(table, name, protected=protected, drop_missing=True).description


def test_missing_sensitive_features_are_nan():
    z, labels = inputs.sensitive(pd.DataFrame({"sex": ["f", None, "m", "f"], "height": [1.5, 1.7, np.nan, 1.9]}))
    assert labels == [True, False] and np.argwhere(np.isnan(z)).tolist() == [[1, 0], [2, 1]]


@pytest.mark.parametrize(("first", "count", "rows", "are_classes"), [(101, 24, 2000, True), (0, 90, 4000, False)])
@pytest.mark.filterwarnings("ignore:.*different integers")
def test_district_codes_are_groups_and_ages_a_quantity(rng, first, count, rows, are_classes):
    values = first + rng.integers(count, size=rows)
    with pytest.warns(UserWarning, match="z_labels=True for classes"):
        assert checked_rows("z", values, None).categorical == [are_classes]
    assert inputs.sensitive(values)[1] == [are_classes]
