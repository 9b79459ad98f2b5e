"""What a test tells `ci_test` beyond its p-value."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.base import Regression

NO_NULL = "none"  # the null distribution of a test that had nothing to test


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The statistic's kernels."""

    x: str
    z: str
    y: str | None


class Effect(NamedTuple):
    size: float
    interval: tuple[float, float]
    by_row: np.ndarray  # their mean is the squared size
    rows: np.ndarray | slice = slice(None)  # which of the sample's rows those are
    is_linear: bool = False  # whether a side's kernel is linear, so that other dependence goes unmeasured


class RawResiduals(NamedTuple):
    """Residuals on Y in their own units, from which gaps are measured."""

    x: np.ndarray  # a column for each number, and for each level of a category
    groups: np.ndarray  # one for each group of Z
    bias_share: float  # of their covariance, which is put down to the regressions' shared error
    by_number: dict[str, np.ndarray]  # of each number in X, on the scale that it was fitted on


class Report(NamedTuple):
    statistic: float
    pvalue: float
    null: str
    null_draws: np.ndarray
    test_rows: int
    kernels: Kernels
    effect: Effect
    regressions: tuple[Regression, ...] = ()
    validity_warnings: tuple[ValidityWarning, ...] = ()
    notes: tuple[str, ...] = ()
    approximations: tuple[str, ...] = ()
    gaps: np.ndarray | None = None
    blocks: int | None = None  # of time, each of which got one sign
    raw_residuals: RawResiduals | None = None
    leading_residuals: Sequence[tuple[np.ndarray, np.ndarray]] = ()  # of X and Z: their locations, then their shapes


def untested(reason: str, rows: int, largest_effect: float = 0.0) -> Report:
    effect, note = Effect(0.0, (0.0, largest_effect), np.zeros(rows)), f"{reason}, so there is nothing to test."
    return Report(0.0, 1.0, NO_NULL, np.zeros(0), 0, Kernels("none", "none", None), effect, notes=(note,))


def degenerate(names: tuple[str, ...], rows: int) -> Report:
    return untested(f"Degenerate: {', '.join(names)} is a function of the conditioning columns", rows)


def separated(names: tuple[str, ...], rows: int) -> Report:
    """Return the report for a side that a cut-off fits exactly, which it can also do by memorising a few rows."""
    cause = f"a cut-off on a score of the conditioning columns fits every row of {', '.join(names)}"
    advice = "That may hide dependence beside the cut-off: give the real score as `given` if you have it"
    report = untested(f"Degenerate: {cause}", rows, largest_effect=1.0)
    return report._replace(notes=(f"{report.notes[0]} {advice}.",))
