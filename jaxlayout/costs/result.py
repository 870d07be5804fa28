"""What ``report`` returns."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxlayout.checks.api import Finding
from jaxlayout.costs.advice import Advice
from jaxlayout.costs.hlo.collectives import Collective
from jaxlayout.display.page import Drawable, Page


@dataclass(frozen=True)
class Argument:
    """The arrays of one argument of the step."""

    name: str
    bytes_per_device: int
    """In the device's own memory."""
    donated: bool
    largest: dict[str, int]
    """Bytes per device of its five largest leaves, by path."""
    host_bytes: int = 0
    """What it keeps in host memory, for one device."""


@dataclass(frozen=True, repr=False)
class Report(Drawable):
    """The costs of one step on one device. It prints as tables, and draws itself in a notebook."""

    peak_bytes: int
    """Arguments + outputs + temporaries - aliased, in the device's own memory."""
    bytes_received: float
    """Through all collectives, loops included."""
    flops: int
    """Floating-point operations, loops included."""
    fits: bool | None
    """Whether the peak is within ``memory``; None when there is no limit to compare it with."""
    memory: int | None
    """The limit that the peak is compared with."""
    chip: str | None
    """The name of the chip whose memory that limit is, if it is a chip's."""
    arguments: tuple[Argument, ...]
    """The memory that each argument takes."""
    collectives: tuple[Collective, ...]
    """Each with its kind, mesh axes, bytes and source line."""
    advice: tuple[Advice, ...]
    """What would save traffic or memory."""
    findings: tuple[Finding, ...]
    """What ``check`` finds."""
    uncounted: tuple[str, ...]
    """Where the figures are incomplete. Empty when everything was counted."""
    host_bytes: int
    """Host memory for one device, counted as ``peak_bytes`` is."""
    seconds: float | None
    """The expected time of a step, by a model. None where there are no figures for the chip, or no program."""
    time_spent: dict[str, float] = field(hash=False)
    """``seconds`` by what the device does or waits for, longest first. The first is what bounds the step."""
    utilization: float | None
    """``flops`` in ``seconds``, as a share of the chip's peak FLOP/s on 16-bit floats."""
    _draw: Callable[["Report"], Page] = field(compare=False)
    bound_seconds: float | None = None
    """The same model's time at the chip's peak rates, which no run will beat by much."""
    mfu: float | None = None
    """Model FLOPs utilization: as ``utilization``, but of matmuls alone, less what ``jax.checkpoint`` repeats."""
    rows_per_second: float | None = None
    """Over all devices, if an argument is named ``batch`` or ``tokens``."""
    tokens_per_second: float | None = None
    """Likewise, if that argument holds a matrix of integers."""

    def to_dict(self) -> dict[str, Any]:
        """The attributes as dictionaries, lists, strings and numbers, ready for ``json.dump``."""
        data = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.name.startswith("_")}
        data["findings"] = [{"kind": x.kind, "path": x.path, "message": x.message} for x in self.findings]
        return json.loads(json.dumps(data, default=dataclasses.asdict))

    def __repr__(self) -> str:
        return str(self)

    def _page(self) -> Page:
        return self._draw(self)
