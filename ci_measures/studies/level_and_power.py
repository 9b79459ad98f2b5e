"""Level and power studies: how often one test rejects on one law. A sweep runs them as it does training."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import ci_measures as cim
from ci_measures.core import checks
from ci_measures.datasets import laws
from ci_measures.inference.api import METHODS
from ci_measures.records import run_folder
from ci_measures.studies import paper, peers, sources
from ci_measures.system import overrides
from ci_measures.system.threads import blas_threads

LEVEL = 0.05
# As published, SplitKCI's X regression on the rat task may use the position alone, or the heading alone.
_RAT_X_KERNELS = [cim.kernels.Gaussian(b).on(columns) for columns in ([0, 1], [2, 3], [0, 1, 2, 3]) for b in (0.5, 1.0)]
_LAWS = laws.PUBLISHED | laws.CALIBRATION | laws.ORDINARY | laws.HOSTILE | laws.ROUGH | laws.HE | laws.WIDE


def default_config() -> ConfigDict:
    return ConfigDict(
        {
            "law": "talk",  # a name in `ci_measures.datasets.laws`, "rat", or "cars:STATE"
            "dependent": False,
            "rows": 400,
            "repeats": 100,
            "seed": 0,
            "method": "auto",
            "protocol": "defaults",  # or "paper", for the SplitKCI paper's kernels, ridges and splits
            "split_z": False,  # True is the paper's SplitKCI, and False its "A only" variant
            "null": "wild",
            "test_rows": 0,  # 0 leaves the split to the method
            "extra_rows": 0,  # further (X, Y) and (Z, Y) pairs
            "use_groups": True,
            "data_dir": "runs/data",  # rat simulations are cached here, and the car insurance files looked for
        }
    )


def _sampler(config: Any) -> Callable[..., tuple[np.ndarray, ...]]:
    """Return a function from (rng, rows, dependent) to (x, z, y), and to each row's unit where rows repeat."""
    if config.law == "rat":
        return functools.partial(sources.rat_sample, Path(config.data_dir))
    if config.law.startswith("cars:"):
        return functools.partial(sources.car_sample, Path(config.data_dir), config.law.removeprefix("cars:"))
    known: dict[str, Any] = {**_LAWS, "repeated_units": laws.repeated_units}
    checks.one_of("law", config.law, known)
    return known[config.law]


def check(config: Any) -> None:
    _sampler(config)
    checks.one_of("method", config.method, [*METHODS, *peers.TESTS])
    checks.positive("repeats", config.repeats)
    splits_rows = config.method not in ("auto", *peers.TESTS) and not config.law.startswith("cars:")
    if splits_rows and config.test_rows >= config.rows and not config.extra_rows:
        raise ValueError(f"test_rows={config.test_rows} leaves the regressions none of rows={config.rows}")
    checks.one_of("protocol", config.get("protocol", "defaults"), ("defaults", "paper"))
    if config.get("protocol") == "paper":
        paper.check(config)


def _test_one_sample(config: Any, seed: int) -> tuple[float, bool, int]:
    """Return the p-value, whether it came with a warning not to trust it, and the rows that were tested."""
    sample, rng = _sampler(config), np.random.default_rng(seed)
    x, z, y, *units = sample(rng, config.rows, config.dependent)
    if config.method in peers.TESTS:
        return peers.TESTS[config.method](x, z, y, seed), False, len(x)
    extras = sample(rng, config.extra_rows, config.dependent) if config.extra_rows else None
    if config.protocol == "paper":
        with blas_threads(len(x)):
            outcome = paper.outcome(config, (x, z, y), extras, rng)
        return float(outcome.pvalue), False, outcome.test_rows
    options: dict[str, Any] = {"groups": units[0]} if units and config.use_groups else {}
    if config.test_rows and config.method != "auto":
        options["split"] = config.test_rows
    if config.law == "rat" and config.method == "splitkci":
        options["regression_kernel_x"] = _RAT_X_KERNELS
    if config.split_z and config.method == "splitkci":
        options["split_z"] = True
    if config.null != "wild":
        options["null"] = config.null
    if extras:
        more_x, more_z, more_y = extras
        options |= {"extra_x": (more_x, more_y), "extra_z": (more_z, more_y)}
    result = cim.ci_test(x, z, y, method=config.method, seed=seed, **options)
    return result.pvalue, not result.trustworthy, result.test_rows


def run(config: ConfigDict, workdir: Path) -> None:
    config = overrides.updated(default_config(), config.to_dict())
    with run_folder.claimed(workdir, config):
        seeds = range(config.seed * config.repeats, (config.seed + 1) * config.repeats)
        pvalues, warned, tested = map(np.array, zip(*(_test_one_sample(config, seed) for seed in seeds), strict=True))
        summary = {
            "rejection_rate": float((pvalues <= LEVEL).mean()),
            "warning_rate": float(warned.mean()),
            "unwarned_rejection_rate": float(((pvalues <= LEVEL) & ~warned).mean()),
            "median_pvalue": float(np.median(pvalues)),
            "least_pvalue": float(pvalues.min()),
            "greatest_pvalue": float(pvalues.max()),
            "median_test_rows": float(np.median(tested)),
            "pvalues": pvalues.tolist(),
        }
        run_folder.write(workdir / "summary.json", summary)
