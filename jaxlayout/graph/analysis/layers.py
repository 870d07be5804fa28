"""Finding the layers of an unrolled model: the stretches between two points where few bytes are live."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.rules import PRODUCTS
from jaxlayout.graph.subgraphs import last_reads
from jaxlayout.graph.walk import walk

REACH = 6
"""A point is compared with those up to this many products away, which covers an attention block."""


def has_product(op: Op) -> bool:
    return op.name in PRODUCTS or any(inner.name in PRODUCTS for body in op.bodies for inner, _ in walk(body))


def narrow_points(graph: Graph, counts: Callable[[Value], bool]) -> list[int]:
    """The positions before which the values that ``counts`` accepts take about the fewest bytes of any nearby.

    There is at most one between two products. In a transformer they are where only the residual stream is live::

        x | qkv, scores, mix, out | up, down | qkv, ...
    """
    last, changes = last_reads(graph), np.zeros(len(graph.ops) + 2, np.int64)
    for position, op in enumerate(graph.ops):
        for value in op.outputs:
            if value in last and counts(value):
                changes[position + 1] += value.nbytes
                changes[last[value] + 1] -= value.nbytes
    live = changes.cumsum()
    products = [position for position, op in enumerate(graph.ops) if has_product(op)]
    # Of equal points, the first leaves a layer's casts and norms to that layer.
    best = [start + 1 + int(live[start + 1 : stop + 1].argmin()) for start, stop in itertools.pairwise(products)]
    return [
        point
        for i, point in enumerate(best)
        if live[point] <= 1.1 * live[best[max(i - REACH, 0) : i + REACH + 1]].min()
    ]


def whole_layers(graph: Graph, points: list[int]) -> list[int]:
    """``points`` without those inside a layer that repeats, such as the one between its attention and its MLP."""

    def products(start: int, stop: int) -> Hashable:
        return tuple(tuple(x.shape for x in op.inputs) for op in graph.ops[start:stop] if has_product(op))

    kinds = [products(*span) for span in itertools.pairwise([0, *points, len(graph.ops)])]
    kind, repeats = Counter(kinds).most_common(1)[0]
    starts = [i for i, own in enumerate(kinds) if own == kind]
    periods = {b - a for a, b in itertools.pairwise(starts)}
    if repeats < 2 or len(periods) > 1:
        return points
    inner = {start + i for start in starts for i in range(1, min(periods))}
    return [point for stretch, point in enumerate(points, 1) if stretch not in inner]
