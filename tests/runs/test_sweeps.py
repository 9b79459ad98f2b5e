import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT

from ci_measures.cli.config_flags import load_config
from ci_measures.cli.main import main
from ci_measures.runs import training_run
from ci_measures.runs.sweeps import choice, paper_tables, report, sweep, tradeoff
from ci_measures.system.plots import save
from ci_measures.training import default_config, step
from experiments.figures.__main__ import run as figures
from experiments.figures.drawing import DRAWINGS

SMALL = ["--config.steps=30", "--config.batch_size=32", "--config.task.holdout=100", "--config.task.eval_size=100"]
SMALL += ["--config.model.kwargs.hidden=()"]


@pytest.fixture
def drawn(monkeypatch):
    """The first figure that each of the two plotting modules saved."""
    figures = {}
    for module in (report, tradeoff):
        monkeypatch.setattr(module, "save", lambda f, path, module=module: save(figures.setdefault(module, f), path))
    return figures


def test_a_sweep_compiles_once_survives_a_failure_and_resumes(tmp_path, drawn):
    grid = [
        "--sweep.regularizer.gamma=1,10",
        "--sweep.regularizer.bandwidth_z=1,2",
        "--sweep.optimizer.learning_rate=1e-3,1e30",
    ]
    command = ["sweep", f"--config={ROOT}/configs/counterfactual.py", f"--workdir={tmp_path}", *SMALL, *grid]
    compiled = step.train_steps._cached._cache_size()
    assert main([*command, "--config.regularizer.name=plain_circe"]) == 1
    assert step.train_steps._cached._cache_size() == compiled + 1
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["status"].tolist() == ["ok", "failed"] * 4 and "non-finite" in table["error"][1]
    finished = table[table["status"] == "ok"]
    for figure, x in ((drawn[report], "regularizer.gamma"), (drawn[tradeoff], "test_effect_size")):
        curves = figure.axes[0].get_legend_handles_labels()[0][:2]
        for curve, (_, runs_of_width) in zip(curves, finished.groupby("regularizer.bandwidth_z"), strict=True):
            np.testing.assert_allclose(curve.get_xydata(), runs_of_width[[x, "test_mse"]])
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("tradeoff.png", "results.png"))

    kept, lost = (tmp_path / name / "summary.json" for name in table["run"][[0, 2]])
    written = kept.stat().st_mtime_ns
    lost.unlink()
    main([*command, "--config.regularizer.name=plain_circe"])
    assert kept.stat().st_mtime_ns == written and pd.read_csv(tmp_path / "results.csv").equals(table)


def test_a_study_runs_in_worker_processes(tmp_path, start, finish):
    grid = "--sweep.law=circle", "--sweep.dependent=false,true", "--config.repeats=20", "--config.rows=100"
    finish(
        start(
            "-m", "experiments.sweep", "--config=configs/calibration.py", f"--workdir={tmp_path}", "--workers=2", *grid
        )
    )
    level, power = pd.read_csv(tmp_path / "results.csv")["rejection_rate"]
    assert level <= 3 / 20 and power == 1  # a test of level 0.05 rejects more often with probability 0.016


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.py")), ids=lambda path: path.stem)
def test_every_shipped_sweep_is_valid(path, tmp_path):
    config, names = load_config(str(path), {})
    assert len(sweep.plan(config, names["get_sweep"](), tmp_path, names.get("check", training_run.checked))) > 10


WITHIN, BEYOND, OPEN = "within", "beyond", "inconclusive"
FIELDS = ["regularizer.gamma", "regularizer.bandwidth_z", "seed"]


def three_settings(**changes):
    """Two seeds of each. The second setting is the more accurate of those that pass, but not on every seed."""
    table = {"regularizer.gamma": np.repeat([1, 10, 10], 2), "regularizer.bandwidth_z": np.repeat([1, 1, 2], 2)}
    table |= {"seed": [0, 1] * 3, "status": "ok", "method": "CIRCE", "margin": 0.1, "test_verdict": WITHIN}
    table |= {"validation_mse": [1, 1, 1.5, 2.6, 2.5, 2.5], "validation_constant_mse": 4}
    table |= {"validation_effect_size": np.repeat([0.5, 0.05, 0], 2), "validation_verdict": [BEYOND] * 2 + [WITHIN] * 4}
    return pd.DataFrame(table | changes)


@pytest.mark.parametrize(
    ("changes", "chosen", "reason"),
    [
        ({}, [2, 3], ""),
        ({"validation_verdict": [BEYOND, WITHIN, OPEN, WITHIN, WITHIN, WITHIN]}, [4, 5], ""),
        (
            {"validation_verdict": OPEN},
            [4, 5],
            "least dependent is chosen. Over its seeds, the chosen setting's verdicts are 2 inconclusive on val",
        ),
        ({"validation_verdict": BEYOND, "validation_constant_mse": 2.4}, [2, 3], "2 beyond on validation"),
        ({"ood_verdict": BEYOND, "ood_constant_mse": 4}, [2, 3], "2 beyond on ood"),
        ({"tolerance": [0.4, 0.4, 0.2, 0.2, 0, 0], "validation_effect_size_high": 0.15}, [4, 5], ""),
        ({"status": ["ok"] * 3 + ["failed"] + ["ok"] * 2}, [4, 5], ""),
        ({"validation_accuracy": np.repeat([0.9, 0.6, 0.7], 2), "validation_constant_accuracy": 0.7}, [4, 5], ""),
        ({"validation_constant_mse": 1}, [], "none is better than a constant"),
        ({"test_mse": [1, 1, 5, 5, 1, 1], "test_constant_mse": 4}, [], "constant on the test rows"),
        ({"method": "no penalty"}, [0, 1], ""),
    ],
)
def test_one_setting_is_chosen_and_a_weak_verdict_is_named(changes, chosen, reason):
    marks, remarks = choice.choose(three_settings(**changes), FIELDS)
    assert np.flatnonzero(marks).tolist() == chosen
    assert [reason in remark for remark in remarks] == [True] * bool(reason)


def test_each_method_and_each_task_has_its_own_choice():
    parts = [three_settings(method=method, **{"task.law": law}) for method in "ab" for law in "cd"]
    marks, _ = choice.choose(pd.concat(parts, ignore_index=True), [*FIELDS, "task.law"])
    assert marks.tolist() == [False, False, True, True, False, False] * 4


def test_a_papers_tables_and_plots_show_the_figures_of_classes(tmp_path, drawn):
    figures = {"test_accuracy": [0.8, 0.9] * 3, "test_worst_group_accuracy": 0.5, "test_mse": 0.2}
    table = three_settings(method="50% a_b|$c$", test_effect_size=0.1, test_verdict=[WITHIN, OPEN] * 3, **figures)
    paper_tables.write(paper_tables.of_sweep(table, FIELDS), tmp_path / "means")
    markdown, latex = ((tmp_path / name).read_text().splitlines() for name in ("means.md", "means.tex"))
    assert markdown[0].endswith("seeds | test accuracy | test worst group accuracy | test effect size | test verdict |")
    assert markdown[2].startswith(r"| 50% a\_b\|\$c\$ | 1 | 1 | 2 | 0.850 ± 0.071 | 0.500 ± 0.000 |")
    assert latex[5].startswith(r"50\% a\_b\textbar{}\$c\$ & 1 & 1 & 2 & 0.850 $\pm$ 0.071 & ")
    assert latex[5].endswith(r"1 within, 1 inconclusive \\") and len(latex) == 10

    table["regularizer.gamma"], table["regularizer.bandwidth_z"] = np.repeat([100, 101, 10_000], 2), 1
    for module in (report, tradeoff):  # every point lies in the same place
        module.plot(table, FIELDS, tmp_path / "plot.png")
        assert [axes.get_ylabel().replace("_", " ") for axes in drawn[module].axes[:2]] == [
            "test accuracy",
            "test worst group accuracy",
        ]
    for labels, count in ((drawn[report].axes[0].get_xticklabels(), 2), (drawn[tradeoff].axes[0].texts, 3)):
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) == count and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ({}, "constraint"),
        ({"gamma": 10.0}, "normalized_circe"),
        ({"bandwidth_z": 0.5}, "normalized_circe"),
        ({"gamma": 10.0, "normalized": False}, "plain_circe"),
        ({"gamma": 10.0, "biased": True}, "plain_circe"),
        ({"name": "hscic", "normalized": False}, "hscic"),
    ],
)
def test_a_stored_sweep_resumes_under_its_methods_names(stored, name, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/v1-run", tmp_path / "name=circe-0123ab")
    old = json.loads((folder / "config.json").read_text())
    old["regularizer"] |= stored
    (folder / "config.json").write_text(json.dumps(old))
    config = training_run.checked(old)
    assert config.regularizer.name == name and "normalized" not in config.regularizer
    grid = {"regularizer.name": [name], "seed": [0, 1]}
    same, other = sweep.plan(config, [grid], tmp_path, training_run.checked, default_config())
    assert same.workdir == folder != other.workdir


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["gamma=1", "biased=true"], "name=plain_circe"),
        (["bandwidth_z=1"], "name=normalized_circe"),
        (["name=reweight", "criterion=demographic_parity"], "name=constraint"),
        (["normalized=false"], "name to plain_circe"),
    ],
)
def test_a_field_of_another_method_is_refused_with_the_name_to_use(flags, remedy, tmp_path, capsys):
    assert main(["train", f"--workdir={tmp_path}", *(f"--config.regularizer.{flag}" for flag in flags)]) == 1
    assert remedy in capsys.readouterr().err


def test_a_sweep_of_a_table_draws_the_trade_off_keeps_warnings_and_notices_new_data(
    tmp_path, monkeypatch, rng, capsys, drawn
):
    monkeypatch.chdir(tmp_path)
    x, z, noise = rng.normal(size=(3, 1000))
    data = pd.DataFrame({"x": x, "z": z, "y": x + z + noise})
    data.to_csv("data.csv")
    task = (f"--config.task.{flag}" for flag in ("name=table", "path=data.csv", "target=y", "protected=z"))
    command = ["sweep", "--workdir=.", *task, "--config.steps=100", "--config.model.kwargs.hidden=()"]
    command += ["--config.optimizer.learning_rate=0.05", "--sweep.regularizer.gamma=1,10"]
    assert main(command) == 0 and "in 2 of 2 runs: 'column 1' has no name" in capsys.readouterr().out
    table, plain = pd.read_csv("results.csv"), pd.read_csv("unpenalised/results.csv")
    assert table["warnings"].str.contains("as an index").all() and table["chosen"].sum() == 1
    assert set(table["test_verdict"]) <= {"within", "beyond", "inconclusive"}
    assert (table["validation_effect_size_high"] > table["validation_effect_size"]).all()  # the choice reads it
    assert [Path(name).read_text().count("normalised CIRCE") for name in ("means.md", "chosen.tex")] == [2, 1]
    assert "| no penalty |" in Path("chosen.md").read_text()
    axes = drawn[tradeoff].axes[0]
    shown = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    points = table[["test_effect_size", "test_mse"]]
    np.testing.assert_allclose(shown["normalised CIRCE, by γ"].get_xydata(), points)
    np.testing.assert_allclose(shown["no penalty"].get_xydata(), plain[points.columns])
    np.testing.assert_allclose(shown["chosen on validation rows"].get_offsets(), points[table["chosen"]])
    assert shown["best constant"].get_ydata()[0] == pytest.approx(table["test_constant_mse"][0])
    np.testing.assert_allclose(axes.lines[0].get_ydata()[3:], table.loc[0, ["test_mse_low", "test_mse_high"]].tolist())

    for path in Path().glob("gamma*/summary.json"):  # as the first release wrote it
        summary = json.loads(path.read_text())
        first = [f"{name}_{key}" for name in ("test", "validation") for key in ("mse", "pvalue", "effect_size")]
        path.write_text(json.dumps({key: summary[key] for key in (*first, "penalty", "gamma", "ci_test")}))
    assert main(command) == 0
    assert "not judged" in capsys.readouterr().out
    for column in ("validation_constant_mse", "test_effect_size_high"):
        assert pd.read_csv("results.csv")[column].equals(table[column])

    for changed in (data[1:], data.assign(y=2 * data["y"])):
        changed.to_csv("data.csv")
        assert main(command) == 1 and "other contents of data.csv" in capsys.readouterr().err
    Path("means.md").write_text("My notes")
    assert main(command) == 1 and "means.md was not written by a sweep" in capsys.readouterr().err


def test_a_figure_is_made_and_one_without_data_is_skipped(tmp_path, capsys):
    assert figures(["witnesses", "cars", "--quick", f"--workdir={tmp_path}", f"--data-dir={tmp_path}"]) == 0
    assert "cars: skipped" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"witnesses.csv", "witnesses.png", "witnesses.pdf"}
    table = pd.read_csv(tmp_path / "witnesses.csv")
    assert abs(table["x"].corr(table["z"])) < 0.15 and table["f_given_y"].corr(table["g_given_y"]) > 0.25


@pytest.mark.parametrize("name", sorted(set(DRAWINGS) - {"witnesses"}))
def test_the_documented_figures_draw_from_their_numbers(name):
    figure = DRAWINGS[name](pd.read_csv(ROOT / "docs" / "figures" / f"{name}.csv"))
    assert all(axes.has_data() for axes in figure.axes)


def test_the_constraint_is_swept_and_drawn_beside_a_penalty(tmp_path, drawn):
    grid = "--sweep.regularizer.gamma=None,0,1", "--config.task.name=counterfactual"
    assert main(["sweep", f"--workdir={tmp_path}", *SMALL, *grid]) == 0
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["method"].tolist() == ["CIRCE constraint", "normalised CIRCE", "normalised CIRCE"]
    level, curve = drawn[report].axes[0].lines
    assert "constraint" in level.get_label() and level.get_ydata()[0] == pytest.approx(table["test_mse"][0])
    assert len(curve.get_xdata()) == 2


def test_a_sweep_clears_an_optional_field_that_its_config_file_sets(tmp_path):
    config, names = load_config(f"{ROOT}/configs/dsprites_paper.py", {})
    jobs = sweep.plan(config, names["get_sweep"](), tmp_path, training_run.checked)
    ridges = {job.config.regularizer.name: job.config.regularizer.ridge for job in jobs}
    assert ridges["hscic"] is None and ridges["plain_circe"] == pytest.approx(1 / 5898)
    assert load_config(f"{ROOT}/configs/dsprites_paper.py", {"regularizer.gamma": "None"})[0].regularizer.gamma is None
