"""Kernels learned from the leave-one-out error, and from an estimate of power."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.kernels import Gaussian, Linear, learning
from ci_measures.methods import Kci, power
from ci_measures.regression import LearnedKernel, LeaveOneOut

ROWS = 150  # that every search sees, so that the tests share compilations


def one_column_matters(rng, rows, column=0):
    y = rng.normal(size=(rows, 4))
    mean = np.sin(3 * y[:, column, None])
    return y, mean + 0.2 * rng.normal(size=(rows, 1)), mean


def fine_in_z(rng, dependent=True):
    y, noise, z, other = rng.normal(size=(4, 2 * ROWS))
    return y + 0.4 * noise + np.sin(8 * (z if dependent else other)), z, y


def test_the_search_finds_a_narrow_well_and_moves_signed_leaves():
    def objective(tree):
        well = jnp.exp(-8 * jnp.log(tree["scales"][1] / 0.07) ** 2)  # flat at the start
        return (tree["weight"] + 1.5) ** 2 / 10 - well

    start = {"scales": jnp.ones(3), "weight": jnp.array(-1.0), "count": 3}
    found = learning.minimize(objective, start, 60, lambda moves: 0.0)
    np.testing.assert_allclose([found["scales"][1], found["weight"]], [0.07, -1.5], rtol=0.05)
    assert found["count"] == 3


def test_the_regression_widens_idle_columns_in_any_units(rng):
    y, targets, mean = one_column_matters(rng, 1000)
    units = np.array([1e-3, 1, 1e4, 1])
    y = y * units + 1e6
    learned, grid = (regressor.fit(y[:ROWS], targets[:ROWS]) for regressor in (LearnedKernel(), LeaveOneOut()))
    bandwidths = learned.kernel.bandwidth / units
    assert bandwidths[1:].min() > 5 * bandwidths[0]
    assert ((learned(y) - mean) ** 2).mean() < ((grid(y) - mean) ** 2).mean() / 5


def test_the_regression_under_jit_and_vmap_leaves_out_masked_rows(rng):
    y, targets, _ = one_column_matters(rng, ROWS)
    mask = np.arange(ROWS) < ROWS // 2
    targets = np.where(mask[:, None], targets, np.sin(3 * y[:, 2:3]))

    def bandwidths(mask):
        return LearnedKernel(Gaussian(np.full(4, 2.0)), rank=32).fit(y, targets, mask=mask).kernel.bandwidth

    assert jax.jit(jax.vmap(bandwidths))(np.stack([mask, ~mask])).argmin(axis=1).tolist() == [0, 2]


def test_a_penalty_with_a_learned_kernel_spares_a_function_of_y(rng):
    y, z, mean = one_column_matters(rng, 1000)
    batch = {"z": z[ROWS:], "y": y[ROWS:]}

    def false_alarm(regressor):
        penalty = cim.Circe.fit(z=z[:ROWS], y=y[:ROWS], regressor=regressor)
        return abs(penalty(mean[ROWS:], **batch))

    # Inside `jit` too, a fit on concrete rows runs at once.
    learned, grid = jax.jit(lambda: (false_alarm(LearnedKernel()), false_alarm(None)))()
    assert learned < grid / 10


def test_the_regression_refuses_a_list_of_kernels():
    with pytest.raises(ValueError, match="one kernel"):
        LearnedKernel([Gaussian(), Linear()])


def test_signal_to_noise_is_its_formula_at_any_scale(rng):
    values = rng.normal(size=30) + 1
    terms = np.outer(values, values)
    others = terms[~np.eye(30, dtype=bool)].reshape(30, 29)
    expected = others.mean() / np.sqrt(4 * others.mean(axis=1).var() / 30 + 2 * (others**2).mean() / (30 * 29))
    for scale in (1, 1e-25):
        assert float(power.signal_to_noise(jnp.asarray(scale * terms))) == pytest.approx(expected, rel=1e-4)


def test_learned_kernels_find_what_fixed_ones_miss_and_keep_the_level(rng):
    def rejections(dependent, count, **options):
        results = [cim.ci_test(*fine_in_z(rng, dependent), method="kci", **options) for _ in range(count)]
        return sum(result.pvalue <= 0.05 for result in results)

    assert rejections(True, 4, learn_kernels=True) == 4
    assert rejections(True, 4) <= 1
    regressor = LeaveOneOut(Gaussian(2.0))  # choosing among nine would take most of the time
    assert rejections(False, 14, learn_kernels=True, regressor=regressor) <= 2


def test_the_search_does_not_see_the_test_rows(rng):
    x, z, y = fine_in_z(rng)
    test = np.arange(ROWS, 2 * ROWS)
    method = Kci(learn_kernels=True, split=test, kernel_x=Gaussian(), kernel_z=Gaussian(), kernel_y=Gaussian())

    def kernels(shuffled):
        changed = z.copy()
        changed[shuffled] = rng.permutation(z[shuffled])
        return cim.ci_test(x, changed, y, method=method).kernels

    assert kernels(test[:0]) == kernels(test) != kernels(test - ROWS)


def test_learning_needs_training_rows(rng):
    with pytest.raises(ValueError, match="give a split"):
        cim.ci_test(*fine_in_z(rng), method="kci", learn_kernels=True, split=False)


def test_learned_kernels_under_jit_and_vmap(rng):
    samples = [fine_in_z(rng, dependent) for dependent in (True, False)]
    method = Kci(learn_kernels=True, kernel_y=Gaussian(), ridge=1e-3)
    keys = jax.random.split(jax.random.key(0), 2)
    dependent, independent = jax.jit(jax.vmap(method))(keys, *np.stack(samples, axis=1)).pvalue.tolist()
    assert dependent < 0.002 < 0.05 < independent
