"""One device, four simulated devices, and two real processes on loopback give the same results."""

import functools
import json
import shutil
import socket

import pytest
from conftest import ROOT

from ci_measures.training import metrics

STORED = ROOT / "tests" / "stored"
SETTINGS = {
    "steps": 4,
    "log_every": 2,
    "checkpoint_every": 2,
    "batch_size": 64,
    "task.holdout": 200,
    "task.eval_size": 64,
}
LARGE_TEST = """
import sys
import jax, numpy as np
if len(sys.argv) > 1:
    address = sys.argv[1]
    jax.distributed.initialize(
        address, 2, int(sys.argv[2]), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
import ci_measures as cim
y, a, b = np.random.default_rng(0).normal(size=(3, 70_000))
print(cim.ci_test(np.sin(y) + a, y + b + 0.005 * a, y).statistic)
"""


def loopback():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{listener.getsockname()[1]}"


def command(settings, workdir):
    return ("-m", "experiments.train", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in settings.items()))


def figures(workdir):
    curves = [line[name] for line in metrics.read(workdir) for name in ("task_loss", "penalty")]
    summary = json.loads((workdir / "summary.json").read_text())
    return [*curves, summary["test_mse"], summary["ood_mse"] or 0]


@pytest.mark.parametrize("method", ["penalty", "constraint"])
def test_training_agrees_and_resumes_on_another_device_count(method, tmp_path, start, finish):
    table = {"task.name": "table", "task.path": STORED / "table.csv", "task.target": "t", "task.protected": "b"}
    changes = {"regularizer.gamma": 10} if method == "penalty" else {**table, "batch_size": 16}
    train = functools.partial(command, SETTINGS | changes)
    one, four, two, moved = (tmp_path / name for name in ("one", "four", "two", "moved"))
    cpu, cluster = {"JAX_PLATFORMS": "cpu"}, (f"--coordinator={loopback()}", "--processes=2")
    finish(start(*train(four), JAX_NUM_CPU_DEVICES="4", **cpu))
    shutil.copytree(four, moved)
    shutil.rmtree(moved / "checkpoints" / "4")
    (moved / "summary.json").unlink()
    for workdir in (one, moved):
        finish(start(*train(workdir), **cpu))
    for process in [start(*train(two), *cluster, f"--process-id={i}", **cpu) for i in range(2)]:
        finish(process)
    for workdir in (four, two, moved):
        assert figures(workdir) == pytest.approx(figures(one), rel=2e-3, abs=1e-5)


def test_the_large_test_agrees(start, finish):
    cpu, address = {"JAX_PLATFORMS": "cpu"}, loopback()
    outputs = [finish(start("-c", LARGE_TEST, JAX_NUM_CPU_DEVICES=count, **cpu)) for count in "14"]
    outputs += map(finish, [start("-c", LARGE_TEST, address, i, **cpu) for i in range(2)])
    one, *others = (float(output.splitlines()[-1]) for output in outputs)
    assert others == pytest.approx([one] * 3, rel=1e-4)
