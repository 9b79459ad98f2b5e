"""The estimators, which check and encode the data, fit the trees or the network, and test the result."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import scipy.special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from ci_measures.core import checks
from ci_measures.data.tables import columns
from ci_measures.inference import held_out, query, verdict
from ci_measures.inference.result import MARGIN, Result
from ci_measures.integrations.sklearn import inputs
from ci_measures.integrations.sklearn.problem import Problem, without_copies
from ci_measures.penalties.constraint.circe import CRITERIA
from ci_measures.penalties.imputation import impute_z

_MODULES = {"lightgbm": "trees", "mlp": "network"}  # imported on use, so that trees do not wait for Flax
_FEWEST_CONSTRAINED_ROWS = 40  # the trainer needs 20 to learn from, and 20 to hold out
_FEWEST_UNITS = 4  # one for each of the trees' folds


class DependenceWarning(UserWarning):
    """The fitted model's predictions still depend on the sensitive features, by more than the margin."""


def _unit_codes(groups: Any, rows: int) -> np.ndarray:
    """Return the rank of each row's unit among the sorted labels, which does not depend on the rows' order."""
    if groups is None:
        return np.zeros(rows, int)
    found = query.resolve("groups", groups, None, labels=True)
    columns.complete_rows(found, False, "a filter of your own")
    return np.unique(np.column_stack([column.labels() for column in found]).astype(str), axis=0, return_inverse=True)[1]


class _CirceEstimator(BaseEstimator):
    """The parameters and the `fit` that the classifier and the regressor share.

    Args:
      model: "lightgbm" for boosted trees, or "mlp" for the trainer's network.
      tolerance: the dependence that is accepted, as an effect size from 0 to below 1. More of it costs less accuracy.
      criterion: "equalized_odds" asks for independence given the target. "equal_opportunity" asks for it in the last
        of two classes alone, and "demographic_parity" without regard to the target.
      margin: the dependence, above the tolerance, that `verdict_` counts as negligible.
      steps: rounds of boosting, 300 by default, or the network's batches, 1,000 by default. The constraint needs a
        few hundred.
      learning_rate: for trees, by default the rate that suits `steps` in a cross-validated trial. For the network,
        0.002 by default.
      model_params: LightGBM's own parameters, or the network's `hidden`, `batch_size` and `weight_decay`.
      random_state: of the folds, or of the network's weights and batches. Predictions are never random.

    Attributes:
      verdict_: whether predictions for rows that were not trained on are "within" the margin or "beyond" it, or
        "inconclusive". None without sensitive features.
      audit_: the `Result` behind that verdict, with its reason and each group's gap.
    """

    __metadata_request__fit: ClassVar = {"sensitive_features": True, "groups": True}
    verdict_: str | None
    audit_: Result | None

    def __init__(
        self,
        model: str = "lightgbm",
        *,
        tolerance: float = 0.0,
        criterion: str = CRITERIA[0],
        margin: float = MARGIN,
        steps: int | None = None,
        learning_rate: float | None = None,
        model_params: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.tolerance = tolerance
        self.criterion = criterion
        self.margin = margin
        self.steps = steps
        self.learning_rate = learning_rate
        self.model_params = model_params
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self, X: Any, y: Any, sensitive_features: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Learn to predict `y`, independently of the sensitive features given `y`. Warns if that fails.

        Args:
          X: an array of numbers, or a frame that may also have text, categories, booleans and dates. Values may be
            missing, and infinite ones count as missing.
          y: one target for each row.
          sensitive_features: one column or several. Text, categories, booleans and codes are groups, and other
            numbers are quantities. Missing values are predicted from `X` and `y`, and their rows are left out of the
            verdict. Without sensitive features the model is unconstrained, with a warning.
          sample_weight: how much each row counts, in the loss, the constraint and the verdict.
          groups: each row's unit, such as a patient. A unit's rows are held out together.
        """
        for name in ("model_", "verdict_", "audit_"):  # so that a failed fit leaves the estimator unfitted
            self.__dict__.pop(name, None)
        self._check_parameters()
        checks.same_index(X=X, y=y, sensitive_features=sensitive_features, sample_weight=sample_weight, groups=groups)
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        table, y = self._table(X, reset=True), self._checked_target(column_or_1d(y, warn=True))
        self.schema_ = inputs.Schema.of(table)
        z, z_labels = (None, []) if sensitive_features is None else inputs.sensitive(sensitive_features)
        units = _unit_codes(groups, len(y))
        checks.same_length(X=table, y=y, sensitive_features=z, groups=None if groups is None else units)
        encoded = self.schema_.encode(table)
        others = np.column_stack([np.unique(y, return_inverse=True)[1], units, *([] if z is None else [z])])
        seed = int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))
        rows, weights = without_copies(encoded, others, checks.weights("sample_weight", sample_weight, len(y)), seed)
        units = np.arange(len(rows)) if groups is None else np.unique(units[rows], return_inverse=True)[1]
        if z is None:
            warnings.warn("fit got no sensitive_features, so this model is not constrained", stacklevel=2)
        elif len(rows) < _FEWEST_CONSTRAINED_ROWS:
            raise ValueError(f"too few rows: {len(rows)} differ, and the constraint needs {_FEWEST_CONSTRAINED_ROWS}")
        if groups is not None and units.max() + 1 < _FEWEST_UNITS:
            raise ValueError(f"groups has {units.max() + 1} units, and holding some out needs {_FEWEST_UNITS}")

        weights = weights / weights.mean()
        target, class_weights = self._encode_target(y[rows], weights)
        problem = Problem(
            inputs=encoded[rows],
            categorical=self.schema_.categorical,
            target=target,
            class_weights=class_weights,
            weights=weights,
            units=units,
            z=None if z is None else z[rows],
            z_labels=z_labels,
            tolerance=self.tolerance,
            criterion=self.criterion,
        )
        if problem.z is not None and np.isnan(problem.z).any():
            known = problem.encoder().transform(problem.inputs), problem.z, target
            problem = problem._replace(z=impute_z(*known, z_labels=z_labels, y_labels=is_classifier(self), seed=seed))
        learner = importlib.import_module(f"{__package__}.{_MODULES[self.model]}")
        steps, options = self.steps or learner.STEPS, self.model_params or {}
        self.model_, unseen = learner.fit(problem, steps, self.learning_rate, seed, options)

        self.verdict_ = self.audit_ = None
        if z is not None:
            held = rows[unseen.rows]
            self._audit(
                predictions=self._predictions(unseen.scores),
                z=[column.take(held) for column in columns.from_values("sensitive_features", sensitive_features)],
                y=y[held],
                z_labels=z_labels,
                groups=None if groups is None else units[unseen.rows],
                weights=weights[unseen.rows],
                seed=seed,
            )
        return self

    def _audit(self, **rows: Any) -> None:
        """Set `audit_` and `verdict_` from predictions for rows that were not trained on."""
        margin, has_classes = min(self.margin + self.tolerance, 1), is_classifier(self)
        result = held_out.judge(
            **rows, decisions=has_classes, y_labels=has_classes, margin=margin, criterion=self.criterion
        )
        self.audit_, self.verdict_ = result, result.verdict
        if result.verdict == "beyond":
            warnings.warn(result.conclusion("rows that were not trained on"), DependenceWarning, stacklevel=3)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Return each column's share of the gain of all splits. Only the trees have it."""
        check_is_fitted(self)
        if not hasattr(self.model_, "booster"):
            raise AttributeError("only the trees have feature_importances_; see sklearn.inspection for the network")
        gains = self.model_.booster.feature_importance("gain")
        return gains / (gains.sum() or 1)

    def _check_parameters(self) -> None:
        checks.one_of("model", self.model, _MODULES)
        checks.approximation(self.tolerance, None)
        checks.one_of("criterion", self.criterion, CRITERIA)
        verdict.check_margin(self.margin)
        if self.steps is not None:
            checks.count("steps", self.steps)
        if self.learning_rate is not None:
            checks.positive("learning_rate", self.learning_rate)
        if not isinstance(self.model_params, Mapping | None):
            raise ValueError(f"model_params must be a dict, got {self.model_params!r}")

    def _table(self, X: Any, reset: bool) -> Any:
        if not inputs.is_frame(X):
            return validate_data(self, X, reset=reset, ensure_all_finite=False, ensure_min_samples=2 if reset else 1)
        if not all(X.shape):
            raise ValueError(f"X is empty: its shape is {X.shape}")
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _checked_target(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _encode_target(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the target as the models take it, and the weights of its classes."""
        raise NotImplementedError

    def _predictions(self, scores: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.model_.scores(self.schema_.encode(self._table(X, reset=False)))

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class, or the predicted quantity.

        Args:
          X: with the columns that were fitted.
        """
        return self._predictions(self._scores(X))


class CirceClassifier(ClassifierMixin, _CirceEstimator):
    """A classifier with equalised odds: its decisions are independent of the sensitive features given the true class.

    After `fit`, `classes_` has the labels in the order of `predict_proba`'s columns.

    Args:
      class_weight: "balanced", or a dict from each class to its weight in the loss.
    """

    def __init__(
        self,
        model: str = "lightgbm",
        *,
        tolerance: float = 0.0,
        criterion: str = CRITERIA[0],
        margin: float = MARGIN,
        class_weight: str | Mapping[Any, float] | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        model_params: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            model,
            tolerance=tolerance,
            criterion=criterion,
            margin=margin,
            steps=steps,
            learning_rate=learning_rate,
            model_params=model_params,
            random_state=random_state,
        )
        self.class_weight = class_weight

    def _checked_target(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(check_array(y, ensure_2d=False, dtype=None, input_name="y"))
        return y

    def _encode_target(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class")
        if self.class_weight is None:
            return codes, np.ones(len(self.classes_))
        class_weights = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
        checks.positive("class_weight", class_weights)
        return codes, class_weights / (weights * class_weights[codes]).mean()

    def _predictions(self, scores: np.ndarray) -> np.ndarray:
        return self.classes_[scores.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability.

        Args:
          X: with the columns that were fitted.
        """
        return scipy.special.softmax(self._scores(X), axis=1)


class CirceRegressor(RegressorMixin, _CirceEstimator):
    """Least squares, with a prediction that is independent of the sensitive features given the true target."""

    def _checked_target(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")

    def _encode_target(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if np.ptp(y) == 0:
            raise ValueError("y is constant")
        self.target_mean_ = (weights * y).mean()
        self.target_scale_ = np.sqrt((weights * (y - self.target_mean_) ** 2).mean())
        return (y - self.target_mean_) / self.target_scale_, np.ones(0)

    def _predictions(self, scores: np.ndarray) -> np.ndarray:
        return scores[:, 0] * self.target_scale_ + self.target_mean_
