"""Scores a trained model: its errors, the verdict on its dependence, warnings, and the report."""
