"""Which values of a gradient's graph take more than ``tile`` on a device, and which ops they tie together."""

import math
from collections.abc import Collection, Iterator

from jaxlayout.gradients.context import Context
from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.analysis.constraints import likely_layouts, outside_shard_map
from jaxlayout.graph.analysis.dims import NONE, follow_dims
from jaxlayout.graph.analysis.layers import is_float
from jaxlayout.graph.analysis.live import upstream
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value
from jaxlayout.graph.nodes import loop_of
from jaxlayout.graph.rules import is_elementwise
from jaxlayout.graph.subgraphs import readers_of
from jaxlayout.graph.walk import downstream, holds, walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint
from jaxlayout.layout.specs import Dims

_SPREADS = ("broadcast_in_dim", "iota")
_LOOPS = ("scan", "while", LOOP)


class Sizes:
    """How each activation is likely to be split, and so what one device holds of it."""

    def __init__(self, graph: Graph, context: Context) -> None:
        assert context.tile is not None
        self.graph, self.context, self.tile = graph, context, context.tile
        weights, ops = context.weights_of(graph), [op for op, _ in walk(graph)]
        self._activations = Activations(graph, context.batch_of(graph), context.mesh)
        self.data_axes = set(self._activations.axes)
        on_model = {x: specs.without(dims, self.data_axes) for x, dims in weights.items()}
        known = {
            x: Constraint(context.mesh, tuple(a or None for a in dims)) for x, dims in on_model.items() if any(dims)
        }
        self._layouts = likely_layouts(graph, known) if known else {}
        self.of_batch = _of_batch(graph, list(context.batch_of(graph)))
        constants = [x for op in ops for x in op.inputs if x.is_constant and len(x.shape) > 1 and is_float(x)]
        self.of_weights = downstream(graph, [*weights, *constants])
        self.spread = spread_from_weights(graph, weights) - self.of_batch
        self._spread_shapes = {x.shape for x in self.spread}  # which their cotangents have too
        # A mask or a cotangent that is made by broadcasting lies like the activations that it meets.
        self._like = {x.shape: x for op in ops for x in op.outputs if x in self.of_batch}
        stored = {x for op in ops if not op.name.startswith("reduce_") for x in op.inputs}
        casts = (op for op in ops if op.name == "convert_element_type" and op.outputs[0] not in stored)
        self._narrow = {op.outputs[0]: min(op.inputs + op.outputs, key=lambda x: x.nbytes) for op in casts}
        self.large: set[Value] = set()
        self._find_large(graph, self.tile)

    def dims(self, value: Value) -> Dims:
        value = value if value in self.of_batch else self._like.get(value.shape, value)
        own, layout = self._activations.first_dims(value), self._layouts.get(value)
        model = specs.without([axes or () for axes in layout.dims], self.data_axes) if layout else [()] * len(own)
        return tuple(a + b for a, b in zip(own, model, strict=True))

    def nbytes(self, value: Value) -> float:
        """A value that is widened only to be added up is never stored at that width."""
        return self._narrow.get(value, value).nbytes / specs.devices_on(
            self.context.mesh, specs.used_axes(self.dims(value))
        )

    def _find_large(self, graph: Graph, least: float) -> None:
        """What a loop carries, such as the values between layers, is whole in any case. So is anything no larger."""
        carried = (link.target for op in graph.ops if op.name in _LOOPS for link in op.carries)
        least = max([least, *(self.nbytes(x) for x in carried if x in self.of_batch and is_float(x))])
        for op in graph.ops:
            made = (
                x
                for x in op.outputs
                if x in self.of_batch or x not in self.of_weights or x.shape in self._spread_shapes
            )
            self.large.update(x for x in made if x.nbytes > least and self.nbytes(x) > least and op.name not in _LOOPS)
            for body in op.bodies if outside_shard_map(op) else ():
                self._find_large(body, least)


def spread_from_weights(graph: Graph, weights: Collection[Value]) -> set[Value]:
    """What is looked up in a weight and has more entries than any weight, as a bias for each pair of positions has."""
    most = max((math.prod(x.shape) for x in weights), default=0)
    lookups = {op.outputs[0] for op, _ in walk(graph) if op.name == "gather" and math.prod(op.outputs[0].shape) > most}
    if not lookups:
        return set()
    lookups &= downstream(graph, weights) - downstream(graph, set(graph.inputs).difference(weights))
    return {x for x in downstream(graph, lookups, lambda op: not is_heavy(op)) if math.prod(x.shape) > most}


def _of_batch(graph: Graph, batch: list[Value]) -> set[Value]:
    """The values that have the batch's rows or its tokens. A weight's gradient has neither."""
    for op in (op for op, _ in walk(graph) if op.name == LOOP):
        batch = batch + loop_of(op).inputs(op.bodies[0].inputs).sliced
    seeds = {}
    for value in batch:
        leading = len(value.shape) - (len(value.shape) > 1 and is_float(value))  # the last may be features
        seeds[value] = tuple(frozenset([0]) if d < leading else NONE for d in range(len(value.shape)))

    def resized(op: Op, result: tuple, tags: dict) -> tuple:
        """All but the last token are still tokens."""
        return tags.get(op.inputs[0], result) if op.name in ("slice", "concatenate", "pad", "split") else result

    return set(follow_dims(graph, seeds, enter=outside_shard_map, amend=resized))


def groups(graph: Graph, sizes: Sizes) -> Iterator[list[Op]]:
    """The ops that share large values, with the light ops between them, in order. Only a group that pays is given."""
    readers, seen = readers_of(graph), set[Op]()
    makers = {value: op for op in graph.ops for value in op.outputs}

    def may_join(op: Op) -> bool:
        return op.name not in _LOOPS

    for first in graph.ops:
        if first in seen or not any(x in sizes.large and x in sizes.of_batch for x in first.outputs):
            continue
        members, edge = {first}, [first]
        while edge:
            op = edge.pop()
            shared = [x for x in op.inputs + op.outputs if x in sizes.large and x in makers]
            near = [other for x in shared for other in (makers[x], *readers.get(x, ()))]
            edge += (new := {other for other in near if may_join(other)} - members)
            members |= new
        seen |= members
        if _pays(graph, members, sizes):
            yield _with_light_paths(graph, members)


def generators(graph: Graph, members: list[Op], sizes: Sizes) -> list[Op]:
    """The ops that make a group's masks and broadcasts from next to nothing. Each piece makes its own part again."""
    wanted, found, inside = {value for op in members for value in op.inputs}, [], set(members)
    for op in reversed(graph.ops):
        if op in inside or wanted.isdisjoint(op.outputs) or not (is_elementwise(op) or op.name in _SPREADS):
            continue
        result = op.outputs[0]
        grows = all(math.prod(x.shape) < math.prod(result.shape) for x in op.inputs)
        if grows or not (result in sizes.of_batch or result in sizes.of_weights):
            found.append(op)
            wanted.update(op.inputs)
    return found[::-1]


def _pays(graph: Graph, members: set[Op], sizes: Sizes) -> bool:
    """It does not if what the group hands on is about as large as what it makes, as when that is only sliced."""
    made = {value for op in members for value in op.outputs if value in sizes.of_batch}
    handed_on = made & {*graph.outputs, *(value for op in graph.ops if op not in members for value in op.inputs)}
    return sum(map(sizes.nbytes, handed_on)) < 0.9 * max(map(sizes.nbytes, made))


def _with_light_paths(graph: Graph, members: set[Op]) -> list[Op]:
    """A row's maximum and sum are small, but lie between the large values, and must be made in the same loop."""

    def passes(op: Op) -> bool:
        return op in members or not (holds(op, is_heavy) or op.name in _LOOPS)

    after = downstream(graph, (y for op in members for y in op.outputs), passes, enter=lambda op: False)
    before = upstream(graph, (x for op in members for x in op.inputs), passes)
    between = after & before
    return [op for op in graph.ops if op in members or (passes(op) and not between.isdisjoint(op.outputs))]
