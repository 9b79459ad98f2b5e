"""The verdict: whether the dependence is within a margin, beyond it, or cannot be placed.

"Within" needs the upper end of every 95% interval to lie below the margin. That is an intersection-union test, which
needs no correction for the number of intervals (Berger, 1982). "Beyond" needs only one lower end
above it, so the gaps' intervals are then simultaneous. They err upwards 2.5% of the time, as does the effect size's.
"""

import dataclasses
import math
from numbers import Real
from typing import NamedTuple

from ci_measures.data.units import MIN_GROUPS
from ci_measures.inference.cells import Cell, Comparison
from ci_measures.inference.result import Result
from ci_measures.methods.report import NO_NULL

WORST_FIRST = ("beyond", "inconclusive", "within")
LEVEL = 0.05  # above this p-value an interval is not taken to exclude 0, since the test is the more exact of the two
_NAMED_CELLS = 3
# No number of rows settles a dependence that equals the margin. So its distance from the margin is taken to be at least
# this share of the margin, or of its interval's width.
_NEAREST = 0.25


class _Measure(NamedTuple):
    """The effect size, or the size of a cell's gap."""

    size: float
    least: float
    most: float
    width: float  # of its interval, before that was cut off at 0


def check_margin(margin: float) -> None:
    if isinstance(margin, bool) or not isinstance(margin, Real) or not 0 < margin <= 1:
        raise ValueError(f"margin must be above 0 and at most 1, got {margin!r}")


def _of_cell(cell: Cell) -> _Measure:
    assert cell.gap is not None and cell.interval is not None and cell.bound is not None
    return _Measure(abs(cell.gap), cell.least, cell.bound, cell.interval[1] - cell.interval[0])


def _row_factor(measure: _Measure, margin: float) -> float:
    """Return how many times more rows would narrow an interval to its distance from the margin.

    An estimate whose interval holds 0 may be all noise, so the distance is then taken from 0.
    """
    distance = abs(margin - measure.size) if measure.least > 0 else margin
    return (measure.width / max(distance, _NEAREST * min(margin, measure.width))) ** 2


def _rows_needed(rows: int, measures: list[_Measure], small: list[Cell], margin: float) -> int | None:
    """Return the rows needed, to two digits. One measure settles "beyond", and it takes all to settle "within"."""
    above = [_row_factor(measure, margin) for measure in measures if measure.least > 0 and measure.size > margin]
    below = [_row_factor(measure, margin) for measure in measures if measure.most > margin]
    # With so many units, a rate of a half is known to half the margin. Nothing says when an empty cell would fill.
    below += [(2 / margin) ** 2 / cell.units if cell.units else math.inf for cell in small]
    needed = rows * max(min(above) if above else max(below), 1.5)  # a smaller step would be lost in the noise
    if math.isinf(needed):
        return None
    return round(math.ceil(needed), 1 - int(math.log10(needed)))


def _too_small(cells: list[Cell]) -> str:
    names = "; ".join(cell.name for cell in cells[:_NAMED_CELLS])
    more = f"; and {len(cells) - _NAMED_CELLS:,} more cells" * (len(cells) > _NAMED_CELLS)
    return f"a cell needs {MIN_GROUPS} independent rows or units to be compared, unlike {names}{more}"


def decide(result: Result, comparison: Comparison, margin: float, is_linear: bool = False) -> Result:
    """Return the result with its verdict. `is_linear` says that its effect size measures linear dependence alone."""

    def verdict(word: str, reason: str, rows_needed: int | None = None) -> Result:
        return dataclasses.replace(
            result, verdict=word, margin=float(margin), reason=reason, rows_needed=rows_needed, cells=comparison.cells
        )

    compared = [cell for cell in comparison.cells if cell.gap is not None]
    small = [cell for cell in comparison.cells if cell.gap is None]
    is_tested, (low, high) = result.null != NO_NULL, result.effect_interval
    has_effect = is_tested and not comparison.is_complete
    effect = _Measure(result.effect_size, low, high, max(high - low, 2 * (high - result.effect_size)))
    effect_text = f"the effect size is {result.effect_size:.3f} ({low:.3f} to {high:.3f})"
    measures = [effect] * has_effect + list(map(_of_cell, compared))

    if result.validity_warnings:
        return verdict("inconclusive", "the test cannot be trusted, as the warnings explain")
    # A gap that rests on the regressions has their bias, and only the p-value allows for that.
    if compared and compared[0].least > margin and (result.pvalue <= LEVEL or not comparison.is_adjusted):
        return verdict("beyond", str(compared[0]))
    if has_effect and low > margin:
        return verdict("beyond", effect_text)
    if small:
        return verdict("inconclusive", _too_small(small), _rows_needed(result.rows, measures, small, margin))
    if not is_tested and not comparison.is_stratified:
        return verdict("inconclusive", "Y fits X or Z exactly, so these rows cannot show a dependence")
    if comparison.obstacle:
        return verdict("inconclusive", comparison.obstacle)
    if has_effect and is_linear:
        return verdict("inconclusive", "this test's effect size measures linear dependence alone; use the default test")
    widest = max(measures, key=lambda measure: measure.most)
    if widest.most > margin:
        reason = effect_text if widest is effect else str(compared[0])
        if compared and compared[0].least > margin:
            reason = f"{compared[0]}, but that rests on the regressions, and the p-value does not confirm it"
        return verdict("inconclusive", reason, _rows_needed(result.rows, measures, [], margin))
    bounds = [f"the effect size is at most {high:.3f}"] * has_effect
    averaged = "" if comparison.is_stratified else ", on average over the other columns"
    bounds += [f"every gap between two groups' rates is at most {cell.bound:.3f}{averaged}" for cell in compared[:1]]
    return verdict("within", ", and ".join(bounds))
