"""The rows of Z or Y on which a penalty or the constraint is fitted."""

from typing import Any, NamedTuple, TypeVar

import jax

from ci_measures.core.arrays import Array, is_traced, to_device, to_host
from ci_measures.kernels import Kernel
from ci_measures.kernels.defaults import default_kernel, widened
from ci_measures.regression.base import ConditionalMean
from ci_measures.regression.foreign import fit_any

_Tree = TypeVar("_Tree")


class FitRows(NamedTuple):
    """Checked rows of Z or Y to fit on. They are NumPy arrays in float64, or JAX arrays if the fit may be traced."""

    values: Array
    categorical: list[bool]

    def default_kernel(self, width: float = 1.0) -> Kernel:
        return widened(default_kernel(self.values, self.categorical), width)

    def with_same_arrays(self, tree: _Tree) -> _Tree:
        """Return `tree` with NumPy arrays if these rows are NumPy's, and with JAX arrays otherwise."""
        if isinstance(self.values, jax.Array):
            return to_device(tree)
        if is_traced(tree):
            raise ValueError("a kernel or the ridge is traced: give a static rank=, or fit outside jit, grad and vmap")
        return to_host(tree)

    def regress(self, regressor: Any, targets: Any) -> Any:
        """Return the fitted E[targets | these rows]. It is padded, so that runs on other rows share a compilation."""
        mean = fit_any(self.with_same_arrays(regressor), self.values, targets, self.categorical)
        return mean.padded() if isinstance(mean, ConditionalMean) else mean
