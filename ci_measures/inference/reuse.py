"""The default test with a cache of its regressions, for many tests among the same columns."""

import dataclasses
import functools
import hashlib
from typing import Any

import equinox as eqx
import numpy as np

from ci_measures.core.variables import Variable
from ci_measures.methods import Auto
from ci_measures.methods.base import Progress
from ci_measures.methods.default.pair import Pair
from ci_measures.methods.default.sides import Condition, Regressions, both_residuals
from ci_measures.methods.sample import Sample, Side
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.residuals.residualize import Residuals

_CACHE_BYTES = 2**29
_ENTRY_BYTES_PER_ROW = 1600  # a regression holds two smoothers of about a hundred columns
_REGRESSIONS_PER_CONDITION = 8


@dataclasses.dataclass(frozen=True)
class _Key:
    """A side that compares by its values. Names would not do, since two tests can drop different rows."""

    digest: bytes
    side: Side = dataclasses.field(compare=False)
    raw: np.ndarray | None = dataclasses.field(compare=False)


def _key(side: Side, raw: np.ndarray | None = None) -> _Key:
    digest = hashlib.sha256(repr([(v.names, v.categorical) for v in (side.values, side.y)]).encode())
    for array in (side.values.values, side.y.values, None if side.groups is None else side.groups.codes, raw):
        digest.update(b"none" if array is None else repr(array.shape).encode() + array.tobytes())
    return _Key(digest.digest(), side, raw)


class RegressionCache:
    """Bounded caches of prepared columns, of conditions, and of regressions on them."""

    def __init__(self, rows: int) -> None:
        self._rows, size = rows, max(_REGRESSIONS_PER_CONDITION, _CACHE_BYTES // (_ENTRY_BYTES_PER_ROW * rows))
        self._column = functools.lru_cache(size)(lambda key: Condition.from_side(key.side).covariates)
        self._condition = functools.lru_cache(size // _REGRESSIONS_PER_CONDITION)(self._joined)
        self.residuals = functools.lru_cache(size)(self._regress)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the caches as empty."""
        return RegressionCache, (self._rows,)

    def _joined(self, key: _Key) -> Condition:
        y = key.side.y.varying()
        if not y.names:
            return Condition.from_side(key.side)
        columns = (Variable(y.values[:, [i]], (y.categorical[i],), (name,)) for i, name in enumerate(y.names))
        parts = [self._column(_key(Side(column, column, key.side.groups))) for column in columns]
        return Condition(Covariates.joined(parts), y.names)

    def condition(self, side: Side) -> Condition:
        return self._condition(_key(Side(side.y, side.y, side.groups)))

    def _regress(self, key: _Key) -> Residuals:
        return self.condition(key.side).residualize(key.side, key.raw)


class CachingAuto(Auto):
    """`Auto`, with its regressions looked up in `cache`."""

    cache: RegressionCache = eqx.field(static=True, kw_only=True)

    def _residuals(self, sample: Sample, progress: Progress, seed: int, raw: tuple[Any, Any]) -> Pair:
        def regress(_: Condition, side: Side, own_raw: np.ndarray | None) -> Residuals:
            return self.cache.residuals(_key(side, own_raw))

        return both_residuals(sample, progress, self.regressor, seed, raw, Regressions(self.cache.condition, regress))
