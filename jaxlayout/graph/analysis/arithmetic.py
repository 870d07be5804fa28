"""How much arithmetic an op or a graph does, by the rule table."""

from jaxlayout.graph.jaxpr import Graph, Op
from jaxlayout.graph.primitives import manual_devices
from jaxlayout.graph.rules import entry


def flops(op: Op) -> float:
    """The arithmetic of an op, its bodies included. A light op counts one for each element that it touches."""
    return _inside(op, heavy_only=False) if op.bodies else entry(op).flops(op)


def is_heavy(op: Op) -> bool:
    """Whether the op is a matmul, a convolution or a kernel: the ops that do nearly all of a model's arithmetic."""
    return entry(op).heavy


def graph_flops(graph: Graph, *, heavy_only: bool = False) -> float:
    """The arithmetic of one evaluation: a loop's body for each trip, and a ``cond``'s dearest branch."""
    plain = (op for op in graph.ops if not op.bodies and (is_heavy(op) or not heavy_only))
    return sum(map(flops, plain)) + sum(_inside(op, heavy_only) for op in graph.ops if op.bodies)


def _inside(op: Op, heavy_only: bool) -> float:
    counts = [graph_flops(body, heavy_only=heavy_only) for body in op.bodies]
    if op.name == "shard_map":
        return counts[0] * manual_devices(op)
    return max(counts) if op.name == "cond" else op.trips * sum(counts)
