"""The first regression, which turns a side's numbers into noise around their mean given Y.

X is independent of Z given Y exactly when (X − m(Y)) / s(Y) is, for any functions m and s > 0. Features of what is left
resolve X at the scale of its noise, however small.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ci_measures.core.scales import robust_scale, standardize
from ci_measures.core.variables import Variable
from ci_measures.regression.additive import learned
from ci_measures.regression.additive.fit import Fit
from ci_measures.residuals import checks
from ci_measures.residuals.features import FAR, bounded_noise, calendar_waves, rounding_waves
from ci_measures.residuals.logarithms import Logarithm
from ci_measures.residuals.selection import Selection

_WILD_NOISE = 3.0  # times a column's own robust deviation. So large an error comes from many wild values
_EVEN_LOG_VARIANCE = 1.7  # of log |noise|. It is 1.23 for normal noise, and at most 1.65 for most with heavy tails
_EVEN, _LOUD = 2.0, 0.9  # noise within this factor of that quantile of its scales is left as it is
_MOST_ROUNDED = 4  # columns, each of which costs a few degrees of freedom
_SMALLEST_NOISE = 1e-5  # robust deviations, so that round-off is not magnified


class Noise(NamedTuple):
    fit: Fit | None  # None for a side with no such numbers
    names: tuple[str, ...]  # of the columns that have noise
    values: np.ndarray  # bounded, for those columns
    means: np.ndarray  # that the fit removed from those columns, at the selected rows and on the scale of `values`
    waves: list[np.ndarray]  # the calendar features of any dates
    rounding: list[np.ndarray]  # functions of Y that the noise in rounded numbers follows
    amounts: list[np.ndarray]  # for each column that is fitted as a logarithm, the fit on the column's own scale
    is_determined: bool  # whether every column of the side is a function of Y


def _less_mean(values: np.ndarray, selection: Selection, search: bool) -> tuple[Fit, np.ndarray]:
    selected = values[selection.rows]
    fit = learned.learn(selection.selected, selected, robust=True, search=search)
    if (is_wild := fit.noise > _WILD_NOISE).any():
        clipped = np.where(is_wild, selected.clip(-FAR, FAR), selected)
        other = learned.learn(selection.selected, clipped, robust=True, search=search)
        fit = min(fit, other, key=lambda found: np.median(np.abs(found.residuals[:, is_wild])))
    if selection.is_whole:
        return fit, fit.smoother.studentized(fit.residuals) + values - fit.targets
    return fit, values - selection.predictions(fit)


def _on_log_scale(
    values: np.ndarray, fit: Fit, noise: np.ndarray, selection: Selection, search: bool
) -> tuple[Fit, np.ndarray, list[np.ndarray]]:
    """Overwrite any `values` that fit better as logarithms. Return the fit and noise after that, and the `amounts`."""
    left_out = fit.left_out + values[selection.rows] - fit.targets
    found = (Logarithm.fit(column, errors, selection) for column, errors in zip(values.T, left_out.T, strict=True))
    if not (logarithms := {index: logarithm for index, logarithm in enumerate(found) if logarithm}):
        return fit, noise, []
    for index, logarithm in logarithms.items():
        values[:, index] = logarithm(values[:, index])
    fit, noise = _less_mean(values, selection, search)
    fitted = selection.predictions(fit).clip(values.min(axis=0), values.max(axis=0))
    return fit, noise, [logarithm.inverse(fitted[:, [index]]) for index, logarithm in logarithms.items()]


def _evened(noise: np.ndarray, selection: Selection) -> np.ndarray:
    """Return the noise, magnified where Y makes it far smaller than elsewhere, as hourly pay is beside annual pay."""
    logs = np.log(np.abs(noise[selection.rows]) / robust_scale(noise) + _SMALLEST_NOISE)
    if not selection.covariates.columns or not (is_uneven := logs.var(axis=0) > _EVEN_LOG_VARIANCE).any():
        return noise
    log_scales = selection.predictions(learned.first_fit(selection.selected, logs[:, is_uneven]))
    noise[:, is_uneven] *= np.exp((np.quantile(log_scales, _LOUD, axis=0) - log_scales - np.log(_EVEN)).clip(0))
    return noise


def of_numbers(
    numbers: Variable, selection: Selection, search: bool, dates: Variable | None, rest_is_determined: bool
) -> Noise:
    """Return the noise in a side's `numbers`. `rest_is_determined` says whether Y fixes all its other columns."""
    if not numbers.names:
        return Noise(None, (), numbers.values, numbers.values[selection.rows], [], [], [], rest_is_determined)
    values = standardize(numbers.values)
    fit, noise = _less_mean(values, selection, search)
    rounding = list(map(rounding_waves, values.T[:_MOST_ROUNDED], noise.T))
    seconds = {} if dates is None else dict(zip(dates.names, dates.values.T, strict=True))
    waves = [calendar_waves(seconds[name], noise[:, i]) for i, name in enumerate(numbers.names) if name in seconds]
    fit, noise, amounts = _on_log_scale(values, fit, noise, selection, search)
    is_exact = checks.is_function_of_y(fit, values[selection.rows])
    del values  # on millions of rows, each copy counts
    is_determined = rest_is_determined and bool(is_exact.all())
    # Beside a column with noise, one that seems a function of Y would only add the errors of its fit.
    is_noisy = ~(checks.is_round_off(noise) if is_determined else is_exact)
    means = ((fit.targets - fit.residuals) / robust_scale(noise))[:, is_noisy]
    noise = bounded_noise(_evened(noise[:, is_noisy], selection))
    names = tuple(itertools.compress(numbers.names, is_noisy))
    return Noise(fit, names, noise, means * robust_scale(noise), waves, rounding, amounts, is_determined)
