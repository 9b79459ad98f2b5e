"""Learning the kernel on Y for one regression.

The kernel starts as linear parts, categories and, if the columns are few, one wide Gaussian on each. Screens of the
residuals then propose finer scales, steps, bands, cycles, projections, links, effects by level and interactions. The
marginal likelihood weights the terms, and a proposal stays only if it lowers the error on rows or groups left out.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from ci_measures.regression.additive import by_level, links, patterns, projections, rules, screening
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.additive.fit import Fit
from ci_measures.regression.additive.terms import (
    FIRST_WEIGHT,
    FOUND_IN_TARGETS,
    Spec,
    Term,
    make_term,
    with_projections,
)
from ci_measures.system.threads import concurrently

# Limits on the search's cost. Few fits reach them.
_ROUNDS, _MAX_DIRECTIONS, _POLISHING_STEPS, _LEAST_POLISH = 10, 6, 6, 0.01
_MAX_RANK, _FREE_RANK, _ROWS_PER_FEATURE = 900, 300, 4  # no term is added beyond so many features, categories aside

# Weights are prior variances, in units of the noise.
_INTERCEPT_WEIGHT = 100.0  # as good as unpenalised
_LEVEL_WEIGHT, _ROWS_PER_LEVEL = 0.05, 10  # a few levels cost so little that they are fitted, significant or not
_RESERVE_SIGNAL = 10  # rows · weight: about what selection would just have missed

_LONG_TAIL = 20  # robust deviations. The warp leaves no room for a curve so far out, so the column's square is a term
_LEVEL_WIDTH, _LEVEL_STRETCH = screening.WIDTHS[3], 0.15  # narrow enough to tell such levels apart
_ROWS_PER_SMOOTH, _MOST_SMOOTHS = 80, 24  # with more columns, a smooth term must be earned through a screen
_RESERVE_AXES, _RESERVE_PAIR_COLUMNS = 32, 3  # beyond, reserve terms would use up the degrees of freedom
_FREE_PARAMETER_COST, _THRESHOLD_COST = 3, 3  # a little above AIC's 2; a threshold or a period is the best of many
_MANY_OUTPUTS = 16
_REFIT_DESIGN_EFFECT = 1.5  # a smaller change hardly moves the weights

_HUBER_LIMIT, _HUBER_ROUNDS = 5, 5  # deviations: normal noise is left alone
_LIMIT_ROUNDS, _LIMIT_SETTLED, _TARGETS_SETTLED = 100, 0.95, 0.5
_EDGE_LEVERAGE = 0.5
_SHOWN_SHARE, _MOST_SHOWN = 0.1, 8  # of a direction's largest weight, for a column to be named in its description


class _Candidate(NamedTuple):
    fit: Fit
    specs: Sequence[Spec] = ()  # what was proposed, whether or not `fit` has taken it


def _first_terms(covariates: Covariates, precise: bool) -> list[Term]:
    def term(spec: Spec, floor: float = 0.0) -> Term:
        return make_term(spec, covariates, covariates.values, precise, max(floor, 1.0), floor)

    terms = [term(Spec("constant"), floor=_INTERCEPT_WEIGHT)]
    if covariates.numeric:
        terms.append(term(Spec("linear", tuple(covariates.unwarped)), floor=1 / len(covariates)))
    if covariates.bent:
        terms.append(term(Spec("linear", tuple(covariates.bent))))
    for axis in covariates.unwarped[:_MOST_SMOOTHS]:
        if np.abs(covariates.values[:, axis]).max() > _LONG_TAIL:
            terms.append(term(Spec("product", (axis, axis))))
    few = (
        len(covariates.numeric) <= max(2, len(covariates) / _ROWS_PER_SMOOTH)
        and len(covariates.numeric) <= _MOST_SMOOTHS
    )
    for column in range(covariates.columns):
        levels, is_category = covariates.levels(column), covariates.is_category(column)
        floor = _LEVEL_WEIGHT if levels * covariates.columns <= len(covariates) / _ROWS_PER_LEVEL else 0.0
        if is_category:
            terms.append(term(Spec("smooth", (column,), screening.WIDTHS[0]), floor))
        elif 2 < levels <= by_level.FEW_LEVELS and levels * covariates.columns <= len(covariates):
            terms.append(term(Spec("smooth", (column,), _LEVEL_WIDTH), floor))
        elif few:
            terms.append(term(Spec("smooth", (column,), screening.WIDTHS[0])))
    return terms


def _refit(fit: Fit, terms: Sequence[Term], directions: np.ndarray | None = None) -> Fit:
    directions = fit.directions if directions is None else directions
    turned = [
        i for i, new in enumerate(directions.T) if i >= fit.directions.shape[1] or (new != fit.directions[:, i]).any()
    ]
    tuned = tuple({*fit.tuned, *turned})
    return Fit.solve(fit.covariates, directions, terms, fit.targets, fit.design_effect, tuned, fit)


def _with_trend(fit: Fit) -> Fit:
    """Return the fit with its linear trend as one more axis, so that a curve along it costs no search.

    The linear terms keep their weights, or a curve would take over what they learned without their leverage.
    """
    direction = projections.trend(fit)
    if direction is None:
        return fit
    terms = [dataclasses.replace(t, floor=t.weight) if t.spec.kind == "linear" else t for t in fit.terms]
    return dataclasses.replace(fit, directions=direction, terms=tuple(terms))


def _better(fit: Fit, other: Fit, free_parameters: int = 0) -> Fit:
    """Return `other` if its leave-out error is lower, after a penalty for parameters chosen on all rows."""
    rows, outputs = fit.residuals.shape
    # With many outputs nearly every term helps a little, so it must help more.
    margin = (
        (max(outputs**-0.5, outputs / _MANY_OUTPUTS) + _FREE_PARAMETER_COST * free_parameters / outputs)
        * fit.design_effect
        / rows
    )
    return other if other.error < fit.error - margin else fit


def is_by_level(spec: Spec, covariates: Covariates) -> bool:
    """Return whether the term has one feature for each level."""
    return spec.kind in ("levels", "slopes") or all(map(covariates.is_category, spec.axes))


def _with_terms(fit: Fit, specs: Sequence[Spec], directions: np.ndarray | None = None) -> Fit:
    rank = sum(term.features.rank for term in fit.terms if not is_by_level(term.spec, fit.covariates))
    is_full = rank > min(_MAX_RANK, _FREE_RANK + len(fit.covariates) / _ROWS_PER_FEATURE)
    if is_full and not all(is_by_level(spec, fit.covariates) for spec in specs):
        return fit
    directions = fit.directions if directions is None else directions
    coordinates = with_projections(fit.covariates.values, directions)
    terms = [*fit.terms, *(make_term(spec, fit.covariates, coordinates, fit.precise) for spec in specs)]
    return _refit(fit, terms, directions)


def _polished(fit: Fit, fixed: int) -> Fit:
    """Return the fit after its directions, other than the first `fixed`, have settled."""
    first = len(fit.directions) + fixed
    for _ in range(_POLISHING_STEPS if any(axis >= first for term in fit.terms for axis in term.spec.axes) else 0):
        directions = np.hstack([fit.directions[:, :fixed], projections.refined(fit)[:, fixed:]])
        coordinates = with_projections(fit.covariates.values, directions)
        terms = [
            make_term(term.spec, fit.covariates, coordinates, term.precise, term.weight, term.floor)
            if max(term.spec.axes, default=0) >= first
            else term
            for term in fit.terms
        ]
        previous, fit = fit, _better(fit, _refit(fit, terms, directions))
        if fit.error > previous.error - _LEAST_POLISH:
            break
    return fit


def _with_projection(fit: Fit, fixed: int) -> _Candidate:
    direction = projections.search(fit) if fit.directions.shape[1] < _MAX_DIRECTIONS + fixed else None
    if direction is None:
        return _Candidate(fit)
    specs = [Spec("smooth", (sum(fit.directions.shape),), width) for width in screening.WIDTHS[:2]]
    extended = _polished(_with_terms(fit, specs, np.hstack([fit.directions, direction])), fixed)
    return _Candidate(_better(fit, extended, len(fit.covariates.numeric)))


def _with_link(fit: Fit) -> _Candidate:
    """Return the fit with a curve of an index. Its terms may not shrink, so that their leverage pays for the index."""
    if not (specs := links.curves(fit)):
        return _Candidate(fit)
    terms = [dataclasses.replace(term, floor=term.weight) for term in fit.terms if term.spec.kind != "link"]
    terms += [make_term(spec, fit.covariates, fit.coordinates, fit.precise) for spec in specs]
    return _Candidate(_better(fit, _refit(fit, terms), _THRESHOLD_COST))


def _screened(screen: Callable[[Fit, Container[Spec]], list[Spec]], fit: Fit, tried: set[Spec]) -> _Candidate:
    """Return the fit with a screen's proposals if they help."""
    specs = screen(fit, tried | {term.spec for term in fit.terms})
    thresholds = sum(spec.kind in FOUND_IN_TARGETS for spec in specs)
    return _Candidate(_better(fit, _with_terms(fit, specs), _THRESHOLD_COST * thresholds) if specs else fit, specs)


def _best_candidate(fit: Fit, tried: set[Spec], screens: Sequence[Any], *others: Callable[[], _Candidate]) -> Fit:
    """Return the best candidate's fit. Its proposals join `tried`, as do those that were of no help."""
    attempts: list[Any] = [*(functools.partial(_screened, screen, fit, tried) for screen in screens), *others]
    candidates = list((concurrently if fit.covariates.is_worth_threading else map)(lambda attempt: attempt(), attempts))
    best = min(candidates, key=lambda candidate: candidate.fit.error)
    tried.update(*(candidate.specs for candidate in candidates if candidate is best or candidate.fit is fit))
    return best.fit


def _sharpened(fit: Fit) -> Fit:
    """Return the fit with every term precise, once that is called for."""
    if not fit.precise or all(term.precise for term in fit.terms):
        return fit
    return _refit(fit, [make_term(t.spec, fit.covariates, fit.coordinates, True, t.weight, t.floor) for t in fit.terms])


def _huber_limit(residuals: np.ndarray) -> np.ndarray:
    """Return Huber's limit from the clipped residuals' deviation. Outliers in over 4% of the rows lie within it."""
    limit = np.abs(residuals).max(axis=0)
    for _ in range(_LIMIT_ROUNDS):
        previous, limit = limit, _HUBER_LIMIT * np.sqrt((np.clip(residuals, -limit, limit) ** 2).mean(axis=0))
        if (limit >= _LIMIT_SETTLED * previous).all():
            break
    return limit


def _without_outliers(fit: Fit, targets: np.ndarray) -> Fit:
    """Refit on Huber's pseudo-observations, so that a few wild values cannot flatten the fit."""
    for _ in range(_HUBER_ROUNDS):
        fitted = fit.targets - fit.residuals
        centre = np.median(targets - fitted, axis=0)
        residuals = targets - fitted - centre
        limit = _huber_limit(residuals)
        # At the edge of Y, a large residual is more likely a curve that the fit has yet to follow.
        edge = fit.smoother.leverage[:, None] > _EDGE_LEVERAGE
        cleaned = np.where(edge | (np.abs(residuals) <= limit), targets, fitted + centre + np.sign(residuals) * limit)
        if (np.abs(cleaned - fit.targets) <= _TARGETS_SETTLED * limit).all():
            break
        terms = {term.spec: term for term in [*_first_terms(fit.covariates, fit.precise), *fit.terms]}
        restarted = [dataclasses.replace(term, weight=max(term.weight, FIRST_WEIGHT)) for term in terms.values()]
        fit = Fit.solve(fit.covariates, fit.directions, restarted, cleaned, fit.design_effect, fit.tuned, fit)
    return fit


def first_fit(covariates: Covariates, targets: np.ndarray) -> Fit:
    """Return the fit on the terms that the search starts from."""
    return Fit.solve(covariates, np.zeros((covariates.values.shape[1], 0)), _first_terms(covariates, False), targets)


def _after_one_round(fit: Fit, tried: set[Spec], fixed: int, is_first: bool) -> Fit:
    """Return the fit with the best proposals of one round. Only a side's first regression gets the slower screens."""
    before, searches = fit, [patterns.bands, patterns.cycles, by_level.codes] if is_first else []
    fit = _best_candidate(fit, tried, (screening.along_axes, rules.steps, *searches))
    # An interaction, a projection, a link and a step within another can pass for each other, so they compete.
    link = [functools.partial(_with_link, fit)] if is_first else []
    screens = [screening.in_pairs, screening.jointly, by_level.interactions, by_level.slopes]
    screens += [rules.steps] if any(term.spec.conditions for term in fit.terms) else []
    fit = _best_candidate(fit, tried, screens, functools.partial(_with_projection, fit, fixed), *link)
    return fit if fit is before else _polished(fit, fixed)


def learn(
    covariates: Covariates, targets: np.ndarray, *, start: Fit | None = None, robust: bool = False, search: bool = True
) -> Fit:
    """Regress `targets` on the covariates. The terms of `start` are kept, at no less than their weights.

    If `robust`, outliers are drawn in. Without `search`, no terms are added to the first ones.
    """
    if start is None:
        directions, terms = np.zeros((covariates.values.shape[1], 0)), _first_terms(covariates, False)
    else:
        directions, terms = start.directions, [dataclasses.replace(t, floor=t.weight) for t in start.terms]
    worst_case = 1.0 if covariates.groups is None else covariates.groups.design_effect(np.ones(len(targets)))
    fit = Fit.solve(covariates, directions, terms, targets, worst_case, earlier=start)
    if fit.design_effect < worst_case / _REFIT_DESIGN_EFFECT:
        fit = _refit(fit, terms)
    if start is None:
        fit = _with_trend(fit)

    fixed, tried = start.directions.shape[1] if start else 0, {term.spec for term in terms}
    for _ in range(_ROUNDS):
        before = fit = _sharpened(_without_outliers(fit, targets) if robust else fit)
        if not search or (fit := _after_one_round(fit, tried, fixed, is_first=start is None)) is before:
            break
    return fit


def with_reserve(fit: Fit, finer: int) -> list[Term]:
    """Return the fit's terms, and weak ones for structure that is real but was too faint to be selected.

    They are a scale `finer` steps below the finest on each axis, and the pairs of a few columns.
    """
    covariates, specs, reserve = fit.covariates, {term.spec for term in fit.terms}, []
    discrete = [covariates.levels(column) <= by_level.FEW_LEVELS for column in range(covariates.columns)]
    for axis in fit.axes if len(fit.axes) <= _RESERVE_AXES else fit.axes[covariates.columns :]:
        if axis >= covariates.columns or not (discrete[axis] or covariates.is_category(axis)):
            used = [screening.WIDTHS.index(s.width) for s in specs if s.kind == "smooth" and s.axes == (axis,)]
            first = max(used, default=-1) + 1
            widths = screening.WIDTHS[first : first + (finer if used else 1)]
            reserve += [Spec("smooth", (axis,), width) for width in widths[-1:]]
    for pair in (
        itertools.combinations(range(covariates.columns), 2) if covariates.columns <= _RESERVE_PAIR_COLUMNS else []
    ):
        stretch = tuple(_LEVEL_STRETCH if discrete[axis] else 1.0 for axis in pair if not covariates.is_category(axis))
        reserve.append(Spec("smooth", pair, screening.WIDTHS[0], stretch))
    weak = _RESERVE_SIGNAL / len(covariates)
    # What is too faint to be selected needs no precision along one axis. On two, precision buys resolution.
    made = (make_term(spec, covariates, fit.coordinates, fit.precise and len(spec.axes) > 1, weak) for spec in reserve)
    return [*fit.terms, *made]


def with_looser_levels(fit: Fit, factor: float) -> Fit:
    """Return the fit with so many times the weight on each term that differs from level to level."""
    specs, is_category = (term.spec for term in fit.terms), fit.covariates.is_category
    factors = [factor if s.kind in ("levels", "slopes") or any(map(is_category, s.axes)) else 1 for s in specs]
    terms = [dataclasses.replace(term, floor=f * term.weight) for term, f in zip(fit.terms, factors, strict=True)]
    return _refit(fit, terms) if max(factors) > 1 else fit


def describe(fit: Fit, names: Sequence[str]) -> str:
    """Return the learned kernel, with widths in robust standard deviations."""
    covariates = fit.covariates
    labels = [*names, *(names[column] for column in covariates.numeric)]
    for direction in fit.directions.T:
        large = np.flatnonzero(np.abs(direction) > _SHOWN_SHARE * np.abs(direction).max())
        named = " ".join(f"{direction[i]:+.2f}·{labels[i]}" for i in large)
        labels.append(named if len(large) <= _MOST_SHOWN else f"a projection of {len(large)} columns")
    parts = []
    for spec in sorted((term.spec for term in fit.terms), key=lambda spec: spec.kind not in ("constant", "linear")):
        axes = ", ".join(dict.fromkeys(labels[axis] for axis in spec.axes))
        if spec.kind in ("step", "ramp", "product", "cycle", "link", "levels", "slopes"):
            parts.append(f"{spec.kind}({axes})")
        elif spec.kind != "smooth":
            parts.append(spec.kind)
        elif is_by_level(spec, covariates):
            parts.append(f"delta({axes})")
        else:
            parts.append(f"gaussian({axes}; {', '.join(f'{spec.width * s:.2g}' for s in spec.stretch or [1])})")
    return " + ".join(dict.fromkeys(parts))
