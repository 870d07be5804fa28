"""Telling which of the arguments that a function assigns to really change."""

from collections.abc import Sequence

from jaxlayout.graph.jaxpr import Graph, Value
from jaxlayout.graph.walk import walk


def handed_through(graph: Graph, pairs: Sequence[tuple[Value | None, Value]]) -> list[bool]:
    """Whether each output is just its input. ``nnx.jit`` and its kin assign to every Variable, changed or not."""
    if not pairs:
        return []
    sources: dict[Value, list[Value]] = {}
    for op, _ in walk(graph):
        if op.name != "shard_map":
            for link in (*op.entries, *op.carries, *op.exits):
                sources.setdefault(link.target, []).append(link.source)

    def origins(value: Value) -> set[Value]:
        seen, edge = {value}, {value}
        while edge := {x for y in edge for x in sources.get(y, ())} - seen:
            seen |= edge
        return {x for x in seen if x not in sources}

    return [old is not None and old.shape == new.shape and origins(new) == {old} for old, new in pairs]
