"""From a forward function to one graph of its forward and backward passes, with the checkpoints that are asked for."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.counted_loops import has_counted_loop
from jaxlayout.gradients.passes.remat import Remat, rematerialised
from jaxlayout.graph.analysis.layers import has_product
from jaxlayout.graph.analysis.rows import follow_rows, row_count
from jaxlayout.graph.jaxpr import Graph, trace
from jaxlayout.graph.nodes import wide
from jaxlayout.graph.walk import walk


def differentiate(
    forward: Callable[..., tuple[list[Any], Any]],
    weights: list[Any],
    others: Sequence[Any],
    trained: Sequence[int],
    cotangents: Sequence[Any] = (),
    *,
    remat: Remat = False,
    tile: int | None = None,
    will_be_cut: bool = False,
    **sizes: Any,
) -> tuple[Graph, Any]:
    """A graph from (weights, others, cotangents) to (terms, gradients, the rest), and the shapes of the rest.

    Args:
        forward: From ``(weights, *others)`` to the loss's terms, ``[value]`` or ``[sum, weight]``, and any other tree.
            The first of ``others`` is the batch's arrays. All arguments are shapes.
        trained: The numbers of the weights whose gradients are wanted.
        cotangents: Those of a sum and a weight, where they are inputs. Otherwise the loss is their quotient.
        will_be_cut: Whether the graph is for ``cut_batch``.
        sizes: ``share`` and ``layouts``, as ``rematerialised`` takes them.
    """

    def traced(scans: bool, replayed: bool = False) -> tuple[Graph, Any]:
        def gradient(weights: list[Any], others: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            def of_trained(values: list[Any]) -> Any:
                new = dict(zip(trained, values, strict=True))
                given = [new.get(i, x) for i, x in enumerate(weights)]
                if remat is False and tile is None and not scans and not replayed:
                    return forward(given, *others)
                return rematerialised(forward, given, *others, remat=remat, scans=scans, largest=tile, **sizes)

            terms, pullback, rest = jax.vjp(of_trained, [weights[i] for i in trained], has_aux=True)
            cotangents = cotangents or ([jnp.ones_like(*terms)] if len(terms) == 1 else quotient_cotangents(*terms))
            return terms, pullback([x.astype(term.dtype) for x, term in zip(cotangents, terms, strict=True)])[0], rest

        graph, (*_, rest) = trace(gradient, weights, others, cotangents)
        return graph, rest

    graph, rest = traced(scans=False)
    if remat is False and tile is None and has_counted_loop(graph):  # which a replay makes a scan over the weights
        graph, rest = traced(scans=False, replayed=True)
    if will_be_cut and remat is not True and _rows_meet_in_layers(graph, len(weights), len(others[0])):
        graph, rest = traced(scans=True)
    return graph, rest


def _rows_meet_in_layers(graph: Graph, weights: int, arrays: int) -> bool:
    """Such a scan takes all rows through one layer before the next, so it would keep the whole batch's residuals."""
    scans = [op for op, _ in walk(graph) if op.name == "scan" and has_product(op)]
    batch = graph.inputs[weights : weights + arrays]
    return bool(scans) and row_count(batch) > 1 and not follow_rows(graph, batch).opened.isdisjoint(scans)


def quotient_cotangents(total: Any, weight: Any) -> list[Any]:
    """The derivatives of ``total / weight`` by each, and zeros where the weight is zero."""
    total = total.astype(wide(total.dtype))
    inverse = divide_or_zero(jnp.ones_like(total), weight)
    return [inverse, -total * inverse * inverse]


def divide_or_zero(total: Any, weight: Any) -> Any:
    is_empty = weight == 0
    return jnp.where(is_empty, 0, total / jnp.where(is_empty, 1, weight).astype(total.dtype))


def drop_last_casts(graph: Graph, results: range) -> None:
    """Leave out a sum's last cast to a narrower type, so that it is rounded once, after all of it is added up."""
    casts = {op.outputs[0]: op.inputs[0] for op in graph.ops if op.name == "convert_element_type"}
    for i in results:
        result = graph.outputs[i]
        source = casts.get(result)
        if source is not None and jnp.issubdtype(source.dtype, jnp.floating) and source.nbytes > result.nbytes:
            graph.outputs[i] = source
    read = {*graph.outputs, *(value for op in graph.ops for value in op.inputs)}
    graph.ops = [op for op in graph.ops if op.name != "convert_element_type" or op.outputs[0] in read]
