"""Adapters for causal-learn, pgmpy, PyTorch and scikit-learn."""
