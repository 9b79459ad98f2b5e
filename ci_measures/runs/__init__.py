"""Runs from a config: the fields, the parts that they name, predictions and sweeps."""
