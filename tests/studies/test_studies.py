import json

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from scipy.spatial.distance import cdist

from ci_measures.kernels import Gaussian
from ci_measures.runs.sweeps import sweep
from ci_measures.studies import level_and_power as study
from ci_measures.studies import paper
from ci_measures.system import overrides
from experiments.figures import published


def summary_of(folder, **fields):
    study.run(overrides.updated(study.default_config(), fields), folder)
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("name", ["circle", "squared", "rat", "cars"])
def test_a_papers_config_has_its_protocol_beside_our_defaults(name, tmp_path):
    config, names = overrides.load_file(str(ROOT / "configs" / f"{name}.py"))
    jobs = sweep.plan(config, names["get_sweep"](), tmp_path, study.check)
    kinds = {(job.config.protocol, job.config.method, job.config.split_z) for job in jobs}
    assert kinds >= {("paper", "splitkci", True), ("paper", "splitkci", False), ("defaults", "auto", False)}


def test_the_papers_ridge_is_the_best_of_its_grid_by_refitting_without_each_row(rng):
    y = rng.normal(size=(40, 1))
    targets = np.sin(2 * y) + 0.3 * rng.normal(size=(40, 1))
    errors = {}
    for width in (0.1, 1.0, 5.0):
        gram = np.exp(-cdist(y, y, "sqeuclidean") / (2 * width**2))
        for ridge in np.finfo(np.float32).eps * np.logspace(1, 7, 7) * np.linalg.norm(gram, 2):
            others = [np.delete(np.arange(40), row) for row in range(40)]
            left_out = [
                gram[row, kept] @ np.linalg.solve(gram[np.ix_(kept, kept)] + 40 * ridge * np.eye(39), targets[kept])
                for row, kept in enumerate(others)
            ]
            fitted = gram @ np.linalg.solve(gram + 40 * ridge * np.eye(40), targets)
            errors[((targets - left_out) ** 2).mean()] = fitted
    regressor = paper._PaperRidge([Gaussian(width) for width in (0.1, 1.0, 5.0)], intercept=False, tolerance=0)
    np.testing.assert_allclose(regressor.fit(y, targets).predict(y), errors[min(errors)], atol=1e-4)


def test_circe_loses_its_level_under_the_papers_protocol_and_splitkci_does_not(tmp_path):
    fields = {"law": "circle", "rows": 200, "test_rows": 100, "repeats": 40, "protocol": "paper"}
    circe = summary_of(tmp_path / "circe", **fields, method="circe", null="gamma")
    split = summary_of(tmp_path / "split", **fields, method="splitkci", split_z=True)
    assert circe["rejection_rate"] > 0.4 and split["rejection_rate"] < 0.2 and split["median_test_rows"] == 100


@pytest.mark.parametrize("method", ["splitkci", "gcm"])
def test_the_papers_car_protocol_finds_a_surcharge_and_not_its_permutation(method, tmp_path, rng):
    risk = rng.uniform(100, 300, 600)
    minority = rng.random(600) < risk / 400
    columns = {"state_risk": risk, "minority": minority, "zipcode": np.arange(600), "companies_name": "one"}
    premium = 3 * risk + 60 * minority + rng.normal(0, 30, 600)
    pd.DataFrame({**columns, "combined_premium": premium}).to_csv(tmp_path / "ca-per-zip.csv", index=False)
    fields = {"law": "cars:ca", "data_dir": str(tmp_path), "protocol": "paper", "method": method, "repeats": 5}
    real = summary_of(tmp_path / "real", **fields, dependent=True)
    assert real["greatest_pvalue"] < 0.01 and real["median_test_rows"] == 180
    assert summary_of(tmp_path / "null", **fields)["median_pvalue"] > 0.05


@pytest.mark.parametrize("fields", [{"law": "talk", "method": "kci"}, {"law": "circle", "method": "auto"}])
def test_the_papers_protocol_refuses_what_the_paper_did_not_run(fields):
    with pytest.raises(ValueError, match="protocol='paper'"):
        study.check(overrides.updated(study.default_config(), {**fields, "protocol": "paper"}))


def test_only_the_papers_protocol_is_held_to_a_published_value():
    shared = {"method": "circe", "null": "gamma", "dependent": False, "rows": 200, "repeats": 400}
    runs = pd.DataFrame({**shared, "protocol": ["paper", "paper", "defaults"], "rejection_rate": [0.54, 0.52, 0.6]})
    table = published.compared("circle", runs)  # 0.60 is published, and two standard errors are 0.05
    assert table["agrees"][:2].tolist() == [True, False] and table.loc[2, ["published", "agrees"]].isna().all()


def test_more_test_rows_than_rows_are_refused_before_any_run():
    config = study.default_config()
    config.update(method="kci", rows=200, test_rows=500)
    with pytest.raises(ValueError, match="test_rows=500"):
        study.check(config)


def test_a_dsprites_point_agrees_within_its_seeds_error_and_our_defaults_have_none():
    def verdict(protocol, errors):
        setting = {"task.law": "linear", "regularizer.name": "circe", "regularizer.gamma": 1000.0}
        runs = pd.DataFrame({"protocol": protocol, **setting, "ood_mse": errors})
        return published.compared_on_dsprites(runs).iloc[0]

    # The published 0.039 is 0.011 from the mean of either.
    assert verdict("paper", [0.04, 0.05, 0.06])["agrees"] and not verdict("paper", [0.049, 0.05, 0.051])["agrees"]
    assert verdict("defaults", [0.039, 0.039])[["published", "agrees"]].isna().all()
