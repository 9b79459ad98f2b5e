"""When a test's regressions are too poor for a small p-value to be believed.

A false rejection needs errors that the two regressions share, so every rule asks for trouble on both sides.
"""

import numpy as np

from ci_measures._arrays import spread
from ci_measures.embeddings.covariates import Covariates, neighbour_score
from ci_measures.embeddings.ridge import subset
from ci_measures.inference.query import Query
from ci_measures.inference.residuals import Residuals
from ci_measures.inference.splits import Split

_UNTRUSTED = "The p-value cannot be trusted: "
_MISFIT_BOTH, _MISFIT_SUM = 1.5, 5.0
_ROWS_PER_PARAMETER, _ROWS_PER_PARAMETER_TO_REJECT = 6, 12
_SUSPECT_PVALUE = 0.1
_SPARSE = 0.3
_LITTLE_EXPLAINED = 0.3
_STRONG = 0.3
_FEW_UNITS = 40


def _is_sparse(covariates: Covariates) -> bool:
    """Whether even the nearest rows are so far apart in Y that a function could hide between them."""
    first, second = covariates.all_neighbours
    gaps = (covariates.values[first] - covariates.values[second])[:, covariates.numeric]
    return gaps.shape[1] > 1 and len(gaps) > 0 and bool(np.median(np.linalg.norm(gaps, axis=1)) > _SPARSE)


def doubts(x: Residuals, z: Residuals, covariates: Covariates, pvalue: float, effect_size: float) -> list[str]:
    if not covariates.columns:
        return []
    sides = (x, z)
    remedy = "More rows, extra (X, Y) or (Z, Y) pairs, or fewer or better-chosen conditioning columns would help."
    needed = _ROWS_PER_PARAMETER_TO_REJECT if pvalue <= _SUSPECT_PVALUE else _ROWS_PER_PARAMETER
    if min(x.misfit, z.misfit) > _MISFIT_BOTH and x.misfit + z.misfit > _MISFIT_SUM:
        reason = "both regressions are poor: neighbouring rows have similar residuals, which can pass for dependence."
    elif all(side.saturation > 1 / needed for side in sides):
        reason = f"both regressions are poor: they need more than one parameter for every {needed} rows."
    elif (
        pvalue <= _SUSPECT_PVALUE
        and (effect_size > _STRONG or all(s.interactions or s.regression.r_squared < _LITTLE_EXPLAINED for s in sides))
        and _is_sparse(covariates)
    ):
        reason = (
            "the rows are too sparse in the conditioning columns to rule out poor regressions. An intricate "
            "function of those columns, missed by both, would look like this dependence."
        )
    else:
        return []
    return [f"{_UNTRUSTED}{reason} {remedy}"]


def published_doubts(method: str, residuals: list[np.ndarray], query: Query, split: Split) -> tuple[str, ...]:
    """For a published test, from its residuals on the test rows."""
    remedy = "Use method='auto'; more rows for the regressions would help too."
    if method == "circe":
        return (f"{_UNTRUSTED}CIRCE has one regression, whose error alone can make it reject. {remedy}",)
    if method != "gcm" and split.in_sample(query):
        return (f"{_UNTRUSTED}the regressions were fitted on the rows that are tested. {remedy}",)
    rows = spread(len(split.test), 8192)
    y = query.y.take(split.test[rows]).varying()
    if not y.names:
        return ()
    pairs = Covariates.of(y.values, y.categorical, subset(query.groups, split.test[rows])).all_neighbours
    if min(neighbour_score(values[rows], pairs) for values in residuals) > 2:
        return (f"{_UNTRUSTED}both regressions are poor: neighbouring rows have similar residuals. {remedy}",)
    return ()


def few_units(units: int) -> list[str]:
    return [f"With only {units} independent rows or groups, the p-value is rough."] if units < _FEW_UNITS else []
