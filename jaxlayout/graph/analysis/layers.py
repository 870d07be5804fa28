"""The layers of a model: the bodies of its scans, and in unrolled code the ops between two narrow points.

At a narrow point few bytes are live. In a transformer, that is where there is only the residual stream::

    x | qkv, scores, mix, out | up, down | qkv, ...
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups
from jaxlayout.graph.primitives import own_params
from jaxlayout.graph.subgraphs import last_reads, subgraph
from jaxlayout.graph.walk import downstream, walk

REACH = 6
"""A point is compared with those up to this many products away, which covers an attention block."""


@dataclass(eq=False)
class Layer:
    """Consecutive ops of one graph. Those that come between two loops may have no product."""

    graph: Graph
    """Its inputs include the constants that are not plain scalars. Its outputs are the values that are read later."""
    parent: Graph
    enclosing: tuple[Op, ...]
    holder: Op | None = None
    """Its only op, if that is a loop or call with layers of its own, or the user's checkpoint."""
    is_output: bool = False
    """Whether it is the model's last product alone, as the logits are."""
    twin: Layer = field(init=False)
    """The first layer that does the same to inputs of the same types, up to custom derivatives. Often itself."""

    @property
    def trips(self) -> int:
        return int(np.prod([op.trips for op in self.enclosing]))

    @functools.cached_property
    def products(self) -> list[Op]:
        return products_in(self.graph.ops)


class Layers:
    """The layers of a graph, at any depth. ``counts`` says which values count towards the bytes that are live."""

    def __init__(self, graph: Graph, counts: Callable[[Value], bool]) -> None:
        self.graph, self._counts = graph, counts

    @classmethod
    def of_loss(cls, graph: Graph, weights: Iterable[Value]) -> Layers:
        """The layers of a forward pass, which are told apart by its activations."""
        activations = downstream(graph, set(graph.inputs).difference(weights))
        return cls(graph, lambda value: value in activations and len(value.shape) > 1 and is_float(value))

    def __iter__(self) -> Iterator[Layer]:
        """In order, the layers that have a product and hold no others."""
        return self._innermost(self.graph)

    def of(self, graph: Graph) -> list[Layer]:
        """All the ops of the graph, or of a holder's body, in layers."""
        return self._layers[graph]

    @functools.cached_property
    def _layers(self) -> dict[Graph, list[Layer]]:
        found = dict(self._divide(self.graph, ()))
        firsts: dict[Hashable, Layer] = {}
        for layer in (layer for layers in found.values() for layer in layers):
            key = (fingerprint(layer.graph), *map(self._counts, layer.graph.inputs)) if not layer.holder else layer
            layer.twin = firsts.setdefault(key, layer)
        graph: Graph | None = self.graph
        while graph and (final := next((layer for layer in reversed(found[graph]) if layer.products), None)):
            final.is_output = len(final.products) == 1 and not final.holder and final.trips == 1
            graph = final.holder.bodies[-1] if final.holder and final.holder.bodies[-1] in found else None
        return found

    def _divide(self, graph: Graph, enclosing: tuple[Op, ...]) -> Iterator[tuple[Graph, list[Layer]]]:
        total, borders, holders = len(products_in(graph.ops)), {0, len(graph.ops)}, {}
        if not (enclosing and enclosing[-1].name == "scan" and _is_one_layer(graph)):
            holders = {at: op for at, op in enumerate(graph.ops) if is_checkpoint(op) or _holds_layers(op, total)}
            borders |= {
                *holders,
                *(at + 1 for at in holders),
                *self._borders(graph),
            }
        last, layers = last_reads(graph), []
        for start, stop in itertools.pairwise(sorted(borders)):
            ops = graph.ops[start:stop]
            outputs = [value for op in ops for value in op.outputs if last.get(value, 0) >= stop]
            layers.append(Layer(subgraph(ops, outputs, takes_constants=True), graph, enclosing, holders.get(start)))
        yield graph, layers
        for op in holders.values():
            for body in () if is_checkpoint(op) else op.bodies:
                yield from self._divide(body, (*enclosing, op))

    def _borders(self, graph: Graph) -> list[int]:
        """The last layer ends as soon after its last product as it is as narrow as it was before it."""
        live = _live_bytes(graph, self._counts)
        points = _narrow_points(graph, live)
        final = max((at for at, op in enumerate(graph.ops) if has_product(op)), default=0)
        ends = (at for at in range(final + 1, len(graph.ops)) if points and live[at] <= live[points[-1]])
        return [*_between_repeats(graph, points), *itertools.islice(ends, 1)]

    def _innermost(self, graph: Graph) -> Iterator[Layer]:
        for layer in self.of(graph):
            if layer.holder is None and layer.products:
                yield layer
            for body in layer.holder.bodies if layer.holder and not is_checkpoint(layer.holder) else ():
                yield from self._innermost(body)


def narrow_points(graph: Graph, counts: Callable[[Value], bool]) -> list[int]:
    """The positions before which about the fewest bytes of any nearby are live; at most one between two products."""
    return _narrow_points(graph, _live_bytes(graph, counts))


def _live_bytes(graph: Graph, counts: Callable[[Value], bool]) -> np.ndarray:
    last, changes = last_reads(graph), np.zeros(len(graph.ops) + 2, np.int64)
    for position, op in enumerate(graph.ops):
        for value in op.outputs:
            if value in last and counts(value):
                changes[position + 1] += value.nbytes
                changes[last[value] + 1] -= value.nbytes
    return changes.cumsum()


def _narrow_points(graph: Graph, live: np.ndarray) -> list[int]:
    products = [position for position, op in enumerate(graph.ops) if has_product(op)]
    # Of equal points, the first leaves a layer's casts and norms to that layer.
    best = [start + 1 + int(live[start + 1 : stop + 1].argmin()) for start, stop in itertools.pairwise(products)]
    return [
        point
        for i, point in enumerate(best)
        if live[point] <= 1.1 * live[best[max(i - REACH, 0) : i + REACH + 1]].min()
    ]


def is_float(value: Value) -> bool:
    return value.dtype is not None and jnp.issubdtype(value.dtype, jnp.inexact)


def ops_within(ops: Iterable[Op]) -> Iterator[Op]:
    """The ops, each followed by those in its bodies at any depth."""
    for op in ops:
        yield op
        for body in op.bodies:
            yield from (inner for inner, _ in walk(body))


def products_in(ops: Iterable[Op]) -> list[Op]:
    """The matmuls, convolutions and kernels among the ops, at any depth."""
    return list(filter(is_heavy, ops_within(ops)))


def has_product(op: Op) -> bool:
    return any(map(is_heavy, ops_within([op])))


def is_layer_loop(op: Op) -> bool:
    """Whether the op is a scan that takes a matrix for each trip and multiplies, as one over layers does."""
    if op.name != "scan":
        return False
    return any(len(value.shape) > 2 for value in op.inputs[sum(scan_groups(op)) :]) and has_product(op)


def within_layer(*_: Any, **__: Any) -> bool:
    """The policy of the checkpoints that jaxlayout puts round part of a layer. It saves nothing."""
    return False


def is_checkpoint(op: Op) -> bool:
    """Whether the op is a ``jax.checkpoint`` that may stand for a layer's."""
    return op.name in ("checkpoint", "remat2") and op.params["policy"] is not within_layer


def _is_one_layer(body: Graph) -> bool:
    """A checkpoint or an effect in a scan's body divides it, so that the rest can be recomputed."""
    return not any(is_checkpoint(op) or op.has_effects for op in ops_within(body.ops))


def _holds_layers(op: Op, products: int) -> bool:
    """A call that has only a few of its graph's ``products`` is part of a layer."""
    if op.name == "scan":
        return has_product(op)
    if op.name not in ("cond", "jit", "shard_map") or not op.can_rebuild:
        return False
    inside = list(ops_within([op]))
    return 2 * len(products_in([op])) > products or any(map(is_layer_loop, inside)) or any(map(is_checkpoint, inside))


def _between_repeats(graph: Graph, points: list[int]) -> list[int]:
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
    return [point for part, point in enumerate(points, 1) if part not in inner]


def fingerprint(graph: Graph) -> Hashable:
    """Equal for two graphs that apply the same ops in the same order. It does not see custom derivatives' rules."""
    numbers: dict[Value, int] = {}

    def made(values: Sequence[Value]) -> Hashable:
        numbers.update({value: len(numbers) + i for i, value in enumerate(values)})
        return tuple(value.aval for value in values)

    def read(value: Value) -> Hashable:
        if value in numbers:
            return numbers[value]
        is_literal = not value.shape and not isinstance(value.contents, jax.Array | jax.core.Tracer | jax.Ref)
        return value.aval, np.asarray(value.contents).tobytes() if is_literal else id(value.contents)

    def of_op(op: Op) -> Hashable:
        settings = own_params(op), *(op.params.get(key) for key in ("mesh", "policy"))
        return op.name, settings, tuple(map(read, op.inputs)), tuple(map(fingerprint, op.bodies)), made(op.outputs)

    return made(graph.inputs), tuple(map(of_op, graph.ops)), tuple(map(read, graph.outputs))
