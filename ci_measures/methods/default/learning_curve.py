"""The covariance that the two regressions' shared error can fake, measured from their learning curve.

Shared error shrinks as the regressions get more rows, and real dependence does not. The search's own terms cannot
show an error that they never learn, so each side gets a Gaussian process on those terms and the mixture's kernels.
With P the inverse of its covariance and t its target, the residuals' covariance is

    c = (Pₓ tₓ) · (P_z t_z) / tr(Pₓ P_z).

Halving the rows acts as adding rows / tr P to the noise variance (Patil and Du, 2023), and ∂P = −P² gives the gain d
that c would then make, with no refit. The covariance without any shared error is taken to be c − 2.2 d. Learning curves
flatten, so on more rows a clear gain counts up to 12 times.

The curve of a jump or a narrow peak is slow too, but its error lies in few rows. So within the limit that the slowest
curve sets, the correlation that is absent from the well-fitted rows is charged.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ci_measures.core.arrays import fixed_generator
from ci_measures.core.scales import standardize
from ci_measures.methods.default.pair import correlation
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.groups import Groups
from ci_measures.regression.mixture import likelihood
from ci_measures.regression.mixture.kernels import NAMES, Coordinates, Metric, Scaling, own_grams, shared_grams
from ci_measures.residuals.residualize import FeatureFit
from ci_measures.system.threads import concurrently

# An error that falls as rows^−β is 1 / (2^β − 1) times what it gains on half of the rows. On a few hundred rows β is
# about a half. On thousands, what is left of a rough function of several columns has a β of 0.1 to 0.3.
_REMAINDER, _SLOWEST_REMAINDER = 2.2, 16.0
_REMAINDER_AT_ROWS = (800, 1500, 4000), (_REMAINDER, 6.5, 12.0)
_CLEAR_GAIN = 2.5  # standard errors; the larger remainders would turn a smaller gain's noise into a loss of power
_LOCAL_RATIO = 2.0  # the rows beside a jump or a peak hold half or more of the error that it leaves
_QUIETEST = 0.25  # of the rows, which count alike, so that a few with almost no noise cannot decide
_BLOCK_ROWS, _MOST_BLOCKS = 1000, 3  # the cost of a block grows with the cube of its rows
_FEWEST_ROWS = 40  # on fewer, the measurement's own noise hides half of all strong dependences
_FEWEST_UNITS = 100  # one row from each of fewer says too little of a fit on all their rows
# Four Newton steps leave the weights that are not called for small. The first three only need to be roughly right.
_ROWS_OF_STEPS = (400, 600, 600, _BLOCK_ROWS)
_PROBES = 48  # random vectors, which give a trace of 1,000 terms to a fraction of a percent
_NO_NOISE = 0.005  # deviations. Many such rows, as of zeros, make a process take the others' noise for signal
_LARGEST_WEIGHT = 50  # in units of the noise, which has to stay above the kernels' round-off in single precision
_LEAST_SLACK = 1e-4  # of 1 − leverage, so that single precision can invert the covariance


class Excess(NamedTuple):
    """The correlation that is put down to shared error."""

    charged: float
    largest: float  # the same if the curve is as slow as any that has been seen
    local: float  # as the well-fitted rows show it
    is_falling: bool  # whether more rows would lower the correlation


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
    duals: np.ndarray  # P t, and then the same for each probe


def _under_search(fit: FeatureFit, block: np.ndarray, unknown: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
    """Return a block's covariance under the search's kernel, and its targets less their mean.

    Both are given the targets of all rows but the `unknown` ones, which include the block.
    """
    root, residuals = fit.smoother.root, fit.smoother.residuals(fit.targets)
    parts = root[block], *(root[unknown].T @ values[unknown] for values in (root, residuals))
    own, gram, projected = (part.astype(np.float32) for part in parts)
    weighted = own @ likelihood.inverse((1 + _LEAST_SLACK) * np.eye(len(gram), dtype=np.float32) - gram)
    covariance = weighted @ own.T + np.eye(len(own), dtype=np.float32)
    return covariance, residuals[block].astype(np.float32) + weighted @ projected


def _weights(grams: np.ndarray, noise: np.ndarray, targets: np.ndarray) -> np.ndarray:
    weights = np.full(len(grams), likelihood.FIRST_WEIGHT, np.float32)
    for rows in (min(count, len(targets)) for count in _ROWS_OF_STEPS):
        some = np.ascontiguousarray(grams[:, :rows, :rows])
        precision = likelihood.precision(some, weights, noise[:rows, :rows])
        weights = likelihood.newton_step(some, weights, precision, targets[:rows, :1], rows).clip(max=_LARGEST_WEIGHT)
    return weights


def _with_probes(fits: Sequence[FeatureFit]) -> list[FeatureFit]:
    """Return the fits with further targets of pure noise, which both sides share as they would a real dependence."""
    rows = np.union1d(fits[0].rows, fits[1].rows)
    probes = fixed_generator().choice(np.array([-1, 1], np.int8), (len(rows), _PROBES))
    return [fit._replace(targets=np.hstack([fit.targets, probes[np.searchsorted(rows, fit.rows)]])) for fit in fits]


def _processes(
    fits: Sequence[FeatureFit], rows: np.ndarray, block: Coordinates, earlier: Sequence[_Process]
) -> list[_Process]:
    """Return each side's process on a block. The metric and the weights are learned only if there is no earlier one."""
    shared, places = shared_grams(block, block), [np.searchsorted(fit.rows, rows) for fit in fits]
    if earlier:
        metrics = [process.metric for process in earlier]
    else:
        additive = likelihood.inverse(shared[NAMES.index("rough")] + np.eye(len(rows), dtype=np.float32))
        firsts = (fit.targets[own, :1].astype(np.float32) for fit, own in zip(fits, places, strict=True))
        metrics = [likelihood.by_relevance(block, additive @ (first - first.mean())) for first in firsts]

    def process(side: int) -> _Process:
        grams, fit, own = np.stack(shared + own_grams(block, block, metrics[side])), fits[side], places[side]
        noise, targets = alone = _under_search(fit, own, own)
        if not earlier and len(own) < len(fit.rows):
            # Given the other rows, the kernels' smooth parts would seem absent, and their weights would fall to 0.
            alone = _under_search(fit, own, slice(None))
        weights = earlier[side].weights if earlier else _weights(grams, *alone)
        precision = likelihood.precision(grams, weights, noise)
        return _Process(metrics[side], weights, precision, precision @ targets)

    return list(concurrently(process, range(len(fits))))


def _nearby(links: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each row, the mean of the other rows' values, weighted by the links. Those are overwritten."""
    np.fill_diagonal(links, 0)
    return (links @ values.astype(np.float32) + 1e-30) / (links.sum(axis=1) + 1e-30)


def _noise_level(side: _Process) -> np.ndarray:
    """Return the deviation of the noise around each row, over that of all rows."""
    links = side.precision**2
    squares = side.duals[:, 0] ** 2 / links.sum(axis=1)
    return np.sqrt(_nearby(links, squares / (squares.mean() + 1e-30)))


def _probe_sizes(x: _Process, z: _Process) -> np.ndarray:
    """Return how strong a real dependence would be in each row. It is weak where Y nearly fixes one side.

    Shared error makes both sides look noisy in the same rows, so only the ratio of their noise levels is followed.
    """
    uneven, even = sorted(map(_noise_level, (x, z)), key=np.mean)
    sizes = (uneven / even).clip(max=1)
    return sizes / np.sqrt((sizes**2).mean())


def _curve(x: _Process, z: _Process, probes: np.ndarray) -> _Curve:
    """Return the two sides' learning curve. The `probes`, at the block's rows, passed through the same filters."""
    rows, resized = len(probes), np.pad((_probe_sizes(x, z)[:, None] - 1) * probes, ((0, 0), (1, 0)))
    of_x, of_z = (side.duals + side.precision @ resized.astype(np.float32) for side in (x, z))
    dx, dz = (-rows / np.trace(side.precision) * side.precision @ v for side, v in ((x, of_x), (z, of_z)))
    products, slopes = (of_x * of_z).sum(axis=0, dtype=float), (dx * of_z + of_x * dz).sum(axis=0, dtype=float)
    trace = products[1:].mean()
    gains = (slopes - products * slopes[1:].mean() / trace) / trace
    deviations = np.prod([np.sqrt((v[:, 0] ** 2).mean() / (v[:, 1:] ** 2).mean()) for v in (of_x, of_z)]) + 1e-30
    # A probe is one noise on both sides, so its gain has twice the variance that independent noises give.
    return _Curve(products[0] / trace / deviations, gains[0] / deviations, gains[1:].std() / np.sqrt(2))


def _quietness(processes: Sequence[_Process]) -> np.ndarray:
    """Return, for each row, one over the mean squared error at the other rows that its prediction rests on."""
    errors = standardize(np.column_stack([side.duals[:, 0] / side.precision.diagonal() for side in processes]))
    links = np.add(*((side.precision / np.trace(side.precision)) ** 2 for side in processes))
    nearby = _nearby(links, errors.sum(axis=1) ** 2)
    return 1 / np.maximum(nearby, np.quantile(nearby, _QUIETEST))


def _blocks(fits: Sequence[FeatureFit], has_noise: np.ndarray, groups: Groups | None) -> list[np.ndarray]:
    """Return blocks of the noisy rows that both sides kept, with one row to a unit, which a process would memorise."""
    kept = fixed_generator().permutation(np.intersect1d(fits[0].rows, fits[1].rows))
    kept = kept[np.isin(kept, np.flatnonzero(has_noise))]
    if groups is not None:
        kept = kept[np.sort(np.unique(groups.codes[kept], return_index=True)[1])]
    fewest = _FEWEST_ROWS if groups is None else _FEWEST_UNITS
    count = np.clip(len(kept) // _BLOCK_ROWS, 1, _MOST_BLOCKS) if len(kept) >= fewest else 0
    return [kept[start * _BLOCK_ROWS :][:_BLOCK_ROWS] for start in range(count)]


def excess(
    fits: Sequence[FeatureFit], r: np.ndarray, s: np.ndarray, covariates: Covariates, groups: Groups | None
) -> Excess:
    """Return the excess in the correlation of the residuals `r` and `s`, whose regressions are `fits`."""
    has_noise = np.hypot(r / r.std(), s / s.std()) > _NO_NOISE
    if not (blocks := _blocks(fits, has_noise, groups)):
        return Excess(0.0, 0.0, 0.0, False)
    fits = _with_probes(fits)
    y = covariates.values[np.concatenate(blocks), : covariates.columns].astype(np.float32)
    scaling, observed, curves, processes = Scaling.fit(y, covariates.categorical), [], [], list[_Process]()
    for rows, given in zip(blocks, np.split(y, len(blocks)), strict=True):
        x, z = processes = _processes(fits, rows, scaling(given), processes)
        observed.append([correlation(scale * r[rows], scale * s[rows]) for scale in (1, _quietness(processes))])
        curves.append(_curve(x, z, fits[0].targets[np.searchsorted(fits[0].rows, rows), 1:]))
    curve, (overall, in_quiet_rows) = _Curve(*np.mean(curves, axis=0)), np.mean(observed, axis=0)
    usual = overall - curve.correlation + _REMAINDER * curve.gain
    # The measurement is about as noisy as a correlation, and a good regression should not pay for that noise.
    usual -= len(y) ** -0.5
    standard_error = curve.standard_error / len(blocks) ** 0.5
    clear_gain = max(curve.gain - _CLEAR_GAIN * standard_error, 0)
    remainder = np.interp(len(r) if groups is None else len(groups.sizes), *_REMAINDER_AT_ROWS)
    charged, largest = (float(usual + (factor - _REMAINDER) * clear_gain) for factor in (remainder, _SLOWEST_REMAINDER))
    local = min(_LOCAL_RATIO * float(overall - in_quiet_rows), largest)
    return Excess(charged, largest, local, curve.gain > standard_error)
