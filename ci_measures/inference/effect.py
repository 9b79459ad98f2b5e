"""The size of a dependence, its interval, and where along Y it lies."""

from typing import NamedTuple

import numpy as np

from ci_measures._arrays import row_products, spread
from ci_measures._threads import in_threads
from ci_measures.embeddings.ridge import Groups
from ci_measures.features import row_blocks
from ci_measures.inference import nulls
from ci_measures.inference.query import Query
from ci_measures.inference.residuals import Residuals
from ci_measures.inference.result import Profile

_NORMAL_95 = 1.96
_SHAPE_WEIGHT, _Y_WEIGHT = 0.6, 0.7
_PROFILE_COLUMNS, _PROFILE_BINS = 6, 8


class Effect(NamedTuple):
    size: float
    interval: tuple[float, float]
    by_row: np.ndarray  # their mean is the squared size


def _normalized(side: Residuals, rows: int) -> np.ndarray:
    values = side.values[:rows] * np.where(np.arange(side.values.shape[1]) < side.location, 1, _SHAPE_WEIGHT)
    sample = values[spread(rows, 8192)]
    squares = ((sample.T @ sample) ** 2).sum() - ((sample**2).sum(axis=1) ** 2).sum()
    return values / max(squares / (len(sample) * (len(sample) - 1)), 1e-12) ** 0.25


def _root(squared: float) -> float:
    return float(np.sqrt(np.clip(squared, 0, 1)))


def measure(x: Residuals, z: Residuals, weights: np.ndarray, groups: Groups | None) -> Effect:
    """The root of the unbiased KCI over the norms of the two residual Grams: a kernel partial correlation."""
    n = len(weights)
    a, b = sorted((_normalized(x, n), _normalized(z, n)), key=lambda values: -values.shape[1])
    w = np.column_stack([np.ones(n), _Y_WEIGHT * weights])
    blocks = row_blocks(n, b.shape[1] * w.shape[1])
    total = sum(in_threads(lambda rows: a[rows].T @ row_products(b[rows], w[rows]), blocks))

    def against_total(rows: slice) -> np.ndarray:
        return np.einsum("ijk,ij,ik->i", (a[rows] @ total).reshape(-1, b.shape[1], w.shape[1]), b[rows], w[rows])

    by_row = np.concatenate(list(in_threads(against_total, blocks)))
    own = np.prod([np.einsum("ij,ij->i", factor, factor) for factor in (a, b, w)], axis=0)
    pairs, design_effect = n * (n - 1.0), 1.0
    if groups is not None:  # pairs within a unit are left out, as a row's pair with itself is
        chunks = nulls.unit_terms([(a, row_products(b, w))], groups)
        within = np.concatenate([(terms**2).sum(axis=1) for terms in chunks])
        within = within[np.argsort(np.argsort(groups.sizes, kind="stable"))]
        pairs, design_effect = n * n - float((groups.sizes**2).sum()), within.sum() / (own.sum() + 1e-300)
        own = (within / groups.sizes)[groups.codes]
    by_row = np.asarray((by_row - own) * n / pairs)
    squared = float(np.mean(by_row))

    # A U-statistic's variance has a constant part, and a part that grows with the true value θ.
    sample = spread(n, 192)
    products = np.prod([factor[sample] @ factor[sample].T for factor in (a, b, w)], axis=0)
    apart = sample[:, None] != sample if groups is None else groups.codes[sample, None] != groups.codes[sample]
    constant = 2 * (products[apart] ** 2).mean() * design_effect**2 / pairs if apart.any() else 1.0
    by_unit = by_row - squared if groups is None else groups.sum(by_row - squared)
    slope = 4 * (by_unit**2).sum() / (np.sum((total / n) ** 2) + 1e-300) / n**2
    centre = max(squared, 0) + _NORMAL_95**2 * slope / 2
    half = np.sqrt(max(centre**2 - max(squared, 0) ** 2, 0) + _NORMAL_95**2 * constant)
    return Effect(_root(squared), (_root(centre - half), _root(centre + half)), by_row)


def profiles(effect: Effect, query: Query) -> tuple[Profile, ...]:
    """The squared effect size within bins, for the columns of Y along which it varies most."""
    found = []
    for column, name, levels in zip(query.y.values.T, query.y.names, query.y_levels, strict=True):
        edges = np.unique(np.quantile(column[spread(len(column), 8192)], np.linspace(0, 1, _PROFILE_BINS + 1)[1:-1]))
        bins = column.astype(int) if levels else np.searchsorted(edges, column)
        counts = np.bincount(bins)
        used = np.flatnonzero(counts)
        means = np.bincount(bins, effect.by_row) / counts.clip(1)
        errors = np.sqrt(np.bincount(bins, (effect.by_row - means[bins]) ** 2)) / counts.clip(1)
        places = [levels[i] for i in used] if levels else (np.bincount(bins, column)[used] / counts[used]).tolist()
        profile = Profile(name, tuple(places), tuple(means[used].tolist()), tuple(errors[used].tolist()))
        found.append((counts @ (means - effect.by_row.mean()) ** 2 / len(used), profile))
    return tuple(profile for _, profile in sorted(found, key=lambda item: -item[0])[:_PROFILE_COLUMNS])
