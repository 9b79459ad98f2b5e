"""scikit-learn estimators whose predictions are independent of sensitive features, given the target."""

from ci_measures.system.optional import require

require("sklearn", extra="sklearn")

from ci_measures.integrations.sklearn.estimators import CirceClassifier, CirceRegressor, DependenceWarning  # noqa: E402

__all__ = ["CirceClassifier", "CirceRegressor", "DependenceWarning"]
