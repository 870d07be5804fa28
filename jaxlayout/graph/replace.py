"""Putting other code in the place of some ops, at any depth."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlayout.graph.jaxpr import Graph, Op, trace
from jaxlayout.graph.walk import replay, walk

Replacement = Callable[..., Sequence[Any]]
"""From an op's operands to its results."""


def replaceable(graph: Graph, names: Sequence[str]) -> list[Op]:
    """The ops with these names that ``replaced`` can reach: those that no custom derivative encloses."""
    return [op for op, around in walk(graph) if op.name in names and all(outer.can_rebuild for outer in around)]


def replaced(graph: Graph, replacements: Mapping[Op, Replacement]) -> Graph:
    """``graph`` traced again, with new values. With nothing to replace it is the same object."""
    if not replacements:
        return graph
    holders = {outer for op, around in walk(graph) if op in replacements for outer in around}

    def run(op: Op, xs: list[Any]) -> Sequence[Any]:
        if op in replacements:
            with op.context(), op.settings():
                return replacements[op](*xs)
        if op not in holders:
            return op.apply(*xs)
        with op.settings():
            return op.rebuild(xs, lambda body, ys: replay(body, ys, run))

    return rewritten(graph, lambda graph, xs: replay(graph, xs, run))


def rewritten(graph: Graph, run: Callable[[Graph, Sequence[Any]], Sequence[Any]]) -> Graph:
    """The graph of ``run(graph, inputs)``. Unlike those of ``retraced``, the inputs keep the layouts in their types."""
    return trace(lambda *xs: run(graph, xs), *(value.aval for value in graph.inputs))[0]
