"""The constraint against the usual baselines, on every task."""
