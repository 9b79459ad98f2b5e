"""What a test is."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jaxtyping import PRNGKeyArray

from ci_measures.core.pytree import Module
from ci_measures.methods.report import Report
from ci_measures.methods.sample import Sample

Progress: TypeAlias = Callable[[str], object]

DRAWS = 999


class Outcome(NamedTuple):
    """What a test returns when it is called directly.

    Attributes:
      statistic: larger values speak against independence.
      pvalue: NaN if a traced input was not finite.
      null_draws: of the statistic under independence, if the test makes any.
      test_rows: how many rows the statistic was computed on.
      kernel_error: the largest relative error that the static rank left in a kernel entry.
    """

    statistic: Any
    pvalue: Any
    null_draws: Any = None
    test_rows: Any = None
    kernel_error: Any = None


class Method(Module):
    """A test of whether X is independent of Z given Y. A subclass gives `__call__`."""

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, x: Any, z: Any, y: Any) -> Outcome:
        """Run the test on independent rows of numbers.

        Args:
          key: for splits and draws from the null.
          x: (rows, columns), or (rows,).
          z: the same rows.
          y: the same rows. From `ci_test`, all three are float64 matrices, with categories as indicators.
        """

    @property
    def name(self) -> str:
        """What a result calls the test."""
        return type(self).__name__


class BuiltIn(Method):
    """One of the library's tests, which also take groups, time and categories, and report their regressions."""

    @abc.abstractmethod
    def _report(self, sample: Sample, seed: int, progress: Progress) -> Report: ...
