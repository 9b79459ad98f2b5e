"""Fits LightGBM under the constraint, and chooses its learning rate."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ci_measures.core import checks
from ci_measures.integrations.sklearn.objective import FOLDS, BoostingObjective, logits
from ci_measures.integrations.sklearn.problem import Problem, Unseen
from ci_measures.system.optional import require

lightgbm: Any = require("lightgbm", extra="sklearn")

STEPS = 300  # the multipliers settle in about 200
_TRIAL_RATE, _TRIAL_PATIENCE, _LONGEST_TRIAL = 0.2, 10, 300  # coarse, since only the order of size matters
_OVERRUN = 1.5  # times the unconstrained optimum: the constraint's corrections need trees too
_LEAF_ROWS = 20  # LightGBM's default
_LEAF_RIDGE = 1.0  # prices can leave a leaf with almost no curvature
_RESERVED = ("objective", "num_class", "num_iterations", "learning_rate", "seed", "early_stopping_round")
# LightGBM applies these only under its own objectives, and would ignore them here.
_CLASS_WEIGHTS = ("is_unbalance", "scale_pos_weight", "pos_bagging_fraction", "neg_bagging_fraction")


class Trees(NamedTuple):
    booster: Any
    start: np.ndarray  # the best constant score
    classes: int

    def scores(self, inputs: np.ndarray) -> np.ndarray:
        """Return the folds' mean prediction as a column, or their mean logit for each class."""
        raw = self.booster.predict(inputs, raw_score=True, num_threads=self.booster.params.get("num_threads", 0))
        scores = self.start + raw.reshape(len(inputs), FOLDS, -1).mean(axis=1)
        return logits(scores) if self.classes else scores


def _by_main_name(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under their main names. LightGBM silently drops a mistyped name, or an alias of ours."""
    aliases = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    main = {alias: name for name, others in aliases.items() for alias in (name, *others)}
    for name in options:
        checks.one_of("parameter of LightGBM", name, main)
        if main[name] in _RESERVED:
            raise ValueError(f"model_params cannot set {name}; see steps, learning_rate and random_state")
        if main[name] in _CLASS_WEIGHTS:
            raise ValueError(f"model_params cannot set {name}; weigh the classes with class_weight")
    return {main[name]: value for name, value in options.items()}


def _best_total_rate(booster: Any, objective: BoostingObjective) -> float:
    """Return the rounds times the learning rate at which unconstrained trees begin to overfit."""
    for done in range(_LONGEST_TRIAL):
        booster.update(fobj=objective)
        if done - (best := int(np.argmin(objective.errors))) >= _TRIAL_PATIENCE:
            break
    return max(best, 1) * _TRIAL_RATE


def fit(
    problem: Problem, steps: int, learning_rate: float | None, seed: int, options: Mapping[str, Any]
) -> tuple[Trees, Unseen]:
    """Return the trained trees, and their out-of-fold scores for every row."""
    settings = {
        "min_data_in_leaf": int(np.clip(len(problem.target) // _LEAF_ROWS, 1, _LEAF_ROWS)),  # a tiny table must split
        "lambda_l2": _LEAF_RIDGE,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": not options.get("force_row_wise"),  # LightGBM would choose by timing both ways
        "verbosity": -1,
        **_by_main_name(options),
    }
    folds = problem.folds(FOLDS, seed)
    # The objective allows for chance dependence itself, so the constraint is told of infinitely many rows.
    objective = BoostingObjective(problem, folds, problem.constraint(math.inf))
    settings |= {"objective": "none", "num_class": FOLDS * len(objective.start), "seed": seed}
    categories = np.flatnonzero(problem.categorical).tolist()
    rows = lightgbm.Dataset(problem.inputs, np.zeros(len(folds)), categorical_feature=categories, params=settings)
    if not any(map(rows.construct().feature_num_bin, range(rows.num_feature()))):
        raise ValueError("no column of X varies enough to be split")
    if learning_rate is None:
        trial = lightgbm.Booster({**settings, "learning_rate": _TRIAL_RATE}, rows)
        total_rate = _best_total_rate(trial, BoostingObjective(problem, folds, None))
        learning_rate = min(_OVERRUN * total_rate / steps, _TRIAL_RATE)
    booster = lightgbm.Booster({**settings, "learning_rate": learning_rate}, rows)
    for _ in range(steps):
        booster.update(fobj=objective)
    unseen = Unseen(np.arange(len(folds)), objective.out_of_fold_scores(booster))
    return Trees(booster.free_dataset(), objective.start, problem.classes), unseen
