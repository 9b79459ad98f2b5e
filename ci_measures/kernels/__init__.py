"""Kernels as immutable pytrees whose bandwidths are leaves.

`k(a, b)` is the Gram matrix between the rows of `a` and `b`: a JAX array if any input is one, and a NumPy
array otherwise. Kernels combine with `+` and `*`, and `k.on(columns)` reads some columns only.

>>> import numpy as np
>>> k = Gaussian(bandwidth=2.0).on(0) * Delta().on(1)
>>> k(np.array([[0.0, 1], [2.0, 1], [0.0, 7]])).round(2)
array([[1.  , 0.61, 0.  ],
       [0.61, 1.  , 0.  ],
       [0.  , 0.  , 1.  ]])
"""

from ci_measures.core.scales import default_bandwidth
from ci_measures.kernels.base import Constant, Kernel
from ci_measures.kernels.plain import Delta, Linear, Polynomial
from ci_measures.kernels.radial import Gaussian, InverseMultiquadric, Laplace, Matern

__all__ = [
    "Constant",
    "Delta",
    "Gaussian",
    "InverseMultiquadric",
    "Kernel",
    "Laplace",
    "Linear",
    "Matern",
    "Polynomial",
    "default_bandwidth",
]
