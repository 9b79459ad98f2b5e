"""The test in causal-learn and pgmpy, and the penalties in PyTorch."""
