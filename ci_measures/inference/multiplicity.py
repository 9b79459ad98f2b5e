"""Corrections for running several tests."""

from collections.abc import Sequence

import numpy as np
import scipy.stats

CORRECTIONS = {"holm": "Holm's correction", "bh": "the Benjamini–Hochberg correction"}


def adjust(pvalues: Sequence[float], correction: str) -> list[float]:
    if correction == "bh":
        return scipy.stats.false_discovery_control(pvalues).tolist()
    order = np.argsort(pvalues)
    stepped = np.maximum.accumulate(np.asarray(pvalues)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()
