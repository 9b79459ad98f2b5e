"""Measure the scikit-learn estimators at their defaults on Adult, Communities and Student, beside their baselines."""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from absl import app

import ci_measures as cim
from ci_measures.cli.main import Parser, guarded
from ci_measures.core import checks
from ci_measures.integrations.sklearn import CirceClassifier, CirceRegressor
from ci_measures.system.optional import require
from experiments import keep_flags

_ADULT_COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation", "relationship"),
    *("race", "sex", "capital-gain", "capital-loss", "hours-per-week", "native-country", "income"),
)
_ADULT_TRAINING_ROWS = 22_000
_TRAINING_SHARE = 0.7  # of the small tables


class Study(NamedTuple):
    inputs: pd.DataFrame
    target: pd.Series
    protected: pd.DataFrame
    training_rows: int

    @property
    def is_classification(self) -> bool:
        return self.target.dtype == bool


def _study(table: pd.DataFrame, target: str, protected: list[str], training_rows: int | None = None) -> Study:
    """The protected columns are not among the inputs."""
    table = table.astype({name: "category" for name in table.select_dtypes(exclude=["number", "bool"])})
    rows = training_rows or round(_TRAINING_SHARE * len(table))
    return Study(table.drop(columns=[target, *protected]), table[target], table[protected], rows)


def _adult(folder: Path, target: str, protected: list[str]) -> Study:
    table = pd.read_csv(folder / "adult/adult.data", names=_ADULT_COLUMNS, skipinitialspace=True, na_values="?")
    return _study(table.assign(income=table.income == ">50K"), target, protected, _ADULT_TRAINING_ROWS)


def _communities(folder: Path) -> Study:
    table = pd.read_csv(folder / "communities/communities.data", header=None, na_values="?")
    table = table.iloc[:, 5:].add_prefix("attribute")  # the first five name the community
    names = {"attribute7": "racepctblack", "attribute127": "ViolentCrimesPerPop"}
    return _study(table.rename(columns=names), "ViolentCrimesPerPop", ["racepctblack"])


def _student(folder: Path) -> Study:
    table = pd.read_csv(folder / "student/student-mat.csv", sep=";")
    return _study(table.drop(columns=["G1", "G2"]), "G3", ["sex", "age"])  # the earlier grades give the last away


STUDIES: dict[str, Callable[[Path], Study]] = {
    "adult": lambda folder: _adult(folder, "income", ["sex"]),
    "adult-hours": lambda folder: _adult(folder, "hours-per-week", ["age"]),
    "communities": _communities,
    "student": _student,
}
_MODELS = ("plain-lightgbm", "fairlearn", "lightgbm", "plain-mlp", "mlp")


def _predictions(model: str, study: Study, seen: np.ndarray, unseen: np.ndarray, seed: int) -> np.ndarray:
    inputs, target, protected = (part.iloc[seen] for part in study[:3])
    new = study.inputs.iloc[unseen]
    if model in ("plain-lightgbm", "fairlearn"):
        lightgbm = require("lightgbm", extra="sklearn")
        plain = (lightgbm.LGBMClassifier if study.is_classification else lightgbm.LGBMRegressor)(verbosity=-1, n_jobs=1)
        if model == "plain-lightgbm":
            return plain.fit(inputs, target).predict(new)
        reductions = require("fairlearn.reductions", extra="dev")
        reduction = reductions.ExponentiatedGradient(plain, reductions.EqualizedOdds())
        return reduction.fit(inputs, target.astype(int), sensitive_features=protected).predict(new, random_state=seed)
    estimator = (CirceClassifier if study.is_classification else CirceRegressor)(model.removeprefix("plain-"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit got no sensitive_features")
        return estimator.fit(inputs, target, None if model == "plain-mlp" else protected).predict(new)


def figures(study: Study, rows: np.ndarray, prediction: np.ndarray) -> dict[str, float]:
    """The gap is the larger of the groups' differences in true and in false positive rate."""
    target, protected = study.target.iloc[rows], study.protected.iloc[rows]
    if not study.is_classification:
        result = cim.ci_test(prediction, protected, given=target)
        unexplained = ((prediction - target) ** 2).mean() / target.var(ddof=0)
        return {"r2": 1 - unexplained, "effect_size": result.effect_size, "rejects": float(result.pvalue < 0.05)}
    rates = pd.Series(prediction, target.index, float).groupby([target, protected.iloc[:, 0]]).mean().unstack()
    false, true = rates.max(axis=1) - rates.min(axis=1)
    return {"accuracy": (prediction == target).mean(), "gap": max(false, true), "tpr_gap": true, "fpr_gap": false}


def split(study: Study, seed: int) -> list[np.ndarray]:
    return np.split(np.random.default_rng(seed).permutation(len(study.target)), [study.training_rows])


def _measure(study: Study, models: Sequence[str], seeds: Sequence[int]) -> Iterator[dict[str, Any]]:
    for model in (model for model in models if model != "fairlearn" or study.is_classification):
        for seed in seeds:
            (seen, unseen), start = split(study, seed), time.process_time()
            prediction = _predictions(model, study, seen, unseen, seed)
            cost = time.process_time() - start
            yield {"model": model, "seed": seed, **figures(study, unseen, prediction), "cpu_seconds": cost}


def run(arguments: Sequence[str]) -> int:
    parser = Parser("python -m experiments.adult", __doc__)
    parser.add_argument("data_dir", type=Path, help="with adult/, communities/ and student/")
    parser.add_argument("--studies", nargs="+", default=list(STUDIES), help=", ".join(STUDIES))
    parser.add_argument("--models", nargs="+", default=_MODELS, help=", ".join(_MODELS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="of the splits")
    options = parser.parse_args(arguments)
    for what, names, known in (("study", options.studies, STUDIES), ("model", options.models, _MODELS)):
        for name in names:
            checks.one_of(what, name, known)
    for name, study in {name: STUDIES[name](options.data_dir) for name in options.studies}.items():
        runs = pd.DataFrame(_measure(study, options.models, options.seeds)).set_index(["model", "seed"])
        means = runs.groupby("model", sort=False).mean()
        print(name, runs.round(4).to_string(), "means", means.round(4).to_string(), sep="\n\n", end="\n\n", flush=True)
    return 0


if __name__ == "__main__":
    app.run(lambda argv: guarded(run, argv[1:]), flags_parser=keep_flags)
