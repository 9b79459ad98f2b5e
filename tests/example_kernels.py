"""One kernel of each kind."""

from ci_measures import kernels as k

RADIAL = [k.Gaussian(0.7), k.Laplace(0.7), k.Matern(0.7), k.Matern(0.7, nu=2.5), k.InverseMultiquadric(0.7)]
ALL = [
    *RADIAL,
    k.Linear(),
    k.Polynomial(3),
    k.Delta(),
    2.0 * k.Gaussian([1.0]).on(0) * k.Laplace().on([1]) + k.Linear(),
]
