"""Slicing the operands of a large product in place of its result. It is a pass on the forward graph.

A slice moves every position, so no loop over tiles can pass through it. The usual shift of a language model::

    (x @ table)[:, :-1]   ->   x[:, :-1] @ table

Each slice gets a product of its own, with the light ops that follow it. No weight is sliced, since it may be split.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlayout.graph import primitives
from jaxlayout.graph.analysis.layers import is_checkpoint
from jaxlayout.graph.analysis.splits import JOINS, Place, split_at
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.replace import replaceable, rewritten
from jaxlayout.graph.rules import DENSE_PRODUCTS, rule
from jaxlayout.graph.subgraphs import pruned
from jaxlayout.graph.walk import Values, holds, walk
from jaxlayout.layout.specs import dims_of

_MOST_SLICES, _MOST_OPS = 4, 32
"""Of one value; and between a product and a slice."""


class _Window(NamedTuple):
    """Entries ``start`` to ``stop`` of a dimension of ``length`` entries, which lies at ``place``."""

    place: Place
    length: int
    start: int
    stop: int

    def shape(self, whole: tuple[int, ...], *sizes: int) -> tuple[int, ...]:
        dim, major, minor = self.place
        return *whole[:dim], *(sizes or [major * (self.stop - self.start) * minor]), *whole[dim + 1 :]

    def of(self, x: Any) -> Any:
        (dim, major, minor), whole = self.place, jnp.shape(x)
        if major == 1:
            return jax.lax.slice_in_dim(x, self.start * minor, self.stop * minor, axis=dim)
        x = jnp.reshape(x, self.shape(whole, major, self.length * minor))
        return jax.lax.slice_in_dim(x, self.start * minor, self.stop * minor, axis=dim + 1).reshape(self.shape(whole))


def with_slices_first(graph: Graph, large: set[Value], activations: set[Value]) -> Graph:
    """``graph`` with one dimension of each slice of a ``large`` value moved. With none to move, the same object."""
    mover = _Mover(graph, large, activations)
    if not mover.moved:
        return graph
    new = rewritten(graph, mover.run)
    return pruned(new, new.outputs, keeps_effects=True)


class _Mover:
    def __init__(self, graph: Graph, large: set[Value], activations: set[Value]) -> None:
        self._large, self._activations = large, activations
        self._makers = {value: op for op, _ in walk(graph) for value in op.outputs}
        self._known: dict[tuple[Value, _Window], bool] = {}
        slices = [op for op in replaceable(graph, ["slice"]) if op.inputs[0] in large]
        counts = Counter(value for value, _ in {(op.inputs[0], tuple(_windows(op))) for op in slices})
        self.moved = {
            op: window
            for op in slices
            for window in _windows(op)
            if counts[op.inputs[0]] <= _MOST_SLICES and self._reaches_product(op.inputs[0], window)
        }

    def _reaches_product(self, value: Value, window: _Window, depth: int = 0) -> bool:
        """Whether that window of the value can be made from a window of a large product."""
        if (value, window) not in self._known:
            op = self._makers.get(value)
            if op is None or op.has_effects or depth > _MOST_OPS:
                found = False
            elif is_checkpoint(op):
                found = self._reaches_product(op.bodies[0].outputs[op.outputs.index(value)], window, depth + 1)
            elif op.name in DENSE_PRODUCTS:
                cut = _operand_windows(op, window)
                found = bool(cut) and value in self._large and all(op.inputs[at] in self._activations for at in cut)
            else:
                cut = _operand_windows(op, window)
                found = any(self._reaches_product(op.inputs[at], each, depth + 1) for at, each in cut.items())
            self._known[value, window] = found
        return self._known[value, window]

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        return self._evaluated(graph, args).read(graph.outputs)

    def _evaluated(self, graph: Graph, args: Sequence[Any]) -> Values:
        values, parts = Values(zip(graph.inputs, args, strict=True)), dict[tuple[Value, _Window], Any]()
        for op in graph.ops:
            if op in self.moved:
                x = self._part(op.inputs[0], self.moved[op], values, parts)
                with op.context(), op.settings():
                    for window in set(_windows(op)) - {self.moved[op]}:
                        x = window.of(x)
                values[op.outputs[0]] = x
            elif holds(op, self.moved.__contains__):
                with op.settings():
                    values.write(op.outputs, op.rebuild(values.read(op.inputs), self.run))
            else:
                values.write(op.outputs, op.apply(*values.read(op.inputs)))
        return values

    def _part(self, value: Value, window: _Window, values: Values, parts: dict[tuple[Value, _Window], Any]) -> Any:
        """That window of a value that reaches a product. ``parts`` has those that are made already."""
        op = self._makers[value]

        def operand(x: Value, own: _Window | None) -> Any:
            if own and op.name not in DENSE_PRODUCTS and self._reaches_product(x, own):
                return self._part(x, own, values, parts)
            with op.context(), op.settings():
                return own.of(values[x]) if own else values[x]

        def in_checkpoint(body: Graph, xs: list[Any]) -> list[Any]:
            return [self._part(body.outputs[op.outputs.index(value)], window, self._evaluated(body, xs), {})]

        if (value, window) not in parts and is_checkpoint(op):
            (parts[value, window],) = op.rebuild(values.read(op.inputs), in_checkpoint)
        elif (value, window) not in parts:
            xs = list(map(operand, op.inputs, map(_operand_windows(op, window).get, range(len(op.inputs)))))
            resized = primitives.resized_params(op, list(map(jnp.shape, xs)), [window.shape(value.shape)])
            (parts[value, window],) = op.apply(*xs, **resized)
        return parts[value, window]


def _windows(op: Op) -> list[_Window]:
    return [_Window(Place(d), op.inputs[0].shape[d], start, stop) for d, start, stop in primitives.slice_borders(op)]


def _operand_windows(op: Op, window: _Window) -> dict[int, _Window]:
    """By operand, the windows from which the op makes that window of its result. Empty if it cannot."""
    if op.bodies or len(op.outputs) != 1 or op.name in ("random_bits", "redistribute"):
        return {}
    if op.name in JOINS and rule(op).outputs[0][window.place.dim] is None:
        return {}
    split = split_at(op, len(op.inputs), window.place, window.length, padded=False)
    found = {at: x for at, x in enumerate(split.inputs if split else ()) if isinstance(x, Place)}
    types = [dims_of(op.inputs[at].aval.sharding.spec, len(op.inputs[at].shape))[x.dim] for at, x in found.items()]
    # JAX does not slice a dimension that an Explicit axis splits.
    return {} if any(types) else {at: window._replace(place=place) for at, place in found.items()}
