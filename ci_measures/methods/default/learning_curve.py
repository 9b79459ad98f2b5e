"""The covariance that the two regressions' shared error can fake, measured from their learning curve.

Shared error shrinks as the regressions get more rows, and real dependence does not. The search's own terms cannot
show an error that they never learn, so each side gets a Gaussian process on those terms and the mixture's kernels.
With P the inverse of its covariance and t its target, the residuals' covariance is

    c = (Pₓ tₓ) · (P_z t_z) / tr(Pₓ P_z).

Halving the rows acts as adding rows / tr P to the noise variance (Patil and Du, 2023), and ∂P = −P² gives the gain d
that c would then make, with no refit. The covariance without any shared error is taken to be c − 2.3 d,
where d is raised by one standard error. Learning curves flatten, so on more rows a clear gain counts up to 12 times.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ci_measures.core.arrays import fixed_generator
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups
from ci_measures.regression.mixture import likelihood
from ci_measures.regression.mixture.kernels import NAMES, Coordinates, Metric, Scaling, own_grams, shared_grams
from ci_measures.residuals.residualize import FeatureFit, Residuals
from ci_measures.system.threads import concurrently

# An error that falls as rows^−β is 1 / (2^β − 1) times what it gains on half of the rows. On a few hundred rows β is
# about a half. On thousands, what is left of a rough function of several columns has a β of 0.05 to 0.2.
_REMAINDER, _SLOWEST_REMAINDER = 2.3, 25.0
_REMAINDER_AT_ROWS = (800, 1500, 4000), (_REMAINDER, 8.0, 12.0)
_CLEAR_GAIN = 2.5  # standard errors; the larger remainders would turn a smaller gain's noise into a loss of power
_BLOCK_ROWS = 1000  # the cost grows with their cube
_FEWEST_ROWS = 100  # independent ones; on fewer, the measurement is noisier than the bias
# Three Newton steps leave the weights that are not called for small. The first two only need to be roughly right.
_ROWS_OF_STEPS = (600, 600, _BLOCK_ROWS)
_PROBES = 48  # random vectors, which give a trace of 1,000 terms to a fraction of a percent
_LEAST_SLACK = 1e-4  # of 1 − leverage, so that single precision can invert the covariance
_SHOWN_SHARE = 0.05  # a smaller charge hardly moves a p-value


class Bias(NamedTuple):
    covariance: float = 0.0  # in the units of the whitened residuals
    share: float = 0.0  # of their covariance
    largest_share: float = 0.0  # the same if the learning curve is as slow as any that has been seen

    def describe(self) -> tuple[str, ...]:
        text = f"{min(self.share, 1):.0%} of the residuals' covariance was put down to the regressions' shared error"
        return (text,) if self.share >= _SHOWN_SHARE else ()


class _Curve(NamedTuple):
    """The learning curve at one block of rows, over the two noises' deviations."""

    correlation: float  # c
    gain: float  # d
    standard_error: float  # of d


class _Process(NamedTuple):
    """One side's Gaussian process on one block of rows."""

    metric: Metric
    weights: np.ndarray
    precision: np.ndarray
    duals: np.ndarray


def _given_other_rows(root: np.ndarray) -> np.ndarray:
    """Return (I − root · rootᵀ)⁻¹, which is a block's covariance under the search's kernel, given all other rows."""
    inner = likelihood.inverse((1 + _LEAST_SLACK) * np.eye(root.shape[1], dtype=np.float32) - root.T @ root)
    return root @ inner @ root.T + np.eye(len(root), dtype=np.float32)


def _weights(grams: np.ndarray, noise: np.ndarray, targets: np.ndarray) -> np.ndarray:
    weights = np.full(len(grams), likelihood.FIRST_WEIGHT, np.float32)
    for rows in (min(count, len(targets)) for count in _ROWS_OF_STEPS):
        some = np.ascontiguousarray(grams[:, :rows, :rows])
        precision = likelihood.precision(some, weights, noise[:rows, :rows])
        weights = likelihood.newton_step(some, weights, precision, targets[:rows], rows)
    return weights


def _processes(fits: list[FeatureFit], block: Coordinates, earlier: Sequence[_Process]) -> list[_Process]:
    """Return each side's process on a block. The metric and the weights are learned only if there is no earlier one."""
    shared = shared_grams(block, block)
    if earlier:
        metrics = [process.metric for process in earlier]
    else:
        additive = likelihood.inverse(shared[NAMES.index("rough")] + np.eye(len(shared[0]), dtype=np.float32))
        metrics = [likelihood.by_relevance(block, additive @ (fit.targets - fit.targets.mean())) for fit in fits]

    def process(side: int) -> _Process:
        grams, noise = np.stack(shared + own_grams(block, block, metrics[side])), _given_other_rows(fits[side].root)
        targets = noise @ fits[side].residuals
        weights = earlier[side].weights if earlier else _weights(grams, noise, targets)
        precision = likelihood.precision(grams, weights, noise)
        return _Process(metrics[side], weights, precision, precision @ targets)

    return list(concurrently(process, range(len(fits))))


def _curve(x: _Process, z: _Process) -> _Curve:
    """Return the two sides' learning curve. Noise that both sides share passes through the same filters."""
    rows = len(x.duals)
    probes = fixed_generator().choice(np.array([-1, 1], np.float32), (rows, _PROBES))
    of_x, of_z = (np.hstack([side.duals, side.precision @ probes]) for side in (x, z))
    dx, dz = (-rows / np.trace(side.precision) * side.precision @ v for side, v in ((x, of_x), (z, of_z)))
    products, slopes = (of_x * of_z).sum(axis=0, dtype=float), (dx * of_z + of_x * dz).sum(axis=0, dtype=float)
    trace = products[1:].mean()
    gains = (slopes - products * slopes[1:].mean() / trace) / trace
    deviations = np.prod([np.linalg.norm(side.duals) / np.linalg.norm(side.precision) for side in (x, z)]) + 1e-30
    # A probe is one noise on both sides, so its gain has twice the variance that independent noises give.
    return _Curve(products[0] / trace / deviations, gains[0] / deviations, gains[1:].std() / np.sqrt(2))


def _blocks(x: Residuals, z: Residuals, rows: int, groups: Groups | None) -> list[np.ndarray]:
    """Return blocks of the rows that both sides kept, with one row to a unit, which a process would memorise."""
    kept = fixed_generator().permutation(np.intersect1d(x.feature_fit.rows, z.feature_fit.rows))
    kept = kept[kept < rows]
    if groups is not None:
        kept = kept[np.sort(np.unique(groups.codes[kept], return_index=True)[1])]
    count = max(len(kept) // _BLOCK_ROWS, 1) if len(kept) >= _FEWEST_ROWS else 0
    return [kept[start * _BLOCK_ROWS :][:_BLOCK_ROWS] for start in range(count)]


def _most_correlated(x: Residuals, z: Residuals, kinds: tuple[str, str], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each side's combination of those kinds of feature, such that the two have the largest covariance."""
    of_x, of_z = (np.eye(side.values.shape[1])[:, side.columns(kind)] for side, kind in zip((x, z), kinds, strict=True))
    left, _, right = np.linalg.svd(of_x.T @ (x.values[:rows].T @ z.values[:rows]) @ of_z, full_matrices=False)
    return of_x @ left[:, 0], of_z @ right[0]


def bias(x: Residuals, z: Residuals, kinds: tuple[str, str], covariates: Covariates, groups: Groups | None) -> Bias:
    """Return the bias along the two sides' most correlated features of those kinds."""
    n = len(covariates)
    if not (blocks := _blocks(x, z, n, groups)):
        return Bias()
    left, right = _most_correlated(x, z, kinds, n)
    r, s = x.values[:n] @ left, z.values[:n] @ right
    y = covariates.values[np.concatenate(blocks), : covariates.columns].astype(np.float32)
    scaling, observed, curves, processes = Scaling.fit(y, covariates.categorical), [], [], list[_Process]()
    for rows, given in zip(blocks, np.split(y, len(blocks)), strict=True):
        fits = [x.feature_fit.on(rows, left), z.feature_fit.on(rows, right)]
        processes = _processes(fits, scaling(given), processes)
        observed.append(r[rows] @ s[rows] / (np.linalg.norm(r[rows]) * np.linalg.norm(s[rows]) + 1e-300))
        curves.append(_curve(*processes))
    curve = _Curve(*np.mean(curves, axis=0))
    excess = np.mean(observed) - curve.correlation + _REMAINDER * (curve.gain + curve.standard_error)
    # The measurement is about as noisy as a correlation, and a good regression should not pay for that noise.
    excess -= len(y) ** -0.5
    clear_gain = max(curve.gain - _CLEAR_GAIN * curve.standard_error / len(blocks) ** 0.5, 0)
    units = n if groups is None else len(groups.sizes)
    remainder = np.interp(units, *_REMAINDER_AT_ROWS)
    charged, largest = (
        float(max(excess + (factor - _REMAINDER) * clear_gain, 0) * r.std() * s.std())
        for factor in (remainder, _SLOWEST_REMAINDER)
    )
    covariance = r @ s / n + 1e-300
    return Bias(charged, charged / covariance, largest / covariance)
