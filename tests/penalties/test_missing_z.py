"""Z on few rows."""

import numpy as np
import pytest

import ci_measures as cim
from ci_measures.data.tasks import unlabelled
from ci_measures.training import Batch, make_task


def hidden(z, share, rng):
    return np.where(rng.random(len(z)) < share, z.T, np.nan).T


def two_classes(rng, signal, rows=4000):
    y = rng.integers(2, size=rows)
    z, inputs = np.where(rng.random(rows) < 0.8, y, 1 - y), rng.normal(size=(rows, 8))
    inputs[:, :2] += np.column_stack([signal * z, y])
    return Batch(inputs, y, z, y)


@pytest.mark.parametrize("signal", [0, 3])
def test_draws_keep_zs_law_in_each_class_however_unevenly_it_is_labelled(signal, rng):
    shares, covariances = [], []
    for seed in range(8):
        inputs, _, z, y = two_classes(rng, signal)
        drawn = cim.impute_z(inputs, hidden(z, np.where(y, 0.03, 0.12), rng), y, seed=seed)
        shares.append([drawn[y == c].mean() for c in (0, 1)])
        covariances.append([np.cov(inputs[y == c, 0], drawn[y == c])[0, 1] for c in (0, 1)])
    # With no signal, the likeliest value would give shares of 0 and 1.
    np.testing.assert_allclose(np.mean(shares, axis=0), [0.2, 0.8], atol=0.04)
    np.testing.assert_allclose(np.mean(covariances, axis=0), 0.16 * signal, atol=0.05)


@pytest.mark.parametrize(("signal", "low", "high"), [(0, -0.1, 0.1), (1, 0.7, 0.95)])
def test_draws_of_a_quantity_invent_no_dependence_and_keep_a_real_one(signal, low, high, rng):
    y, noise, *inputs = rng.normal(size=(12, 4000))
    inputs[0] = 0.5 * inputs[0] + y + signal * noise
    drawn = cim.impute_z(np.transpose(inputs), hidden(y + y**2 / 2 + noise / 2, 0.05, rng), y)
    both, basis = np.column_stack([inputs[0], drawn]), np.vander(y, 4)
    assert low < np.corrcoef((both - basis @ np.linalg.lstsq(basis, both)[0]).T)[0, 1] < high


def test_copies_of_a_row_do_not_make_z_look_predictable(rng):
    inputs, _, z, y = two_classes(rng, 0)
    copies = np.concatenate([np.repeat(np.arange(300), 3), np.arange(300, 4000)])
    drawn = cim.impute_z(inputs[copies], np.where(copies < 300, z[copies], np.nan), y[copies])
    assert (drawn != y[copies])[900:].mean() == pytest.approx((z != y)[:300].mean(), abs=0.05)


def test_columns_keep_what_is_known_and_what_ties_them(rng):
    angle = rng.uniform(0, 2 * np.pi, 1000)
    z = np.column_stack([np.cos(angle), np.sin(angle), angle > np.pi])
    given = np.column_stack([hidden(z[:, :2], 0.5, rng), hidden(z[:, 2], 0.2, rng)])
    drawn = cim.impute_z(rng.normal(size=1000), given)
    np.testing.assert_array_equal(drawn[~np.isnan(given)], z[~np.isnan(given)])
    np.testing.assert_allclose(np.hypot(*drawn.T[:2]), 1)
    assert (drawn[:, 2] == (drawn[:, 1] < 0)).mean() > 0.7


def test_too_few_labels_are_named(rng):
    inputs, _, z, y = two_classes(rng, 1, 300)
    with pytest.raises(ValueError, match="known on 5 rows"):
        cim.impute_z(inputs, np.where(np.arange(300) < 5, z, np.nan), y)
    with pytest.warns(UserWarning, match="no row of 1 of y's classes"):
        cim.impute_z(inputs, np.where(y, z, np.nan), y)


def test_a_task_trains_on_drawn_z_and_is_scored_on_the_known(rng):
    rows = two_classes(rng, 8)
    task = make_task(rows._replace(z=hidden(rows.z, 0.05, rng)))
    assert task.z_labels == (True,) and f"known on {np.isfinite(task.given_z).sum()} of 2,800" in task.notes[0]
    assert all(np.isnan(batch.z).mean() > 0.9 for batch in task.splits.values())
    for name, batch in (("train", task.fit_rows), ("train", task.source.rows), ("validation", task.unseen.rows)):
        assert (batch.z[:, 0] == rows.z[task.origins[name].rows]).mean() > 0.98
    few = unlabelled.filled(make_task(rows), seed=0, labelled=0.1)
    assert np.isfinite(few.given_z).mean() == pytest.approx(0.1, abs=0.02)
    assert all(np.isfinite(batch.z).all() for batch in few.splits.values())
    with pytest.raises(ValueError, match="infinite"):
        make_task(rows._replace(z=np.where(rows.z, np.inf, 0)))
