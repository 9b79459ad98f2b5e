"""Regressions on Y, which penalties, the constraint and tests all take as `regressor=`.

Regressing a kernel's features of Z on Y estimates the conditional mean embedding μ(y) = E[k(Z, ·) | Y = y].
"""

from ci_measures.regression.additive.regressor import Additive
from ci_measures.regression.base import ConditionalMean, Regressor
from ci_measures.regression.descent import LearnedKernel
from ci_measures.regression.kernel_ridge import KernelRidge, LeaveOneOut
from ci_measures.regression.mixture.regressor import KernelMixture

__all__ = ["Additive", "ConditionalMean", "KernelMixture", "KernelRidge", "LearnedKernel", "LeaveOneOut", "Regressor"]
