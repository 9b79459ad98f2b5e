"""The search for jumps across parallel planes in Y, as when a score is compared with a cut-off or cut into grades.

A step has no gradient, so the planes are turned to fit sigmoids, which are made steeper for as long as they fit as
well. On the way the score may gain further cut-offs, folds, and bands, as a scorecard gives points for an age below
25. A gain is the sum of squares that a further term would explain, in units of the noise.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import squared_lengths
from ci_measures.regression.additive import by_level, learned, projections
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import LEAST_UNABSORBED, Fit
from ci_measures.regression.additive.grades import Fold, Grades, input_values
from ci_measures.regression.additive.screening import steepest
from ci_measures.regression.additive.terms import Condition

# The first sigmoid's width, in the score's deviations. A smooth fit would absorb a wide one, and many grades would
# merge under it. Few cut-offs need one that reaches the rows which the first score places far off.
_NARROW, _MIDDLE, _WIDE = 0.15, 0.3, 0.8
_NARROWING = 0.75  # at each step; a quicker narrowing loses the plane
_PLACES = np.linspace(0.04, 0.96, 24)  # quantiles of a score, at which a cut-off is tried
_LAST_ROWS, _NO_WIDTH = 3, 1e-12  # a sigmoid is as good as a step once about so few rows lie on its slope
_LEAST_GAIN = 6  # noise seldom gains so much at the best of those places, which spares most fits the search
_LEAST_SHARE = 0.8  # of the best gain so far. A steeper sigmoid that gains less shows a smooth rise
_DAMPING, _STIFFNESS = 1e-3, 1e3  # of Gauss–Newton, across the plane's parameters and along them
_ROWS_PER_WEIGHT = 5  # with fewer, some plane separates any two sets of rows
_FEW_CUTOFFS, _MOST_CUTOFFS = 4, 9  # the latter cut a score into deciles
_MOST_LEVELS = 400  # of all categories together, since a step costs the square of its inputs
_CHANCE = 10  # about the most that noise gains from a band or a cut-off. Twice as much misses those of noisy decisions
_CHANCE_PER_AXIS = 3  # what a fold gains from noise besides, by choosing its direction
_MOST_CODES = 3  # columns, each of which repeats the search
_SOFTENING_STEPS = 3  # of Gauss–Newton; under a wide sigmoid the problem is nearly linear
_GROWTH = 3  # of each kind of addition, that each of about a dozen steps may add


class _Sigmoids(NamedTuple):
    """A sum of sigmoids at the cut-offs, as a further term of a fit."""

    grades: Grades
    width: float
    gain: float
    residuals: np.ndarray  # that the term leaves
    basis: np.ndarray  # orthonormal, of what the fit cannot follow of the sigmoids
    heights: np.ndarray
    slopes: np.ndarray  # of each sigmoid, times its height


def _residuals(fit: Fit) -> np.ndarray:
    return fit.unit_residuals[:, 0] / np.sqrt(fit.design_effect)


def _sigmoids(scores: np.ndarray, cutoffs: np.ndarray, width: float) -> np.ndarray:
    return (1 + np.tanh((scores[:, None] - cutoffs) / width)) / 2


def _fitted(fit: Fit, grades: Grades, width: float) -> _Sigmoids:
    sigmoids, residuals = _sigmoids(grades.score(fit.coordinates), grades.cutoffs, width), _residuals(fit)
    rest = fit.smoother.residuals(sigmoids)
    root = ridge.inverse_root(rest.T @ sigmoids, _DAMPING)
    projected = residuals @ sigmoids @ root
    heights = root @ projected
    slopes = 2 * sigmoids * (1 - sigmoids) * heights / width
    return _Sigmoids(grades, width, projected @ projected, residuals - rest @ heights, rest @ root, heights, slopes)


def _levels(covariates: Covariates, labels: Sequence[int], room: int) -> list[Condition]:
    """Return a condition for each level but the first, of as many of these columns as there is room for."""
    levels: list[Condition] = []
    for label in sorted(labels, key=covariates.levels):
        if len(levels) + covariates.levels(label) <= min(room, _MOST_LEVELS):
            values = np.unique(covariates.values[:, label])
            edges = [*((values[1:] + values[:-1]) / 2).tolist(), np.inf]
            levels += [Condition(label, *ends) for ends in itertools.pairwise(edges)]
    return levels


def _first_scores(fit: Fit, codes: Sequence[int], guides: np.ndarray) -> Iterator[Grades]:
    """Yield the sums of the numbers, as they are or warped, and of the levels, that follow each of the `guides`."""
    covariates = fit.covariates
    numbers = steepest(fit, [number for number in covariates.numeric if number not in codes])
    room = len(covariates) // _ROWS_PER_WEIGHT - len(numbers)
    levels = _levels(covariates, [*filter(covariates.is_category, range(covariates.columns)), *codes], room)
    if room < 0 or len({*numbers, *(level.axis for level in levels)}) < 2:
        return
    for axes in [[covariates.unwarped_of[number] for number in numbers], numbers][: 1 + bool(covariates.bent)]:
        y = input_values((*axes, *levels), covariates.values)
        y -= y.mean(axis=0)
        for weights in ridge.solve(y.T @ y, _DAMPING * len(y), y.T @ guides).T:
            yield Grades((*axes, *levels), weights / ((y @ weights).std() + 1e-12), np.zeros(0))


def _best_cutoff(fit: Fit, term: _Sigmoids) -> tuple[float, Grades]:
    """Return the gain of the best further cut-off, and the grades with it."""
    scores = term.grades.score(fit.coordinates)
    places = np.quantile(scores, _PLACES)
    sigmoids = _sigmoids(scores, places, term.width)
    sizes = (fit.unabsorbed(sigmoids) - squared_lengths(sigmoids.T @ term.basis)).clip(LEAST_UNABSORBED)
    gains = (term.residuals @ sigmoids) ** 2 / sizes / term.residuals.var()
    return gains.max(), term.grades._replace(cutoffs=np.append(term.grades.cutoffs, places[gains.argmax()]))


def _tangents(fit: Fit, term: _Sigmoids) -> tuple[np.ndarray, np.ndarray]:
    """Return the term's derivatives by its cut-offs, centred inputs' weights and folds, and the inputs' means."""
    grades, y = term.grades, input_values(term.grades.inputs, fit.coordinates)
    folds = [grades.weights[place] * fold.tangents(fit.coordinates) for place, fold in grades.folds.items()]
    means = y.mean(axis=0)
    return np.hstack([-term.slopes, term.slopes.sum(axis=1, keepdims=True) * np.hstack([y - means, *folds])]), means


def _beside_tangents(fit: Fit, term: _Sigmoids) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the term's tangents, the residuals that they leave, and the term's slopes.

    The residuals are scaled by their size on those slopes, where a sigmoid that is still too wide makes them large.
    """
    tangents = _tangents(fit, term)[0]
    gram = tangents.T @ tangents
    basis = tangents @ ridge.inverse_root(gram, _DAMPING * gram.diagonal().mean() + 1e-12)
    residuals, slopes = term.residuals - basis @ (term.residuals @ basis), term.slopes.sum(axis=1, keepdims=True)
    variance = max(residuals.var(), np.average(residuals**2, weights=slopes[:, 0] ** 2 + 1e-300))
    return basis, residuals / np.sqrt(variance + 1e-300), slopes


def _best_fold(fit: Fit, term: _Sigmoids) -> tuple[float, Grades]:
    """Return the gain, beyond chance, of a fold across the direction in which the cut-off is most bent (Li, 1992)."""
    inputs, weights, cutoffs = term.grades
    if len(axes := term.grades.axes) < 2:
        return 0.0, term.grades
    (basis, residuals, slopes), y = _beside_tangents(fit, term), fit.coordinates[:, axes]
    y = y - y.mean(axis=0)
    whitening = ridge.inverse_root(y.T @ y / len(y), _DAMPING)
    bends, directions = np.linalg.eigh(whitening.T @ (y.T * residuals * slopes[:, 0]) @ y @ whitening)
    normal = whitening @ directions[:, np.abs(bends).argmax()]
    places = np.quantile(heights := fit.coordinates[:, axes] @ normal, _PLACES)
    features = slopes * np.abs(heights[:, None] - places)
    sizes = squared_lengths(features.T) - squared_lengths(features.T @ basis) + LEAST_UNABSORBED * (slopes**2).max()
    gains = (residuals @ features) ** 2 / (sizes + 1e-12)
    conditions = [own for own in inputs if isinstance(own, Condition)]  # each score may have its own points for them
    fold = Fold((*axes, *conditions), np.concatenate([normal, np.zeros(len(conditions)), [-places[gains.argmax()]]]))
    return gains.max() - _CHANCE_PER_AXIS * len(axes), Grades((*inputs, fold), np.append(weights, 0), cutoffs)


def _best_band(fit: Fit, term: _Sigmoids) -> tuple[float, Grades]:
    """Return the gain of the best further input that says whether a number is above a threshold, and the grades."""
    (basis, residuals, slopes), (inputs, weights, cutoffs) = _beside_tangents(fit, term), term.grades
    # A band's tangent is the slopes within it, so running sums of these give the gain at every threshold.
    products = slopes * np.column_stack([residuals, slopes, basis])
    least, best, grades = LEAST_UNABSORBED * (slopes**2).max() + 1e-12, 0.0, term.grades
    for axis in steepest(fit, fit.covariates.numeric):
        order = fit.order_along(axis)[::-1]
        values, sums = fit.coordinates[order, axis], products[order].cumsum(axis=0)[:-1]
        gains = sums[:, 0] ** 2 / (sums[:, 1] - squared_lengths(sums[:, 2:]) + least) * (np.diff(values) < 0)
        if gains[place := gains.argmax()] > best:
            above = Condition(axis, float(values[place : place + 2].mean()))
            best, grades = gains[place], Grades((*inputs, above), np.append(weights, 0), cutoffs)
    return best, grades


def _turned(fit: Fit, term: _Sigmoids) -> _Sigmoids:
    """Return the term after one Gauss–Newton step on its cut-offs, weights and folds."""
    (tangents, means), (inputs, weights, cutoffs) = _tangents(fit, term), term.grades
    absorbed = np.vstack([fit.smoother.root.T @ tangents, term.basis.T @ tangents])
    normal, scale = tangents.T @ tangents - absorbed.T @ absorbed, squared_lengths(tangents.T).mean() + 1e-12
    folds = term.grades.folds
    parts = [cutoffs - means @ weights, weights, *(np.zeros_like(fold.plane) for fold in folds.values())]
    vector = np.concatenate(parts)
    normal += _STIFFNESS * scale * np.outer(vector, vector) / (vector @ vector)  # such a step only changes the width
    vector += ridge.solve(normal, _DAMPING * scale, (term.residuals @ tangents)[:, None])[:, 0]
    cutoffs, weights, *turns = np.split(vector, np.cumsum(list(map(len, parts[:-1]))))
    turned = {i: fold._replace(plane=fold.plane + turn) for (i, fold), turn in zip(folds.items(), turns, strict=True)}
    inputs = tuple(turned.get(place, own) for place, own in enumerate(inputs))
    size = (input_values(inputs, fit.coordinates) @ weights).std() + 1e-12
    return _fitted(fit, Grades(inputs, weights / size, (cutoffs + means @ weights) / size), term.width)


def _pruned(fit: Fit, term: _Sigmoids) -> _Sigmoids:
    """Return the term without its weakest cut-off, if the others can do as well. Early ones are often misplaced."""
    if len(cutoffs := term.grades.cutoffs) == 1:
        return term
    fewer = (term.grades._replace(cutoffs=np.delete(cutoffs, index)) for index in range(len(cutoffs)))
    best = _turned(fit, max((_fitted(fit, grades, term.width) for grades in fewer), key=lambda own: own.gain))
    return best if term.gain - best.gain < _CHANCE * term.residuals.var() else term


def _annealed(fit: Fit, term: _Sigmoids, most_cutoffs: int) -> Grades:
    """Return the grades, on the way from `term` to steeper sigmoids, whose steps gain the most."""
    rows, path, most = len(fit.targets), [term.grades], 0.0
    while term.gain > max(_LEAST_SHARE * most, _LEAST_GAIN) and term.width > _LAST_ROWS / rows:
        most, term = max(most, term.gain), _pruned(fit, _turned(fit, term))
        room = rows // _ROWS_PER_WEIGHT - term.grades.size
        # One fold is added at a time, and none in the search for many cut-offs, which is the slowest.
        counts = most_cutoffs - len(term.grades.cutoffs), min(room, most_cutoffs <= _FEW_CUTOFFS), room
        for best_addition, count in zip((_best_cutoff, _best_fold, _best_band), counts, strict=True):
            for _ in range(min(count, _GROWTH)):
                gain, grown = best_addition(fit, term)
                if not gain > _CHANCE:
                    break
                term = _turned(fit, _fitted(fit, grown, term.width))
        path.append(term.grades)
        term = _fitted(fit, term.grades, _NARROWING * term.width)
    return max(path, key=lambda grades: _fitted(fit, grades, _NO_WIDTH).gain)


def _from_best_start(fit: Fit, scores: Sequence[Grades], width: float, most_cutoffs: int) -> Grades | None:
    nothing = np.zeros((len(fit.targets), 0))
    starts = (_Sigmoids(score, width, 0.0, _residuals(fit), nothing, nothing, nothing) for score in scores)
    gain, grades = max((_best_cutoff(fit, start) for start in starts), key=lambda found: found[0])
    return _annealed(fit, _fitted(fit, grades, width), most_cutoffs) if gain > _LEAST_GAIN else None


def refined(grades: Grades, covariates: Covariates, targets: np.ndarray, doubtful: int) -> Grades:
    """Return the grades fitted to further rows, of which about so many may lie on the wrong side of a cut-off."""
    size = grades.score(covariates.values).std() + 1e-12
    grades = grades._replace(weights=grades.weights / size, cutoffs=grades.cutoffs / size)
    fit, width = learned.first_fit(covariates, targets), np.sort(grades.distances(covariates.values))[:doubtful][-1]
    return _annealed(fit, _fitted(fit, grades, width + _NO_WIDTH), len(grades.cutoffs))


def _bare(fit: Fit) -> Fit:
    constant = [term for term in fit.terms if term.spec.kind == "constant"]
    return Fit.solve(fit.covariates, fit.directions, constant, fit.targets)


def softened(grades: Grades, covariates: Covariates, targets: np.ndarray) -> Grades:
    """Return the score fitted again to one wide sigmoid, which undoes what its steps memorised."""
    fit = _bare(learned.first_fit(covariates, targets))
    term = _fitted(fit, grades._replace(cutoffs=np.median(grades.cutoffs, keepdims=True)), _WIDE)
    for _ in range(_SOFTENING_STEPS):
        term = _turned(fit, term)
    return term.grades


def search(covariates: Covariates, targets: np.ndarray) -> Iterator[Grades]:
    """Yield candidate grades for one column of targets.

    One cut-off is sought beside a smooth fit. One or several are sought beside a constant, which leaves them the rise.
    A number that may be a code is tried both as a number and as levels.
    """
    smooth, guides = learned.first_fit(covariates, targets), targets
    bare = _bare(smooth)
    plans = (smooth, _NARROW, 1), (bare, _WIDE, 1), (bare, _MIDDLE, _FEW_CUTOFFS), (bare, _NARROW, _MOST_CUTOFFS)
    if (direction := projections.search(smooth)) is not None:
        guides = np.hstack([targets, covariates.values @ direction])
    for codes in [(), *((column,) for column in by_level.coded_columns(smooth)[:_MOST_CODES])]:
        if scores := list(_first_scores(smooth, codes, guides)):
            yield from filter(None, (_from_best_start(fit, scores, width, most) for fit, width, most in plans))
