"""Rows in time: how far two residuals remember together, and blocks of rows that are nearly independent.

Under independence, the variance of Σ rₜ sₜ is that of independent rows times 1 + 2 Σₖ ρ_r(k) ρ_s(k) (Bartlett's
formula). It uses each side's own autocorrelations, so the blocks do not depend on the association that is tested.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.fft

from ci_measures.core.arrays import row_products
from ci_measures.regression.groups import Groups

Pair = tuple[np.ndarray, np.ndarray]  # like features of the two sides

HELD = 0.8  # of the variance, within blocks. The draws are scaled up by the rest; longer blocks would cost power
HELD_UNSCALED = 0.95  # where nothing scales them up
_FEWEST_BLOCKS = 16
# Signs on few blocks have little power, so where the draws can be scaled up, long series get shorter blocks.
_ENOUGH_BLOCKS, _LONG_BLOCK = 48, 15
_LAG_SHARE = 8  # of a series' length: later autocorrelations are mostly noise
_MANY_UNITS = 40  # of a panel, each of which is then one block
_NEARLY_LARGEST = 0.5  # multiples of a period are as autocorrelated as the period, and by chance more


class Memory(NamedTuple):
    blocks: Groups | None  # None where single rows will do
    inflation: float  # the variance over what the blocks hold of it
    factor: float  # the variance over that of independent rows


def _lagged_products(values: np.ndarray, series: Groups, lags: int) -> np.ndarray:
    """Return Σ ⟨vₜ, vₜ₊ₖ⟩ within each series, for k from 0 to `lags`."""
    total = np.zeros(lags + 1)
    for rows in series.by_size:
        length, size = rows.shape[1], scipy.fft.next_fast_len(2 * rows.shape[1], True)
        power = (np.abs(scipy.fft.rfft(values[rows], size, axis=1)) ** 2).sum(axis=(0, 2))
        total[:length] += scipy.fft.irfft(power, size)[: min(length, lags + 1)]
    return total


def _unit(values: np.ndarray) -> np.ndarray:
    values = values - values.mean(axis=0)
    return values / np.sqrt((values**2).sum() / len(values) + 1e-300)


def _lag_shares(pair: Pair, series: Groups) -> np.ndarray:
    """Return what each lag from 1 adds to the variance, up to the lag where their sum is largest."""
    (first, second), n = map(_unit, pair), len(series.codes)
    lags = max(min(series.sizes.max() - 1, n // _LAG_SHARE), 1)
    counts = np.rint(_lagged_products(np.ones((n, 1)), series, lags))[1:]
    products = _lagged_products(first, series, lags)[1:] * _lagged_products(second, series, lags)[1:]
    by_chance = ((first.T @ second / n) ** 2).sum()  # two correlated series share their chance autocorrelations
    shares = 2 * np.where(counts > 0, products / counts.clip(1) - by_chance, 0) / n
    return shares[: np.append(0, shares.cumsum()).argmax()]


def _longest_block(steps: int, is_scaled: bool) -> int:
    return steps // int(np.clip(steps // _LONG_BLOCK, _FEWEST_BLOCKS, _ENOUGH_BLOCKS if is_scaled else _FEWEST_BLOCKS))


def _block_length(shares: np.ndarray, longest: int, held: float) -> tuple[int, float]:
    """Return the shortest block length that holds that share of the variance, and its excess over single rows."""
    lengths, padded = np.arange(1, max(longest, 1) + 1), np.pad(shares, (1, longest))
    within = padded.cumsum()[lengths - 1] - (padded * np.arange(len(padded))).cumsum()[lengths - 1] / lengths
    enough = 1 + within >= held * (1 + shares.sum())
    index = int(enough.argmax()) if enough.any() else len(lengths) - 1
    return index + 1, max(float(within[index]), 0.0)


def _one_series(rows: int) -> Groups:
    return Groups(np.zeros(rows, int))


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Rows that are sorted by series, and within each by time."""

    series: Groups
    moments: Groups  # rows of the same time, numbered in its order
    is_panel: bool
    arrival: np.ndarray | None = None  # each row's place as it was given

    @classmethod
    def from_times(cls, times: np.ndarray, units: Groups | None, arrival: np.ndarray | None = None) -> Self:
        """Return the timeline. Without units, rows that share a time belong to no series."""
        moments = Groups(np.unique(times, return_inverse=True)[1])
        alone = _one_series(len(times)) if len(moments.sizes) == len(times) else Groups(np.arange(len(times)))
        return cls(alone if units is None else units, moments, units is not None, arrival)

    @property
    def has_unnamed_ties(self) -> bool:
        return not self.is_panel and len(self.moments.sizes) < len(self.moments.codes)

    def _at_one_moment(self, pair: Pair) -> float:
        """Return what different series add to the variance through shocks that they share."""
        cells = Groups.from_labels(self.series.codes * len(self.moments.sizes) + self.moments.codes)
        count = (self.moments.sizes**2).sum() - (cells.sizes**2).sum()
        first, second = ((self.moments.sum(v) ** 2).sum() - (cells.sum(v) ** 2).sum() for v in map(_unit, pair))
        return max(first, 0) * max(second, 0) / max(count, 1) / len(cells.codes)

    def _memory(self, pair: Pair, held: float, is_scaled: bool) -> Memory:
        n, moments = len(self.series.codes), len(self.moments.sizes)
        own, across, following = _lag_shares(pair, self.series), 0.0, np.zeros(0)
        if moments < n:
            following = _lag_shares((self.moments.sum(pair[0]), self.moments.sum(pair[1])), _one_series(moments))
            across = self._at_one_moment(pair) * (1 + following.sum())
        factor = 1 + own.sum() + across
        if across > own.sum() and held * factor > 1 and moments >= _FEWEST_BLOCKS:
            length, extra = _block_length(following, _longest_block(moments, is_scaled), held)
            blocks = Groups(self.moments.codes * (moments // length) // moments, reach=1)
            return Memory(blocks, (1 + following.sum()) / (1 + extra), factor)
        if self.is_panel and len(self.series.sizes) >= _MANY_UNITS:
            return Memory(self.series, factor / (1 + own.sum()), factor)
        length, extra = _block_length(own, _longest_block(n, is_scaled), held)
        sizes, places = self.series.sizes[self.series.codes], np.arange(n) - self.series.starts[self.series.codes]
        blocks = Groups.from_labels(self.series.codes * n + places * np.maximum(sizes // length, 1) // sizes)
        return Memory(Groups(blocks.codes, reach=1) if length > 1 else None, factor / (1 + extra), factor)

    def memory(self, pairs: Sequence[Pair], held: float = HELD, is_scaled: bool = False) -> Memory:
        """Return the blocks of the most autocorrelated pair. `is_scaled` says that the caller uses their inflation."""
        found = [self._memory(pair, held, is_scaled) for pair in pairs if pair[0].size and pair[1].size]
        return max(found, key=lambda memory: memory.factor, default=Memory(None, 1.0, 1.0))


def factor_in_row_order(pair: Pair) -> float:
    """Return the variance over that of independent rows, where rows that are a `period` apart form a series."""
    return 1 + float(_lag_shares(pair, Groups(np.arange(len(pair[0])) % period(pair))).sum())


def lag_scores(values: np.ndarray) -> np.ndarray:
    """Return the autocorrelations as normal scores, from a lag of 1 to half the rows."""
    values, series = _unit(values), _one_series(len(values))
    products = _lagged_products(values, series, len(values) // 2)[1:]
    variances = _lagged_products(row_products(values, values), series, len(values) // 2)[1:]
    return products / np.sqrt(variances.clip(1))  # the floor keeps round-off from counting where rare events never meet


def period(pair: Pair) -> int:
    """Return the shortest lag at which both sides are about as autocorrelated as at any.

    That is 1 in most series, 7 for days that follow the last week, and the number of units in a panel stored by time.
    """
    series, lags = _one_series(len(pair[0])), len(pair[0]) // 2
    shared = np.prod([_lagged_products(_unit(values), series, lags)[1:] for values in pair], axis=0)
    return int((shared >= _NEARLY_LARGEST * shared.max()).argmax()) + 1
