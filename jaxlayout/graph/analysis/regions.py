"""Which ops share a loop over the pieces. Where the elements meet, one loop ends and the next begins.

For a contrastive loss, whose rows meet where each row of one tower is compared with all of the other's::

    loop 1   the right tower                                              gives every right embedding
    loop 2   the left tower, its rows of the scores, and their gradients  gives the right embeddings' cotangents
    loop 3   the right tower again, and its gradient

Work is put off until a loop needs it, so a token count takes a small loop of its own and the model runs once. A value
that a later loop needs is either held for all pieces or recomputed. No matmul runs more than twice, unless its result
is too large to hold.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.analysis.independence import Independence
from jaxlayout.graph.analysis.splits import SUM, Place
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.subgraphs import pruned
from jaxlayout.graph.walk import holds


class Region(NamedTuple):
    """Ops that run once for each piece."""

    ops: list[Op]
    results: list[Value]
    """What is put together afterwards."""
    is_light: bool
    """Whether it needs no loop, since it only finishes sums or adds up arrays that exist already."""


def regions(graph: Graph, apart: Independence, count: int, largest: float = math.inf) -> list[Op | Region]:
    """The graph as regions, and the ops between them that run once. No value over ``largest`` bytes is held."""
    return _Planner(graph, apart, count, largest).steps()


class _MustHold(Exception):
    """A loop would run a matmul for the third time, unless these values are held."""


class _Planner:
    def __init__(self, graph: Graph, apart: Independence, count: int, largest: float) -> None:
        self._apart, self._count, self._largest = apart, count, largest
        self._ops = pruned(graph, graph.outputs, keeps_effects=True).ops
        self._position = {op: at for at, op in enumerate(self._ops)}
        self._maker = {value: op for op in self._ops for value in op.outputs}
        self._looped = set(filter(apart.is_piecewise, self._ops))
        self._heavy = {op for op in self._looped if holds(op, is_heavy)}
        self._inner: dict[Op, list[Value]] = defaultdict(list)
        """The operands that an op can take straight from the same trip of a loop."""
        self._after: dict[Op, list[Op]] = defaultdict(list)
        """The ops whose results it needs whole, and for an effect the one before it."""
        self._exits = {value for value in graph.outputs if self._maker.get(value) in self._looped}
        self._connect()
        self._loops: list[set[Op]] = []
        self._runs: dict[Op, list[int]] = defaultdict(list)
        self._held = self._compared_with_extremes()
        due = self._deadlines(graph)
        while len(self._loops) < len(due):
            try:
                self._add_loop(due[len(self._loops)])
            except _MustHold as needed:
                self._held.update(needed.args)
                self._undo_after(min(self._runs[self._maker[value]][0] for value in needed.args))

    def _connect(self) -> None:
        for earlier, later in itertools.pairwise(op for op in self._ops if op.has_effects):
            self._after[later].append(earlier)
        for op in self._ops:
            for value, want in zip(op.inputs, self._apart.wants(op), strict=True):
                if (maker := self._maker.get(value)) is None:
                    continue
                if {op, maker} <= self._looped and self._apart.form(value) in (None, want):
                    self._inner[op].append(value)
                else:
                    self._after[op].append(maker)
                    self._exits.update([value] * (maker in self._looped))

    def _compared_with_extremes(self) -> set[Value]:
        """The gradient of a maximum goes to the element that equals it, which a recomputed one may just miss."""
        extremes = (op for op in self._looped if {"max", "min"} & set(map(self._apart.form, op.outputs)))
        compared = {value for op in self._looped if op.name == "eq" for value in self._inner[op]}
        return compared.intersection(value for op in extremes for value in op.inputs)

    def _sources(self, op: Op) -> list[tuple[Op, int]]:
        """The ops that it waits for, each with 1 if a loop must end in between."""
        whole = [(maker, int(maker in self._looped)) for maker in self._after[op]]
        return whole + [(self._maker[value], 0) for value in self._inner[op]]

    def _deadlines(self, graph: Graph) -> list[list[Op]]:
        """For each of the fewest loops that will do, the ops whose results cannot wait for a later one."""
        earliest: dict[Op, int] = {}
        for op in self._ops:
            earliest[op] = max((earliest[maker] + ends for maker, ends in self._sources(op)), default=0)
        count = 1 + max((earliest[op] for op in self._looped), default=-1)
        latest = {op: count - (op in self._looped) for op in self._ops}
        deadline = {self._maker[value]: count - 1 for value in self._exits}
        for op in reversed(self._ops):
            for maker, ends in self._sources(op):
                latest[maker] = min(latest[maker], latest[op] - ends)
                if ends:
                    deadline[maker] = min(deadline[maker], latest[op] - 1)
        return [[op for op, last in deadline.items() if last == loop] for loop in range(count)]

    def _add_loop(self, due: list[Op]) -> None:
        chosen: set[Op] = set()
        self._extend(chosen, due)
        self._extend(chosen, self._convenient(chosen))
        for op in chosen:
            self._runs[op].append(len(self._loops))
        self._loops.append(chosen)

    def _undo_after(self, last: int) -> None:
        while len(self._loops) > last + 1:
            for op in self._loops.pop():
                self._runs[op].pop()

    def _is_kept(self, value: Value) -> bool:
        """Whether an earlier loop has left it whole. A sum always is, since its terms are as large as it is."""
        is_whole = value in self._held or value in self._exits or self._apart.form(value) == SUM
        return is_whole and bool(self._runs[self._maker[value]])

    def _convenient(self, chosen: set[Op]) -> list[Op]:
        """The ops with a result that could wait, but that costs no repeated matmul if it is made now."""
        ready: set[Op] = set()
        for op in self._ops:
            waits = (not (self._runs[maker] if ends else maker in ready) for maker, ends in self._sources(op))
            if not any(waits):
                ready.add(op)
        needed_later: set[Op] = set()
        for op in reversed(self._ops):
            if op not in ready or op in needed_later:
                values = (x for x in self._inner[op] if self._apart.form(x) != SUM and not self._is_kept(x))
                needed_later.update(self._maker[value] for value in values)
        wasteful = (self._heavy & needed_later) - chosen
        for op in (op for op in self._ops if op in ready and op not in chosen):
            if any(self._maker[value] in wasteful and not self._is_kept(value) for value in self._inner[op]):
                wasteful.add(op)
        candidates = (op for op in ready - wasteful if op in self._looped)
        return [op for op in candidates if any(x in self._exits or self._apart.form(x) == SUM for x in op.outputs)]

    def _extend(self, chosen: set[Op], ops: Iterable[Op]) -> None:
        """Add those of ``ops`` that have not run yet, and what they need."""
        new, old = [op for op in ops if not self._runs[op]], set[Value]()
        while new:
            if (op := new.pop()) not in chosen:
                chosen.add(op)
                old.update(value for value in self._inner[op] if self._runs[self._maker[value]])
                new += [self._maker[value] for value in self._inner[op] if not self._runs[self._maker[value]]]
        for value in sorted(old, key=self._order):
            if not self._is_kept(value):
                chosen |= self._recomputation(value, chosen)

    def _order(self, value: Value) -> tuple[int, int]:
        return self._position[self._maker[value]], self._maker[value].outputs.index(value)

    def _recomputation(self, value: Value, chosen: set[Op]) -> set[Op]:
        """The further ops that make a value of an earlier loop again, or none if it is better held."""
        ops, worn, kept, edge = set[Op](), set[Value](), set[Value](), [value]
        while edge:
            if (maker := self._maker[x := edge.pop()]) in chosen:
                continue
            if self._is_kept(x):
                kept.add(x)
            elif maker in self._heavy and len(self._runs[maker]) > 1 and x.nbytes <= self._largest:
                worn.add(x)
            elif maker not in ops:
                ops.add(maker)
                edge += self._inner[maker]
        may_hold = value.nbytes <= self._largest
        if worn:
            is_smaller = may_hold and value.nbytes < sum(x.nbytes for x in worn | kept)
            raise _MustHold(*([value] if is_smaller else worn))
        # Held for all pieces, it takes no more than the matmuls that would remake it take for one.
        if may_hold and self._count * value.nbytes <= sum(y.nbytes for op in ops & self._heavy for y in op.outputs):
            self._held.add(value)
            return set()
        return ops

    def steps(self) -> list[Op | Region]:
        loops = [sorted(ops, key=self._position.__getitem__) for ops in self._loops]
        kept = self._exits | {
            x for ops in self._loops for op in ops for x in self._inner[op] if self._maker[x] not in ops
        }
        slots, steps = self._slots(loops), list[Op | Region]()
        for number, ops in enumerate(loops):
            results = [y for op in ops if self._runs[op][0] == number for y in op.outputs if y in kept]
            has_pieces = any(op.bodies or op in self._apart.splits for op in ops)
            is_light = not has_pieces or (number < len(loops) - 1 and self._is_light(ops, results))
            steps += [*slots[number], *([Region(ops, results, is_light)] if results else [])]
        return steps + slots[len(loops)]

    def _slots(self, loops: list[list[Op]]) -> dict[int, list[Op]]:
        """The ops that run once, by the number of loops before them. They stay where they were, as far as they can."""
        whole = [op for op in self._ops if op not in self._looped]
        last: dict[Op, int] = {}
        for op in reversed(self._ops):
            slot = self._runs[op][0] if op in self._looped else last.setdefault(op, len(loops))
            last |= {maker: min(last.get(maker, slot), slot) for maker in self._after[op]}
        firsts = ([self._position[op] for op in ops if self._runs[op][0] == at] for at, ops in enumerate(loops))
        starts = list(itertools.accumulate((min(own, default=0) for own in firsts), max))
        slot_of: dict[Op, int] = {}
        slots = defaultdict(list)
        for op in whole:
            first = (self._runs[maker][0] + 1 if maker in self._looped else slot_of[maker] for maker in self._after[op])
            slot_of[op] = max([min(bisect.bisect(starts, self._position[op]), last[op]), *first])
            slots[slot_of[op]].append(op)
        return slots

    def _is_light(self, ops: list[Op], results: list[Value]) -> bool:
        made = {value for op in ops for value in op.outputs}
        operands = {value for op in ops for value in op.inputs} - made
        most = max((value.nbytes for value in operands), default=0)
        # A mask may be widened to 32 bits on its way to a count.
        is_fused = all(value.nbytes <= min(4 * most, self._largest) for value in made) and self._heavy.isdisjoint(ops)
        joined = sum(value.nbytes for value in results if isinstance(self._apart.form(value), Place))
        return is_fused and joined <= most and not any(op.bodies for op in ops)
