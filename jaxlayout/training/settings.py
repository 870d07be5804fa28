"""One way to set up the step, and the parts of it that the user has pinned."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxlayout.display.parts import counted
from jaxlayout.layout.specs import Axes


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
    batch_axes: Axes | None = None
    rules: Any = None
    logical_rules: Any = None
    fsdp: Axes | None = None
    over: Axes | None = None
    microbatches: int | None = None
    shard_accumulators: bool | None = None
    remat: bool | None = None
    layered: bool | int | None = None
    offload: bool | None = None
    reduce_dtype: Any = None
