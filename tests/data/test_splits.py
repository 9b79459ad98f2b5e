"""Splits by group, time and column, files to score on, and what is reported for each."""

import json

import numpy as np
import pandas as pd
import pytest

import ci_measures as cim
from ci_measures.data.tables.columns import number
from ci_measures.inference.held_out import in_groups
from ci_measures.records import migrations
from ci_measures.runs import training_run
from ci_measures.training import Batch, make_task, train_and_evaluate
from ci_measures.training.scoring import intervals

QUICK = {"steps": 50, "regularizer": {"name": "none"}, "model": {"kwargs": {"hidden": ()}}}
QUICK["optimizer"] = {"learning_rate": 0.1, "weight_decay": 0}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def visits(patients=42, each=12, seed=0):
    rng = np.random.default_rng(seed)
    patient, day = np.repeat(np.arange(patients), each), np.tile(np.arange(each), patients)
    (age, level), (cue, noise) = rng.normal(size=(2, patients))[:, patient], rng.normal(size=(2, len(patient)))
    dates = np.datetime64("2024-01-01") + 7 * day
    columns = {"patient": [f"{p:03}" for p in patient], "day": dates.astype(str), "fold": patient % 6, "age": age}
    return pd.DataFrame({**columns, "cue": cue + level, "score": 50 + 10 * (cue + noise)})


def config_for(table, **fields):
    table.to_csv("data.csv", index=False)
    roles = {"target": "score", "protected": "age", "inputs": "cue"}
    return {**QUICK, "task": {"name": "table", "path": "data.csv", **roles, **fields}}


def built(table, seed=0, **fields):
    return training_run.build_task(training_run.checked({**config_for(table, **fields), "seed": seed}))


def values_in_sets(task, column):
    rows = {name: task.origins[name].rows for name in ("train", "validation", "test")}
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(column)))
    return [set(column[part]) for part in rows.values()]


def saved(name):
    return pd.read_csv(f"run/predictions/{name}.csv", dtype={"patient": str})


@pytest.mark.parametrize(("patients", "counts"), [(42, [22, 10, 10]), (60, [38, 10, 12]), (8, [4, 2, 2])])
def test_no_group_is_in_two_sets_and_the_constraint_checks_itself_on_new_ones(patients, counts):
    table = visits(patients)
    task = built(table, groups="patient", inputs=(), drop="day,fold")
    assert list(map(len, values_in_sets(task, table["patient"]))) == counts
    assert set(task.unseen.rows.z[:, 0]).isdisjoint(task.source.rows.z[:, 0])
    assert [column["name"] for column in task.encodings["inputs"]] == ["age", "cue"]
    assert np.mean(np.diff(task.origins["train"].groups) == 0) < 0.5  # batches need shuffled rows
    assert set(built(table, seed=1, groups="patient").origins["test"].rows) != set(task.origins["test"].rows)


@pytest.mark.parametrize("fields", [{}, {"groups": "patient", "split_by": "time"}])
def test_a_split_in_time_tests_on_the_latest_days(fields):
    table = visits().sample(frac=1, random_state=0, ignore_index=True)
    task = built(table, time="day", **fields)
    train, validation, test = values_in_sets(task, table["day"])
    assert max(train) < min(validation) and max(validation) < min(test) and len(test) == 3 and not task.notes


def oversampled():
    """300 different rows, of which the first 30 are there eleven times."""
    table = visits(300, 1)
    return pd.concat([table, *[table[:30]] * 10], ignore_index=True)


@pytest.mark.parametrize("fields", [{}, {"split": "fold", "test_values": "0"}, None])
def test_copies_of_a_row_stay_in_one_set(fields):
    table, copied_shares = oversampled(), []
    for seed in range(10):
        rows = Batch(table["cue"], table["score"], table["age"], table["score"])
        task = make_task(rows, seed=seed) if fields is None else built(table, seed, **fields)
        assert sum(map(len, values_in_sets(task, table["patient"]))) == 300
        assert 60 <= len(task.origins["validation"].rows) <= 70 or fields
        copied_shares.append((table["patient"][task.origins["test"].rows] < "030").mean())
    assert np.mean(copied_shares) == pytest.approx(0.55, abs=0.1)  # as in the table


def test_rows_that_tie_by_chance_are_split_one_by_one(rng):
    inputs, z, target = rng.integers(200, size=3000), rng.integers(2, size=3000), rng.random(3000) < 0.05
    order = np.random.default_rng(0).permutation(3000)
    for cue in (inputs, inputs % 8, rng.normal(size=3000), np.where(target, rng.normal(size=3000), 0)):
        np.testing.assert_array_equal(make_task(Batch(cue, target, z, target)).origins["test"].rows, order[:600])


def test_an_earlier_releases_run_keeps_the_split_that_parted_copies(tmp_path):
    config = training_run.checked(config_for(oversampled()))
    stored = config.to_dict()
    del stored["task"]["weights"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    order = np.random.default_rng(0).permutation(600)
    for folder, is_as_before in ((tmp_path, True), (tmp_path / "new", False)):
        with migrations.as_begun(config, folder):
            assert np.array_equal(training_run.build_task(config).origins["test"].rows, order[:120]) == is_as_before


def test_a_split_column_of_names_or_folds():
    table = visits()
    table["part"] = table["fold"].map({0: "Test", 1: "val"}).fillna("train")
    assert values_in_sets(built(table, split="part"), table["fold"]) == [{2, 3, 4, 5}, {1}, {0}]
    task = built(table, split="fold", test_values="4,5", groups="patient")
    train, validation, _ = values_in_sets(task, table["patient"])
    assert values_in_sets(task, table["fold"])[2] == {4, 5} and train.isdisjoint(validation) and not task.notes
    (note,) = built(table, split="day", test_values="2024-01-01", groups="patient").notes
    assert "of the test set's 42 groups in training" in note


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"split": "fold"}, "holds '0', which is not train.*task.test_values"),
        ({"split": "fold", "test_values": "9"}, "unknown value of fold '9'"),
        ({"split": "fold", "test_values": "1", "validation_values": "1"}, "in both"),
        ({"split": "fold", "validation_values": "1"}, "leaves 0 rows for test"),
        ({"test_values": "1"}, "task.split is not set"),
        ({"split_by": "time"}, "task.time is not set"),
        ({"groups": "patent"}, "did you mean 'patient'"),
        ({"groups": "site"}, "in 2 groups leaves 0 rows for train"),
        ({"time": "site"}, "time must hold numbers or dates"),
        ({"groups": "gappy"}, "gappy has 1"),
        ({"ood": "a/x.csv,b/x.csv"}, "must differ"),
        ({"name": "counterfactual", "groups": "patient"}, "is for a table"),
        ({"name": "dsprites"}, "set task.name=table"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(fields, message):
    table = visits().assign(site=["north", "south"] * 252, gappy=lambda rows: rows["patient"].mask(rows.index == 3))
    with pytest.raises(ValueError, match=message):
        built(table, **fields)


def test_the_held_out_test_counts_patients_and_every_row_is_saved():
    table = visits(each=30)
    table.loc[5, "cue"] = np.nan
    summary = train_and_evaluate(config_for(table, groups="patient", drop_missing=True), "run")
    assert summary["ci_test"]["groups"] == summary["sets"]["test"]["groups"] == 10
    test, rows = saved("test"), pd.concat(map(saved, ("train", "validation", "test"))).set_index("row").sort_index()
    pd.testing.assert_frame_equal(rows.iloc[:, :3], table.drop(5)[["patient", "age", "score"]], check_names=False)
    assert ((test["predicted score"] - test["score"]) ** 2).mean() == pytest.approx(summary["test_mse"], rel=1e-4)
    again = cim.ci_test("predicted score", "age", "score", groups="patient", data=test)
    assert again.effect_size == pytest.approx(summary["test_effect_size"], abs=0.05)
    with pytest.raises(ValueError, match="other contents"):
        table["patient"] = np.roll(table["patient"], 1)
        train_and_evaluate(config_for(table, groups="patient", drop_missing=True), "run")


def test_too_few_groups_train_but_are_not_trusted():
    summary = train_and_evaluate(config_for(visits(8, 30), groups="patient"), "run")
    assert summary["verdicts"] == {"validation": "inconclusive", "test": "inconclusive"}
    assert any("needs 10 groups and these rows have 2" in warning for warning in summary["warnings"])


def test_time_reaches_the_test_and_warnings_name_the_trainers_flags():
    series = visits(1, 1000).assign(age=lambda rows: np.random.default_rng(1).normal(size=len(rows)))
    assert train_and_evaluate(config_for(series, time="day"), "run")["ci_test"]["time_blocks"]
    assert saved("test")["day"].tolist() == series["day"][800:].tolist()
    warnings = " ".join(train_and_evaluate(config_for(pd.concat([series[:100]] * 10)), "copies")["warnings"])
    assert "--config.task.groups" in warnings and "--groups" not in warnings


def classes(rows, agreement, seed):
    rng = np.random.default_rng(seed)
    bird = rng.random(rows) < 0.5
    place = np.where(bird == (rng.random(rows) < agreement), "water", "land")
    return pd.DataFrame({"cue": bird + rng.normal(size=rows), "age": place, "camera": "old", "score": bird})


def test_files_out_of_distribution_have_worst_group_accuracy_and_error_rates():
    classes(300, 0.1, 1).assign(camera="new").to_csv("flipped.csv", index=False)
    classes(300, 0.5, 2).iloc[:, ::-1].to_parquet("even.parquet")
    config = config_for(classes(1000, 0.9, 0), inputs=(), ood="flipped.csv,even.parquet")
    summary = train_and_evaluate(config, "run")
    assert summary["ood_flipped_accuracy"] < summary["ood_even_accuracy"] < summary["test_accuracy"]
    rows = saved("ood_even")
    wrong = (rows["predicted score"] != rows["score"]).groupby([rows["age"], rows["score"]]).mean()
    assert summary["ood_even_worst_group_accuracy"] == pytest.approx(1 - wrong.max())
    assert summary["ood_even_mean_group_accuracy"] == pytest.approx(1 - wrong.mean())
    assert summary["ood_even_error_gap"] == pytest.approx((wrong["land"] - wrong["water"]).abs().max())
    rates = pd.read_csv("run/error_rates.csv").query("set == 'ood_even'").dropna().set_index(["group", "class"])
    assert rates["error_rate"].to_dict() == pytest.approx(wrong.to_dict())
    assert set(pd.read_csv("run/gaps.csv")["group"]) == {"land", "water"}
    assert "camera has 1 levels" in summary["warnings"][0]

    classes(300, 0.1, 3).to_csv("flipped.csv", index=False)
    with pytest.raises(ValueError, match="other contents"):
        train_and_evaluate(config, "run")
    classes(300, 0.1, 3).drop(columns="cue").to_csv("flipped.csv", index=False)
    with pytest.raises(ValueError, match=r"flipped\.csv: unknown column 'cue'"):
        train_and_evaluate(config, "run")


def test_arrays_are_split_and_scored_as_tables_are():
    table = visits()
    arrays = {name: np.array(table[name].tolist()) for name in table}
    np.savez("data.npz", **arrays)
    np.savez("far.npz", cue=arrays["cue"] + 5, score=arrays["score"], age=arrays["age"])
    config = config_for(table, name="arrays", path="data.npz", groups="patient", ood="far.npz")
    summary = train_and_evaluate(config, "run")
    assert summary["ood_mse"] > 2 * summary["test_mse"] and "lacks the groups' columns" in summary["warnings"][0]
    assert saved("test")["row"].tolist() == sorted(built(table, groups="patient").origins["test"].rows)
    assert json.loads(json.dumps(summary)) == summary


def test_make_task_takes_groups_and_time():
    table = visits()
    batch = Batch(table["cue"], table["score"], table["age"], table["score"])
    assert list(map(len, values_in_sets(make_task(batch, groups=table["patient"]), table["patient"]))) == [22, 10, 10]
    train, _, test = values_in_sets(make_task(batch, time=table["day"]), table["day"])
    assert max(train) < min(test)
    with pytest.raises(ValueError, match="for splitting one Batch"):
        make_task(batch, test=batch, groups=table["patient"])
    with pytest.raises(ValueError, match="different lengths"):
        make_task(batch, groups=table["patient"][1:])


@pytest.mark.parametrize("header", ["", "Unnamed: 0"])
def test_an_unnamed_index_is_left_out_and_reported(header):
    table = visits()[["age", "cue", "score"]].rename_axis(header).reset_index(names=[header])
    task = built(table, inputs=())
    assert [column["name"] for column in task.encodings["inputs"]] == ["age", "cue"] and "an index" in task.notes[0]


def test_columns_that_are_merely_numbered_stay_inputs():
    table = visits()[["cue", "fold", "age", "score"]].rename(columns={"cue": "column 1", "fold": "column 2"})
    assert len(built(table, inputs=()).encodings["inputs"]) == 3


@pytest.mark.parametrize(("count", "each"), [(10, 30), (40, 5), (200, 1)])
def test_intervals_cover_when_rows_repeat_units(count, each, rng):
    units, covered = np.repeat(np.arange(count), each), []
    for _ in range(400):
        errors = (rng.normal(size=count)[units] + rng.normal(size=len(units))) / 2**0.5
        low, high = intervals.of_rate(errors > 0.8416, units, np.ones(len(units)))
        least, most = intervals.of_loss(errors**2, units, np.ones(len(units)))
        covered.append([low < 0.2 < high, least < 1 < most])
    rate, loss = np.mean(covered, axis=0)
    assert 0.92 < rate < 0.99 and (0.85 if count == 10 else 0.91) < loss < 0.99  # few skewed units cover less


def test_quantities_are_cut_at_training_quartiles_and_codes_are_not():
    groups = in_groups(number("age", [-5.0, 25, 26, 500]), np.arange(101.0))
    assert groups.labels() == ["up to 25", "up to 25", "25 to 50", "above 75"]
    assert in_groups(number("sex", [1.0, 0]), np.array([0.0] * 99 + [1])).labels() == ["1", "0"]


def test_another_spelling_of_a_held_out_value_is_not_trained_on():
    table = visits()
    with pytest.raises(ValueError, match="'TEST' beside the held-out 'test'"):
        built(table.assign(part=np.resize(["a", "a", "test", "TEST"], len(table))), split="part", test_values="test")
