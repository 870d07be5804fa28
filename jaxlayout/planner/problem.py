"""The time and memory of every candidate, and the conversions that a choice of candidates comes to."""

from collections.abc import Container, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlayout.graph.jaxpr import Value
from jaxlayout.graph.refs import is_ref
from jaxlayout.graph.rules import DENSE_PRODUCTS
from jaxlayout.hardware import chips, prices
from jaxlayout.layout.specs import Dims
from jaxlayout.planner.candidates import Candidates, End
from jaxlayout.planner.memory import MemoryEstimate
from jaxlayout.planner.moves import Payload, State
from jaxlayout.planner.program import TableSum
from jaxlayout.planner.tasks import Slot, Task, Tasks

POOLING_GRADIENT = "select_and_scatter_add"

_WRITE_BACK_WEIGHT = 0.996
"""A tie-break. Gathering a parameter after its update moves what gathering it before its use does, and is simpler."""
_SETTLED_WEIGHT = 1000
"""Enough that the solver's tolerance never hides the conversion of a value that should stay as it lies."""
_FEED_SHARES = 8e-4, 0.04
"""A replicated batch must be sent to every device. That counts as a gather, within these shares of the step's time."""
_LEAST_SECONDS = 1e-6
"""The scale of the tie-breaks in a step that takes no time."""
_FAR = 6
"""Readers more than this many products apart do not share a gathered copy, unless the plan paid for holding it."""


class Resharding(NamedTuple):
    """Two chains of layouts, each starting with the one that the value then has."""

    shared: tuple[Dims, ...]
    own: tuple[Dims, ...]
    again: bool = False
    """Whether ``own`` repeats an earlier gather, so as not to hold its result meanwhile."""


class Layouts(NamedTuple):
    """All that is needed to apply a choice."""

    arguments: list[Dims]
    results: list[Dims]
    writes: dict[Value, tuple[Dims, ...]]
    reads: dict[Slot, Resharding]
    in_order: bool = False
    """Whether each max pool's gradient waits for the weight gradients before it.

    The GPU's scheduler knows nothing of the budget, and puts those off, which keeps their large operands alive.
    """


class Problem:
    def __init__(self, tasks: Tasks, *, scatters: bool, donate: bool, settled: Container[Value] = ()) -> None:
        """``scatters`` says whether the compiler makes reduce-scatters at all, which the CPU's does not.

        The ``settled`` values change their layout only as a last resort.
        """
        self.tasks, self.moves, self._scatters, self._settled = tasks, tasks.moves, scatters, settled
        self.candidates = Candidates(tasks)
        self.counts = self.candidates.counts
        self._tables: dict[Hashable, np.ndarray] = {}
        self.cost = self._cost()
        self.memory = MemoryEstimate(self.candidates, self, donate)

    def shares(self, end: End) -> np.ndarray:
        """The share of a value that one device holds, under each candidate."""
        if end.kind not in self._tables:
            self._tables[end.kind] = 1 / np.array([self.moves.pieces(s.dims) for s in self.candidates.states(end)])
        return self._tables[end.kind]

    def moved(self, value: Value, source: End, target: End) -> np.ndarray:
        """The share that a conversion's result adds: none where it is a part of what the device has."""
        return (self._seconds(value, source, target) > 1e-15) * self.shares(target)

    def waiting(self, value: Value, source: End, target: End) -> np.ndarray:
        """The share held until the first read. A conversion that shrinks a value runs early, unless it is an
        all-reduce, which XLA holds back to combine it with others."""
        late = [bool(s.unreduced) and not self._payload(value).scatters for s in self.candidates.states(source)]
        own = self.shares(source)[:, None]
        return np.where(np.array(late)[:, None], own, np.minimum(own, self.shares(target)))

    def layouts(self, choice: Sequence[int]) -> Layouts:
        def state(end: End) -> State:
            return self.candidates.states(end)[choice[end.node.variable]]

        writes: dict[Value, tuple[Dims, ...]] = {}
        reads: dict[Slot, Resharding] = {}
        for task in self.tasks.order:  # where propagation cannot be trusted to find the layout, even if none changes
            if task.light and not (task.op and task.op.bodies):
                continue
            for read in task.reads:
                if read.value.shape and task.name != "free" and not is_ref(read.value):
                    reads[read.slot] = Resharding((), (state(self.candidates.end(task, read.factors)).dims,))
        for value, flow in self.candidates.flows.items():
            array, start = self._payload(value), state(flow.source)
            if not value.shape or not flow.targets:
                continue
            shared = self.moves.chain(array, start, state(flow.hub or next(iter(flow.targets))))
            # Asked for scattered results outright, the TPU compiler runs the product as a loop of permutations,
            # which moves and holds more. A sum that is then sliced over all its axes becomes a plain reduce-scatter.
            pieces_if_scattered = self.moves.pieces([*start.dims, start.unreduced])
            sliced = start.unreduced and self.moves.pieces(shared[0]) == pieces_if_scattered
            writes[value] = (start.dims, shared[0]) if sliced else shared[:1]
            gathers: dict[tuple[Dims, ...], Task] = {}
            for target, uses in flow.targets.items():
                own = self.moves.chain(array, state(flow.hub), state(target)) if flow.hub else shared[-1:]
                if own[-1] == shared[0]:
                    resharding = Resharding((), own[-1:])
                else:
                    gap = self.memory.products_between(gathers.setdefault(own, uses[0][0]), uses[0][0])
                    grows = self.moves.pieces(own[-1]) < self.moves.pieces(own[0])
                    resharding = Resharding(shared, own, grows and gap > _FAR)
                reads |= {read.slot: resharding for _, read in uses}
        arguments = [state(self.candidates.end(task, task.writes[0].factors)).dims for task in self.tasks.arguments]
        ends = [task for task in self.tasks.arguments + self.tasks.results if task.reads]
        return Layouts(arguments, [state(self.candidates.end(t, t.reads[0].factors)).dims for t in ends], writes, reads)

    def _payload(self, value: Value) -> Payload:
        writer = self.candidates.flows[value].writer
        return Payload(value.shape, value.nbytes, self._scatters and (writer.name in DENSE_PRODUCTS or writer.defers))

    def _seconds(self, value: Value, source: End, target: End) -> np.ndarray:
        key = (array := self._payload(value)), source.kind, target.kind
        if key not in self._tables:
            self._tables[key] = self.moves.seconds(array, *map(self.candidates.states, (source, target)))
        return self._tables[key]

    def _cost(self) -> TableSum:
        cost, chip = TableSum(), self.moves.chip
        for node in self.candidates.nodes:
            every = End(node, tuple(range(len(node.sizes))))
            flops = sum(task.flops for task in node.tasks)
            cost.add((node.variable,), flops / prices.matmul_rate(chip) * self.shares(every))
        for value, flow in self.candidates.flows.items():
            uses = [use for group in flow.targets.values() for use in group]
            for source, target in flow.edges:
                own = flow.targets.get(target, uses)
                weight = max(read.trips for _, read in own) or 1e-9  # a loop of no trips must not allow the forbidden
                weight *= _WRITE_BACK_WEIGHT if all(task.name == "argument" for task, _ in own) else 1
                key = source.node.variable, target.node.variable
                cost.add(key, weight * self._seconds(value, source, target))
                if value in self._settled:  # both ways, so that a slice counts too
                    there, back = self._seconds(value, source, target), self._seconds(value, target, source).T
                    cost.add(key, _SETTLED_WEIGHT * weight * (there + np.where(back < np.inf, back, 0)))
        if chip is not chips.CPU:  # whose caches decide the price of memory traffic
            for end, nbytes in self._memory_traffic():
                cost.add((end.node.variable,), prices.memory_seconds(chip, nbytes) * self.shares(end))
        # Among equally fast plans: split what is fed or fetched at every step, and split leading dimensions first.
        least = max(sum(table.min() for table in cost.values()), _LEAST_SECONDS)
        fed = [task for task in self.tasks.arguments + self.tasks.results if not (task.reads and task.writes)]
        items = [(task, (task.writes[0] if task.writes else task.reads[0])) for task in fed]
        carries = any(task.reads for task in self.tasks.arguments)
        # Without a carry, nothing tells a batch from weights that stay in place, so only the tie-break is left.
        sent = [item.value.nbytes for task, item in items if task.writes and carries]
        low, high = (share * least for share in _FEED_SHARES)
        gathering = self.moves.links.along(tuple(self.moves.axes)).seconds_per_byte("all-gather")
        rate = min(gathering, high / max(sum(sent), 1)) if sent else 0
        for task, item in items:
            sending = rate * item.value.nbytes if task.writes else 0
            price = max(low / len(items), sending)
            end = self.candidates.end(task, item.factors)
            cost.add((end.node.variable,), price * self.shares(end))
        tiny = 1e-7 * least / len(self.counts)
        for node in self.candidates.nodes:
            cost.add((node.variable,), tiny * np.array([self._oddness(x) for x in self.candidates.options(node)]))
        return cost

    def _memory_traffic(self) -> Iterator[tuple[End, int]]:
        """The bytes, unsplit and over all trips, that nodes write and read. What stays within a node is fused away.

        Without this, repeating a softmax or an update on several devices would look free.
        """
        nodes = self.candidates.nodes
        kernels = {node for node in nodes if any(x.op and not x.view and not x.op.bodies for x in node.tasks)}
        for value, flow in self.candidates.flows.items():
            trips = {target: max(read.trips for _, read in uses) for target, uses in flow.targets.items()}
            if trips and flow.source.node in kernels:
                yield flow.source, min(trips.values()) * value.nbytes
            yield from ((target, n * value.nbytes) for target, n in trips.items() if target.node in kernels)

    def _oddness(self, dims: Dims) -> float:
        """A tie-break against more splits, splits of later dimensions, and axes out of the mesh's order."""
        order = list(self.moves.axes)
        axes = [(d, order.index(axis)) for d, group in enumerate(dims) for axis in group]
        out_of_order = 0 if axes == sorted(axes) else 1 / 16
        return sum(1 + d for d, _ in axes) / 8 + out_of_order
