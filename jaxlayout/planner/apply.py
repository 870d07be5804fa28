"""Replaying a step with a plan's layouts. Only moves and barriers are added, so no value can change."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding

from jaxlayout.graph.explicit import is_sealed, run_untyped
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.rules import DENSE_PRODUCTS
from jaxlayout.graph.walk import replay
from jaxlayout.layout.memory_kinds import host_kind
from jaxlayout.layout.model import TensorLayout
from jaxlayout.layout.specs import Dims, constrain, spec_of
from jaxlayout.planner.problem import POOLING_GRADIENT, Layouts
from jaxlayout.reshard.arrays import redistribute
from jaxlayout.reshard.choose import traffic


def convert(x: Any, chain: Sequence[Dims], mesh: Mesh) -> Any:
    """Take ``x`` through a chain of layouts, or by a route from the first to the last where that moves less."""
    if host_kind(x):  # a constraint would bring it back to the device
        return x
    shardings = [NamedSharding(mesh, spec_of(dims)) for dims in chain]
    if len(chain) > 2 and jnp.issubdtype(x.dtype, jnp.number):
        layouts, size = [TensorLayout.from_sharding(sharding, x.shape) for sharding in shardings], x.dtype.itemsize
        steps = sum(traffic(a, b, size).bytes_received for a, b in itertools.pairwise(layouts))
        if traffic(layouts[0], layouts[-1], size).bytes_received < 0.9 * steps:
            return redistribute(x, shardings[-1], src=shardings[0])
    for sharding in shardings:
        x = constrain(x, sharding)
    return x


def apply(graph: Graph, args: Sequence[Any], layouts: Layouts, mesh: Mesh, explicit: bool) -> list[Any]:
    """The graph's outputs. Call it where every mesh axis is Auto, even if it was traced on ``explicit`` ones."""
    copies: dict[tuple[Any, ...], Any] = {}
    freeing: list[Any] = []  # products that are smaller than their operands, as a convolution's weight gradient is

    def once(x: Any, value: Value, *chains: tuple[Dims, ...]) -> Any:
        if (value, *chains) not in copies:
            copies[value, *chains] = convert(x, chains[-1], mesh)
        return copies[value, *chains]

    def written(values: Sequence[Value], xs: Sequence[Any]) -> list[Any]:
        pairs = zip(values, xs, strict=True)
        return [convert(x, layouts.writes[value], mesh) if value in layouts.writes else x for value, x in pairs]

    def read(owner: Op | Graph, values: Sequence[Value], operands: Sequence[Any]) -> list[Any]:
        xs = list(operands)
        for i, value in enumerate(values):
            if resharding := layouts.reads.get((owner, i)):
                shared, own, again = resharding
                xs[i] = once(xs[i], value, shared)
                if again:  # The barrier hides that this gather was done before, and holds it back until the op's turn.
                    xs = jax.lax.optimization_barrier(xs)
                xs[i] = convert(xs[i], own, mesh) if again else once(xs[i], value, shared, own)
        return xs

    def run(op: Op, xs: list[Any]) -> list[Any]:
        with op.context():
            xs = read(op, op.inputs, xs)
            if layouts.in_order and op.name == POOLING_GRADIENT:
                xs[0], _ = jax.lax.optimization_barrier((xs[0], freeing))
                freeing.clear()
        if explicit and (is_sealed(op) or not op.bodies):
            results = run_untyped(op, xs, mesh)
        elif op.name == "shard_map":
            results = op.apply(*xs)
        else:
            results = op.rebuild(xs, lambda body, inputs: apply(body, inputs, layouts, mesh, explicit))
        with op.context():
            results = written(op.outputs, results)
        if op.name in DENSE_PRODUCTS and op.outputs[0].nbytes < min(value.nbytes for value in op.inputs):
            freeing.extend(results)
        return results

    return read(graph, graph.outputs, replay(graph, written(graph.inputs, args), run))
