"""Applying last a factor that only scales the cotangent.

The cotangent of ``sqrt(errors.mean())`` is known only after the whole forward pass, which would then have to run again
for the backward pass. But the backward pass is linear in it. So it runs at once with a cotangent of 1, and the
gradients are multiplied afterwards. Linearity is checked, since a custom derivative need not have it.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxlayout.gradients.context import Context
from jaxlayout.graph import explicit, primitives
from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.analysis.independence import Independence, is_transparent
from jaxlayout.graph.analysis.layers import is_float, ops_within
from jaxlayout.graph.analysis.linearity import operand_groups
from jaxlayout.graph.analysis.regions import Region, regions
from jaxlayout.graph.analysis.rows import follow_rows, row_count
from jaxlayout.graph.jaxpr import Graph, Op, Value, retraced
from jaxlayout.graph.kernels.declared import KERNEL
from jaxlayout.graph.walk import SEPARATE, Values, downstream, propagate, spreader, walk


def scale_last(graph: Graph, context: Context) -> Graph:
    batch = list(context.batch_of(graph))
    if not context.whole_batch or context.microbatches == 1 or row_count(batch) < 2:
        return graph
    apart = follow_rows(graph, batch)
    after_layers = downstream(graph, (y for op, _ in walk(graph) if is_heavy(op) for y in op.outputs))
    late = downstream(graph, (x.value for x in apart.meetings() if x.value in after_layers))
    factors = [y for op in graph.ops for y in op.outputs if y in late and not y.shape and is_float(y)]
    for factor in factors:
        if apart.form(factor) is None and (scaling := _Scaling(apart, factor)).is_possible:
            changed = retraced(graph, lambda args, scaling=scaling: scaling.run(args, context))  # type: ignore[misc]
            if _work(follow_rows(changed, list(context.batch_of(changed))), context) < _work(apart, context):
                return changed
    return graph


def _work(apart: Independence, context: Context) -> float:
    loops = (step for step in regions(apart.graph, apart, context.microbatches) if isinstance(step, Region))
    return sum(flops(op) for loop in loops for op in loop.ops if any(map(is_heavy, ops_within([op]))))


class _Scaling:
    """The values that are multiples of ``factor``."""

    def __init__(self, apart: Independence, factor: Value) -> None:
        self._graph, self._factor, self._scaled = apart.graph, factor, {factor}
        self._zeros = _zeros(self._graph)
        self._outer = set(self._graph.ops)
        propagate(self._graph, self._offer, spreader(self._scaled), enter=is_transparent)
        self._passing = {op for op, _ in walk(self._graph) if is_transparent(op) or self._passes(op)}
        links = (link for op, _ in walk(self._graph) for link in (*op.entries, *op.carries, *op.exits))
        stopped = [(op, around) for op, around in walk(self._graph) if op not in self._passing]
        self.is_possible = (
            any(is_heavy(op) and not self._scaled.isdisjoint(op.outputs) for op, _ in walk(self._graph))
            and all(self._is_multiple(link.source) for link in links if link.target in self._scaled)
            and all(self._may_stop(op, bool(around), apart) for op, around in stopped)
            and all(is_float(x) and jnp.finfo(x.dtype).maxexp >= 128 for x in self._scaled)  # float16 may overflow
        )

    def _is_multiple(self, value: Value) -> bool:
        return value in self._scaled or value in self._zeros or primitives.is_zero(value)

    def _passes(self, op: Op) -> bool:
        if op.name in SEPARATE:
            return True
        scaled = {at for at, value in enumerate(op.inputs) if value in self._scaled}
        # A declared kernel may work in float16 inside.
        groups = operand_groups(op) if scaled and not op.bodies and op.name != KERNEL else ()
        return any(scaled <= set(group) and all(self._is_multiple(op.inputs[at]) for at in group) for group in groups)

    def _offer(self, op: Op) -> None:
        if op.name in SEPARATE:
            self._scaled.update([y for x, y in zip(op.inputs, op.outputs, strict=True) if x in self._scaled])
        elif self._passes(op):
            self._scaled.update(op.outputs)
        elif op.name in ("add", "add_any") and op not in self._outer and not self._scaled.isdisjoint(op.inputs):
            self._scaled.update(op.outputs)  # the other term may be a carry, which is checked once all are known

    def _may_stop(self, op: Op, is_nested: bool, apart: Independence) -> bool:
        """An op that needs true values gets them multiplied, which can be done for a sum outside all loops."""
        read = self._scaled.intersection(op.inputs)
        is_free = self._scaled.isdisjoint(set(op.outputs) - {self._factor})
        return is_free and not (read and (is_nested or not read.isdisjoint(apart.places)))

    def run(self, args: Sequence[Any], context: Context) -> list[Any]:
        values, factor = Values(zip(self._graph.inputs, args, strict=True)), list[Any]()

        def true(value: Value) -> Any:
            return values[value] * factor[0].astype(value.dtype) if value in self._scaled else values[value]

        for op in self._graph.ops:
            with op.context():
                xs = values.read(op.inputs) if op in self._passing else list(map(true, op.inputs))
            values.write(op.outputs, explicit.run(op, xs, context.mesh))
            if self._factor in op.outputs:
                factor.append(values[self._factor])
                values[self._factor] = jnp.ones_like(factor[0])
        return list(map(true, self._graph.outputs))


def _zeros(graph: Graph) -> set[Value]:
    zeros: set[Value] = set()
    for op, _ in walk(graph):
        carried = {link.target for link in op.carries}
        zeros.update(x.target for x in op.entries if x.target not in carried and x.source in zeros)
        if op.name == "broadcast_in_dim" and (primitives.is_zero(op.inputs[0]) or op.inputs[0] in zeros):
            zeros.update(op.outputs)
    return zeros
