"""Synthetic distributions ("laws") for studies of a test's Type I error and power.

Each maps (rng, n, dependent) to (x, z, y), and X is independent of Z given Y exactly when `dependent` is False.
"""

from collections.abc import Callable

import numpy as np

Sample = tuple[np.ndarray, np.ndarray, np.ndarray]
Law = Callable[[np.random.Generator, int, bool], Sample]
_Mean = Callable[[np.ndarray], np.ndarray]


def talk(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    """Draw X and Z that are uncorrelated, but dependent with and without Y."""
    y, shared, own, other = rng.normal(size=(4, n, 1))
    return (y + shared) ** 2, y + (shared if dependent else other) + own, y


def _noise_pair(rng: np.random.Generator, n: int, dependent: bool) -> tuple[np.ndarray, np.ndarray]:
    first, second = rng.normal(size=(2, n, 2))
    if dependent:
        second[:, 0] = first[:, 0]
    return first, second


def circle(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    angle = rng.uniform(0, 2 * np.pi, n)
    y = np.column_stack([np.cos(angle), np.sin(angle)])
    first, second = _noise_pair(rng, n, dependent)
    return y + 0.05 * first, y + 0.05 * second, y


def squared(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=(n, 2)) / np.sqrt(2)
    first, second = _noise_pair(rng, n, dependent)
    return (y + 0.1 / np.sqrt(2) * first) ** 2, y + 0.1 / np.sqrt(2) * second, y


def _correlated(
    rng: np.random.Generator, n: int, dependent: bool, rho: float | np.ndarray = 0.25
) -> tuple[np.ndarray, np.ndarray]:
    first, second = rng.normal(size=(2, n))
    return first, rho * first + np.sqrt(1 - rho**2) * second if dependent else second


def _mechanism(
    columns: int, rho: float, x: Callable[..., np.ndarray], z: Callable[..., np.ndarray] | None = None
) -> Law:
    """Return a law whose X and Z are functions of a standard normal Y, and of noises with correlation `rho`."""

    def law(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
        y = rng.normal(size=(n, columns))
        first, second = _correlated(rng, n, dependent, rho)
        return x(y.T, first), (z or x)(y.T, second), y

    return law


def _means(columns: int, x_mean: _Mean, z_mean: _Mean | None = None, noise: float = 0.5) -> Law:
    """Return a law with additive noise. By default X and Z share one mean, which most inflates the Type I error."""
    return _mechanism(columns, 0.25, lambda y, e: x_mean(y) + noise * e, lambda y, e: (z_mean or x_mean)(y) + noise * e)


def _lognormal(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=(n, 2))
    first, second = _correlated(rng, n, dependent)
    return (np.exp(y[:, 0] + 0.5 * y[:, 1] + 0.5 * first), np.exp(y[:, 0] - 0.3 * y[:, 1] + 0.5 * second), np.exp(y))


def _rare_events(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=n)
    first, second = _correlated(rng, n, dependent, 0.7)
    return first + 0.3 * y > 1.9, second + 0.3 * y > 1.9, y


def _zero_inflated(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=(n, 2))
    first, second = _correlated(rng, n, dependent, 0.35)
    return np.maximum(y[:, 0] + 0.5 * first, 0), np.maximum(y.sum(axis=1) + 0.5 * second, 0), y


def _slopes_by_category(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    level, number = rng.integers(0, 5, n), rng.normal(size=n)
    first, second = _correlated(rng, n, dependent)
    mean = np.array([1.0, -1, 0, 2, -0.5])[level] * number + level % 2
    y = np.column_stack([np.array(list("abcde"), object)[level], number])
    return mean + 0.5 * first, mean + 0.5 * second, y


def _shared_spread(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=(n, 4))
    first, second = _correlated(rng, n, dependent, 0.35)
    deviation = np.exp(0.5 * (y[:, 0] - y[:, 1]))
    return y[:, 2] + deviation * first, y[:, 2] + deviation * second, y


def repeated_units(rng: np.random.Generator, n: int, dependent: bool, size: int = 8) -> tuple[np.ndarray, ...]:
    """Draw (x, z, y, unit). Y and Z belong to the unit, and X has the unit's noise and its own."""
    unit = np.arange(n) // size
    y = rng.normal(size=unit[-1] + 1)
    first, second = _correlated(rng, len(y), dependent, 0.5)
    return (np.sin(2 * y) + first)[unit] + 0.5 * rng.normal(size=n), (y + second)[unit], y[unit], unit


def _faint_square(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y, own = rng.normal(size=(2, n))
    first, second = _correlated(rng, n, dependent, 0.35)
    return (y + first) ** 2, y + second + own, y


def _faint_circle(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    x, z, y = circle(rng, n, False)
    x[:, 0], z[:, 0] = (y[:, 0] + 0.05 * noise for noise in _correlated(rng, n, dependent, 0.2))
    return x, z, y


def _changing_sign(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=n)
    first, second = _correlated(rng, n, dependent, 0.4 * np.sin(3 * y))
    return np.cos(y) + first / 10, np.exp(y) + second / 10, y


def _common_volatility(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y = rng.normal(size=n)
    x, z = y + np.exp(0.6 * np.array(_correlated(rng, n, dependent, 0.7))) * rng.normal(size=(2, n))
    return x, z, y


def _student(degrees: int, leak: float) -> Law:
    def law(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
        y, first, second = rng.standard_t(degrees, (3, n))
        return y + first, y + second + leak * dependent * first, y

    return law


def _logistic(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    y, noise = rng.normal(size=(2, n))
    z = 1.0 * (rng.logistic(size=n) < 2 * y)
    return y * (y + 1) + noise + 0.45 * dependent * z, z, y


def _poisson(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
    level, number = rng.integers(4, size=n), rng.normal(size=n)
    log_rate = np.choose(level, [0, 1, -0.5, 0.6]) + 0.4 * number
    x, z = rng.poisson(np.exp(log_rate + 0.4 * np.array(_correlated(rng, n, dependent, 0.8))))
    return x, z, np.column_stack([level, number])


# The twelve laws of the calibration table: ordinary data, with dependence that is faint at 400 rows.
CALIBRATION: dict[str, Law] = {
    "faint_square": _faint_square,
    "faint_circle": _faint_circle,
    "one_index": _mechanism(
        5, 0.2, lambda y, e: np.tanh(0.4 * y.sum(axis=0) + e / 2), lambda y, e: (0.4 * y.sum(axis=0) + e / 2) ** 3
    ),
    "idle_columns": _mechanism(10, 0.2, lambda y, e: np.cos(2 * y[0]) + e / 2, lambda y, e: abs(y[0]) + e / 2),
    "uneven_noise": _mechanism(1, 0.2, lambda y, e: (0.2 + abs(y[0])) * e),
    "tiny_noise": _mechanism(1, 0.2, lambda y, e: y[0] + e / 100),
    "wave": _mechanism(1, 0.2, lambda y, e: np.sin(6 * y[0]) + 0.3 * e),
    "changing_sign": _changing_sign,
    "common_volatility": _common_volatility,
    "student_t2": _student(2, 0.15),
    "logistic": _logistic,
    "poisson": _poisson,
}

# Further laws whose means a good regression can learn.
ORDINARY: dict[str, Law] = {
    "additive": _means(
        5,
        lambda y: np.sin(2 * y[0]) + y[1] ** 2 + abs(y[2]),
        lambda y: np.cos(2 * y[1]) + y[0] ** 3 / 3 + abs(y[2]) + y[3],
    ),
    "additive_10": _means(10, lambda y: np.cos(1.5 * y).sum(axis=0) / 2),
    "product": _means(4, lambda y: y[0] * y[1] + y[2], lambda y: y[0] * y[1] - np.tanh(y[3])),
    "two_indices": _means(
        6,
        lambda y: np.sin(y[0] + y[1] + y[2]) + (y[3] - y[4]) ** 2 / 2,
        lambda y: np.tanh(y[0] + y[1] + y[2]) + abs(y[3] - y[4]),
    ),
    "even_index": _means(8, lambda y: np.cos(y.sum(axis=0) / 2), noise=0.3),
    "radial": _means(3, lambda y: 3 * np.exp(-(y**2).sum(axis=0) / 2), noise=0.3),
    "linear_20": _means(20, lambda y: y.sum(axis=0) / 3, lambda y: y[:10].sum(axis=0) / 2),
    "tight_curve": _means(1, lambda y: np.exp(y[0]), lambda y: y[0] ** 3, noise=0.01),
    "step": _means(1, lambda y: np.sign(y[0] - 0.3), noise=0.3),
    "lognormal": _lognormal,
    "rare_events": _rare_events,
    "zero_inflated": _zero_inflated,
    "slopes_by_category": _slopes_by_category,
    "shared_spread": _shared_spread,
    "cauchy": _student(1, 0.3),
}

# Laws built to defeat the regression, where the test should warn if it cannot hold its level.
HOSTILE: dict[str, Law] = {
    "fast_wave": _means(1, lambda y: np.sin(40 * y[0]), noise=0.3),
    "chirp": _means(1, lambda y: np.sin(8 * y[0] ** 2), noise=0.3),
    "sawtooth": _means(1, lambda y: 3 * y[0] % 1, noise=0.05),
    "checkerboard": _means(2, lambda y: np.sign(np.sin(4 * y[0]) * np.sin(4 * y[1])), noise=0.3),
    "ripples": _means(3, lambda y: np.sin(3 * y[0] * y[1] + 2 * y[2]), noise=0.3),
    "parity": _means(6, lambda y: np.sign(y[:4].prod(axis=0))),
    "shells": _means(10, lambda y: np.cos((y**2).sum(axis=0))),
    "trend_and_product": _means(8, lambda y: 2 * y[0] + y[1] * y[2] * y[3]),
    "largest": _means(8, lambda y: 2 * y.max(axis=0)),
    "tree": _means(6, lambda y: np.where(y[0] > 0, np.where(y[1] > 0.3, 2, y[2] > 0), np.where(y[3] > -0.5, -1, y[4]))),
    "network": _means(8, lambda y: np.tanh(np.random.default_rng(1).normal(size=(6, 8)) @ y / 1.5).sum(axis=0) / 1.5),
}


def _two_layers(y: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(1)
    for units in (16, 8):
        y = np.tanh(1.5 * rng.normal(size=(units, len(y))) @ y / np.sqrt(len(y)))
    return 2 * rng.normal(size=len(y)) @ y / np.sqrt(len(y))


def _by_nearest(count: int) -> _Mean:
    """Return a mean with one effect for the rows that are nearest to each of so many centres."""

    def mean(y: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(1)
        centres = rng.normal(size=(count, len(y), 1))
        return rng.normal(size=count)[((y - centres) ** 2).sum(axis=1).argmin(axis=0)]

    return mean


def _many_boxes(y: np.ndarray) -> np.ndarray:
    """Return a sum of 200 boxes in three columns each, which is as rough as overfitted boosted trees."""
    rng = np.random.default_rng(1)
    columns, signs = rng.integers(len(y), size=(200, 3)), rng.choice([-1, 1], (200, 3, 1))
    return rng.normal(0, 0.2, 200) @ (signs * y[columns] > rng.normal(size=signs.shape)).all(axis=1)


# Means of several columns that are learned so slowly that the shared error stays large on thousands of rows.
ROUGH: dict[str, Law] = {
    "range": _means(6, lambda y: 1.5 * np.ptp(y, axis=0)),
    "median": _means(7, lambda y: 3 * np.median(y, axis=0)),
    "two_layers": _means(12, _two_layers),
    "districts": _means(2, _by_nearest(40)),
    "clusters": _means(4, _by_nearest(10)),
    "either_score": _means(6, lambda y: 2.0 * (y.reshape(2, 3, -1).sum(axis=1) > 0.8).any(axis=0)),
    "many_boxes": _means(8, _many_boxes),
}

PUBLISHED: dict[str, Law] = {"talk": talk, "circle": circle, "squared": squared}


def _he(columns: int, places: tuple[int, int, int], frequency: float) -> Law:
    """Return a law of He et al., arXiv:2512.14000. `places` index Y in X's mean, Z's mean and their correlation."""

    def law(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
        y = rng.normal(size=(n, columns))
        of_x, of_z, of_both = y.T[list(places)]
        first, second = _correlated(rng, n, dependent, np.sin(frequency * of_both))
        return np.cos(of_x) + first / 10, np.exp(of_z) + second / 10, y

    return law


HE: dict[str, Law] = {
    "he_1": _he(1, (0, 0, 0), 3),
    "he_3_shared": _he(3, (0, 0, 0), 2),
    "he_3_separate": _he(3, (0, 1, 2), 2),
}


def _embedding(columns: int) -> Law:
    """Return a law whose Y has variances that fall as 1 / rank. X and Z follow one curve along a dense direction."""

    def law(rng: np.random.Generator, n: int, dependent: bool) -> Sample:
        mixing = np.linalg.qr(rng.normal(size=(columns, columns)))[0] / np.sqrt(np.arange(1, columns + 1))[:, None]
        y = rng.normal(size=(n, columns)) @ mixing
        index = y @ rng.normal(size=columns)
        x, z = np.tanh(index / index.std()) + 0.5 * np.array(_correlated(rng, n, dependent))
        return x, z, y

    return law


WIDE: dict[str, Law] = {f"embedding_{columns}": _embedding(columns) for columns in (100, 384)}
