"""Conditions that name a unit, the time or a date, whose effects are then part of the mean given Y.

A regression is normally judged on groups of rows that it leaves out. No other group tells of one unit's own effect, or
of one stretch of time, so those effects would stay in both residuals and pass for dependence.
"""

import dataclasses

import numpy as np

from ci_measures.core.variables import Variable
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.groups import Groups

_SECONDS_PER_DAY, _LAST_DAY = 86_400, 31


def _is_nested(labels: np.ndarray, units: Groups) -> bool:
    """Return whether there are several units, and each level lies within one."""
    codes = labels.astype(int)
    unit_of_level = np.zeros(codes.max() + 1, int)
    unit_of_level[codes] = units.codes
    return len(units.sizes) > 1 and bool((unit_of_level[codes] == units.codes).all())


def is_given_time(sample: Sample) -> bool:
    """Return whether a number in Y puts the rows in the order of their time, or in its reverse."""
    if sample.timeline is None:
        return False
    moments, numbers = sample.timeline.moments, sample.y.values.T[np.logical_not(sample.y.categorical)]
    ticks = np.diff(moments.codes[moments.order])
    steps = (np.sign(np.diff(column[moments.order])) for column in numbers)
    return any((step == ticks).all() or (step == -ticks).all() for step in steps)


def _with_days_of_month(side: Side, dates: tuple[int, ...]) -> Side:
    """Return the side with each date's day of the month as a class. Months differ in length, so no cycle follows it."""
    if not dates:
        return side
    days = (side.y.values[:, dates] // _SECONDS_PER_DAY).astype(int).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    codes = np.where(days + 1 == months + 1, _LAST_DAY, (days - months).astype(int) + 1)
    names = tuple(f"day of the month of {side.y.names[column]}" for column in dates)
    return dataclasses.replace(side, y=side.y.joined(Variable(codes, (True,) * len(dates), names)))


def for_regressions(sample: Sample) -> list[Side]:
    """Return X and Z with the columns and groups that let a regression fit the effects that Y names."""
    timeline, labels = sample.timeline, sample.y.values.T[np.array(sample.y.categorical, bool)]
    units = sample.groups if timeline is None else timeline.series if timeline.is_panel else None
    sides = [_with_days_of_month(side, sample.dates) for side in (sample.x, sample.z)]
    if units is not None and any(_is_nested(column, units) for column in labels):
        return [side.in_groups(None) for side in sides]
    return [side.in_groups(units) for side in sides] if is_given_time(sample) else sides
