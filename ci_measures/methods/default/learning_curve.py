"""The covariance that the two regressions' shared error can fake, measured from their learning curve.

Shared error shrinks as the regressions get more rows, and real dependence does not. The search's own terms cannot
show an error that they never learn, so each side gets a Gaussian process on those terms and the mixture's kernels.
With P the inverse of its covariance and t its target, the residuals' covariance is

    c = (Pₓ tₓ) · (P_z t_z) / tr(Pₓ P_z).

Halving the rows acts as adding rows / tr P to the noise variance (Patil and Du, 2023), and ∂P = −P² gives the gain d
that c would then make, with no refit. The covariance without any shared error is taken to be c − 2.3 d,
where d is raised by one standard error.
"""

from typing import NamedTuple

import numpy as np

from ci_measures._arrays import fixed_generator
from ci_measures._threads import concurrently
from ci_measures.methods.default.residuals import Residuals
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups
from ci_measures.regression.mixture import likelihood
from ci_measures.regression.mixture.kernels import NAMES, Scaling, own_grams, shared_grams

# An error that falls as rows^−β is 1 / (2^β − 1) times what it gains on half of the rows. This is for β near a half.
_REMAINDER = 2.3
_BLOCK_ROWS = 1000  # the cost grows with their cube
_FEWEST_ROWS = 100  # independent ones; on fewer, the measurement is noisier than the bias
_STEPS = 3  # of Newton's method. Weights that the rows do not call for are then small, and add little noise
_PROBES = 48  # random vectors, which give a trace of 1,000 terms to a fraction of a percent
_LEAST_SLACK = 1e-4  # of 1 − leverage, so that single precision can invert the covariance
_SHOWN_SHARE = 0.05  # a smaller charge hardly moves a p-value
_TYPICAL_NOISE = 0.6745  # the median size of a standard normal variable


class Bias(NamedTuple):
    covariance: float = 0.0  # in the units of the whitened residuals
    share: float = 0.0  # of their covariance

    def describe(self) -> tuple[str, ...]:
        text = f"{min(self.share, 1):.0%} of the residuals' covariance was put down to the regressions' shared error"
        return (text,) if self.share >= _SHOWN_SHARE else ()


class _Process(NamedTuple):
    """One side's Gaussian process on one block of rows."""

    precision: np.ndarray
    duals: np.ndarray


def _given_other_rows(root: np.ndarray) -> np.ndarray:
    """Return (I − root · rootᵀ)⁻¹, which is a block's covariance under the search's kernel, given all other rows."""
    return likelihood.inverse((1 + _LEAST_SLACK) * np.eye(len(root), dtype=np.float32) - root @ root.T)


def _processes(sides: list[tuple[Residuals, np.ndarray]], covariates: Covariates, rows: np.ndarray) -> list[_Process]:
    """Each side comes with the direction in its location features that is regressed."""
    y = covariates.values[rows, : covariates.columns].astype(np.float32)
    coordinates = Scaling.fit(y, covariates.categorical)(y)
    shared = shared_grams(coordinates, coordinates)
    additive = likelihood.inverse(shared[NAMES.index("rough")] + np.eye(len(rows), dtype=np.float32))

    def process(side: tuple[Residuals, np.ndarray]) -> _Process:
        fit, direction = side[0].location_fit.on(rows), side[1].astype(np.float32)[:, None]
        centred = (fit.targets - fit.targets.mean(axis=0)) @ direction
        metric = likelihood.by_relevance(coordinates, additive @ centred)
        grams, noise = np.stack(shared + own_grams(coordinates, coordinates, metric)), _given_other_rows(fit.root)
        targets, weights = noise @ (fit.residuals @ direction), np.full(len(grams), likelihood.FIRST_WEIGHT, np.float32)
        for _ in range(_STEPS):
            precision = likelihood.precision(grams, weights, noise)
            weights = likelihood.newton_step(grams, weights, precision, targets, len(rows))
        precision = likelihood.precision(grams, weights, noise)
        return _Process(precision, precision @ targets)

    return list(concurrently(process, sides))


def _extrapolated_correlation(x: _Process, z: _Process) -> float:
    """Return c − 2.3 d over the two noises' deviations. Noise that both sides share passes through the same filters."""
    rows = len(x.duals)
    probes = fixed_generator().choice(np.array([-1, 1], np.float32), (rows, _PROBES))
    of_x, of_z = (np.hstack([side.duals, side.precision @ probes]) for side in (x, z))
    dx, dz = (-rows / np.trace(side.precision) * side.precision @ v for side, v in ((x, of_x), (z, of_z)))
    products, slopes = (of_x * of_z).sum(axis=0, dtype=float), (dx * of_z + of_x * dz).sum(axis=0, dtype=float)
    trace = products[1:].mean()
    gains = (slopes - products * slopes[1:].mean() / trace) / trace
    # A probe is one noise on both sides, so its gain has twice the variance that independent noises give.
    deviations = np.prod([np.linalg.norm(side.duals) / np.linalg.norm(side.precision) for side in (x, z)]) + 1e-30
    gain = gains[0] / deviations + gains[1:].std() / np.sqrt(2)
    return float(products[0] / trace / deviations - _REMAINDER * gain)


def _blocks(x: Residuals, z: Residuals, rows: int, groups: Groups | None) -> list[np.ndarray]:
    """Return blocks of the rows that both sides kept, with one row to a unit, which a process would memorise."""
    kept = fixed_generator().permutation(np.intersect1d(x.location_fit.rows, z.location_fit.rows))
    kept = kept[kept < rows]
    if groups is not None:
        kept = kept[np.sort(np.unique(groups.codes[kept], return_index=True)[1])]
    count = max(len(kept) // _BLOCK_ROWS, 1) if len(kept) >= _FEWEST_ROWS else 0
    return [kept[start * _BLOCK_ROWS :][:_BLOCK_ROWS] for start in range(count)]


def bias(x: Residuals, z: Residuals, covariates: Covariates, groups: Groups | None) -> Bias:
    """Return the bias along the two sides' most correlated location features."""
    n = len(covariates)
    if not (blocks := _blocks(x, z, n, groups)):
        return Bias()
    left, sizes, right = np.linalg.svd(x.values[:n, : x.location].T @ z.values[:n, : z.location] / n, False)
    r, s = x.values[:n, : x.location] @ left[:, 0], z.values[:n, : z.location] @ right[0]
    sides, excesses = [(x, left[:, 0]), (z, right[0])], []
    for rows in blocks:
        observed = r[rows] @ s[rows] / (np.linalg.norm(r[rows]) * np.linalg.norm(s[rows]) + 1e-300)
        excesses.append(observed - _extrapolated_correlation(*_processes(sides, covariates, rows)))
    # A bias adds in squares to the noise of a correlation, so one that is small beside that noise costs almost nothing.
    noise = _TYPICAL_NOISE / np.sqrt(sum(map(len, blocks)))
    covariance = float((np.hypot(max(np.mean(excesses), 0), noise) - noise) * r.std() * s.std())
    return Bias(covariance, covariance / (sizes[0] + 1e-300))
