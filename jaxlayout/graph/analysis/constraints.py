"""The layouts that a program states, and those that follow from them by the rule table."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding

from jaxlayout import compat
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.primitives import jit_shardings, shard_map_specs
from jaxlayout.graph.rules import Factors, Rule, is_elementwise, rule
from jaxlayout.graph.walk import propagate, walk
from jaxlayout.layout.constraints import Constraint, constraint_of
from jaxlayout.layout.specs import AnyMesh, Axes, devices_on, explicit_axes


def outside_shard_map(op: Op) -> bool:
    """Inside a ``shard_map`` there are only blocks, which have no layouts."""
    return op.name != "shard_map"


def typed(value: Value) -> Constraint | None:
    """The layout in a value's type, on a mesh with Explicit axes."""
    sharding = getattr(value.aval, "sharding", None)
    if sharding is None or not (axes := explicit_axes(sharding.mesh)):
        return None
    return constraint_of(sharding.mesh, sharding.spec, len(value.shape), axes)


def stated_constraints(graph: Graph) -> dict[Value, tuple[Op, Constraint]]:
    """The values whose layout an op lays down. Those that enter a ``shard_map`` stand for the whole array."""
    found: dict[Value, tuple[Op, Constraint]] = {}

    def note(op: Op, values: Sequence[Value], shardings: Sequence[Any]) -> None:
        for value, sharding in zip(values, shardings, strict=True):
            if isinstance(sharding, NamedSharding):
                found[value] = op, constraint_of(sharding.mesh, sharding.spec, len(value.shape))

    for op, enclosing in walk(graph):
        if not all(map(outside_shard_map, enclosing)):
            continue
        if op.name == "sharding_constraint":
            note(op, op.outputs, [op.params["sharding"]])
        elif op.name == "device_put":
            note(op, op.outputs, op.params["devices"])
        elif op.name == "jit":
            stated = jit_shardings(op)
            note(op, list(stated), list(stated.values()))
        elif op.name == "reshard" and (constraint := typed(op.outputs[0])):
            found[op.outputs[0]] = op, constraint
        elif op.name == "shard_map":
            specs, manual = shard_map_specs(op), compat.manual_axes(op.params)
            for value, spec in zip(op.bodies[0].inputs + op.outputs, specs, strict=True):
                found[value] = op, constraint_of(op.params["mesh"], spec, len(value.shape), manual)
    return found


def likely_layouts(graph: Graph, known: dict[Value, Constraint]) -> dict[Value, Constraint]:
    """A layout for every value that descends from a known one, much as the compiler would choose.

    Where operands disagree this picks one, and ``follow_dims`` would keep them all.
    """
    layouts = dict(known)

    def on_op(op: Op) -> None:
        layouts.update({y: constraint for y in op.outputs if y not in layouts and (constraint := typed(y))})
        operands = [layouts.get(value) for value in op.inputs]
        if op.bodies or not any(operands) or all(y in layouts for y in op.outputs):
            return
        found = rule(op)
        mesh, splits = split_factors(found, list(zip(found.inputs, operands, strict=True)))
        for value, factors in zip(op.outputs, found.outputs, strict=True):
            layouts.setdefault(value, Constraint(mesh, tuple(splits.get(factor) for factor in factors)))

    def on_link(link: Link) -> bool:
        new = link.source in layouts and link.target not in layouts
        if new:
            constraint = layouts[link.source]
            layouts[link.target] = constraint._replace(dims=link.forward(constraint.dims, None))
        return new

    propagate(graph, on_op, on_link, enter=outside_shard_map)
    return layouts


def demanded_layouts(graph: Graph, stated: dict[Value, tuple[Op, Constraint]]) -> dict[Value, Constraint]:
    """The values that a constraint awaits, directly or behind elementwise work, with the layout it asks for."""
    demanded: dict[Value, Constraint] = {}
    for op, _ in reversed(list(walk(graph))):
        if is_elementwise(op):
            result = op.outputs[0]
            constraint = stated[result][1] if result in stated else demanded.get(result)
            demanded |= {x: constraint for x in op.inputs if constraint and x.shape == result.shape}
    return demanded


def split_factors(
    found: Rule, rows: Sequence[tuple[Factors, Constraint | None]]
) -> tuple[AnyMesh, dict[int | None, Axes]]:
    """The axes that split each factor of an op, given the layouts of some of its values; at least one must have one.

    An axis can split only one factor. The result's leading dimensions, where batches are, have the first claim.
    """
    mesh = next(constraint.mesh for _, constraint in rows if constraint)
    offers = [
        (factor, axes)
        for factors, constraint in rows
        if constraint and constraint.mesh.shape_tuple == mesh.shape_tuple
        for factor, axes in zip(factors, constraint.dims, strict=True)
        if axes and factor is not None and factor not in found.need_replication_factors
    ]
    order = [*(factor for factors in found.outputs for factor in factors), *range(len(found.sizes))]
    splits: dict[int | None, Axes] = {}
    for factor, axes in sorted(offers, key=lambda offer: order.index(offer[0])):
        free = all(set(axes).isdisjoint(taken) for taken in splits.values())
        if free and found.sizes[factor] % devices_on(mesh, axes) == 0:
            splits.setdefault(factor, axes)
    return mesh, splits
