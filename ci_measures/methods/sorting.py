"""What sorting does to a file's residuals, so that it is not mistaken for time."""

from typing import NamedTuple

import numpy as np

from ci_measures.core.variables import Variable

_MOSTLY_TIED = 0.8  # of neighbouring rows. With fewer, a further column could be in order between the ties by chance
_MOSTLY_IN_ORDER = 0.9  # rises less falls, as a share of all steps; a series with any noise has far less
_SPLITS_PER_ROOT_ROW = 0.25  # more would follow a series as well as they follow a sorted file
# In noise variances, times log rows. With less, pieces follow a slow series; with more, they miss a trend's ends.
_SPLIT_COST = 4.0
FEWEST_UNITS = 15  # a number with fewer values is taken for a treatment, and with more it may be a property of units
_SHORTEST_PIECE = 3  # rows; a line passes through any two


class Keys(NamedTuple):
    """The columns that a file is sorted by."""

    sides: np.ndarray  # for X and for Z, whether it has one of them
    starts: np.ndarray  # of the stretches of rows that tie in all of them but the finest


def keys(x: Variable, z: Variable, y: Variable) -> Keys:
    """Return the sort keys. Each never falls, or never rises, between rows that tie in the keys before it."""
    variables = x, z, y
    steps = np.hstack([np.sign(np.diff(variable.values, axis=0)) for variable in variables])
    owners = np.repeat(np.arange(len(variables)), [len(variable.names) for variable in variables])
    values, is_label = np.hstack([variable.values for variable in variables]), x.categorical + z.categorical
    found, tied, changes = np.zeros(len(variables), bool), np.ones(len(steps), bool), steps.any(axis=1)
    if 1 - changes.mean() >= _MOSTLY_TIED and changes.sum() + 1 == len(np.unique(values, axis=0)):
        return Keys(np.ones(2, bool), np.zeros(1, int))  # a table of counts, with each cell written out as rows
    while True:
        moves, net = np.abs(steps[tied]).sum(axis=0), np.abs(steps[tied].sum(axis=0))
        if not len(monotone := np.flatnonzero((moves == net) & (moves > 0))):
            break
        coarsest = monotone[moves[monotone].argmin()]
        found[owners[monotone]] = True
        is_side_number = coarsest < len(is_label) and not is_label[coarsest]
        may_mark_units = is_side_number and len(np.unique(values[:, coarsest])) >= FEWEST_UNITS
        if may_mark_units or (finer := tied & (steps[:, coarsest] == 0)).mean() < _MOSTLY_TIED:
            break
        tied = finer
    # A number may also be sorted within the levels of columns that are not in the test. Each level then starts anew.
    for column in np.flatnonzero((np.abs(steps.mean(axis=0)) >= _MOSTLY_IN_ORDER) & ~found[owners] & (owners < 2)):
        found[owners[column]], tied = True, tied & (steps[:, column] * steps[:, column].sum() >= 0)
    return Keys(found[:2], np.append(0, np.flatnonzero(~tied) + 1))


def is_in_few_runs(variable: Variable) -> bool:
    """Return whether it hardly ever changes, as a label does in a file that is sorted by name or by text."""
    return bool(np.diff(variable.values, axis=0).any(axis=1).sum() < FEWEST_UNITS)


def _explained_by_lines(values: np.ndarray) -> np.ndarray:
    """Return the sum of squares that a line explains in the first k rows, for each k from 1."""
    k = np.arange(1.0, len(values) + 1)[:, None]
    total = values.cumsum(axis=0)
    tilt = (k * values).cumsum(axis=0) - total * (k + 1) / 2
    return (total**2 / k + 12 * tilt**2 / (k**3 - k).clip(1)).sum(axis=1)


def _best_split(piece: np.ndarray) -> tuple[float, int]:
    """Return how much more two lines explain than one, and the row at which the second starts."""
    before, after = _explained_by_lines(piece), _explained_by_lines(piece[::-1])[::-1]
    rows = np.arange(_SHORTEST_PIECE, len(piece) - _SHORTEST_PIECE + 1)
    gains = before[rows - 1] + after[rows] - before[-1]
    return (gains.max(), rows[gains.argmax()]) if len(rows) else (0.0, 0)


def _without_line(piece: np.ndarray) -> np.ndarray:
    design = np.vander(np.linspace(-1, 1, len(piece)), 2)
    return piece - design @ np.linalg.lstsq(design, piece, rcond=None)[0]


def without_trend(values: np.ndarray, sorted_by: Keys) -> np.ndarray:
    """Return the residuals of a line on the row number, in each stretch and in a few further pieces.

    Sorting makes a mean drift smoothly or move in a few steps, and the pieces take that out. A series keeps the part
    of its autocorrelation that is shorter than they are. Unless the file is known to be sorted, a piece has a cost.
    """
    noise = (np.diff(values, axis=0) ** 2).mean() / 2
    cost = 0.0 if sorted_by.sides.any() else _SPLIT_COST * np.log(len(values)) * noise
    pieces = np.split(values, sorted_by.starts[1:])
    splits = list(map(_best_split, pieces))
    for _ in range(int(_SPLITS_PER_ROOT_ROW * len(values) ** 0.5)):
        best = splits.index(max(splits))
        gain, row = splits[best]
        if gain <= cost:
            break
        halves = np.split(pieces[best], [row])
        pieces[best : best + 1], splits[best : best + 1] = halves, map(_best_split, halves)
    return np.vstack(list(map(_without_line, pieces)))
