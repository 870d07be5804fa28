"""Cutting the operands of a large value, where only a slice of it is read. It is a pass on the forward graph.

A slice moves every position, so no loop over tiles can pass through it. The usual shift of a language model::

    (x @ table)[:, :-1]   ->   x[:, :-1] @ table

The slice moves back through light ops, and stops at the operands of the product that made the large value.
"""

import functools
from collections import defaultdict
from typing import Any

import jax
import numpy as np

from jaxlayout.graph import primitives, randomness
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.replace import replaceable, replaced
from jaxlayout.graph.rules import rule
from jaxlayout.graph.subgraphs import pruned
from jaxlayout.layout.specs import dims_of

Window = frozenset[tuple[int, int, int]]
"""The dimensions that are cut, each with its start and stop. Empty for the whole value."""

_WHOLE: Window = frozenset()
_BARRIERS = ("redistribute", "slice", "tile")


def with_slices_first(graph: Graph, large: set[Value]) -> Graph:
    """``graph`` with no more made of each ``large`` value than its slices read. With no such value, the same object."""
    slices = {op for op in replaceable(graph, ["slice"]) if op.inputs[0] in large}
    if not slices:
        return graph
    replacements: dict[Op, Any] = {}

    def visit(body: Graph) -> None:
        ops = pruned(body, body.outputs, keeps_effects=True).ops
        wanted, made = _windows(body, ops, slices, large)
        if made:
            replacements.update({op: functools.partial(_unused, op) for op in set(body.ops).difference(ops)})
        for op in ops:
            if not made.keys().isdisjoint(op.inputs + op.outputs):
                replacements[op] = functools.partial(_run, op, wanted[op], made)
            for inner in op.bodies if op.can_rebuild else ():
                visit(inner)

    visit(graph)
    return replaced(graph, replacements)


def _windows(
    graph: Graph, ops: list[Op], slices: set[Op], large: set[Value]
) -> tuple[dict[Op, list[Window]], dict[Value, Window]]:
    """What some ops take of each operand; and the values of which only a window is made."""
    read: dict[Value, set[Window]] = defaultdict(set, {value: {_WHOLE} for value in graph.outputs})
    wanted: dict[Op, list[Window]] = {}
    made: dict[Value, Window] = {}
    for op in reversed(ops):
        own = read[op.outputs[0]] if len(op.outputs) == 1 else set()
        may_shorten = len(own) == 1 and (not is_heavy(op) or op.outputs[0] in large)
        if may_shorten and (operands := _of_operands(op, *own)) is not None:
            wanted[op], (made[op.outputs[0]],) = operands, own
        elif op in slices and (window := primitives.slice_window(op)):
            wanted[op] = [frozenset(window)]
        for value, want in zip(op.inputs, wanted.get(op) or [_WHOLE] * len(op.inputs), strict=True):
            read[value].add(_WHOLE if is_heavy(op) else want)
    return wanted, made


def _of_operands(op: Op, window: Window) -> list[Window] | None:
    """The windows of the operands from which the op makes that window of its result, if it can."""
    if not window or op.bodies or op.has_effects or randomness.is_random(op) or op.name in _BARRIERS:
        return None
    found, cuts = rule(op), {}
    for dim, start, stop in window:
        factor = found.outputs[0][dim]
        if factor is None or factor in found.indexed | found.need_replication_factors:
            return None
        for x, factors in zip(op.inputs + op.outputs, found.inputs + found.outputs, strict=True):
            typed = dims_of(x.aval.sharding.spec, len(x.shape))  # a dimension on an Explicit axis cannot be sliced
            sides = [(size, axes) for f, size, axes in zip(factors, x.shape, typed, strict=True) if f == factor]
            if sides not in ([], [(found.sizes[factor], ())]):
                return None
        cuts[factor] = start, stop
    return [frozenset((d, *cuts[f]) for d, f in enumerate(factors) if f in cuts) for factors in found.inputs]


def _run(op: Op, wanted: list[Window], made: dict[Value, Window], *args: Any) -> list[Any]:
    xs = [x if value in made else _cut(x, want) for value, want, x in zip(op.inputs, wanted, args, strict=True)]
    (result,) = op.outputs
    if result not in made:  # the slice itself, whose work is done
        return xs
    lengths = {dim: stop - start for dim, start, stop in made[result]}
    shape = tuple(lengths.get(d, size) for d, size in enumerate(result.shape))
    return op.apply(*xs, **primitives.resized_params(op, list(map(np.shape, xs)), [shape]))


def _unused(op: Op, *_: Any) -> list[None]:
    """An op that nothing reads is left out, since its operands may now be shorter."""
    return [None] * len(op.outputs)


def _cut(x: Any, window: Window) -> Any:
    for dim, start, stop in sorted(window):
        x = jax.lax.slice_in_dim(x, start, stop, axis=dim)
    return x
