"""The default test on time series, in a screen of many columns, and far out in its tail."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.signal
from absl import app

import ci_measures as cim
from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from experiments import keep_flags

_LEVEL = 0.05
_FIRST_SEED = 10_000  # above those that the test was developed on
_Row = dict[str, Any]


def _filtered(rng: np.random.Generator, shape: tuple[int, ...], poles: Sequence[float]) -> np.ndarray:
    """Autoregressive noise of unit variance along the last axis, after as long a run-in."""
    values = scipy.signal.lfilter([1], [1, *(-pole for pole in poles)], rng.normal(size=(*shape[:-1], 2 * shape[-1])))
    return values[..., shape[-1] :] / values.std()


def _noises(rng: np.random.Generator, law: str, units: int, steps: int) -> np.ndarray:
    shape = (3, units, steps)
    if law == "oscillating":
        return _filtered(rng, shape, [1.4, -0.8])
    if law == "volatile":
        return rng.normal(size=shape) * np.exp(_filtered(rng, shape, [0.95]) / 2)
    if law == "shared_shocks":
        return (_filtered(rng, (3, 1, steps), [0.5]) + rng.normal(size=shape)) / np.sqrt(2)
    if law == "random_walk":
        return rng.normal(size=shape).cumsum(axis=-1)
    return _filtered(rng, shape, [float(law.removeprefix("ar_"))])


def series(repeats: int) -> Iterator[_Row]:
    single = [(law, 1, 500) for law in ("ar_0", "ar_0.5", "ar_0.9", "oscillating", "volatile", "random_walk")]
    for law, units, steps in [*single, ("ar_0.8", 8, 60), ("ar_0.8", 60, 8), ("shared_shocks", 10, 100)]:
        unit, time = np.divmod(np.arange(units * steps), steps)
        timed: _Row = {"time": time, "groups": unit if units > 1 else None}
        found = []
        for seed in range(_FIRST_SEED, _FIRST_SEED + repeats):
            y, a, b = _noises(np.random.default_rng(seed), law, units, steps).reshape(3, -1)
            test = functools.partial(cim.ci_test, np.sin(y) + a, given=y, seed=seed)
            results = test(y + b, **timed), test(y + b + 0.4 * a, **timed), test(y + b)
            found.append([(result.pvalue <= _LEVEL, not result.trustworthy) for result in results])
        rejects, warns = np.array(found).T
        yield {
            "law": f"{law} {units}x{steps}",
            "level": rejects[0].mean(),
            "warned": warns[0].mean(),
            "unwarned rejection": (rejects & ~warns)[0].mean(),
            "power": rejects[1].mean(),
            "level without time": rejects[2].mean(),
            "... and unwarned": (rejects & ~warns)[2].mean(),
        }


def screening(repeats: int, rows: int = 500, columns: int = 30) -> Iterator[_Row]:
    """Neighbouring columns have a correlation of 0.6, and six of them, in random places, set the target."""
    for law, shape in (("linear", lambda v: 0.3 * v), ("curved", lambda v: np.tanh(v) / 3 + np.cos(1.5 * v) / 2)):
        found: list[Any] = []
        for seed in range(_FIRST_SEED, _FIRST_SEED + max(repeats // 5, 2)):
            rng = np.random.default_rng(seed)
            table, causes = _filtered(rng, (rows, columns), [0.6]), rng.choice(columns, 6, replace=False)
            screened = cim.screen(shape(table[:, causes]).sum(axis=1) + rng.normal(size=rows), table, progress=False)
            true = {f"columns[{index}]" for index in causes}
            false = set(screened.selected) - true
            idle = [result.pvalue <= _LEVEL for name, result in screened.results.items() if name not in true]
            share, power = len(false) / max(len(screened.selected), 1), len(true & set(screened.selected)) / len(true)
            found.append((share, power, np.mean(idle), not screened.trustworthy))
        names = "false discovery rate", "power", "level", "warned"
        error = np.std(found, axis=0, ddof=1)[0] / np.sqrt(len(found))
        yield {"law": law, "tables": len(found), **dict(zip(names, np.mean(found, axis=0), strict=True)), "s.e.": error}


def tails(repeats: int) -> Iterator[_Row]:
    """The p-value from 999 draws over that from a million, where the first is approximated and the second reaches."""
    for rows, groups in ((100, None), (400, None), (3000, None), (300, np.arange(300) // 6)):
        ratios: list[float] = []
        seed = _FIRST_SEED
        while len(ratios) < max(repeats // 10, 2):
            seed += 1
            y, a, b = np.random.default_rng(seed).normal(size=(3, rows))
            link = (4 * a if seed % 2 else 5 * a * np.sign(y)) / np.sqrt(rows)
            test = functools.partial(cim.ci_test, np.sin(y) + a, y**2 + b + link, y, groups=groups, seed=seed)
            if 2e-5 < (pvalue := test().pvalue) < 2e-3:
                drawn = test(draws=10**6)
                ratios.append(pvalue * (1 + 10**6) / (1 + np.sum(np.array(drawn.null_draws) >= drawn.statistic)))
        least, median, most = np.quantile(ratios, [0, 0.5, 1])
        yield {"rows": rows, "grouped": groups is not None, "least": least, "median": median, "most": most}


_STUDIES: dict[str, Callable[[int], Iterator[_Row]]] = {"series": series, "screening": screening, "tails": tails}


def run(arguments: Sequence[str]) -> None:
    parser = Parser("python -m experiments.verdicts", __doc__)
    parser.add_argument("studies", nargs="*", default=list(_STUDIES), help=", ".join(_STUDIES))
    parser.add_argument("--repeats", type=int, default=100, help="a fifth as many screens, and a tenth in the tail")
    options = parser.parse_args(arguments)
    for name in options.studies:
        checks.one_of("study", name, _STUDIES)
    for name in options.studies:
        print(pd.DataFrame(_STUDIES[name](options.repeats)).round(3).to_string(index=False), flush=True)


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
