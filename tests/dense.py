"""The published formulas, written out densely in float64 without the library."""

import numpy as np


def gaussian(a, b, bandwidth):
    return np.exp(-(((a[:, None] - b[None]) / bandwidth) ** 2).sum(axis=2) / 2)


def weights(fit_y, y, bandwidth, ridge):
    m = len(fit_y)
    return np.linalg.solve(gaussian(fit_y, fit_y, bandwidth) + m * ridge * np.eye(m), gaussian(fit_y, y, bandwidth))


def residual_gram(z, y, fit_z, fit_y, z_bandwidth, y_bandwidth, ridge):
    w = weights(fit_y, y, y_bandwidth, ridge)
    cross = gaussian(z, fit_z, z_bandwidth) @ w
    return gaussian(z, z, z_bandwidth) - cross - cross.T + w.T @ gaussian(fit_z, fit_z, z_bandwidth) @ w


def pairing(first, second, centered=True, biased=False):
    n = len(first)
    if biased:
        h = np.eye(n) - centered / n
        return (h @ first @ h * second).mean()
    first, second = (gram - np.diag(np.diag(gram)) for gram in (first, second))
    if not centered:
        return (first * second).sum() / (n * (n - 1))
    total = (
        (first * second).sum() - 2 * (first @ second).sum() / (n - 2) + first.sum() * second.sum() / ((n - 1) * (n - 2))
    )
    return total / (n * (n - 3))


def hscic(kx, kz, w):
    return np.mean([c @ (kx * kz) @ c - 2 * c @ ((kx @ c) * (kz @ c)) + (c @ kx @ c) * (c @ kz @ c) for c in w.T])
