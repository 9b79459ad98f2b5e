"""The default test: KCI statistics for several kernels, on in-sample residuals, under one bootstrap.

Each statistic is ‖S‖² for S = Σ rᵢ ⊗ sᵢ ⊗ w(yᵢ), where r and s are the two sides' residual features. If r is
(I − A) times the features, then S = Σ noiseᵢ ⊗ uᵢ with u = (I − A)(s ⊗ w). Given Y and the other side, that is a
sum of independent terms, so flipping their signs gives its null law, the smoother's own effect included.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ci_measures.core.arrays import fixed_generator, lazy_products, squared_lengths
from ci_measures.features import row_blocks
from ci_measures.methods import nulls, tails
from ci_measures.methods.default import rare, shared_error
from ci_measures.methods.default.pair import LOCATIONS, Kinds
from ci_measures.methods.default.shared_error import Bias, Estimates
from ci_measures.methods.default.sides import Condition
from ci_measures.methods.report import Kernels
from ci_measures.methods.sample import Sample, Side
from ci_measures.methods.validity import SUSPECT_PVALUE
from ci_measures.regression.groups import Groups
from ci_measures.residuals.features import LARGE_ENTRIES, indicator_count
from ci_measures.residuals.residualize import Residuals
from ci_measures.residuals.weights import Weights, y_weights
from ci_measures.system.threads import in_threads

# (features of one side, of the other, weights along Y): its share of the level.
_SHARES = {
    ("location", "location", "constant"): 0.40,
    ("location", "location", "smooth"): 0.22,
    ("shape", "shape", "constant"): 0.12,
    ("location", "shape", "constant"): 0.08,
    ("shape", "location", "constant"): 0.08,
    ("leading", "leading", "coarse"): 0.10,
}
_COLUMNS_SHARE = 0.25  # beside those, and divided among the columns of Y that are singled out
_SMALL = 0.01  # a p-value from which the tails are worked out
_FEWEST_BEYOND = 10  # draws that reach the statistic; with fewer, the p-value is rough to more than a third
KERNELS = Kernels(
    x="linear and Gaussian, on the squashed residual",
    z="linear and Gaussian, on the squashed residual",
    y="constant and Gaussian",
)
_VARIANCE_FLOOR = 0.75  # of what independence predicts; chance alone seldom takes the variance lower
_NEGLIGIBLE_SHARE = 0.05  # of a variance
_PROBES = 16  # columns of noise, which give a deviation to about a fifth
_COARSE_WEIGHTS = 4
_MOST_PRODUCTS = 4 * LARGE_ENTRIES
# So small a p-value shows that a side is not a function of Y after all. A few events cannot reach the first.
_REFUTED, _REFUTED_BY_EVENTS = 0.001, 0.02


class Significance(NamedTuple):
    statistic: float
    pvalue: float
    null: str
    draws: np.ndarray
    approximations: tuple[str, ...] = ()


def _cross(a: np.ndarray, b: Any) -> Any:
    return sum(in_threads(lambda rows: a[rows].T @ b[rows], row_blocks(len(a), b.shape[1])))


def _variance_shortfall(a: np.ndarray, b: Any, weights: np.ndarray, inverse_gram: np.ndarray) -> float:
    """Return how far Σ ‖aᵢ‖² ‖bᵢ‖² falls below what independence given Y predicts.

    Two rare events that happen never to coincide leave the bootstrap almost no variance, which would make
    their slightly negative covariance look significant.
    """
    sizes = squared_lengths(a[: len(weights)])
    mean, observed, expected = sizes.mean(), 1e-300, 0.0
    trend = weights @ (inverse_gram @ ((sizes - mean) @ weights))
    trend += mean - trend.mean()
    for rows in row_blocks(len(weights), b.shape[1]):
        others = squared_lengths(b[rows])
        observed, expected = observed + sizes[rows] @ others, expected + trend[rows].clip(0) @ others
    return max(1.0, _VARIANCE_FLOOR * expected / observed)


def _smallest_pvalue(observed: np.ndarray, norms: nulls.Norms, shares: np.ndarray) -> Significance:
    """Return the test of the weighted smallest p-value: by its own draws or, beyond them, by Bonferroni's bound."""
    values, log_shares = np.vstack([observed, norms.draws]), np.log(shares / shares.sum())
    combined = (nulls.minus_log_pvalues(values, norms.draws) + log_shares).max(axis=1)
    if nulls.pvalue(combined[0], combined[1:]) <= max(_SMALL, _FEWEST_BEYOND / len(values)):
        # The quick scale above is only right near the middle of each statistic's law.
        minus_logs = [law.minus_log_tail(column) for law, column in zip(norms.spectra(), values.T, strict=True)]
        combined = (np.column_stack(minus_logs) + log_shares).max(axis=1)
    statistic, pvalue = float(combined[0]), float(nulls.pvalue(combined[0], combined[1:]))
    if pvalue > _FEWEST_BEYOND / len(values):
        return Significance(statistic, pvalue, norms.null, combined[1:])
    bound = float(np.clip(np.exp(-statistic), tails.SMALLEST, 1))
    return Significance(statistic, bound, norms.null, combined[1:], (tails.APPROXIMATED,))


class _Statistics(NamedTuple):
    """The statistics of `_SHARES`, and their draws under random signs."""

    lengths: np.ndarray  # ‖S‖ over the rows
    scales: np.ndarray  # which put the squared lengths on the scale of the draws
    norms: nulls.Norms
    shares: np.ndarray
    kinds: list[Kinds]

    def _observed(self, biases: Mapping[Kinds, Bias]) -> np.ndarray:
        """Return the statistics after the charge. Kinds of feature that have no estimate pay the largest one."""
        largest = shared_error.largest(biases.values())
        charges = [biases.get(kinds, largest).covariance for kinds in self.kinds]
        return (self.lengths - charges).clip(0) ** 2 * self.scales

    def test(self, biases: Mapping[Kinds, Bias]) -> Significance:
        return _smallest_pvalue(self._observed(biases), self.norms, self.shares)

    def strongest(self, biases: Mapping[Kinds, Bias]) -> Kinds:
        """Return the kinds of feature that give the most evidence."""
        evidence = nulls.minus_log_pvalues(self._observed(biases), self.norms.draws) + np.log(self.shares)
        return self.kinds[evidence.argmax()]


def _charged(statistics: _Statistics, estimates: Estimates | None) -> tuple[Significance, Bias]:
    """Return the test after the charge, and the largest bias.

    The charge only raises a p-value, so a large one is spared its cost. It is measured on the locations, and then on
    any shapes that the evidence rests on. The leading features are weighted along Y, so no bias is estimated for them.
    """
    biases: dict[Kinds, Bias] = {}
    found, kinds = statistics.test(biases), LOCATIONS
    while estimates and found.pvalue <= SUSPECT_PVALUE and kinds not in (*biases, ("leading", "leading")):
        for estimate in estimates(kinds):
            biases[kinds] = shared_error.largest([biases.get(kinds, Bias()), estimate])
            if (found := statistics.test(biases)).pvalue > SUSPECT_PVALUE:
                break
        kinds = statistics.strongest(biases)
    return found, shared_error.largest(biases.values())


def _is_balanced(side: Residuals, other: Residuals) -> bool:
    """Return whether the side varies far less along the other's fit than independent noise would.

    The treatments of a Latin square do so. Such rows are not independent, so their signs cannot be drawn.
    """
    own, others = side.smoother, other.smoother
    if own is None or others is None or len(side.values) != len(other.values):
        return False
    if others.leverage.mean() < _NEGLIGIBLE_SHARE / 2:  # a residual lacks at most twice its leverage
        return False
    probes = own.residuals(fixed_generator().normal(size=(len(side.values), _PROBES)))
    kept, by_chance = (
        squared_lengths(others.residuals(values).T) / squared_lengths(values.T)
        for values in (side.values[:, : side.location], probes)
    )
    allowance = max(_NEGLIGIBLE_SHARE * by_chance.mean(), 2 * by_chance.std() / len(kept) ** 0.5)
    return bool(kept.mean() > by_chance.mean() + allowance)


def _by_signs(
    x: Residuals,
    z: Residuals,
    weights: Weights,
    groups: Groups | None,
    inflation: float,
    draws: int,
    rng: np.random.Generator,
) -> _Statistics:
    flipped, other = sorted((x, z), key=lambda side: side.order)
    if groups is None and not other.degenerate and _is_balanced(flipped, other):
        flipped, other = other, flipped
    if other.values.size * weights.smooth.shape[1] > _MOST_PRODUCTS and other.values.size > flipped.values.size:
        flipped, other = other, flipped  # the other side's features are multiplied out with the weights
    n, smoother = len(weights.smooth), flipped.smoother
    if smoother is not None:
        groups = None if groups is None else groups.extended(len(flipped.values))
        smoother = smoother.with_groups(groups)
    noise = flipped.values[:n] if smoother is None else smoother.studentized(flipped.values)
    along_y = {"constant": None, "smooth": weights.smooth, "coarse": weights.smooth[:, :_COARSE_WEIGHTS]}
    plan = [(first, second, along_y[along], share) for (first, second, along), share in _SHARES.items()]
    plan += [("leading", "leading", along, _COLUMNS_SHARE / len(weights.by_column)) for along in weights.by_column]
    means = weights.smooth.mean(axis=0)
    inverse_gram = np.linalg.pinv(weights.smooth.T @ weights.smooth - n * np.outer(means, means), hermitian=True)

    def component(entry: tuple[str, str, np.ndarray | None, float]) -> tuple[nulls.Factors, float, float, float]:
        first, second, along, share = entry
        own = flipped.columns(first)
        b: Any = other.values[:n, other.columns(second)]
        b = b if along is None else lazy_products(b, along)
        b = b if smoother is None and n > nulls.GRAM_ROWS else b[:n]
        length = np.linalg.norm(_cross(flipped.values[:n, own], b)) / n
        if smoother is not None:
            b = smoother.residuals(np.pad(b, ((0, len(noise) - n), (0, 0))) if len(noise) > n else b)
        shortfall = _variance_shortfall(noise[:, own], b, weights.smooth, inverse_gram)
        return (noise[:, own], b), float(length), n**2 / inflation / shortfall, share

    plan = [entry for entry in plan if flipped.has(entry[0]) and other.has(entry[1])]
    plan = [entry for entry in plan if entry[2] is None or entry[2].size]
    kinds = [(a, b) if flipped is x else (b, a) for a, b, *_ in plan]
    components, lengths, scales, shares = zip(*in_threads(component, plan), strict=True)
    norms = nulls.squared_norms(components, groups, draws, rng)
    norms = norms._replace(spectra=functools.cache(norms.spectra))
    return _Statistics(np.array(lengths), np.array(scales), norms, np.array(shares), kinds)


def check_size(sample: Sample, draws: int) -> None:
    """Refuse, before any regression, the categories whose products alone are beyond the limit."""
    sides = (side.values.varying() for side in (sample.x, sample.z))
    x, z = (sum(map(indicator_count, side.values.T[np.array(side.categorical)])) for side in sides)
    if sample.rows > nulls.GRAM_ROWS and x * z > draws:
        weights = y_weights(Condition.from_side(Side(sample.y, sample.y, None)).covariates)
        nulls.check_cost(sample.rows, x * z * (1 + weights.shape[1]), draws)


def run(
    x: Residuals,
    z: Residuals,
    weights: Weights,
    groups: Groups | None,
    inflation: float,
    draws: int,
    seed: int,
    estimates: Estimates | None,
) -> tuple[Significance, Bias] | None:
    """Return the test and the bias that it was charged, or None if a side is a function of Y.

    The rows that `weights` has are tested; any further ones only helped the regressions. `inflation` is the factor by
    which the variance exceeds what lies within `groups`. With no `estimates` of the bias, nothing is charged.
    """
    if (x.degenerate and z.degenerate) or not (x.values.size and z.values.size):
        return None
    rng = np.random.default_rng(seed)
    found, bias = _charged(_by_signs(x, z, weights, groups, inflation, draws, rng), estimates)
    of_events = None if groups and groups.reach else rare.pvalues(x, z, len(weights.smooth), groups, rng)
    if of_events is not None:
        matched, least_possible = of_events
        by_signs = max(found.pvalue, least_possible)
        smaller = max(min(matched, by_signs), tails.SMALLEST)
        approximations = found.approximations if by_signs < matched else ()
        found = found._replace(
            pvalue=smaller * (2 - smaller), null=f"{found.null}, and {rare.NULL}", approximations=approximations
        )
    is_refuted = found.pvalue <= (_REFUTED if of_events is None else _REFUTED_BY_EVENTS)
    return None if (x.degenerate or z.degenerate) and not is_refuted else (found, bias)
