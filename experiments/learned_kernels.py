"""Level and power of KCI with fixed and with learned kernels, on the same samples and the same splits."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from absl import app

from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from ci_measures.data.tables.writing import write_table
from ci_measures.datasets.laws import Law, Sample
from ci_measures.methods import Kci
from ci_measures.regression import LearnedKernel
from experiments import keep_flags

_LEVEL = 0.05
_FIRST_SEED = 10_000  # the defaults were chosen on seeds below 100


def _noises(rng: np.random.Generator, n: int, correlation: Any) -> tuple[np.ndarray, np.ndarray]:
    first, second = rng.normal(size=(2, n))
    return first, correlation * first + np.sqrt(1 - correlation**2) * second


def smooth(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """A constant correlation, where there is nothing to learn."""
    y = rng.normal(size=n)
    first, second = _noises(rng, n, 0.25 * dependent)
    return np.sin(y) + first / 2, y**2 + second / 2, y


def fine_y(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """A correlation that follows sin 6Y, after He et al. (arXiv:2512.14000)."""
    y = rng.normal(size=n)
    first, second = _noises(rng, n, 0.5 * dependent * np.sin(6 * y))
    return np.cos(y) + first / 2, y + second / 2, y


def fine_z(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """X follows sin 6Z."""
    y, noise, own, other = rng.normal(size=(4, n))
    z = y / 2 + own
    return np.sin(y) + noise / 2 + np.sin(6 * (z if dependent else y / 2 + other)) / 4, z, y


def wide_z(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """X follows a cosine of one of Z's ten columns."""
    (y, noise, other), own = rng.normal(size=(3, n)), rng.normal(size=(n, 10))
    return y + noise + np.cos(2 * (own[:, 0] if dependent else other)) / 2, y[:, None] / 2 + own, y


def one_switch(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """One of Y's six columns sets the sign of the correlation, and another sets the means."""
    y = rng.normal(size=(n, 6))
    first, second = _noises(rng, n, 0.5 * dependent * np.sin(2 * y[:, 0]))
    return y[:, 1] + first, np.tanh(y[:, 1]) + second, y


def narrow_window(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """A strong correlation in one tenth of Y's range, and none elsewhere."""
    y = rng.uniform(-2, 2, n)
    first, second = _noises(rng, n, 0.95 * dependent * (abs(y - 0.7) < 0.2))
    return abs(y) + first, np.tanh(y) + second, y


def ripples(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """Uniform noises a and b with density 1 + sin 3a · sin 3b, which is fine in X and in Z at once."""
    y, (first, second) = rng.normal(size=n), rng.uniform(-np.pi, np.pi, (2, n))
    is_flipped = rng.uniform(-1, 1, n) > dependent * np.sin(3 * first) * np.sin(3 * second)
    return y / 4 + first, np.cos(y) / 4 + np.where(is_flipped, -second, second), y


def wide_x(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """Z's noise sets the spread of one of X's ten heavy-tailed columns."""
    (y, noise, other), own = rng.normal(size=(3, n)), rng.standard_t(5, (n, 10))
    own[:, 7] *= np.exp(0.6 * (noise if dependent else other))
    return np.sin(y)[:, None] + own, y + noise, y


def two_switches(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """The product of two of Y's six columns sets the sign of the correlation, and two others set the means."""
    y = rng.uniform(-2, 2, (n, 6))
    first, second = _noises(rng, n, 0.5 * dependent * np.sign(y[:, 2] * y[:, 4]))
    return np.sin(2 * y[:, 0]) + first / 2, np.sin(2 * y[:, 0]) + y[:, 5] / 2 + second / 2, y


class Case(NamedTuple):
    law: Law
    is_held_out: bool  # written after the defaults were settled
    regressors: tuple[str, ...] = ("LeaveOneOut",)


_REGRESSORS = {"LeaveOneOut": None, "LearnedKernel": LearnedKernel()}
_CASES = {
    case.law.__name__: case
    for case in (
        *(Case(law, False) for law in (smooth, fine_y, fine_z, wide_z)),
        Case(one_switch, False, tuple(_REGRESSORS)),
        *(Case(law, True) for law in (narrow_window, ripples, wide_x)),
        Case(two_switches, True, tuple(_REGRESSORS)),
    )
}


def _pvalues(method: Kci, law: Law, dependent: bool, rows: int, repeats: int) -> tuple[np.ndarray, float]:
    """One p-value for each seed, and the median seconds that one took."""
    pvalues, seconds = [], []
    for seed in range(_FIRST_SEED, _FIRST_SEED + repeats):
        sample, start = law(np.random.default_rng([seed, dependent]), rows, dependent), time.process_time()
        pvalues.append(float(method(jax.random.key(seed), *sample).pvalue))
        seconds.append(time.process_time() - start)
    if np.isnan(pvalues).any():
        raise FloatingPointError(f"{law.__name__} gave a p-value of NaN")
    return np.array(pvalues), float(np.median(seconds))


def _rate(name: str, is_rejected: np.ndarray) -> dict[str, float]:
    return {name: is_rejected.mean(), f"{name}_error": is_rejected.std() / len(is_rejected) ** 0.5}


def _records(name: str, rows: int, repeats: int) -> Iterator[dict[str, Any]]:
    case = _CASES[name]
    for regressor in case.regressors:
        for kernels in ("fixed", "learned"):
            method = Kci(split=0.5, regressor=_REGRESSORS[regressor], learn_kernels=kernels == "learned")
            (null, _), (alternative, seconds) = (_pvalues(method, case.law, d, rows, repeats) for d in (False, True))
            threshold = np.sort(null)[int(_LEVEL * repeats)]  # at most `_LEVEL` of the null's p-values are below it
            yield {
                "law": name,
                "held_out": case.is_held_out,
                "regressor": regressor,
                "kernels": kernels,
                **_rate("level", null <= _LEVEL),
                **_rate("power", alternative <= _LEVEL),
                "power_at_equal_level": (alternative < threshold).mean(),
                "cpu_seconds": seconds,
            }


def run(arguments: Sequence[str]) -> None:
    parser = Parser("python -m experiments.learned_kernels", __doc__)
    parser.add_argument("laws", nargs="*", help=", ".join(_CASES))
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--workdir", type=Path, default=Path("runs/learned_kernels"))
    options = parser.parse_args(arguments)
    checks.count("--repeats", options.repeats)
    for name in options.laws:
        checks.one_of("law", name, _CASES)
    options.workdir.mkdir(parents=True, exist_ok=True)
    records: list[dict[str, Any]] = []
    for name in options.laws or _CASES:
        table = list(_records(name, options.rows, options.repeats))
        print(pd.DataFrame(table).round(3).to_string(index=False), flush=True)
        records += table
        write_table(pd.DataFrame(records), options.workdir / "results.csv")


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
