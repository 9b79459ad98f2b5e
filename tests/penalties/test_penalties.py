import itertools
import re

import dense
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.kernels import Delta, Gaussian
from ci_measures.penalties.baselines import Cdcor

PENALTIES = [cim.Circe, cim.NormalizedCirce, cim.Hscic, cim.Gcm, cim.Hsic]
FORMS = list(itertools.product([True, False], repeat=2))
KERNELS = {"kernel_x": Gaussian(1.3), "kernel_z": Gaussian(0.9), "kernel_y": Gaussian(1.1)}


def draw(rng, n, columns=1):
    y, noise, other = rng.normal(size=(3, n, columns))
    return {"z": y + noise, "y": y}, y + noise, y + other


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-8), (False, 1e-3)])
def test_penalties_match_the_authors(reference, exact, tolerance):
    fit, test, expected = reference["fit"], reference["test"], reference["values"]
    pairs, options = {"z": fit["z"], "y": fit["y"], "ridge": 0.01}, {"tolerance": 0} if exact else {}
    batch = {"features": test["x"], "z": test["z"], "y": test["y"]}

    @jax.jit
    def call(penalty, **more):
        return penalty(**batch, **more)

    with jax.enable_x64(exact):
        found = {"hscic": call(cim.Hscic.fit(**pairs, **KERNELS))}
        for centered, biased in FORMS:
            penalty = cim.Circe.fit(**pairs, **KERNELS, centered=centered, biased=biased, **options)
            form = "biased" if biased else "unbiased"
            found[f"circe_{'centered' if centered else 'uncentered'}_{form}"] = call(penalty)
            found[f"hsic_{form}"] = call(
                cim.Hsic.fit(z=fit["z"], kernel_x=Gaussian(1.3), kernel_z=Gaussian(0.9), biased=biased)
            )
        found["loo_error_z"] = penalty.embedding.loo_error
        gcm = cim.Gcm.fit(**pairs, kernel_y=Gaussian(1.1), **options)
        found["gcm_max_abs"] = call(gcm, previous=(fit["x"], fit["y"]))
    assert {name: float(value) for name, value in found.items()} == pytest.approx(
        {name: expected[name] for name in found}, rel=tolerance
    )


@pytest.mark.parametrize(("centered", "biased"), FORMS)
def test_blocked_circe_matches_the_dense_formula_outside_the_fitted_range(centered, biased, rng, float64):
    (pairs, _, _), (batch, x, _) = draw(rng, 200), draw(rng, 1100)  # above 1,024 rows, a batch is taken in blocks
    batch["z"][:5] += 9
    residuals = dense.residual_gram(batch["z"], batch["y"], pairs["z"], pairs["y"], 0.9, 1.1, 0.01)
    expected = dense.pairing(
        dense.gaussian(x, x, 1.3), dense.gaussian(batch["y"], batch["y"], 1.1) * residuals, centered, biased
    )
    penalty = cim.Circe.fit(**pairs, **KERNELS, ridge=0.01, centered=centered, biased=biased)
    assert float(penalty(x, **batch)) == pytest.approx(expected, rel=1e-4)


def test_factored_hscic_matches_the_dense_formula(rng):
    (pairs, _, _), (batch, x, _) = draw(rng, 1000), draw(rng, 600)
    w = dense.weights(batch["y"], batch["y"], 1.1, 0.01)
    expected = dense.hscic(dense.gaussian(x, x, 1.3), dense.gaussian(batch["z"], batch["z"], 0.9), w)
    assert float(cim.Hscic.fit(**pairs, **KERNELS, ridge=0.01)(x, **batch)) == pytest.approx(expected, rel=1e-3)


def test_random_features_approximate_circe(rng):
    (pairs, _, _), (batch, x, _) = draw(rng, 300), draw(rng, 200)
    exact, random = (
        cim.Circe.fit(**pairs, **KERNELS, ridge=0.01, random_features=count)(x, **batch) for count in (None, 1000)
    )
    assert float(random) == pytest.approx(float(exact), rel=0.1)
    assert random != exact


@pytest.mark.parametrize("cls", PENALTIES)
def test_jit_vmap_grad_and_collapsed_features(cls, rng):
    (pairs, _, _), (batch, dependent, independent) = draw(rng, 400, 2), draw(rng, 256, 2)
    penalty = cls.fit(**pairs)
    step = jax.jit(jax.vmap(jax.value_and_grad(lambda x, p: p(x, **batch)), in_axes=(0, None)))
    values, gradients = step(jnp.stack([dependent, independent, np.ones_like(dependent)]), penalty)
    assert values[0] > 1.5 * abs(values[1])
    assert np.isfinite(values).all() and np.isfinite(gradients).all()
    assert np.abs(gradients[0]).max() > 0


@pytest.mark.parametrize("cls", PENALTIES)
def test_gradients_match_finite_differences(cls, rng, float64):
    (pairs, _, _), (batch, x, direction) = draw(rng, 100), draw(rng, 30)
    penalty = cls.fit(**pairs)
    function = jax.jit(jax.value_and_grad(lambda x: penalty(x, **batch)))
    slope = (function(x + 1e-5 * direction)[0] - function(x - 1e-5 * direction)[0]) / 2e-5
    assert float((function(x)[1] * direction).sum()) == pytest.approx(float(slope), rel=1e-4)


def test_the_normalized_penalty_has_second_derivatives(rng, float64):
    (pairs, _, _), (batch, x, direction) = draw(rng, 100), draw(rng, 30)
    penalty = cim.NormalizedCirce.fit(**pairs)
    along = jax.jit(jax.value_and_grad(jax.grad(lambda t: penalty(x + t * direction, **batch))))
    assert float(along(0.0)[1]) == pytest.approx(float(along(1e-5)[0] - along(-1e-5)[0]) / 2e-5, rel=1e-4)


@pytest.mark.parametrize("cls", PENALTIES[:4])
def test_class_labels_can_be_renamed(cls, rng):
    y = rng.integers(0, 3, 600)
    z = (y + (rng.random(600) < 0.3)) % 3
    noise, names = 0.3 * rng.normal(size=600), np.array([70, 5, 12])

    def value(x, z, y):
        return float(jax.jit(lambda p: p(x[300:], z=z[300:], y=y[300:]))(cls.fit(z=z[:300], y=y[:300])))

    dependent = value(noise + (z == 0), z, y)
    assert dependent == pytest.approx(value(noise + (z == 0), names[z], names[y]), rel=1e-3)
    assert dependent > 2 * abs(value(noise + y, z, y))


def test_ages_are_a_quantity_as_in_a_test_and_many_codes_are_classes(rng):
    age, z = rng.integers(18, 80, 300), rng.normal(size=300)
    assert cim.ci_test(z, z**2, age) == cim.ci_test(z, z**2, 1.0 * age)
    with pytest.warns(UserWarning, match="read as a quantity"):
        assert eqx.tree_equal(cim.Circe.fit(z=z, y=age), cim.Circe.fit(z=z, y=1.0 * age))
    with pytest.warns(UserWarning, match="read as a quantity"):  # counting from 0 does not make them classes
        assert isinstance(cim.Circe.fit(z=z, y=age - age.min()).kernel_y, Gaussian)
    with pytest.warns(UserWarning, match="read as unordered classes"):
        assert isinstance(cim.Circe.fit(z=rng.normal(size=600), y=101 + np.arange(600) % 24).kernel_y, Delta)
    assert isinstance(cim.Circe.fit(z=z, y=age, y_labels=True).kernel_y, Delta)


def test_normalized_circe_ignores_units_and_trivial_kernels(rng):
    (pairs, _, _), (batch, x, _) = draw(rng, 400), draw(rng, 200)
    penalty = cim.NormalizedCirce.fit(**pairs, kernel_z=[Gaussian(1.0), Gaussian(1e5), Gaussian(1e-5)])
    alignments = jax.jit(lambda x: penalty.alignments(x, **batch))
    np.testing.assert_allclose(alignments(1000 * x + 5), alignments(x), atol=1e-3)
    assert alignments(x)[:, 0].min() > 0.4
    assert np.abs(alignments(x)[:, 1:]).max() < 0.05


def test_a_prepared_batch_is_a_pytree_with_the_same_value(rng):
    (pairs, _, _), (batch, x, _) = draw(rng, 100), draw(rng, 50)
    penalty = cim.Circe.fit(**pairs)
    prepared = jax.jit(lambda p: p.prepare(**batch))(penalty)
    np.testing.assert_allclose(jax.jit(lambda prepared: prepared(x))(prepared), penalty(x, **batch), rtol=1e-4)


@pytest.mark.parametrize("cls", PENALTIES)
def test_large_batches_hold_no_square_array_and_use_full_precision(cls, rng):
    penalty, n = cls.fit(**draw(rng, 500)[0]), 16_384
    shapes = [jax.ShapeDtypeStruct((n, columns), jnp.float32) for columns in (16, 1, 1)]
    traced = jax.jit(jax.grad(lambda x, z, y: penalty(x, z=z, y=y))).trace(*shapes)
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < n * n  # a quarter of one such array
    text = str(traced.jaxpr)
    assert len(re.findall(r"dot_general\[", text)) == len(re.findall(r"precision=\(Precision.HIGHEST", text)) > 0


@pytest.mark.parametrize("cls", PENALTIES)
def test_saving_and_loading(cls, rng, tmp_path):
    (pairs, _, _), (batch, x, _) = draw(rng, 100), draw(rng, 50)
    penalty, call = cls.fit(**pairs), jax.jit(lambda p: p(x, **batch))
    penalty.save(tmp_path / "penalty")
    assert call(cls.load(tmp_path / "penalty")) == call(penalty)
    with pytest.raises(ValueError, match="holds a"):
        (cim.Hsic if cls is cim.Gcm else cim.Gcm).load(tmp_path / "penalty")


def test_a_pickle_is_not_loaded(tmp_path):
    np.savez(tmp_path / "bad.npz", header=np.array({"a": 1}, object))
    with pytest.raises(ValueError, match="not a saved penalty"):
        cim.Circe.load(tmp_path / "bad.npz")


@pytest.mark.parametrize("cls", PENALTIES)
def test_bad_input_is_refused(cls, rng):
    pairs, x, _ = draw(rng, 60)
    penalty = cls.fit(**pairs)
    with pytest.raises(ValueError, match="too small"):
        jax.eval_shape(lambda x: penalty(x, z=x, y=x), x[:3])
    with pytest.raises(ValueError, match="different lengths"):
        jax.eval_shape(lambda x: penalty(x, **pairs), x[:50])
    with pytest.raises(ValueError, match="z has 2 columns"):
        jax.eval_shape(lambda x: penalty(x, z=jnp.hstack([x, x]), y=x), x)
    with pytest.raises(ValueError, match="z has 60 missing"):
        cls.fit(z=x * np.nan, y=x)
    with pytest.raises(ValueError, match="identifiers"):
        cls.fit(z=np.arange(60), y=x)
    if cls is not cim.Hsic:  # which has no regression, and so needs no rank
        with pytest.raises(ValueError, match="outside jit"):
            jax.jit(lambda z: cls.fit(z=z, y=z))(x)


def test_importing_is_light_and_changes_no_setting(start, finish):
    code = (
        "import sys, jax; before = dict(jax.config.values); import ci_measures;"
        "heavy = {'flax', 'pandas', 'matplotlib'} & set(sys.modules);"
        "print(sorted(heavy), before.items() <= jax.config.values.items())"
    )
    assert finish(start("-c", code)).strip() == "[] True"


def test_conditional_distance_correlation_equals_its_definition(float64, rng):
    x, z, y = rng.normal(size=(3, 25, 2))
    z = z + x**2
    distances = [np.linalg.norm(side[:, None] - side, axis=2) for side in (x, z)]
    correlations = []
    for row in y:
        w = np.exp(-((y - row) ** 2).sum(axis=1) / 2)
        w /= w.sum()
        a, b = (d - (d @ w)[:, None] - d @ w + w @ d @ w for d in distances)
        correlations.append(w @ (a * b) @ w / np.sqrt(w @ a**2 @ w * (w @ b**2 @ w)))
    penalty = Cdcor.fit(z=z, y=y, kernel_y=cim.kernels.Gaussian(1.0))
    function = jax.jit(jax.value_and_grad(lambda x, y: penalty(x, z=z, y=y)))
    assert float(function(x, y)[0]) == pytest.approx(np.mean(correlations), rel=1e-5)
    assert np.isfinite(function(0 * x, 100 * y)[1]).all()
