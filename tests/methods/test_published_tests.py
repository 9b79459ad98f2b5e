import dense
import jax
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.datasets import laws
from ci_measures.estimators import Pairing, factor_gram
from ci_measures.kernels import Gaussian, Linear
from ci_measures.methods import nulls
from ci_measures.regression import KernelRidge
from ci_measures.regression.groups import Groups

KERNELS = {"kernel_x": Gaussian(1.3), "kernel_z": Gaussian(0.9), "kernel_y": Gaussian(1.1)}
METHODS = ["splitkci", "kci", "circe", "gcm", "rbpt2"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (f"{name}_{'biased' if biased else 'unbiased'}", {**options, **KERNELS, "biased": biased})
            for biased in (False, True)
            for name, options in [
                ("kci", {"method": "kci"}),
                ("circe_centered", {"method": "circe"}),
                ("splitkci_x", {"method": "splitkci"}),
                ("splitkci_both", {"method": "splitkci", "split_z": True}),
            ]
        ),
        ("gcm_max_abs", {"method": "gcm", "kernel_y": Gaussian(1.1)}),
        ("kci_gamma_pvalue", {"method": "kci", "null": "gamma", **KERNELS}),
    ],
)
def test_statistics_match_the_authors(reference, name, options):
    x, z, y = (np.vstack([reference["fit"][role], reference["test"][role]]) for role in "xzy")
    result = cim.ci_test(x, z, y, split=tuple(np.split(np.arange(100), [30, 60])), ridge=0.01, tolerance=0, **options)
    found = result.pvalue if name.endswith("pvalue") else result.statistic
    assert found == pytest.approx(reference["values"][name], rel=1e-8)


def test_hsic_and_extra_pairs_match_the_authors(reference):
    fit, (x, z, y) = reference["fit"], (reference["test"][role] for role in "xzy")
    hsic = cim.ci_test(x, z, method="hsic", kernel_x=Gaussian(1.3), kernel_z=Gaussian(0.9))
    assert hsic.statistic == pytest.approx(reference["values"]["hsic_unbiased"], rel=1e-4)
    extras = {"extra_x": (fit["x"], fit["y"]), "extra_z": (fit["z"], fit["y"])}
    kci = cim.ci_test(x, z, y, method="kci", ridge=0.01, **extras, **KERNELS)
    assert kci.statistic == pytest.approx(reference["values"]["kci_unbiased"], rel=1e-4)


@pytest.mark.parametrize("corrected", [False, True])
def test_rbpt2_matches_the_dense_formula(corrected, rng):
    x, z, y = laws.talk(rng, 120, True)
    both, train, test = np.hstack([z, y]), slice(70), slice(70, None)
    g = dense.weights(both[train], both, 1.5, 0.01).T @ x[train]
    h = dense.weights(y[train], y, 1.1, 0.01).T @ g[train]
    terms = ((x - h) ** 2 - (x - g) ** 2 + corrected * (g - h) ** 2)[test]
    kernels = {"regression_kernel_x": Gaussian(1.5), "kernel_y": Gaussian(1.1)}
    result = cim.ci_test(x, z, y, method="rbpt2", split=np.arange(70, 120), ridge=0.01, corrected=corrected, **kernels)
    assert result.statistic == pytest.approx(np.sqrt(50) * terms.mean() / terms.std(), rel=1e-3)


def test_the_wild_bootstrap_recomputes_the_statistic(rng):
    a, b = rng.normal(size=(2, 25, 3))
    flips = nulls.signs(rng, 25, 5)
    expected = [dense.pairing(a @ a.T * np.outer(q, q), b @ b.T) for q in flips.T]
    np.testing.assert_allclose(
        nulls.wild_pairing(Pairing.from_gram(factor_gram(b)), factor_gram(a), flips), expected, atol=1e-6
    )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(200, 2), (200, 30), (3000, 2)], ids=["signs", "gram", "normal"])
def test_every_bootstrap_route_has_the_right_moments(rows, columns, grouped, rng):
    a, b = rng.normal(size=(2, rows, columns))
    units = np.arange(rows) // (1 + 2 * grouped)
    terms = Groups.from_labels(units).sum(np.einsum("ij,ik->ijk", a, b).reshape(rows, -1))
    gram = terms @ terms.T
    draws, *_ = nulls.squared_norms([(a, b)], Groups.from_labels(units) if grouped else None, 8000, rng)
    assert draws.mean() == pytest.approx(np.trace(gram), rel=0.04)
    assert draws.var() == pytest.approx(2 * ((gram**2).sum() - (np.diag(gram) ** 2).sum()), rel=0.12)


@pytest.mark.parametrize("method", METHODS)
def test_each_method_tells_dependence_from_none(method):
    samples = np.random.default_rng(1).normal(size=(8, 3, 300))
    y, a, b = samples[0]
    assert cim.ci_test(y + a, np.sin(y) + a + b, y, method=method).pvalue < 0.01
    assert sum(cim.ci_test(y + a, np.sin(y) + b, y, method=method).pvalue <= 0.05 for y, a, b in samples) <= 2


def test_splits_extras_and_separate_kernels_are_recorded(rng):
    (x, z, y), (_, more_z, more_y) = laws.talk(rng, 300, False), laws.talk(rng, 150, False)
    result = cim.ci_test(x, z, y, method="splitkci", split=0.2, extra_z=(more_z, more_y), regression_kernel_x=Linear())
    assert result.test_rows == 60
    assert [regression.rows for regression in result.regressions] == [120, 120, 390]
    assert result.regressions[0].kernel.startswith("Linear")
    assert cim.ValidityWarning.IN_SAMPLE in cim.ci_test(x, z, y, method="kci", split=False).warnings


@pytest.mark.parametrize("grouped", [False, True])
def test_the_automatic_split_gives_biased_regressions_more_rows(grouped, rng):
    y, a, b = rng.normal(size=(3, 1000))
    x, z, groups = np.cos(2 * y) + a / 5, np.cos(2 * y) + b / 5, np.arange(1000) // 2 if grouped else None
    good = cim.ci_test(x, z, y, method="splitkci", groups=groups)
    shrunk = cim.ci_test(x, z, y, method="splitkci", groups=groups, kernel_y=Gaussian(0.5), ridge=1.0)
    assert (good.test_rows, shrunk.test_rows) == (450, 100) and shrunk.validity_warnings
    one_sided = KernelRidge(Gaussian(0.5), 1.0), KernelRidge(Gaussian(0.5), 1e-4)
    assert cim.ci_test(x, z, y, method="splitkci", groups=groups, regressor=one_sided, split="auto").test_rows == 450


@pytest.mark.parametrize("size", [1, 3])
def test_the_split_rules_check_is_close_to_the_wild_bootstrap(size, rng):
    y, units = rng.normal(size=(600, 1)), np.arange(600) // size
    weights, noise = np.hstack([np.sin(y), np.cos(2 * y), y / 2]), rng.normal(size=(600, 2))
    first, second = (noise + 0.3 * rng.normal(size=(600, 2)) + 0.1 * np.sin(y) for _ in range(2))
    pairs = (first @ second.T) * (weights @ weights.T) * (units[:, None] != units)
    flips = rng.choice([-1.0, 1.0], (600 // size, 20_000))[units]
    expected = (((pairs @ flips) * flips).sum(axis=0) >= pairs.sum()).mean()
    found = nulls.cross_pvalue(first, second, weights, Groups(units) if size > 1 else None)
    assert 0.002 < expected < 0.5 and found == pytest.approx(expected, rel=0.4)


def test_the_statistic_can_reuse_the_kernel_that_a_regression_chose(rng):
    y, a, b = rng.normal(size=(3, 300))
    x, z, options = y + a, np.sin(4 * y) + b / 5, {"method": "kci", "regression_kernel_z": [Gaussian(9), Gaussian(0.3)]}
    reused = cim.ci_test(x, z, y, reuse_kernel_y=True, regression_kernel_x=Linear(), **options)
    assert reused == cim.ci_test(x, z, y, kernel_y=Gaussian(0.3), regression_kernel_x=Linear(), **options)
    with pytest.raises(ValueError, match="Additive has none"):
        cim.ci_test(x, z, y, method="kci", reuse_kernel_y=True, regressor=cim.regression.Additive())


def test_splits_keep_groups_whole(rng):
    x, z, y, units = laws.repeated_units(rng, 400, False)
    assert cim.ci_test(x, z, y, method="kci", split=101, groups=units).test_rows == 104
    with pytest.raises(ValueError, match="one group on both sides"):
        cim.ci_test(x, z, y, method="kci", split=np.arange(101), groups=units)


def test_a_variable_that_is_constant_on_the_test_rows_is_not_tested(rng):
    x, z, y = laws.talk(rng, 100, True)
    x[50:] = 1
    result = cim.ci_test(x, z, y, method="kci", split=np.arange(50, 100))
    assert result.pvalue == 1 and "constant" in result.warnings[0]


@pytest.mark.parametrize("method", ["kci", "splitkci", "hsic"])
def test_too_many_rows_are_refused_before_any_feature_is_made(method, rng, monkeypatch):
    monkeypatch.delattr(cim.methods.published.Published, "_feature_map")
    x, z, y = rng.normal(size=(3, 600_000))
    with pytest.raises(ValueError, match="the limit is 50,000"):
        cim.ci_test(x, z, None if method == "hsic" else y, method=method)


def test_a_direct_call_does_not_reject_functions_of_y(rng):
    def pvalues(noise):
        for seed, (y, shared) in enumerate(rng.normal(size=(8, 2, 300))):
            x, z = np.sin(3 * y) + noise * shared, np.cos(y) + noise * shared
            yield float(cim.methods.Kci()(jax.random.key(seed), x, z, y).pvalue)

    assert min(pvalues(0)) == 1 and np.median([*pvalues(0.2)]) < 0.01
