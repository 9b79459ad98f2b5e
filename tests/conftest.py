import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jaxtyping
import numpy as np
import pytest
import shapes

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"

# Most programs here run for far less time than it takes to optimise them. Child processes inherit these settings.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version__.startswith("0.10."):  # XLA aborts on a flag that it has dropped
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
shapes.install()


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """Commands cache compilations; tests must not fill the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised():
    """For tests whose programs run long enough to repay XLA's optimisations."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def standard_promotion():
    """For a user's own loop: Optax mixes its integer count with floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def unchecked_shapes():
    """For tests that repeat one path hundreds of times."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture(scope="session")
def shared():
    """Finds a file of real data or reference values, or skips the test."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs ../shared/{name}")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def reference(shared):
    record = json.loads(shared("reference/authors_values.json").read_text())
    for part in ("fit", "test"):
        record[part] = {name: np.array(values) for name, values in record[part].items()}
    return record


@pytest.fixture(scope="session")
def start():
    """Starts Python in a process of its own, which is ended when the tests are."""
    processes = []

    def launch(*arguments, cwd=ROOT, **environment):
        command = [sys.executable, *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": str(ROOT)} | environment
        processes.append(
            subprocess.Popen(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        )
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()


@pytest.fixture(scope="session")
def finish():
    def wait(process):
        output, errors = process.communicate(timeout=400)
        assert process.returncode == 0, errors
        return output

    return wait


@pytest.fixture(autouse=True)
def unplotted(request, monkeypatch):
    """Skips each run's training.png, which takes half the time of a small run, unless the test is marked `plotted`."""
    if not request.node.get_closest_marker("plotted"):
        monkeypatch.setattr("ci_measures.training.scoring.report.plot", lambda *arguments: None)
