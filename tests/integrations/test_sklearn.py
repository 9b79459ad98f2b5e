"""`CirceClassifier` and `CirceRegressor`."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import ci_measures as cim
from ci_measures.integrations.sklearn import CirceClassifier, CirceRegressor, DependenceWarning
from experiments import adult

pytestmark = pytest.mark.filterwarnings("ignore:fit got no sensitive_features")
MODELS = ["lightgbm", "mlp"]
SMALL_TREES = {"num_leaves": 8, "n_jobs": 1}


def people(rng, rows, classes):
    """Group and age shift the better of two measurements."""
    label = rng.integers(classes, size=rows) if classes else rng.normal(size=rows)
    group, (age, first, second) = rng.random(rows) < 0.3, rng.normal(size=(3, rows))
    inputs = pd.DataFrame({"shifted": label + group + 0.4 * age + 0.3 * first, "plain": label + 0.7 * second})
    protected = pd.DataFrame({"group": np.where(group, "a", "b"), "age": 1e9 + age})
    return inputs, np.array(list("ABC"))[label] if classes else 1e3 + 50 * label, protected


@pytest.mark.parametrize(
    ("model", "classes"), [("lightgbm", 2), ("lightgbm", 3), ("lightgbm", 0), ("mlp", 3), ("mlp", 0)]
)
def test_predictions_on_new_rows_lose_their_dependence(model, classes, rng, request):
    if model == "lightgbm":  # every round runs the constraint on all rows
        request.getfixturevalue("optimised")
    (inputs, target, protected), (new, truth, new_protected) = people(rng, 3000, classes), people(rng, 3000, classes)
    options = {"model_params": SMALL_TREES} if model == "lightgbm" else {"steps": 500, "model_params": {"hidden": [16]}}
    estimator = (CirceClassifier if classes else CirceRegressor)(model, **options)
    fair, plain = clone(estimator).fit(inputs, target, protected), estimator.set_params(model="lightgbm")
    plain.set_params(steps=30, model_params=SMALL_TREES).fit(inputs, target)
    for column in protected:
        before, after = (cim.ci_test(e.predict(new), new_protected[column], truth).effect_size for e in (plain, fair))
        assert after < 0.5 * before and after < 0.12
    assert fair.verdict_ != "beyond" and fair.score(new, truth) > {2: 0.72, 3: 0.62, 0: 0.6}[classes]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fair)).predict(new), fair.predict(new))


@pytest.mark.parametrize("kind", [CirceClassifier, CirceRegressor])
def test_scikit_learns_checks(kind):
    check_estimator(kind(steps=20, model_params={"n_jobs": 1}), on_skip=None)


def test_a_search_over_a_pipeline_routes_the_sensitive_features(rng):
    inputs, target, protected = people(rng, 1200, 0)
    pipeline = make_pipeline(StandardScaler(), CirceRegressor(steps=60, model_params=SMALL_TREES))
    search = GridSearchCV(pipeline, {"circeregressor__tolerance": [0.0, 0.9]}, cv=2, refit=False, error_score="raise")
    with sklearn.config_context(enable_metadata_routing=True):
        strict, lax = search.fit(inputs, target, sensitive_features=protected.group).cv_results_["mean_test_score"]
    assert strict < lax - 0.01


def favoured(rng, rows, districts=2, positives=(0.5, 0.5)):
    """Odd districts get a higher first measurement."""
    z = rng.integers(districts, size=rows)
    y = rng.random(rows) < np.take(positives, z % 2)
    return np.column_stack([1.5 * (y + z % 2), y]) + rng.normal(size=(rows, 2)), y, z


def gap(model, inputs, y, z, rows=None):
    decided, is_odd = model.predict(inputs), z % 2 == 1
    return max(abs(decided[r & is_odd].mean() - decided[r & ~is_odd].mean()) for r in rows or (y, ~y))


def test_copies_are_weights_and_the_order_of_rows_is_nothing(rng):
    (inputs, y, z), counts = favoured(rng, 2000), rng.integers(4, size=2000)
    copies, estimator = rng.permutation(np.repeat(np.arange(2000), counts)), CirceClassifier(model_params=SMALL_TREES)
    weighted = clone(estimator).fit(inputs, y, z, sample_weight=counts)
    copied = estimator.fit(inputs[copies], y[copies], z[copies])
    np.testing.assert_array_equal(copied.predict_proba(inputs), weighted.predict_proba(inputs))
    assert copied.audit_.rows == np.count_nonzero(counts) and gap(copied, *favoured(rng, 8000)) < 0.1
    assert copied.feature_importances_.shape == (2,) and copied.feature_importances_.sum() == pytest.approx(1)


def test_the_verdict_is_on_units_that_were_not_trained_on(rng):
    """Each person's five rows differ by next to nothing, so trees know the label of one from another."""
    (inputs, y, z), person = favoured(rng, 2000), np.repeat(np.arange(2000), 5)
    rows = inputs[person] + 1e-6 * rng.normal(size=(10_000, 2)), y[person], z[person]
    estimator = CirceClassifier(steps=1, model_params=SMALL_TREES)
    with pytest.warns(DependenceWarning, match="rows that were not trained on"):
        assert estimator.fit(*rows, groups=person).verdict_ == "beyond"
    assert estimator.audit_.groups == 2000
    estimator.set_params(steps=150, model_params={"n_jobs": 1}).fit(*rows, groups=person)
    assert estimator.verdict_ != "beyond" and gap(estimator, *favoured(rng, 8000)) < 0.12


def test_many_groups_that_are_known_on_some_rows(rng):
    inputs, y, z = favoured(rng, 5000, districts=12)
    is_known = rng.random(5000) < 0.5
    fitted = CirceClassifier(steps=150, model_params=SMALL_TREES).fit(inputs, y, np.where(is_known, z, np.nan))
    assert fitted.audit_.rows == is_known.sum() and gap(fitted, *favoured(rng, 8000, districts=12)) < 0.1


def test_demographic_parity_evens_out_the_decisions_whatever_the_class(rng):
    estimator = CirceClassifier(criterion="demographic_parity", steps=150, model_params=SMALL_TREES)
    estimator.fit(*favoured(rng, 5000, positives=(0.4, 0.6)))
    assert gap(estimator, *favoured(rng, 8000, positives=(0.4, 0.6)), rows=[True]) < 0.07
    assert estimator.verdict_ == "within"


@pytest.mark.parametrize("model", MODELS)
def test_class_weights_and_row_weights_move_the_odds(model, rng):
    inputs, y = rng.normal(size=(3000, 1)), rng.random(3000) < 0.2
    options = {"steps": 150, "learning_rate": 0.05, "model_params": {"hidden": []} if model == "mlp" else SMALL_TREES}
    by_class = CirceClassifier(model, class_weight="balanced", **options).fit(inputs, y)
    by_row = CirceClassifier(model, **options).fit(inputs, y, sample_weight=np.where(y, 4, 1))
    for fitted in (by_class, by_row):
        assert fitted.predict_proba(inputs)[:, 1].mean() == pytest.approx(0.5, abs=0.06)
    assert by_row.verdict_ is None and hasattr(by_row, "feature_importances_") == (model == "lightgbm")


@pytest.fixture
def mixed(rng):
    town, is_member, day, size = rng.integers(3, size=400), rng.random(400) < 0.5, *rng.integers(100, size=(2, 400))
    columns = {
        "town": np.array(["Ayr", "Bath", None])[town],
        "code": pd.Categorical(rng.choice([7, 11], 400)),
        "member": is_member,
        "day": np.datetime64("2024-01-01") + day,
        "size": pd.array(np.where(size < 10, None, size), "Int64"),
    }
    return pd.DataFrame(columns), np.array([0, 2, 1])[town] + is_member + day / 50 + (columns["code"] == 7)


@pytest.mark.parametrize("model", MODELS)
def test_mixed_frames_are_read_alike_in_any_rows(model, mixed):
    frame, target = mixed
    estimator = CirceRegressor(model, steps=150, learning_rate=0.03)
    expected = estimator.fit(frame, target).predict(frame)
    assert estimator.score(frame, target) > 0.9
    np.testing.assert_array_equal(clone(estimator).fit(frame, target).predict(frame), expected)
    np.testing.assert_allclose(estimator.predict(frame[::-1]), expected[::-1])
    np.testing.assert_allclose(estimator.predict(pl.from_pandas(frame.astype({"code": int}))), expected)
    row = frame.town.isna().argmax()
    np.testing.assert_allclose(estimator.predict(frame.iloc[[row]]), expected[[row]])
    with pytest.warns(UserWarning, match="town has levels that fit never saw, such as 'York', in 1 rows"):
        np.testing.assert_allclose(estimator.predict(frame.iloc[[row]].assign(town="York")), expected[[row]])
    with pytest.raises(ValueError, match="size must hold numbers"):
        estimator.predict(frame.assign(size="large"))
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame[frame.columns[::-1]])


def test_a_fit_without_sensitive_features_warns_and_a_failed_one_leaves_no_model(mixed):
    with pytest.warns(UserWarning, match="not constrained"):
        estimator = CirceRegressor(steps=2).fit(*mixed)
    with pytest.raises(ValueError, match="is constant"):
        estimator.fit(*mixed, np.ones(400))
    with pytest.raises(NotFittedError):
        estimator.predict(mixed[0])


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"model": "lightgmb"}, None, "did you mean 'lightgbm'"),
        ({"tolerance": 1.0}, None, "tolerance must be"),
        ({"steps": 0}, None, "steps must be"),
        ({"model_params": {"num_leafs": 4}}, None, "did you mean 'num_lea"),
        ({"model_params": {"n_estimators": 4}}, None, "cannot set n_estimators"),
        ({"model_params": {"is_unbalance": True}}, None, "with class_weight"),
        ({"model_params": {"neg_bagging": 0.1}}, None, "with class_weight"),
        ({"class_weight": {"A": 0, "B": 1}}, None, "class_weight must be positive"),
        ({"criterion": "equalised_odds"}, None, "did you mean 'equalized_odds'"),
        ({"margin": 0}, None, "margin must be"),
        ({}, lambda x, y, z: (x, y, z, x.plain), "sample_weight must be"),
        ({}, lambda x, y, z: (x, y, z, None, z.group), "groups has 2 units"),
        ({"model": "mlp", "model_params": {"hiden": [4]}}, None, "did you mean 'hidden'"),
        ({}, lambda x, y, z: (x, y, z[::-1]), "different indexes"),
        ({}, lambda x, y, z: (x, y, z.to_numpy()[1:]), "different lengths"),
        ({}, lambda x, y, z: (x, y, z.assign(age=np.nan)), "age is constant or missing"),
        ({}, lambda x, y, z: (x[:30], y[:30], z[:30]), "too few rows"),
        ({}, lambda x, y, z: (x.assign(name=x.plain.map("id{}".format)), y, z), "identifiers"),
        ({}, lambda x, y, z: (0 * x, y, None), "no column of X varies"),
    ],
)
def test_bad_input_is_refused(options, change, message, rng):
    data = people(rng, 100, 2)
    with pytest.raises(ValueError, match=message):
        CirceClassifier(**options).fit(*(change(*data) if change else data))


def test_adult_keeps_its_accuracy_at_a_small_gap(shared, optimised):
    study = adult.STUDIES["adult"](shared("data/adult").parent)
    seen, unseen = adult.split(study, 0)
    estimator = CirceClassifier(model_params={"n_jobs": 1}).fit(*(part.iloc[seen] for part in study[:3]))
    figures = adult.figures(study, unseen, estimator.predict(study.inputs.iloc[unseen]))
    assert figures["accuracy"] > 0.86 and figures["fpr_gap"] < 0.04 and figures["tpr_gap"] < 0.07


@pytest.mark.filterwarnings("error:.*never saw", "ignore:.*not constrained")
def test_levels_survive_the_changes_of_type_that_pandas_makes(rng):
    table = pd.DataFrame({"kind": pd.Categorical(rng.integers(3, size=200)), "flag": rng.random(200) < 0.5})
    model = CirceRegressor(steps=5).fit(table, table["kind"].astype(int) + table["flag"])
    np.testing.assert_array_equal(model.predict(table.astype(float)), model.predict(table))


def test_a_few_held_out_rows_do_not_ruin_the_network_when_z_says_little_of_y(shared):
    study = adult.STUDIES["student"](shared("data/student").parent)
    seen, unseen = adult.split(study, 4)
    estimator = CirceRegressor("mlp").fit(*(part.iloc[seen] for part in study[:3]))
    assert estimator.score(study.inputs.iloc[unseen], study.target.iloc[unseen]) > -0.3  # the R² of a constant is 0


@pytest.mark.parametrize("keyword", ["sample_weight", "groups"])
def test_a_regressor_is_judged_on_weighted_or_grouped_rows(keyword, rng):
    inputs, z = rng.normal(size=(200, 2)), rng.integers(2, size=200)
    given = {keyword: rng.uniform(0.5, 2, 200) if keyword == "sample_weight" else np.arange(200) // 2}
    model = CirceRegressor(steps=20, learning_rate=0.1).fit(inputs, inputs[:, 0] + rng.normal(size=200), z, **given)
    assert model.verdict_ == "inconclusive" and model.audit_.groups == (100 if keyword == "groups" else None)
