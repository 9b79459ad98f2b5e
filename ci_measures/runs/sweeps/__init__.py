"""A grid of runs, with its table and its figures."""
