"""Feature maps: from a kernel and data to a function φ with φ(a) φ(b)ᵀ ≈ k(a, b)."""

from typing import Any, TypeAlias

from ci_measures.core.arrays import Array
from ci_measures.features.fourier import Fourier, random_fourier
from ci_measures.features.landmarks import TOLERANCE, Landmarks, factorize, feature_map, pivoted_cholesky, row_blocks

__all__ = [
    "TOLERANCE",
    "FeatureMap",
    "Fourier",
    "Landmarks",
    "factorize",
    "feature_map",
    "pivoted_cholesky",
    "random_fourier",
    "row_blocks",
    "weighted_sum",
]

FeatureMap: TypeAlias = Landmarks | Fourier


def weighted_sum(features_and_weights: tuple[Any, Array], rows: Array) -> Array:
    """Return `features.weighted_sum(rows, weights)`, in the form that a pass over blocks of rows takes."""
    features, weights = features_and_weights
    return features.weighted_sum(rows, weights)
