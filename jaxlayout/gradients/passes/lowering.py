"""Writing out the gathers and reductions, once no other pass needs to find them."""

from typing import Any

import jax

from jaxlayout.gradients.context import Context
from jaxlayout.graph import nodes
from jaxlayout.graph.jaxpr import Graph, Op
from jaxlayout.graph.walk import rewritten


def lower_collectives(graph: Graph, context: Context) -> Graph:
    """Each gets its name as a scope, for profiles and for ``report``."""

    def lower(op: Op, xs: list[Any]) -> list[Any]:
        with op.context(), op.settings(), jax.named_scope(op.name):
            return [nodes.implementation(op)(*xs)]

    return rewritten(graph, nodes.is_collective, lower)
