"""Regressions on Y: conditional mean embeddings, leave-one-out selection and learned kernels."""
