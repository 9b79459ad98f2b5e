"""Null distributions: the wild bootstrap in its three forms, and the gamma approximation."""

from collections.abc import Iterator, Sequence

import numpy as np
import scipy.special

from ci_measures import sharding
from ci_measures._arrays import Array, matmul, namespace, row_products
from ci_measures.embeddings.ridge import Groups
from ci_measures.embeddings.screening import normal_score
from ci_measures.estimators import Gram, Pairing

Factors = tuple[np.ndarray, np.ndarray]  # (a, b), which stand for the terms Tᵢ = aᵢ ⊗ bᵢ

MAX_OPERATIONS = 2e13
_NORMAL_UNITS = 800  # from here on, a sum of randomly signed terms is as good as normal
_GRAM_ROWS = 8192
_CHUNK_ENTRIES = 2**22
_SIGNS_OF_BYTE = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)


def signs(rng: np.random.Generator, units: int, draws: int) -> np.ndarray:
    random_bytes = rng.integers(0, 256, (units, -(-draws // 8)), dtype=np.uint8)
    return _SIGNS_OF_BYTE.take(random_bytes, axis=0).reshape(units, -1)[:, :draws]


def row_signs(rng: np.random.Generator, rows: int, groups: Groups | None, draws: int) -> np.ndarray:
    return signs(rng, rows, draws) if groups is None else signs(rng, len(groups.sizes), draws)[groups.codes]


def pvalue(statistic: float, draws: np.ndarray) -> float:
    """Never 0; a draw that differs by round-off alone counts as a tie."""
    return float((1 + np.sum(draws >= statistic - 1e-6 * abs(statistic))) / (1 + len(draws)))


def wild_pairing(pairing: Pairing, gram: Gram, flips: np.ndarray) -> np.ndarray:
    """The pairing with `gram` ∘ q qᵀ, for each column q of `flips`."""
    flipped = pairing.map_terms(gram, lambda terms: terms.astype(np.float32) @ flips)
    return np.einsum("ij,ij->j", flipped, flips, dtype=np.float64) / pairing.count


def gamma_parameters(first: Gram, second: Gram) -> tuple[float, float]:
    """The shape and scale that match the centred biased statistic's mean and variance (Zhang et al., 2011)."""
    n = len(first)
    pairings = [Pairing.of(gram, biased=True) for gram in (first, second)]
    trace, energy = 0.0, 0.0
    for start in range(0, n, 256):
        product = np.prod([pairing.block(slice(start, start + 256)) for pairing in pairings], axis=0)
        trace, energy = trace + np.trace(product, start), energy + (product**2).sum()
    mean, variance = max(trace, 1e-150) / n**2, 2 * max(energy, 1e-300) / n**4
    return mean**2 / variance, variance / mean


def _terms(*factors: Array) -> Array:
    pairs = zip(factors[::2], factors[1::2], strict=True)
    return namespace(factors).concatenate([row_products(a, b) for a, b in pairs], axis=1)


def _covariance(_: None, *factors: Array) -> Array:
    terms = _terms(*factors)
    return matmul(terms.T, terms)


def unit_terms(components: Sequence[Factors], groups: Groups | None) -> Iterator[np.ndarray]:
    """The terms of all components side by side, summed within each unit, some units at a time."""
    factors = [factor for component in components for factor in component]
    n, width = len(factors[0]), sum(a.shape[1] * b.shape[1] for a, b in components)
    size = max(1, min(_CHUNK_ENTRIES // width, 8192))
    if groups is None:
        for start in range(0, n, size):
            yield _terms(*(factor[start : start + size] for factor in factors))
        return
    for rows in groups.by_size:
        for chunk in np.array_split(rows, min(len(rows), -(-rows.size // size))):
            yield np.hstack([(a[chunk].mT @ b[chunk]).reshape(len(chunk), -1) for a, b in components])


def squared_norms(
    components: Sequence[Factors], groups: Groups | None, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, str]:
    """Draws of ‖Σ qᵢ Tᵢ‖² for each component, with one random q per unit, by the cheapest route."""
    n = len(components[0][0])
    units = n if groups is None else len(groups.sizes)
    widths = np.array([a.shape[1] * b.shape[1] for a, b in components])
    width, starts = int(widths.sum()), np.cumsum(widths) - widths

    if n <= _GRAM_ROWS and width > n * len(components) / 2:
        flips, norms = row_signs(rng, n, groups, draws), []
        for a, b in components:
            a, b = a.astype(np.float32), b.astype(np.float32)
            if a.shape[1] * b.shape[1] < n:
                norms.append(((row_products(a, b).T @ flips) ** 2).sum(axis=0, dtype=np.float64))
            else:
                norms.append(np.einsum("ij,ij->j", ((a @ a.T) * (b @ b.T)) @ flips, flips, dtype=np.float64))
        return np.column_stack(norms), "wild bootstrap"

    if 2.0 * n * width * min(width, draws) > MAX_OPERATIONS or width * draws > 5e8:
        raise ValueError(
            f"{n:,} rows with {width:,} products of X and Z features are beyond the limit of "
            f"{MAX_OPERATIONS:.0e} operations; reduce the columns of X or Z, or test a sample of the rows"
        )
    if units >= _NORMAL_UNITS and width <= draws / 2:
        if groups is None:
            covariance = sharding.sum_over_rows(_covariance, None, *(f for pair in components for f in pair))
        else:
            covariance = sum(terms.T @ terms for terms in unit_terms(components, groups))
        values, vectors = np.linalg.eigh(covariance)
        root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T  # symmetric, so free of arbitrary signs
        sums, name = rng.standard_normal((draws, width)) @ root, "wild bootstrap with normal multipliers"
    else:
        sums, name = np.zeros((draws, width)), "wild bootstrap"
        for terms in unit_terms(components, groups):
            sums += signs(rng, len(terms), draws).T @ terms.astype(np.float32)
    return np.add.reduceat(sums**2, starts, axis=1), name


def surprise(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """−log p of `values` under a chi-square law fitted to each column of `draws`; it puts them on one scale."""
    mean, variance = draws.mean(axis=0) + 1e-150, draws.var(axis=0) + 1e-300
    degrees = np.maximum(2 * mean**2 / variance, 1e-3)
    return -scipy.special.log_ndtr(-normal_score(values / mean * degrees, degrees))
