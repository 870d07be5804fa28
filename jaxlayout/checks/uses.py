"""Following each input to its users, and reading the layout that each of them asks for."""

from collections import defaultdict
from typing import NamedTuple

from jaxlayout.graph.analysis.constraints import (
    demanded_layouts,
    likely_layouts,
    outside_shard_map,
    split_factors,
    stated_constraints,
)
from jaxlayout.graph.analysis.live import Phase
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.rules import is_elementwise, rule
from jaxlayout.graph.walk import SEPARATE, propagate, walk
from jaxlayout.layout.constraints import Constraint
from jaxlayout.layout.specs import Axes, devices_on

_REARRANGING = ("broadcast_in_dim", "dynamic_slice", "pad", "reshape", "rev", "slice", "split", "squeeze", "transpose")


class Request(NamedTuple):
    """An op, and the layout that it asks of an input, in the input's own dimensions."""

    op: Op
    constraint: Constraint


class Use(NamedTuple):
    user: Op | None
    """None where the input is returned."""
    partners: frozenset[Value]
    """The inputs that are the user's other operands."""
    stated: Request | None
    """The last constraint or ``shard_map`` spec on the way to the user."""
    implied: Request | None
    """What the layouts of the user's other operands and of its result call for."""


class _InputView(NamedTuple):
    """A value that is an input, rearranged or changed element by element."""

    root: Value
    dims: tuple[int | None, ...]
    """For each of the value's dimensions, the input's."""
    stated: Request | None = None

    def request(self, op: Op, constraint: Constraint) -> Request:
        dims: list[Axes | None] = [None] * len(self.root.shape)
        avoids = constraint.avoids
        for dim, axes in zip(self.dims, constraint.dims, strict=True):
            if dim is None:
                avoids += axes or ()
            elif self.root.shape[dim] % devices_on(constraint.mesh, axes or ()) == 0:
                dims[dim] = axes
        return Request(op, Constraint(constraint.mesh, tuple(dims), avoids))


def uses(
    graph: Graph, stored: dict[Value, Constraint], live: set[Value], phase: dict[Op, Phase]
) -> dict[Value, list[Use]]:
    """The live uses of each input that ask for a layout, in the order of the program.

    The backward pass only mirrors the forward pass, and an optimizer may work on shards of its own, so neither counts.
    """
    stated = stated_constraints(graph)
    layouts = likely_layouts(graph, stored | {value: constraint for value, (_, constraint) in stated.items()})
    demanded, views = demanded_layouts(graph, stated), _views(graph, stated)
    found: dict[Value, list[Use]] = defaultdict(list)

    def note(view: _InputView, user: Op | None, operand: int | None = None) -> None:
        used = phase[user] if user else "plain"
        made = phase[view.stated.op] if view.stated else "plain"
        if "update" in (used, made) or (used == "backward" and made != "backward"):
            return
        request = implied(user, operand, view) if user and operand is not None and used != "backward" else None
        if view.stated or request:
            partners = {other.root for x in (user.inputs if user else ()) for other in views.get(x, ())}
            found[view.root].append(Use(user, frozenset(partners - {view.root}), view.stated, request))

    def implied(op: Op, operand: int, view: _InputView) -> Request | None:
        own = [any(other.root is view.root for other in views.get(x, ())) for x in op.inputs]
        others = [None if mine else layouts.get(x) for x, mine in zip(op.inputs, own, strict=True)]
        constraints = [*map(demanded.get, op.outputs), *others]
        if not any(constraint and constraint.axes for constraint in constraints):
            return None
        table = rule(op)
        mesh, splits = split_factors(table, list(zip(table.outputs + table.inputs, constraints, strict=True)))
        factors = table.inputs[operand]
        avoids = tuple(axis for factor, axes in splits.items() if factor not in factors for axis in axes)
        constraint = Constraint(mesh, tuple(splits.get(factor) for factor in factors), avoids)
        split = [x for x, layout in zip(op.inputs, others, strict=True) if layout and layout.axes]
        if is_elementwise(op) and any(x.shape == op.inputs[operand].shape for x in split):
            constraint = constraint._replace(dims=tuple(axes or () for axes in constraint.dims))
        return view.request(op, constraint)

    for op, enclosing in walk(graph):
        if not all(map(outside_shard_map, enclosing)):
            continue
        if op.name == "shard_map":
            for link in (link for link in op.entries if link.target in live):
                for view in views.get(link.source, ()):
                    note(view._replace(stated=view.request(*stated[link.target])), op)
        elif not op.bodies and not _passes(op) and (op.has_effects or not live.isdisjoint(op.outputs)):
            for operand, value in enumerate(op.inputs):
                for view in views.get(value, ()):
                    note(view, op, operand)
    for value in graph.outputs:
        for view in views.get(value, ()):
            note(view, None)
    return found


def _passes(op: Op) -> list[tuple[int, int]]:
    """The (operand, result) pairs in which the result is a view of the operand."""
    if op.name in SEPARATE:
        return [(i, i) for i in range(len(op.inputs))]
    arrays = [i for i, value in enumerate(op.inputs) if value.shape]
    if len(arrays) == 1 and (op.name in _REARRANGING or is_elementwise(op)):
        return [(arrays[0], j) for j in range(len(op.outputs))]
    return []


def _views(graph: Graph, stated: dict[Value, tuple[Op, Constraint]]) -> dict[Value, list[_InputView]]:
    """Unlike ``follow_dims``, this keeps apart the ways that an input reaches a value: each has its own constraint."""
    views = {value: [_InputView(value, tuple(range(len(value.shape))))] for value in graph.inputs if value.shape}

    def add(value: Value, view: _InputView) -> bool:
        # The shardings of a jit round the whole function say where the inputs are kept, not what a user needs.
        if value in stated and not (stated[value][0].name == "jit" and graph.ops == [stated[value][0]]):
            view = view._replace(stated=view.request(*stated[value]))
        new = view not in views.setdefault(value, [])
        if new:
            views[value].append(view)
        return new

    def on_op(op: Op) -> None:
        for i, j in _passes(op):
            for view in views.get(op.inputs[i], ()):
                table = rule(op)
                dim_of = {f: d for f, d in zip(table.inputs[i], view.dims, strict=True) if f is not None}
                dims = tuple(None if f is None else dim_of.get(f) for f in table.outputs[j])
                add(op.outputs[j], view._replace(dims=dims))

    def on_link(link: Link) -> bool:
        shifted = [view._replace(dims=link.forward(view.dims, None)) for view in views.get(link.source, ())]
        added = [add(link.target, view) for view in shifted]
        return any(added)

    propagate(graph, on_op, on_link, enter=outside_shard_map)
    return views
