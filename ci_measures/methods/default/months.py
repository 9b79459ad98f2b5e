"""The day of the month, where a column of Y counts days from an unknown date.

Months have unequal lengths, so no cycle can follow an effect such as payday's. The calendar repeats every four years,
and each of those days is tried as day 0. A wrong choice adds an idle function of Y, which leaves the test valid.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy.fft
import scipy.special

from ci_measures.core.variables import Variable
from ci_measures.methods.default.pair import Pair

_DATES = np.arange("2000", "2004", dtype="datetime64[D]")
_DAYS = (_DATES - _DATES.astype("datetime64[M]")).astype(int)  # of the month, from 0
_SPANS = (90, 40_000)  # in days: from three months to a century
_FALSE_ALARMS = 0.01  # for each column; at most, since nearby starts give nearly the same score


def _best_start(counts: np.ndarray, residuals: np.ndarray) -> int | None:
    """Return the place in the calendar of day 0 under which the days of the month explain most, if that is clear."""
    length, places = len(_DAYS), counts.astype(int) % len(_DAYS)
    standard = (residuals - residuals.mean()) / residuals.std()
    indicators = scipy.fft.rfft(np.eye(_DAYS.max() + 1)[_DAYS], axis=0)
    folded = (scipy.fft.rfft(np.bincount(places, values, length)) for values in (standard, None))
    sums, sizes = (scipy.fft.irfft(indicators * own.conj()[:, None], length, axis=0) for own in folded)
    scores = (sums**2 / sizes.clip(1)).sum(axis=1)
    return int(scores.argmax()) if scipy.special.chdtrc(sums.shape[1], scores.max()) < _FALSE_ALARMS / length else None


def _days(place: int, start: int, y: Variable) -> np.ndarray:
    return _DAYS[(y.values[:, place].astype(int) + start) % len(_DAYS)]


def find(y: Variable, pair: Pair) -> tuple[str, Callable[[Variable], np.ndarray]] | None:
    """Return the name of the first column whose months show in the residuals, and the function that gives its days."""
    numbers = {place: y.values[:, place] for place, is_label in enumerate(y.categorical) if not is_label}
    places = [place for place, own in numbers.items() if _SPANS[0] <= np.ptp(own) <= _SPANS[1] and not (own % 1).any()]
    if places and (direction := pair.suspect()):
        for place in places:
            if (start := _best_start(numbers[place], direction.r + direction.s)) is not None:
                return y.names[place], functools.partial(_days, place, start)
    return None
