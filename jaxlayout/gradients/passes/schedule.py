"""What the layered order needs to know of a program: where to cut it, and what to keep across a cut."""

import bisect

import jax.numpy as jnp

from jaxlayout.errors import listing, warn
from jaxlayout.graph.analysis.layers import REACH, has_product, is_layer_loop, narrow_points
from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups
from jaxlayout.graph.nodes import REDUCE, Loop, is_collective
from jaxlayout.graph.refs import is_ref
from jaxlayout.graph.rules import rule
from jaxlayout.graph.subgraphs import last_reads, pruned
from jaxlayout.graph.walk import downstream, holds, propagate, spreader, walk


class Schedule:
    """``graph`` is the body of ``loop``."""

    def __init__(self, graph: Graph, loop: Loop) -> None:
        self.graph, self.summed = graph, loop.summed
        inputs, outputs = loop.inputs(graph.inputs), loop.outputs(graph.outputs)
        following = dict(zip(inputs.state, outputs.state, strict=True))
        early = _found_ahead(graph, inputs.shared, following)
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
        self._of_batch = downstream(graph, inputs.sliced + inputs.state)
        self.between_stages = self._find_between_stages(graph)
        """Scans over layers, and the barriers before recomputed layers. They take all micro-batches at once."""
        self.varying = self._find_varying(inputs.sliced + inputs.state)
        self.linear: set[Op] = set()
        """Ops whose mean over the micro-batches is the op of its operands' means, and that nothing needs each of."""
        self.needed_each = self._find_needed_each([*outputs.stacked, *outputs.state, *self.carried])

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
        collectives = [at for at, op in enumerate(graph.ops) if is_collective(op)]
        found, previous = set(), 0
        for point in narrow_points(graph, counts):
            start = max([previous, *breaks[: bisect.bisect_left(breaks, point)][-1:]])
            stop = next((at for at in breaks if at >= point), len(graph.ops))
            before, here, after = (bisect.bisect_left(collectives, at) for at in (start, point, stop))
            if before < here < after and not any(first < point <= final for first, final in self._spans):
                found.add(previous := point)
        return found

    def _ordered_spans(self) -> list[tuple[int, int]]:
        """The runs of ops in which one micro-batch must finish before the next starts."""
        ops = self.graph.ops
        made_at = {y: at for at, op in enumerate(ops) for y in op.outputs}
        first_read = {x: at for at, op in reversed(list(enumerate(ops))) for x in op.inputs}
        spans = [(min(first_read.get(old, len(ops)), made_at[new]), made_at[new]) for old, new in self.carried.items()]
        if effects := [at for at, op in enumerate(ops) if op.has_effects]:
            spans.append((effects[0], effects[-1]))
        self.bound = {op for first, final in spans for op in ops[first : final + 1]}
        return spans

    def _find_between_stages(self, graph: Graph) -> set[Op]:
        """A loop over tiles, or a checkpoint round attention, takes no weights of its own, and stays within a stage."""

        def has_weight(values: list[Value], rank: int) -> bool:
            return any(x not in self._of_batch and len(x.shape) >= rank and _has_mean(x) for x in values)

        found = set()
        for op in graph.ops:
            scans_weights = is_layer_loop(op) and has_weight(op.inputs[sum(scan_groups(op)) :], 3)
            is_layers = op.name == "scan" and op.trips and (holds(op, is_collective) or scans_weights)
            if op not in self.bound and (is_layers or (op.name == "optimization_barrier" and has_weight(op.inputs, 1))):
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
        values = (
            value for op, _ in walk(self.graph) for value in (*op.inputs, *op.outputs, *(x.target for x in op.entries))
        )
        needed = {*sinks, *(value for value in values if not _has_mean(value))}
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
        return op.name == REDUCE or (not op.bodies and any(varying <= set(group) for group in rule(op).linear))

    def warn_of_bound_collectives(self) -> None:
        for first, final in self._spans:
            if any(holds(op, is_collective) for op in self.graph.ops[first : final + 1]):
                ends = listing(list(dict.fromkeys(self.graph.ops[at].source for at in (first, final))))
                warn(
                    f"layered cannot reorder the work at {ends}, because a state or an effect there passes from each "
                    "micro-batch to the next. Those weights are gathered, and their gradients reduced, in every "
                    "micro-batch. Update the state where it is read, outside any scan over layers."
                )
                return


def _has_mean(value: Value) -> bool:
    """Keys, integers, booleans and refs have none, even where nothing reads them."""
    return value.dtype is not None and not is_ref(value) and jnp.issubdtype(value.dtype, jnp.inexact)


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
