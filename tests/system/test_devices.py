"""One device, four simulated devices, and two real processes on loopback give the same results."""

import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import ci_measures as cim
from ci_measures.cli.main import main
from ci_measures.system import overrides
from ci_measures.training import checkpoints, default_config, metrics, train_and_evaluate
from ci_measures.training.scoring import report

TABLE = str(Path(__file__).parents[1] / "stored" / "table.csv")
SETTINGS = {"steps": 4, "log_every": 1, "checkpoint_every": 2, "batch_size": 16, "model.kwargs.hidden": [4]}
METHODS = {
    "penalty": {"regularizer.gamma": 10, "task.holdout": 64, "task.eval_size": 32, "model.name": "mlp"},
    "constraint": {"task.name": "table", "task.path": TABLE, "task.target": "t", "task.protected": "b"},
}


def loopback():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def train(folder, method, *flags):
    fields = (f"--config.{field}={value}" for field, value in (SETTINGS | METHODS[method]).items())
    assert main(["train", f"--workdir={folder / method}", *fields, *flags]) == 0


def large_statistic():
    y, a, b = np.random.default_rng(0).normal(size=(3, 52_000))
    return cim.ci_test(np.sin(y) + a, y + b + 0.005 * a, y, draws=99).statistic


def stop_early(folder):
    """Process 0 alone gets SIGTERM, in the third step. Return the checkpoints that this leaves."""
    config = overrides.updated(default_config(), SETTINGS | METHODS["constraint"])
    with pytest.raises(InterruptedError, match="after step 3"):
        train_and_evaluate(
            config, folder, callback=lambda line: line["step"] == 2 and os.kill(os.getpid(), signal.SIGTERM)
        )
    return checkpoints.steps(folder)


def everything(folder, *cluster):
    """A process is slow to start, so each does all the work. It stays in the cluster that its first command joins."""
    train(folder, "penalty", *cluster)
    stopped_at = stop_early(folder / "constraint") if cluster else None
    train(folder, "constraint")
    return {"statistic": large_statistic(), "stopped_at": stopped_at}


def figures(workdir):
    curves = [line[name] for line in metrics.read(workdir) for name in ("task_loss", "penalty")]
    summary = json.loads((workdir / "summary.json").read_text())
    return [*curves, summary["test_mse"], summary["ood_mse"] or 0]


@pytest.mark.usefixtures("unchecked_shapes")
def test_training_and_the_large_test_agree_and_resume_elsewhere(tmp_path, start, finish):
    one, four, two, moved = (tmp_path / name for name in ("one", "four", "two", "moved"))
    simulated = start(__file__, four, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    expected, found = everything(one), [finish(simulated)]
    cluster = f"--coordinator={loopback()}", "--processes=2"
    processes = [start(__file__, two, *cluster, f"--process-id={i}", JAX_PLATFORMS="cpu") for i in range(2)]
    shutil.copytree(four, moved)
    for method in METHODS:
        shutil.rmtree(moved / method / "checkpoints" / "4")
        (moved / method / "summary.json").unlink()
        train(moved, method)
    found = [json.loads(output.splitlines()[-1]) for output in (*found, *map(finish, processes))]

    assert [result["statistic"] for result in found] == pytest.approx([expected["statistic"]] * 3, rel=1e-4)
    assert max(found[1]["stopped_at"]) == 3
    for workdir in (folder / method for folder in (four, two, moved) for method in METHODS):
        assert figures(workdir) == pytest.approx(figures(one / workdir.name), rel=2e-3, abs=1e-5), workdir


if __name__ == "__main__":
    report.plot = lambda *_: None  # as the fixture `unplotted` does
    print(json.dumps(everything(Path(sys.argv[1]), *sys.argv[2:])))
