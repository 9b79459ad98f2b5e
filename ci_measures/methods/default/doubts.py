"""When the default test's regressions are too poor for a small p-value to be believed.

A false rejection needs errors that the two regressions share, so every rule asks for trouble on both sides.
"""

from ci_measures.methods.default import shared_misfit
from ci_measures.methods.default.residuals import Residuals
from ci_measures.methods.doubts import SUSPECT_PVALUE, Doubt
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups

# Set so that they warn on the hostile laws of `datasets.laws`, and on at most 1% of the calibration laws' results.
_MISFIT_BOTH, _MISFIT_SUM = 1.5, 5.0  # normal scores
_ROWS_PER_PARAMETER, _ROWS_PER_PARAMETER_TO_REJECT = 5, 14
_ROWS_PER_PARAMETER_ON_ONE_COLUMN = 12  # so many follow jumps or ripples, whose few wild errors can fake any effect


def doubts(
    x: Residuals, z: Residuals, covariates: Covariates, groups: Groups | None, pvalue: float, least_effect: float
) -> tuple[Doubt, ...]:
    is_suspect, saturation = pvalue <= SUSPECT_PVALUE, min(x.saturation, z.saturation)
    # A fit's error is about its parameters per row, as a share of the noise, so it can fake an effect of that size.
    needed = _ROWS_PER_PARAMETER
    if is_suspect and covariates.columns == 1:
        needed = _ROWS_PER_PARAMETER_ON_ONE_COLUMN
    elif is_suspect and least_effect < saturation:
        needed = _ROWS_PER_PARAMETER_TO_REJECT
    if min(x.misfit, z.misfit) > _MISFIT_BOTH and x.misfit + z.misfit > _MISFIT_SUM:
        return (Doubt.SIMILAR_NEIGHBOURS,)
    if saturation > 1 / needed:
        return (Doubt.MANY_PARAMETERS,)
    if is_suspect and covariates.columns > 1 and shared_misfit.is_seen(x, z, covariates, groups):
        return (Doubt.SHARED_MISFIT,)
    return ()
