"""Corrections for multiple testing, and a printed table of several results."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from ci_measures.inference.result import Result
from ci_measures.methods import Method
from ci_measures.methods.published import Published

CORRECTIONS = {
    "holm": "Holm's correction",
    "bh": "the Benjamini–Hochberg correction",
    "by": "the Benjamini–Yekutieli correction",
}
_DRAWS_PER_TEST = 200  # so that an adjusted p-value can reach 0.005
_NAMED_WITH_A_WARNING = 6


def adjust(pvalues: Sequence[float], correction: str) -> list[float]:
    """Return the adjusted p-values."""
    if correction != "holm":
        import scipy.stats  # slow to import, and seldom needed

        return np.atleast_1d(scipy.stats.false_discovery_control(pvalues, method=correction)).tolist()
    order = np.argsort(pvalues)
    stepped = np.maximum.accumulate(np.asarray(pvalues)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()


def enough_draws(method: Method, tests: int) -> int | None:
    """Return the draws that so many tests need, or None if the method's p-values have no floor of 1 / draws."""
    return max(method.draws, _DRAWS_PER_TEST * tests - 1) if isinstance(method, Published) else None


def _finding(result: Result, is_significant: bool) -> str:
    if not result.test_rows:
        return "not testable, see warning"
    return "no evidence" if not is_significant else "dependent" + ", but see warning" * bool(result.validity_warnings)


def table(heading: str, results: Mapping[str, Result], adjusted: Mapping[str, float], level: float) -> list[str]:
    width = max(map(len, [heading, *results]))
    lines = [f"{heading:{width}}     rows   p-value  adjusted  effect size"]
    for name, result in results.items():
        low, high = result.effect_interval
        lines.append(
            f"{name:{width}} {result.rows:8,} {result.pvalue:9.3g} {adjusted[name]:9.3g}  "
            f"{result.effect_size:.2f} ({low:.2f} to {high:.2f})  {_finding(result, adjusted[name] <= level)}"
        )
    return lines


def warnings(results: Mapping[str, Result]) -> list[str]:
    """Return each warning once, with the tests that it applies to."""
    names = collections.defaultdict(list)
    for name, result in results.items():
        for text in result.warnings:
            names[text].append(name)
    return [
        f"Warning for {'all' if len(some) == len(results) > _NAMED_WITH_A_WARNING else ', '.join(some)}: {text}"
        for text, some in names.items()
    ]
