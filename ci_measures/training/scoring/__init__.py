"""Scoring a trained model: its errors, the verdict on its dependence, and the report."""
