"""Tests on rows that are not independent, where the caller named neither their units nor their time.

The default test is run again with the units or the time that it finds. The others keep a warning.
"""

import dataclasses

import numpy as np

from ci_measures.inference import repeats
from ci_measures.inference.query import Query
from ci_measures.methods import Auto, Method, running, serial
from ci_measures.methods.base import Progress
from ci_measures.methods.report import Report
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.groups import Groups

_GROUPED = {
    ValidityWarning.COPIES: "Many rows are exact copies of others, so a row and its copies were tested as one group.",
    ValidityWarning.REPEATED_UNITS: "Rows seem to repeat a unit, so they were grouped by the values that they share.",
}
_OWN_GROUPS = "To name the units yourself, pass groups= (--groups)."
_TIMED = (
    "Both sides are serially dependent, so the order of the rows was taken as time{}. To decide that yourself, pass "
    "time= (--time) or groups= (--groups). A panel needs both."
)


def _in_groups(query: Query) -> Query:
    """Return the query with any repeated units as its groups."""
    if query.repeats is None or (groups := query.repeats.units) is None:
        return query
    x, z = query.x.in_groups(groups), query.z.in_groups(groups)
    notes = (f"{_GROUPED[query.repeats.warning]} {_OWN_GROUPS}", *query.notes)
    return dataclasses.replace(query, x=x, z=z, groups=groups, groups_are_inferred=True, repeats=None, notes=notes)


def _in_time(query: Query, period: int) -> Query:
    """Return the query with its order as time. Rows that are a `period` apart form one series of a panel."""
    order = np.argsort(np.arange(query.rows) % period, kind="stable")
    units = Groups(order % period) if period > 1 else None
    x, z = (side.take(order).in_groups(units) for side in (query.x, query.z))
    note = _TIMED.format(f", and rows that are {period:,} apart as one series" if period > 1 else "")
    timeline = serial.Timeline.from_times(order // period, units)
    return dataclasses.replace(query, x=x, z=z, y=x.y, groups=units, timeline=timeline, notes=(note, *query.notes))


def run_once(test: Method, query: Query, seed: int, progress: Progress = lambda _: None) -> tuple[Query, Report]:
    """Run the test once. Return the query, with any repeated units that the residuals show, and the report."""
    report = running.run_method(test, query, seed, progress)
    if query.groups is None and query.timeline is None and query.repeats is None and report.leading_residuals:
        z = query.z.values.take(np.arange(query.rows)[report.effect.rows])
        query = dataclasses.replace(query, repeats=repeats.with_equal_z(z, report.leading_residuals[0][0]))
    return query, report


def run(test: Method, query: Query, seed: int, progress: Progress) -> tuple[Query, Report]:
    """Return the query as it was tested, with the groups or the time that were found, and its report."""
    if not isinstance(test, Auto):
        return run_once(test, query, seed, progress)
    query, report = run_once(test, _in_groups(query), seed, progress)
    has_extras = query.has_extras(query.x) or query.has_extras(query.z)  # they have no place in time
    if query.repeats is not None and query.repeats.units is not None:
        return run_once(test, _in_groups(query), seed, progress)
    if ValidityWarning.SERIAL in report.validity_warnings and query.groups is None and not has_extras:
        pairs = (pair for pair in report.leading_residuals if pair[0].size and pair[1].size)
        period = serial.period(max(pairs, key=serial.factor_in_row_order))
        return run_once(test, _in_time(query, period), seed, progress)
    return query, report
