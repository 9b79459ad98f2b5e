"""Scores with folds."""

import numpy as np

from ci_measures.regression.additive.grades import Fold, Grades


def test_a_fold_gives_the_larger_of_two_scores(rng):
    y, (first, second) = rng.normal(size=(200, 3)), rng.normal(size=(2, 3))
    fold = Fold((0, 1, 2), np.append(first - second, -0.4))
    grades = Grades((0, 1, 2, fold), np.append(first + second, 1) / 2, np.array([0.3]))
    np.testing.assert_allclose(grades.score(y) + 0.2, np.maximum(y @ first, y @ second + 0.4))
    np.testing.assert_array_equal(grades.of(y), (y @ first > 0.5) | (y @ second > 0.1))


def test_a_folds_tangents_are_the_derivatives_of_turning_its_plane(rng):
    y, (plane, step) = rng.normal(size=(50, 4)), rng.normal(size=(2, 4))
    turned = plane + 1e-7 * step
    turned *= np.linalg.norm(plane) / np.linalg.norm(turned)
    before, after = (np.abs(y[:, [0, 2, 3]] @ own[:3] + own[3]) for own in (plane, turned))
    np.testing.assert_allclose(Fold((0, 2, 3), plane).tangents(y) @ step, (after - before) / 1e-7, atol=1e-5)
