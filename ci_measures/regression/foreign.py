"""Regressors from outside the library: scikit-learn's, and a user's own."""

import copy
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ci_measures.core.arrays import Array, is_traced, namespace, on_host, to_host
from ci_measures.core.pytree import Module
from ci_measures.core.variables import Classes, classes_of, with_indicators
from ci_measures.regression.base import KernelRegressor
from ci_measures.regression.groups import Groups


class HostModels(Module):
    """Fitted models that are not pytrees, with their predictions side by side. Compiled code calls back to them."""

    models: Any = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def _predict(self, y: Any) -> np.ndarray:
        return np.column_stack([model.predict(np.asarray(y, float)) for model in self.models]).astype(y.dtype)

    def predict(self, y: Array) -> Array:
        if not is_traced(y):
            return namespace(y).asarray(self._predict(y))
        shape = jax.ShapeDtypeStruct((len(y), self.outputs), y.dtype)
        return jax.pure_callback(self._predict, shape, jax.lax.stop_gradient(y), vmap_method="sequential")


class ForeignMean(Module):
    """The fit of a regressor from outside the library, which is called as a `ConditionalMean` is."""

    fitted: Any
    classes: Classes = eqx.field(static=True)
    outputs: int = eqx.field(static=True)

    def __call__(self, y: Float[Array, "rows columns"]) -> Float[Array, "rows outputs"]:
        y = with_indicators(y, self.classes)
        if isinstance(y, np.ndarray):
            with on_host():
                prediction: Array = np.asarray(self.fitted.predict(y), float)
            if not np.isfinite(prediction).all():
                raise ValueError("the regressor's predictions are not finite")
        else:
            prediction = jnp.asarray(self.fitted.predict(y), y.dtype)
        if prediction.shape != (len(y), self.outputs) and (prediction.shape, self.outputs) != ((len(y),), 1):
            raise ValueError(
                f"the regressor's predict must return shape {len(y), self.outputs}, got {prediction.shape}"
            )
        return prediction.reshape(len(y), self.outputs)


def _fit_estimator(estimator: Any, y: Array, targets: Array) -> HostModels:
    """Return fitted clones of a scikit-learn estimator: one for all outputs if it allows, or else one for each."""
    if is_traced(y, targets):
        raise ValueError(f"{type(estimator).__name__} cannot be fitted on traced arrays: use ci_test, outside jit")
    import sklearn.base  # present, since the estimator is
    import sklearn.utils

    unseeded = {
        key: 0 for key, value in estimator.get_params().items() if key.endswith("random_state") and value is None
    }
    y, targets = np.asarray(y, float), np.asarray(targets, float)
    together = targets.shape[1] > 1 and sklearn.utils.get_tags(estimator).target_tags.multi_output
    parts = [targets] if together else targets.T
    fitted = [sklearn.base.clone(estimator).set_params(**unseeded).fit(y, part) for part in parts]
    return HostModels(tuple(fitted), targets.shape[1])


def _fit_own(regressor: Any, y: Array, targets: Array) -> Any:
    regressor = copy.deepcopy(regressor)  # `fit` may keep its result in the object
    if isinstance(y, np.ndarray):
        with on_host():
            fitted = regressor.fit(y, targets)
    else:
        fitted = regressor.fit(y, targets)
    if not hasattr(fitted, "predict"):
        raise ValueError(f"{type(regressor).__name__}.fit must return an object with predict(y), got {fitted!r}")
    if isinstance(y, jax.Array):
        return fitted
    return HostModels((fitted,), targets.shape[1]) if jax.tree_util.all_leaves([fitted]) else to_host(fitted)


def fit_any(
    regressor: Any, y: Array, targets: Any, labels: Sequence[bool], groups: Groups | None = None, mask: Any = None
) -> Any:
    """Return any `Regressor`'s fit, as a pytree that is called on rows of Y."""
    if isinstance(regressor, KernelRegressor):
        return regressor.fit(y, targets, labels=labels, groups=groups, mask=mask)
    classes, fit = classes_of(y, labels), _fit_estimator if hasattr(regressor, "__sklearn_tags__") else _fit_own
    return ForeignMean(fit(regressor, with_indicators(y, classes), targets[:]), classes, targets.shape[1])
