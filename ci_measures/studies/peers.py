"""Other libraries' tests, as functions (x, z, y, seed) -> p-value."""

import functools
from collections.abc import Callable

import numpy as np

from ci_measures.system.optional import require


def _causal_learn(module: str, cls: str, x: np.ndarray, z: np.ndarray, y: np.ndarray, seed: int) -> float:
    test = getattr(require(f"causallearn.utils.{module}.{module}", extra="causal"), cls)()
    np.random.seed(seed)  # they draw from NumPy's global generator
    return float(test.compute_pvalue(*(np.asarray(v, float).reshape(len(v), -1) for v in (x, z, y)))[0])


TESTS: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray, int], float]] = {
    "causal-learn:kci": functools.partial(_causal_learn, "KCI", "KCI_CInd"),
    "causal-learn:rcit": functools.partial(_causal_learn, "RCIT", "RCIT"),
}
