"""The figures that are computed directly from the estimators, on the talk's example."""

import numpy as np
import pandas as pd

from ci_measures.core.arrays import row_products
from ci_measures.datasets import laws
from ci_measures.estimators import Gram, Pairing, factor_gram, kernel_gram
from ci_measures.features import Landmarks, factorize
from ci_measures.kernels import Gaussian
from ci_measures.kernels.defaults import default_candidates
from ci_measures.regression import LeaveOneOut

_KERNEL = Gaussian(1.0)


def _residuals(
    features: Landmarks, fit: tuple[np.ndarray, np.ndarray], test: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """The features of the `test` (values, y), less their regression on the `fit` (values, y)."""
    targets = features(fit[0])
    mean = LeaveOneOut(default_candidates(fit[1], [False])[1:6], intercept=False).fit(fit[1], targets)
    return features(test[0]) - mean(test[1])


def witnesses(rows: int) -> pd.DataFrame:
    """The functions of greatest covariance: f(X) and g(Z), then f(X) and g(Z, Y) centred given Y."""
    rng = np.random.default_rng(0)
    (x, z, y), (_, fit_z, fit_y) = laws.talk(rng, rows, True), laws.talk(rng, rows, True)
    x_features, z_map = factorize(_KERNEL, x)(x), factorize(_KERNEL, np.vstack([z, fit_z]))
    conditional = row_products(_residuals(z_map, (fit_z, fit_y), (z, y)), factorize(_KERNEL, y, 1e-3)(y))
    table = {"x": x[:, 0], "z": z[:, 0], "y": y[:, 0]}
    for suffix, right in (("", z_map(z)), ("_given_y", conditional)):
        left_vectors, _, right_vectors = np.linalg.svd((x_features - x_features.mean(axis=0)).T @ right)
        table |= {f"f{suffix}": x_features @ left_vectors[:, 0], f"g{suffix}": right @ right_vectors[0]}
    return pd.DataFrame(table).round(4)


def _statistics(rng: np.random.Generator, batch: int, fit_rows: int, dependent: bool) -> dict[str, float]:
    (x, z, y), (fit_x, fit_z, fit_y) = laws.talk(rng, batch, dependent), laws.talk(rng, fit_rows, dependent)
    z_residuals = _residuals(factorize(_KERNEL, np.vstack([z, fit_z])), (fit_z, fit_y), (z, y))
    pairing = Pairing.from_gram((kernel_gram(_KERNEL, y) * factor_gram(z_residuals)).cached())
    grams: dict[str, Gram] = {"CIRCE": kernel_gram(_KERNEL, x)}
    if not dependent:
        x_map, half = factorize(_KERNEL, np.vstack([x, fit_x])), fit_rows // 2
        parts = slice(None), slice(half), slice(half, None)
        whole, *halves = (_residuals(x_map, (fit_x[part], fit_y[part]), (x, y)) for part in parts)
        grams |= {"KCI": factor_gram(whole), "SplitKCI": factor_gram(*halves)}
    return {name: float(pairing(gram)) for name, gram in grams.items()}


def convergence(repeats: int) -> pd.DataFrame:
    settings = [("batch", size, size, 2000, True) for size in (32, 64, 128, 256, 512, 1024)]
    settings += [("fit", size, 1024, size, True) for size in (16, 64, 256, 1024, 4096)]
    settings += [("bias", size, 1024, size, False) for size in (16, 32, 64, 128, 256, 512)]
    rng = np.random.default_rng(0)
    rows = [
        {"panel": panel, "size": size, "measure": name, "value": value}
        for panel, size, *setting in settings
        for _ in range(repeats)
        for name, value in _statistics(rng, *setting).items()  # type: ignore[arg-type]
    ]
    return pd.DataFrame(rows).groupby(["panel", "measure", "size"])["value"].agg(["mean", "std", "sem"]).reset_index()
