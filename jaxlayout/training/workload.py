"""The kernels, buffers and model-axis collectives of one micro-batch, found without compiling.

The gradient's graph is for the whole batch. Whatever holds rows is scaled to a device's share of one micro-batch, so
one walk serves every mesh and every count of micro-batches. Cheap ops are taken to fuse into their readers, so only
some values are ever stored::

    h = x @ w               stored: a product's result
    g = gelu(h) * 2         fused: whoever reads g reads h
    y = g @ v               a kernel that reads h and v, and writes y
"""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxlayout.graph.analysis import arithmetic
from jaxlayout.graph.analysis.constraints import likely_layouts, split_factors
from jaxlayout.graph.analysis.live import live_values, phases
from jaxlayout.graph.jaxpr import Graph, Op, Value, stacked_outputs
from jaxlayout.graph.rules import PRODUCTS, rule
from jaxlayout.graph.walk import SEPARATE, downstream, walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint
from jaxlayout.planner.tasks import LOOPS
from jaxlayout.training.job import Gradient

_VIEWS = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "sharding_constraint")
_NEAR = 8
"""A value that is read within this many products of being made may never leave the chip's fast memory."""
_STACKING_PASSES = 2
"""The further passes over a loop's stacked result, whose entries are copied in, and later out again."""


class Kind(enum.IntEnum):
    ACTIVATION = 0
    SAVED = 1
    """An activation that the forward pass keeps for the backward pass."""
    WEIGHT = 2
    """Made from the weights alone, as a cast is."""
    GRADIENT = 3


@dataclass(eq=False)
class _Buffer:
    value: Value
    first: int
    last: int
    touched: float
    """How many products had run when it was last read or written."""
    held: bool = True
    """False for an argument, or a part of another buffer."""
    far: bool = False
    """Whether it must lie in main memory, however small it is."""


@dataclass
class _Kernel:
    trips: int
    is_product: bool
    flops: float = 0
    grows: bool = False
    in_float32: bool = False
    sums: float = 0
    """The bytes of the accumulator that a product for a weight's gradient adds into."""
    elementwise: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """FLOPs that are fixed, and FLOPs that grow with the rows."""
    reads: dict[_Buffer, bool] = field(default_factory=dict)
    """Each with whether it must come from main memory."""
    writes: list[_Buffer] = field(default_factory=list)


class Workload:
    """``with_rows`` are the values that grow with the batch, and ``layouts`` the weights' splits on the model axes.

    ``fuses`` says whether the compiler fuses other work into products, and casts weights before any loop, as the
    TPU's does. Each table unpacks into its columns.
    """

    def __init__(
        self, gradient: Gradient, trained: int, with_rows: set[Value], layouts: Mapping[Value, Constraint], fuses: bool
    ) -> None:
        graph, self._with_rows, self._fuses = gradient.graph, with_rows, fuses
        self._live, self._phases = live_values(graph), phases(graph)
        self._varying = downstream(graph, gradient.rows) | with_rows
        self._layouts = likely_layouts(graph, dict(layouts)) if layouts else {}
        self._pieces_by_shape = {x.shape[n:]: self._pieces(x) for x in layouts for n in range(1 + (len(x.shape) > 2))}
        self._spread_to_scatters(graph)
        self._readers = Counter(value for op, _ in walk(graph) for value in op.inputs if self._runs(op))
        self._buffers: list[_Buffer] = []
        self._kernels: list[_Kernel] = []
        self._sources: dict[Value, dict[_Buffer, None]] = {}
        """The stored values that each value is worked out from."""
        self._origins: dict[Value, Value] = {}
        """What each view is a view of."""
        self._partial: dict[Value, tuple[float, ...]] = {}
        self._gathers: list[tuple[float, ...]] = []
        self._weight_reads: dict[tuple[Value, bool], tuple[float, ...]] = {}
        self._products, self._turn, self._elementwise, self._open = 0, 0, [0.0, 0.0], False
        self.cast_bytes = 0.0
        """Of the weights that are cast ahead of their use."""

        for value in graph.inputs:
            self._store(value, held=False, far=True)
        self._visit(graph, 1)
        gradients = {buffer for value in graph.outputs[:trained] for buffer in self._read(value)}
        for buffer in gradients:
            if buffer.value not in with_rows:
                buffer.last, buffer.far = len(self._kernels), True

        def is_stored(buffer: _Buffer) -> bool:
            return buffer.last > buffer.first or buffer.far

        work = [(k.trips, k.flops, k.grows, *k.elementwise, k.in_float32, k.sums) for k in self._kernels]
        self.kernels = _table(work, 7)
        """Trips; product FLOPs, and whether they grow; elementwise FLOPs, fixed and growing; in float32; ``sums``."""
        touched = [(i, x, far) for i, k in enumerate(self._kernels) for x, far in k.reads.items()]
        touched += [(i, x, x.far) for i, k in enumerate(self._kernels) for x in k.writes if is_stored(x)]
        self.accesses = _table([(i, self._bytes(x.value), x.value in with_rows, far) for i, x, far in touched], 4)
        """The kernel; bytes read or written, and whether they grow; whether they must lie in main memory."""
        held = [x for x in self._buffers if x.held and is_stored(x)]
        sized = [(x.first, x.last, self._bytes(x.value), x.value in with_rows, self._kind(x, gradients)) for x in held]
        self.buffers = _table(sized, 5)
        """The first and last kernel during which it exists; bytes, and whether they grow; its ``Kind``."""
        self.collectives = _table([*self._gathers, *self._partial.values()], 4)
        """On the model axes: trips; bytes, and whether they grow; whether it is an all-reduce, or else a gather."""
        self.weight_reads = _table(list(self._weight_reads.values()), 3)
        """What FSDP gathers: trips; bytes, in the dtype that the loss casts to; whether in a loop."""

    def _spread_to_scatters(self, graph: Graph) -> None:
        """The gradient of a lookup starts from zeros, which the compiler lays out as the array that was looked up."""
        tables = {op.inputs[0].shape: self._layouts.get(op.inputs[0]) for op, _ in walk(graph) if op.name == "gather"}
        for op, _ in walk(graph):
            if op.name.startswith("scatter") and (layout := tables.get(op.outputs[0].shape)):
                self._layouts[op.outputs[0]] = layout

    def _runs(self, op: Op) -> bool:
        return op.has_effects or not self._live.isdisjoint(op.outputs)

    def _pieces(self, value: Value) -> int:
        layout = self._layouts.get(value)
        return 1 if layout is None else specs.devices_on(layout.mesh, layout.axes)

    def _bytes(self, value: Value) -> float:
        """A gradient lies as its weight does, even where nothing before it says so."""
        like_weight = 1 if value in self._with_rows else self._pieces_by_shape.get(value.shape, 1)
        return value.nbytes / max(self._pieces(value), like_weight)

    def _kind(self, buffer: _Buffer, gradients: set[_Buffer]) -> Kind:
        if buffer.value not in self._varying:
            return Kind.WEIGHT
        if buffer.value not in self._with_rows:
            return Kind.GRADIENT if buffer in gradients else Kind.ACTIVATION
        return Kind.SAVED if buffer.first < self._turn < buffer.last and buffer.far else Kind.ACTIVATION

    def _store(self, value: Value, *, held: bool = True, far: bool = False) -> _Buffer:
        now = max(len(self._kernels) - 1, 0)
        self._buffers.append(buffer := _Buffer(value, now, now, -np.inf if far else self._products, held, far))
        self._sources[value] = {buffer: None}
        return buffer

    def _read(self, value: Value) -> dict[_Buffer, None]:
        return self._sources.get(value, {})

    def _large(self, value: Value) -> list[_Buffer]:
        return [buffer for buffer in self._read(value) if 2 * buffer.value.nbytes >= value.nbytes]

    def _run(self, reads: Sequence[Value], writes: Sequence[Value], trips: int, is_product: bool = False) -> _Kernel:
        """Start a kernel, or join the last one if it has just made the data and no reduction of that is needed."""
        sources, last = [buffer for value in reads for buffer in self._read(value)], self._kernels[-1:]
        fresh = [x.value.nbytes for x in sources if self._open and x in last[0].writes]
        joins = fresh and not is_product and (self._fuses or not last[0].is_product)
        if not (joins and (not self._fuses or 2 * min(fresh) >= max(value.nbytes for value in reads))):
            self._kernels.append(_Kernel(trips, is_product))
        kernel, self._open = self._kernels[-1], True
        for buffer in (buffer for buffer in sources if buffer not in kernel.writes):
            buffer.far |= kernel.reads.setdefault(buffer, self._products - buffer.touched > _NEAR)
            buffer.last, buffer.touched = len(self._kernels) - 1, self._products
        kernel.writes += map(self._store, writes)
        kernel.elementwise = [a + b for a, b in zip(kernel.elementwise, self._elementwise, strict=True)]
        self._elementwise = [0.0, 0.0]
        return kernel

    def _materialise(self, value: Value, trips: int) -> None:
        origin, sources = self._origins.get(value, value), self._read(value)
        if sources and not any(x.value is origin and x.value.nbytes == value.nbytes for x in sources):
            self._run([value], [value], trips)
            self._origins[value] = value

    def _alias(self, target: Value, source: Value) -> None:
        self._sources[target], self._origins[target] = self._read(source), self._origins.get(source, source)
        if source in self._partial:
            self._partial[target] = self._partial.pop(source)

    def _visit(self, graph: Graph, trips: int) -> None:
        for op in filter(self._runs, graph.ops):
            if not self._turn and self._phases[op] == "backward":
                self._turn = len(self._kernels)
            if op.name in LOOPS:
                self._loop(op, trips)
            elif op.bodies:
                self._call(op, trips)
            elif op.name in SEPARATE:
                for source, target in zip(op.inputs, op.outputs, strict=True):
                    self._alias(target, source)
            elif op.name in _VIEWS:
                self._view(op, trips)
            elif op.name in PRODUCTS:
                self._product(op, trips)
            else:
                self._plain(op, trips)

    def _call(self, op: Op, trips: int) -> None:
        for link in op.entries:
            if link.source in self._with_rows and self._phases[op] == "backward":  # what a recomputation starts from
                self._materialise(link.source, trips)
            self._alias(link.target, link.source)
        for body in op.bodies:
            self._visit(body, trips)
        for link in op.exits:
            self._alias(link.target, link.source)

    def _loop(self, op: Op, trips: int) -> None:
        inner, stacked = trips * op.trips, stacked_outputs(op)
        for value in op.inputs:
            self._materialise(value, trips)
        self._kernels.append(_Kernel(trips, False))
        self._open = False
        results = [self._store(value, far=value in stacked) for value in op.outputs if value in self._live]
        for link in op.entries:
            self._store(link.target, held=False, far=bool(link.shift) or link.source not in self._with_rows)
        for body in op.bodies:
            self._visit(body, inner)
        for link in (link for link in op.exits if link.target in self._live):
            self._materialise(link.source, inner)
            for buffer in self._read(link.source):
                buffer.last, buffer.far = len(self._kernels), buffer.far or bool(link.shift)
        for buffer in (buffer for buffer in results if buffer.far and buffer.value in self._with_rows):
            self._kernels.append(_Kernel(trips * _STACKING_PASSES, False, reads={buffer: True}))
        for buffer in (*results, *(buffer for value in op.inputs for buffer in self._read(value))):
            buffer.last = len(self._kernels) - 1
        self._open = False

    def _view(self, op: Op, trips: int) -> None:
        source, result = op.inputs[0], op.outputs[0]
        self._alias(result, source)
        if self._fuses and result.nbytes < source.nbytes and result not in self._varying and self._read(source):
            self._store(result, held=False, far=True)
            self._origins[result] = result
            self.cast_bytes += trips * self._bytes(result) * (self._phases[op] != "backward")

    def _product(self, op: Op, trips: int) -> None:
        for value in op.inputs:
            if value not in self._varying:
                key = self._origins.get(value, value), self._phases[op] == "backward"
                self._weight_reads[key] = trips, self._bytes(value), trips > 1
            if not self._fuses:
                self._materialise(value, trips)
        kernel = self._run(op.inputs, op.outputs, trips, is_product=True)
        kernel.flops = arithmetic.flops(op) / self._split(op, trips)
        kernel.grows = not self._with_rows.isdisjoint(op.inputs)
        kernel.in_float32 = any(value.dtype == jnp.float32 for value in op.inputs)
        if kernel.grows and (result := op.outputs[0]) not in self._with_rows:
            kernel.sums = self._bytes(result) * max(4 / result.dtype.itemsize, 1)
        self._products += 1

    def _plain(self, op: Op, trips: int) -> None:
        found, values = rule(op), op.inputs + op.outputs
        if any(value.dtype is not None and jnp.issubdtype(value.dtype, jnp.inexact) for value in op.outputs):
            grows = not self._with_rows.isdisjoint(values)
            self._elementwise[grows] += arithmetic.flops(op) / max(map(self._pieces, values))
        if op.name == "gather" or op.name.startswith("scatter"):
            self._indexing(op, trips)
        elif found.reduction_factors or found.need_replication_factors or not found.known:
            self._run(op.inputs, [value for value in op.outputs if value in self._live], trips)
            self._split(op, trips)
        else:
            if op.name in ("add", "add_any") and all(value in self._partial for value in op.inputs):
                self._partial[op.outputs[0]] = self._partial[op.inputs[0]]  # the compiler sums the two at once
                for value in set(op.inputs):
                    del self._partial[value]
            for value in op.outputs:
                self._sources[value] = {buffer: None for x in op.inputs for buffer in self._read(x)}
                # Working it out again for each reader would read, and hold, more than the value itself.
                if self._readers[value] > 1 and len(self._large(value)) > 1:
                    self._materialise(value, trips)

    def _indexing(self, op: Op, trips: int) -> None:
        """The array that is indexed must exist, but only the entries that the indices name are touched."""
        table = op.inputs[0]
        if table in self._with_rows:
            self._materialise(table, trips)
        self._open = False
        self._run(op.inputs[1:], op.outputs, trips)
        for buffer in self._read(table):
            buffer.last = len(self._kernels) - 1
        self._open = False
        self._split(op, trips)

    def _split(self, op: Op, trips: int) -> int:
        """Among how many devices an op's work is divided. Notes what they must gather before, and sum after."""
        found, layouts = rule(op), [self._layouts.get(value) for value in op.inputs]
        if not any(layouts) or not op.outputs:
            return 1
        mesh, splits = split_factors(found, list(zip(found.inputs, layouts, strict=True)))
        for value, factors, layout in zip(op.inputs, found.inputs, layouts, strict=True):
            if layout and any(axes and splits.get(f) != axes for f, axes in zip(factors, layout.dims, strict=True)):
                self._gathers.append((trips, value.nbytes, value in self._with_rows, False))
        if not found.reduction_factors.isdisjoint(splits):
            result = op.outputs[0]
            self._partial[result] = trips, self._bytes(result), result in self._with_rows, True
        return specs.devices_on(mesh, specs.used_axes(splits.values()))


def _table(rows: Sequence[Sequence[float]], columns: int) -> np.ndarray:
    return np.array(rows, float).reshape(-1, columns).T
