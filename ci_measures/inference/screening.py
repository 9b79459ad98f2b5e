"""`screen`, which finds the columns that say something about a target that the other columns do not."""

import collections
import dataclasses
import json
import os
from typing import TYPE_CHECKING, Any

from ci_measures.core import checks
from ci_measures.data.tables import frames
from ci_measures.inference import api, first_pass, multiplicity, query
from ci_measures.inference.result import FORMAT_VERSION, Result
from ci_measures.methods import Auto, Method
from ci_measures.methods.validity import SUSPECT_PVALUE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_COLUMNS = 500  # the cost grows with their square


@dataclasses.dataclass(frozen=True, repr=False)
class Screening:
    """The result of `screen`.

    Attributes:
      target: the names of its columns.
      correction: "bh", "by" or "holm".
      level: the largest adjusted p-value that counts as a discovery.
      results: each column's `Result`, the smallest p-value first.
      adjusted: each column's adjusted p-value.
    """

    target: tuple[str, ...]
    correction: str
    level: float
    results: dict[str, Result]
    adjusted: dict[str, float]

    @property
    def selected(self) -> tuple[str, ...]:
        """The discoveries, the smallest p-value first."""
        return tuple(name for name in self.results if self.adjusted[name] <= self.level)

    @property
    def trustworthy(self) -> bool:
        """False when a warning says that the p-value of a discovery may be too small."""
        return not any(self.results[name].validity_warnings for name in self.selected)

    def __str__(self) -> str:
        finding = (
            f"Evidence that {', '.join(self.target)} depends on {len(self.selected)} of {len(self.results)} columns, "
            f"given the others, at {self.level:g} after {multiplicity.CORRECTIONS[self.correction]}.\n"
            "A column with no evidence may still matter: columns that nearly copy each other hide each other."
        )
        table = multiplicity.table("column", self.results, self.adjusted, self.level)
        return "\n".join([*table, finding, *multiplicity.warnings(self.results)])

    __repr__ = __str__

    def to_frame(self) -> Any:
        """Return a pandas frame with one row for each column."""
        import pandas as pd  # slow to import

        return pd.DataFrame(
            {
                "column": name,
                "pvalue": result.pvalue,
                "adjusted_pvalue": self.adjusted[name],
                "selected": self.adjusted[name] <= self.level,
                "effect_size": result.effect_size,
                "effect_low": result.effect_interval[0],
                "effect_high": result.effect_interval[1],
                "trustworthy": result.trustworthy,
                "warnings": " ".join(result.warnings),
            }
            for name, result in self.results.items()
        )

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the null draws, as plain lists, numbers and strings."""
        return {
            "format_version": FORMAT_VERSION,
            "target": list(self.target),
            "correction": self.correction,
            "level": self.level,
            "selected": list(self.selected),
            "trustworthy": self.trustworthy,
            "results": [
                {"column": name, "adjusted_pvalue": self.adjusted[name], **result.to_dict()}
                for name, result in self.results.items()
            ],
        }

    def to_json(self) -> str:
        """Return `to_dict` as JSON text."""
        return json.dumps(self.to_dict(), indent=2)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot each column's effect size and interval, with the discoveries marked.

        Args:
          path: where to save the figure too. Its suffix sets the format.
        """
        from ci_measures.inference.plot import plot_effects  # matplotlib is slow to import

        title = f"{', '.join(self.target)} and each column, given the others"
        return plot_effects(title, self.results, self.adjusted, self.level, path)


def _is_clearly_null(result: Result, level: float) -> bool:
    return result.pvalue > max(level, SUSPECT_PVALUE) and result.test_rows > 0 and not result.validity_warnings


def screen(
    target: Any,
    columns: Any = None,
    *,
    data: Any = None,
    given: Any = None,
    correction: str = "bh",
    level: float = 0.05,
    method: str | Method = "auto",
    groups: Any = None,
    time: Any = None,
    seed: int = 0,
    draws: int | None = None,
    drop_missing: bool = False,
    progress: bool = True,
    **options: Any,
) -> Screening:
    """Test each column against `target`, given all the other columns.

    >>> import numpy as np
    >>> a, b, c, noise = np.random.default_rng(0).normal(size=(4, 300))
    >>> screen("label", data={"a": a, "echo": a + b, "idle": c, "label": a**2 + noise}).selected
    ('a',)

    Args:
      target: a name in `data`, or an array.
      columns: names in `data`, or an array or frame. By default, every column of `data` that has no other role.
      data: a pandas or Polars frame, or a mapping of columns.
      given: further columns to condition on, which are not tested.
      correction: "bh" holds the expected share of false discoveries to `level`, for tests that are independent or
        positively related, and "by" for any tests. "holm" holds the chance of any false discovery to it.
      level: the largest adjusted p-value that counts as a discovery.
      method: as in `ci_test`.
      groups: as in `ci_test`.
      time: as in `ci_test`.
      seed: as in `ci_test`.
      draws: from the null. By default a published test gets enough for an adjusted p-value of 0.005.
      drop_missing: drop the rows that have a missing value in any column in use, instead of refusing them.
      progress: show a progress bar after a second, if standard error is a terminal.
      **options: the method's own arguments.
    """
    from tqdm import tqdm

    checks.one_of("correction", correction, multiplicity.CORRECTIONS)
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, got {level!r}")
    test = api.build_method(method, seed, draws, options)
    passed = {"target": target, "given": given, "groups": groups, "time": time}
    checks.same_index(**passed, columns=columns, data=data)
    data = frames.in_memory(data)
    roles = {role: query.resolve(role, value, data, labels=role == "groups") for role, value in passed.items()}
    if columns is None:
        if not hasattr(data, "columns") and not hasattr(data, "keys"):
            raise ValueError("give the columns to screen: a frame or mapping as data=, or an array as columns=")
        taken = {column.name for found in roles.values() for column in found}
        columns = [name for name in frames.names_of(data) if str(name) not in taken]
    screened = query.resolve("columns", columns, data)
    if not (roles["target"] and 0 < len(screened) <= MAX_COLUMNS):
        raise ValueError(f"a screen takes a target and 1 to {MAX_COLUMNS} columns, got {len(screened):,} columns")
    counts = collections.Counter(column.name for column in screened + roles["target"] + roles["given"])
    if (repeated := counts.most_common(1)[0])[1] > 1:
        raise ValueError(f"column {repeated[0]!r} is named twice among the target, the columns and given")

    table = {column.name: column for found in (*roles.values(), screened) for column in found}
    names = {role: [column.name for column in found] for role, found in roles.items()}
    common: dict[str, Any] = dict(data=table, groups=names["groups"], time=names["time"], drop_missing=drop_missing)
    draws = draws or multiplicity.enough_draws(test, len(screened))

    def variables(name: str) -> tuple[list[str], str, list[str]]:
        return names["target"], name, [column.name for column in screened if column.name != name] + names["given"]

    def test_of(name: str, method: Method) -> Result:
        return api.ci_test(*variables(name), method=method, seed=seed, draws=draws, **common)

    quick, results = None, {}
    if type(test) is Auto and test.regressor is None and len(screened) >= first_pass.FEWEST_COLUMNS:
        whole = query.build(*variables(screened[0].name), **common)
        quick = first_pass.FirstPass.fit(whole, test.draws) if whole.x.values.varying().names else None
    for column in tqdm(screened, delay=1, leave=False, unit="column", disable=None if progress else True):
        result = test_of(column.name, quick) if quick else None
        results[column.name] = result if result and _is_clearly_null(result, level) else test_of(column.name, test)
    results = dict(sorted(results.items(), key=lambda item: (item[1].pvalue, -item[1].effect_size)))
    adjusted = multiplicity.adjust([result.pvalue for result in results.values()], correction)
    return Screening(tuple(names["target"]), correction, level, results, dict(zip(results, adjusted, strict=True)))
