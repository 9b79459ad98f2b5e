"""Check that JAX's accelerator gives the CPU's results, and time the two. The accelerator gets a process of its own."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from absl import app

from ci_measures import CirceConstraint
from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from experiments import keep_flags
from experiments.benchmark import cases
from experiments.benchmark.cases import Call

# Errors relative to the CPU's largest value.
_ROUND_OFF = 2e-3  # float32 sums in another order; the products of a statistic ask for full precision
_LOOSE = 3e-2  # a network's products may be TF32 or bfloat16, and round-off can move a bootstrap draw past a statistic
_WARM_CALLS = 3


class Check(NamedTuple):
    prepare: Callable[[], Call]
    compared: Callable[[Any], Sequence[Any]]  # arrays from the call's result
    allowed: float


def _rows(count: int) -> np.ndarray:
    y, noise, spare = np.random.default_rng(0).normal(size=(3, count, 1)).astype(np.float32)
    return np.stack([y + noise + spare, y + noise, y])


def _pytorch() -> Call:
    """Steps of the bridge, on the last GPU that both libraries see: a tensor there is not on the current device."""
    from ci_measures.integrations.pytorch import TorchConstraint
    from ci_measures.integrations.pytorch.autograd import torch

    device = f"cuda:{torch.cuda.device_count() - 1}" if jax.default_backend() == "gpu" else "cpu"
    x, z, y = torch.tensor(rows := _rows(1024), device=device)
    fitted = CirceConstraint.fit(z=rows[1], y=rows[2])

    def call() -> Any:
        first, second, features = TorchConstraint(fitted), TorchConstraint(fitted), x.clone().requires_grad_()
        first(x, z=z, y=y)
        second.load_state_dict(first.state_dict())
        term = second(features, z=z, y=y)
        term.backward()
        return term.item(), features.grad.cpu().numpy()

    return call


def _resumed() -> Call:
    """A run's losses, with those after its last checkpoint but one repeated from there."""
    import optax

    from ci_measures.datasets.batch import Batch
    from ci_measures.training import make_task, models, train

    logging.disable(logging.WARNING)  # Orbax reports every file that it touches
    x, z, y = _rows(400)
    task, constraint = make_task(Batch(x, y, z, y)), CirceConstraint.fit(z=z, y=y)
    settings: dict[str, Any] = {"steps": 4, "batch_size": 64, "log_every": 2, "checkpoint_every": 2, "progress": False}
    optimizer = optax.adam(0.01)

    def losses(folder: str) -> list[float]:
        model = models.build("mlp", {"hidden": [8]}, task.input_shape, task.outputs, 0)
        return [
            line["task_loss"] for line in train(task, model, constraint, optimizer, workdir=folder, **settings).curves
        ]

    def call() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            whole = losses(folder)
            shutil.rmtree(Path(folder, "checkpoints", "4"))
            if not relative_error([whole], [resumed := losses(folder)]) <= _ROUND_OFF:
                raise FloatingPointError(f"a run's losses were {whole}, and {resumed} once it was resumed")
        return [resumed]

    return call


_BATCH = {"batch": 1024, "fit_rows": 5898}
_CHECKS = {
    "penalty": Check(partial(cases.penalty, "ours", **_BATCH), list, _ROUND_OFF),
    "constraint": Check(partial(cases.constraint, "constraint", **_BATCH), lambda r: [r[0][0], r[1]], _ROUND_OFF),
    "batched": Check(partial(cases.simulation, "batched", tests=100, rows=400, options="fixed"), lambda r: [r], _LOOSE),
    "wide": Check(partial(cases.test, "ours", rows=2000, y_columns=20), lambda r: [r.statistic], _ROUND_OFF),
    "long": Check(partial(cases.test, "ours", rows=300_000), lambda r: [r.statistic], _ROUND_OFF),
    "training": Check(partial(cases.step, "circe", batch=1024, steps=5), lambda r: [r[1]["task_loss"]], _LOOSE),
    "resumed": Check(_resumed, list, _LOOSE),
    "pytorch": Check(_pytorch, list, _ROUND_OFF),
}


def measure(name: str) -> dict[str, Any]:
    """Return one check's values and time, on this process's devices."""
    check = _CHECKS[name]
    call = check.prepare()
    values = [np.ravel(array).tolist() for array in check.compared(call())]
    seconds = np.median(timeit.repeat(call, number=1, repeat=_WARM_CALLS))
    return {"values": values, "seconds": seconds, "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}"}


def _python(code: str, **environment: str) -> str:
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise ChildProcessError(f"exit status {done.returncode}; the traceback is above")
    return done.stdout.splitlines()[-1]


def relative_error(expected: Sequence[Any], found: Sequence[Any]) -> float:
    """Return the largest over the arrays. It is NaN if a value is."""
    tiny = np.finfo(float).tiny
    pairs = zip(expected, found, strict=True)
    return float(np.max([np.abs(np.subtract(a, b)).max() / max(np.abs(a).max(), tiny) for a, b in pairs]))


def run(arguments: Sequence[str]) -> int:
    parser = Parser("scripts/check-accelerator", __doc__)
    parser.add_argument("checks", nargs="*", help=", ".join(_CHECKS))
    parser.add_argument("--simulate", type=int, metavar="N", help="stand N CPU devices in for the accelerator")
    options = parser.parse_args(arguments)
    for name in options.checks:
        checks.one_of("check", name, _CHECKS)
    jax.config.update("jax_platforms", "cpu")  # in this process alone
    other = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(options.simulate)} if options.simulate else {}
    if not other and _python("import jax; print(jax.default_backend())") == "cpu":
        raise ValueError('JAX finds no accelerator: install one of "jax[cuda13]", "jax[cuda12]" or "jax[tpu]"')
    failures = 0
    for name in options.checks or _CHECKS:
        code = f"import json, experiments.accelerator as a; print(json.dumps(a.measure({name!r})))"
        try:
            expected, found = measure(name), json.loads(_python(code, **other))
        except ChildProcessError as failure:
            failures += 1
            print(f"{name:12}FAILED   {failure}", flush=True)
            continue
        error, allowed = relative_error(expected["values"], found["values"]), _CHECKS[name].allowed
        failures += not error <= allowed
        print(
            f"{name:12}{'agrees' if error <= allowed else 'DIFFERS':9}error {error:.1e} (allowed {allowed:.0e})   "
            f"CPU {expected['seconds']:.3g} s, {found['devices']} {found['seconds']:.3g} s: "
            f"{expected['seconds'] / found['seconds']:.2g} times as fast",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
