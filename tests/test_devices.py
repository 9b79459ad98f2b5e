"""One device, four simulated devices, and two real processes on loopback give the same results."""

import json
import shutil
import socket

import pytest

from ci_measures.training import metrics

SETTINGS = {
    "steps": 4,
    "log_every": 2,
    "checkpoint_every": 2,
    "batch_size": 64,
    "task.holdout": 200,
    "task.eval_size": 64,
    "regularizer.gamma": 10,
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


def train(workdir):
    return ("-m", "experiments.train", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in SETTINGS.items()))


def figures(workdir):
    curves = [line[name] for line in metrics.read(workdir) for name in ("task_loss", "penalty")]
    return [*curves, json.loads((workdir / "summary.json").read_text())["ood_mse"]]


def test_training_agrees_and_resumes_on_another_device_count(tmp_path, start, finish):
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
