"""One way to set up the step, and the parts of it that the user has pinned."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxlayout.display.parts import counted
from jaxlayout.errors import LayoutError, brief, integer
from jaxlayout.gradients.api import checked_reduce_dtype
from jaxlayout.layout.specs import Axes, as_axes


class MeshShape(NamedTuple):
    sizes: tuple[tuple[str, int], ...]
    data_axes: Axes
    """The axes that split the batch's rows. The others are model axes."""

    @property
    def model_sizes(self) -> tuple[tuple[str, int], ...]:
        return tuple((axis, size) for axis, size in self.sizes if axis not in self.data_axes and size > 1)

    @property
    def model(self) -> int:
        """How many devices work on each row together."""
        return math.prod(size for _, size in self.model_sizes)

    @property
    def data(self) -> int:
        return math.prod(size for _, size in self.sizes) // self.model

    def __str__(self) -> str:
        return " × ".join(f"{axis}={size}" for axis, size in self.sizes if size > 1) or "one device"


class Setting(NamedTuple):
    """Each member but ``mesh`` is the keyword of that name."""

    mesh: MeshShape
    fsdp: Axes
    over: Axes
    microbatches: int
    shard_accumulators: bool
    remat: bool
    layered: int
    offload: bool

    @property
    def features(self) -> list[str]:
        """What it adds to plain data parallelism. Of nearly equal settings, the one with the fewest wins."""
        used = {
            "FSDP" if len(self.mesh.data_axes) == 1 else f"FSDP over {' × '.join(self.fsdp)}": self.fsdp,
            counted(self.microbatches, "micro-batch", "micro-batches"): self.microbatches > 1,
            "sharded accumulators": self.shard_accumulators,
            "remat": self.remat,
            "layered" if self.layered == self.microbatches else f"layered={self.layered}": self.layered > 1,
            "offload": self.offload,
        }
        return [name for name, is_used in used.items() if is_used]

    def unpinned(self, pins: "Pins") -> frozenset[str]:
        """The keywords that the search has moved away from plain data parallelism."""
        plain = Setting(self.mesh, (), self.over, 1, False, False, 1, False)
        changed = [name for name in self._fields if getattr(self, name) != getattr(plain, name)]
        return frozenset(name for name in changed + ["mesh"] * (self.mesh.model > 1) if getattr(pins, name) is None)

    def simpler(self) -> set["Setting"]:
        """This setting with each one of its memory savers turned off."""
        off: dict[str, Any] = {"fsdp": (), "shard_accumulators": False, "remat": False, "layered": 1, "offload": False}
        return {self._replace(**{name: value}) for name, value in off.items()} - {self}

    def distance(self, other: "Setting") -> float:
        """How little the compiled figures of one say about the other's: 0 for itself, and at most 1."""
        models = abs(math.log2(self.mesh.model / other.mesh.model))
        apart = (
            0.35 * min(models, 2)
            + 0.4 * (self.fsdp != other.fsdp)
            + 0.4 * (self.remat != other.remat)
            + 0.3 * (self.shard_accumulators != other.shard_accumulators)
            + 0.2 * abs(math.log2(self.microbatches / other.microbatches))
            + 0.2 * min(abs(math.log2(self.layered / other.layered)), 2)
            + 0.1 * (self.offload != other.offload)
        )
        return min(apart, 1.0)

    def __str__(self) -> str:
        return ", ".join([str(self.mesh), *self.features])


@dataclass(frozen=True)
class Pins:
    """The keywords of ``plan_training``. None leaves a setting to be chosen."""

    mesh: Any = None
    batch_axes: Any = None
    rules: Any = None
    logical_rules: Any = None
    fsdp: Any = None
    over: Any = None
    microbatches: Any = None
    shard_accumulators: Any = None
    remat: Any = None
    layered: Any = None
    offload: Any = None
    reduce_dtype: Any = None

    def checked(self) -> "Pins":
        """With axes as tuples and counts as integers, or a refusal that names the keyword."""
        is_count = self.layered is not None and not isinstance(self.layered, bool)
        return replace(
            self,
            batch_axes=("data",) if self.batch_axes is True else _axes("batch_axes", self.batch_axes),
            fsdp=_axes("fsdp", self.fsdp),
            over=_axes("over", self.over),
            microbatches=None if self.microbatches is None else integer(self.microbatches, "microbatches", 1),
            shard_accumulators=_switch("shard_accumulators", self.shard_accumulators),
            remat=_switch("remat", self.remat),
            layered=integer(self.layered, "layered", 1) if is_count else self.layered,
            offload=_switch("offload", self.offload),
            reduce_dtype=checked_reduce_dtype(self.reduce_dtype),
        )


def _switch(name: str, value: Any) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise LayoutError(f"{name} must be True, False, or None to have it chosen, not {brief(value)}.")
    return value


def _axes(name: str, value: Any) -> Axes | bool | None:
    """True stands for the data axes, whichever they turn out to be."""
    if value is None or isinstance(value, bool):
        return () if value is False else value
    if not all(isinstance(axis, str) for axis in as_axes(value)):
        raise LayoutError(f'{name} must name mesh axes, as "data" does, or be False, not {brief(value)}.')
    return as_axes(value)
