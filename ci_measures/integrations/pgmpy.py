"""The test in pgmpy: `PC(ci_test=IndependenceTest(frame))`."""

from collections.abc import Hashable, Iterable
from typing import Any

from ci_measures import _checks
from ci_measures.inference.table_tester import TableTester


class IndependenceTest:
    """A callable on the column names of the frame `data`: True where dependence is not significant.

    `settings` are those of `ci_test`.
    """

    def __init__(self, data: Any, **settings: Any) -> None:
        self._tester, self._names = TableTester(data, **settings), list(data.columns)

    def _position(self, name: Hashable) -> int:
        _checks.one_of("column", name, self._names)
        return self._names.index(name)

    def __call__(
        self, X: Hashable, Y: Hashable, Z: Iterable[Hashable] = (), significance_level: float = 0.05, **_: Any
    ) -> bool:
        self._query = query = self._position(X), self._position(Y), [self._position(name) for name in Z]
        self.p_value_ = pvalue = self._tester.pvalue(*query)  # pgmpy's orientation rules read this
        return pvalue > significance_level

    @property
    def effect_size_(self) -> float:
        return self._tester.effect_size(*self._query)
