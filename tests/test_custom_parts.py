"""Any regressor goes wherever one is taken, and a user's own kernel, penalty and test go where the library's do."""

import dense
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer
from sklearn.svm import SVR

import ci_measures as cim
from ci_measures.datasets import laws
from ci_measures.kernels import Gaussian, Linear
from ci_measures.regression import Additive, KernelMixture, KernelRidge, LearnedKernel, LeaveOneOut

Y, A, B = np.random.default_rng(1).uniform(-1.7, 1.7, size=(3, 240, 1))
CURVE = 2 * np.cos(2 * Y)  # which a linear regression leaves in both residuals
X, Z, DEPENDENT = CURVE + A / 2, CURVE + B / 2, CURVE + (A + 2 * B) / 4
LINEAR = KernelRidge(Linear() + 1, 1e-6)


class Cauchy(cim.kernels.Kernel):
    scale: float

    def gram(self, a, b):
        return 1 / (1 + jnp.square((a[:, None] - b[None]) / self.scale).sum(axis=2))


class Waves(cim.Module):
    """A regressor whose fit is a pytree."""

    weights: jax.Array | None = None

    def _design(self, y):
        return jnp.cos(y * jnp.arange(10.0)[None])

    def fit(self, y, targets):
        design = self._design(y)
        return Waves(jnp.linalg.solve(design.T @ design + 0.1 * jnp.eye(10), design.T @ targets))

    def predict(self, y):
        return self._design(y) @ self.weights


class Polynomials:
    """One that is plain NumPy, and keeps its fit in itself."""

    def fit(self, y, targets):
        self.weights = np.polynomial.polynomial.polyfit(y[:, 0], targets, 8)
        return self

    def predict(self, y):
        return np.polynomial.polynomial.polyval(y[:, 0], self.weights).T


REGRESSORS = {
    "LeaveOneOut": LeaveOneOut(),
    "KernelRidge": KernelRidge(Cauchy(0.7), 1e-4),
    "LearnedKernel": LearnedKernel(steps=5),
    "Additive": Additive(),
    "KernelMixture": KernelMixture(rank=64),
    "Waves": Waves(),
    "Polynomials": Polynomials(),
    "Pipeline": make_pipeline(SplineTransformer(8), Ridge(0.01)),
}
UNSAVABLE = "Polynomials", "Pipeline"


def evaluate(penalty, *features):
    return jax.jit(jax.vmap(lambda p, x: p(x, z=Z, y=Y), (None, 0)))(penalty, np.stack(features))


def saved_and_loaded(fitted, folder):
    fitted.save(folder / "saved")
    return type(fitted).load(folder / "saved")


@pytest.mark.parametrize(
    ("cls", "name"),
    [*((cim.Circe, name) for name in REGRESSORS), (cim.NormalizedCirce, "Pipeline"), (cim.Gcm, "Additive")],
)
def test_a_penalty_takes_any_regressor(cls, name, tmp_path):
    penalty = cls.fit(z=Z, y=Y, regressor=REGRESSORS[name])
    if name in UNSAVABLE:
        with pytest.raises(ValueError, match="nothing is pickled"):
            penalty.save(tmp_path / "saved")
        assert not list(tmp_path.iterdir())
    else:
        penalty = saved_and_loaded(penalty, tmp_path)
    independent, dependent = evaluate(penalty, X, B)
    assert dependent > 4 * abs(independent)


@pytest.mark.parametrize("cls", [cim.Circe, cim.NormalizedCirce, cim.Gcm])
def test_a_penalty_uses_the_regressor_that_it_is_given(cls):
    fitted = cls.fit(z=Z, y=Y, regressor=LINEAR)
    circes = getattr(fitted, "members", [fitted])
    for mean in [fitted.z_mean] if cls is cim.Gcm else [circe.embedding for circe in circes]:
        assert mean.kernel.parts[0].__class__ is Linear and mean.ridge == np.float32(1e-6)


@pytest.mark.parametrize("name", ["KernelRidge", "Additive", "KernelMixture", "Waves", "Pipeline", "linear"])
def test_the_constraint_takes_any_regressor(name, tmp_path):
    constraint = cim.CirceConstraint.fit(z=Z, y=Y, regressor=REGRESSORS.get(name, LINEAR))
    if name not in UNSAVABLE:
        constraint = saved_and_loaded(constraint, tmp_path)
    residuals = jax.jit(lambda c, z, y: c.z_side(z, c.y_side.encoding(y)))(constraint, Z, Y)
    assert (abs(np.corrcoef(residuals[:, 0], B[:, 0])[0, 1]) > 0.85) == (name != "linear")


@pytest.mark.parametrize(
    ("method", "name"),
    [
        *(("kci", name) for name in REGRESSORS),
        *((method, name) for method in ("auto", "splitkci", "gcm") for name in ("Additive", "Waves", "Pipeline")),
    ],
)
def test_a_test_takes_any_regressor(method, name):
    independent, dependent = (cim.ci_test(x, Z, Y, method=method, regressor=REGRESSORS[name]) for x in (X, DEPENDENT))
    assert independent.pvalue > 0.05 > 0.01 > dependent.pvalue
    assert independent.to_json() and min(regression.r_squared for regression in independent.regressions) > 0.3


@pytest.mark.parametrize("method", ["kci", "splitkci", "circe", "gcm", "rbpt2"])
def test_a_test_uses_and_names_the_regressor_that_it_is_given(method):
    own, foreign = (cim.ci_test(X, Z, Y, method=method, regressor=r, split=0.5) for r in (LINEAR, Ridge(1e-6)))
    assert own.statistic == pytest.approx(foreign.statistic, rel=1e-3) and own.pvalue < 0.01
    assert "Linear" in own.regressions[0].kernel and foreign.regressions[0].kernel == "Ridge"


def test_a_forest_is_cross_fitted_and_seeded_and_left_as_it_was():
    forest = RandomForestRegressor(10)
    first, second = (cim.ci_test(X, Z, Y, method="gcm", regressor=(forest, SVR())) for _ in range(2))
    assert first == second and not hasattr(forest, "estimators_")
    assert first.regressions[0].kernel == "RandomForestRegressor, cross-fitted in 5 folds"
    assert first.regressions[0].r_squared < 1 - (A / 2).var() / X.var()  # which a fit to its own rows would exceed


def test_the_default_test_learns_from_a_regressor_what_it_cannot_find_itself(rng):
    class Knowing:
        def fit(self, y, targets):
            return self

        def predict(self, y):
            return np.sign(y[:, :4].prod(axis=1))

    y, (a, b) = rng.normal(size=(300, 6)), rng.normal(size=(2, 300))
    x, z = (Knowing().predict(y) + noise / 2 for noise in (a, b))
    assert cim.ci_test(x, z, y, regressor=Knowing()).pvalue > 0.01
    assert cim.ci_test(x, z + a / 4, y, regressor=Knowing()).pvalue < 1e-6 < 0.01 < cim.ci_test(x, z + a / 4, y).pvalue


def test_a_rough_regressor_does_not_spoil_the_default_test(rng):
    sample = laws.CALIBRATION["wave"](rng, 300, False)
    assert cim.ci_test(*sample, regressor=KNeighborsRegressor(10)) == cim.ci_test(*sample)


def test_a_users_regressor_is_traced_in_a_direct_call():
    method = cim.methods.Gcm(regressor=Waves(), split=np.arange(120))
    expected = cim.ci_test(DEPENDENT, Z, Y, method=method).statistic
    assert jax.jit(method)(jax.random.key(0), DEPENDENT, Z, Y).statistic == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("predict", "message"), [(lambda y: y[:5], "must return shape"), (lambda y: y * np.nan, "not finite")]
)
def test_a_faulty_regressor_is_named(predict, message):
    faulty = type("Faulty", (), {"fit": lambda self, y, targets: self, "predict": lambda self, y: predict(y)})
    with pytest.raises(ValueError, match=message):
        cim.ci_test(X, Z, Y, method="gcm", regressor=faulty())


def test_a_kernel_needs_only_its_gram(tmp_path):
    kernel, gram = Cauchy(2.0), lambda a: 1 / (1 + (a - a.T) ** 2 / 4)
    np.testing.assert_allclose((kernel * Linear() + 1)(Y), gram(Y) * (Y @ Y.T) + 1, rtol=1e-12)
    hsic = cim.ci_test(X, Z, method="hsic", kernel_x=kernel, kernel_z=kernel)
    assert hsic.statistic == pytest.approx(dense.pairing(gram(X), gram(Z)), rel=1e-4) and hsic.kernels.x == "Cauchy(2)"

    def fit(scale, **options):
        kernels = dict.fromkeys(("kernel_x", "kernel_y", "kernel_z"), Cauchy(scale))
        return cim.Circe.fit(z=Z, y=Y, ridge=0.01, **kernels, **options)

    value, slope = jax.jit(jax.value_and_grad(lambda scale: fit(scale, rank=24)(B, z=Z, y=Y)))(2.0)
    call = jax.jit(lambda penalty: penalty(B, z=Z, y=Y))
    low, middle, high = (call(saved_and_loaded(fit(scale), tmp_path)) for scale in (1.95, 2.0, 2.05))
    np.testing.assert_allclose([value, slope], [middle, (high - low) / 0.1], rtol=0.02)


def test_a_users_penalty_is_saved_and_must_be_defined_to_load(tmp_path):
    class Covariance(cim.Penalty):
        mean: cim.regression.ConditionalMean

        @classmethod
        def fit(cls, *, z, y):
            return cls(LeaveOneOut(Cauchy(1.0)).fit(y, z))

        def __call__(self, features, *, z, y):
            return jnp.mean(features * (z - self.mean.predict(y))) ** 2

    penalty = Covariance.fit(z=Z, y=Y)
    penalty.save(tmp_path / "saved")
    loaded = cim.Penalty.load(tmp_path / "saved")
    assert type(loaded) is Covariance
    np.testing.assert_allclose(evaluate(loaded, X, B), [penalty(x, z=Z, y=Y) for x in (X, B)], rtol=1e-3, atol=1e-6)
    Covariance.__name__ = "Renamed"
    with pytest.raises(ValueError, match=r"Covariance\(mean\), from test_custom_parts.py"):
        cim.Penalty.load(tmp_path / "saved")


def test_a_users_test_runs_in_ci_test():
    class Correlation(cim.methods.Method):
        scale: float = 1.0

        def __call__(self, key, x, z, y):
            x, z, y = map(np.asarray, (x, z, y))
            x, z = ((values - Polynomials().fit(y, values).predict(y))[:, 0] for values in (x, z))
            statistic, pvalue = scipy.stats.pearsonr(x, z)
            return cim.methods.Outcome(abs(statistic), self.scale * pvalue)

    independent, dependent = (cim.ci_test(x, Z, Y, method=Correlation()) for x in (X, DEPENDENT))
    assert independent.pvalue > 0.05 and dependent.pvalue < 1e-10 and dependent.effect_size > 0.5
    assert dependent.method == "Correlation" and "no check was made" in str(dependent) and dependent.plot()
    with pytest.raises(ValueError, match="and the p-value -"):
        cim.ci_test(X, Z, Y, method=Correlation(), scale=-1.0)
    with pytest.raises(ValueError, match="cannot use groups"):
        cim.ci_test(X, Z, Y, method=Correlation(), groups=np.arange(240) // 2)


@pytest.mark.parametrize("method", ["gcm", "rbpt2", "kci"])
def test_giving_kernel_y_keeps_a_tests_intercept(method):
    def result(shift, **options):
        return cim.ci_test(X + shift, Z + shift, Y, method=method, kernel_y=Linear(), split=0.5, **options)

    assert result(100).statistic == pytest.approx(result(0).statistic, rel=1e-6)
    assert not any("no intercept" in regression.kernel for regression in result(100).regressions)
    assert all("no intercept" in regression.kernel for regression in result(100, ridge=0.01).regressions[1:])


def test_giving_kernel_y_keeps_a_penaltys_intercept():
    call = jax.jit(lambda penalty, z: penalty(X, z=z, y=Y))
    near, far = (call(cim.Gcm.fit(z=z, y=Y, kernel_y=Gaussian(0.3)), z) for z in (Z, Z + 100))
    assert far == pytest.approx(float(near), abs=0.01)
