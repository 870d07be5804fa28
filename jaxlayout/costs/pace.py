"""A step's time in words: how fast it goes, and what the model of it assumes."""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from jaxlayout.costs.result import Report
from jaxlayout.display.leaves import Placed
from jaxlayout.display.parts import Note
from jaxlayout.hardware.achieved import AT_PEAK
from jaxlayout.hardware.chips import CHIPS, Chip
from jaxlayout.hardware.probe import is_timed
from jaxlayout.units import duration

_BATCH_NAMES = ("batch", "tokens")


def rows_and_tokens(arguments: Sequence[Placed]) -> tuple[int | None, int | None]:
    """Those of the argument named "batch" or "tokens". Its tokens are the entries of its largest integer matrix."""
    leaves = [leaf for leaf in arguments if leaf.path[0] in _BATCH_NAMES and leaf.layout.tensor_shape]
    shapes = [leaf.layout.tensor_shape for leaf in leaves]
    tokens = [
        math.prod(shape)
        for leaf, shape in zip(leaves, shapes, strict=True)
        if len(shape) == 2 and jnp.issubdtype(leaf.dtype, jnp.integer)
    ]
    return max(shapes, key=math.prod, default=[None])[0], max(tokens, default=None)


def throughput(report: Report, chip: Chip, seconds: float) -> list[Note]:
    """The rate of work, the MFU and the bound, of a step that takes ``seconds``: the report's, or a measured time."""
    said, faster = [], (report.seconds or 0) / seconds if seconds else 0
    if report.tokens_per_second or report.rows_per_second:
        rates = {"tokens": report.tokens_per_second, "rows": report.rows_per_second}
        said.append(" and ".join(f"{_figure(faster * n)} {name}" for name, n in rates.items() if n) + " a second.")
    if report.mfu and chip.device_kind != "cpu":
        said.append(f"MFU {faster * report.mfu:.1%}.")
    if report.bound_seconds and chip.achieved != AT_PEAK and not is_timed(chip):
        said.append(f"At the chip's peak rates it would take {duration(report.bound_seconds)}.")
    return [Note(" ".join(said), label="Pace")] if said else []


def assumptions(chip: Chip, time_spent: Mapping[str, float], crosses_network: bool) -> list[Note]:
    """What a reader must know to trust a modelled time."""
    notes = []
    if is_timed(chip):
        timings = f"{chip.flops / 1e12:.3g} TFLOP/s and {chip.memory_bandwidth / 1e9:.0f} GB/s"
        notes.append(
            Note(f"This GPU is not in the table, so a matmul and a copy were timed on it: {timings}.", "quiet", "Chip")
        )
    elif chip.achieved == AT_PEAK and chip.device_kind != "cpu":
        notes.append(Note("The time is at peak rates, so expect a real run to be slower.", "quiet", "Chip"))
    if crosses_network:
        rate = chip.network_bandwidth
        change = f'Chip.like("{chip.name}", ' if chip.name in CHIPS else "Chip(..., "
        waiting = sum(seconds for cause, seconds in time_spent.items() if "network" in cause)
        notes.append(
            Note(
                f"Each device is taken to receive {rate / 1e9:.3g} GB/s ({8 * rate / 1e9:.3g} Gb/s) from the others' "
                f"hosts, and waits {duration(waiting)} for that. Clouds differ: pass "
                f"chip=jaxlayout.{change}network_bandwidth=...), in bytes a second.",
                "quiet",
                "Network",
            )
        )
    return notes


def _figure(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else f"{rate:.3g}"
