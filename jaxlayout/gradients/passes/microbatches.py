"""Repeating the graph of one micro-batch for all of them, where ``whole_batch`` is off.

The loss then sees one micro-batch at a time. Each gets a key of its own, and the last one's state.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.context import Context
from jaxlayout.gradients.differentiation import quotient_cotangents
from jaxlayout.gradients.passes.pieces import Pieces
from jaxlayout.graph.analysis.splits import Place
from jaxlayout.graph.jaxpr import Graph, Value, shape_of, trace
from jaxlayout.graph.nodes import Inputs, Loop, microbatches
from jaxlayout.graph.subgraphs import pruned


def repeat_for_microbatches(graph: Graph, context: Context) -> Graph:
    """The targets come out summed, and aux stacked.

    The graph of a weighted loss has two further inputs, the cotangents of its sum and its weight. They are found here.
    """
    count, mesh = context.microbatches, context.mesh
    if context.whole_batch or count == 1:
        return graph
    loop = Loop(count, (*context.batch, *[()] * context.keys), context.state, len(context.targets))
    cotangents = graph.inputs[-2:] if context.weighted else []
    weights, sliced, state = loop.inputs(graph.inputs[: len(graph.inputs) - len(cotangents)])
    body = Graph([*weights, *cotangents, *sliced, *state], graph.ops, graph.outputs)

    def run(weights: list[Any], batch: list[Any], keys: list[Any], state: list[Any]) -> list[Any]:
        pairs = zip(batch, context.batch, strict=True)
        sliced = [Pieces(len(x), count, dims[0], mesh).split(x, Place(0), dims) for x, dims in pairs]
        inputs = Inputs(weights, sliced + [_split_key(key, count) for key in keys], state)
        if cotangents:
            inputs = inputs._replace(shared=weights + _cotangents(body, inputs, loop))
        return microbatches(body, inputs, loop).flat()

    rows = [shape_of(x).update(shape=(count * x.shape[0], *x.shape[1:])) for x in sliced[: len(context.batch)]]
    keys = sliced[len(rows) :]
    return trace(run, [*map(shape_of, weights)], rows, [*map(shape_of, keys)], [*map(shape_of, state)])[0]


def _cotangents(body: Graph, inputs: Inputs, loop: Loop) -> list[Any]:
    """The cotangents of a weighted loss's sum and weight, from a first loop over the micro-batches.

    That loop computes only what it must. For a weight that counts the batch's real tokens, it runs no layer.
    """
    (total, weight), (of_total, of_weight) = body.outputs[:2], body.inputs[len(inputs.shared) :][:2]
    needs_total = _reads(pruned(body, body.outputs), [of_weight])
    terms = [weight, total] if needs_total else [weight]
    before, after = loop.inputs(body.inputs).state, loop.outputs(body.outputs).state
    first = pruned(body, terms + (after if _reads(pruned(body, terms), before) else before))
    unused = [jnp.zeros((), of_total.dtype)] * 2
    sums = microbatches(first, inputs._replace(shared=inputs.shared + unused), loop._replace(summed=len(terms))).summed
    return [x.astype(of_total.dtype) for x in quotient_cotangents(sums[1] if needs_total else unused[0], sums[0])]


def _reads(graph: Graph, values: list[Value]) -> bool:
    return not {*graph.outputs, *(value for op in graph.ops for value in op.inputs)}.isdisjoint(values)


def _split_key(key: jax.Array, count: int) -> jax.Array:
    """One key, or array of keys, for each micro-batch."""
    if key.ndim:
        return jax.vmap(lambda one: _split_key(one, count), out_axes=1)(key)
    return jax.random.split(key, count)
