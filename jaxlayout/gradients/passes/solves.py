"""Opening ``custom_linear_solve``, which ``jnp.linalg.solve`` and the iterative solvers are made of.

The op holds four programs so that JAX can differentiate it. Once that is done, it is just the one that solves.
"""

import functools
from typing import Any

from jax.extend.core import jaxpr_as_fun

from jaxlayout.graph.jaxpr import Graph, Op
from jaxlayout.graph.replace import replaceable, replaced


def open_solves(graph: Graph, context: object = None) -> Graph:
    """``graph``, which will not be differentiated again, with each solver's own ops in the place of its call."""
    while solves := replaceable(graph, ["custom_linear_solve"]):  # a solver may call another
        graph = replaced(graph, {op: functools.partial(_solve, op) for op in solves})
    return graph


def _solve(op: Op, *operands: Any) -> Any:
    counts = op.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return jaxpr_as_fun(op.params["jaxprs"].solve)(*operands[first : first + counts.solve], *operands[sum(counts) :])
