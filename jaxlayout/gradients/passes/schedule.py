"""What the layered order needs to know of a program: where to cut it, and what to keep across a cut."""

import bisect

import jax.numpy as jnp

from jaxlayout.errors import listing, warn
from jaxlayout.gradients.passes.collectives.rewrite import GATHER_SCOPE, REDUCE_SCOPE
from jaxlayout.gradients.passes.loop import Outputs
from jaxlayout.graph.analysis.layers import REACH, has_product, narrow_points
from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups
from jaxlayout.graph.rules import rule
from jaxlayout.graph.subgraphs import last_reads, pruned
from jaxlayout.graph.walk import downstream, propagate, spreader, walk


def is_gather(op: Op) -> bool:
    return op.name == "shard_map" and GATHER_SCOPE in op.scope


def is_reduction(op: Op) -> bool:
    return op.name == "shard_map" and REDUCE_SCOPE in op.scope


def _collectives_in(op: Op) -> list[Op]:
    inner = [each for body in op.bodies for each, _ in walk(body)]
    return [each for each in (op, *inner) if is_gather(each) or is_reduction(each)]


class Schedule:
    """``graph`` maps (shared, sliced, state) to (summed, stacked, state), as for ``sum_over_trips``."""

    def __init__(self, graph: Graph, shared: int, summed: int, state: int) -> None:
        self.graph, self.summed = graph, summed
        outputs = Outputs.of(graph.outputs, summed, state)
        following = dict(zip(graph.inputs[len(graph.inputs) - state :], outputs.state, strict=True))
        early = _found_ahead(graph, graph.inputs[:shared], following)
        self.state_ahead: Graph | None = None
        """The recurrence of the state that does not depend on the weights, such as a random stream's counter."""
        if early:
            self.state_ahead = pruned(graph, [*early, *(following[value] for value in early)])
            self.state_ahead.inputs = [value for value in graph.inputs if value in early or value not in following]
        self.carried = {old: new for old, new in following.items() if old not in early}
        """The rest of the state, each leaf with its next value."""
        self.bound: set[Op] = set()
        """Ops that must run in the order of the micro-batches, within one stage."""
        self._spans = self._ordered_spans()
        self.between_stages = self._find_between_stages(graph)
        """Scans over layers, and the barriers before recomputed layers. They take all micro-batches at once."""
        self.varying = self._find_varying(graph.inputs[shared:])
        self.linear: set[Op] = set()
        """Ops whose mean over the micro-batches is the op of its operands' means, and that nothing needs each of."""
        self.needed_each = self._find_needed_each([*outputs.stacked, *outputs.state, *self.carried])

    @property
    def has_collectives(self) -> bool:
        return any(map(_collectives_in, self.graph.ops))

    def cuts(self, graph: Graph) -> set[int]:
        """Where to end a stage among unrolled layers. Values that are kept for long anyway cost nothing to cut."""
        if graph is not self.graph:
            return set()
        last, made_at = last_reads(graph), {y: at for at, op in enumerate(graph.ops) for y in op.outputs}
        products = [at for at, op in enumerate(graph.ops) if has_product(op)]
        breaks = [at for at, op in enumerate(graph.ops) if op in self.between_stages]

        def between(positions: list[int], value: Value) -> int:
            return bisect.bisect(positions, last[value]) - bisect.bisect(positions, made_at[value])

        def counts(value: Value) -> bool:
            is_stacked = value in self.varying and value in self.needed_each and len(value.shape) > 1
            is_kept = between(breaks, value) or between(products, value) > 2 * REACH
            return is_stacked and not is_kept and jnp.issubdtype(value.dtype, jnp.inexact)

        # A cut pays only between two collectives, which then need not be held at once.
        collectives = [at for at, op in enumerate(graph.ops) if is_gather(op) or is_reduction(op)]
        found, previous = set(), 0
        for point in narrow_points(graph, counts):
            start = max([previous, *breaks[: bisect.bisect_left(breaks, point)][-1:]])
            stop = next((at for at in breaks if at >= point), len(graph.ops))
            before, here, after = (bisect.bisect_left(collectives, at) for at in (start, point, stop))
            if before < here < after and not any(first < point <= final for first, final in self._spans):
                found.add(previous := point)
        return found

    def _ordered_spans(self) -> list[tuple[int, int]]:
        """The stretches in which one micro-batch must finish before the next starts."""
        ops = self.graph.ops
        made_at = {y: at for at, op in enumerate(ops) for y in op.outputs}
        first_read = {x: at for at, op in reversed(list(enumerate(ops))) for x in op.inputs}
        spans = [(min(first_read.get(old, len(ops)), made_at[new]), made_at[new]) for old, new in self.carried.items()]
        if effects := [at for at, op in enumerate(ops) if op.has_effects]:
            spans.append((effects[0], effects[-1]))
        self.bound = {op for first, final in spans for op in ops[first : final + 1]}
        return spans

    def _find_between_stages(self, graph: Graph) -> set[Op]:
        found = set()
        for op in graph.ops:
            is_layers = op.name == "scan" and op.trips and (_collectives_in(op) or _scans_matrices(op))
            if op not in self.bound and (is_layers or op.name == "optimization_barrier"):
                found |= {op, *(self._find_between_stages(op.bodies[0]) if is_layers else ())}
        return found

    def _is_entered(self, op: Op) -> bool:
        return op in self.between_stages

    def _find_varying(self, sources: list[Value]) -> set[Value]:
        """The values that differ between micro-batches. Whatever a stage makes counts as one."""
        varying = {*sources, *(value for op in self.bound for value in op.outputs)}

        def on_op(op: Op) -> None:
            if op.name == "optimization_barrier" and op in self.between_stages:
                varying.update([y for x, y in zip(op.inputs, op.outputs, strict=True) if x in varying])
            elif not varying.isdisjoint(op.inputs):
                varying.update(op.outputs)

        scans = [op for op in self.between_stages if op.name == "scan"]
        results = [(link.target, result) for op in scans for link, result in zip(op.carries, op.outputs, strict=False)]
        size = -1
        while size != len(varying):  # a scan's result is held as its carry is
            size = len(varying)
            propagate(self.graph, on_op, spreader(varying), enter=self._is_entered)
            varying.update(result for start, result in results if start in varying)
        return varying

    def _find_needed_each(self, sinks: list[Value]) -> set[Value]:
        """The values of which the mean over the micro-batches is not enough."""
        needed = set(sinks)
        starts = [(link.source, link.target) for op in self.between_stages if op.name == "scan" for link in op.carries]

        def on_op(op: Op) -> None:
            if op.name == "optimization_barrier" and op in self.between_stages:
                needed.update([x for x, y in zip(op.inputs, op.outputs, strict=True) if y in needed])
            elif not needed.isdisjoint(op.outputs) or not self._is_linear(op):
                needed.update(op.inputs)

        size = -1
        while size != len(needed):  # a scan's carry is held one way on every trip
            size = len(needed)
            propagate(self.graph, on_op, spreader(needed, backward=True), backward=True, enter=self._is_entered)
            needed.update(start for end, start in starts if end in needed)
        self.linear = {op for op, _ in walk(self.graph) if needed.isdisjoint(op.outputs) and self._is_linear(op)}
        return needed

    def _is_linear(self, op: Op) -> bool:
        if op in self.bound or op.has_effects:
            return False
        varying = {i for i, value in enumerate(op.inputs) if value in self.varying}
        return is_reduction(op) or (not op.bodies and any(varying <= set(group) for group in rule(op).linear))

    def warn_of_bound_collectives(self) -> None:
        for first, final in self._spans:
            if any(map(_collectives_in, self.graph.ops[first : final + 1])):
                ends = listing(list(dict.fromkeys(self.graph.ops[at].source for at in (first, final))))
                warn(
                    f"layered cannot reorder the work at {ends}, because a state or an effect there passes from each "
                    "micro-batch to the next. Those weights are gathered, and their gradients reduced, in every "
                    "micro-batch. Update the state where it is read, outside any scan over layers."
                )
                return


def _scans_matrices(op: Op) -> bool:
    """Whether a scan takes a matrix for each trip and multiplies, as one over layers does."""
    return has_product(op) and any(len(value.shape) > 2 for value in op.inputs[sum(scan_groups(op)) :])


def _found_ahead(graph: Graph, weights: list[Value], following: dict[Value, Value]) -> list[Value]:
    """The leaves of the state whose next values take no weight and no effect, even by way of other leaves."""
    effects = [value for op in graph.ops if op.has_effects for value in op.outputs]
    late: list[Value] = []
    while True:
        reached = downstream(graph, [*weights, *effects, *late], enter=lambda op: False)
        found = [old for old, new in following.items() if new in reached]
        if len(found) == len(late):
            return [old for old in following if old not in late]
        late = found
