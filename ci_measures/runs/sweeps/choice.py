"""Chooses one setting for each method, from validation figures that are averaged over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ci_measures.runs.sweeps import results
from ci_measures.runs.sweeps.results import UNPENALISED, grouped, optional


class Choice(NamedTuple):
    marks: pd.Series  # True for every seed of a chosen setting
    remarks: list[str]  # why a method has no chosen setting, or what the verdicts fail to show about one


def is_setting(field: str) -> bool:
    """Return whether a swept field can be chosen. The others change the data, or the question that is asked of it."""
    return not field.startswith("task.") and field not in ("seed", "margin", "regularizer.criterion")


def _mean(runs: pd.DataFrame, column: str) -> float:
    return optional(runs, column).mean()


def _loses_to_a_constant(runs: pd.DataFrame, name: str) -> bool:
    """Return whether the best constant is as good. A tie in accuracy passes: a rare class may never be predicted."""
    by_error = _mean(runs, f"{name}_mse") >= _mean(runs, f"{name}_constant_mse")
    return by_error or _mean(runs, f"{name}_accuracy") < _mean(runs, f"{name}_constant_accuracy")


def _is_within(runs: pd.DataFrame, name: str) -> bool:
    return bool((results.verdicts(runs, name) == "within").all())


def _passes(runs: pd.DataFrame, least_tolerance: float) -> bool:
    """Return whether a setting is within the margin, which for a larger tolerance is that of the least one too."""
    is_looser = _mean(runs, "tolerance") > least_tolerance
    is_above = _mean(runs, "validation_effect_size_high") > _mean(runs, "margin") + least_tolerance
    return _is_within(runs, "validation") and not (is_looser and is_above)


def _best(settings: list[pd.DataFrame], method: str) -> tuple[pd.DataFrame | None, str]:
    """Return the runs of the chosen setting, if there is one, and what the user must be told about the choice."""
    least_tolerance = min(_mean(runs, "tolerance") for runs in settings)
    settings = [runs for runs in settings if not _loses_to_a_constant(runs, "validation")]
    if not settings:
        return None, "No setting is chosen, because none is better than a constant on the validation rows."
    settings.sort(key=lambda runs: _mean(runs, "validation_mse"))
    passing = [runs for runs in settings if method == UNPENALISED or _passes(runs, least_tolerance)]
    best = passing[0] if passing else min(settings, key=lambda runs: _mean(runs, "validation_effect_size"))
    # The test rows may veto the choice, but not replace it: their figures would then be selected ones.
    if _loses_to_a_constant(best, "test"):
        return None, "No setting is chosen, because the best one is no better than a constant on the test rows."
    if method == UNPENALISED:
        return best, ""
    unmet = [name for name in ("validation", *results.scored_sets(best)) if not _is_within(best, name)]
    remarks = [] if passing else ["No setting was shown to be within the margin, so the least dependent is chosen."]
    if unmet:
        counts = "; ".join(f"{results.counted(results.verdicts(best, name))} on {name}" for name in unmet)
        remarks.append(f"Over its seeds, the chosen setting's verdicts are {counts}.")
    return best, " ".join(remarks)


def choose(table: pd.DataFrame, fields: Sequence[str]) -> Choice:
    """Return each method's most accurate setting that is within the margin on all seeds, or else its least dependent.

    A setting is left out if any of its runs failed.
    """
    unseeded = [field for field in fields if field != "seed"]
    task_fields = [field for field in unseeded if not is_setting(field)]
    finished = [row for _, runs in grouped(table, unseeded) if (runs["status"] == "ok").all() for row in runs.index]
    candidates = table.assign(method=results.methods(table)).loc[finished]
    marked, remarks = [], []
    for (method, *values), runs in grouped(candidates, ["method", *task_fields]):
        best, remark = _best([part for _, part in grouped(runs, unseeded)], method)
        marked += [] if best is None else list(best.index)
        if remark:
            remarks.append(", ".join([method, *map("{}={}".format, task_fields, values)]) + f": {remark}")
    return Choice(pd.Series(table.index.isin(marked), table.index), remarks)
