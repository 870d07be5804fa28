"""A graph's kernels in the order that they run, and the buffers that they read and write.

A moment is a kernel's place in that order. A loop's body is listed once, between a kernel that stands for the loop's
start and one for its end. Nothing here depends on layouts, so one schedule serves every way of splitting the values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxlayout.costs.estimator.compilers import Compiler
from jaxlayout.costs.estimator.fusion import SLICES, Fusion, Role
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.rules import DENSE_PRODUCTS, rule


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that holds ``value`` from the moment ``first`` to the moment ``last``."""

    value: Value
    op: Op | None
    """What makes the value; for a loop's result, what makes one trip's part. None for an argument of the graph."""
    first: int = 0
    last: int = 0
    depth: int = 0
    """The length of the longest chain of kernels that it waits for."""


Reads = dict[Buffer, Value]
"""Buffers, each with the part of it that is touched."""


@dataclass(eq=False, slots=True)
class Kernel:
    op: Op | None
    """The op that it is built round. None if it is made of light ops alone."""
    reads: Reads
    writes: list[Buffer]
    fused: list[Op] = field(default_factory=list)
    """The light ops whose arithmetic is counted here."""
    updates: Reads = field(default_factory=dict)
    """What it writes into buffers that exist already."""
    overwrites: list[Buffer] = field(default_factory=list)
    """The buffers that its result may take over, if nothing reads them later."""
    body: list["Kernel"] | None = None
    loops: tuple[Op, ...] = ()
    """Those that enclose it."""
    depth: int = 0


class Schedule:
    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        self.fusion = Fusion(graph, compiler)
        self._is_eager = compiler.is_eager
        self._memory: dict[Value, Buffer] = {value: Buffer(value, None) for value in graph.inputs}
        self._sources: dict[Value, Reads] = {value: {buffer: value} for value, buffer in self._memory.items()}
        self._makers: dict[Value, Op] = {}
        self._after: dict[Value, int] = {}
        self._written: list[Kernel] = []
        self._fused: list[Op] = []
        self._visit(graph)
        self.results = [self._in_memory(value) for value in graph.outputs]
        """The buffer of each of the graph's outputs."""
        self.kernels: list[Kernel] = []
        self._place(self._written, ())
        for buffer in self.results:
            buffer.last = len(self.kernels)
        self._reuse()
        self.buffers = [buffer for kernel in self.kernels for buffer in kernel.writes if buffer.value.shape]
        """All that the graph's arguments do not include."""

    def _read(self, value: Value) -> Reads:
        return self._sources.get(self.fusion.origin(value), {})

    def _reads(self, values: Sequence[Value]) -> Reads:
        return {buffer: part for value in values for buffer, part in self._read(value).items()}

    def _emit(self, kernel: Kernel, operands: Sequence[Value] = ()) -> Kernel:
        waits = [buffer.depth for buffer in (*kernel.reads, *kernel.updates)]
        kernel.depth = 1 + max(waits + [self._after.get(self.fusion.origin(x), 0) for x in operands], default=0)
        kernel.fused, self._fused = self._fused, []
        for buffer in kernel.writes:
            buffer.depth = kernel.depth
        self._written.append(kernel)
        return kernel

    def _copy(self, value: Value, stands_for: Value | None = None) -> Buffer:
        """A new buffer, from a kernel that works the value out."""
        origin, reads = self.fusion.origin(value), self._read(value)
        buffer = Buffer(stands_for or origin, self._makers.get(origin) or next((x.op for x in reads), None))
        self._emit(Kernel(None, reads, [buffer], overwrites=list(reads)), [value])
        return buffer

    def _in_memory(self, value: Value) -> Buffer:
        origin = self.fusion.origin(value)
        if origin not in self._memory:
            self._memory[origin] = self._copy(origin) if not origin.is_constant else Buffer(origin, None)
            if origin in self.fusion.stored:
                self._keep(origin, self._memory[origin])
        return self._memory[origin]

    def _keep(self, value: Value, buffer: Buffer) -> None:
        self._memory[value], self._sources[value] = buffer, {buffer: value}

    def _visit(self, graph: Graph) -> None:
        for op in self.fusion.ops[graph]:
            role = self.fusion.roles[op]
            if role is Role.LIGHT:
                self._light(op)
            elif role is Role.BARRIER:
                self._barrier(op)
            elif role is Role.LOOP:
                self._loop(op)
            else:
                self._heavy(op, role)

    def _light(self, op: Op) -> None:
        self._fused.append(op)
        for value in map(self.fusion.origin, op.inputs):
            if value in self.fusion.stored:
                self._in_memory(value)
        reads, after = (
            self._reads(op.inputs),
            max((self._after.get(self.fusion.origin(x), 0) for x in op.inputs), default=0),
        )
        for value in op.outputs:
            sliced = {x: value for x, part in reads.items() if value.nbytes < part.nbytes} if op.name in SLICES else {}
            self._sources[value], self._makers[value], self._after[value] = reads | sliced, op, after
            # What is made from the arguments alone waits for its first reader, since making it frees nothing.
            if value in self.fusion.stored and any(buffer.op is not None for buffer in reads):
                self._in_memory(value)

    def _barrier(self, op: Op) -> None:
        pairs = [link[:2] for link in op.entries] or list(zip(op.inputs, op.outputs, strict=True))
        pairs = [(source, target) for source, target in pairs if target in self.fusion.live]
        held = [self._in_memory(source) for source, _ in pairs]
        depth = max((buffer.depth for buffer in held), default=0)
        for (_, target), buffer in zip(pairs, held, strict=True):
            self._keep(target, buffer)
            self._after[target] = depth

    def _heavy(self, op: Op, role: Role) -> None:
        results = [Buffer(value, op) for value in op.outputs if value in self.fusion.live]
        if role is Role.LIBRARY:
            maker = self._makers.get(self.fusion.origin(op.inputs[0])) if op.name == "reduce_sum" else None
            operands = maker.inputs if maker and maker.name in ("mul", "square") else op.inputs  # it multiplies too
            turned = self._is_eager and op.name in DENSE_PRODUCTS
            held = [
                self._copy(x) if turned and _needs_turning(op, i) else self._in_memory(x)
                for i, x in enumerate(operands)
            ]
            kernel = Kernel(
                op, {buffer: self.fusion.origin(x) for buffer, x in zip(held, operands, strict=True)}, results
            )
        else:
            for value in op.inputs:
                if self.fusion.origin(value) in self.fusion.stored:
                    self._in_memory(value)
            kernel = Kernel(op, self._reads(op.inputs), results)
            if op.name.startswith("scatter") or op.name == "dynamic_update_slice":
                table = self._in_memory(op.inputs[0])
                part = op.inputs[1 if op.name == "dynamic_update_slice" else 2]
                kernel.reads, kernel.overwrites = self._reads(op.inputs[1:]) | {table: part}, [table]
        self._emit(kernel, op.inputs)
        for buffer in results:
            self._makers[buffer.value] = op
            self._keep(buffer.value, buffer)

    def _loop(self, op: Op) -> None:
        """Whatever is carried, stacked or summed has one buffer, from before the first trip."""
        live, reads = self.fusion.live, Reads()
        carried = {link.target for link in op.carries}
        for source, target, shift in (link for link in op.entries if link.target in live):
            buffer = self._copy(source, target) if target in carried else self._in_memory(source)
            reads[buffer] = target
            self._sources[target] = {buffer: target}
            if not shift:
                self._memory[target] = buffer
        written = [(link.source, self._memory[link.target]) for link in op.carries if link.target in live]
        carries = dict(written) | {value: self._memory[value] for value in carried & live}
        for source, target, shift in (link for link in op.exits if link.target in live):
            if shift or source not in carries:
                self._emit(Kernel(None, {}, [buffer := Buffer(target, op)]))
                written.append((source, buffer))
            else:
                buffer = carries[source]
            reads[buffer] = target
            self._keep(target, buffer)
        loop, outside = self._emit(Kernel(op, reads, []), op.inputs), self._written
        self._written = loop.body = []
        for body in op.bodies:
            self._visit(body)
        for source, buffer in written:
            buffer.op = self._makers.get(self.fusion.origin(source), buffer.op)
            if self.fusion.origin(source) in self.fusion.stored:
                self._in_memory(source)
            self._emit(Kernel(None, self._read(source), [], updates={buffer: source}), [source])
        self._written = outside
        for _, buffer in written:
            buffer.depth = loop.depth

    def _place(self, kernels: list[Kernel], loops: tuple[Op, ...]) -> None:
        for kernel in sorted(kernels, key=lambda kernel: kernel.depth) if self._is_eager else kernels:
            kernel.loops = loops
            if kernel.body is not None and kernel.op is not None:
                self.kernels.append(Kernel(None, {}, [], loops=loops))
                self._place(kernel.body, (*loops, kernel.op))
            for buffer in kernel.writes:
                buffer.first = len(self.kernels)
            for buffer in (*kernel.reads, *kernel.writes):
                buffer.last = len(self.kernels)
            self.kernels.append(kernel)

    def _reuse(self) -> None:
        for moment, kernel in enumerate(self.kernels):
            for old in kernel.overwrites:
                new = kernel.writes[0].value
                if (
                    old.op is not None
                    and old.last == moment
                    and (old.value.shape, old.value.dtype) == (new.shape, new.dtype)
                ):
                    old.last -= 1
                    break


def _needs_turning(op: Op, operand: int) -> bool:
    """The CPU's products want the batch dimensions first, and the left operand's contracted ones last."""
    found = rule(op)
    factors = [factor for factor in found.inputs[operand] if factor is not None]
    is_summed = [factor in found.reduction_factors for factor in factors]
    is_batch = [f in found.inputs[1 - operand] and not summed for f, summed in zip(factors, is_summed, strict=True)]
    places = [0 if batch else 1 + (summed and operand == 0) for batch, summed in zip(is_batch, is_summed, strict=True)]
    return places != sorted(places)
