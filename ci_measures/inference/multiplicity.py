"""Corrections for running several tests."""

from collections.abc import Sequence

import numpy as np

CORRECTIONS = {"holm": "Holm's correction", "bh": "the Benjamini–Hochberg correction"}


def adjust(pvalues: Sequence[float], correction: str) -> list[float]:
    if correction == "bh":
        import scipy.stats  # slow to import, and seldom needed

        return scipy.stats.false_discovery_control(pvalues).tolist()
    order = np.argsort(pvalues)
    stepped = np.maximum.accumulate(np.asarray(pvalues)[order] * np.arange(len(order), 0, -1))
    return np.minimum(stepped, 1)[np.argsort(order)].tolist()
