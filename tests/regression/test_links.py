"""The learner's links, for effects that add on another scale, and its effects for numbers that are codes."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ci_measures import ci_test
from ci_measures.penalties import storage
from ci_measures.regression import Additive
from ci_measures.regression.additive import learned, links
from ci_measures.regression.additive.covariates import Covariates

pytestmark = pytest.mark.usefixtures("unchecked_shapes")

LINKS = {"log": np.exp, "logit": lambda index: 4 * expit(3 * index), "floor": lambda index: 2 * index.clip(0)}


def factors(rng, rows, levels=(9, 8, 7)):
    """Return some codes and a number, and the sum of their effects."""
    codes, number = [rng.integers(count, size=rows) for count in levels], rng.uniform(-1, 1, rows)
    effects = [rng.normal(0, 0.45, count)[column] for count, column in zip(levels, codes, strict=True)]
    return np.column_stack([*codes, number]), sum(effects) + number / 2


@pytest.mark.parametrize("are_categories", [True, False])
@pytest.mark.parametrize("name", LINKS)
def test_a_link_is_learned_well_enough_to_predict_new_rows(name, are_categories, rng):
    y, index = factors(rng, 2000)
    covariates, truth = Covariates.from_columns(y, [are_categories] * 3 + [False]), LINKS[name](index)[:, None]
    targets = truth[:1000] + 0.2 * rng.normal(size=(1000, 1))
    fit = learned.learn(covariates.take(np.arange(1000)), targets)
    errors = fit.basis.weighted_sum(covariates.values[1000:], fit.coefficients) - truth[1000:]
    assert np.abs(errors).mean() < 0.07


def test_effects_that_add_get_no_link(rng):
    y, index = factors(rng, 1000)
    covariates = Covariates.from_columns(y, [True] * 3 + [False])
    assert not links.curves(learned.first_fit(covariates, index[:, None] + 0.2 * rng.normal(size=(1000, 1))))


def test_a_curve_of_the_numbers_gets_no_link_beside_levels_that_add(rng):
    y, codes = rng.normal(size=(1000, 3)), rng.integers(4, size=1000)
    covariates = Covariates.from_columns(np.column_stack([y, codes]), [False] * 3 + [True])
    targets = y.max(axis=1) + codes / 3 + 0.3 * rng.normal(size=1000)
    assert not links.curves(learned.first_fit(covariates, targets[:, None]))


def test_a_surcharge_inside_a_capped_tariff_is_no_finding():
    def pvalue(seed):
        rng = np.random.default_rng(seed)
        (y, index), age = factors(rng, 600, (20, 8)), rng.integers(18, 85, 600)
        x, z = np.exp(index + 0.7 * (age < 25) + 0.2 * rng.normal(size=(2, 600)))
        given = {"area": y[:, 0].astype(str), "class": y[:, 1].astype(str), "value": y[:, 2], "age": age}
        return ci_test(x.clip(0.6, 1.8), z.clip(0.5, 2), pd.DataFrame(given)).pvalue

    assert sum(pvalue(seed) <= 0.05 for seed in range(6)) <= 1


def test_two_prices_from_one_tariff_are_no_finding_unless_linked():
    def pvalue(seed, link):
        rng = np.random.default_rng(seed)
        y, index = factors(rng, 1500, (12, 12, 12))
        a, b = 0.3 * rng.normal(size=(2, 1500))
        tariff = np.exp(index - y[:, 3] / 2)
        return ci_test(tariff + a, tariff + b + link * a, y[:, :3].astype(str)).pvalue

    assert min(pvalue(seed, 0) for seed in range(10)) > 0.005
    assert pvalue(0, 0.15) < 0.001


@pytest.mark.parametrize("term", ["link", "levels", "slopes"])
def test_the_effects_of_codes_survive_saving_and_single_precision(term, rng, tmp_path):
    y, index = factors(rng, 2000, (9, 8) if term == "link" else (150,))
    truth = {"link": np.exp(index), "levels": index, "slopes": (index - y[:, -1] / 2) * (1 + y[:, -1])}[term][:, None]
    y[:, 0] = 1000 + 7 * y[:, 0]
    mean = Additive().fit(y, truth + 0.05 * rng.normal(size=truth.shape))
    assert term in mean.features.kernel
    storage.save(mean, tmp_path / "mean.npz")
    on_device = jax.jit(lambda mean, rows: mean(rows))(storage.load(tmp_path / "mean.npz"), y.astype(np.float32))
    np.testing.assert_allclose(on_device, mean(y), atol=0.01)
