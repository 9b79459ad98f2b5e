"""The studies' data that comes from files: cached rat simulations, and car insurance premiums."""

import functools
from pathlib import Path

import filelock
import numpy as np

from ci_measures.data.tables import files
from ci_measures.datasets import rat
from ci_measures.system.files import replacing

STATES = ("ca", "il", "mo", "tx")
_RAT_SIMULATIONS, _RAT_ROWS = 20, 2000
_RISK_LEVELS = 20


@functools.cache
def _recording(data_dir: Path, rows: int, seed: int) -> rat.Recording:
    path = data_dir / f"rat_{rows}_{seed}.npz"
    data_dir.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with replacing(path) as scratch:
                np.savez(scratch, **rat.simulate(rows, seed)._asdict())
    return rat.Recording(**np.load(path))


def rat_sample(data_dir: Path, rng: np.random.Generator, n: int, dependent: bool) -> tuple[np.ndarray, ...]:
    """Return a subsample of one of the cached simulations."""
    return _recording(data_dir, _RAT_ROWS, int(rng.integers(_RAT_SIMULATIONS))).sample(rng, n, dependent)


def car_file(data_dir: Path, state: str) -> Path:
    return data_dir / f"{state}-per-zip.csv"


@functools.cache
def _cars(path: Path) -> tuple[np.ndarray, ...]:
    names = ["combined_premium", "minority", "state_risk", "zipcode", "companies_name"]
    values = np.column_stack([column.values for column in files.read_table(path).columns(names, {}).values()])
    return tuple(values[~np.isnan(values).any(axis=1)].T)


def car_sample(data_dir: Path, state: str, rng: np.random.Generator, _: int, dependent: bool) -> tuple[np.ndarray, ...]:
    """Return the real pooled rows with their zip codes, or the published null on one company.

    The null snaps the risk to evenly spaced values inside its range, and permutes the premiums within each.
    """
    premium, minority, risk, zipcode, company = _cars(car_file(data_dir, state))
    if dependent:
        return premium, minority > 0, risk, zipcode
    rows = company == rng.choice(np.unique(company))
    premium, minority, risk = premium[rows], minority[rows], risk[rows]
    step = np.ptp(risk) / (_RISK_LEVELS + 1)
    risk = risk.min() + step * np.rint((risk - risk.min()) / step).clip(1, _RISK_LEVELS)
    permuted = np.empty_like(premium)
    permuted[np.argsort(risk, kind="stable")] = premium[np.lexsort((rng.random(len(risk)), risk))]
    return permuted, minority > 0, risk
