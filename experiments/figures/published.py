"""The papers' values, read by eye from the authors' plots, and whether ours agree with them."""

from typing import Any

import numpy as np
import pandas as pd

from ci_measures.runs.sweeps.results import GAMMA

_READING_ERROR, _READING_ERROR_OF_MSE = 0.02, 0.002

# The MSE out of domain, by the training law, the penalty and γ.
DSPRITES: dict[str, dict[str, dict[float, float]]] = {
    "linear": {
        "none": {0: 0.150},
        "circe": {1: 0.137, 10: 0.103, 100: 0.070, 1000: 0.039, 10_000: 0.036},
        "hscic": {10: 0.074},
        "gcm": {0.01: 0.022},
    },
    "nonlinear": {
        "none": {0: 0.150},
        "circe": {1: 0.117, 10: 0.079, 100: 0.039, 1000: 0.030},
        "hscic": {10: 0.063},
        "gcm": {1: 0.096},
    },
    "ood": {"none": {0: 0.012}},
}

_SPLITKCI = {"method": "splitkci", "split_z": True}
_RAT_ROWS, _STATES = (200, 300, 400, 500, 1000), ("cars:ca", "cars:il", "cars:mo", "cars:tx")
# For each figure, its curves: the settings, the field along the curve, its values, and the errors at those.
# An error is the rate of rejections under the null, and of acceptances under dependence.
_ERRORS: dict[str, list[tuple[dict[str, Any], str, tuple, tuple]]] = {
    "circle": [
        ({"method": "circe", "null": "gamma"}, "rows", (200, 300, 400), (0.60, 0.33, 0.21)),
        ({"method": "circe", "null": "wild"}, "rows", (200,), (0.26,)),
    ],
    "rat": [
        ({"method": "kci", "dependent": False}, "rows", _RAT_ROWS, (0.83, 0.25, 0.12, 0.03, 0.04)),
        ({"method": "kci", "dependent": True}, "rows", _RAT_ROWS, (0.04, 0.45, 0.60, 0.67, 0.78)),
        ({**_SPLITKCI, "dependent": False}, "rows", _RAT_ROWS, (0.16, 0.07, 0.06, 0.03, 0.07)),
        ({**_SPLITKCI, "dependent": True}, "rows", _RAT_ROWS, (0.48, 0.69, 0.44, 0.16, 0)),
        ({"method": "gcm", "dependent": False}, "rows", _RAT_ROWS, (0.01,) * 5),  # all lie from 0 to 0.02
        ({"method": "gcm", "dependent": True}, "rows", _RAT_ROWS, (0.98, 0.83, 0.33, 0.04, 0)),
    ],
    "cars": [
        ({**_SPLITKCI, "dependent": False}, "law", _STATES, (0.038, 0.073, 0.044, 0.056)),
        ({"method": "gcm", "dependent": False}, "law", _STATES, (0.037, 0.121, 0.069, 0.067)),
    ],
}
_CALIFORNIA_PVALUES = {"splitkci": 0.026, "kci": 0.029}  # on the pooled rows; the other states' are below 0.01


def compared(name: str, table: pd.DataFrame) -> pd.DataFrame:
    """A study's table with its `error_rate`, and the `published` value where there is one.

    A rate `agrees` within two of our standard errors and the reading error, and a p-value if our splits span it.
    """
    error = (table["dependent"] - table["rejection_rate"]).abs()
    published, is_paper = pd.Series(np.nan, table.index), table["protocol"] == "paper"
    for settings, field, places, errors in _ERRORS.get(name, []):
        on_curve = is_paper & (table[list(settings)] == pd.Series(settings)).all(axis=1)
        published[on_curve] = table.loc[on_curve, field].map(dict(zip(places, errors, strict=True)))
    agrees = (error - published).abs() <= 2 * np.sqrt(error * (1 - error) / table["repeats"]) + _READING_ERROR
    if name == "cars":
        real = is_paper & table["dependent"] & (table["law"] == _STATES[0])
        published[real] = table.loc[real, "method"].map(_CALIFORNIA_PVALUES)
        agrees[real] = published.between(table["least_pvalue"], table["greatest_pvalue"])[real]
    return table.assign(error_rate=error, published=published, agrees=agrees.where(published.notna()))


def compared_on_dsprites(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs with their `published` error, which `agrees` within the reading error and two s.e. of the seeds."""
    setting = ["protocol", "task.law", "regularizer.name", GAMMA]
    values = [
        DSPRITES[law][name].get(gamma) if protocol != "defaults" else None
        for protocol, law, name, gamma in runs[setting].to_numpy()
    ]
    published, seeds = pd.Series(values, runs.index, float), runs.groupby(setting, dropna=False)["ood_mse"]
    allowed = 2 * seeds.transform("sem").fillna(0) + _READING_ERROR_OF_MSE
    agrees = (seeds.transform("mean") - published).abs() <= allowed
    return runs.assign(published=published, agrees=agrees.where(published.notna()))
