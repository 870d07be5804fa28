"""Steering XLA round operators that it gets wrong on split arrays. For convolutions, see ``local.py``."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.primitives import padding
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import walk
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


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
