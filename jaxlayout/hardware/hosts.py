"""Keeping the processes of one run to the same plan. Each of them must make the same calls here."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlayout.hardware import chips, probe
from jaxlayout.hardware.tracing import is_compile_only


def agreed(figures: Sequence[float], devices: Sequence[Any]) -> list[float]:
    """The first process's figures. Its solver's time and its compiler's tuning may be its own."""
    return _of_every_process(figures, devices)[0].tolist()


def slowest(figures: Sequence[float], devices: Sequence[Any]) -> list[float]:
    """The largest of the processes' values, for each figure."""
    return _of_every_process(figures, devices).max(0).tolist()


def chip_and_budget(
    devices: Sequence[Any], chip: str | chips.Chip | None, memory: int | None
) -> tuple[chips.Chip, int]:
    """The figures to plan with, and the least of the processes' budgets; 0 sets no limit.

    A GPU that is not in the table is timed.
    """
    own = next((device for device in devices if device.process_index == jax.process_index()), devices[0])
    if chip is None and own.platform == "gpu" and chips.of_kind(own.device_kind) is None:
        local = tuple(device for device in devices if device.process_index == own.process_index)
        rates = probe.Rates(*agreed(probe.time_rates(local), devices))
        figures = probe.timed_chip(local, rates, chips.gpu_limit(own) or 0)
    else:
        figures = chips.figures_for(own, chip)  # only a GPU's own process can read its limit
    budgets = _of_every_process([memory or figures.memory], devices)
    return figures, int(min(budgets[budgets > 0], default=0))


def _of_every_process(figures: Sequence[float], devices: Sequence[Any]) -> np.ndarray:
    """A row for each process, or only this one's if the devices are not those of all."""
    row, takes_part = np.array([figures], np.float64), {device.process_index for device in devices}
    if is_compile_only(devices[0]) or jax.process_count() == 1 or len(takes_part) < jax.process_count():
        return row
    as_bytes = row.view(np.uint8)  # JAX would round them to 32 bits
    return np.array(multihost_utils.process_allgather(as_bytes, tiled=True), np.uint8).view(np.float64)
