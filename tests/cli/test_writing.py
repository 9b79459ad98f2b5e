"""A command replaces only what it wrote itself or was told to, and never a file that it reads."""

import hashlib
import importlib.metadata
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from ci_measures.cli.main import guarded, main
from ci_measures.data.tables.writing import write_table
from ci_measures.records import outputs
from ci_measures.runs.sweeps import executors
from ci_measures.system import files

STUDY = """
import json
from ml_collections import ConfigDict

def get_config():
    return ConfigDict({"size": 1, "task": {"path": ""}})

def check(config):
    pass

def run(config, workdir):
    workdir.mkdir()
    (workdir / "config.json").write_text(config.to_json())
    (workdir / "summary.json").write_text(json.dumps({"test_mse": config.size**2}))
"""
PREDICT = ["predict", "new.csv", "--workdir=v1-run"]


@pytest.fixture(autouse=True)
def beside_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored", tmp_path / "stored"))
    shutil.copy("table.csv", "new.csv")
    Path("study.py").write_text(STUDY)


def test_a_sweep_replaces_only_its_own_results(capsys):
    sweep = ["sweep", "--config=study.py", "--sweep.size=1,2"]
    for name in ("results.csv", "results.png"):
        Path(name).write_text("run,status,error\n1,ok,\n")
        assert main([*sweep, "--workdir=."]) == 1 and f"{name} was not written by a sweep" in capsys.readouterr().err
        assert Path(name).read_text() == "run,status,error\n1,ok,\n"
        Path(name).unlink()
    assert main([*sweep, "--workdir=."]) == main([*sweep[:2], "--sweep.size=3", "--workdir=."]) == 0
    assert pd.read_csv("results.csv")["test_mse"].tolist() == [9]
    assert main([*sweep[:2], "--sweep.size=4", "--config.task.path=results.csv", "--workdir=."]) == 1
    assert "which is an input" in capsys.readouterr().err
    Path("outputs.sha256").unlink()  # as an earlier release left it
    Path("results.csv").write_text(annotated := Path("results.csv").read_text() + "my note\n")
    assert main([*sweep, "--workdir=."]) == 0
    assert [path.read_text() for path in Path().glob("before-upgrade-*/results.csv")] == [annotated]
    Path("results.csv").write_text(edited := Path("results.csv").read_text().replace("ok", "good"))
    assert main([*sweep, "--workdir=."]) == 1 and Path("results.csv").read_text() == edited


def test_an_earlier_releases_run_owns_its_outputs_only_once_it_has_trained():
    names = ["training.png", "gaps.csv", "predictions/test.csv"]
    outputs.check(Path("v1-misread"), names)
    shutil.rmtree("v1-misread/checkpoints/20")
    for name in names:
        with pytest.raises(ValueError, match="was not written by"):
            outputs.check(Path("v1-misread"), [name])


@pytest.mark.parametrize("output", ["table.csv", "link.csv", "new.csv", "v1-run/own.csv"])
def test_predict_spares_what_the_run_reads(output, capsys, monkeypatch):
    os.link("table.csv", "link.csv")
    Path("v1-run/own.csv").symlink_to("metrics.jsonl")
    before = Path(output).read_bytes()
    monkeypatch.chdir("..")
    assert main(["predict", "stored/new.csv", "--workdir=stored/v1-run", f"--output=stored/{output}"]) == 1
    assert "would overwrite" in capsys.readouterr().err and Path("stored", output).read_bytes() == before


def test_an_output_keeps_its_mode_its_link_and_the_format_of_its_name(capsys):
    Path("private.csv").touch(0o600)
    Path("link.csv").symlink_to("private.csv")
    assert main([*PREDICT, "--output=link.csv"]) == main([*PREDICT, "--output=o.parquet"]) == 0
    assert Path("link.csv").is_symlink() and Path("private.csv").stat().st_mode & 0o777 == 0o600
    pd.testing.assert_frame_equal(pd.read_csv("private.csv"), pd.read_parquet("o.parquet"))
    assert main([*PREDICT, "--output=o.xlsx"]) == 1 and ".parquet" in capsys.readouterr().err


def test_keys_stay_as_they_are_and_formulas_do_not_run():
    kept, escaped = (
        ["+4420000000", "+44 (20) 700-1", "+", "-", "-3", "-1e-5", "-A12", "@bob", "-kXy_3"],
        ["=1+1", "\t=A1", "-a|b!c", "@f(1)", "+1+A1"],
    )
    (warning,) = write_table(pd.DataFrame({"=key": kept + escaped}), Path("t.csv"))
    assert warning.startswith("5 cells") and ".parquet" in warning
    assert pd.read_csv("t.csv", dtype=str)["'=key"].tolist() == kept + ["'" + text for text in escaped]


def test_two_outputs_cannot_share_a_file(capsys):
    Path("s.csv").symlink_to("s.png")
    assert main(["screen", "table.csv", "--target=t", "--output=s.csv", "--plot=v1-run/../s.png"]) == 1
    assert "both name" in capsys.readouterr().err and not Path("s.png").exists()


@pytest.mark.parametrize("command", [["train"], ["sweep", "--config=study.py", "--sweep.size=1"]])
def test_an_address_is_no_folder(command, capsys):
    assert main([*command, "--workdir=gs://bucket/run", *(["--config.task.name=table"] * (len(command) == 1))]) == 1
    assert "cannot write to gs://" in capsys.readouterr().err and not Path("gs:").exists()


def test_a_full_disk_is_named_and_leaves_the_old_file(capsys):
    def fill(_):
        with files.replacing("new.csv"):
            raise OSError(28, "No space left on device")

    assert guarded(fill, []) == 1 and capsys.readouterr().err == "error: new.csv: No space left on device\n"
    assert Path("new.csv").read_bytes() == Path("table.csv").read_bytes() and not list(Path().glob(".partial*"))


def test_slurm_is_given_no_line_break_and_its_refusal_is_one_line(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    for name in ("srun", "sbatch"):
        (tmp_path / name).write_text("#!/bin/sh\necho invalid partition >&2; exit 1\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    for options in ({"comment": "a\nb"}, {"additional_parameters": {"mail-user": "a\nb"}}):
        with pytest.raises(ValueError, match="line break"):
            list(executors.on_slurm(str.upper, ["job"], tmp_path, options))
    with pytest.raises(ChildProcessError, match="could not be submitted: invalid partition"):
        list(executors.on_slurm(str.upper, ["job"], tmp_path, {}))


def test_output_is_utf_8_in_any_code_page(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    assert guarded(lambda _: print("γ"), []) == 0 and written.getvalue().decode() == "γ\n"


def test_a_result_names_the_version_and_its_input(capsys):
    assert main(["test", "table.csv", "--x=t", "--z=b", "--json"]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["input_sha256"] == hashlib.sha256(Path("table.csv").read_bytes()).hexdigest()
    assert record["version"] == importlib.metadata.version("ci-measures")
