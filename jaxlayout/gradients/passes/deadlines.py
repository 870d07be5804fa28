"""A deadline for each weight's gradient and its reduction, which nothing else in the backward pass waits for.

Left alone, the GPU compiler puts them off. It merges a layer's reduce-scatters into one at the layer's end, where no
arithmetic is left to hide it. In an unrolled model it leaves the products themselves to the very end, and holds all
their operands until then. So each reduction moves up to its product, and a barrier makes later work wait for both::

    dw = reduce(x.T @ dy)
    dx = dy @ w.T                    arithmetic that hides the reduction
    dx, dw = barrier(dx, dw)
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from jaxlayout.gradients.context import Context
from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.analysis.layers import has_product
from jaxlayout.graph.jaxpr import Graph, Op, Value, retraced
from jaxlayout.graph.nodes import REDUCE
from jaxlayout.graph.rules import DENSE_PRODUCTS
from jaxlayout.graph.subgraphs import readers_of
from jaxlayout.graph.walk import Values, holds, walk

_FLOPS_PER_BYTE = 4000
"""About what a GPU computes while it reduces one byte with the others: 1e15 FLOP/s over 250 GB/s."""
_LEAST_BYTES = 2**20
_ONE_LAYER = 12
"""A graph with no more weight gradients than this holds little more if they all come last."""


def set_deadlines(graph: Graph, context: Context) -> Graph:
    """Only the GPU compiler is known to need them."""
    is_gpu = isinstance(context.mesh, Mesh) and context.mesh.devices.flat[0].platform == "gpu"
    return with_deadlines(graph) if is_gpu else graph


def with_deadlines(graph: Graph) -> Graph:
    bodies = [graph, *(body for op, _ in walk(graph) if op.can_rebuild for body in op.bodies)]
    branches = {product: branch for body in bodies for product, branch in _branches(body)}
    return retraced(graph, functools.partial(_run, branches, graph)) if branches else graph


def _run(branches: Mapping[Op, list[Op]], graph: Graph, args: Sequence[Any]) -> list[Any]:
    values, awaited = Values(zip(graph.inputs, args, strict=True)), _awaited(graph)
    moved = {later for op in graph.ops for later in branches.get(op, ())}
    # A collective cannot overlap a loop, so the last product before one is a deadline for all.
    heavy = [op for op in graph.ops if op in awaited or (op.name == "scan" and has_product(op))]
    before_loops = {op for op, following in itertools.pairwise(heavy) if following.name == "scan"}
    waiting: dict[Value, float] = {}
    """The gradients under way, each with the arithmetic that has yet to pass."""

    def run(op: Op) -> None:
        xs, inner = values.read(op.inputs), functools.partial(_run, branches)
        is_entered = op.bodies and holds(op, branches.__contains__)
        values.write(op.outputs, op.rebuild(xs, inner) if is_entered else op.apply(*xs))

    for op in graph.ops:
        if op not in moved:
            run(op)
        if is_heavy(op):
            waiting = {value: 0 if op in before_loops else left - flops(op) for value, left in waiting.items()}
        if op in awaited and (due := [value for value, left in waiting.items() if left <= 0]):
            tied = op.outputs + due
            with op.context():
                values.write(tied, jax.lax.optimization_barrier(values.read(tied)))
            waiting = {value: left for value, left in waiting.items() if left > 0}
        if op in branches:
            for later in branches[op]:
                run(later)
            last = [op, *branches[op]][-1]
            sent = last.inputs[0].nbytes if last.name == REDUCE else 0
            waiting[last.outputs[0]] = _FLOPS_PER_BYTE * sent
    return values.read(graph.outputs)


def _branches(graph: Graph) -> Iterator[tuple[Op, list[Op]]]:
    """The products that get a deadline, each with the light ops that alone take its result further."""
    readers, awaited, inputs = readers_of(graph), _awaited(graph), set(graph.inputs)
    products = [op for op in graph.ops if op.name in DENSE_PRODUCTS and op not in awaited]
    for product in products:
        branch, op = [], product
        while op.name != REDUCE and len(following := readers.get(op.outputs[0], [])) == 1:
            others = (x for x in following[0].inputs if x is not op.outputs[0])
            is_ready = all(value.is_constant or value in inputs for value in others)
            if not is_ready or following[0].bodies or following[0].has_effects or len(following[0].outputs) != 1:
                break
            branch.append(op := following[0])
        # Small reductions are better merged, since each takes a collective's latency.
        if op.outputs[0].nbytes >= _LEAST_BYTES and (op.name == REDUCE or len(products) > _ONE_LAYER):
            yield product, branch


def _awaited(graph: Graph) -> set[Op]:
    """The products and kernels whose results a later one needs."""
    needed, found = set[Value](), set()
    for op in reversed(graph.ops):
        is_needed = not needed.isdisjoint(op.outputs)
        if is_needed or has_product(op):
            needed.update(op.inputs)
        if is_needed and is_heavy(op):
            found.add(op)
    return found
