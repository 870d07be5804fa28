"""The costs of one compiled program, per device."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from jaxlayout.compat import RECOMPUTATION_SCOPE, island_of
from jaxlayout.costs.hlo import collectives, flops, timing
from jaxlayout.costs.hlo.module import ArrayType, Module, Site
from jaxlayout.costs.hlo.opaque import expanded_ragged_dots, opaque, stand_ins
from jaxlayout.costs.hlo.sources import Sources, brief
from jaxlayout.costs.memory import memory_use
from jaxlayout.display.leaves import LARGE
from jaxlayout.errors import listing
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip
from jaxlayout.layout.mesh import whole_axis
from jaxlayout.layout.specs import AnyMesh

_VIEWS = ("parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "copy", "copy-done")
"""Instructions whose results were made by another."""


class Temporary(NamedTuple):
    array: ArrayType
    source: str


class Program:
    """What HLO text says. ``shardings`` are those that the program was written with, which name the mesh's axes."""

    def __init__(self, text: str, shardings: Iterable[Any] = (), lowered: Any = None) -> None:
        self.module = Module(text)
        self._sources = Sources(self.module, lowered)
        self.mesh = _mesh_of(shardings, self.module.devices)
        self._calls = collectives.collective_calls(self.module, self.mesh)
        self.exchanges = self.module.runs(lambda site: self._calls.get(site.instruction), lambda c: c.bytes_received)
        self.collectives = tuple(collectives.describe(run, self._sources.of(run.site)) for run in self.exchanges)
        self.bytes_received = sum((collective.bytes_received for collective in self.collectives), 0.0)

    @cached_property
    def _arithmetic(self) -> list[Any]:
        return flops.arithmetic(self.module)

    @property
    def flops(self) -> int:
        return sum(run.found * run.count for run in self._arithmetic)

    @property
    def model_flops(self) -> int:
        """The operations of matmuls, convolutions and attention, less those that only recompute a value."""
        products = (run for run in self._arithmetic if flops.unit_of(run.site.instruction) != "vector")
        return sum(run.found * run.count for run in products if RECOMPUTATION_SCOPE not in run.site.instruction.scope)

    def crosses_network(self, chip: Chip) -> bool:
        """Whether any collective joins several nodes or slices."""
        links = prices.Links(chip, self.mesh)
        return any("network" in links.joining(call.groups).name for call in self._calls.values())

    def time_spent(self, chip: Chip) -> dict[str, float]:
        """The modelled seconds of one run on ``chip``, by what the device is doing or waiting for, longest first."""
        return timing.time_spent(self.module, self._calls, chip, prices.Links(chip, self.mesh))

    def seconds(self, chip: Chip) -> float:
        """The modelled time of one run on ``chip``."""
        return sum(self.time_spent(chip).values(), 0.0)

    @property
    def uncounted(self) -> list[str]:
        """Where the figures are not the whole truth."""
        loops = {loop for run in (*self.exchanges, *self._arithmetic) for loop in run.unknown}
        doubts = {
            "Loops whose length depends on data are counted as one trip": [self._line(loop) for loop in loops],
            "A ragged all-to-all is counted as filling its whole buffer": [
                self._line(run.site) for run in self.exchanges if run.found.kind == "ragged-all-to-all"
            ],
            "Device groups in an unknown notation are counted as spanning all devices": [
                self._line(run.site) for run in self.exchanges if not run.found.understood
            ],
            "Kernels that need their GPU were compiled as stand-ins and priced as themselves, with no workspace": [
                f"{run.found} at {self._line(run.site)}" for run in stand_ins(self.module)
            ],
            "XLA multiplies every row by every expert's matrix here, and that is counted; a grouped kernel would not": [
                f"{run.found} at {self._line(run.site)}" for run in expanded_ragged_dots(self.module)
            ],
            "The arithmetic and traffic inside custom kernels, callbacks and unknown instructions are left out": [
                f"{run.found} at {self._line(run.site)}" for run in opaque(self.module, self._calls)
            ],
        }
        found = [f"{doubt}: {listing(sorted(set(lines)))}." for doubt, lines in doubts.items() if lines]
        if self.exchanges and self.mesh is None:
            found.append("The step mentions no mesh, so collectives have no axes.")
        return found

    def temporaries(self, most: int) -> list[Temporary]:
        """The largest arrays that the program writes to memory, of different shapes."""

        def look(site: Site) -> list[ArrayType] | None:
            opcode = site.instruction.opcode
            if opcode in ("while", "conditional", "call"):
                return None
            if opcode in _VIEWS or opcode.endswith(("-start", "-update")):
                return []
            placed = zip(site.instruction.arrays, site.instruction.spaces, strict=True)
            return [array for array, space in placed if space != "host"]

        runs = self.module.runs(look, lambda arrays: sum(array.nbytes for array in arrays))
        sites: dict[ArrayType, Site] = {}
        for run in runs:
            for array in run.found:
                sites.setdefault(array, run.site)
        largest = sorted((array for array in sites if array.nbytes >= LARGE), key=lambda array: -array.nbytes)
        return [Temporary(array, self._sources.of(sites[array])) for array in largest[:most]]

    def _line(self, site: Site) -> str:
        return brief(self._sources.of(site))


class Measured(Program):
    """The collectives, FLOPs and memory of a ``jax.stages.Compiled``."""

    def __init__(self, compiled: Any, shardings: Iterable[Any] = (), lowered: Any = None) -> None:
        own = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
        super().__init__(compiled.as_text() or "", [*shardings, *own], lowered)
        self.memory, self.host_memory, self.host_is_inferred = memory_use(compiled)
        self.peak_bytes, self.host_bytes = self.memory.peak, self.host_memory.peak

    @property
    def uncounted(self) -> list[str]:
        inferred = (
            "This compiler treats some host arrays as if they were on the device. They are counted as the host's, "
            "but the buffers and the time for fetching them are left out."
        )
        return [*super().uncounted, inferred] if self.host_is_inferred else super().uncounted


def _mesh_of(shardings: Iterable[Any], partitions: int) -> AnyMesh | None:
    """A mesh of all the program's devices. The user's own is preferred to one factored into "data.0" and "data.1"."""
    meshes = [s.mesh for s in shardings if isinstance(s, NamedSharding)] + [jax.sharding.get_abstract_mesh()]
    distinct = [mesh for mesh in dict.fromkeys(meshes) if not mesh.empty]
    whole = [mesh for mesh in distinct if partitions in (mesh.size, mesh.size // _slices(mesh))]

    def drawbacks(mesh: AnyMesh) -> tuple[bool, bool]:
        return not isinstance(mesh, Mesh), any(whole_axis(axis) != axis for axis in mesh.axis_names)

    return min(whole, key=drawbacks, default=None)


def _slices(mesh: AnyMesh) -> int:
    return len(set(map(island_of, mesh.devices.flat))) if isinstance(mesh, Mesh) else 1
