"""Steering XLA round operators that it gets wrong on split arrays. For convolutions, see ``local.py``.

``tests/gradients/test_compiler_faults.py`` shows each fault in plain JAX.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh

from jaxlayout import compat
from jaxlayout.gradients.context import Context
from jaxlayout.graph.analysis.layers import is_float
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.primitives import padding
from jaxlayout.graph.refs import is_ref
from jaxlayout.graph.replace import replaceable, replaced
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh

_FAULTY = ("select_and_scatter_add", "fft", "conv_general_dilated")


def holds_fault(op: Op) -> bool:
    """Whether an op's bodies must be entered even where they need no collective, to steer an operator in them."""
    return any(inner.name in _FAULTY or crops(inner) for body in op.bodies for inner, _ in walk(body))


def steered(op: Op, arrays: list[Any], mesh: AnyMesh) -> list[Any]:
    """The op's operands, or its results, in a form in which it is compiled correctly."""
    if op.name == "select_and_scatter_add":
        # Max pooling's gradient is wrong where its windows overlap along a split dimension.
        dims = [() if factor is None else None for factor in rule(op).outputs[0]]
        return [specs.constrain_open(x, [None] * (jnp.ndim(x) - len(dims)) + dims, mesh) for x in arrays]
    if op.name == "fft":
        # The CPU compiler may hand an FFT a transposed array, which it then refuses to run.
        return [jax.lax.platform_dependent(x, cpu=_row_major, default=lambda x: x) for x in arrays]
    return arrays


def crops(op: Op) -> bool:
    """Whether it is a ``pad`` by a negative amount, as the gradient of every ``pad`` is."""
    return op.name == "pad" and any(min(before, after) < 0 for before, after, _ in padding(op))


def padded_and_sliced(op: Op, x: Any, fill: Any) -> Any:
    """The result of a ``pad`` that crops. Where XLA splits one, it gives wrong values or aborts."""
    x = jax.lax.pad(x, fill, [(max(before, 0), max(after, 0), between) for before, after, between in padding(op)])
    starts = [max(-before, 0) for before, _, _ in padding(op)]
    ends = [size + min(after, 0) for size, (_, after, _) in zip(x.shape, padding(op), strict=True)]
    return jax.lax.slice(x, starts, ends)


def delay_recomputation(graph: Graph, context: Context) -> Graph:
    """Make each unrolled layer's recomputation depend on its cotangent, for a compiler that does not keep barriers.

    Such a compiler recomputes each layer beside its forward pass, and holds the results as if there were no checkpoint.
    """
    if not isinstance(context.mesh, Mesh) or compat.schedules_by_barriers(context.mesh.devices.flat[0].platform):
        return graph
    found = [op for op in replaceable(graph, ["checkpoint", "remat2"]) if op.params["differentiated"] and op.inputs]
    if len(found) < 2:
        return graph
    activations, replacements = downstream(graph, context.batch_of(graph)), {}
    for op in found:
        *others, cotangent = op.inputs
        if cotangent in activations and cotangent.shape and is_float(cotangent):
            delayed = [i for i, x in enumerate(others) if x in activations and _has_rows_of(x, cotangent)]
            replacements[op] = functools.partial(_after_last_operand, op, delayed)
    return replaced(graph, replacements)


def _has_rows_of(value: Value, other: Value) -> bool:
    """Whether the value is an array of numbers whose shape begins the other's, as tokens begin an activation's."""
    is_numbers = bool(value.shape) and not is_ref(value) and jnp.issubdtype(value.dtype, jnp.number)
    return is_numbers and value.shape == other.shape[: len(value.shape)] and 0 not in other.shape


def _after_last_operand(op: Op, delayed: list[int], *args: Any) -> list[Any]:
    def after(x: Any) -> Any:
        corner = args[-1][(..., *[0] * (args[-1].ndim - x.ndim))]
        return jnp.where(jnp.real(corner) > jnp.inf, 0, x)  # never so, but XLA cannot tell

    return op.apply(*(after(x) if i in delayed else x for i, x in enumerate(args)))


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
