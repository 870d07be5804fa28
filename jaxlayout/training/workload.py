"""The kernels, buffers and collectives of a gradient, sorted by how they scale from one setting to another."""

import bisect
import dataclasses
import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlayout.costs.estimator.compilers import Compiler
from jaxlayout.costs.estimator.schedule import Buffer, Kernel, Schedule
from jaxlayout.costs.estimator.splits import Splits
from jaxlayout.costs.estimator.tables import Memory, Share, Time
from jaxlayout.gradients.passes.remat import has_checkpoint
from jaxlayout.graph.analysis.arithmetic import flops, graph_flops, is_heavy
from jaxlayout.graph.jaxpr import LOOP, Op, Value
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import constraint_of
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.training.graphs import Gradient
from jaxlayout.training.settings import MeshShape

_NEAR = 4
"""Two products at most this far apart belong to one layer, or to its forward and its backward pass."""


class Kind(enum.IntEnum):
    FIXED = 0
    ROWS = 1
    """It holds all of a device's rows."""
    PIECE = 2
    """It holds those of one micro-batch."""
    SAVED = 3
    """A piece that passes from one layer to another, and so is held for each micro-batch of a layered group."""
    WEIGHT = 4
    """It is made from the weights alone, as a cast is, and lies as they do."""
    GATHERED = 5
    """The whole copy of a weight that FSDP makes."""
    EARLY = 6
    """The same, before and after its use. An eager compiler gathers at once, and gathers only once."""
    GRADIENT = 7
    """One device's term of a weight's gradient, before it is reduced or added to a sum."""
    SCATTERED = 8
    """The same for a table whose rows are looked up, which can be added straight into a whole sum."""
    SUM = 9
    """A weight's finished gradient, which waits for the update."""


class Transfers(NamedTuple):
    """Collectives of one kind, for one micro-batch."""

    kind: str
    axes: Axes
    scales: Kind
    calls: float
    nbytes: float


class Program:
    """What is known of a gradient before any layout is."""

    def __init__(self, gradient: Gradient, compiler: Compiler) -> None:
        graph, self.gradient = gradient.graph, gradient
        self.schedule = schedule = Schedule(graph, compiler)
        self._varying = downstream(graph, gradient.batch)
        self._from_weights = downstream(graph, gradient.weights) - self._varying
        self._weight_shapes = {
            tuple(sorted(x.shape[n:])) for x in gradient.gradients for n in range(1 + (len(x.shape) > 1))
        }
        loops = [op for op, _ in walk(graph) if op.name == LOOP]
        self._in_loops = {x for loop in loops for op, _ in walk(loop.bodies[0]) for x in op.inputs + op.outputs}
        self.has_checkpoint = has_checkpoint(graph)
        self.flops = graph_flops(graph, heavy_only=True)
        self.trips = np.array([_trips(kernel.loops) for kernel in schedule.kernels], float)
        """How often each kernel runs for one micro-batch, or in the step if it is in no loop over them."""
        self.repeats = np.array([not loops or _is_repeated(kernel.loops) for kernel in schedule.kernels])
        self._products = np.cumsum([0, *(_is_product(kernel) for kernel in schedule.kernels)])
        self._turn = next((i for i, kernel in enumerate(schedule.kernels) if self._makes_gradient(kernel)), 0)
        """About where the backward pass begins."""
        self._spans: dict[tuple[Op, ...], tuple[int, int]] = {}
        """The first and last moment of the graph, and of each loop's body."""
        for moment, kernel in enumerate(schedule.kernels):
            self._spans[kernel.loops] = self._spans.get(kernel.loops, (moment,))[0], moment
        self._stages: list[int] = []
        self.gathers = list(self._gathered_copies())
        """The copies that FSDP would make, each with how often for one micro-batch."""
        self._stages.sort()
        self.entries: dict[Buffer, int] = {}
        """For each buffer that a loop stacks, how many entries it has."""
        self.buffers = self._buffers()

    def kind(self, value: Value) -> Kind:
        if value in self.gradient.places:
            return Kind.PIECE
        if value not in self._varying:
            return Kind.WEIGHT if value in self._from_weights else Kind.FIXED
        if tuple(sorted(value.shape)) in self._weight_shapes:
            return Kind.GRADIENT
        if self.gradient.rows == 1:
            return Kind.PIECE
        is_outside = self._in_loops and value not in self._in_loops
        return Kind.ROWS if is_outside and math.prod(value.shape) >= self.gradient.rows else Kind.FIXED

    def _buffers(self) -> dict[Buffer, Kind]:
        schedule, found = self.schedule, {buffer: Kind.GATHERED for buffer, _ in self.gathers} | self._early_copies()
        gradients = set(self.gradient.gradients)
        finished = {
            x for x, value in zip(schedule.results, self.gradient.graph.outputs, strict=True) if value in gradients
        }
        updated = {x: (moment, kernel) for moment, kernel in enumerate(schedule.kernels) for x in kernel.updates}
        scatters = [x for x in schedule.kernels if x.op and x.op.name.startswith("scatter") and self._makes_gradient(x)]
        tables = {buffer for kernel in scatters for buffer in (*kernel.overwrites, *kernel.writes)}
        for buffer in schedule.buffers:
            kind, (done, writer) = self.kind(buffer.value), updated.get(buffer, (buffer.first, None))
            if writer and writer.updates[buffer].shape != buffer.value.shape:
                self.entries[buffer] = buffer.value.shape[0]
            if kind is Kind.PIECE and (writer or self._outlasts_a_stage(buffer)):
                kind = Kind.SAVED
            elif kind is Kind.GRADIENT and writer and (buffer in self.entries or writer.loops[-1].name == LOOP):
                kind = Kind.SUM
            elif buffer in tables:
                kind = Kind.SCATTERED
            if buffer in finished and kind is not Kind.SUM:
                found[dataclasses.replace(buffer, first=done + 1)] = Kind.SUM
                buffer = dataclasses.replace(buffer, last=done)
            found[buffer] = kind
        return found

    def _outlasts_a_stage(self, buffer: Buffer) -> bool:
        """Outside a scan, the layered order starts a stage at each weight's gather."""
        following = bisect.bisect_right(self._stages, buffer.first)
        return following < len(self._stages) and self._stages[following] <= buffer.last

    def _makes_gradient(self, kernel: Kernel) -> bool:
        is_dear = _is_product(kernel) or bool(kernel.op and kernel.overwrites)
        return is_dear and any(self.kind(buffer.value) is Kind.GRADIENT for buffer in kernel.writes)

    def _gathered_copies(self) -> Iterator[tuple[Buffer, int]]:
        """A weight is gathered one product ahead of its first use, and again if the backward pass is far."""
        latest: dict[Value, Buffer] = {}
        for first, last, value, loops in self._uses_of_weights():
            old = latest.get(value)
            if old is None or (
                old.last < self._turn < first and self._products[first] - self._products[old.last] > _NEAR
            ):
                ahead = int(np.searchsorted(self._products, self._products[first] - 1))
                latest[value] = Buffer(value, None, max(ahead, self._spans[loops][0]))
                self._stages += [first] * (_trips(loops) == 1)
                yield latest[value], _trips(loops)
            latest[value].last = last

    def _uses_of_weights(self) -> Iterator[tuple[int, int, Value, tuple[Op, ...]]]:
        """From when to when, and in which loops. One that every trip of a scan uses is gathered before the scan."""
        origin = self.schedule.fusion.origin
        for moment, kernel in enumerate(self.schedule.kernels):
            lookups = [
                op for op in kernel.fused if op.name == "gather" and 2 * op.outputs[0].nbytes >= op.inputs[0].nbytes
            ]
            for op in [*lookups, kernel.op] if kernel.op and _is_product(kernel) else lookups:
                weights = [x for x in map(origin, op.inputs) if x in self._from_weights and x.shape]
                for value in () if self._varying.isdisjoint(op.inputs) else weights:
                    span, loops = (moment, moment), kernel.loops
                    while loops and loops[-1].name != LOOP and (outer := _shared_by_trips(value, loops[-1])):
                        value, span, loops = origin(outer), self._spans[loops], loops[:-1]
                    yield *span, value, loops

    def _early_copies(self) -> dict[Buffer, Kind]:
        found = {}
        for copy, _ in self.gathers if self.schedule.fusion.compiler.is_eager else ():
            start, end = self._spans[self.schedule.kernels[copy.last].loops]
            if copy.first <= self._turn or start > self._turn:
                found[Buffer(copy.value, None, start, copy.first - 1)] = Kind.EARLY
            if copy.last < self._turn < end:
                backward = int(np.searchsorted(self._products, self._products[self._turn] + _NEAR))
                found[Buffer(copy.value, None, copy.last + 1, min(backward, end))] = Kind.EARLY
        return found


class Workload:
    """A program on one mesh. ``weights`` are their layouts on its model axes."""

    def __init__(
        self, program: Program, shape: MeshShape, mesh: AnyMesh, weights: Sequence[Dims], trained: Sequence[int]
    ) -> None:
        self.program, gradient = program, program.gradient
        known = dict(zip(gradient.weights, weights, strict=True))
        known |= {value: weights[i] for i, value in zip(trained, gradient.gradients, strict=True)}
        known |= {x: ((), shape.sequence_axes, *[()] * len(x.shape))[: len(x.shape)] for x in gradient.batch}
        layouts = {x: constraint_of(mesh, specs.spec_of(dims), len(dims)) for x, dims in known.items() if any(dims)}
        self._splits = Splits(gradient.graph, layouts, program.schedule.fusion.live)
        self.time = Time(program.schedule, self)
        self.memory = Memory(list(program.buffers), lambda x: Share(program.buffers[x], self._fraction(x.value)))
        per_row = np.array([kind in (Kind.PIECE, Kind.SAVED) for kind in Kind]) / gradient.rows
        self.row_bytes = self.memory.sizes(per_row) / [program.entries.get(x, 1) for x in self.memory.buffers]
        """For each buffer that holds rows, the bytes of one row in one layer."""
        self.mask_bytes = self.memory.sizes(np.array([kind is Kind.FIXED for kind in Kind]))
        """The bytes of each buffer that is made of neither rows nor weights, as an attention mask is."""
        self.gathers = sum(trips for _, trips in program.gathers)
        self.gathered_bytes = sum(trips * x.value.nbytes * self._fraction(x.value) for x, trips in program.gathers)
        totals: dict[tuple[str, Axes, Kind], np.ndarray] = {}
        for kind, axes, value, pieces, enclosing in self._splits.exchanges:
            if (scales := program.kind(value)) is Kind.GRADIENT:  # the step itself reduces these over the data axes
                axes = tuple(axis for axis in axes if axis not in shape.batch_axes)
            key = kind, axes, scales
            totals[key] = totals.get(key, 0) + _trips(enclosing) * np.array([1, value.nbytes / pieces])
        self.transfers = [Transfers(*key, *total) for key, total in totals.items()]

    def of_value(self, value: Value) -> Share:
        return Share(self.program.kind(value), self._fraction(value))

    def block(self, value: Value, rows: int) -> tuple[int, ...]:
        """The shape of a device's part of a value, in a micro-batch of so many rows."""
        shape, gradient = list(self._splits.block(value)), self.program.gradient
        if place := gradient.places.get(value):
            shape[place.dim] = shape[place.dim] * rows // gradient.rows
        return tuple(shape)

    def recomputed_by(self, tile: float) -> float:
        """The share of the arithmetic that tiles of so many bytes for each row would repeat, roughly.

        Large values that wait for the backward pass are made again, so the forward third of their products runs twice.
        """
        is_saved = self.memory.kinds == Kind.SAVED
        if self.program.has_checkpoint or not (self.row_bytes[is_saved] > tile).any():
            return 0
        sizes, work = self._product_sizes
        return float(work[sizes > tile].sum() / max(work.sum(), 1) / 3)

    @functools.cached_property
    def _product_sizes(self) -> np.ndarray:
        """For each product, the bytes for each row of the largest activation that it touches, and its arithmetic."""
        program, found = self.program, []
        for kernel, trips in zip(program.schedule.kernels, program.trips, strict=True):
            if kernel.op and _is_product(kernel):
                pieces = [x for x in kernel.op.inputs + kernel.op.outputs if program.kind(x) is Kind.PIECE]
                largest = max((x.nbytes * self._fraction(x) for x in pieces), default=0)
                found.append((largest / program.gradient.rows, trips * flops(kernel.op)))
        return np.array(found, float).reshape(-1, 2).T

    def of_work(self, op: Op) -> Share:
        kinds = [self.program.kind(value) for value in op.inputs + op.outputs]
        kind = next((kind for kind in (Kind.PIECE, Kind.ROWS) if kind in kinds), kinds[-1])
        return Share(kind, 1 / self._splits.devices(op))

    def _fraction(self, value: Value) -> float:
        return 1 / self._splits.pieces(value)


def _trips(loops: tuple[Op, ...]) -> int:
    return math.prod(op.trips for op in loops if op.name != LOOP)


def _is_repeated(loops: tuple[Op, ...]) -> bool:
    return any(op.name == LOOP for op in loops)


def _is_product(kernel: Kernel) -> bool:
    return kernel.op is not None and kernel.body is None and is_heavy(kernel.op)


def _shared_by_trips(value: Value, loop: Op) -> Value | None:
    """The operand of a loop that ``value`` is in every trip, if any."""
    return next((link.source for link in loop.entries if link.target is value and not link.shift), None)
