"""Conditional independence as a constraint, with one Lagrange multiplier for each entry of CIRCE's covariance.

The covariance is C = E[φ(X) ⊗ (ψ(Z) − μ(Y)) ⊗ χ(Y)], where φ, ψ and χ are features and μ(Y) = E[ψ(Z) | Y]. It is 0 if X
is independent of Z given Y. Ĉ is one batch's estimate of it, and Λ holds the multipliers. Read the files in this order:

- `circe.py` has the public class, which checks the arguments.
- `residuals/fitted.py` fits the features of Z and Y, once.
- `step.py` is one call. It weights the rows (`sampling.py`), estimates C (`covariance.py`) and updates Λ
  (`multipliers.py`).
"""
