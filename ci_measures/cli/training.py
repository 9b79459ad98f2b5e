"""Train a model. Any config field can be set with --config.FIELD=VALUE; the same command resumes a run."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import flags

from ci_measures.cli import config_flags
from ci_measures.runs.training_run import train_and_evaluate
from ci_measures.system import devices, overrides
from ci_measures.training.scoring import report


def set_up_process() -> None:
    """Turn on log lines and the compilation cache, which a command may do and the library must not."""
    logger = logging.getLogger("ci_measures")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        logger.propagate = False
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax reports every file that it touches
    logging.getLogger("jax").setLevel(logging.WARNING)
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "ci-measures"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def run(arguments: Sequence[str]) -> None:
    options = config_flags.common("runs/default")
    flags.DEFINE_bool("distributed", False, "join a Slurm, MPI or TPU cluster", options)
    flags.DEFINE_string("coordinator", None, "join a cluster at process 0's HOST:PORT", options)
    flags.DEFINE_string("bind", None, "the HOST:PORT that process 0 listens on; by default the coordinator's", options)
    flags.DEFINE_integer("processes", None, "in that cluster", flag_values=options)
    flags.DEFINE_integer("process-id", None, "of this one, from 0", flag_values=options)
    rest = config_flags.parse(options, arguments, __doc__)
    if options.coordinator or options.distributed:  # before the config file, which may use JAX
        devices.join_cluster(options.coordinator or None, options.processes, options["process-id"].value, options.bind)
    config, names = config_flags.load_config(options.config, {})
    if "run" in names:
        raise ValueError(f"{options.config} is a study: run it as a sweep")
    config = overrides.updated(config, config_flags.changes(config, rest))
    set_up_process()
    summary = train_and_evaluate(config, options.workdir)
    if jax.process_index() == 0:
        print(report.describe(summary), f"Results are in {options.workdir}", sep="\n")
