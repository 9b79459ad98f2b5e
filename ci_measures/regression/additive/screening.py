"""Cheap looks at a fit's residuals, which propose terms that are worth fitting."""

import functools
import itertools
from collections.abc import Container

import numpy as np
import scipy.fft
import scipy.ndimage

from ci_measures.core.arrays import matmul
from ci_measures.core.whitening import Whitening
from ci_measures.regression.additive.covariates import neighbour_score
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.terms import Spec

# Band i holds the cosines of a column's ranks up to _FIRST_BAND · 2^i, which a Gaussian of WIDTHS[i] can follow.
WIDTHS = (1.6, 0.8, 0.4, 0.2, 0.1, 0.05, 0.025, 0.0125)
_FIRST_BAND, _ROWS_PER_COSINE, _WIDTHS_PER_BAND = 4, 3, 3
PAIR_WIDTHS = (3.0, 1.2, 0.6, 0.3, 0.15)  # the first three suit 1, 3 and 6 cosines of each axis
_PAIR_COSINES, PAIR_BANDS = 6, (1, 3, 6)
_JOINT_WIDTHS = (1.5, 0.7, 0.35, 0.18)  # times √axes

# The thresholds are below the largest score that noise would give. A needless term costs one refit. A missed one
# inflates the Type I error.
_BASE_SCORE, _SHARE_OF_MAXIMUM, _PAIR_SURCHARGE, _JOINT_SCORE = 1.3, 0.65, 0.3, 2.3

# How many proposals one fit weighs, and how many principal components of the residuals a screen reads.
_MOST_SMOOTHS, _PAIRS_LOOKED_AT, _MOST_PAIRS, _MOST_JOINTS = 12, 6, 3, 2
_PAIR_OUTPUTS = 8
_MOST_SCREENED_AXES = 64  # the steepest, for steps and pairs, whose screens grow with the square of the columns
_JOINT_SIZES, _JOINT_LABELS = (2, 3, 4, 6), 3  # neighbours mean little along more axes than these

_NO_VARIANCE = 1e-6


def normal_score(chi_square: np.ndarray, degrees: np.ndarray | float) -> np.ndarray:
    """Return a chi-square variable's z-score, by Wilson and Hilferty's approximation."""
    variance = 2 / (9 * degrees)
    return (np.cbrt(chi_square / degrees) - 1 + variance) / np.sqrt(variance)


def _threshold(candidates: int) -> float:
    return _BASE_SCORE + _SHARE_OF_MAXIMUM * np.sqrt(2 * np.log(candidates + 1))


def leading(residuals: np.ndarray, count: int) -> np.ndarray:
    """Return the first principal components, with unit variance."""
    if residuals.shape[1] == 1:
        return residuals
    whitening = Whitening.fit(residuals.T @ residuals / len(residuals), _NO_VARIANCE, count, floor=0.0)
    return matmul(residuals, whitening.matrix) if whitening.variances.size else residuals[:, :1]


def along_axes(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose smooth terms for the axes along which the residuals' spectrum is not flat."""
    n, outputs = fit.residuals.shape
    bands = _FIRST_BAND * 2 ** np.arange(len(WIDTHS))
    edges = np.append(1, bands[bands <= n / _ROWS_PER_COSINE] + 1)
    found, residuals = [], np.ascontiguousarray(fit.unit_residuals.T, np.float32)
    for axis in fit.axes if len(edges) > 1 else []:
        if fit.covariates.is_category(axis):
            continue
        spectra = scipy.fft.dct(residuals.take(fit.order_along(axis), axis=1), norm="ortho")[:, : edges[-1]]
        energy = (spectra**2).sum(axis=0, dtype=float) / fit.design_effect
        scores = normal_score(np.add.reduceat(energy, edges[:-1]), np.diff(edges) * outputs)
        band = int(scores.argmax())
        fresh = [
            spec
            for width in WIDTHS[band : band + _WIDTHS_PER_BAND]
            if (spec := Spec("smooth", (axis,), width)) not in tried
        ]
        if fresh and scores[band] > _threshold(len(fit.axes) * len(scores)):
            found.append((scores[band], fresh[0]))
    return [spec for _, spec in sorted(found, reverse=True)[:_MOST_SMOOTHS]]


def _contrasts(fit: Fit, axis: int) -> np.ndarray:
    values, inverse, counts = np.unique(fit.coordinates[:, axis], return_inverse=True, return_counts=True)
    n, used = len(inverse), min(_PAIR_COSINES, len(values) - 1)
    if fit.covariates.is_category(axis):
        table = np.arange(len(values))[:, None] == np.argsort(-counts, kind="stable")[:used]
    else:
        table = np.cos(np.pi * np.outer((np.cumsum(counts) - counts / 2) / n, np.arange(1, used + 1)))
    orthonormal = np.linalg.qr(np.column_stack([np.ones(n), table[inverse]]))[0][:, 1:] * np.sqrt(n)
    return np.pad(orthonormal, ((0, 0), (0, _PAIR_COSINES - used)))


def contrasts(fit: Fit, axis: int) -> np.ndarray:
    """Return `_PAIR_COSINES` orthonormal or zero functions of an axis, the smoothest or commonest first."""
    return fit.remember("contrasts", [axis], functools.partial(_contrasts, fit, axis))


def in_pairs(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose smooth terms for the pairs of axes whose products of contrasts explain some of the residuals."""
    axes = steepest(fit, fit.axes)
    if len(axes) < 2:
        return []
    functions = np.hstack([contrasts(fit, axis) for axis in axes]).astype(np.float32)
    residuals = leading(fit.unit_residuals, _PAIR_OUTPUTS).astype(np.float32)
    # Each entry is studentised, since correlated axes and uneven noise change its variance.
    variances = (functions**2 * (residuals**2).mean(axis=1, keepdims=True)).T @ functions**2
    energy = sum(((functions * column[:, None]).T @ functions) ** 2 for column in residuals.T)
    shape = (len(axes), _PAIR_COSINES) * 2
    ratios = (energy / (variances + _NO_VARIANCE) / fit.design_effect).reshape(shape)
    counts = (variances > _NO_VARIANCE).reshape(shape) * residuals.shape[1]
    scores = np.stack(
        [
            normal_score(ratios[:, :k, :, :k].sum(axis=(1, 3)), counts[:, :k, :, :k].sum(axis=(1, 3)).clip(1))
            for k in PAIR_BANDS
        ]
    )
    pairs = list(itertools.combinations(range(len(axes)), 2))
    unwarped, products = fit.covariates.unwarped_of, []
    found: list[Spec] = []
    for i, j in sorted(pairs, key=lambda pair: -scores[:, pair[0], pair[1]].max())[:_PAIRS_LOOKED_AT]:
        if scores[:, i, j].max() > _PAIR_SURCHARGE + _threshold(len(scores) * len(pairs)) and len(found) < _MOST_PAIRS:
            specs = (Spec("smooth", (axes[i], axes[j]), width) for width in PAIR_WIDTHS[scores[:, i, j].argmax() :])
            found += [spec for spec in specs if spec not in tried][:1]
            if axes[i] in unwarped and axes[j] in unwarped:
                products.append(Spec("product", (unwarped[axes[i]], unwarped[axes[j]])))
    return found + [spec for spec in products if spec not in tried]


def steepest(fit: Fit, axes: list[int]) -> list[int]:
    if len(axes) <= _MOST_SCREENED_AXES:
        return axes
    relevance = fit.relevance
    return sorted(sorted(axes, key=lambda axis: -relevance.get(axis, np.inf))[:_MOST_SCREENED_AXES])


def jointly(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose a smooth term on several axes at once, if neighbours' residuals are alike."""
    covariates = fit.covariates
    if covariates.columns < 2:
        return []
    options = [(neighbour_score(fit.unit_residuals, covariates.all_neighbours), list(range(covariates.columns)))]
    if covariates.columns > _JOINT_SIZES[1]:
        relevance = fit.relevance
        strongest = sorted(relevance, key=lambda axis: -relevance[axis])
        labels = [axis for axis in fit.axes if axis not in relevance][:_JOINT_LABELS]
        for count in _JOINT_SIZES:
            if count <= len(strongest) and count + len(labels) < covariates.columns:
                axes = sorted(strongest[:count] + labels)
                pairs = fit.remember(
                    "neighbours", axes, functools.partial(covariates.neighbours, fit.coordinates, axes)
                )
                options.append((neighbour_score(fit.unit_residuals, pairs), axes))
    found = []
    for score, axes in sorted(options, reverse=True)[:_MOST_JOINTS]:
        widths = PAIR_WIDTHS[1:] if len(axes) == 2 else [w * len(axes) ** 0.5 for w in _JOINT_WIDTHS]
        fresh = [spec for width in widths if (spec := Spec("smooth", tuple(axes), width)) not in tried]
        if score > _JOINT_SCORE:
            found += fresh[:1]
    return found
