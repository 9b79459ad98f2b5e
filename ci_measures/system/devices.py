"""Which devices a process takes, and how it joins and leaves a cluster."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.clusters import ClusterEnv  # JAX has no public way to learn the address before it listens
from jax.experimental import multihost_utils

_DETECTION_SECONDS = 300  # JAX's own default


def share_gpu_memory() -> None:
    """Take a GPU's memory as it is needed. Otherwise JAX takes three quarters at once, and starves its neighbours."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def use_gpus(visible: str) -> None:
    """Restrict JAX to some GPUs. `visible` is "all", or indices among those that the process was given."""
    for vendor in ("cuda", "rocm"):
        jax.config.update(f"jax_{vendor}_visible_devices", visible)


def _own_gpus() -> list[int] | None:
    """Return the GPU at the process's local rank, or None if it has all the GPUs that it sees to itself."""
    variables = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        is_alone, index = variables["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1", variables.get("OMPI_COMM_WORLD_LOCAL_RANK")
    else:
        is_bound = "SLURM_GPUS_PER_TASK" in variables or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")
        is_alone = is_bound or variables.get("SLURM_NTASKS") == variables.get("SLURM_STEP_NUM_NODES")
        index = variables.get("SLURM_LOCALID")
    sees_one = "," not in variables.get("CUDA_VISIBLE_DEVICES", ",")
    return None if is_alone or sees_one or index is None or "JAX_LOCAL_DEVICE_IDS" in variables else [int(index)]


def _detected(coordinator: str | None, processes: int | None, process_id: int | None) -> tuple[Any, Any, Any]:
    """Return the three arguments, with each that is None taken from Slurm, Open MPI or the TPU pod."""
    variables, coordinator = os.environ, coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if "OMPI_COMM_WORLD_SIZE" in variables and "OMPI_MCA_orte_hnp_uri" not in variables:
        if coordinator is None:
            raise ValueError("Open MPI 5 does not say where process 0 is: give its HOST:PORT as the coordinator")
        rank = int(variables["OMPI_COMM_WORLD_RANK"]) if process_id is None else process_id
        return coordinator, processes or int(variables["OMPI_COMM_WORLD_SIZE"]), rank
    given = coordinator, processes, process_id
    if None not in given:
        return given
    return ClusterEnv.auto_detect_unset_distributed_params(*given, None, None, _DETECTION_SECONDS)[:3]


def _bind_address(host: str, port: str) -> str:
    """Return the address at which process 0 listens. That is one interface, as the service has no authentication."""
    remedy = "Name the interface that the others reach with --bind=ADDRESS:PORT"
    try:
        family, kind, _, _, address = socket.getaddrinfo(host.strip("[]"), 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            trial.bind(address)
    except OSError as error:
        raise ValueError(f"process 0 cannot listen on {host} ({error.strerror}). {remedy}") from error
    if ipaddress.ip_address(address[0]).is_loopback and host.strip("[]") not in ("localhost", address[0]):
        logging.getLogger(__name__).warning("Warning: %s is on loopback, which no other host reaches. %s", host, remedy)
    return f"{host}:{port}"


def join_cluster(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None, bind: str | None = None
) -> None:
    """Make one JAX program of several processes, so that training and large tests use the devices of them all.

    Call it before any other use of JAX. Slurm, Open MPI 4 and TPU pods need no arguments, and Open MPI 5 needs only
    the coordinator. There a process takes the GPUs that it has to itself, and otherwise one.

    Args:
      coordinator: HOST:PORT, where the others reach process 0.
      processes: how many there are.
      process_id: this one's, from 0.
      bind: the HOST:PORT that process 0 listens on: by default the coordinator's. Give it where that is a public
        address which the host does not have itself.
    """
    gpus = _own_gpus() if None in (coordinator, processes, process_id) else None
    address, processes, process_id = _detected(coordinator, processes, process_id)
    if address is None:
        raise ValueError("no Slurm step, Open MPI job or TPU pod was found: give process 0's HOST:PORT (--coordinator)")
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit()):
        raise ValueError(f"the coordinator must be HOST:PORT, got {address!r}")
    if processes is None or process_id is None:
        raise ValueError("a coordinator needs the number of processes and this one's id (--processes and --process-id)")
    bind = bind or os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    bind = bind or (_bind_address(host, port) if process_id == 0 else address)
    jax.distributed.initialize(
        address, processes, process_id, gpus, coordinator_bind_address=bind, cluster_detection_method="deactivate"
    )
    if _handles_signals():  # JAX has just taken SIGTERM for its own preemption service
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))


def _handles_signals() -> bool:
    return threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is not None


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether any process of the cluster has had SIGTERM. All must call it together."""
    if jax.process_count() == 1 or not _handles_signals():
        yield lambda: False
        return
    received = threading.Event()
    previous = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield lambda: bool(multihost_utils.process_allgather(np.array(received.is_set())).any())
    finally:
        signal.signal(signal.SIGTERM, previous)
