import gc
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

# A full collection walks every object of JAX, pandas and PyTorch, and tracing would set off many.
gc.set_threshold(50_000, 20, 100)


def configure(**settings):
    """Set JAX's options in this process and in those that it starts."""
    for name, value in settings.items():
        os.environ[name.upper()] = str(value)
        jax.config.update(name, value)


# Most programs here run for far less time than it takes to optimise them.
configure(jax_disable_most_optimizations=True)
if jax.__version__.startswith("0.10."):  # XLA aborts on a flag that it has dropped
    QUICK_COMPILER = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{QUICK_COMPILER} {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
shapes.install()


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """All workers and their child processes share each compiled program, and none fills the user's cache."""
    own = tmp_path_factory.getbasetemp()
    cache = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    os.environ["XDG_CACHE_HOME"] = str(cache)
    configure(jax_compilation_cache_dir=str(cache / "jax"), jax_persistent_cache_min_compile_time_secs=0)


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


@pytest.fixture(autouse=True)
def shapes_checked_anew():
    shapes.passed.clear()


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
