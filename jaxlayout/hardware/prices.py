"""The one price list: the seconds that a kernel takes, and the bytes and seconds of a collective.

Sizes are those of one device, as numbers or NumPy arrays. A kernel takes its launch, plus the longer of its arithmetic
and its memory traffic. Rates are those that the chip achieves; for a bound, price with ``chip.at_peak()``.

A collective is described by XLA's name for its kind, the bytes of its result on one device, and the number of devices
in its group. Where those devices lie is a ``GroupLink``, which ``Links`` finds for a chip and a mesh:

>>> from jax.sharding import AbstractMesh
>>> from jaxlayout.hardware.chips import named
>>> links = Links(named("h100"), AbstractMesh((2, 8), ("data", "model")))
>>> links.along(("model",)).name, links.along(("data",)).name
('NVLink', 'network')
>>> bytes_received("all-gather", 8e9, 8), round(seconds("all-gather", 8e9, 8, links.along(("model",))), 3)
(7000000000.0, 0.019)

On a given link, seconds are a latency plus a multiple of the bytes, so a search may price shares of an array once and
scale them: see ``GroupLink.seconds_per_byte`` and ``GroupLink.start_seconds``.
"""

from typing import Any

import numpy as np

from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.links import GroupLink
from jaxlayout.hardware.links import Links as Links

KINDS = frozenset(
    {
        "all-gather",
        "all-reduce",
        "all-to-all",
        "collective-broadcast",
        "collective-permute",
        "ragged-all-to-all",
        "reduce-scatter",
    }
)

_SPLIT_FROM = 4096
"""The longest contraction in the published timings of matmuls with small results."""

LATENCY_BYTES = 16384
"""What starting one collective costs where the links are unknown, as the bytes that a link carries meanwhile."""


def matmul_seconds(chip: Chip, unit: str, m: Any, n: Any, k: Any, batch: Any = 1) -> Any:
    """The arithmetic of ``batch`` products of [m, k] with [k, n]. ``unit`` is as for ``Chip.flops_for``."""
    achieved, outputs = chip.achieved, 1.0 * batch * m * n
    # Cores that a small result leaves idle take parts of a long contraction instead.
    least = achieved.least_outputs * np.minimum(_SPLIT_FROM / np.maximum(k, 1), 1)
    operations = 2 * np.maximum(outputs, least) * (k + achieved.ramp) * (outputs * k > 0)
    return operations / matmul_rate(chip, unit)


def matmul_rate(chip: Chip, unit: str = "half") -> float:
    """The operations a second of a large matmul."""
    achieved = chip.achieved
    return chip.flops_for(unit) * (achieved.matmul if unit == "half" else achieved.other_matmul) * achieved.sustained


def attention_seconds(chip: Chip, flops: Any) -> Any:
    """The arithmetic of a fused attention, or of another hand-written kernel, whose matmuls do ``flops``."""
    return flops / (chip.flops * chip.achieved.attention * chip.achieved.sustained)


def vector_seconds(chip: Chip, flops: Any) -> Any:
    """Elementwise operations and reductions."""
    return flops / chip.flops_for("vector")


def memory_seconds(chip: Chip, nbytes: Any) -> Any:
    """Reading and writing the device's main memory."""
    return nbytes / (chip.memory_bandwidth * chip.achieved.memory * chip.achieved.streaming)


def host_seconds(chip: Chip, nbytes: Any) -> Any:
    """A transfer to the host's memory, or from it."""
    return nbytes / (chip.host_bandwidth * chip.achieved.pcie)


def launch_seconds(chip: Chip, kernels: Any = 0, trips: Any = 0) -> Any:
    """Starting kernels, and going round loops. A trip costs what a kernel does."""
    return (kernels + trips) * max(chip.kernel_latency, chip.achieved.launch)


def bytes_received(kind: str, result_bytes: float, group_size: int) -> float:
    """What one device receives on a ring. A permute or a broadcast is charged what its busiest receiver gets."""
    if kind not in KINDS:
        raise KeyError(f"{kind!r} is not one of {sorted(KINDS)}.")
    if group_size == 1:
        return 0.0
    if kind == "reduce-scatter":
        return float(result_bytes * (group_size - 1))
    if kind in ("all-gather", "all-to-all"):
        return result_bytes * (group_size - 1) / group_size
    if kind == "all-reduce":  # a reduce-scatter, then an all-gather
        return 2 * result_bytes * (group_size - 1) / group_size
    return float(result_bytes)


def seconds(kind: str, result_bytes: float, group_size: int, link: GroupLink) -> float:
    """The time of one collective, latency included."""
    if group_size == 1:
        return 0.0
    return link.start_seconds(kind) + bytes_received(kind, result_bytes, group_size) * link.seconds_per_byte(kind)


def cost_in_bytes(received: float, collectives: int) -> float:
    """The time of some collectives on unknown links, in units of the time to receive one byte."""
    return received + collectives * LATENCY_BYTES
