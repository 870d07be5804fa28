"""Random draws, of which a part can be worked out without the rest.

With JAX's default generator, the bits at a flat index are a hash of the key and that index, and of nothing else.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from jaxlayout.graph.jaxpr import Op

_WORD = 2**32


def is_random(op: Op) -> bool:
    return op.name in ("random_bits", "random_fold_in", "random_gamma", "random_split")


def is_counter_based(op: Op) -> bool:
    """Whether the op's key is of the default generator. Another's draws depend on the shape that they are made in."""
    with op.settings():
        return str(op.inputs[0].dtype) == "key<fry>" and bool(jax.config.jax_threefry_partitionable)


def part_of_draw(op: Op, key: jax.Array, dim: int, positions: jax.Array) -> jax.Array:
    """The result of a ``random_bits``, at ``positions`` along ``dim`` only."""
    (result,) = op.outputs
    shape = *result.shape[:dim], len(positions), *result.shape[dim + 1 :]
    high, low = jnp.zeros((), jnp.uint32), jnp.zeros((), jnp.uint32)
    for d in reversed(range(key.ndim, len(shape))):
        index = positions.astype(jnp.uint32) if d == dim else jnp.arange(shape[d], dtype=jnp.uint32)
        parts = _times(index, math.prod(result.shape[d + 1 :]))
        more_high, more_low = (jax.lax.broadcast_in_dim(x, shape, (d,)) for x in parts)
        low = low + more_low
        if math.prod(result.shape[d:]) > _WORD:
            high = high + more_high + (low < more_low).astype(jnp.uint32)
    words = [
        jax.lax.broadcast_in_dim(x, shape, range(key.ndim)) for x in jnp.unstack(jax.random.key_data(key), axis=-1)
    ]
    first, second = threefry2x32_p.bind(*words, jnp.broadcast_to(high, shape), low)
    if result.dtype.itemsize == 8:
        return first.astype(result.dtype) << np.uint64(32) | second.astype(result.dtype)
    return (first ^ second).astype(result.dtype)


def _times(x: jax.Array, number: int) -> Sequence[Any]:
    """The high and low words of a 64-bit product, in the 32-bit arithmetic that JAX always has."""
    high, low = (np.uint32(word) for word in divmod(number, _WORD))
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    (a, b), (c, d) = (x >> half, x & mask), (low >> half, low & mask)
    middle = a * d + (b * d >> half)
    return x * high + a * c + (middle >> half) + (b * c + (middle & mask) >> half), x * low
