"""The walker: visit a graph's ops, run an analysis to its fixed point, or replay it with changes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxlayout.graph.jaxpr import Graph, Link, Op, Value

SEPARATE = ("device_put", "optimization_barrier")
"""Ops whose i-th result depends on their i-th operand alone."""


def walk(graph: Graph, enclosing: tuple[Op, ...] = ()) -> Iterator[tuple[Op, tuple[Op, ...]]]:
    """Every op at any depth, in order, with the ops that enclose it."""
    for op in graph.ops:
        yield op, enclosing
        for body in op.bodies:
            yield from walk(body, (*enclosing, op))


def propagate(
    graph: Graph,
    on_op: Callable[[Op], object],
    on_link: Callable[[Link], bool],
    *,
    backward: bool = False,
    enter: Callable[[Op], bool] = lambda op: True,
) -> None:
    """Drive a data-flow analysis through the graph and its bodies.

    ``on_op`` sees each op that has no bodies or that ``enter`` declines. ``on_link`` carries a fact across the edge
    of a body and says whether that changed anything; loops are revisited until it does not.
    """
    for op in reversed(graph.ops) if backward else graph.ops:
        if not (op.bodies and enter(op)):
            on_op(op)
            continue
        before, after = (op.exits, op.entries) if backward else (op.entries, op.exits)
        for link in before:
            on_link(link)
        changed = True
        while changed:
            for body in op.bodies:
                propagate(body, on_op, on_link, backward=backward, enter=enter)
            changes = [on_link(link) for link in op.carries]  # every link, where `any` would stop at the first
            changed = any(changes)
        for link in after:
            on_link(link)


def downstream(
    graph: Graph,
    sources: Iterable[Value],
    passes: Callable[[Op], bool] = lambda op: True,
    enter: Callable[[Op], bool] = lambda op: True,
) -> set[Value]:
    """The values computed from ``sources``, through the ops that ``passes`` accepts."""
    reached = set(sources)

    def on_op(op: Op) -> None:
        if reached.isdisjoint(op.inputs) or not passes(op):
            return
        if op.name in SEPARATE:
            reached.update([y for x, y in zip(op.inputs, op.outputs, strict=True) if x in reached])
        else:
            reached.update(op.outputs)

    propagate(graph, on_op, spreader(reached), enter=enter)
    return reached


def spreader(members: set[Value], *, backward: bool = False) -> Callable[[Link], bool]:
    """The ``on_link`` of an analysis whose only fact is membership of a set."""

    def on_link(link: Link) -> bool:
        known, other = (link.target, link.source) if backward else (link.source, link.target)
        new = known in members and other not in members
        if new:
            members.add(other)
        return new

    return on_link


class Values(dict[Value, Any]):
    """The arrays of a replay in progress. Constants need no entry."""

    def __missing__(self, value: Value) -> Any:
        if not value.is_constant:
            raise KeyError(value)
        return value.contents

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self[value] for value in values]

    def write(self, values: Iterable[Value], arrays: Iterable[Any]) -> None:
        self.update(zip(values, arrays, strict=True))


def replay(
    graph: Graph, args: Sequence[Any], run: Callable[[Op, list[Any]], Sequence[Any]] = lambda op, xs: op.apply(*xs)
) -> list[Any]:
    """Evaluate the graph with ``run(op, inputs)`` for each top-level op. ``Op.rebuild`` takes a replay inside one."""
    values = Values(zip(graph.inputs, args, strict=True))
    for op in graph.ops:
        values.write(op.outputs, run(op, values.read(op.inputs)))
    return values.read(graph.outputs)


def holds(op: Op, chosen: Callable[[Op], bool]) -> bool:
    """Whether the op, or any inside it, is one of the ``chosen``."""
    return chosen(op) or any(holds(inner, chosen) for body in op.bodies for inner in body.ops)
