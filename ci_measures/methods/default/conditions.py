"""The columns and groups that the default test's regressions get, so that they can fit all of the mean given Y.

They get functions of Y that they could not learn: the calendar, and small differences between columns. Z, or else
X, gets its own small differences too. None of these changes the hypothesis.

Y may also name the unit or the time. A regression is normally judged on groups of rows that it leaves out. No other
group tells of one unit's own effect, or of one stretch of time, so those effects would stay in both residuals.
"""

import dataclasses

import numpy as np

from ci_measures.core.arrays import sample_indices
from ci_measures.core.scales import centre_and_scale, rescaled
from ci_measures.core.variables import Variable
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.groups import Groups

# In the columns' own deviations. A regression's ridge hides so small a direction of Y, and whitening one of X or Z.
_HIDDEN_IN_Y, _HIDDEN_IN_A_SIDE, _ROUND_OFF = 0.01, 0.2, 1e-10
_MOST_DIFFERENCES, _MOST_COLUMNS, _SAMPLE_ROWS = 4, 128, 2000  # these bound the cost


def _is_nested(labels: np.ndarray, units: Groups) -> bool:
    """Return whether each level lies within one unit."""
    codes = labels.astype(int)
    unit_of_level = np.zeros(codes.max() + 1, int)
    unit_of_level[codes] = units.codes
    return bool((unit_of_level[codes] == units.codes).all())


def is_given_time(sample: Sample) -> bool:
    """Return whether a number in Y puts the rows in the order of their time, or in its reverse."""
    if sample.timeline is None:
        return False
    moments, numbers = sample.timeline.moments, sample.y.values.T[np.logical_not(sample.y.categorical)]
    ticks = np.diff(moments.codes[moments.order])
    steps = (np.sign(np.diff(column[moments.order])) for column in numbers)
    return any((step == ticks).all() or (step == -ticks).all() for step in steps)


def _with_differences(variable: Variable, largest: float) -> Variable:
    """Return the variable with the combinations of its numbers that hardly vary, such as the time between two dates."""
    numbers = variable.only(np.flatnonzero(np.logical_not(variable.categorical))).varying()
    if not 1 < len(numbers.names) <= min(_MOST_COLUMNS, len(variable.values) / 2):
        return variable
    sample = numbers.values[sample_indices(len(variable.values), _SAMPLE_ROWS)]
    centres, scales = centre_and_scale(sample)
    standard = rescaled(sample, centres, scales)
    _, sizes, directions = np.linalg.svd((standard - standard.mean(axis=0)) / len(sample) ** 0.5, full_matrices=False)
    small = directions[(sizes > _ROUND_OFF) & (sizes < largest)][:_MOST_DIFFERENCES]
    pairs = np.sort(np.argsort(-np.abs(small))[:, :2])
    small *= np.sign(np.take_along_axis(small, pairs[:, :1], axis=1))  # so that each is the first less the second
    names = tuple(f"difference of {numbers.names[first]} and {numbers.names[second]}" for first, second in pairs)
    return variable.joined(Variable((numbers.values - centres) @ (small / scales).T, (False,) * len(names), names))


def widened(side: Side, largest_difference: float = _HIDDEN_IN_Y) -> Variable:
    """Return the side's Y with further functions of it as columns."""
    y = _with_differences(side.y, largest_difference)
    return y if side.calendar is None else y.joined(side.calendar)


def for_regressions(sample: Sample, y: Variable) -> list[Side]:
    """Return X and Z with the sample's widened `y`, and the groups that let a regression fit what Y names.

    A side with extra pairs has a longer Y of its own.
    """
    timeline, labels = sample.timeline, sample.y.values.T[np.array(sample.y.categorical, bool)]
    units = sample.groups if timeline is None else timeline.series if timeline.is_panel else None
    units = units if units is not None and len(units.sizes) > 1 else None  # a lone series cannot be left out
    # A small difference is often a function of Y, such as a fee. On both sides it would be nothing but shared error.
    z = _with_differences(sample.z.values, _HIDDEN_IN_A_SIDE)
    x = _with_differences(sample.x.values, _HIDDEN_IN_A_SIDE) if z is sample.z.values else sample.x.values
    sides = [
        dataclasses.replace(side, values=values, y=widened(side) if sample.has_extras(side) else y)
        for side, values in ((sample.x, x), (sample.z, z))
    ]
    if units is not None and any(_is_nested(column, units) for column in labels):
        return [side.in_groups(None) for side in sides]
    return [side.in_groups(units) for side in sides] if is_given_time(sample) else sides
