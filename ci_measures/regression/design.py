"""Design matrices in NumPy, whose one-hot columns are stored sparsely, with one entry for each row."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from ci_measures.core import ridge
from ci_measures.core.arrays import Array, joined_columns, matmul, squared_lengths
from ci_measures.system import sharding
from ci_measures.system.threads import concurrently

_THREADED_ENTRIES = 400_000  # of a product, which then takes some milliseconds
_PANEL = 96  # columns of a triangle that are multiplied at once; narrower products are slow


@dataclasses.dataclass(frozen=True)
class Bordered:
    """The matrix [S | dense]. S has `levels` columns, and its row i is zero except for `entries[i]` at `codes[i]`."""

    codes: np.ndarray
    entries: np.ndarray
    levels: int
    dense: np.ndarray

    __array_ufunc__ = None  # so that `array @ bordered` comes here

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.levels + self.dense.shape[1]

    @functools.cached_property
    def sparse(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((self.entries, self.codes, np.arange(len(self) + 1)), (len(self), self.levels))

    @property
    def T(self) -> "_Transposed":
        return _Transposed(self)

    def __getitem__(self, rows: Any) -> Any:
        """Return a slice of the rows as a `Bordered`, or an array of positions as a dense array."""
        if isinstance(rows, slice):
            return Bordered(self.codes[rows], self.entries[rows], self.levels, self.dense[rows])
        written = np.zeros((*rows.shape, self.shape[1]))
        np.put_along_axis(written, self.codes[rows, None], self.entries[rows, None], axis=-1)
        written[..., self.levels :] = self.dense[rows]
        return written

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        product = matmul(self.dense, right[self.levels :])
        product += self.entries[:, None] * right[: self.levels].T.take(self.codes, axis=1).T
        return product

    def __rmatmul__(self, left: np.ndarray) -> np.ndarray:
        return (self.T @ left.T).T


Design: TypeAlias = Array | Bordered


class _Transposed(NamedTuple):
    of: Bordered

    def __matmul__(self, right: Design) -> np.ndarray:
        sparse, dense = self.of.sparse.T, self.of.dense.T
        if not isinstance(right, Bordered):
            return np.vstack([sparse @ right, dense @ right])
        top = [(sparse @ right.sparse).toarray(), sparse @ right.dense]
        return np.block([top, [dense @ right.sparse, sharding.large_product(dense, right.dense)]])


def _keys(rows: np.ndarray) -> np.ndarray:
    """Return one sortable value for each row."""
    return rows[:, 0] if rows.shape[1] == 1 else np.ascontiguousarray(rows + 0.0).view(f"V{8 * rows.shape[1]}")[:, 0]


def commonest(rows: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` commonest distinct rows."""
    _, first, counts = np.unique(_keys(rows), return_index=True, return_counts=True)
    return rows[first[np.argsort(-counts, kind="stable")[:count]]]


def indicators(rows: np.ndarray, levels: np.ndarray) -> Bordered:
    """Return a sparse matrix with 1 where a row equals a level."""
    keys, known = _keys(rows), _keys(levels)
    order = np.argsort(known)
    codes = order[np.searchsorted(known[order], keys).clip(max=len(known) - 1)]
    return Bordered(codes, (known[codes] == keys).astype(float), len(known), np.zeros((len(rows), 0)))


def level_count(design: Design) -> int:
    return design.levels if isinstance(design, Bordered) else 0


def side_by_side(parts: Sequence[Design]) -> Design:
    """Return the parts' columns joined. Only the first part's indicators stay sparse."""
    first = parts[0]
    columns = [first.dense if isinstance(first, Bordered) else first]
    columns += [part[np.arange(len(part))] if isinstance(part, Bordered) else part for part in parts[1:]]
    dense = joined_columns(columns)
    return dataclasses.replace(first, dense=dense) if isinstance(first, Bordered) else dense


def squared_row_norms(design: Design) -> Array:
    """Return the squared length of each row."""
    if isinstance(design, Bordered):
        return design.entries**2 + squared_lengths(design.dense)
    return squared_lengths(design)


def inverse_root(gram: np.ndarray, ridges: np.ndarray, levels: int) -> Design:
    """Return `ridge.inverse_root` of a `gram` whose first `levels` rows and columns are diagonal."""
    if not levels:
        return ridge.inverse_root(gram, ridges)
    ridges = ridge.with_floor(ridges, gram.diagonal())
    pivots, border = gram.diagonal()[:levels] + ridges[:levels], gram[:levels, levels:]
    means = border / pivots[:, None]
    rest = ridge.inverse_root(gram[levels:, levels:] - border.T @ means, ridges[levels:])
    codes, entries = (np.pad(values, (0, len(rest))) for values in (np.arange(levels), pivots**-0.5))
    return Bordered(codes, entries, levels, np.vstack([-means @ rest, rest]))


def times_triangle(design: Design, triangle: Design) -> Design:
    """Return `design @ triangle`, for an upper triangle such as `inverse_root` gives."""
    if isinstance(triangle, Bordered):
        entries = design.entries * triangle.entries[design.codes]
        of_levels, rest = np.split(triangle.dense, [design.levels])
        dense = times_triangle(design.dense, rest) + design.entries[:, None] * of_levels[design.codes]
        return Bordered(design.codes, entries, design.levels, dense)
    if len(triangle) <= _PANEL or sharding.is_accelerated(len(design) * triangle.size):
        return sharding.large_product(design, triangle)
    product = np.empty(design.shape)

    def multiply(start: int) -> None:
        stop = start + _PANEL
        np.matmul(design[:, :stop], triangle[:stop, start:stop], out=product[:, start:stop])

    list((concurrently if product.size > _THREADED_ENTRIES else map)(multiply, range(0, len(triangle), _PANEL)))
    return product


def squared_hat_diagonal(root: Design) -> np.ndarray:
    """Return the diagonal of (root · rootᵀ)²."""
    if not isinstance(root, Bordered):
        return np.einsum("ij,ij->i", matmul(root, root.T @ root), root)
    own, border = np.bincount(root.codes, root.entries**2)[root.codes], (root.sparse.T @ root.dense)[root.codes]
    across = 2 * root.entries * np.einsum("ij,ij->i", border, root.dense)
    return root.entries**2 * own + across + squared_hat_diagonal(root.dense)
