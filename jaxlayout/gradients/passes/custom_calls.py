"""Opening the calls that exist only so that JAX can differentiate them. Once it has, each is just one of its programs.

``custom_linear_solve``, which ``jnp.linalg.solve`` and the iterative solvers are made of, is the program that solves. A
function with a custom derivative is its body, and is opened if it holds an op that a later pass must reach.
"""

import functools
from typing import Any

from jax.extend.core import jaxpr_as_fun

from jaxlayout.graph.jaxpr import Graph, Op
from jaxlayout.graph.replace import replaced
from jaxlayout.graph.rules import entry
from jaxlayout.graph.walk import replay, walk

_SOLVE = "custom_linear_solve"


def open_custom_calls(graph: Graph, context: object = None) -> Graph:
    """``graph`` must not be differentiated again."""
    while calls := _outermost(graph):  # a solver may call another
        graph = replaced(graph, {op: functools.partial(_solve if op.name == _SOLVE else _body, op) for op in calls})
    return graph


def _outermost(graph: Graph) -> set[Op]:
    needed = ((op, around) for op, around in walk(graph) if op.name in (_SOLVE, "shard_map") or entry(op).local)
    closed = (next((outer for outer in around if not outer.can_rebuild), op) for op, around in needed)
    return {op for op in closed if op.name == _SOLVE or (op.is_custom and op.bodies)}


def _body(op: Op, *operands: Any) -> Any:
    return replay(op.bodies[0], operands)


def _solve(op: Op, *operands: Any) -> Any:
    counts = op.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    return jaxpr_as_fun(op.params["jaxprs"].solve)(*operands[first : first + counts.solve], *operands[sum(counts) :])
