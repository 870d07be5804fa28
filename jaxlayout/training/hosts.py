"""Keeping the processes of one run to the same plan."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlayout.hardware.tracing import is_compile_only


def agreed(figures: Sequence[float], devices: Sequence[Any]) -> list[float]:
    """The first process's figures. Its free memory, its solver's time and its compiler's tuning may be its own."""
    takes_part = {device.process_index for device in devices}
    if is_compile_only(devices[0]) or jax.process_count() == 1 or len(takes_part) < jax.process_count():
        return list(figures)
    as_bytes = np.array(figures, np.float64).view(np.uint8)  # JAX would round them to 32 bits
    return np.array(multihost_utils.broadcast_one_to_all(as_bytes), np.uint8).view(np.float64).tolist()
