"""Files written by each released format still open, and give the values that they gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ci_measures as cim
from ci_measures.training import predict, train_and_evaluate

STORED = Path(__file__).parent / "stored"
VALUES = json.loads((STORED / "v1-values.json").read_text())


@pytest.mark.parametrize("name", ["Circe", "NormalizedCirce", "Hscic", "Gcm", "Hsic"])
def test_a_saved_penalty(name):
    y = np.linspace(-1, 1, 24)
    z = np.cos(7 * y)
    assert float(cim.Penalty.load(STORED / f"v1-{name}.npz")(z + y, z=z, y=y)) == pytest.approx(VALUES[name], rel=1e-3)


def test_a_run_folder_predicts_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert predict("v1-run", "table.csv")["t"][:3].tolist() == pytest.approx(VALUES["predictions"], rel=1e-4)
    config, summary = (json.loads(Path("v1-run", name).read_text()) for name in ("config.json", "summary.json"))
    Path("v1-run", "summary.json").unlink()
    assert train_and_evaluate(config, "v1-run")["test_mse"] == pytest.approx(summary["test_mse"], rel=1e-4)
