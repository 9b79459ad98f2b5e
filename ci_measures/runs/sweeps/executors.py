"""Carries out a sweep's runs in local processes, or as a Slurm array."""

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import threadpoolctl

from ci_measures.system import devices
from ci_measures.system.optional import require

Attempt = Callable[[Any], str]  # runs a job, and returns why it failed, or an empty string
_SLURM_DEFAULTS = {"job_name": "ci-measures", "time": 60, "max_num_timeout": 10}


def _error_of(future: Any) -> str:
    try:
        return future.result()
    except Exception as error:  # the process was killed, or Slurm lost the job
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"


def _set_up_worker(shares: Any) -> None:
    """Give this worker one GPU, and cores of its own so that the workers' thread pools do not compete."""
    cores, gpu = shares.get()
    if hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):  # those that the imports started have every core
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
    for pool in threadpoolctl.ThreadpoolController().lib_controllers:
        pool.set_num_threads(min(pool.num_threads, len(cores)))
    if gpu is not None:
        devices.use_gpus(str(gpu))


def in_workers(attempt: Attempt, jobs: Sequence[Any], workers: int) -> Iterator[str]:
    """Yield each job's error, or an empty string, from a pool of local processes."""
    devices.share_gpu_memory()  # the workers inherit it
    if jax.default_backend() == "tpu":
        raise ValueError("a TPU serves one process at a time: use --workers=1")
    gpus = jax.local_device_count() if jax.default_backend() == "gpu" else 0
    context = multiprocessing.get_context("spawn")
    cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    shares = context.Queue()
    for worker in range(workers):
        shares.put((cores[worker % len(cores) :: workers], worker % gpus if gpus else None))
    pool = concurrent.futures.ProcessPoolExecutor(workers, context, _set_up_worker, (shares,))
    try:
        yield from map(_error_of, [pool.submit(attempt, job) for job in jobs])
    finally:
        pool.shutdown(cancel_futures=True)


@dataclasses.dataclass
class _Requeueable:
    """submitit requeues a timed-out job only if it has a `checkpoint` method. The run resumes from its own folder."""

    attempt: Attempt

    def __call__(self, job: Any) -> str:
        return self.attempt(job)

    def checkpoint(self, job: Any) -> Any:
        return require("submitit", extra="slurm").helpers.DelayedSubmission(self, job)


def on_slurm(attempt: Attempt, jobs: Sequence[Any], logs: Path, options: Mapping[str, Any]) -> Iterator[str]:
    """Yield each job's error, or an empty string, from one Slurm array."""
    parameters = {**_SLURM_DEFAULTS, **options}
    for name, value in parameters.items():
        texts = [text for text in jax.tree.leaves(value) if isinstance(text, str) and name != "setup"]
        if re.search(r"[\r\n]", "".join(texts)):
            raise ValueError(f"--slurm.{name} has a line break, after which the rest would run as a command")
    submitit = require("submitit", extra="slurm")
    try:
        executor = submitit.SlurmExecutor(logs, parameters.pop("max_num_timeout"))
        executor.update_parameters(**parameters)
        submitted = executor.map_array(_Requeueable(attempt), jobs)
    except RuntimeError as error:  # there is no Slurm here, or sbatch refused
        raise ChildProcessError(f"the sweep could not be submitted: {error}") from error
    yield from map(_error_of, submitted)
