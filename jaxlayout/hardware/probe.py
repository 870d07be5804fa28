"""The figures of a GPU that is not in the table, from timing a few kernels on it."""

import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlayout.hardware.achieved import AMPERE, AT_PEAK
from jaxlayout.hardware.chips import CHIPS, Chip

SIDE = 4096
"""Of the square arrays that are timed. The copy is of four times as many rows, to miss the cache."""
_SUFFIX = " (as timed here)"
_ROUNDS, _CALLS = 3, 4


class Rates(NamedTuple):
    """In operations and bytes a second."""

    half: float
    float32: float
    memory: float
    link: float


@functools.cache
def time_rates(devices: tuple[Any, ...]) -> Rates:
    """Time matmuls and a copy on the first of some devices of this process, and an all-reduce over them all."""

    def matmul(dtype: Any) -> float:
        x = jnp.ones((SIDE, SIDE), dtype, device=devices[0])
        return 2 * SIDE**3 / _seconds(lambda x: x @ x, x)

    def copy() -> float:
        x = jnp.ones((4 * SIDE, SIDE), jnp.float32, device=devices[0])
        return 2 * x.nbytes / _seconds(lambda x: x + 1, x)

    def all_reduce() -> float:
        count = len(devices)
        if count == 1:  # nothing is known, so take the slowest listed link
            return CHIPS["t4"].link_bandwidth
        rows = NamedSharding(Mesh(np.array(devices), ("all",)), PartitionSpec("all"))
        x = jnp.ones((count, SIDE, SIDE), jnp.float32, device=rows)
        return 2 * (count - 1) / count * 4 * SIDE**2 / _seconds(lambda x: x.sum(0), x)

    with jax.set_mesh(Mesh(np.empty((), object), ())):  # whatever the caller's is
        return Rates(matmul(jnp.bfloat16), matmul(jnp.float32), copy(), all_reduce())


def timed_chip(devices: Sequence[Any], rates: Rates, memory: int) -> Chip:
    """A chip whose peaks are the rates that were reached. ``devices`` are those of one host."""
    kind, usual = devices[0].device_kind, CHIPS["l4"]
    return Chip(
        kind + _SUFFIX,
        memory,
        rates.half,
        rates.memory,
        rates.link,
        usual.link_latency,
        re.escape(kind),
        node_size=len(devices),
        network_bandwidth=usual.network_bandwidth,
        float32_flops=rates.float32,
        kernel_latency=AMPERE.launch,
        achieved=AT_PEAK._replace(attention=AMPERE.attention / AMPERE.matmul),
    )


def is_timed(chip: Chip) -> bool:
    return chip.name.endswith(_SUFFIX)


def _seconds(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    """The best round's time for one call. Several calls are in flight at once, which hides the host's own delay."""
    jitted, times = jax.jit(fn), []
    jitted(x).block_until_ready()
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS):
            result = jitted(x)
        result.block_until_ready()
        times.append((time.perf_counter() - start) / _CALLS)
    return min(times)
