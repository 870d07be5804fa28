"""When each gradient is reduced over each data axis, and into which layout.

Over an axis that splits its accumulator, a gradient is reduce-scattered as soon as it is finished: for scanned layers,
inside the scan. Over any other data axis it stays unreduced until the end of the step.
"""

import functools
from collections.abc import Sequence
from typing import Any

from jaxlayout.gradients.context import Target
from jaxlayout.gradients.passes.collectives import lookups
from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.gradients.passes.collectives.deferral import Deferral, Terms
from jaxlayout.gradients.passes.collectives.gathers import Gathers, is_entered
from jaxlayout.gradients.passes.collectives.lookups import Lookup
from jaxlayout.gradients.passes.inplace import SCATTER_ADDS
from jaxlayout.graph import nodes
from jaxlayout.graph.analysis.dims import Tags, follow_dims
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value, stacked_outputs
from jaxlayout.graph.nodes import Total, loop_of
from jaxlayout.graph.rules import is_elementwise, rule
from jaxlayout.graph.walk import walk
from jaxlayout.layout import specs
from jaxlayout.layout.specs import Axes, Dims
from jaxlayout.optim import collectives
from jaxlayout.trees import bytes_of

_JOINS = ("concatenate", "pad", "stack")


class Reductions:
    def __init__(self, graph: Graph, targets: Sequence[Target], activations: Activations, gathers: Gathers) -> None:
        self._mesh, self._axes, self._gathers = activations.mesh, activations.axes, gathers
        self._results = graph.outputs[: len(targets)]
        wanted = {i for i, value in enumerate(self._results) if 0 not in value.shape}
        early_axes = {axis for target in targets for axis in specs.used_axes(target.accumulator)}
        self.deferrals = [Deferral(graph, activations, axis, wanted, axis in early_axes) for axis in self._axes]
        self._tags = self._follow_back(graph)
        self.targets = self._with_whole_layers(graph, targets)
        self.lookups = self._lookups_in_place(graph, activations)
        """The gradients of lookups that go straight into a table's shards, and so need no reduction."""
        sums = [value for op, _ in walk(graph) if op.name == LOOP for value in loop_of(op).outputs(op.exits).summed]
        for deferral in self.deferrals:
            pairs = zip(self._results, self.targets, strict=True)
            if early := [value for value, target in pairs if deferral.axis in specs.used_axes(target.accumulator)]:
                early += [link.source for link in sums if self._is_early(deferral.axis, link.target)]
                deferral.reduce_early(early, functools.partial(self._needing_reduced, deferral.axis))

    def axes(self, value: Value) -> Axes:
        """The axes over which a value is unreduced."""
        return tuple(deferral.axis for deferral in self.deferrals if value in deferral.unreduced)

    def terms(self, op: Op) -> dict[str, Terms]:
        return {deferral.axis: deferral.terms[op] for deferral in self.deferrals if op in deferral.terms}

    def model_dims(self, value: Value) -> Dims:
        return specs.without(self._layout(value), self._axes)

    def reduce(self, value: Value, x: Any, have: Axes, keep: Axes) -> Any:
        """``x``, which is unreduced over ``have``, reduced over all of those but ``keep``."""
        summed = tuple(axis for axis in have if axis not in keep)
        if (target := self._target(value)) is None:
            return x.sum(tuple(map(have.index, summed)))
        after = specs.without(self._layout(value), keep)
        # An axis whose dimension cannot be followed back this far takes another, and the compiler moves the shards.
        lost = tuple(axis for axis in summed if axis in specs.used_axes(target.accumulator))
        after = tuple(specs.split_further(after, value.shape, self._mesh, lost, range(len(after)))[0])
        before = specs.without(after, summed)

        def run(x: Any) -> Any:
            return collectives.reduce_scatter(x, have, summed, before, after, self._mesh, target.reduce_dtype, True)

        return nodes.collective(nodes.REDUCE, x, [*(self._mesh.shape[axis] for axis in keep), *value.shape], run)

    def total(self, value: Value, terms: Axes) -> Total:
        """How to hold the running sum that ends as ``value``, unreduced over ``terms``."""
        if value not in self._results:
            return Total(terms, tuple(axes or None for axes in specs.without(self._layout(value), terms)))
        target = self.targets[self._results.index(value)]
        if not terms and specs.used_axes(target.accumulator).isdisjoint(self._axes):
            # What is reduced in every micro-batch anyway might as well be kept in the smaller layout.
            return Total(terms, target.final)
        return Total(terms, target.accumulator)

    def finish(self, number: int, x: Any) -> Any:
        """One of the targets, reduced over every axis and in its final layout."""
        value, target, mesh = self._results[number], self.targets[number], self._mesh
        if terms := self.axes(value):
            have, want = target.accumulator, target.final
            x = specs.constrain(x, specs.sharding_of(mesh, [*((axis,) for axis in terms), *have]))
            further = tuple(axis for axes in want for axis in axes if axis not in specs.used_axes(have))
            if specs.without(want, further) != have:  # the accumulator splits other dimensions than the optimizer does
                want = tuple(specs.split_further(have, value.shape, mesh, further, range(len(have)))[0])
            x = collectives.reduce_scatter(x, terms, terms, have, want, mesh, target.reduce_dtype)
        elif not specs.used_axes(target.accumulator).isdisjoint(self._axes):
            x = specs.constrain(x, specs.sharding_of(mesh, target.accumulator))
        return specs.constrain(x, specs.sharding_of(mesh, target.final))

    def _follow_back(self, graph: Graph) -> dict[Value, Tags]:
        """For each dimension of each unreduced value, the (target, dimension) pairs that it ends in."""
        unreduced = {value for deferral in self.deferrals for value in deferral.unreduced}
        seeds: dict[Value, Tags] = {
            value: tuple(frozenset({(i, d)}) for d in range(len(value.shape)))
            for i, value in enumerate(self._results)
            if value in unreduced
        }

        def amend(op: Op, tags: Tags, found: dict[Value, Tags]) -> Tags:
            """A piece that has no dimension in common with the whole still belongs to its target."""
            owner = self._owner(found.get(op.outputs[0], ()))
            return tags if any(tags) or not tags or owner is None else (frozenset({(owner, None)}), *tags[1:])

        def keep(value: Value, tags: Tags) -> Tags:
            return tags if value in unreduced else tuple(frozenset() for _ in tags)

        return follow_dims(graph, seeds, backward=True, enter=is_entered, amend=amend, keep=keep)

    @staticmethod
    def _owner(tags: Any) -> int | None:
        return min((i for pairs in tags for i, _ in pairs), default=None)

    def _target(self, value: Value) -> Target | None:
        owner = self._owner(self._tags.get(value, ()))
        return None if owner is None else self.targets[owner]

    def _layout(self, value: Value) -> Dims:
        """The part of its accumulator's layout that a value on the way there can have."""
        tags: Any = self._tags.get(value, [()] * len(value.shape))
        owner, dims = self._owner(tags), list[Axes]()
        for pairs, size in zip(tags, value.shape, strict=True):
            ends = sorted(d for i, d in pairs if i == owner and d is not None)
            axes = self.targets[owner].accumulator[ends[0]] if owner is not None and ends else ()
            fits = size % specs.devices_on(self._mesh, axes) == 0 and specs.used_axes(dims).isdisjoint(axes)
            dims.append(axes if fits else ())
        return tuple(dims)

    def _with_whole_layers(self, graph: Graph, targets: Sequence[Target]) -> list[Target]:
        """Move the data axes off a dimension that stacks layers, since each layer is reduce-scattered by itself."""
        layers = {
            pair
            for op, _ in walk(graph)
            for value, dim in _stacking_dims(op)
            if value in self._tags
            for pair in self._tags[value][dim]
        }
        found = []
        for i, (target, value) in enumerate(zip(targets, self._results, strict=True)):
            others = [d for d in range(len(value.shape)) if (i, d) not in layers]
            dims = [
                axes if d in others else tuple(axis for axis in axes if axis not in self._axes)
                for d, axes in enumerate(target.accumulator)
            ]
            moved = tuple(axis for axes in target.accumulator for axis in axes if axis in self._axes)
            dims, stuck = specs.split_further(dims, value.shape, self._mesh, moved, others)
            found.append(target if stuck else target._replace(accumulator=tuple(dims)))
        return found

    def _lookups_in_place(self, graph: Graph, activations: Activations) -> dict[Op, Lookup]:
        """A table that a product uses too, as tied embeddings are used, has its whole gradient reduced in any case."""
        ops = list(dict.fromkeys(op for deferral in self.deferrals for op in deferral.terms))
        scatters = [op for op in ops if op.name in SCATTER_ADDS and not self.axes(op.inputs[2])]
        summing = (op for op in ops if any(x.factor is not None for x in self.terms(op).values()))
        whole = {self._target(op.outputs[0]) for op in summing if op not in scatters} if scatters else set()
        makers, found = {value: op for op, _ in walk(graph) for value in op.outputs}, {}
        for op in scatters:
            (result,), rows, target = op.outputs, op.inputs[2], self._target(op.outputs[0])
            early = {axis for axis in self.terms(op) if self._is_early(axis, result)}
            if target is None or target in whole or not early or not early <= specs.used_axes(self._layout(result)):
                continue
            dtype = lookups.narrowest(rows, [makers[rows]] if rows in makers else [])
            reduced = bytes_of(result.shape, target.reduce_dtype) / self._gathers.shared_by
            if lookup := lookups.in_place(op, self._layout(result), dtype, activations, reduced):
                found[op] = lookup
        return found

    def _is_early(self, axis: str, value: Value) -> bool:
        target = self._target(value)
        return target is not None and axis in specs.used_axes(target.accumulator)

    def _needing_reduced(self, axis: str, op: Op) -> list[Value]:
        """The op's results that must not be made unreduced, because that would take a whole accumulator's memory."""
        is_early = functools.partial(self._is_early, axis)
        if op.name == LOOP or op in self.lookups:
            return list(filter(is_early, op.outputs))
        if op.name == "scan":
            return [value for value in stacked_outputs(op) if is_early(value)]
        if not op.outputs or not is_early(result := op.outputs[0]):
            return []
        if op.name in _JOINS:
            return [result] if axis in specs.used_axes(self._layout(op.inputs[0])) else []
        # Weight decay or a weight's mask would have to be gathered to meet an unreduced gradient.
        meets_weight = any(axis in specs.used_axes(self._gathers.layout(value) or ()) for value in op.inputs)
        return [result] if meets_weight and is_elementwise(op) else []


def _stacking_dims(op: Op) -> list[tuple[Value, int]]:
    """The dimensions of its results along which an op puts pieces together."""
    if op.name in _JOINS:
        return [(op.outputs[0], d) for d, factor in enumerate(rule(op).outputs[0]) if factor is None]
    return [(value, 0) for value in stacked_outputs(op)]
