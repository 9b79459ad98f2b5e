"""The `Result` that `ci_test` returns."""

import dataclasses
import json
import os
import textwrap
from typing import TYPE_CHECKING, Any

from ci_measures.inference.cells import Cell
from ci_measures.inference.gaps import Gap
from ci_measures.inference.profiles import Profile
from ci_measures.methods.report import Kernels
from ci_measures.methods.validity import SUSPECT_PVALUE, ValidityWarning
from ci_measures.regression.base import Regression

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
MARGIN = 0.1  # a small correlation by Cohen's convention, and ten percentage points between two rates
_OPENINGS = {"within": "Within the margin", "beyond": "Beyond the margin", "inconclusive": "Inconclusive at a margin"}
_SHOWN_GAPS = 8
_RESOLVED = 1e-8  # the default test's smaller p-values are too rough to print


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The result of `ci_test`.

    Attributes:
      pvalue: small values are evidence of dependence. A large one does not show independence.
      statistic: on the method's own scale.
      effect_size: from 0 to 1, and close to the absolute partial correlation for normal data.
      effect_interval: an approximate 95% interval for it.
      trustworthy: False when the p-value is 0.1 or less, and a warning says that it may be too small.
      warnings: in plain words, with what would help. Those that put the p-value in doubt are `ValidityWarning`s.
      x: the names of X's columns.
      z: the names of Z's columns.
      given: the names of Y's columns.
      method: the name of the test that ran.
      null: the name of its null distribution.
      seed: of the splits and the draws.
      rows: how many were used.
      test_rows: how many of them the statistic was computed on.
      dropped_rows: how many were dropped for missing values.
      groups: the number of units, if `groups` was given or units were found.
      kernels: a description of the statistic's kernels.
      regressions: each one's target, kernel, rows, leave-out R² and degrees of freedom.
      approximations: a description of each approximation that was made.
      profiles: the squared effect size along the columns of Y where it varies most.
      null_draws: draws of the statistic under independence.
      gaps: from the default test and for a categorical Z, each group's gap in X given Y, the most certain first.
      time_blocks: for rows in time, how many stretches of rows were taken as independent.
      verdict: "within" the margin, "beyond" it, or "inconclusive". Each of the first two errs at most 5% of the time.
      margin: the largest effect size, and the largest gap between two groups' rates, that counts as negligible.
      reason: why the verdict is what it is, in plain words.
      rows_needed: about how many rows in all would settle an inconclusive verdict. None if that cannot be said.
      cells: where Z has groups, each group within each class of Y, the worst first.
    """

    pvalue: float
    statistic: float
    effect_size: float
    effect_interval: tuple[float, float]
    trustworthy: bool
    warnings: tuple[str, ...]
    x: tuple[str, ...]
    z: tuple[str, ...]
    given: tuple[str, ...]
    method: str
    null: str
    seed: int
    rows: int
    test_rows: int
    dropped_rows: int
    groups: int | None
    kernels: Kernels
    regressions: tuple[Regression, ...]
    approximations: tuple[str, ...]
    profiles: tuple[Profile, ...]
    null_draws: tuple[float, ...]
    gaps: tuple[Gap, ...] = ()
    time_blocks: int | None = None
    verdict: str = "inconclusive"
    margin: float = MARGIN
    reason: str = ""
    rows_needed: int | None = None
    cells: tuple[Cell, ...] = ()

    @property
    def validity_warnings(self) -> tuple[ValidityWarning, ...]:
        """The warnings that put a small p-value in doubt. Any of them makes the verdict inconclusive."""
        return tuple(warning for warning in self.warnings if isinstance(warning, ValidityWarning))

    def conclusion(self, rows: str = "") -> str:
        """Return the verdict and its reason, in plain words.

        Args:
          rows: what to call those that were tested, as in "the test rows".
        """
        remedy = f" About {self.rows_needed:,} rows would settle it." if self.rows_needed else ""
        return f"{_OPENINGS[self.verdict]} of {self.margin:g}{' on ' * bool(rows)}{rows}: {self.reason}.{remedy}"

    def finding(self, level: float = 0.05, pvalue: float | None = None) -> str:
        """Return the conclusion in plain words.

        Args:
          level: the largest p-value that counts as evidence.
          pvalue: stands in for the result's own, after an adjustment for several tests.
        """
        x, z = _listed(self.x), _listed(self.z)
        unnamed = self.given[:1] in (("given",), ("given[0]",))
        given = f", given {'y' if unnamed else _listed(self.given)}" if self.given else ""
        if (self.pvalue if pvalue is None else pvalue) > level:
            caution = "" if self.test_rows and not self.validity_warnings else " See the warnings."
            return f"No evidence that {x} depends on {z}{given}. This does not show that they are independent.{caution}"
        caution = "" if not self.validity_warnings else " But the p-value cannot be trusted: see the warnings."
        return f"Evidence that {x} depends on {z}{given}.{caution}"

    def _pvalue_text(self) -> str:
        return f"below {_RESOLVED:g}" if self.method == "auto" and self.pvalue < _RESOLVED else f"{self.pvalue:.3g}"

    def __str__(self) -> str:
        hidden = len(self.gaps) - _SHOWN_GAPS
        rows = f"{self.rows:,} rows" + (f" in {self.groups:,} groups" if self.groups else "")
        rows += f", {self.time_blocks:,} blocks of time" if self.time_blocks else ""
        rows += f", {self.test_rows:,} tested" if self.test_rows not in (0, self.rows) else ""
        low, high = self.effect_interval
        entries = [
            ("verdict", self.conclusion()),
            ("p-value", self._pvalue_text() + (" (the smallest that these draws can give)" if at_floor(self) else "")),
            ("effect size", f"{self.effect_size:.2f} (95% interval {low:.2f} to {high:.2f}; 0 to 1)"),
            *(("gap", str(gap)) for gap in self.gaps[:_SHOWN_GAPS]),
            *([("gap", f"and {hidden} more, in the result's gaps or its JSON")] if hidden > 0 else []),
            ("test", f"{self.method}, statistic {self.statistic:.4g}, {self.null}, {rows}, seed {self.seed}"),
            *(("regression", f"{_listed(r.target)}: R² {r.r_squared:.2f}, {r.kernel}") for r in self.regressions),
            *(("approximation", text) for text in self.approximations),
            *(("warning", text) for text in self.warnings),
        ]
        lines = (
            textwrap.fill(text, 110, initial_indent=f"  {name:15}", subsequent_indent=" " * 17)
            for name, text in entries
        )
        return "\n".join([self.finding(), *lines])

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the null draws, as plain lists, numbers and strings."""
        fields = dataclasses.asdict(dataclasses.replace(self, null_draws=()))
        del fields["null_draws"]
        record = {"format_version": FORMAT_VERSION, **fields, "draws": len(self.null_draws)}
        return json.loads(json.dumps(record, allow_nan=False))

    def to_json(self) -> str:
        """Return `to_dict` as JSON text."""
        return json.dumps(self.to_dict(), indent=2)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot the statistic against its null, each group's gap, and the dependence along Y.

        Args:
          path: where to save the figure too. Its suffix sets the format.
        """
        from ci_measures.inference.plot import plot_result  # matplotlib is slow to import

        return plot_result(self, self._pvalue_text(), path)


def at_floor(result: Result) -> bool:
    """Return whether the p-value is the smallest that the bootstrap's draws can give."""
    return "bootstrap" in result.null and result.pvalue == 1 / (1 + len(result.null_draws)) < 1


def with_warnings(result: Result, *added: ValidityWarning) -> Result:
    """Return the result with the `added` warnings first, and with `trustworthy` updated."""
    result = dataclasses.replace(result, warnings=tuple(dict.fromkeys(added + result.warnings)))
    return dataclasses.replace(result, trustworthy=not result.validity_warnings or result.pvalue > SUSPECT_PVALUE)


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(names) if len(names) <= 6 else f"{', '.join(names[:3])} and {len(names) - 3} more columns"
