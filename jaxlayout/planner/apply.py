"""Replaying a step with a plan's layouts. Only constraints and barriers are added, so no value can change."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.walk import replay
from jaxlayout.layout.specs import constrain, spec_of
from jaxlayout.planner.moves import Dims
from jaxlayout.planner.problem import Layouts


def apply(graph: Graph, args: Sequence[Any], layouts: Layouts, mesh: Mesh) -> list[Any]:
    """The graph's outputs. Call it where every axis of the mesh is Auto."""
    copies: dict[tuple[Value, tuple[Dims, ...]], Any] = {}

    def place(x: Any, dims: Dims) -> Any:
        return constrain(x, NamedSharding(mesh, spec_of(dims)))

    def written(values: Sequence[Value], xs: Sequence[Any]) -> list[Any]:
        return [place(x, layouts.writes[v]) if v in layouts.writes else x for v, x in zip(values, xs, strict=True)]

    def read(owner: Op | Graph, values: Sequence[Value], operands: Sequence[Any]) -> list[Any]:
        xs = list(operands)
        for i, value in enumerate(values):
            chain, again = layouts.reads.get((owner, i), ((), None))
            for step in range(len(chain[:again])):
                if (key := (value, chain[: step + 1])) not in copies:
                    copies[key] = place(xs[i], chain[step])
                xs[i] = copies[key]
            if again is not None:
                # The barrier hides that this gather was done before, and holds it back until the op's turn.
                xs = jax.lax.optimization_barrier(xs)
                for dims in chain[again:]:
                    xs[i] = place(xs[i], dims)
        return xs

    def run(op: Op, xs: list[Any]) -> list[Any]:
        with op.context():
            xs = read(op, op.inputs, xs)
        if op.name == "shard_map":
            results = op.apply(*xs)
        else:
            results = op.rebuild(xs, lambda body, inputs: apply(body, inputs, layouts, mesh))
        with op.context():
            return written(op.outputs, results)

    return read(graph, graph.outputs, replay(graph, written(graph.inputs, args), run))
