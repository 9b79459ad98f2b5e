"""The default test on rows that are not independent, where the caller named neither their units nor their time."""

import dataclasses

import numpy as np

from ci_measures.inference.query import Query
from ci_measures.methods import Auto, running
from ci_measures.methods.base import Progress
from ci_measures.methods.report import Report
from ci_measures.methods.serial import Timeline
from ci_measures.methods.validity import ValidityWarning
from ci_measures.regression.groups import Groups

_GROUPED = {
    ValidityWarning.COPIES: "Many rows are exact copies of others, so a row and its copies were tested as one group.",
    ValidityWarning.REPEATED_UNITS: "Rows seem to repeat a unit, so they were grouped by the values that they share.",
}
_OWN_GROUPS = "To name the units yourself, pass groups= (--groups)."
_TIMED = (
    "Both sides are serially dependent, so the order of the rows was taken as time. To decide that yourself, pass "
    "time= (--time) or groups= (--groups). A panel needs both."
)


def _in_groups(query: Query, warning: ValidityWarning, groups: Groups) -> Query:
    x, z, notes = query.x.in_groups(groups), query.z.in_groups(groups), (f"{_GROUPED[warning]} {_OWN_GROUPS}",)
    return dataclasses.replace(
        query, x=x, z=z, groups=groups, groups_are_inferred=True, repeats=None, notes=notes + query.notes
    )


def examine(test: Auto, query: Query, seed: int, progress: Progress) -> tuple[Query, Report]:
    """Return the query as it was tested, with the groups or the time that were found, and its report."""
    if query.repeats is not None and query.repeats.units is not None:
        query = _in_groups(query, query.repeats.warning, query.repeats.units)
    report = running.examine(test, query, seed, progress)
    has_extras = query.has_extras(query.x) or query.has_extras(query.z)  # they have no place in time
    if ValidityWarning.SERIAL not in report.validity_warnings or query.groups is not None or has_extras:
        return query, report
    timeline = Timeline.from_times(np.arange(query.rows), None)
    query = dataclasses.replace(query, timeline=timeline, notes=(_TIMED, *query.notes))
    return query, running.examine(test, query, seed, progress)
