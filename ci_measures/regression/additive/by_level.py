"""Screens for effects that differ from level to level: of numbers that are codes, of slopes, and of interactions.

All share one score: whether the products of residuals within a level are positive, summed over every level.
"""

import itertools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ci_measures.core.arrays import row_products
from ci_measures.regression.additive import screening
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.terms import Spec, polynomial
from ci_measures.regression.groups import Groups

MOST_LEVELS = 1000
FEW_LEVELS = 10  # a number with so few values is fitted level by level
_CODES_SCORE, _INTERACTION_SCORE = 2.5, 3.0  # a needless term costs a fit of up to MOST_LEVELS features
_NO_NOISE = 0.01  # of the variance, within levels. Then they are repeated units, which a term would memorise
_MOST_SLOPES, _DEGREES = 2100, (1, 2, 3)  # more slopes, in all, make a fit too slow
_ROWS_PER_SLOPE = 3  # on average; a level and a slope fit any two rows
_MOST_COLUMNS = 4  # of an interaction; more leave too few rows in a cell
_MOST_LABELS = 16  # each is crossed with every other column
_OUTPUTS = 3  # principal components of the residuals, which hold any shared structure

_Axes = tuple[int, ...]


class _Candidate(NamedTuple):
    spec: Spec
    cells: Groups
    functions: np.ndarray  # which the term fits in each cell


def _exact(fit: Fit, columns: _Axes) -> _Axes:
    """Return the axes on which the columns' values stay distinct. The warp can merge those of a far tail."""
    return tuple(fit.covariates.unwarped_of.get(column, column) for column in columns)


def cells_of(fit: Fit, axes: _Axes) -> Groups:
    """Return the groups of rows that are equal along all these axes."""
    last = fit.remember("cells", axes[-1:], lambda: Groups.from_labels(fit.coordinates[:, axes[-1]]))
    return Groups.from_labels(last.codes + len(last.sizes) * cells_of(fit, axes[:-1]).codes) if axes[1:] else last


def _score(cells: Groups, products: np.ndarray, design_effect: float) -> float:
    """Return a z-score for how alike the `products` are within each cell. One wild residual cannot raise it."""
    sizes, squared = cells.sizes[:, None], products**2
    sums, squares, fourths = map(cells.sum, (products, squared, squared**2))
    if (squares - sums**2 / sizes).sum() <= _NO_NOISE * (squares - squares / sizes).sum():
        return 0.0
    variances = 2 * (squares**2 - fourths).clip(0) / sizes**2 + 1e-100
    score = ((sums**2 / design_effect - squares) / sizes).sum() / np.sqrt(variances.sum())
    degrees = variances.sum() ** 2 / (variances**2).sum()  # over few cells the sum is as skewed as a chi-square
    return float(screening.normal_score(degrees + score * np.sqrt(2 * degrees), degrees))


def _effects(fit: Fit, columns: _Axes) -> Iterator[_Candidate]:
    """Yield the term with an effect for each cell of these columns, unless there are too many cells."""
    cells = cells_of(fit, columns)
    if len(cells.sizes) <= min(MOST_LEVELS, len(cells.codes) / 2):
        yield _Candidate(Spec("levels", _exact(fit, columns)), cells, np.broadcast_to(1.0, (len(cells.codes), 1)))


def _curves(fit: Fit, labels: _Axes, number: int) -> Iterator[_Candidate]:
    """Yield the terms with a curve along the `number` for each cell of the `labels`, at each width."""
    cells, axes = cells_of(fit, labels), tuple(sorted([*labels, number]))
    if len(cells.sizes) <= len(cells.codes) / _ROWS_PER_SLOPE:
        for count, width in zip(screening.PAIR_BANDS, screening.PAIR_WIDTHS, strict=False):
            yield _Candidate(Spec("smooth", axes, width), cells, screening.contrasts(fit, number)[:, :count])


def _scored(fit: Fit, candidates: Iterable[_Candidate], tried: Container[Spec], outputs: int) -> dict[Spec, float]:
    residuals = screening.leading(fit.unit_residuals, outputs)
    fresh = (candidate for candidate in candidates if candidate.spec not in tried)
    return {c.spec: _score(c.cells, row_products(c.functions, residuals), fit.design_effect) for c in fresh}


def coded_columns(fit: Fit, tried: Container[Spec] = ()) -> list[int]:
    """Return the numbers whose values repeat and each have an effect that the fit misses, as postcodes do."""
    columns = (column for column in fit.covariates.numeric if 2 < fit.covariates.levels(column) <= MOST_LEVELS)
    return [c for c in columns if max(_scored(fit, _effects(fit, (c,)), tried, 1).values(), default=0) > _CODES_SCORE]


def codes(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose an effect for each value of the `coded_columns`."""
    return [Spec("levels", _exact(fit, (column,))) for column in coded_columns(fit, tried)]


def _columns(fit: Fit, spec: Spec) -> _Axes:
    """Return the term's axes, with each unwarped one replaced by its column."""
    column_of = {axis: column for column, axis in fit.covariates.unwarped_of.items()}
    return tuple(column_of.get(axis, axis) for axis in spec.axes)


def label_columns(fit: Fit) -> set[int]:
    """Return the columns that are fitted level by level."""
    covariates = fit.covariates
    labels = {c for c in range(covariates.columns) if covariates.is_category(c) or covariates.levels(c) <= FEW_LEVELS}
    return labels.union(*(_columns(fit, term.spec) for term in fit.terms if term.spec.kind == "levels"))


def _many_levels(fit: Fit) -> list[int]:
    """Return the labels that the screen of pairs cannot tell apart, those with the most levels first."""
    covariates = fit.covariates
    most = {True: screening.PAIR_BANDS[-1] + 1, False: FEW_LEVELS}  # it has that many contrasts, or follows a curve
    labels = [
        label for label in sorted(label_columns(fit)) if covariates.levels(label) > most[covariates.is_category(label)]
    ]
    return sorted(labels, key=covariates.levels, reverse=True)[:_MOST_LABELS]


def _best(fit: Fit, candidates: Iterable[_Candidate], tried: Container[Spec]) -> list[Spec]:
    scores = _scored(fit, candidates, tried, _OUTPUTS)
    return [spec for spec in sorted(scores, key=scores.__getitem__)[-1:] if scores[spec] > _INTERACTION_SCORE]


def _extensions(fit: Fit) -> Iterator[_Candidate]:
    """Yield the terms that add one column to a label of many levels, or to an interaction that the fit already has."""
    covariates, all_labels = fit.covariates, label_columns(fit)
    specs = (term.spec for term in fit.terms if not term.spec.conditions)
    parents = [_columns(fit, spec) for spec in specs if 1 < len(spec.axes) < _MOST_COLUMNS]
    parents += [(label,) for label in _many_levels(fit)]
    others = screening.steepest(fit, list(range(covariates.columns)))
    for columns in {tuple(sorted({*parent, other})) for parent in parents for other in others if other not in parent}:
        labels, numbers = tuple(c for c in columns if c in all_labels), [c for c in columns if c not in all_labels]
        if labels and len(numbers) <= 1 and max(columns) < covariates.columns:
            if all(covariates.levels(column) <= MOST_LEVELS for column in numbers):
                yield from _effects(fit, columns)
            yield from _curves(fit, labels, numbers[0]) if numbers else ()


def interactions(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose an effect or a curve for each of many cells, as when each job pays differently in each city."""
    return _best(fit, _extensions(fit), tried)


def slopes(fit: Fit, tried: Container[Spec]) -> list[Spec]:
    """Propose a slope or a bend for each of many levels, as when each shop has its own response to price."""
    covariates, numbers = fit.covariates, screening.steepest(fit, fit.covariates.numeric)
    room = _MOST_SLOPES - sum(term.features.rank for term in fit.terms if term.spec.kind == "slopes")
    shapes = [*((covariates.unwarped_of[number], 1) for number in numbers), *itertools.product(numbers, _DEGREES)]
    candidates = (
        _Candidate(
            Spec("slopes", (*_exact(fit, (label,)), axis), degree=degree),
            cells_of(fit, (label,)),
            polynomial(covariates.values[:, [axis]], degree),
        )
        for label in _many_levels(fit)
        if covariates.levels(label) <= min(room, len(covariates) / _ROWS_PER_SLOPE)
        for axis, degree in shapes
    )
    return _best(fit, candidates, tried)
