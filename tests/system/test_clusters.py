"""What processes ask of GPUs, of a coordinator and of Slurm. The hardware is stood in for."""

import json
import os
import pickle
import socket
from unittest import mock

import jax
import pytest

import ci_measures as cim
from ci_measures.runs.sweeps import executors
from ci_measures.system import sharding
from experiments import accelerator

SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", "SLURM_PROCID": "0", "SLURM_LOCALID": "2"}
SLURM |= {"SLURM_NTASKS": "6", "SLURM_STEP_NUM_NODES": "2"}
MPI_5 = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
MPI_4 = MPI_5 | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:9"}


@pytest.fixture
def joined(monkeypatch):
    """Records the address, the count, the id, the GPUs and where process 0 would listen."""
    calls = []
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda *a, **k: calls.extend([*a, k["coordinator_bind_address"]])
    )
    monkeypatch.setattr(os, "environ", {})
    return calls


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (SLURM | {"SLURM_NTASKS": "2", "CUDA_VISIBLE_DEVICES": "0,1"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2"}, [2]),
        (SLURM, [2]),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "3"}, None),  # --gpus-per-task=1: its index is 0 in every task
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "2"}, None),
        (SLURM | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=2"}, None),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),  # which JAX then reads
        (MPI_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, None),
        (MPI_4 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, [1]),
    ],
)
def test_a_process_takes_the_gpus_that_it_has_to_itself(joined, environment, gpus):
    os.environ.update(environment)
    cim.join_cluster()
    assert joined[3] == gpus and joined[4] == joined[0]


def test_open_mpi_5_needs_only_the_coordinator(joined):
    os.environ.update(SLURM | MPI_5 | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"})
    with pytest.raises(ValueError, match="Open MPI 5"):
        cim.join_cluster()
    cim.join_cluster("127.0.0.1:9")
    assert joined[:4] == ["127.0.0.1:9", 4, 3, [1]]


def test_a_coordinator_listens_on_its_own_interface_alone(joined, monkeypatch):
    cim.join_cluster("127.0.0.1:9", 2, 0)
    assert joined[-1] == "127.0.0.1:9"
    monkeypatch.setattr(socket, "getaddrinfo", mock.Mock(side_effect=socket.gaierror(-2, "unknown name")))
    with pytest.raises(ValueError, match=r"cannot listen on head.*--bind"):
        cim.join_cluster("head:9", 2, 0)
    cim.join_cluster("head:9", 2, 0, "inner:8")
    assert joined[-1] == "inner:8"


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "no Slurm"), (("head", 2, 0), "HOST:PORT"), (("head:9", 2), "process-id")]
)
def test_an_incomplete_cluster_is_refused(joined, arguments, message):
    with pytest.raises(ValueError, match=message):
        cim.join_cluster(*arguments)


WORKERS = """
import json, multiprocessing, os, pathlib, sys, time
import jax, threadpoolctl
from ci_measures.runs.sweeps import executors

def share(folder):
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < 3:  # so that each worker takes one job
        time.sleep(0.05)
    assert all(pool["num_threads"] <= -(-os.cpu_count() // 3) for pool in threadpoolctl.threadpool_info())
    return jax.config.read("jax_cuda_visible_devices"), os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]

if __name__ == "__main__":
    forking = multiprocessing.get_context("fork")  # saves each worker its imports
    multiprocessing.get_context = lambda _: forking
    jax.default_backend, jax.local_device_count = lambda: "gpu", lambda: 2
    print(json.dumps(sorted(executors.in_workers(share, [pathlib.Path(sys.argv[1])] * 3, 3))))
"""


def test_workers_are_dealt_the_gpus_and_reserve_no_memory(tmp_path, start, finish, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    (tmp_path / "workers.py").write_text(WORKERS)
    (tmp_path / "started").mkdir()
    shares = json.loads(finish(start(tmp_path / "workers.py", tmp_path / "started", OPENBLAS_NUM_THREADS="64")))
    assert shares == [["0", "false"], ["0", "false"], ["1", "false"]]


def test_a_timed_out_job_is_submitted_again_as_it_was(tmp_path, monkeypatch):
    submitit, submitted = pytest.importorskip("submitit"), []
    monkeypatch.setattr(submitit.SlurmExecutor, "affinity", lambda *_: 1)
    monkeypatch.setattr(
        submitit.SlurmExecutor,
        "_internal_process_submissions",
        lambda self, jobs: submitted.extend([self, *jobs]) or [],
    )
    list(executors.on_slurm(str.upper, ["job"], tmp_path, {"gpus_per_node": 1, "max_num_timeout": 7}))
    executor, job = submitted
    assert executor.max_num_timeout == 7 and executor.parameters["gpus_per_node"] == 1
    assert pickle.loads(pickle.dumps(job._checkpoint_function())).result() == "JOB"


@pytest.mark.parametrize("devices", [1, 3, 8, 64])
@pytest.mark.parametrize("rows", [50_001, 524_287, 524_289, 10**7])
def test_nearly_every_row_of_a_large_test_reaches_the_accelerators(rows, devices):
    size = sharding._rows_per_call(rows, devices, "gpu")
    assert size % devices == 0 and size / devices <= 65_536 and rows % size < rows / 500


def test_the_accelerator_check_passes_on_simulated_devices(capsys):
    assert accelerator.run(["constraint", "--simulate=2"]) == 0
    assert "agrees" in capsys.readouterr().out


@pytest.mark.parametrize("value", [1.01, float("nan")])
def test_the_accelerator_check_fails_on_other_values(monkeypatch, capsys, value):
    expected, found = ({"values": [[2], [1, v]], "seconds": 1, "devices": "one"} for v in (1, value))
    monkeypatch.setattr(accelerator, "measure", lambda _: expected)
    monkeypatch.setattr(accelerator, "_python", lambda *_, **__: json.dumps(found))
    assert accelerator.run(["penalty", "--simulate=2"]) == 1
    assert "DIFFERS" in capsys.readouterr().out
