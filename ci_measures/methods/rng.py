"""One interface to random numbers for NumPy and JAX."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

_SIGNS_OF_BYTE = 1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32)


class KeyGenerator:
    """The methods of NumPy's generator that the tests use, on a JAX key. It has state, so use it in one trace only."""

    def __init__(self, key: jax.Array) -> None:
        self._key = key

    def next_key(self) -> jax.Array:
        self._key, key = jax.random.split(self._key)
        return key

    def permutation(self, n: int) -> jax.Array:
        return jax.random.permutation(self.next_key(), n)

    def standard_normal(self, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(self.next_key(), shape)

    def standard_gamma(self, shape: Any, count: int) -> jax.Array:
        return jax.random.gamma(self.next_key(), shape, (count,))


Rng: TypeAlias = np.random.Generator | KeyGenerator


def signs(rng: Rng, units: int, draws: int) -> Any:
    """Return a (units, draws) matrix of random ±1. One random bit is spent on each."""
    if isinstance(rng, KeyGenerator):
        words = jax.random.bits(rng.next_key(), (units, -(-draws // 32), 1), jnp.uint32)
        bits = (words >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
        return 1 - 2 * bits.reshape(units, -1)[:, :draws].astype(float)
    random_bytes = rng.integers(0, 256, (units, -(-draws // 8)), dtype=np.uint8)
    return _SIGNS_OF_BYTE.take(random_bytes, axis=0).reshape(units, -1)[:, :draws]
