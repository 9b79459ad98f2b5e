"""The constraint's arithmetic, its invariants and its boundary. test_constrained_training.py trains with it."""

import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ci_measures as cim
from ci_measures.penalties.constraint import covariance, sampling, step
from ci_measures.penalties.constraint.circe import CRITERIA, OverlapWarning

ROWS = 2000


@pytest.fixture(scope="module")
def law():
    y, a, b = np.random.default_rng(0).normal(size=(3, ROWS, 1)).astype(np.float32)
    z = np.sin(2 * y) + a
    return {"x": np.hstack([y**2 + 0.5 * a + b, b]), "z": z, "y": y}


@pytest.fixture(scope="module")
def constraint(law):
    return cim.CirceConstraint.fit(z=law["z"], y=law["y"])


def watched(constraint, x, z, y):
    """The state after batches of features that never change."""
    state = constraint.init(x)
    for rows in np.random.default_rng(1).permutation(40 * 128).reshape(40, 128) % len(x):
        state = constraint(x[rows], state, z=z[rows], y=None if y is None else y[rows])[1]
    return state


@jax.jit
def differentiated(x, constraint, state, **rows):
    return jax.value_and_grad(lambda x: constraint(x, state, **rows), has_aux=True)(x)


@pytest.fixture(scope="module")
def state(constraint, law):
    return watched(constraint, **law)


def assert_trees_close(first, second, tolerance):
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def test_the_estimate_pairs_three_dense_grams(float64, rng):
    n, rank = 30, 3.0
    x, psi, chi = rng.normal(size=(n, 2)) @ [[1, 0.8], [0, 0.3]], rng.normal(size=(n, 4)), rng.normal(size=(n, 3))
    basis = np.column_stack([np.ones(n), rng.normal(size=(n, 2))])
    shares, (mean, shape_mean) = rng.dirichlet(np.ones(n))[:, None], np.hsplit(rng.normal(size=(3, 8)), [2])
    sides = sampling.Factors(*map(jnp.asarray, (shares, psi, chi, basis, rank)))
    past = covariance.Moments.zeros(2, 3)._replace(mean=jnp.asarray(mean), shape_mean=jnp.asarray(shape_mean))
    pool = covariance.Pool.zeros((8, 4, 3), 3)
    estimate, moments, _ = jax.jit(covariance.estimate)(x, sides, np.zeros((n, 7)), past, pool, np.ones((1, 2)))

    misses = x - (shares * x).sum(axis=0) - basis @ mean
    deviation = (shares * abs(misses)).sum(axis=0)
    knee = 8 * (deviation + 0.03 * deviation.mean())
    r = knee * np.arcsinh(misses / knee)
    second_moments = r.T @ (shares * r)
    variance = np.diag(second_moments) + 0.03 * np.diag(second_moments).mean()
    u = r / np.sqrt(variance)
    shapes = np.sqrt(u**2 + 0.25), np.tanh(2 * u) - 0.73 * u, 1.2 * np.exp(-3 * u**2) - 1.14 * np.exp(-(u**2) / 2)
    metric = 1.5 * np.diag(second_moments).mean() * np.linalg.inv(second_moments + np.diag(variance) / 2)
    centred = [s * np.sqrt(variance) - basis @ m for s, m in zip(shapes, np.hsplit(shape_mean, 3), strict=True)]
    products = sum(part @ metric @ part.T for part in [r, *centred]) * (psi @ psi.T) * (chi @ chi.T)
    assert float((estimate**2).sum()) == pytest.approx((shares.T @ products @ shares).item(), rel=1e-9)
    assert float(moments.noise) == pytest.approx(np.diag(products) @ shares[:, 0], rel=1e-9)


@jax.jit
def after_calls(constraint, x, z, y, calls):
    return jax.lax.scan(lambda s, i: (constraint(x[i], s, z=z[i], y=y[i])[1], None), constraint.init(x), calls)[0]


def test_the_running_dependence_is_the_same_however_rows_are_dealt(rng):
    z = rng.integers(2, size=12_800)
    y = z + rng.normal(size=z.shape)
    x, fitted = y + 1.2 * z + rng.normal(size=z.shape), cim.CirceConstraint.fit(z=z, y=y)
    truth = np.corrcoef(*(v - np.polyval(np.polyfit(y, v, 7), y) for v in (x, z)))[0, 1]
    by_domain, by_target = np.argsort(z, kind="stable").reshape(2, -1), np.argsort(y).reshape(4, -1)
    for parts in (np.arange(len(z))[None], by_domain, by_target):
        calls = rng.permuted(parts, axis=1).reshape(len(parts), -1, 64).swapaxes(0, 1).reshape(-1, 64)
        assert float(after_calls(fitted, x, z, y, calls).dependence) == pytest.approx(truth, abs=0.06)


def test_a_rare_class_counts_like_a_common_one_and_each_criterion_sees_its_own_rows(rng):
    z, y = rng.integers(2, size=12_800), (rng.random(12_800) < 0.1).astype(int)
    noise, calls = rng.normal(size=z.shape), np.arange(len(z)).reshape(-1, 256)

    def dependence(fitted, x):
        return float(after_calls(fitted, np.column_stack([x, x, x]), z, y, calls).dependence)

    odds, opportunity = (cim.CirceConstraint.fit(z=z, y=y, criterion=c) for c in CRITERIA[:2])
    in_common, in_rare = (noise + 2 * z * (y == c) for c in (0, 1))
    assert dependence(odds, in_rare) == pytest.approx(dependence(odds, in_common), rel=0.2)
    assert dependence(opportunity, in_common) < 0.1 < 0.4 < dependence(opportunity, in_rare)
    y = np.where(rng.random(z.shape) < 0.8, z, 1 - z)
    odds, parity = (cim.CirceConstraint.fit(z=z, y=y, criterion=c) for c in CRITERIA[::2])
    assert dependence(odds, 3 * y + noise) < 0.1 < 0.3 < dependence(parity, 3 * y + noise)


def test_decisions_are_indicators_with_a_gradient():
    chances, decisions = np.float32([[0.5, 0.4, 0.1], [0.3, 0.3, 0.4]]), jax.jit(step.decisions)
    np.testing.assert_allclose(decisions(chances), [[1, 0, 0], [0, 0, 1]], atol=1e-6)
    np.testing.assert_allclose(decisions(chances[:, :1] + 0.1), [[1], [0]], atol=1e-6)
    gradient = np.asarray(jax.jit(jax.grad(lambda p: decisions(p)[0, 1]))(chances))[0]
    assert gradient[0] < -1 and gradient[1] > 1


def test_z_features_are_centred_given_y_on_new_rows(constraint, rng):
    y, a = rng.normal(size=(2, 20_000, 1)).astype(np.float32)
    features = np.asarray(jax.jit(lambda c, z, y: c.z_side(z, c.y_side.encoding(y)))(constraint, np.sin(2 * y) + a, y))
    assert features[:, 0].var() == pytest.approx(1, abs=0.1)
    for part in np.array_split(np.argsort(y[:, 0]), 8):
        assert np.abs(features[part].mean(axis=0)).max() < 0.15


@pytest.mark.parametrize("size", [16, 256])
@pytest.mark.parametrize("correlation", [0, 0.5])
def test_the_running_dependence_is_the_partial_correlation(constraint, size, correlation, rng):
    y, a, b = rng.normal(size=(3, 25_600, 1)).astype(np.float32)
    x = 5 * y + correlation * a + math.sqrt(1 - correlation**2) * b
    calls = np.random.default_rng(1).permutation(size * (600 if size < 100 else 100)).reshape(-1, size)
    state = after_calls(constraint, x, np.sin(2 * y) + a, y, calls)
    assert float(state.dependence) == pytest.approx(correlation, abs=0.15 if size < 100 else 0.06)


def test_the_gradient_points_at_z_and_not_at_y(constraint, state, law):
    x, z, y = law.values()
    gradient = np.asarray(differentiated(x, constraint, state, z=z, y=y)[1])[:, 0]
    assert np.corrcoef(gradient, (z - np.sin(2 * y))[:, 0])[0, 1] > 0.7
    assert max(abs(np.corrcoef(gradient, f[:, 0])[0, 1]) for f in (y, y**2, np.sin(2 * y))) < 0.1


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_term_has_the_units_of_a_squared_error(constraint, state, law, unit):
    x, z, y = law.values()
    rescaled = watched(constraint, unit * x, z, y)
    term = constraint(unit * x, rescaled, z=z, y=y)[0]
    assert float(term) / unit**2 == pytest.approx(float(constraint(x, state, z=z, y=y)[0]), rel=0.01)


def test_the_units_of_z_and_y_and_the_names_of_classes_do_not_matter(law, rng):
    x, z, y = law.values()
    group = rng.integers(3, size=(ROWS, 1))
    found = []
    for zs, ys in ((np.hstack([z, group]), y), (np.hstack([1e4 * z + 1e5, 7 - 2 * group]), 1e-5 * y)):
        fitted = cim.CirceConstraint.fit(z=zs, y=ys, z_labels=[False, True])
        found.append(float(watched(fitted, x + (group == 1), zs, ys).dependence))
    assert found[0] > 0.3 and found[1] == pytest.approx(found[0], rel=0.02)


@pytest.mark.parametrize("how", ["mask", "weights"])
def test_padding_counts_for_nothing(constraint, state, law, how):
    x, z, y = law.values()
    plain, gradient = differentiated(x, constraint, state, z=z, y=y)
    x, z, y = (np.pad(values, ((0, 560), (0, 0)), constant_values=np.nan) for values in (x, z, y))
    kept = {how: (np.arange(len(x)) < ROWS) * (1 if how == "mask" else 7.0)}
    padded, padded_gradient = differentiated(x, constraint, state, z=z, y=y, **kept)
    assert_trees_close((padded, padded_gradient[:ROWS]), (plain, gradient), 1e-3)
    assert not padded_gradient[ROWS:].any()


@pytest.mark.parametrize(("shrink", "counts"), [(0.5, True), (1.0, False)])
def test_held_out_rows_count_only_when_the_model_has_memorised(constraint, state, law, shrink, counts):
    x, z, y = law.values()
    fair = shrink * np.hstack([1.12 * x[:, 1:], x[:, 1:]])  # as variable as x given y, and independent of z
    norms = []
    for held_out in ((fair[:400] / shrink, z[:400], y[:400]), (x[:400], z[:400], y[:400])):
        after = state._replace(moments=constraint.init(x).moments)
        for _ in range(60):
            after = constraint(fair, after, z=z, y=y, held_out=held_out)[1]
        norms.append(float(after.multipliers.integral[0, 0, 0]))
    assert (norms[1] > 1.5 * norms[0]) == counts


def test_weights_choose_the_law(rng):
    z, agrees = rng.integers(2, size=8000), rng.random(8000) < 0.8
    x, fitted = np.where(agrees, z, 1 - z) * 1.0, cim.CirceConstraint.fit(z=z, y=None)
    assert watched(fitted, x, z, None).dependence > 0.5
    state = fitted.init(x)
    for rows in np.arange(8000).reshape(40, -1):
        state = fitted(x[rows], state, z=z[rows], y=None, weights=np.where(agrees, 1, 4)[rows])[1]
    assert state.dependence < 0.1


@pytest.mark.parametrize("role", ["x", "z", "y", "weights"])
def test_a_batch_that_is_not_finite_shows_and_leaves_the_state(constraint, state, law, role):
    rows = {name: np.array(values[:128]) for name, values in {**law, "weights": np.ones(ROWS)}.items()}
    rows[role][3] = np.inf
    term, after = constraint(rows.pop("x"), state, **rows)
    assert np.isnan(term)
    assert_trees_close(after, state, 0)


def test_an_empty_batch_adds_nothing(constraint, state, law):
    x, z, y = (values[:128] for values in law.values())
    term, after = constraint(x, state, z=z, y=y, mask=np.zeros(128, bool))
    assert term == 0
    assert_trees_close(after, state, 0)


def test_one_wild_feature_does_not_hide_the_dependence(constraint, state, law):
    x, z, y = law.values()
    wild = np.where(np.arange(ROWS)[:, None] % 500 == 0, 300, x)
    assert watched(constraint, wild, z, y).dependence > 0.5 * state.dependence > 0.15


@pytest.mark.parametrize("case", ["collapsed features", "constant z", "z is y"])
@pytest.mark.filterwarnings("ignore:z alone")
def test_degenerate_rows_give_finite_gradients(case, law):
    x, z, y = (values[:300] for values in law.values())
    x, z = (0 * x if case == "collapsed features" else x), {"constant z": 0 * z + 0.1, "z is y": y}.get(case, z)
    fitted = cim.CirceConstraint.fit(z=z, y=y)
    state = fitted.init(x)
    for rows in np.random.default_rng(0).integers(300, size=(11, 64)):
        (_, state), gradient = differentiated(x[rows], fitted, state, z=z[rows], y=y[rows])
    assert state.calls.sampling.calls == 11 and np.isfinite(gradient).all()


def test_a_model_that_never_responds_cannot_overflow_the_multipliers(constraint, state, law):
    x, z, y = (values[:32] for values in law.values())
    last, terms = jax.lax.scan(lambda s, _: constraint(x + 5 * z, s, z=z, y=y)[::-1], state, length=8000)
    assert np.isfinite(terms).all() and np.linalg.norm(last.multipliers.integral) > 1e7


def test_it_is_a_pytree_with_full_precision_products(constraint, state, law):
    x, z, y = (values[:64] for values in law.values())

    def call(constraint, x):
        return constraint(x, state, z=z, y=y)[0]

    terms = jax.jit(jax.vmap(call, (None, 0)))(constraint, np.stack([x, -x]))
    np.testing.assert_allclose(terms, [call(constraint, x), call(constraint, -x)], rtol=1e-3)
    program = str(jax.make_jaxpr(jax.grad(call, 1))(constraint, x))
    assert program.count("dot_general") == program.count("precision=(Precision.HIGHEST, Precision.HIGHEST)") > 0


def test_it_goes_on_from_saved_files(constraint, state, law, tmp_path):
    x, z, y = law.values()
    constraint.save(tmp_path / "constraint")
    constraint.save_state(tmp_path / "state", state)
    loaded = cim.CirceConstraint.load(tmp_path / "constraint")
    for again, its_state in (
        (loaded, loaded.load_state(tmp_path / "state")),
        pickle.loads(pickle.dumps((constraint, state))),
    ):
        assert_trees_close(again(x, its_state, z=z, y=y), constraint(x, state, z=z, y=y), 0)
    with pytest.raises(ValueError, match="not a constraint's state"):
        loaded.load_state(tmp_path / "constraint")
    with pytest.raises(ValueError, match="another constraint"):
        cim.CirceConstraint.fit(z=-z, y=y).load_state(tmp_path / "state")


@pytest.mark.parametrize("classes", [False, True])
def test_fit_warns_when_z_gives_y_away(classes, rng):
    y = rng.integers(4, size=500) if classes else rng.normal(size=500)
    with pytest.warns(OverlapWarning, match="gives y away"):
        cim.CirceConstraint.fit(z=y**3 + 0.01 * rng.normal(size=500), y=y)


def test_fit_asks_whether_many_integers_are_classes(rng):
    with pytest.warns(UserWarning, match="y_labels=False"):
        cim.CirceConstraint.fit(z=rng.integers(2, size=300), y=rng.integers(18, 80, size=300))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, s, x, z, y: c.fit(z=z, y=y, tolerance=5), "tolerance is an effect size"),
        (lambda c, s, x, z, y: c.fit(z=z, y=y, training_rows=0), "training_rows"),
        (lambda c, s, x, z, y: c.fit(z=z, y=y, criterion="equal_opportunity"), "needs two classes"),
        (lambda c, s, x, z, y: c.fit(z=z, y=y, weights=z[:, 0]), "none of them negative"),
        (lambda c, s, x, z, y: c.fit(z=z * np.nan, y=y), "missing or infinite"),
        (lambda c, s, x, z, y: c.fit(z=np.arange(9000) % 3000, y=None, z_labels=True), "3,000 classes"),
        (lambda c, s, x, z, y: c.init(np.zeros((2, 5000))), "4,096 columns"),
        (lambda c, s, x, z, y: c(x, None, z=z, y=y), "constraint.init"),
        (lambda c, s, x, z, y: c(z, s, z=z, y=y), "state was made for"),
        (lambda c, s, x, z, y: c(x, s, z=x, y=y), "z has 2 columns"),
        (lambda c, s, x, z, y: c(x, s, z=z, y=None), "needs y"),
        (lambda c, s, x, z, y: c(x, s, z=z[1:], y=y), "different lengths"),
        (lambda c, s, x, z, y: c(x[:1], s, z=z[:1], y=y[:1]), "too small"),
        (lambda c, s, x, z, y: c(x, s, z=z, y=y, weights=z), "must not be negative"),
        (lambda c, s, x, z, y: c(x, s, z=z, y=y, held_out=x), "held_out must be"),
    ],
)
def test_mistakes_are_named(call, message, constraint, state, law):
    with pytest.raises(ValueError, match=message):
        call(constraint, state, *law.values())


def test_values_beyond_single_precision_are_refused():
    y = np.linspace(1, 2, 20)
    with pytest.raises(ValueError, match="beyond single precision"):
        cim.CirceConstraint.fit(z=1e45 * y, y=np.sin(9 * y))
