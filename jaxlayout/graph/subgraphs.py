"""Parts of a graph, as graphs of their own. All but a copy share their ops and values with the whole."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from jaxlayout.graph.jaxpr import Graph, Link, Op, Value


def subgraph(ops: Sequence[Op], outputs: Sequence[Value], *, takes_constants: bool = False) -> Graph:
    """``ops`` alone. The inputs are what they and ``outputs`` read and do not make, in the order of first use.

    With ``takes_constants``, every constant but a plain scalar is an input too, so that ``shard_map`` can split it.
    """

    def is_input(value: Value) -> bool:
        if not value.is_constant:
            return True
        return takes_constants and (bool(value.shape) or isinstance(value.contents, jax.core.Tracer))

    made = {value for op in ops for value in op.outputs}
    read = dict.fromkeys([*(value for op in ops for value in op.inputs), *outputs])
    return Graph([value for value in read if value not in made and is_input(value)], list(ops), list(outputs))


def pruned(graph: Graph, outputs: Sequence[Value], *, keeps_effects: bool = False) -> Graph:
    """``graph`` with the same inputs, and only the top-level ops that ``outputs`` need.

    A ref is written by an op that has no result. So if one op with an effect is needed, they all are.
    """

    def needed_ops(with_effects: bool) -> list[Op]:
        needed, ops = set(outputs), []
        for op in reversed(graph.ops):
            if not needed.isdisjoint(op.outputs) or (with_effects and op.has_effects):
                needed.update(op.inputs)
                ops.append(op)
        return ops[::-1]

    ops = needed_ops(with_effects=keeps_effects)
    if not keeps_effects and any(op.has_effects for op in ops):
        ops = needed_ops(with_effects=True)
    return Graph(graph.inputs, ops, list(outputs))


def copied(graph: Graph, given: Mapping[Value, Value]) -> Graph:
    """``graph`` with new ops and values, which an analysis tells from the old. ``given`` has some of the new values."""
    new = dict(given)

    def values(old: Sequence[Value]) -> list[Value]:
        return [new.get(value) or new.setdefault(value, dataclasses.replace(value)) for value in old]

    def links(old: Sequence[Link]) -> list[Link]:
        return [Link(values([link.source])[0], values([link.target])[0], link.shift) for link in old]

    def copy(old: Graph) -> Graph:
        ops = [
            dataclasses.replace(
                op,
                inputs=values(op.inputs),
                outputs=values(op.outputs),
                bodies=list(map(copy, op.bodies)),
                entries=links(op.entries),
                carries=links(op.carries),
                exits=links(op.exits),
            )
            for op in old.ops
        ]
        return Graph(values(old.inputs), ops, values(old.outputs))

    return copy(graph)


def readers_of(graph: Graph) -> dict[Value, list[Op]]:
    """The top-level ops that read each value."""
    found: dict[Value, list[Op]] = {}
    for op in graph.ops:
        for value in op.inputs:
            found.setdefault(value, []).append(op)
    return found


def last_reads(graph: Graph) -> dict[Value, int]:
    """The position of the last top-level op that reads each value. The graph's outputs are read after them all."""
    last = {value: position for position, op in enumerate(graph.ops) for value in op.inputs}
    return last | dict.fromkeys(graph.outputs, len(graph.ops))
