"""The one ridge solver, on NumPy or JAX arrays.

Every regression here comes down to B with B Bᵀ = (G + ridge · I)⁻¹. In feature form G is ΦᵀΦ, and the weights are
B Bᵀ Φᵀ T. In dense form G is the kernel matrix, and the dual weights are B Bᵀ T.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float
from scipy.linalg import lapack

from ci_measures.core.arrays import Array, matmul, namespace
from ci_measures.core.batching import eigh, sequential_on_cpu

# Round-off in G can make its least eigenvalue about −size · eps of its diagonal, where Cholesky gives NaN.
_ROUND_OFFS, _SMALLEST_SIZE = 2, 16
# BLAS's triangular solve starts threads that compete with XLA's, which slows a batch of small tests by about half.
_LARGEST_BY_PRODUCTS = 128


def with_floor(ridge: Any, diagonal: Array) -> Array:
    """Return the ridge, raised to the round-off of a Gram matrix that has this diagonal."""
    xp, precision = namespace(ridge, diagonal), np.finfo(diagonal.dtype)
    floor = _ROUND_OFFS * max(diagonal.size, _SMALLEST_SIZE) * float(precision.eps) * diagonal
    return xp.maximum(xp.asarray(ridge, diagonal.dtype), floor + float(precision.tiny) ** 0.5)


def inverse_of_lower(triangle: np.ndarray) -> np.ndarray:
    """Return the inverse of a lower-triangular matrix, which may be overwritten."""
    return lapack.dtrtri(triangle, lower=True, overwrite_c=True)[0]


@jax.custom_jvp  # `sequential_on_cpu` prevents a deadlock under `vmap`, but has no reverse mode
@jax.jit
@sequential_on_cpu
def _inverse_cholesky(matrix: jax.Array) -> jax.Array:
    """Return L⁻ᵀ, for matrix = L Lᵀ."""
    triangle, size = jnp.linalg.cholesky(matrix), len(matrix)
    if size > _LARGEST_BY_PRODUCTS:
        return solve_triangular(triangle, jnp.eye(size, dtype=matrix.dtype), lower=True).T
    # Each round doubles the size of the inverted diagonal blocks: [[A, 0], [C, D]]⁻¹ has the corner −D⁻¹ C A⁻¹.
    inverse, apart = jnp.diag(1 / triangle.diagonal()), np.bitwise_xor.outer(np.arange(size), np.arange(size))
    for level in range((size - 1).bit_length()):
        inverse -= matmul(inverse, matmul(jnp.where(apart >> level == 1, triangle, 0), inverse))
    return inverse.T


@_inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    # Bᵀ A B = I, so U = −B⁻¹ dB is the upper triangle with U + Uᵀ = Bᵀ dA B. That takes no further solve.
    root = _inverse_cholesky(*primals)
    whitened = matmul(root.T, matmul((tangents[0] + tangents[0].T) / 2, root))
    return root, -matmul(root, jnp.triu(whitened) - jnp.diag(whitened.diagonal()) / 2)


def inverse_root(gram: Float[Array, "size size"], ridge: Any) -> Float[Array, "size size"]:
    """Return B with B Bᵀ = (gram + diag(ridge))⁻¹, for one ridge or one per column.

    A ridge that is below the round-off of `gram` is raised to it, so the result is finite in float32 too. The
    gradient passes through a Cholesky factor, which unlike `eigh` allows repeated eigenvalues.
    """
    ridges = with_floor(ridge, gram.diagonal())
    if namespace(gram, ridges) is jnp:
        return _inverse_cholesky(gram + jnp.diag(ridges))
    matrix = gram.astype(float)
    np.fill_diagonal(matrix, gram.diagonal() + ridges)
    triangle, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise ValueError("a regression is numerically singular: its kernel may not be positive semi-definite")
    return inverse_of_lower(triangle).T


def solve(
    gram: Float[Array, "size size"], ridge: Any, right: Float[Array, "size outputs"]
) -> Float[Array, "size outputs"]:
    """Return (gram + diag(ridge))⁻¹ · right."""
    root = inverse_root(gram, ridge)
    return matmul(root, matmul(root.T, right))


def spectrum(
    gram: Float[Array, "size size"], ridges: Float[Array, " ridges"]
) -> tuple[Float[Array, "size size"], Float[Array, "ridges size"]]:
    """Return V and s such that V · diag(s[i]) is `inverse_root(gram, ridges[i])` up to a rotation, from one `eigh`."""
    xp = namespace(gram)
    values, vectors = eigh(gram)
    values = xp.maximum(values, 0)
    floored = with_floor(ridges[:, None], xp.full_like(values, values.mean())[None])
    return vectors, (values[None] + floored) ** -0.5
