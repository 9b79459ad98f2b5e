"""The shortcuts that make the default test quick, against the plain formulas."""

import numpy as np
import pytest
import threadpoolctl

import ci_measures as cim
from ci_measures.core import ridge
from ci_measures.core.arrays import row_products
from ci_measures.methods import nulls
from ci_measures.regression import design
from ci_measures.regression.smoother import Groups, Smoother

ROWS, LEVELS = 120, 9


@pytest.fixture(params=[1, 2])
def features(request, rng):
    """A design with sparse indicators, and the same one written out. Some rows are of no level."""
    labels = rng.integers(LEVELS + 2 if request.param == 1 else 4, size=(ROWS, request.param)).astype(float)
    levels, numbers = design.commonest(labels, LEVELS), rng.normal(size=(ROWS, 4))
    written = np.hstack([(labels[:, None] == levels).all(axis=2), numbers])
    assert 0 < written[:, :LEVELS].sum() < ROWS
    return design.side_by_side([design.indicators(labels, levels), numbers]), written


def test_sparse_indicators_multiply_as_dense_ones_do(features, rng):
    (sparse, written), tall, small = features, rng.normal(size=(ROWS, 3)), rng.normal(size=(LEVELS + 4, 2))
    rows = rng.integers(ROWS, size=(5, 3))
    np.testing.assert_allclose(sparse @ small, written @ small, atol=1e-12)
    np.testing.assert_allclose(tall.T @ sparse, tall.T @ written, atol=1e-12)
    np.testing.assert_allclose(sparse[:50].T @ sparse[50:100], written[:50].T @ written[50:100], atol=1e-12)
    np.testing.assert_array_equal(sparse[rows], written[rows])


@pytest.mark.parametrize("grouped", [False, True])
def test_a_smoother_on_sparse_indicators_is_the_hat_matrix(features, grouped, rng):
    (sparse, written), ridges = features, rng.uniform(0.1, 3, LEVELS + 4)
    hat = written @ np.linalg.solve(written.T @ written + np.diag(ridges), written.T)
    root = design.times_triangle(sparse, design.inverse_root(sparse.T @ sparse, ridges, LEVELS))
    codes = np.arange(ROWS) // (3 if grouped else 1)
    smoother, targets = Smoother(root, Groups(codes) if grouped else None), rng.normal(size=(ROWS, 2))
    rest, together = np.eye(ROWS) - hat, codes[:, None] == codes
    values, vectors = np.linalg.eigh(rest @ rest * together)
    np.testing.assert_allclose(smoother.residuals(targets), rest @ targets, atol=1e-10)
    np.testing.assert_allclose(smoother.left_out(targets), np.linalg.solve(rest * together, targets), atol=1e-9)
    np.testing.assert_allclose(smoother.studentized(targets), vectors * values**-0.5 @ vectors.T @ targets, atol=1e-9)


@pytest.mark.parametrize("rows", [1500, 14_000, 52_000])  # searched whole, searched on a sample, and fitted in blocks
def test_sparse_indicators_give_the_residuals_of_dense_least_squares(rows, rng):
    codes, (a, b) = rng.integers(40, size=rows), rng.normal(size=(2, rows))
    x, z = rng.normal(size=(2, 40))[:, codes] + [a, b + 0.2 * a]
    written = np.eye(40)[codes]
    residuals = [side - written @ np.linalg.lstsq(written, side)[0] for side in (x, z)]
    sparse, dense = (cim.ci_test(*sides, np.char.add("l", codes.astype(str))) for sides in ((x, z), residuals))
    assert sparse.regressions[0].degrees_of_freedom == pytest.approx(40, abs=1)
    assert sparse.effect_interval == pytest.approx(dense.effect_interval, abs=0.004)


def test_a_large_inverse_root_is_exact_and_is_multiplied_in_parts(rng):
    features = rng.normal(size=(2000, 230))
    root = ridge.inverse_root(features.T @ features, 1.0)
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(features.T @ features + np.eye(230)), atol=1e-14)
    np.testing.assert_allclose(design.times_triangle(features, root), features @ root, atol=1e-13)


@pytest.mark.parametrize("bandwidth", [0.01, 0.3, [0.5, 2.0, 1.0]])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_a_tall_gaussian_gram_loses_no_digits(bandwidth, offset, rng):
    rows = offset + rng.normal(size=(200, 3))
    rows[-1] += 1e12
    expected = np.exp(-0.5 * (((rows[:, None] - rows[:20]) / np.array(bandwidth)) ** 2).sum(axis=2))
    np.testing.assert_allclose(cim.kernels.Gaussian(bandwidth)(rows, rows[:20]), expected, rtol=0, atol=1e-13)


def test_row_products_keep_leading_axes(rng):
    a, b = rng.normal(size=(4, 5, 2)), rng.normal(size=(4, 5, 3))
    np.testing.assert_allclose(row_products(a, b), np.einsum("uri,urj->urij", a, b).reshape(4, 5, 6))


def test_threads_change_no_result(rng):
    y, (a, b) = rng.normal(size=(500, 9)), rng.normal(size=(2, 500))
    x, z = np.sin(y[:, 0]) + a, y[:, 0] * y[:, 1] + b + a / 4
    results = []
    for cores in (1, 4):
        with threadpoolctl.threadpool_limits(cores):
            results.append(cim.ci_test(x, z, y).to_dict())
    assert results[0] == results[1]


@pytest.mark.parametrize("grouped", [False, True])
def test_many_products_have_the_tail_of_their_terms(grouped, rng):
    a, b = rng.normal(size=(2, 60, 9)) * np.geomspace(1, 0.1, 9)
    groups = Groups(np.arange(60) % 25) if grouped else None
    (found,) = nulls.squared_norms([(a, b)], groups, 999, rng).spectra()
    terms = np.einsum("ri,rj->rij", a, b).reshape(60, -1)
    terms = groups.sum(terms) if grouped else terms
    gram = terms @ terms.T
    assert found.mean == pytest.approx(np.trace(gram))
    np.testing.assert_allclose(
        found.weights, np.linalg.eigvalsh(gram - np.diag(gram.diagonal()))[::-1].clip(0), atol=1e-8
    )
