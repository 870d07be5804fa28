"""``jax.checkpoint`` round each layer of a loss that has none. A layer is a scan's body, or an unrolled stretch."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.errors import listing, warn
from jaxlayout.graph.analysis.layers import has_product, narrow_points, whole_layers
from jaxlayout.graph.jaxpr import Graph, Op, Value, trace
from jaxlayout.graph.subgraphs import last_reads, subgraph
from jaxlayout.graph.walk import downstream, replay, walk
from jaxlayout.trees import like

_CHECKPOINTS = ("checkpoint", "remat2")


def rematerialised(fn: Callable[..., Any], weights: Any, *others: Any) -> Any:
    """``fn(weights, *others)``, keeping only the values between layers for the backward pass."""
    graph, results = trace(fn, weights, *others)
    activations = downstream(graph, graph.inputs[len(jax.tree.leaves(weights)) :])
    return like(results, _run(graph, jax.tree.leaves((weights, others)), activations))


def has_checkpoint(graph: Graph) -> bool:
    return any(_is_checkpoint(op) for op, _ in walk(graph))


def warn_of_residuals(gradient: Graph, layered: int) -> None:
    """The layered order holds what the backward pass needs for several micro-batches at once."""
    if not has_checkpoint(gradient):
        warn(
            f"layered holds every value that the backward pass needs {layered} times, because the loss has no "
            "jax.checkpoint. Pass remat=True, to hold only the values between layers."
        )


def _run(graph: Graph, args: Sequence[Any], activations: set[Value]) -> list[Any]:
    def counts(value: Value) -> bool:
        return value in activations and len(value.shape) > 1 and jnp.issubdtype(value.dtype, jnp.inexact)

    def run_op(op: Op, xs: list[Any]) -> Sequence[Any]:
        if not _holds_layers(op):
            return op.apply(*xs)
        if op.name == "scan" and _may_checkpoint(op.bodies[0].ops):
            return op.rebuild(xs, lambda body, inputs: jax.checkpoint(lambda *ys: replay(body, ys))(*inputs))
        return op.rebuild(xs, lambda body, inputs: _run(body, inputs, activations))

    own = [position for position, op in enumerate(graph.ops) if _holds_layers(op) or _is_checkpoint(op)]
    points = whole_layers(graph, narrow_points(graph, counts))
    borders = sorted({0, *points, *own, *(position + 1 for position in own), len(graph.ops)})
    values, last = dict(zip(graph.inputs, args, strict=True)), last_reads(graph)
    final_product = max((position for position, op in enumerate(graph.ops) if has_product(op)), default=0)
    for start, stop in itertools.pairwise(borders):
        ops = graph.ops[start:stop]
        stretch = subgraph(ops, [y for op in ops for y in op.outputs if last.get(y, 0) >= stop])
        products = sum(map(has_product, ops))
        # The output layer's backward pass follows at once, so recomputing it would save nothing.
        is_output_layer = products == 1 and start <= final_product < stop
        inputs = [values[value] for value in stretch.inputs]
        if products and not is_output_layer and start not in own and _may_checkpoint(ops):
            with next(filter(has_product, ops)).context(scoped=False):
                results = jax.checkpoint(lambda *xs, stretch=stretch: replay(stretch, xs))(*inputs)
        else:
            results = replay(stretch, inputs, run_op)
        values.update(zip(stretch.outputs, results, strict=True))
    return [value.contents if value.is_constant else values[value] for value in graph.outputs]


def _is_checkpoint(op: Op) -> bool:
    return op.name in _CHECKPOINTS


def _holds_layers(op: Op) -> bool:
    return op.name in ("scan", "jit") and has_product(op)


def _may_checkpoint(ops: Sequence[Op]) -> bool:
    """The user's own checkpoints and policies stand, and an effect must not happen twice."""
    inside = [*ops, *(each for op in ops for body in op.bodies for each, _ in walk(body))]
    if any(map(_is_checkpoint, inside)):
        return False
    if lines := [op.source for op in inside if op.has_effects and not op.bodies]:
        warn(
            f"remat leaves a layer as it is, because recomputing it would repeat the effect at {listing(lines)}. "
            "Return the value as aux instead, or put jax.checkpoint round the rest of the layer."
        )
    return not any(op.has_effects for op in inside)
