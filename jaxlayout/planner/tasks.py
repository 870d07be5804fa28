"""A traced step as one flat list of tasks, each of which must choose how to split its factors.

An op is a task. The edge of a loop, branch or call becomes one small task per value that crosses it, so a body is
planned once however often it runs.
"""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec

from jaxlayout.graph import primitives
from jaxlayout.graph.analysis import arithmetic
from jaxlayout.graph.analysis.live import live_values
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.refs import is_ref
from jaxlayout.graph.rules import DENSE_PRODUCTS, Factors, rule
from jaxlayout.graph.walk import SEPARATE
from jaxlayout.layout.specs import Axes, dims_of
from jaxlayout.planner.moves import Moves

Slot = tuple[Op | Graph, int]
"""Where a value is read: an operand of an op, or an output of a graph."""

LOOPS = ("scan", "while")
_DEFERRED = -1
"""The extra factor of a sum of partial results, which stands for the dimension that its operands contracted."""
_VIEWS = (
    "broadcast_in_dim",
    "optimization_barrier",
    "reshape",
    "reshard",
    "sharding_constraint",
    "squeeze",
    "transpose",
)


class Read(NamedTuple):
    value: Value
    factors: Factors
    slot: Slot
    trips: int


class Write(NamedTuple):
    value: Value
    factors: Factors


@dataclass(eq=False)
class Task:
    name: str
    """A primitive; "in", "carry", "test", "out" or "end" at the edge of a body; the step's "argument" or "result";
    or "free" where a value passes on with no layout.
    """
    reads: list[Read]
    writes: list[Write]
    sizes: dict[int, int]
    """The factors that can be split, each with what its number of pieces must divide."""
    reduced: frozenset[int] = frozenset()
    flops: float = 0
    """Over all trips, unsplit."""
    light: bool = True
    """Whether it is cheap enough to share a layout with its neighbours, as the compiler will fuse them."""
    view: bool = False
    """Whether its results take no memory of their own."""
    pinned: dict[int, Axes] = field(default_factory=dict)
    op: Op | None = None
    defers: bool = False
    """Whether it adds partial results, which the compiler then combines once."""

    def runs(self, live: set[Value]) -> bool:
        """Whether the compiler keeps it. A task that writes nothing marks the edge of a body."""
        has_effects = self.op is not None and self.op.has_effects
        return has_effects or not self.writes or any(write.value in live for write in self.writes)


def value_at(slot: Slot) -> Value:
    owner, position = slot
    return owner.inputs[position] if isinstance(owner, Op) else owner.outputs[position]


class Tasks:
    """The tasks of a graph that matter, in the order that they run."""

    def __init__(
        self, graph: Graph, moves: Moves, carried: int, specs: Sequence[PartitionSpec | None], explicit: bool
    ) -> None:
        """The first ``carried`` inputs come back as outputs. ``specs`` pins the inputs that have one.

        ``explicit`` says that the graph was traced on Explicit axes.
        """
        self.graph, self.moves, self._explicit = graph, moves, explicit
        self.order: list[Task] = []
        self.free: set[Value] = set()
        """Values made from constants and scalars. Each reader makes the piece that it needs, so they have no layout."""
        self.unknown: list[Op] = []
        self._visit(graph, 1)
        live = live_values(graph)
        self.order = [task for task in self.order if task.runs(live)]
        running = {task.op for task in self.order}
        self.unknown = [op for op in self.unknown if op in running]
        readers = collections.Counter([*graph.outputs, *(read.value for task in self.order for read in task.reads)])
        self._fold_transposes(readers)
        self._defer_sums(readers)
        self._add_ends(graph, carried, specs)

    def has_layout(self, value: Value) -> bool:
        return not (value.is_constant or value in self.free or is_ref(value))

    def make(self, name: str, reads: list[Read], writes: list[Write], sizes: Sequence[int], **options: Any) -> Task:
        """A task, without the factors that no axis divides."""
        kept = {f: limit for f, size in enumerate(sizes) if (limit := self.moves.limit(size)) > 1}

        def known(factors: Factors) -> Factors:
            return tuple(f if f in kept else None for f in factors)

        reads = [Read(read.value, known(read.factors), read.slot, read.trips) for read in reads]
        return Task(name, reads, [Write(value, known(factors)) for value, factors in writes], kept, **options)

    def pins(self, spec: Iterable[Any], shape: Sequence[int], first: int = 0) -> dict[int, Axes]:
        """The axes that a spec asks of each dimension, less those that this mesh lacks or that do not divide."""
        found = {}
        entries = [*spec, *[None] * len(shape)]
        for d, (size, entry, axes) in enumerate(zip(shape, entries, dims_of(spec, len(shape)), strict=False)):
            axes = tuple(axis for axis in axes if axis in self.moves.axes)
            if entry is not PartitionSpec.UNCONSTRAINED:
                found[first + d] = axes if size % self.moves.pieces([axes]) == 0 else ()
        return found

    def _add_ends(self, graph: Graph, carried: int, specs: Sequence[PartitionSpec | None]) -> None:
        used = {read.value for task in self.order for read in task.reads}
        self.unused = [i for i, value in enumerate(graph.inputs) if value not in used]
        results = [[Read(v, tuple(range(len(v.shape))), (graph, j), 1)] for j, v in enumerate(graph.outputs)]
        self.arguments, self.results = [], []
        for i, (value, spec) in enumerate(zip(graph.inputs, specs, strict=True)):
            if spec is None and value not in used:
                everywhere = value.shape and value.shape[0] % self.moves.devices == 0
                spec = PartitionSpec(tuple(self.moves.axes)) if everywhere else PartitionSpec()
            pinned = {} if spec is None else self.pins(spec, value.shape)
            reads, writes = results[i] if i < carried else [], [Write(value, tuple(range(len(value.shape))))]
            self.arguments.append(self.make("argument", reads, writes, value.shape, light=False, pinned=pinned))
        for reads in results[carried:]:
            self.results.append(self.make("result", reads, [], reads[0].value.shape))
        self.order = self.arguments + self.order + self.results

    def _visit(self, graph: Graph, trips: int) -> None:
        for op in graph.ops:
            if op.name == "shard_map":
                self._fixed(op, trips, primitives.shard_map_specs(op))
            elif op.is_custom and self._explicit:
                self._fixed(op, trips, [value.aval.sharding.spec for value in op.inputs + op.outputs])
            elif op.name == "redistribute":  # it lies between two constraints of its own
                self._leave(Read(op.inputs[0], (), (op, 0), trips), op.outputs)
            elif op.bodies:
                self._enter(op, trips)
            else:
                self._plain(op, trips)

    def _plain(self, op: Op, trips: int) -> None:
        found = rule(op)
        sizes = [1 if f in found.need_replication_factors else size for f, size in enumerate(found.sizes)]
        reads = [Read(v, row, (op, i), trips) for i, (v, row) in enumerate(zip(op.inputs, found.inputs, strict=True))]
        writes = [Write(v, row) for v, row in zip(op.outputs, found.outputs, strict=True)]
        light = found.known and op.name not in (*DENSE_PRODUCTS, "gather") and not op.name.startswith("scatter")
        options: dict[str, Any] = {"op": op, "view": op.name in _VIEWS, "light": light}
        if (spec := primitives.requested_spec(op)) is not None:
            pins = self.pins(spec, op.inputs[0].shape)
            loose = primitives.unconstrained_dims(op)
            pinned = {f: pins[d] for d, f in enumerate(found.inputs[0]) if d in pins and d not in loose}
            options |= {"light": False, "pinned": pinned}
        elif light and any(v.shape for v in op.outputs) and not any(v.shape and self.has_layout(v) for v in op.inputs):
            self.free.update(value for value in op.outputs if value.shape)
            sizes = [1] * len(sizes)
        if not found.known:
            self.unknown.append(op)
        if op.name in SEPARATE:  # unrelated values, which only travel together
            for read, write in zip(reads, writes, strict=True):
                own = [size if f in read.factors else 1 for f, size in enumerate(sizes)]
                self.order.append(self.make(op.name, [read], [write], own, **options))
        else:
            flops = 0 if options["view"] else trips * arithmetic.flops(op)
            self.order.append(
                self.make(op.name, reads, writes, sizes, reduced=found.reduction_factors, flops=flops, **options)
            )

    def _leave(self, read: Read, values: Sequence[Value]) -> None:
        """Pass a value on with no layout."""
        self.free.update(values)
        self.order.append(Task("free", [read], [Write(value, ()) for value in values], {}, view=True))

    def _fixed(self, op: Op, trips: int, specs: Sequence[PartitionSpec]) -> None:
        """An op that has chosen already. Only what it asks of its neighbours matters."""
        sizes: list[int] = []
        pinned: dict[int, Axes] = {}
        rows = []
        for value, spec in zip(op.inputs + op.outputs, specs, strict=True):
            rows.append(tuple(range(len(sizes), len(sizes) + len(value.shape))))
            pinned |= self.pins(spec, value.shape, len(sizes))
            sizes += value.shape
        reads = [Read(value, rows[i], (op, i), trips) for i, value in enumerate(op.inputs)]
        writes = [Write(value, row) for value, row in zip(op.outputs, rows[len(reads) :], strict=True)]
        self.order.append(self.make(op.name, reads, writes, sizes, light=False, pinned=pinned, op=op))

    def _enter(self, op: Op, trips: int) -> None:
        """One task for each value that crosses the edge of the op's bodies, with the bodies' own tasks between."""
        inner, body, stated = trips * op.trips, op.bodies[-1], primitives.jit_shardings(op)
        fed_back = {link.target for link in op.carries}

        def cross(name: str, sources: list[tuple[Slot, int]], targets: list[Value], **options: Any) -> None:
            """One layout for the values on both sides. A dimension that a scan slices or stacks stays whole."""
            values = [value_at(slot) for slot, _ in sources]
            shape = min((value.shape for value in values + targets), key=len)
            row = {v: (None,) * (len(v.shape) - len(shape)) + tuple(range(len(shape))) for v in values + targets}
            if targets and targets[0] in stated:
                options |= {"light": False, "pinned": self.pins(stated[targets[0]].spec, shape)}
            reads = [Read(value, row[value], *source) for value, source in zip(values, sources, strict=True)]
            writes = [Write(value, row[value]) for value in targets]
            self.order.append(self.make(name, reads, writes, shape, op=op, **options))

        carried = 0
        for i, links in enumerate(primitives.entries_by_operand(op)):
            targets = [link.target for link in links]
            if not fed_back.isdisjoint(targets):
                cross("carry", [((op, i), trips), ((body, carried), inner)], [*targets, op.outputs[carried]])
                carried += 1
            elif targets and not self.has_layout(op.inputs[i]) and op.name != "jit":
                self._leave(Read(op.inputs[i], (), (op, i), trips), targets)
            else:
                cross("in", [((op, i), trips)], targets, view=True)
        for graph in op.bodies:
            self._visit(graph, inner)
        if op.name == "while":
            cross("test", [((op.bodies[0], 0), inner)], [])
        for j in range(carried, len(op.outputs)):
            cross("out", [((b, j), inner) for b in op.bodies], [op.outputs[j]], view=op.name not in LOOPS)
        self.order.append(Task("end", [], [], {}, op=op))

    def _fold_transposes(self, readers: dict[Value, int]) -> None:
        """A product writes its transpose directly. A constraint between the two would stop XLA from doing so."""
        products = {task.writes[0].value: task for task in self.order if task.name in DENSE_PRODUCTS}
        folded = set()
        for task in self.order:
            if (
                task.op
                and task.name == "transpose"
                and (value := task.reads[0].value) in products
                and readers[value] == 1
            ):
                factors = products[value].writes[0].factors
                turned = tuple(factors[d] for d in primitives.permutation(task.op))
                products[value].writes = [Write(task.writes[0].value, turned)]
                folded.add(task)
        self.order = [task for task in self.order if task not in folded]

    def _defer_sums(self, readers: dict[Value, int]) -> None:
        """Let a sum of products stay partial: XLA turns ``all_reduce(a) + all_reduce(b)`` into one all-reduce."""
        partial: set[Value] = set()
        for task in self.order:
            if task.name in ("add", "add_any") and all(
                read.value in partial and read.value.shape == task.writes[0].value.shape for read in task.reads
            ):
                task.sizes[_DEFERRED], task.reduced = self.moves.devices, frozenset([_DEFERRED])
                task.light, task.defers = False, True
            if (task.defers or task.name in DENSE_PRODUCTS) and readers.get(task.writes[0].value) == 1:
                partial.add(task.writes[0].value)
