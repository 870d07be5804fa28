"""One way to set up the step, and the parts of it that the user has pinned."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

from jax.sharding import PartitionSpec

from jaxlayout.display.parts import counted
from jaxlayout.errors import LayoutError, brief, integer
from jaxlayout.gradients.api import checked_reduce_dtype, checked_remat, checked_tile
from jaxlayout.gradients.passes.remat import Remat
from jaxlayout.layout.specs import Axes, as_axes
from jaxlayout.units import size


class MeshShape(NamedTuple):
    sizes: tuple[tuple[str, int], ...]
    data_axes: Axes
    """The axes that split the batch's rows."""
    sequence_axes: Axes = ()
    """Those that split its second dimension. All others are model axes."""

    @property
    def batch_axes(self) -> Axes:
        """Those with more than one device, over which gradients are summed."""
        return tuple(axis for axis, size in self.sizes if axis in self.data_axes + self.sequence_axes and size > 1)

    @property
    def model_sizes(self) -> tuple[tuple[str, int], ...]:
        return tuple((axis, size) for axis, size in self.sizes if axis not in self.batch_axes and size > 1)

    @property
    def model(self) -> int:
        return math.prod(size for _, size in self.model_sizes)

    @property
    def data(self) -> int:
        return math.prod(size for axis, size in self.sizes if axis in self.data_axes)

    @property
    def devices(self) -> int:
        return math.prod(size for _, size in self.sizes)

    def __str__(self) -> str:
        return " × ".join(f"{axis}={size}" for axis, size in self.sizes if size > 1) or "one device"


class Setting(NamedTuple):
    """Each member but ``mesh`` is the keyword of that name."""

    mesh: MeshShape
    fsdp: Axes
    over: Axes
    microbatches: int
    shard_accumulators: bool
    remat: Remat
    layered: int
    offload: bool
    tile: int | None = None

    @property
    def features(self) -> list[str]:
        """What it adds to plain data parallelism. Of nearly equal settings, the one with the fewest wins."""
        used = {
            "FSDP" if len(self.mesh.data_axes) == 1 else f"FSDP over {' × '.join(self.fsdp)}": self.fsdp,
            counted(self.microbatches, "micro-batch", "micro-batches"): self.microbatches > 1,
            "sharded accumulators": self.shard_accumulators,
            f"remat={size(self.remat)}" if is_size(self.remat) else "remat": self.remat,
            f"tile={size(self.tile or 0)}": self.tile,
            "layered" if self.layered == self.microbatches else f"layered={self.layered}": self.layered > 1,
            "offload": self.offload,
        }
        return [name for name, is_used in used.items() if is_used]

    def rows_each(self, rows: int) -> int:
        """How many of a batch's rows a device has in one micro-batch, padding included."""
        return -(-rows // (self.mesh.data * self.microbatches))

    def unpinned(self, pins: "Pins") -> frozenset[str]:
        """The keywords that the search has moved away from plain data parallelism."""
        plain = Setting(self.mesh, (), self.over, 1, False, False, 1, False)
        changed = [name for name in self._fields if getattr(self, name) != getattr(plain, name)]
        return frozenset(
            name for name in changed + ["mesh"] * (self.mesh.data < self.mesh.devices) if getattr(pins, name) is None
        )

    def distance(self, other: "Setting") -> float:
        """How many settings differ. A count or a size that only doubles is half a difference."""

        def apart(a: Any, b: Any) -> float:
            return min(abs(math.log2(a / b)) / 2, 1) if is_size(a) and is_size(b) else a != b

        return sum(map(apart, self, other))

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
    tile: Any = None
    whole_batch: Any = None
    batch_spec: Any = None
    reduce_dtype: Any = None

    def checked(self) -> "Pins":
        """With axes as tuples and counts as integers, or a refusal that names the keyword."""
        if self.batch_spec is not None and (self.batch_axes is not None or not _is_batch_spec(self.batch_spec)):
            raise LayoutError(
                f'batch_spec must be one PartitionSpec of the rows and the sequence, such as P("data", "seq"), not '
                f"{brief(self.batch_spec)}. It takes the place of batch_axes."
            )
        is_count = self.layered is not None and not isinstance(self.layered, bool)
        return replace(
            self,
            batch_axes=("data",) if self.batch_axes is True else _axes("batch_axes", self.batch_axes),
            fsdp=_axes("fsdp", self.fsdp),
            over=_axes("over", self.over),
            microbatches=None if self.microbatches is None else integer(self.microbatches, "microbatches", 1),
            shard_accumulators=_switch("shard_accumulators", self.shard_accumulators),
            remat=None if self.remat is None else checked_remat(self.remat),
            tile=self.tile is not False and checked_tile(self.tile),
            whole_batch=_switch("whole_batch", self.whole_batch),
            layered=integer(self.layered, "layered", 1) if is_count else self.layered,
            offload=_switch("offload", self.offload),
            reduce_dtype=checked_reduce_dtype(self.reduce_dtype),
        )


def is_size(remat: Remat) -> TypeGuard[int]:
    return isinstance(remat, int) and not isinstance(remat, bool)


def _is_batch_spec(spec: Any) -> bool:
    return isinstance(spec, PartitionSpec) and len(spec) <= 2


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
