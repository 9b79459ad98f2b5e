"""Sharding rows over JAX's devices, on one host or several."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ci_measures.core.arrays import Array, is_key, matmul
from ci_measures.system.threads import in_threads

_BLOCK_ROWS = 4096  # per device; a block's features then stay in a CPU's cache
_HOST_BLOCKS, _LONGEST_BLOCK = 8, 16_384  # on longer blocks, threads wait less for the interpreter's lock
_ACCELERATED_BLOCKS = 16  # blocks in one call on an accelerator, which a single block would leave idle
_HOST_ROWS = 50_000  # below this, compiling costs more than it saves
_ACCELERATED_OPERATIONS = 1e9  # a product of so many takes a CPU longer than copying it to a GPU takes
_PRODUCT_STEP = 256  # shapes are padded to a multiple of this, so that few products are compiled


def row_mesh(*, float64: bool = False) -> Mesh:
    """Return a mesh with all devices along one axis. For float64, which TPUs lack, it has their hosts' CPUs."""
    devices = jax.devices("cpu" if float64 and jax.default_backend() == "tpu" else None)
    return Mesh(np.array(devices), ("rows",))


def replicated(tree: Any, mesh: Mesh) -> Any:
    """Return the tree replicated on every device. Each process must pass the same one."""
    return jax.tree.map(functools.partial(_place, sharding=NamedSharding(mesh, PartitionSpec())), tree)


def split_rows(tree: Any, mesh: Mesh) -> Any:
    """Return the tree with its leading axes sharded over the devices. Call it inside `jit`."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec("rows")))


def local(tree: Any) -> Any:
    """Return NumPy copies of arrays that are replicated, even over several hosts."""
    return jax.tree.map(lambda a: np.asarray(a.addressable_data(0) if isinstance(a, jax.Array) else a), tree)


def _place(value: Any, sharding: NamedSharding) -> jax.Array:
    if is_key(value):
        return jax.random.wrap_key_data(_place(jax.random.key_data(value), sharding), impl=jax.random.key_impl(value))
    value = np.asarray(value)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def uses_devices(rows: int) -> bool:
    """Return whether to compile a pass over the rows. On one CPU device NumPy is about as quick as XLA."""
    return rows > _HOST_ROWS and (jax.device_count() > 1 or jax.default_backend() != "cpu")


def _rows_per_call(rows: int, devices: int, platform: str) -> int:
    """Return one size for all calls, so that they share a compilation and leave few rows over."""
    most = devices * _BLOCK_ROWS * (1 if platform == "cpu" else _ACCELERATED_BLOCKS)
    return rows // (math.ceil(rows / most) * devices) * devices


def _over_blocks(function: Callable[..., Any], constants: Any, arrays: tuple[np.ndarray, ...]) -> Any:
    """Yield `function(constants, *blocks)`: whole blocks on the mesh, and the rows left over on the host."""
    n, done = len(arrays[0]), 0
    if uses_devices(n):
        mesh = row_mesh(float64=True)
        size = _rows_per_call(n, mesh.size, mesh.devices.flat[0].platform)
        rows, whole = NamedSharding(mesh, PartitionSpec("rows")), NamedSharding(mesh, PartitionSpec())
        # A new function object each time, so that its compilation is freed with it.
        compiled = jax.jit(functools.partial(function), out_shardings=whole)
        with jax.enable_x64(True):
            placed = replicated(constants, mesh)
        for done in range(size, n + 1, size):
            with jax.enable_x64(True):
                result = compiled(placed, *(_place(array[done - size : done], rows) for array in arrays))
            yield local(result)
    size = int(np.clip((n - done) // _HOST_BLOCKS, _BLOCK_ROWS, _LONGEST_BLOCK))
    yield from in_threads(lambda at: function(constants, *(a[at : at + size] for a in arrays)), range(done, n, size))


def is_accelerated(operations: int) -> bool:
    """Return whether a product of so many multiplications goes to an accelerator."""
    return operations >= _ACCELERATED_OPERATIONS and jax.default_backend() == "gpu"  # TPUs have no float64


def large_product(a: Array, b: Array) -> Array:
    """Return `a @ b` in float64. A large product of host arrays is computed on an accelerator, if there is one."""
    if not isinstance(a, np.ndarray) or not is_accelerated(a.size * b.shape[1]):
        return matmul(a, b)
    padded = (np.pad(factor, [(0, -size % _PRODUCT_STEP) for size in factor.shape]) for factor in (a, b))
    with jax.enable_x64(True):
        return np.array(matmul(*map(jax.numpy.asarray, padded)))[: a.shape[0], : b.shape[1]]


def sum_over_rows(function: Callable[..., Any], constants: Any, *arrays: np.ndarray) -> Any:
    """Return the sum of `function(constants, *blocks)` over blocks of rows, in float64."""
    parts = _over_blocks(function, constants, arrays)
    return functools.reduce(lambda total, part: jax.tree.map(np.add, total, part), parts)


def map_over_rows(function: Callable[..., Any], constants: Any, *arrays: np.ndarray) -> np.ndarray:
    """Return `function(constants, *blocks)` for all blocks of rows, concatenated, in float64."""
    joined, done = np.empty(0), 0
    for block in _over_blocks(function, constants, arrays):
        if not done:
            joined = np.empty((len(arrays[0]), *block.shape[1:]), block.dtype, order="F")
        joined[done : done + len(block)] = block
        done += len(block)
    return joined
