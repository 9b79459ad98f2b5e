"""Kernels with no bandwidth."""

import equinox as eqx

from ci_measures.core.arrays import Scalar, matmul, namespace
from ci_measures.kernels.base import Diagonal, Entries, Kernel, Left, Right, as_float


class Linear(Kernel):
    """⟨a, b⟩."""

    def gram(self, a: Left, b: Right) -> Entries:
        return matmul(a, b.T)

    def diagonal(self, a: Left) -> Diagonal:
        return (a**2).sum(axis=1)


class Polynomial(Kernel):
    """(offset + ⟨a, b⟩) to the power `degree`.

    Attributes:
      degree: a positive integer.
      offset: the weight of the lower degrees.
    """

    degree: int = eqx.field(static=True, default=2)
    offset: Scalar = eqx.field(converter=as_float, default=1.0)

    def __check_init__(self) -> None:
        if not isinstance(self.degree, int) or self.degree < 1:
            raise ValueError(f"degree must be a positive integer, got {self.degree!r}")

    def gram(self, a: Left, b: Right) -> Entries:
        return (self.offset + Linear().gram(a, b)) ** self.degree

    def diagonal(self, a: Left) -> Diagonal:
        return (self.offset + Linear().diagonal(a)) ** self.degree


class Delta(Kernel):
    """1 between equal rows and 0 otherwise: the kernel for class labels."""

    def gram(self, a: Left, b: Right) -> Entries:
        return (a[:, None, :] == b[None, :, :]).all(axis=2).astype(a.dtype)

    def diagonal(self, a: Left) -> Diagonal:
        return namespace(a).ones(len(a), a.dtype)
