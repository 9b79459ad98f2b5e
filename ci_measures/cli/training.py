"""Train a model. Any config field can be set with --config.FIELD=VALUE; the same command resumes a run."""

import argparse
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from ci_measures.cli.main import Parser
from ci_measures.training import default_config, loop, report
from ci_measures.workflow import overrides


def dotted_flags(arguments: Sequence[str], *prefixes: str) -> list[dict[str, str]]:
    """For each prefix, the values of its `--prefix.field=value` flags. Nothing else may be left."""
    found: dict[str, dict[str, str]] = {prefix: {} for prefix in prefixes}
    rest = list(arguments)
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        prefix, _, field = flag.removeprefix("--").partition(".")
        if not flag.startswith("--") or prefix not in found or not field:
            raise ValueError(f"unknown argument {argument!r}; config fields are set with --config.FIELD=VALUE")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        found[prefix][field] = value
    return list(found.values())


def config_parser(command: str, description: str | None, workdir: str) -> Parser:
    parser = Parser(f"ci-measures {command}", description)
    parser.add_argument(
        "--config", metavar="FILE[:VARIANT]", help="default: non-linear dSprites with the CIRCE constraint"
    )
    parser.add_argument("--workdir", type=Path, default=Path(workdir), help="default: %(default)s")
    return parser


def load_config(name: str | None, changes: dict[str, str]) -> tuple[ConfigDict, dict[str, Any]]:
    """The config with its overrides, and the other names in its file. A file that defines `run` is a study."""
    config, names = overrides.load_file(name) if name else (default_config(), {})
    if "run" in names:
        return overrides.updated(config, changes), names
    config = overrides.updated(default_config(), {**dict(overrides.flatten(config)), **changes})
    return config, names


def set_up_process() -> None:
    """The settings that a command may change and the library must not: log lines and the compilation cache."""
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


def _join_cluster(options: argparse.Namespace) -> None:
    if options.coordinator:
        if options.processes is None or options.process_id is None:
            raise ValueError("--coordinator needs --processes and --process-id")
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    elif options.distributed:
        jax.distributed.initialize()


def run(arguments: Sequence[str]) -> None:
    parser = config_parser("train", __doc__, "runs/default")
    parser.add_argument("--distributed", action="store_true", help="join a Slurm, MPI or TPU cluster")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="join a cluster at process 0's address")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    options, rest = parser.parse_known_args(arguments)
    _join_cluster(options)
    config, names = load_config(options.config, *dotted_flags(rest, "config"))
    if "run" in names:
        raise ValueError(f"{options.config} is a study: run it as a sweep")
    set_up_process()
    summary = loop.train_and_evaluate(config, options.workdir)
    if jax.process_index() == 0:
        print(report.describe(summary), f"Results are in {options.workdir}", sep="\n")
