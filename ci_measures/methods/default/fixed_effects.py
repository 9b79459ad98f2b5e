"""Conditions that name the unit or the time, whose effects are then part of the mean given Y.

A regression is normally judged on groups of rows that it leaves out. No other group tells of one unit's own effect, or
of one stretch of time, so those effects would stay in both residuals and pass for dependence.
"""

import numpy as np

from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.groups import Groups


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


def for_regressions(sample: Sample) -> tuple[Side, Side]:
    """Return X and Z, without the groups that would keep a regression from fitting the effects that Y names."""
    timeline, labels = sample.timeline, sample.y.values.T[np.array(sample.y.categorical, bool)]
    units = sample.groups if timeline is None else timeline.series if timeline.is_panel else None
    if units is not None and any(_is_nested(column, units) for column in labels):
        return sample.x.in_groups(None), sample.z.in_groups(None)
    if is_given_time(sample):
        return sample.x.in_groups(units), sample.z.in_groups(units)
    return sample.x, sample.z
