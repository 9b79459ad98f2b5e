"""A sum of kernels that are always present, weighted by the marginal likelihood."""
