"""What each device holds at each moment, as tables over the candidates.

The estimator says which values are stored. This adds what depends on the layouts: a device's share of each, and the
copies that conversions make. The search scales the result to what the compiler reports.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxlayout.costs.estimator.compilers import compiler_of
from jaxlayout.costs.estimator.fusion import Fusion
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.rules import DENSE_PRODUCTS
from jaxlayout.planner.candidates import Candidates, End, Flow
from jaxlayout.planner.program import Key, TableSum
from jaxlayout.planner.tasks import LOOPS, Read, Task


class Tables(Protocol):
    def shares(self, end: End) -> np.ndarray: ...

    def moved(self, value: Value, source: End, target: End) -> np.ndarray: ...

    def waiting(self, value: Value, source: End, target: End) -> np.ndarray: ...


class Lifetime(NamedTuple):
    """One buffer: the moments at which it exists, and a device's share of it under each candidate."""

    first: int
    last: int
    key: Key
    shares: np.ndarray
    nbytes: int


class MemoryEstimate:
    def __init__(self, candidates: Candidates, tables: Tables, donate: bool) -> None:
        self._flows, self._tables, order = candidates.flows, tables, candidates.tasks.order
        self._time = {task: t for t, task in enumerate(order)}
        self._spans: dict[Op, tuple[int, int]] = {}
        for t, task in enumerate(order):
            if task.op and task.op.name in LOOPS:
                self._spans[task.op] = self._spans.get(task.op, (t,))[0], t
        self._products = list(itertools.accumulate(task.name in DENSE_PRODUCTS for task in order))
        self._fusion = Fusion(candidates.tasks.graph, compiler_of("gpu"))  # the one that keeps the program's order
        self._horizon: dict[Task, int] = {}
        self._stored: set[Value] = set()
        for task in reversed(order):
            self._place(task)
        self.resident = TableSum()
        """The arguments and results, which are held throughout."""
        for task in candidates.tasks.arguments + candidates.tasks.results:
            overwritten = donate and task.writes
            for item in task.writes if overwritten else task.writes + task.reads:
                end = candidates.end(task, item.factors)
                self.resident.add((end.node.variable,), item.value.nbytes * tables.shares(end))
        self._held = [h for value, flow in self._flows.items() if value.shape for h in self._buffers(value, flow)]

    def at(self, moment: int, scale: float) -> TableSum:
        """All that is held at one moment, with the temporaries multiplied by ``scale``."""
        terms = TableSum(self.resident)
        for held in self._held:
            if held.first <= moment <= held.last:
                terms.add(held.key, scale * held.nbytes * held.shares)
        return terms

    def temporaries(self, choice: Sequence[int]) -> np.ndarray:
        """The bytes of temporaries at each moment."""
        changes = np.zeros(len(self._time) + 1)
        for first, last, key, shares, nbytes in self._held:
            size = nbytes * shares[tuple(choice[i] for i in key)]
            changes[first] += size
            changes[last + 1] -= size
        return changes.cumsum()

    def products_between(self, first: Task, last: Task) -> int:
        return self._products[self._time[last]] - self._products[self._time[first]]

    def _place(self, task: Task) -> None:
        """A fused task needs its operands for as long as its readers do. A value that changes its layout is stored."""
        horizon = self._time[task]
        for value, _ in task.writes:
            if (flow := self._flows.get(value)) is None or task.name == "argument":
                continue
            reads = self._temporary([*flow.local, *itertools.chain(*flow.targets.values())])
            is_fused = task.op is not None and not task.op.bodies and self._fusion.is_fused(task.op, value)
            ends = any(reader.name in ("in", "carry", "out") and reader.op in self._spans for reader, _ in reads)
            if task.view or (is_fused and task.light and not (flow.targets or ends)):
                horizon = max([horizon, *(self._until(*read) for read in reads)])
            elif len(reads) == len(flow.local) + sum(map(len, flow.targets.values())):
                self._stored.add(value)
        self._horizon[task] = horizon

    @staticmethod
    def _temporary(reads: list[tuple[Task, Read]]) -> list[tuple[Task, Read]]:
        """The reads other than the step's results, whose buffers are resident."""
        return [(task, read) for task, read in reads if task.name not in ("argument", "result")]

    def _until(self, task: Task, read: Read) -> int:
        if task.op in self._spans and (task.name == "in" or isinstance(read.slot[0], Graph)):
            return self._spans[task.op][1]
        return self._horizon[task]

    def _born(self, value: Value, task: Task) -> int:
        if task.op in self._spans and value in task.op.outputs:
            start, end = self._spans[task.op]
            return end if task.name == "carry" else start
        return self._time[task]

    def _buffers(self, value: Value, flow: Flow) -> Iterator[Lifetime]:
        tables, born = self._tables, self._born(value, flow.writer)
        spans = {
            target: (max(born, min(self._time[t] for t, _ in reads)), max(born, *(self._until(*r) for r in reads)))
            for target, every in flow.targets.items()
            if (reads := self._temporary(every))
        }
        kept = len(self._time)
        if value in self._stored:
            kept = max([born, self._time[flow.writer], *(self._until(*read) for read in flow.local)])
            yield Lifetime(born, kept, (flow.source.node.variable,), tables.shares(flow.source), value.nbytes)
        if not spans:
            return

        def pair(first: int, last: int, source: End, target: End, shares: np.ndarray) -> Iterator[Lifetime]:
            if first <= last:
                yield Lifetime(first, last, (source.node.variable, target.node.variable), shares, value.nbytes)

        first, last = min(span[0] for span in spans.values()), max(span[1] for span in spans.values())
        source, near = flow.source, flow.hub or next(iter(spans))
        yield from pair(first, min(last, kept), source, near, tables.moved(value, source, near))
        yield from pair(kept + 1, first - 1, source, near, tables.waiting(value, source, near))
        if kept < last:
            yield Lifetime(max(first, kept + 1), last, (near.node.variable,), tables.shares(near), value.nbytes)
        if flow.hub:
            for target, span in spans.items():
                yield from pair(*span, near, target, tables.moved(value, near, target))
