"""Where a weight that is split over data axes, as FSDP splits it, is gathered.

A weight is any value that is the same in every micro-batch. Its layout is followed through casts, transposes and
scans, and it is gathered as it meets an activation. So it travels in the dtype that the loss casts it to, one layer at
a time.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax

from jaxlayout.gradients.passes.collectives import lookups
from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.gradients.passes.collectives.lookups import Lookup
from jaxlayout.graph.analysis.constraints import outside_shard_map
from jaxlayout.graph.analysis.dims import NONE, Tags, follow_dims
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value, scan_groups
from jaxlayout.graph.rules import PRODUCTS, rule
from jaxlayout.graph.subgraphs import readers_of
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import constraint_of
from jaxlayout.layout.mesh import parts_of
from jaxlayout.layout.specs import Axes, Dims
from jaxlayout.trees import known_sharding

_NEAR = 2
"""Uses with at most this many other weights' uses between them always share a gathered copy."""

Operand = tuple[Op, int]


@dataclass(frozen=True)
class Gather:
    value: Value
    have: Dims | None
    """None for an array whose layout JAX does not tell, such as a frozen weight among the further arguments."""
    want: Dims | None
    again: bool = False
    """Whether it repeats an earlier gather, so that the first result need not be held until the backward pass."""


def is_entered(op: Op) -> bool:
    """Whether the gradient program is rewritten inside an op's bodies too."""
    return op.can_rebuild and op.name not in ("while", "shard_map")


class Gathers:
    """The gathers of one graph. ``shared_by`` micro-batches use each gathered copy."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[Value, Dims],
        varying: Sequence[Value],
        activations: Activations,
        shared_by: int,
    ) -> None:
        self.at: dict[Operand, Gather] = {}
        """The gather that feeds each operand. Equal ones in the same body are done once."""
        self.lookups: dict[Op, Lookup] = {}
        """Embedding lookups that leave their table in place, and move the rows found."""
        self._activations, self._axes, self.shared_by = activations, frozenset(activations.axes), shared_by
        known, unknown = _constants(graph, activations)
        seeds = {value: _tags(dims) for value, dims in {**weights, **known}.items() if any(dims)}
        self._tags: dict[Value, Tags] = {}
        if not seeds and not unknown:
            return
        self._varying = downstream(graph, varying)
        self._makers = {value: op for op, _ in walk(graph) for value in op.outputs}
        self._readers: dict[Value, list[Op]] = {}
        self._entries = {link.target: (op, link) for op, _ in walk(graph) for link in op.entries}
        self._tags = follow_dims(graph, seeds, enter=outside_shard_map, keep=self._keep)
        self._unknown = downstream(graph, unknown) - self._varying
        self._visit(graph)
        for part in (graph, *(op.bodies[0] for op in graph.ops if op.name == LOOP)):
            self._repeat_far_uses(part)

    def layout(self, value: Value) -> Dims | None:
        """The layout of a weight that data axes split, and None for any other value."""
        dims = self._dims(value) if value in self._tags else ()
        return dims if self._is_split(dims) else None

    def model_dims(self, value: Value) -> Dims:
        """A weight's layout once it is gathered."""
        return specs.without(self._dims(value), self._axes)

    def _dims(self, value: Value) -> Dims:
        dims: list[Axes] = []
        for tags in self._tags.get(value, [NONE] * len(value.shape)):
            offered: list[Any] = sorted(tags, key=str)
            dims.append(next((axes for axes in offered if specs.used_axes(dims).isdisjoint(axes)), ()))
        return tuple(dims)

    def _is_split(self, dims: Sequence[Axes]) -> bool:
        return not self._axes.isdisjoint(specs.used_axes(dims))

    def _keep(self, value: Value, tags: Tags) -> Tags:
        maker = self._makers.get(value)
        if value in self._varying or 0 in value.shape:
            return (NONE,) * len(tags)
        if maker is not None and _grows(maker):  # which has its operand gathered first
            tags = tuple(frozenset(specs.without(list(own), self._axes)) - {()} for own in cast(Any, tags))
        if (asked := self._activations.constraints.get(value)) is not None:
            tags = tuple(own if axes is None else _tags([axes])[0] for own, axes in zip(tags, asked, strict=True))

        def divides(axes: Any, size: int) -> bool:
            return size % specs.devices_on(self._activations.mesh, axes) == 0

        pairs = zip(tags, value.shape, strict=True)
        return tuple(frozenset(axes for axes in own if divides(axes, size)) for own, size in pairs)

    def _visit(self, graph: Graph) -> None:
        self._readers |= readers_of(graph) | {value: [] for value in graph.outputs}
        for op in graph.ops:
            for operand, gather in self._needs(op):
                self._place(op, operand, gather)
            for body in op.bodies if is_entered(op) else ():
                self._visit(body)

    def _needs(self, op: Op) -> Iterator[tuple[int, Gather]]:
        for operand, value in enumerate(op.inputs):
            if (have := self.layout(value)) is not None:
                stays = self._staying(op, operand, have)
                want = specs.without(have, self._axes - stays)
                if want != have:
                    yield operand, Gather(value, have, want)
            elif value in self._unknown and op.name in PRODUCTS and operand < 2 and value.nbytes >= specs.MIN_BYTES:
                split = self._activations.factors(op)
                if split and split.keys().isdisjoint(rule(op).inputs[operand]):
                    yield operand, Gather(value, None, None)

    def _staying(self, op: Op, operand: int, have: Dims) -> frozenset[str]:
        """The data axes along which an op can read a weight as it lies."""
        if op.name in ("shard_map", "optimization_barrier", "device_put"):
            return self._axes
        if is_entered(op):
            is_scanned = op.name == "scan" and operand >= sum(scan_groups(op))
            return self._axes.difference(have[0]) if is_scanned else self._axes
        if self._varying.isdisjoint(op.inputs):
            return self._staying_among_weights(op, operand, have)
        if not any(value in self._activations for value in op.inputs):
            return self._axes  # a weight's own gradient, say, which has the same layout
        if op.name == "gather" and operand == 0 and self._looks_up_in_place(op, have):
            return self._axes
        # An expert that lies where its tokens have been sent stays there.
        split = self._activations.factors(op)
        pairs = zip(rule(op).inputs[operand], have, strict=True)
        matching = {axis for factor, axes in pairs if factor in split for axis in axes if axis in split[factor]}
        return frozenset(() if op.name == "ragged_dot_general" else matching)

    def _staying_among_weights(self, op: Op, operand: int, have: Dims) -> frozenset[str]:
        """A weight is gathered before an op that would make it larger, or would lose its split."""
        if op.bodies or not op.outputs:
            return self._axes
        found = rule(op)
        pairs = zip(found.inputs[operand], have, strict=True)
        summed = found.reduction_factors - found.indexed
        kept = {axis for factor, axes in pairs if factor in summed for axis in axes}
        return frozenset(kept | specs.used_axes(self.layout(op.outputs[0]) or ()))

    def _looks_up_in_place(self, op: Op, have: Dims) -> bool:
        """Whether to send every device all the indices, and move the rows that it finds instead of the table."""
        (table, _), (rows,) = op.inputs, op.outputs
        dtype = lookups.narrowest(rows, self._readers.get(rows, []))
        lookup = lookups.in_place(op, have, dtype, self._activations, table.nbytes / self.shared_by)
        if lookup is None:
            return False
        self.lookups[op] = lookup
        return True

    def _place(self, op: Op, operand: int, gather: Gather) -> None:
        """A weight that every trip of a scan uses whole is gathered once, before the scan."""
        value = gather.value
        while True:
            maker = self._makers.get(value)
            if maker is not None and _is_view(maker):
                value = maker.inputs[0]
            elif value in self._entries and not self._entries[value][1].shift:
                outer, link = self._entries[value]
                value, position = link.source, outer.inputs.index(link.source)
                if outer.name == "scan" and position >= scan_groups(outer)[0]:
                    break
                if outer.name == "scan" and gather.have is None:
                    op, operand, gather = outer, position, Gather(value, None, None)
                elif outer.name == "scan" and (have := self.layout(value)) and not self._is_split(gather.want or ()):
                    op, operand, gather = outer, position, Gather(value, have, specs.without(have, self._axes))
            else:
                break
        self.at[op, operand] = gather

    def _repeat_far_uses(self, graph: Graph) -> None:
        """Gather a weight a second time, and no more, after the longest pause between its uses."""
        uses: dict[Gather, list[tuple[int, Operand]]] = defaultdict(list)
        clock, inner_ops = 0, {op for op, _ in self.at}
        for op in graph.ops:
            own = [(op, operand) for operand in range(len(op.inputs)) if (op, operand) in self.at]
            for place in own:
                uses[self.at[place]].append((clock, place))
            if any(inner in inner_ops for body in op.bodies for inner, _ in walk(body)):
                clock += _NEAR + 1
            clock += len(own)
        for gather, places in uses.items():
            pauses = [later - earlier - 1 for (earlier, _), (later, _) in itertools.pairwise(places)]
            if pauses and max(pauses) > _NEAR:
                for _, place in places[pauses.index(max(pauses)) + 1 :]:
                    self.at[place] = Gather(gather.value, gather.have, gather.want, again=True)


def _tags(dims: Sequence[Axes]) -> Tags:
    return tuple(frozenset([axes]) if axes else NONE for axes in dims)


def _grows(op: Op) -> bool:
    """Whether an op makes a weight larger, as a broadcast or a cast to a wider dtype does."""
    return op.name in ("broadcast_in_dim", "convert_element_type") and op.outputs[0].nbytes > op.inputs[0].nbytes


def _is_view(op: Op) -> bool:
    return op.name in ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose")


def _constants(graph: Graph, activations: Activations) -> tuple[dict[Value, Dims], list[Value]]:
    """The large arrays that the loss closes over: those whose layout is known, and the others."""
    known, unknown, mesh = {}, [], activations.mesh
    for value in dict.fromkeys(value for op in graph.ops for value in op.inputs):
        if not value.is_constant or len(value.shape) < 2 or value.nbytes < specs.MIN_BYTES:
            continue
        sharding = known_sharding(value.contents)
        if sharding is not None and parts_of(sharding.mesh.axis_names, mesh) == mesh.axis_names:
            dims = constraint_of(sharding.mesh, sharding.spec, len(value.shape)).dims
            known[value] = tuple(parts_of(axes or (), mesh) for axes in dims)
        elif isinstance(value.contents, jax.core.Tracer):
            unknown.append(value)
    return known, unknown
