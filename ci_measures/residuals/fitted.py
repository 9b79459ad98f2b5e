"""The features of Z and of Y in the constraint's C = E[φ(X) ⊗ (ψ(Z) − μ(Y)) ⊗ χ(Y)], fitted once before training.

Each side's features are uncorrelated. The simplest ones have the largest variance, so the constraint removes
the simplest dependence first, and most exactly.
"""

from typing import Any, Self

import numpy as np

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, matmul, namespace
from ci_measures.core.pytree import Module
from ci_measures.core.whitening import Whitening
from ci_measures.features import TOLERANCE, Landmarks, feature_map
from ci_measures.kernels import Gaussian
from ci_measures.regression.fit_rows import FitRows
from ci_measures.residuals.encoding import Encoding, mean_given
from ci_measures.residuals.features import SHAPE_WIDTH, bumps
from ci_measures.residuals.whitening import locations_then_shapes, squashed

_LANDMARKS = 64  # of each kernel: about twice the components that are kept of it
_Y_WIDTH, _Y_WIDTH_POWER = 0.6, 0.75  # wider than √columns, or with many columns a feature would be a bump on one row
_NUMBER_SCALE = 0.3  # gives a number about the variance of a smooth feature or an indicator
# More features would see finer dependence, but each costs multipliers and adds noise. They grow with the columns.
_FEWEST_WEIGHTS, _WEIGHTS_PER_COLUMN = 6, 2
_FEWEST_SHAPES, _SHAPES_PER_COLUMN, _MOST_SHARED_SHAPES = 8, 4, 24
_Z_BOUND, _Y_BOUND = 3.0, 5.0  # in standard deviations, so that no single row can dominate a multiplier
_Z_SHAPE_VARIANCE, _Y_VARIANCE = 0.7, 0.5  # of the leading non-linear feature of Z, and of Y
_HALF_STRENGTH = 0.1  # a component with this share of the leading one's variance keeps about half its weight
_MIN_VARIANCE = 1e-2  # a component with a smaller share of the leading variance is not worth its multipliers
_MIN_BASIS_VARIANCE = 1e-5  # the same for the regression's basis, where only single precision sets the limit
_LEAST_NOISE = 1e-3  # a floor on the deviation of a standardised Z given Y; less is the regression's own error
_MIN_INDICATOR_SCALE = 0.05  # a floor on an indicator's deviation, so that a very rare class is not magnified
_NO_VARIANCE = 1e-6  # a component with less variance than this is round-off
_PADDING = 4  # feature counts are padded to a multiple of this, so that runs on other rows share a compilation


def _whitening(values: np.ndarray, min_variance: float, count: int | None = None) -> Whitening:
    return Whitening.fit(values.T @ values / len(values), min_variance, count, _NO_VARIANCE)


def _softly(moments: np.ndarray, min_variance: float, count: int | None = None, variance: float = 1.0) -> np.ndarray:
    """Return the map to the leading principal components, the strongest of which gets this `variance`."""
    return variance**0.5 * Whitening.fit(moments, min_variance, count, _NO_VARIANCE).softened(_HALF_STRENGTH)


def _landmarks(width: float, rows: np.ndarray) -> Landmarks:
    """Return a Gaussian kernel's Nyström features, padded so that runs on other rows share a compilation."""
    return feature_map(Gaussian(width), rows, TOLERANCE, _LANDMARKS).padded()


def _padded(matrix: np.ndarray, after: int = 0) -> np.ndarray:
    """Return the matrix with columns of zeros, so that `after` plus its width is a multiple of `_PADDING`."""
    width = matrix.shape[1] + after
    return np.pad(matrix, ((0, 0), (0, -width % _PADDING if width else _PADDING)))


def _with_constant(values: Array) -> Array:
    xp = namespace(values)
    return xp.concatenate([xp.ones((len(values), 1), values.dtype), values], axis=1)


def _y_terms(encoding: Encoding, smooth: Landmarks, y: Array) -> Array:
    """Return Gaussian kernel features of Y, its encoding, and its numbers unwarped."""
    encoded = encoding(y)
    return namespace(y).concatenate([smooth(encoded), encoded, encoding.standardized(y)], axis=1)


class YSide(Module):
    """Computes two sets of functions of Y: a basis to regress on, and χ, which lets a dependence vary with Y."""

    encoding: Encoding
    smooth: Landmarks
    centre: Array  # the mean of `_y_terms`
    to_basis: Array  # maps the centred terms to the basis
    to_weights: Array  # maps them to χ
    weight_scales: Array
    basis_rank: Array

    @classmethod
    def fit(cls, y: FitRows, encoding: Encoding, weights: np.ndarray) -> Self:
        """Return both sets, fitted on the rows, whose `weights` are a column with mean 1."""
        encoded, columns, numbers = encoding(y.values), encoding.columns, encoding.numbers
        smooth = _landmarks(_Y_WIDTH * columns**_Y_WIDTH_POWER, encoded)
        terms = _y_terms(encoding, smooth, y.values)
        centre = (weights * terms).mean(axis=0, keepdims=True)
        weighted = np.sqrt(weights) * (terms - centre)
        to_basis = _whitening(weighted, _MIN_BASIS_VARIANCE).matrix

        classes = encoded.shape[1] - numbers
        term_scales = np.repeat([1.0, _NUMBER_SCALE, 1.0, 0.0], [smooth.rank, numbers, classes, numbers])
        count = _FEWEST_WEIGHTS + _WEIGHTS_PER_COLUMN * columns + classes
        whitening = _whitening(weighted * term_scales, _MIN_VARIANCE, count)
        scales = _padded(np.sqrt(_Y_VARIANCE * whitening.strengths(_HALF_STRENGTH))[None], after=1)
        to_weights = _padded(term_scales[:, None] * whitening.matrix, after=1)
        return cls(encoding, smooth, centre, _padded(to_basis, after=1), to_weights, scales, 1.0 + to_basis.shape[1])

    @property
    def basis_size(self) -> int:
        return 1 + self.to_basis.shape[1]

    def __call__(self, y: Array) -> tuple[Array, Array]:
        """Return the basis, which is orthonormal on the fitted rows, and χ. The first column of each is 1."""
        terms = _y_terms(self.encoding, self.smooth, y) - self.centre
        weights = squashed(matmul(terms, self.to_weights), _Y_BOUND) * self.weight_scales
        return _with_constant(matmul(terms, self.to_basis)), _with_constant(weights)


class ZNoise(Module):
    """Computes the standardised residuals of Z's numbers given Y, followed by the indicators of Z's classes."""

    encoding: Encoding
    location: Any  # a fitted regression, or None where Z has classes alone
    scale: Array

    @classmethod
    def fit(cls, z: FitRows, encoding: Encoding, encoded_y: np.ndarray, regressor: Any) -> Self:
        if not encoding.numbers:
            return cls(encoding, None, 1.0)
        numbers = encoding(z.values)[:, : encoding.numbers]
        location = mean_given(regressor, encoded_y, numbers)
        return cls(encoding, location, (numbers - location(encoded_y)).std(axis=0, keepdims=True).clip(_LEAST_NOISE))

    def __call__(self, z: Array, encoded_y: Array) -> Array:
        encoded, numbers = self.encoding(z), self.encoding.numbers
        if self.location is None:
            return encoded
        noise = squashed((encoded[:, :numbers] - self.location(encoded_y)) / self.scale, _Z_BOUND)
        return namespace(z).concatenate([noise, encoded[:, numbers:]], axis=1)


def _z_terms(encoding: Encoding, smooth: Landmarks, noise: Array) -> Array:
    """Return Z's noise, Gaussian kernel features of all its columns, and a bump on each number."""
    each = bumps(noise[:, : encoding.numbers]) / encoding.columns**0.5
    return namespace(noise).concatenate([noise, smooth(noise), each], axis=1)


class ZSide(Module):
    """Computes ψ(Z) − μ(Y): linear and then non-linear features of Z's noise, less their mean given Y."""

    noise: ZNoise
    smooth: Landmarks
    mean: Any  # the fitted regression of `_z_terms` on Y
    to_features: Array  # whitens that regression's residuals
    norm: Array  # what an effect size divides by: the fourth root of the effective number of linear features

    @classmethod
    def fit(
        cls, z: FitRows, encoding: Encoding, y: FitRows, y_side: YSide, weights: np.ndarray, regressor: Any
    ) -> Self:
        """Return the features, whitened under the rows' `weights` after a weighted regression on Y's basis."""
        encoded_y, basis = y_side.encoding(y.values), y_side(y.values)[0]
        noise = ZNoise.fit(z, encoding, encoded_y, regressor)
        values, columns = noise(z.values, encoded_y), noise.encoding.columns
        smooth = _landmarks(SHAPE_WIDTH * columns**0.5, values)
        terms = _z_terms(noise.encoding, smooth, values)
        mean = mean_given(regressor, encoded_y, terms)
        residuals, basis = np.sqrt(weights) * (terms - mean(encoded_y)), np.sqrt(weights) * basis
        residuals -= basis @ ridge.solve(basis.T @ basis, 1.0, basis.T @ residuals)
        count = min(_FEWEST_SHAPES + _SHAPES_PER_COLUMN * columns, _MOST_SHARED_SHAPES + columns)
        to_features, linear = locations_then_shapes(
            residuals,
            values.shape[1],
            lambda moments: _softly(moments, _MIN_VARIANCE**2),
            lambda moments: _softly(moments, _MIN_VARIANCE, count, _Z_SHAPE_VARIANCE),
            _MIN_INDICATOR_SCALE,
        )
        variances = ((residuals @ to_features[:, :linear]) ** 2).mean(axis=0)
        return cls(noise, smooth, mean, _padded(to_features), max((variances**2).sum(), 1.0) ** 0.25)

    def __call__(self, z: Array, encoded_y: Array) -> Array:
        terms = _z_terms(self.noise.encoding, self.smooth, self.noise(z, encoded_y))
        return matmul(terms - self.mean(encoded_y), self.to_features)

    def expected(self, encoded_y: Array) -> Array:
        """Return the mean of Z itself given Y, up to a constant, on the axes of the linear features."""
        xp, encoding = namespace(encoded_y), self.noise.encoding
        width = encoding.numbers + len(encoding.level_columns)
        means = self.mean(encoded_y)[:, encoding.numbers : width]
        if self.noise.location is not None:
            means = xp.concatenate([self.noise.location(encoded_y) / self.noise.scale, means], axis=1)
        is_linear = (self.to_features[width:] == 0).all(axis=0, keepdims=True)
        return matmul(means, xp.where(is_linear, self.to_features[:width], 0))
