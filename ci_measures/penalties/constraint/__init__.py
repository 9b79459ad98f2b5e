"""Conditional independence as a constraint, with one Lagrange multiplier for each entry of CIRCE's covariance."""
