"""Null distributions: the wild bootstrap, and the gamma approximation."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special
from jaxtyping import Float
from scipy.linalg import lapack

from ci_measures.core.arrays import (
    Array,
    Scalar,
    matmul,
    namespace,
    row_products,
    safe_sqrt,
    sample_indices,
    stop_gradient,
)
from ci_measures.estimators import Gram, Pairing, factor_gram, map_blocks
from ci_measures.methods.rng import Rng, signs
from ci_measures.methods.tails import Spectrum
from ci_measures.regression.additive.screening import normal_score
from ci_measures.regression.groups import Groups, subset
from ci_measures.system import sharding

Factors = tuple[Any, Any]  # (a, b), arrays or `LazyRows`, which stand for the terms Tᵢ = aᵢ ⊗ bᵢ

MAX_OPERATIONS = 2e13
_NORMAL_UNITS = 800  # a sum of at least so many randomly signed terms is treated as normal
GRAM_ROWS = 8192  # a float32 Gram of them is 0.27 GB
_CHUNK_ENTRIES, _CHUNK_ROWS = 2**22, 8192
_MAX_DRAWN_ENTRIES = 5e8
_VARIANCE_UNITS = 192  # the pairs of so many units estimate a variance to a few percent
_LEAST_DEGREES = 1e-3  # of a fitted chi-square law, whose normal score divides by them
_TIE = 1e-6  # a draw that differs from the statistic by so little differs by round-off


def _special(*values: Any) -> Any:
    return scipy.special if namespace(values) is np else jax.scipy.special


def row_signs(rng: Rng, rows: int, groups: Groups | None, draws: int) -> Float[Array, "rows draws"]:
    return signs(rng, rows, draws) if groups is None else signs(rng, len(groups.sizes), draws)[groups.codes]


def by_unit(terms: Array, groups: Groups | None, rows: Array) -> Array:
    """Return the terms of some rows, summed within each unit."""
    units = subset(groups, rows)
    return terms if units is None else units.sum(terms)


def pvalue(statistic: Scalar, draws: Float[Array, " draws"]) -> Scalar:
    """Return (1 + the draws that reach the statistic) / (1 + draws), which is never 0."""
    return (1 + (draws >= statistic - _TIE * abs(statistic)).sum().astype(float)) / (1 + len(draws))


def normal_tail(statistic: Scalar) -> Scalar:
    return _special(statistic).ndtr(-statistic)


def wild_pairing(pairing: Pairing, gram: Gram, flips: Float[Array, "rows draws"]) -> Float[Array, " draws"]:
    """Return the pairing with `gram` ∘ q qᵀ, for each column q of `flips`."""
    flipped = pairing.map_terms(gram, lambda terms: matmul(terms.astype(flips.dtype), flips))
    return (flipped * flips).sum(axis=0, dtype=float) / pairing.count


def _diagonal_and_squared_sum(gram: Gram) -> tuple[Array, Array]:
    """Return the diagonal, and the sum of the squared entries."""

    def of_block(block: tuple[Any, Array]) -> tuple[Array, Array]:
        entries = gram.against(block[0])
        return entries[np.arange(len(entries)), block[1]], (entries**2).sum(axis=1)

    diagonal, squared_sum = map_blocks(of_block, (gram.rows, namespace(gram.rows).arange(len(gram))))
    return diagonal, squared_sum.sum()


def _gamma_matching(mean: Scalar, variance: Scalar) -> tuple[Scalar, Scalar]:
    """Return the shape and scale of the gamma distribution with this mean and variance."""
    xp = namespace(mean)
    tiny = float(xp.finfo(xp.asarray(mean).dtype).tiny)
    mean, variance = xp.maximum(mean, tiny**0.5), xp.maximum(variance, tiny)
    return mean**2 / variance, variance / mean


def gamma_parameters(first: Pairing, second: Pairing, tested: Float[Array, "rows 1"]) -> tuple[Scalar, Scalar]:
    """Return the shape and scale that match the centred biased statistic's mean and variance (Zhang et al., 2011)."""
    diagonal, squared_sum = _diagonal_and_squared_sum(first.as_gram() * second.as_gram() * factor_gram(tested))
    return stop_gradient(_gamma_matching(diagonal.sum() / first.count, 2 * squared_sum / first.count**2))


def gamma_tail(statistic: Scalar, shape: Scalar, scale: Scalar) -> Scalar:
    return _special(statistic).gammaincc(shape, namespace(statistic).maximum(statistic, 0) / scale)


def cross_pvalue(
    first: Float[Array, "rows p"], second: Float[Array, "rows p"], b: Float[Array, "rows q"], groups: Groups | None
) -> Scalar:
    """Return the p-value of the sum of ⟨firstᵢ, secondⱼ⟩ ⟨bᵢ, bⱼ⟩ over the pairs of rows in different units.

    It comes from the gamma distribution with the wild bootstrap's mean and variance, so it needs no draws.
    """
    total = (matmul(first.T, b) * matmul(second.T, b)).sum()
    if groups is None:
        units, some = len(b), sample_indices(len(b), _VARIANCE_UNITS)
        diagonal_sum = ((first * second).sum(axis=1) * (b**2).sum(axis=1)).sum()
        pairs = matmul(first[some], second[some].T) * matmul(b[some], b[some].T)
    else:
        units, diagonal_sum, kept = len(groups.sizes), 0.0, []
        for chunks in zip(*(unit_terms([(a, b)], groups) for a in (first, second)), strict=True):
            diagonal_sum += np.vdot(*chunks)
            kept.append(np.stack(chunks)[:, :: -(-units // _VARIANCE_UNITS)])
        left, right = np.concatenate(kept, axis=1)
        pairs = left @ right.T
    squared_sum = (((pairs + pairs.T) / 2) ** 2).sum() - (pairs.diagonal() ** 2).sum()
    variance = 2 * squared_sum * (units * (units - 1.0) / (len(pairs) * (len(pairs) - 1)))
    # The floor holds because no sum of squares is more skewed than one square.
    mean = namespace(diagonal_sum).maximum(diagonal_sum, safe_sqrt(variance / 2))
    return gamma_tail(total - diagonal_sum + mean, *_gamma_matching(mean, variance))


def _terms(*factors: Array) -> Array:
    """Return the `row_products` of each pair of factors, side by side."""
    pairs = zip(factors[::2], factors[1::2], strict=True)
    return namespace(factors).concatenate([row_products(a, b).T for a, b in pairs]).T


def _covariance(_: None, *factors: Array) -> Array:
    terms = _terms(*factors)
    return matmul(terms.T, terms)


def unit_terms(components: Sequence[Factors], groups: Groups | None) -> Iterator[np.ndarray]:
    """Yield chunks of the terms of all components side by side, summed within each unit."""
    factors = [factor for component in components for factor in component]
    n, width = len(factors[0]), sum(a.shape[1] * b.shape[1] for a, b in components)
    size = max(1, min(_CHUNK_ENTRIES // width, _CHUNK_ROWS))
    if groups is None:
        for start in range(0, n, size):
            yield _terms(*(factor[start : start + size] for factor in factors))
        return
    for rows in groups.by_size:
        for chunk in np.array_split(rows, min(len(rows), -(-rows.size // size))):
            yield np.hstack([(a[chunk].mT @ b[chunk]).reshape(len(chunk), -1) for a, b in components])


def _narrow_factor(a: np.ndarray, b: np.ndarray, groups: Groups | None) -> np.ndarray:
    """Return a factor of the Gram matrix of the units' terms, with no more columns than there are units."""
    gram = (a @ a.T) * (b @ b.T)
    triangle, _, rank, _ = lapack.dpstrf(gram if groups is None else groups.sum(groups.sum(gram).T), lower=True)
    return np.tril(triangle[:, :rank]) if rank else np.zeros((len(triangle), 1))


class Norms(NamedTuple):
    draws: np.ndarray  # (draws, components)
    null: str
    spectra: Callable[[], list[Spectrum]]  # computes what is needed for p-values below 1 / draws


def check_cost(rows: int, width: int, draws: int) -> None:
    """Refuse draws for so many products of features that they would exhaust time or memory."""
    if 2.0 * rows * width * min(width, draws) > MAX_OPERATIONS or width * draws > _MAX_DRAWN_ENTRIES:
        raise ValueError(
            f"{rows:,} rows with {width:,} products of X and Z features are beyond the limit of {MAX_OPERATIONS:.0e} "
            "operations; reduce the columns or levels of X or Z, or test a sample of the rows"
        )


def squared_norms(components: Sequence[Factors], groups: Groups | None, draws: int, rng: np.random.Generator) -> Norms:
    """Return draws of ‖Σ qᵢ Tᵢ‖² for each component, with one random multiplier q for each unit.

    Of three ways to compute them, it takes the cheapest for these sizes.
    """
    n = len(components[0][0])
    units = n if groups is None else len(groups.sizes)
    widths = np.array([a.shape[1] * b.shape[1] for a, b in components])
    width, starts = int(widths.sum()), np.cumsum(widths) - widths

    def of_signs(drawn: np.ndarray) -> Norms:
        def spectrum(index: int) -> Spectrum:
            if n <= GRAM_ROWS and widths[index] > n:
                narrow = _narrow_factor(*components[index], groups)
                return Spectrum.of_signs(lambda: [narrow], narrow.shape[1], drawn[:, index].var())
            chunks = functools.partial(unit_terms, [components[index]], groups)
            return Spectrum.of_signs(chunks, widths[index], drawn[:, index].var())

        return Norms(drawn, "wild bootstrap", lambda: list(map(spectrum, range(len(components)))))

    if n <= GRAM_ROWS and width > n * len(components) / 2:  # few rows and many products: use Gram matrices
        flips, norms = row_signs(rng, n, groups, draws), []
        for a, b in components:
            a, b = a.astype(np.float32), b.astype(np.float32)
            if a.shape[1] * b.shape[1] < n:
                norms.append(((row_products(a, b).T @ flips) ** 2).sum(axis=0, dtype=np.float64))
            else:
                norms.append(np.einsum("ij,ij->j", ((a @ a.T) * (b @ b.T)) @ flips, flips, dtype=np.float64))
        return of_signs(np.column_stack(norms))

    check_cost(n, width, draws)
    if units >= _NORMAL_UNITS and width <= draws / 2:  # the sums are normal: draw from their covariance
        if groups is None:
            covariance = sharding.sum_over_rows(_covariance, None, *(f for pair in components for f in pair))
        else:
            covariance = sum(terms.T @ terms for terms in unit_terms(components, groups))
        values, vectors = np.linalg.eigh(covariance)
        root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T  # symmetric, so free of arbitrary signs
        drawn = np.add.reduceat((root @ rng.standard_normal((draws, width)).T) ** 2, starts).T
        blocks = [covariance[start:stop, start:stop] for start, stop in zip(starts, starts + widths, strict=True)]
        return Norms(drawn, "wild bootstrap with normal multipliers", lambda: list(map(Spectrum.of_normal, blocks)))
    sums = np.zeros((draws, width))  # otherwise, sum the signed terms a chunk at a time
    for terms in unit_terms(components, groups):
        sums += signs(rng, len(terms), draws).T @ terms.astype(np.float32)
    return of_signs(np.add.reduceat(sums**2, starts, axis=1))


def minus_log_pvalues(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return −log p of `values` under a chi-square law fitted to each column of `draws`."""
    mean, variance = draws.mean(axis=0) + 1e-150, draws.var(axis=0) + 1e-300
    degrees = np.maximum(2 * mean**2 / variance, _LEAST_DEGREES)
    return -scipy.special.log_ndtr(-normal_score(values / mean * degrees, degrees))
