"""Many tests among the columns of one table, as causal discovery asks for them."""

import pickle
import uuid
import warnings
from collections.abc import Iterable
from hashlib import sha256
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np

from ci_measures.core import checks
from ci_measures.data.tables import columns, frames
from ci_measures.inference import api, query
from ci_measures.inference.result import at_floor
from ci_measures.inference.reuse import CachingAuto, RegressionCache
from ci_measures.methods import Auto, Method
from ci_measures.methods.sample import check_rows
from ci_measures.methods.validity import ValidityWarning

Question = tuple[tuple[int, ...], ...]  # the positions of each role's columns


class Answer(NamedTuple):
    pvalue: float
    effect_size: float
    is_at_floor: bool  # whether these draws could not have given a smaller p-value


class TableTester:
    """Runs `ci_test` on a table's columns, in the table's order, and caches the answers and the regressions.

    An answer does not depend on which side comes first, or on what was asked before. An array's columns go by
    position, and are called X1, X2, ... in warnings.

    Attributes:
      warnings: each warning so far, with the questions that raised it.
    """

    def __init__(
        self,
        data: Any,
        *,
        method: str | Method = "auto",
        groups: Any = None,
        time: Any = None,
        seed: int = 0,
        draws: int | None = None,
        drop_missing: bool = False,
        progress: Any = None,
        **options: Any,
    ) -> None:
        if options.keys() & {"extra_x", "extra_z"}:
            raise ValueError("extra_x and extra_z belong to one question; a search asks about many columns")
        test = api.build_method(method, seed, draws, options)
        checks.same_index(data=data, groups=groups, time=time)
        if is_array := isinstance(data, np.ndarray):
            data = {f"X{index + 1}": column for index, column in enumerate(data.T)}
        data = frames.in_memory(data)
        self._columns = [columns.from_frame(data, name) for name in frames.names_of(data)]
        self.names = list(range(len(data))) if is_array else frames.names_of(data)
        check_rows(len(self._columns[0]) if self._columns else 0)
        columns.complete_rows(self._columns, drop_missing, "drop_missing=True")
        self._settings: dict[str, Any] = {
            "groups": query.resolve("groups", groups, data, labels=True),
            "time": query.resolve_time(time, data),
            "seed": seed,
            "drop_missing": drop_missing,
        }
        if type(test) is Auto:
            test = CachingAuto(regressor=test.regressor, draws=test.draws, cache=RegressionCache(len(self._columns[0])))
        self.method, self._progress = test, progress
        self._answers: dict[Question, Answer] = {}
        self.warnings: dict[str, list[str]] = {}

    def fingerprint(self) -> str:
        """Return a hash that is equal only for testers that give the same answers."""
        parts = metadata.version("ci-measures"), self._columns, self.method, self._settings
        try:
            return sha256(pickle.dumps(parts)).hexdigest()
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a lambda, which cannot be compared
            return uuid.uuid4().hex

    def _positions(self, names: Any) -> tuple[int, ...]:
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        names = [names] if is_one or (isinstance(names, tuple) and names in self.names) else list(names)
        for name in names:
            checks.one_of("column", name, self.names)
        return tuple(sorted({self.names.index(name) for name in names}))

    def question(self, first: Any, second: Any, given: Any = ()) -> Question:
        """Return the columns' positions, in an order that does not depend on how they were given."""
        return (*sorted(map(self._positions, (first, second))), self._positions(() if given is None else given))

    def answer(self, first: Any, second: Any, given: Any = ()) -> Answer:
        """Return the answer, from the cache if it is there. Each role is one column or several."""
        question = self.question(first, second, given)
        if question not in self._answers:
            x, z, y = ([self._columns[position] for position in role] for role in question)
            result = api.ci_test(x, z, y, data={}, method=self.method, progress=self._progress, **self._settings)
            for text in result.warnings:
                self.warn(text, question, aloud=isinstance(text, ValidityWarning))
            is_at_floor = at_floor(result) and result.method != "auto"  # the default test approximates smaller ones
            self._answers[question] = Answer(result.pvalue, result.effect_size, is_at_floor)
        return self._answers[question]

    def warn(self, text: str, question: Question, aloud: bool) -> None:
        """Record a warning. If `aloud`, it can change the graph, and is raised as a Python warning the first time."""
        x, z, y = (", ".join(self._columns[position].name for position in role) for role in question)
        asked = f"{x} and {z}" + (f" given {y}" if y else "")
        if aloud and text not in self.warnings:
            warnings.warn(f"{asked}: {text}", stacklevel=2)
        self.warnings.setdefault(text, []).append(asked)
