import dense
import numpy as np
import pytest

from ci_measures.kernels import Gaussian
from ci_measures.regression import KernelRidge, LeaveOneOut
from ci_measures.regression.additive import learned, projections
from ci_measures.regression.additive.covariates import Covariates
from ci_measures.regression.smoother import Groups, Smoother, leave_out_errors


@pytest.mark.parametrize("units", [np.arange(40), np.arange(40) % 13, np.arange(40) % 3])
def test_leave_out_error_equals_refitting(units, rng):
    features, targets = rng.normal(size=(40, 6)), rng.normal(size=(40, 2))
    total = 0
    for unit in set(units):
        kept = units != unit
        solution = np.linalg.solve(
            features[kept].T @ features[kept] + 40 * 0.1 * np.eye(6), features[kept].T @ targets[kept]
        )
        total += ((targets[~kept] - features[~kept] @ solution) ** 2).sum()
    groups = None if len(set(units)) == 40 else Groups.from_labels(units)
    assert leave_out_errors(features, targets, np.array([40 * 0.1]), groups)[0] == pytest.approx(total)


def test_studentized_residuals_have_the_variance_of_the_noise(rng):
    features = rng.normal(size=(30, 10))
    smoother = Smoother(features @ np.linalg.inv(np.linalg.cholesky(features.T @ features + 9 * np.eye(10))).T)
    np.testing.assert_allclose((smoother.studentized(smoother.residuals(np.eye(30))) ** 2).sum(axis=1), 1)


def test_the_factored_mean_is_kernel_ridge_regression(rng):
    y, new_y, targets = rng.normal(size=(3, 1500, 1))
    mean = KernelRidge(Gaussian(0.5), 1e-3).fit(y, targets)
    assert mean.features.rank < 60
    np.testing.assert_allclose(mean(new_y), dense.weights(y, new_y, 0.5, 1e-3).T @ targets, atol=1e-4)


def test_selection_follows_a_fast_curve(rng):
    y = rng.uniform(-2, 2, (600, 1))
    targets = np.sin(8 * y) + 0.2 * rng.normal(size=y.shape)
    mean = LeaveOneOut().fit(y, targets)
    assert ((mean(y) - np.sin(8 * y)) ** 2).mean() < 0.005


@pytest.mark.parametrize(
    "function",
    [
        lambda y: np.sin(3 * y[0]) + y[1] ** 2,
        lambda y: np.cos(y.sum(axis=0) / 1.5),
        lambda y: y[0] * y[1],
        lambda y: np.sign(y[2] - 0.4) + y[3],
    ],
    ids=["additive", "projection", "interaction", "step"],
)
def test_the_learned_kernel_finds_the_structure(function, rng):
    y = rng.normal(size=(500, 6))
    truth = function(y.T)[:, None]
    targets = truth + 0.3 * rng.normal(size=truth.shape)
    fit = learned.learn(Covariates.from_columns(y, [False] * 6), targets)
    assert ((targets - fit.residuals - truth) ** 2).mean() < 0.2 * 0.3**2
    np.testing.assert_allclose(
        fit.basis.weighted_sum(fit.covariates.values, fit.coefficients), targets - fit.residuals, atol=1e-4
    )


def test_slopes_are_the_derivatives_of_the_fit(rng):
    y = rng.normal(size=(300, 3))
    targets = (np.sin(y[:, 0]) * y[:, 1] + y[:, 2])[:, None] + 0.2 * rng.normal(size=(300, 2))
    fit = learned.learn(Covariates.from_columns(y, [False] * 3), targets)
    values, slopes = fit.covariates.values, fit.slopes(range(fit.coordinates.shape[1]))
    for axis, step in enumerate(1e-6 * np.eye(6)):
        ahead, behind = (fit.basis.weighted_sum(values + sign * step, fit.coefficients) for sign in (1, -1))
        through_projections = np.tensordot(fit.directions[axis], slopes[6:], 1)
        np.testing.assert_allclose(slopes[axis] + through_projections, (ahead - behind) / 2e-6, atol=0.01)


def test_a_direction_that_the_fit_absorbs_gets_a_finite_step(rng):
    y = rng.normal(size=(50, 2))
    root = np.linalg.qr(y)[0] * (1 + 1e-9)  # round-off takes the hat matrix just above 1
    assert np.isfinite(projections._gauss_newton(y, np.ones((50, 1, 1)), rng.normal(size=(50, 1)), root)).all()
