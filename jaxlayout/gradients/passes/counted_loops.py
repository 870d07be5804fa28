"""Loops that pick each layer's weights by their counter become scans over those weights::

    fori_loop(0, n, lambda i, x: layer(x, w[i]), x)    ->    scan(layer, x, w)

In the first form every trip adds to a gradient as large as all of ``w``. In the second, each trip makes one layer's,
which can be reduced at once, and every later pass sees the layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups, scan_options, trace
from jaxlayout.graph.walk import replay, walk

_INTEGER_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    **dict.fromkeys(["convert_element_type", "stage"], lambda x: x),
}
_CHECKPOINTS = ("checkpoint", "remat2")

Entries = dict[Op, tuple[Value, range]]
"""For each op that takes one entry of a stack on each trip: the stack, as the loop's operand, and the entries."""


def has_counted_loop(graph: Graph) -> bool:
    return bool(_Loops(graph).entries)


def with_scanned_weights(graph: Graph) -> Graph:
    loops = _Loops(graph)
    if not loops.entries:
        return graph
    return trace(lambda *xs: loops.run(graph, xs, {}), *(value.aval for value in graph.inputs))[0]


class _Loops:
    def __init__(self, graph: Graph) -> None:
        self._makers = {value: op for op, _ in walk(graph) for value in op.outputs}
        scans = [op for op, enclosing in walk(graph) if op.name == "scan" and all(x.can_rebuild for x in enclosing)]
        self.entries = {op: found for op in scans if op.trips and (found := self._entries(op))}

    def run(self, graph: Graph, args: Sequence[Any], taken: dict[Op, Any]) -> list[Any]:
        def run_op(op: Op, xs: list[Any]) -> list[Any]:
            if op in taken:
                with op.context():
                    return [taken[op][None]]
            if op in self.entries:
                with op.context():
                    return self._scan(op, xs, taken)
            if any(inner in self.entries or inner in taken for body in op.bodies for inner, _ in walk(body)):
                return op.rebuild(xs, lambda body, ys: self.run(body, ys, taken))
            return op.apply(*xs)

        return replay(graph, args, run_op)

    def _scan(self, op: Op, args: list[Any], taken: dict[Op, Any]) -> list[Any]:
        (constants, carried), entries = scan_groups(op), self.entries[op]
        stacks = {pair: _taken(args[op.inputs.index(pair[0])], pair[1]) for pair in dict.fromkeys(entries.values())}

        def trip(carry: list[Any], xs: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            own = dict(zip(stacks, xs[1], strict=True))
            picked = taken | {reader: own[pair] for reader, pair in entries.items()}
            results = self.run(op.bodies[0], [*args[:constants], *carry, *xs[0]], picked)
            return results[:carried], results[carried:]

        sliced = args[constants + carried :], list(stacks.values())
        carry, stacked = jax.lax.scan(trip, args[constants : constants + carried], sliced, **scan_options(op))
        return carry + stacked

    def _entries(self, loop: Op) -> Entries:
        (body,), (constants, _) = loop.bodies, scan_groups(loop)
        stacks = dict(zip(body.inputs[:constants], loop.inputs, strict=False))
        known, found = self._counters(loop), Entries()

        def visit(graph: Graph) -> None:
            for op in graph.ops:
                operands = [known.get(value, _integers(value)) for value in op.inputs]
                if op.name in _CHECKPOINTS:
                    known.update({x.target: known[x.source] for x in op.entries if x.source in known})
                    stacks.update({x.target: stacks[x.source] for x in op.entries if x.source in stacks})
                    visit(op.bodies[0])
                elif op.name in _INTEGER_OPS and not op.outputs[0].shape and all(x is not None for x in operands):
                    known[op.outputs[0]] = np.asarray(_INTEGER_OPS[op.name](*operands)).astype(op.outputs[0].dtype)
                elif op.name == "dynamic_slice" and op.inputs[0] in stacks and operands[1] is not None:
                    stack, index = op.inputs[0], np.broadcast_to(operands[1], loop.trips)
                    is_entry = len(stack.shape) > 1 and op.outputs[0].shape == (1, *stack.shape[1:])
                    if is_entry and (entries := _as_range(index, stack.shape[0])):
                        found[op] = stacks[stack], entries

        if known:
            visit(body)
        return found

    def _counters(self, loop: Op) -> dict[Value, np.ndarray]:
        """The body's inputs that count, each with its value on every trip, in the order of the loop's sliced inputs."""
        (body,), (constants, carried), found = loop.bodies, scan_groups(loop), {}
        trips = np.arange(loop.trips)
        for i, (outer, inner) in enumerate(zip(loop.inputs, body.inputs, strict=True)):
            if inner.shape or i < constants:
                continue
            given = _integers(outer)
            if i >= constants + carried:
                is_iota = outer in self._makers and self._makers[outer].name == "iota"
                values = trips if is_iota else given
            else:
                step = self._makers.get(body.outputs[i - constants])
                stride = _integers(step.inputs[1]) if step and step.name == "add" and step.inputs[0] is inner else None
                order = trips[::-1] if scan_options(loop)["reverse"] else trips
                values = None if given is None or stride is None else given + stride * order
            if values is not None and jax.dtypes.issubdtype(inner.dtype, np.integer):
                found[inner] = values
        return found


def _integers(value: Value) -> np.ndarray | None:
    """The contents of a constant, if they are integers and known now."""
    if not value.is_constant or isinstance(value.contents, jax.core.Tracer | jax.Ref) or len(value.shape) > 1:
        return None
    return np.asarray(value.contents) if jax.dtypes.issubdtype(value.dtype, np.integer) else None


def _as_range(index: np.ndarray, size: int) -> range | None:
    """The indices, if they are within bounds and evenly spaced."""
    stride = int(index[1]) - int(index[0]) if len(index) > 1 else 1
    found = range(int(index[0]), int(index[0]) + stride * len(index), stride or 1)
    return found if list(found) == index.tolist() and 0 <= index.min() <= index.max() < size else None


def _taken(stack: Any, entries: range) -> Any:
    rising = entries if entries.step > 0 else entries[::-1]
    if len(entries) < stack.shape[0]:
        stack = jax.lax.slice_in_dim(stack, rising[0], rising[-1] + 1, rising.step)
    return stack if entries.step > 0 else jax.lax.rev(stack, [0])
