"""Runs from a config: the fields, run folders and their migrations, predictions and sweeps."""
