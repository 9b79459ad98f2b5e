"""The verdict on a model's predictions for rows that it did not train on."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ci_measures.core import checks
from ci_measures.data.tables import columns
from ci_measures.data.tables.columns import Column, as_category
from ci_measures.data.units import MIN_GROUPS, units_of
from ci_measures.inference import api, cells, inferred_structure, verdict
from ci_measures.inference import query as queries
from ci_measures.inference.cells import FEW_VALUES, Cell, Comparison
from ci_measures.inference.query import Query
from ci_measures.inference.result import MARGIN, Result, with_warnings
from ci_measures.methods import Auto
from ci_measures.methods.report import NO_NULL, Kernels, Report
from ci_measures.methods.sample import check_rows
from ci_measures.methods.validity import UNNAMED_STRUCTURE, ValidityWarning
from ci_measures.penalties.constraint.circe import CRITERIA

_QUARTILES, _DECILES = np.arange(1, 4) / 4, np.arange(1, 10) / 10


class _Table(NamedTuple):
    x: list[Column]
    z: list[Column]
    y: list[Column]
    groups: list[Column]
    time: list[Column]

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(*([column.take(rows) for column in role] for role in self))

    def query(self) -> Query:
        return queries.build(self.x, self.z, self.y, groups=self.groups, time=self.time)


def in_groups(column: Column, reference: np.ndarray, cuts: np.ndarray = _QUARTILES) -> Column:
    """Return the column as groups. Numbers that are not codes are cut at those quantiles of `reference`."""
    if column.levels is not None:
        return column
    if len(np.unique(np.append(reference, column.values))) <= FEW_VALUES:
        return as_category(column.name, column.values)
    edges = np.unique(np.quantile(reference, cuts, method="lower"))
    texts, short = [np.format_float_positional(edge, trim="-") for edge in edges], [f"{edge:.3g}" for edge in edges]
    texts = short if len(set(short)) == len(short) else texts
    names = [f"up to {texts[0]}", *map("{} to {}".format, texts, texts[1:]), f"above {texts[-1]}"]
    codes, places = np.unique(np.searchsorted(edges, column.values), return_inverse=True)
    return Column(column.name, places, tuple(names[code] for code in codes))


def _typed(role: str, values: Any, labels: bool | Sequence[bool]) -> list[Column]:
    """Return typed columns, whose levels are sorted unless they came in a `Column`."""
    if isinstance(values, list) and all(isinstance(column, Column) for column in values):
        return values
    found = queries.resolve(role, values, None)
    for index, (column, is_label) in enumerate(zip(found, np.broadcast_to(labels, len(found)), strict=True)):
        if column.levels is not None:
            codes = column.looked_up([*np.argsort(np.argsort(column.levels)), np.nan])
            found[index] = Column(column.name, codes, tuple(sorted(column.levels)))
        elif is_label:
            known = ~np.isnan(column.values)
            levels = as_category(column.name, column.values[known])
            found[index] = dataclasses.replace(levels, values=np.full(len(column), np.nan))
            found[index].values[known] = levels.values
    return found


def _positive_class(y: list[Column]) -> tuple[np.ndarray, str]:
    """Return the positive class's rows and its name. A single class may be either, so it gives no rows."""
    if not y or len(np.unique(y[0].values)) > 2:
        raise ValueError("equal_opportunity needs two classes")
    column = y[0] if y[0].levels else as_category(y[0].name, y[0].values)
    return column.values == 1, "".join(f"{column.name}={level}" for level in (column.levels or ())[1:2])


def _unlabelled_part(y: list[Column], labelled: np.ndarray) -> str:
    """Return a sentence that names a class or a range of Y in which no row has its Z, if there is one."""
    for column in () if labelled.all() else (in_groups(column, column.values, _DECILES) for column in y):
        for code in np.setdiff1d(column.values, column.values[labelled])[:1]:
            return f"Z is missing on every row with {column.name}={(column.levels or ())[int(code)]}"
    return ""


def _resampled(table: _Table, weights: np.ndarray, seed: int) -> _Table:
    """Return the rows resampled by weight. A row's copies form one unit. Rows in time are thinned, not copied."""
    if np.ptp(weights) == 0:
        return table
    expected = weights / (weights.max() if table.time else weights.mean())
    counts = (expected + np.random.default_rng(seed).random(len(weights))).astype(int)
    if not (table.groups or table.time):
        table = table._replace(groups=[columns.number("row", np.arange(len(weights)))])
    return table.take(np.repeat(np.arange(len(weights)), counts))


def _run_default_test(table: _Table, weights: np.ndarray, seed: int) -> tuple[Query, Report]:
    """Return the default test's query and report. It only warns of unnamed units and time, which the split ignored."""
    return inferred_structure.run_once(Auto(), _resampled(table, weights, seed).query(), seed)


def _tested(
    table: _Table, scores: list[Column], weights: np.ndarray, margin: float, seed: int
) -> tuple[Result, Comparison]:
    """Return the test of the `scores`, and the comparison of the groups' predictions."""
    query, report = _run_default_test(table._replace(x=scores), weights, seed)
    result = api.result_without_verdict(query, Auto().name, seed, report)
    is_z_binned = table.x[0].levels is not None and any(column.levels is None for column in table.z)
    if is_z_binned:
        table = table._replace(z=[in_groups(column, column.values) for column in table.z])
    if not cells.needs_regression(query):
        query = table.query()
        order = slice(None) if query.timeline is None else query.timeline.arrival
        comparison = cells.compare(query, None, margin, weights[order] / weights.mean())
    else:
        if is_z_binned or scores is not table.x:
            query, report = _run_default_test(table, weights, seed)
            result = with_warnings(result, *report.validity_warnings)
        comparison = cells.compare(query, report.raw_residuals, margin)
    return result, comparison._replace(is_complete=comparison.is_complete and scores is table.x and not is_z_binned)


def _untested(table: _Table, scores: list[Column], seed: int, reason: str) -> Result:
    x, z, y = (tuple(column.name for column in role) for role in (scores, table.z, table.y))
    return Result(
        pvalue=1.0,
        statistic=0.0,
        effect_size=0.0,
        effect_interval=(0.0, 1.0),
        trustworthy=True,
        warnings=(f"No test was made: {reason}.",),
        x=x,
        z=z,
        given=y,
        method=Auto().name,
        null=NO_NULL,
        seed=seed,
        rows=0,
        test_rows=0,
        dropped_rows=0,
        groups=None,
        kernels=Kernels("none", "none", None),
        regressions=(),
        approximations=(),
        profiles=(),
        null_draws=(),
    )


def judge(
    predictions: Any,
    z: Any,
    y: Any = None,
    *,
    decisions: bool = False,
    probabilities: Any = None,
    z_labels: bool | Sequence[bool] = False,
    y_labels: bool | Sequence[bool] = False,
    groups: Any = None,
    time: Any = None,
    weights: Any = None,
    margin: float = MARGIN,
    seed: int = 0,
    criterion: str = "equalized_odds",
) -> Result:
    """Return the test and the verdict for held-out predictions. Too few rows or groups make it inconclusive.

    A classifier is judged by the gaps in its decisions' rates, and by the effect size of its probabilities.

    Args:
      predictions: numbers, or a classifier's decisions.
      z: what they should not depend on. Rows with a missing value are left out, and counted in `dropped_rows`. If it is
        a list of `Column`s, each of their levels is a group, even one with no rows.
      y: what they may depend on.
      decisions: whether `predictions` are classes. Numbers in `z` are then cut at their quartiles for the gaps.
      probabilities: a classifier's, which implies `decisions`.
      z_labels: which of `z`'s columns of numbers are labels.
      y_labels: the same for `y`.
      groups: as in `ci_test`.
      time: as in `ci_test`.
      weights: how much each row counts. The caller has checked them.
      margin: as in `ci_test`.
      seed: as in `ci_test`.
      criterion: "equalized_odds"; "equal_opportunity", for only the rows of the last of two classes in `y`'s first
        column; or "demographic_parity", which ignores `y`.
    """
    verdict.check_margin(margin)
    checks.one_of("criterion", criterion, CRITERIA)
    table = _Table(
        _typed("prediction", predictions, decisions or probabilities is not None),
        _typed("z", z, z_labels),
        [] if criterion == "demographic_parity" else _typed("y", y, y_labels),
        queries.resolve("groups", groups, None, labels=True),
        queries.resolve_time(time, None),
    )
    scores = _typed("probability", probabilities, False)
    scores = scores[1:] if len(scores) == 2 else scores  # two probabilities sum to 1
    others = [*table.x, *scores, *table.y, *table.groups, *table.time]
    checks.same_length(**{column.name: column for column in (*table.z, *others)})
    columns.complete_rows(others, False, "a filter of your own")

    weights = np.ones(len(table.x[0])) if weights is None else np.asarray(weights, float)
    labelled = columns.complete_rows(table.z, True, "")
    is_wanted, given = _positive_class(table.y) if criterion == "equal_opportunity" else (True, "")
    counted = np.flatnonzero((weights > 0) & is_wanted)
    rows, unlabelled_part = counted[labelled[counted]], _unlabelled_part(table.take(counted).y, labelled[counted])
    table, weights = table.take(rows), weights[rows]
    scores = [column.take(rows) for column in scores] or table.x
    absent = [
        Cell(column.name, level, given, 0, 0)
        for column in table.z
        for code, level in enumerate(column.levels or ())
        if code not in column.values
    ]
    if table.time and len(np.unique(table.time[0].values)) < 2:
        table = table._replace(time=[])
    units = len(units_of(table.groups).sizes) if table.groups and len(rows) else None
    shortfall = ""
    if units is not None and units < MIN_GROUPS and not table.time:
        table, shortfall = table._replace(groups=[]), f"a test needs {MIN_GROUPS} groups and these rows have {units}"

    try:
        check_rows(len(rows))
        result, comparison = _tested(table, scores, weights, margin, seed)
    except ValueError as refusal:  # the input is well formed, so there are too few rows for it, or too many levels
        result, comparison, shortfall = _untested(table, scores, seed, str(refusal)), Comparison(), str(refusal)
    else:
        if shortfall:  # the other warnings would ask for the groups to be named
            kept = [warning for warning in result.warnings if warning not in UNNAMED_STRUCTURE]
            result = dataclasses.replace(result, warnings=(f"{shortfall.capitalize()}.", *kept))
            result = with_warnings(result, ValidityWarning.FEW_GROUPS)
    result = dataclasses.replace(result, rows=len(rows), dropped_rows=int((~labelled).sum()), groups=units)
    # With equal opportunity the class is constant, so the test did not condition on it and cannot name it.
    found = [dataclasses.replace(cell, given=cell.given or given) for cell in comparison.cells]
    comparison = comparison._replace(
        cells=cells.worst_first(found + absent, margin), obstacle=unlabelled_part or comparison.obstacle
    )
    result = verdict.decide(result, comparison, margin)
    return dataclasses.replace(result, reason=shortfall) if shortfall else result
