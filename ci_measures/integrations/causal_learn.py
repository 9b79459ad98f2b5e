"""Lets causal-learn use `ci_test`: `pc(data, indep_test=register())`."""

import json
import warnings
from collections.abc import Iterable
from typing import Any

from ci_measures.inference.table_tester import TableTester
from ci_measures.system.optional import require

_cit = require("causallearn.utils.cit", extra="causal")
_latest_warnings: dict[str, dict[str, list[str]]] = {}
_registered: dict[str, str] = {}  # each name's settings, as text


class _Test(_cit.CIT_Base):  # type: ignore[name-defined]
    def __init__(self, data: Any, name: str, cache_path: str | None = None, **settings: Any) -> None:
        super().__init__(data, cache_path=cache_path)
        self.method, self.tester = name, TableTester(data, **settings)
        # causal-learn checks neither the test nor the settings that wrote a cache, and only the corners of the data.
        # So each data set and setting has a section of its own, which no other test reads.
        key = name if cache_path is None else self.tester.fingerprint()
        section = self.pvalue_cache.setdefault(key, {"pvalues": {}, "warnings": {}})
        self._pvalues = section["pvalues"]
        self.warnings = self.tester.warnings = _latest_warnings[name] = section["warnings"]

    def __call__(
        self, X: int | Iterable[int], Y: int | Iterable[int], condition_set: Iterable[int] | None = None
    ) -> float:
        question = self.tester.question(X, Y, condition_set)
        if (key := json.dumps(question)) not in self._pvalues:
            answer = self.tester.answer(*question)
            self._pvalues[key] = answer.pvalue
            if answer.is_at_floor:  # causal-learn does not tell a test its alpha
                text = f"These draws give no p-value below {answer.pvalue:.3g}; a smaller alpha needs more draws=."
                self.tester.warn(text, question, aloud=True)
            self.save_to_local_cache()
        return self._pvalues[key]


def register(name: str = "ci_measures", **settings: Any) -> str:
    """Make the test available to causal-learn, and return its name.

    Args:
      name: what to pass as `indep_test`.
      **settings: those of `ci_test`, such as `method`, `drop_missing`, and `groups` or `time` as arrays.
    """

    class Registered(_Test):
        """causal-learn needs a class. This local one returns a `_Test`, which pickle can import."""

        def __new__(cls, data: Any, **overrides: Any) -> Any:
            return _Test(data, name, **settings | overrides)

    if _registered.setdefault(name, repr(settings)) != repr(settings):
        warnings.warn(f"{name!r} now stands for these settings alone: to keep both, give each a name=", stacklevel=2)
        _registered[name] = repr(settings)
    _cit.register_ci_test(name, Registered)
    return name


def search_warnings(name: str = "ci_measures") -> dict[str, list[str]]:
    """Return each warning of the latest search, with the questions for which it was raised.

    Args:
      name: the one that `register` returned.
    """
    if name not in _latest_warnings:
        raise ValueError(f"no search has used the test {name!r} yet")
    return _latest_warnings[name]
