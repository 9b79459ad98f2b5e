"""When the default test's regressions are too poor for a small p-value to be believed, even after the charge.

A false rejection needs errors that the two regressions share, so every rule asks for trouble on both sides.
"""

from ci_measures.methods.default.learning_curve import Bias
from ci_measures.methods.validity import SUSPECT_PVALUE, ValidityWarning
from ci_measures.residuals.residualize import Residuals

# These warn on the hostile laws of `datasets.laws`, and on at most 1% of the calibration laws' results.
_MISFIT_BOTH, _MISFIT_SUM = 1.5, 5.0  # normal scores
_ROWS_PER_PARAMETER = 5
_ROWS_PER_PARAMETER_ON_ONE_COLUMN = 12  # more follow jumps or ripples, whose few wild errors can fake any effect
_LARGEST_SHARE = 0.5  # of a covariance. If the bias is larger, what is left may be the error of its estimate


def find(x: Residuals, z: Residuals, columns: int, bias: Bias, pvalue: float) -> tuple[ValidityWarning, ...]:
    """Return the warnings that the two regressions call for, where Y has so many `columns`."""
    if min(x.misfit, z.misfit) > _MISFIT_BOTH and x.misfit + z.misfit > _MISFIT_SUM:
        return (ValidityWarning.SIMILAR_NEIGHBOURS,)
    if pvalue > SUSPECT_PVALUE:
        return ()
    if min(x.saturation, z.saturation) > 1 / (
        _ROWS_PER_PARAMETER if columns > 1 else _ROWS_PER_PARAMETER_ON_ONE_COLUMN
    ):
        return (ValidityWarning.MANY_PARAMETERS,)
    return (ValidityWarning.LARGE_BIAS,) if bias.share > _LARGEST_SHARE else ()
