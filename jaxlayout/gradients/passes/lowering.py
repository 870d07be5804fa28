"""Writing out the gathers and reductions, once no other pass needs to find them."""

import functools
from typing import Any

import jax

from jaxlayout.gradients.context import Context
from jaxlayout.graph import nodes
from jaxlayout.graph.jaxpr import Graph, Op
from jaxlayout.graph.replace import replaceable, replaced


def lower_collectives(graph: Graph, context: Context) -> Graph:
    found = replaceable(graph, [nodes.GATHER, nodes.REDUCE])
    return replaced(graph, {op: functools.partial(_lowered, op) for op in found})


def _lowered(op: Op, x: Any) -> list[Any]:
    with jax.named_scope(op.name):  # for profiles, and for ``report``
        return [nodes.implementation(op)(x)]
