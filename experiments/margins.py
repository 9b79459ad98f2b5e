"""How often a verdict is wrong at a dependence that equals the margin, and how often independence is within it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.signal
import scipy.special
from absl import app

import ci_measures as cim
from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from experiments import keep_flags

_Arguments = dict[str, Any]
_Law = Callable[[np.random.Generator, int, float], _Arguments]  # of the rows and the link, which is 0 for independence

_FIRST_SEED = 10_000  # above those that the verdict was developed on
_TRUTH_ROWS, _TRUTH_SAMPLES = 200_000, 4  # together they give an effect size to about 0.001
_NULL_ROWS = 5000
_GAP = 0.1


def normal(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    y, a, b = rng.normal(size=(3, rows))
    return {"x": np.sin(2 * y) + a, "z": y**2 + b + link * a, "given": y}


def spread(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    """Z sets the scale of X's heavy-tailed noise, and leaves its mean alone."""
    y, b = rng.normal(size=(2, rows))
    return {"x": y + rng.standard_t(3, rows) * np.exp(2.5 * link * b), "z": np.tanh(y) + b, "given": y}


def changing_sign(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    """Skewed noises, whose correlation changes its sign along one of Y's three columns."""
    y, (a, b) = rng.normal(size=(rows, 3)), rng.exponential(size=(2, rows)) - 1
    return {"x": y.sum(axis=1) + a, "z": np.abs(y[:, 1]) + b + 1.5 * link * np.sign(y[:, 0]) * a, "given": y}


def units(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    """Units of ten rows, which share half of each variance."""
    unit = np.arange(rows) // 10
    y, a, b = (rng.normal(size=(3, rows)) + rng.normal(size=(3, rows))[:, unit]) / np.sqrt(2)
    return {"x": np.sin(y) + a, "z": y + b + link * a, "given": y, "groups": unit}


def _autoregressive(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Three series of unit variance, with a correlation of 0.8 from one step to the next."""
    return scipy.signal.lfilter([0.6], [1, -0.8], rng.normal(size=(3, rows + 100)))[:, 100:]


def series(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    y, a, b = _autoregressive(rng, rows)
    return {"x": np.sin(y) + a, "z": y + b + link * a, "given": y, "time": np.arange(rows)}


def _decided(chance: np.ndarray, label: np.ndarray, member: np.ndarray, gap: float) -> _Arguments:
    """The groups differ only among the positives."""
    return {"x": chance < np.where(label, 0.7 - gap * member, 0.1), "z": member, "given": label}


def rare_cell(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    """The gap lies in a cell of 3% of the rows."""
    chance, label, member = rng.random((3, rows))
    return _decided(chance, label < 0.2, member < 0.15, link)


def decisions_in_units(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    """Units of ten rows, which share their group and half the variance behind their decisions."""
    unit = np.arange(rows) // 10
    chance = scipy.special.ndtr((rng.normal(size=rows) + rng.normal(size=rows)[unit]) / np.sqrt(2))
    return _decided(chance, rng.random(rows) < 0.5, rng.random(rows)[unit] < 0.5, link) | {"groups": unit}


def decisions_in_time(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    chance, label, member = scipy.special.ndtr(_autoregressive(rng, rows))
    return _decided(chance, label < 0.5, member < 0.5, link) | {"time": np.arange(rows)}


def decisions_given_numbers(rng: np.random.Generator, rows: int, link: float) -> _Arguments:
    """A score sets both the group and the decision, beside the class."""
    score, label = rng.normal(size=rows), rng.random(rows) < 0.5
    member = rng.logistic(size=rows) < score
    decision = rng.random(rows) < 0.45 + 0.25 * np.tanh(score) + label * (0.1 - link * member)
    return {"x": decision, "z": member, "given": pd.DataFrame({"label": label, "score": score})}


_OF_EFFECTS = (normal, spread, changing_sign, units, series)
_OF_GAPS = (rare_cell, decisions_in_units, decisions_in_time, decisions_given_numbers)
_LAWS: dict[str, _Law] = {law.__name__: law for law in (*_OF_EFFECTS, *_OF_GAPS)}


def _truth(law: _Law) -> float:
    """A gap is the link itself. An effect size is that of far more rows, where their dependence hardly matters."""
    if law in _OF_GAPS:
        return _GAP
    samples = (law(np.random.default_rng(seed), _TRUTH_ROWS, _GAP) for seed in range(_TRUTH_SAMPLES))
    return float(np.mean([cim.ci_test(s["x"], s["z"], s["given"]).effect_size for s in samples]))


def _results(law: _Law, rows: int, link: float, repeats: int, **options: Any) -> Iterator[cim.Result]:
    for seed in range(_FIRST_SEED, _FIRST_SEED + repeats):
        yield cim.ci_test(**law(np.random.default_rng(seed), rows, link), seed=seed, **options)


def study(name: str, rows: int, repeats: int) -> dict[str, Any]:
    law = _LAWS[name]
    margin = _truth(law)
    at_margin = np.array([result.verdict for result in _results(law, rows, _GAP, repeats, margin=margin)])
    independent = np.array([result.verdict for result in _results(law, _NULL_ROWS, 0.0, max(repeats // 6, 1))])
    return {
        "law": name,
        "margin": margin,
        "wrongly within": np.mean(at_margin == "within"),
        "wrongly beyond": np.mean(at_margin == "beyond"),
        "independent: within": np.mean(independent == "within"),
    }


def run(arguments: Sequence[str]) -> None:
    parser = Parser("python -m experiments.margins", __doc__)
    parser.add_argument("laws", nargs="*", default=list(_LAWS), help=", ".join(_LAWS))
    parser.add_argument("--rows", type=int, default=2000, help=f"at the margin; {_NULL_ROWS:,} under independence")
    parser.add_argument("--repeats", type=int, default=300, help="at the margin; a sixth as many under independence")
    options = parser.parse_args(arguments)
    for name in options.laws:
        checks.one_of("law", name, _LAWS)
    table = pd.DataFrame([study(name, options.rows, options.repeats) for name in options.laws])
    print(table.round(3).to_string(index=False))


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
