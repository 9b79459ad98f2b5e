"""Lets pgmpy use `ci_test`: `PC(ci_test=IndependenceTest(frame))`."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

from ci_measures.inference.table_tester import Answer, TableTester


class IndependenceTest:
    """A test on a frame's column names, as pgmpy's searches and metrics take one.

    The arguments have pgmpy's names, in which Z is the condition. X and Y may be lists of columns.

    Args:
      data: a frame.
      **settings: those of `ci_test`, such as `method`, `groups`, `time` and `drop_missing`.

    Attributes:
      p_value_: that of the latest question.
      effect_size_: likewise.
      statistic_: the effect size again, since pgmpy compares a statistic with thresholds for effects.
    """

    p_value_ = effect_size_ = statistic_ = math.nan  # until a question is asked

    def __init__(self, data: Any, **settings: Any) -> None:
        self._tester = TableTester(data, **settings)

    @property
    def warnings(self) -> dict[str, list[str]]:
        """Return each warning so far, with the questions for which it was raised."""
        return self._tester.warnings

    def _answer(self, X: Any, Y: Any, Z: Iterable[Hashable]) -> Answer:
        answer = self._tester.answer(X, Y, Z)  # pgmpy's threads share the attributes, so nothing here reads them
        self.p_value_, self.effect_size_, self.statistic_ = answer.pvalue, answer.effect_size, answer.effect_size
        return answer

    def run_test(self, X: Any, Y: Any, Z: Iterable[Hashable] = ()) -> tuple[float, float]:
        """Return the effect size and the p-value.

        Args:
          X: a column's name.
          Y: another's.
          Z: those of the columns to condition on.
        """
        answer = self._answer(X, Y, Z)
        return answer.effect_size, answer.pvalue

    def is_independent(self, X: Any, Y: Any, Z: Iterable[Hashable] = (), significance_level: float = 0.05) -> bool:
        """Return True if the dependence is not significant.

        Args:
          X: a column's name.
          Y: another's.
          Z: those of the columns to condition on.
          significance_level: the largest p-value that counts as dependence.
        """
        answer = self._answer(X, Y, Z)
        if answer.is_at_floor and answer.pvalue > significance_level > 0:
            raise ValueError(
                f"these draws give no p-value below {answer.pvalue:.3g}, so nothing is significant at "
                f"{significance_level:g}; pass draws={math.ceil(1 / significance_level)} or more, or method='auto'"
            )
        return answer.pvalue > significance_level

    def __call__(
        self, X: Any, Y: Any, Z: Iterable[Hashable] = (), significance_level: float = 0.05, **others: Any
    ) -> Any:
        """Return `is_independent`, or `run_test` where pgmpy's older estimators pass `boolean=False`.

        Args:
          X: a column's name.
          Y: another's.
          Z: those of the columns to condition on.
          significance_level: the largest p-value that counts as dependence.
          **others: what else pgmpy passes.
        """
        if others.get("boolean", True):
            return self.is_independent(X, Y, Z, significance_level)
        return self.run_test(X, Y, Z)
