"""When the default test's regressions are too poor for a small p-value to be believed, even after the charge.

A false rejection needs errors that the two regressions share, so every rule asks for trouble on both sides.
"""

from ci_measures.methods.default.conditions import is_given_time
from ci_measures.methods.default.shared_error import Bias
from ci_measures.methods.sample import Sample
from ci_measures.methods.validity import SUSPECT_PVALUE, ValidityWarning
from ci_measures.residuals.residualize import Residuals

# These warn on the hostile laws of `datasets.laws`, and on at most 1% of the calibration laws' results.
_MISFIT_BOTH, _MISFIT_SUM = 1.5, 5.0  # normal scores
_ROWS_PER_PARAMETER = 5
_ROWS_PER_PARAMETER_ON_ONE_NUMBER = 12  # more follow jumps or ripples, whose few wild errors can fake any effect
_LARGEST_SHARE = 2 / 3  # of a covariance. If the bias may be larger, what is left may be the error of its estimate


def find(x: Residuals, z: Residuals, sample: Sample, bias: Bias, pvalue: float) -> tuple[ValidityWarning, ...]:
    """Return the warnings that the two regressions call for."""
    are_neighbours_alike = min(x.misfit, z.misfit) > _MISFIT_BOTH and x.misfit + z.misfit > _MISFIT_SUM
    if are_neighbours_alike and not is_given_time(sample):  # the bootstrap's blocks allow for neighbours in time
        return (ValidityWarning.SIMILAR_NEIGHBOURS,)
    if pvalue > SUSPECT_PVALUE:
        return ()
    is_one_number = sample.y.varying().categorical == (False,)
    fewest_rows = _ROWS_PER_PARAMETER_ON_ONE_NUMBER if is_one_number else _ROWS_PER_PARAMETER
    if min(x.saturation, z.saturation) > 1 / fewest_rows:
        return (ValidityWarning.MANY_PARAMETERS,)
    return (ValidityWarning.LARGE_BIAS,) if bias.largest_share > _LARGEST_SHARE else ()
