"""What must hold of every graph, checked between passes so that a fault is found in the pass that made it."""

from collections.abc import Iterator

from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value
from jaxlayout.graph.nodes import loop_of


def faults(graph: Graph) -> list[str]:
    """Values that are read before they are made or are made twice, and edges of bodies whose two sides differ."""
    return list(_in_graph(graph, set()))


def _in_graph(graph: Graph, everywhere: set[Value]) -> Iterator[str]:
    here: set[Value] = set()

    def make(values: list[Value], maker: str) -> Iterator[str]:
        if not everywhere.isdisjoint(values):
            yield f"{maker} makes a value that is made elsewhere too"
        everywhere.update(values)
        here.update(values)

    def read(values: list[Value], reader: str) -> Iterator[str]:
        if not all(value.is_constant or value in here for value in values):
            yield f"{reader} reads a value that its graph has not made"

    yield from make(graph.inputs, "a graph's entry")
    for op in graph.ops:
        name = f"{op.name} at {op.source}"
        yield from read(op.inputs, name)
        for body in op.bodies:
            yield from _in_graph(body, everywhere)
        yield from (f"{name} {fault}" for fault in _on_edges(op))
        yield from make(op.outputs, name)
    yield from read(graph.outputs, "a graph's end")


def _on_edges(op: Op) -> Iterator[str]:
    if op.name == "shard_map":  # whose body has blocks
        return
    widened = loop_of(op).outputs(op.outputs).summed if op.name == LOOP else []
    for source, target, shift in (*op.entries, *op.carries, *op.exits):
        inner, outer = (source.shape, target.shape) if shift >= 0 else (target.shape, source.shape)
        if outer != (op.trips,) * abs(shift) + inner or (source.dtype != target.dtype and target not in widened):
            yield f"hands {source.dtype}{list(source.shape)} on as {target.dtype}{list(target.shape)}"
