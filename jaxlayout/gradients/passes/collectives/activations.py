"""Which data axes split each value that is computed from the batch."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from jaxlayout.graph.analysis.constraints import outside_shard_map, stated_constraints
from jaxlayout.graph.analysis.dims import NONE, Tags, factor_tags, follow_dims
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value
from jaxlayout.graph.nodes import loop_of
from jaxlayout.graph.primitives import out_sharding
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import constraint_of
from jaxlayout.layout.mesh import parts_of
from jaxlayout.layout.specs import AnyMesh, Axes, Dims

OpenDims = tuple[Axes | None, ...]
"""As ``Dims``, with None for a dimension that is left to the compiler."""

_RESIZES = ("slice", "dynamic_slice", "split", "concatenate", "pad", "tile")


def constraints_on(graph: Graph, mesh: AnyMesh) -> dict[Value, OpenDims]:
    """The layouts that the loss itself asks for, in the axes of ``mesh``. Those on any other mesh are left out."""
    stated = {value: constraint for value, (_, constraint) in stated_constraints(graph).items()}
    for op, enclosing in walk(graph):
        if (spec := out_sharding(op)) is not None and all(map(outside_shard_map, enclosing)):
            result = op.outputs[0]
            stated[result] = constraint_of(result.aval.sharding.mesh, spec, len(result.shape))
    return {
        value: tuple(None if axes is None else parts_of(axes, mesh) for axes in constraint.dims)
        for value, constraint in stated.items()
        if parts_of(constraint.mesh.axis_names, mesh) == mesh.axis_names
    }


class Activations:
    """The batch's split, followed through the graph. Each dimension is tagged with the data axes that split it.

    The loss's own constraints come first. One that puts a data axis on another dimension, as expert parallelism does,
    moves the tag there.
    """

    def __init__(self, graph: Graph, batch: Mapping[Value, Dims], mesh: AnyMesh) -> None:
        self.mesh, self.constraints = mesh, constraints_on(graph, mesh)
        batch = {**batch, **_microbatches(graph)}
        homes = ((d, axis) for dims in batch.values() for d, axes in enumerate(dims) for axis in axes)
        self._home: dict[str, int] = {}
        for d, axis in sorted(homes, key=lambda home: home[0]):
            self._home.setdefault(axis, d)
        self.axes: Axes = tuple(
            sorted((axis for axis in self._home if mesh.shape[axis] > 1), key=self._home.__getitem__)
        )
        """The data axes with more than one device, those of the rows first."""
        seeds = {value: self._keep(value, tuple(map(frozenset, dims))) for value, dims in batch.items()}
        seeds = {value: tags for value, tags in seeds.items() if any(tags)}
        self._tags = follow_dims(graph, seeds, enter=outside_shard_map, amend=self._amend, keep=self._keep)

    def __contains__(self, value: Value) -> bool:
        return value in self._tags

    def split_by(self, axis: str) -> set[Value]:
        return {value for value, tags in self._tags.items() if any(axis in axes for axes in tags)}

    def dims(self, value: Value) -> Dims:
        """The value's layout on the data axes. An axis that fits two dimensions, as in a matrix of similarities
        between rows, is left out, so that the compiler chooses."""
        tags = self._tags.get(value, (NONE,) * len(value.shape))
        once = {axis for axis in self.axes if sum(axis in axes for axes in tags) == 1}
        return tuple(self._ordered(axes & once) for axes in tags)

    def first_dims(self, value: Value) -> Dims:
        """The same, with such an axis on the first of its dimensions."""
        tags = self._tags.get(value, (NONE,) * len(value.shape))
        return tuple(self._ordered(axes.difference(*tags[:d])) for d, axes in enumerate(tags))

    def factors(self, op: Op) -> dict[int, Axes]:
        """The data axes that the op's operands bring to each factor of its rule, where they divide it."""
        found = rule(op)
        brought = {factor: self._ordered(tags) for factor, tags in factor_tags(op, found, self._tags).items()}
        return {factor: axes for factor, axes in brought.items() if self._divides(axes, found.sizes[factor])}

    def _ordered(self, tags: Iterable[Any]) -> Axes:
        return tuple(axis for axis in self.axes if axis in tags)

    def _divides(self, axes: Iterable[str], size: int) -> bool:
        return size > 0 and size % specs.devices_on(self.mesh, axes) == 0

    def _keep(self, value: Value, tags: Tags) -> Tags:
        if (asked := self.constraints.get(value)) is not None:
            taken = specs.used_axes(asked)
            tags = tuple(
                own - taken if axes is None else frozenset(axes) for own, axes in zip(tags, asked, strict=True)
            )
        real = [self._ordered(own) if own else () for own in tags]
        pairs = zip(real, value.shape, strict=True)
        return tuple(frozenset(axes) if axes and self._divides(axes, size) else NONE for axes, size in pairs)

    def _amend(self, op: Op, result: Tags, tags: dict[Value, Tags]) -> Tags:
        source = tags.get(op.inputs[0])
        if source is not None and op.name in _RESIZES:  # half of the rows, or two copies of them, are still rows
            return source
        if source is not None and op.name == "reshape" and len(set(self._home.values())) > 1:
            return self._regrouped(op, source, result)
        return result

    def _regrouped(self, op: Op, source: Tags, result: Tags) -> Tags:
        """Follow split sequences through ``(rows, sequence) -> (tokens,)`` and back.

        The rule table follows only the major part of a merged dimension, so it would lose the sequence's axes.
        """
        before, after = op.inputs[0].shape, op.outputs[0].shape
        found = list(result)
        for i, j in _common_starts(before, after):
            if i + 1 < len(before) and after[j] == before[i] * before[i + 1] and source[i]:
                found[j] |= source[i + 1]
            elif j + 1 < len(after) and before[i] == after[j] * after[j + 1]:
                minor = frozenset(axis for axis in self._ordered(source[i]) if self._home[axis] > 0)
                if minor != source[i]:
                    found[j], found[j + 1] = source[i] - minor, found[j + 1] | minor
        return tuple(found)


def _microbatches(graph: Graph) -> dict[Value, Dims]:
    """What each loop over micro-batches takes of the batch. That is split evenly even if the batch itself is not."""
    loops = [(loop_of(op), op.bodies[0]) for op, _ in walk(graph) if op.name == LOOP]
    pairs = (pair for loop, body in loops for pair in zip(loop.inputs(body.inputs).sliced, loop.sliced, strict=True))
    return {value: dims for value, dims in pairs if any(dims)}


def _common_starts(before: tuple[int, ...], after: tuple[int, ...]) -> list[tuple[int, int]]:
    """The pairs of dimensions that start at the same offset of the flat array."""
    starts = {math.prod(after[:j]): j for j in range(len(after))}
    return [(i, starts[start]) for i in range(len(before)) if (start := math.prod(before[:i])) in starts]
