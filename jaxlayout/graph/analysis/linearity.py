"""Where an op is linear: ``op(a + b)`` is ``op(a) + op(b)``."""

import jax.numpy as jnp

from jaxlayout.graph.factors import Groups
from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.rules import entry

__all__ = ["Groups", "operand_groups"]


def operand_groups(op: Op) -> Groups:
    """As ``Rule.linear``, for the mathematics alone: sums of integers count, and so does what only rounds."""
    if op.name in ("div", "convert_element_type") and not jnp.issubdtype(op.outputs[0].dtype, jnp.inexact):
        is_widening = op.name != "div" and jnp.can_cast(op.inputs[0].dtype, op.outputs[0].dtype)
        return ((0,),) if is_widening else ()
    # A gather's fill is only for indices that are out of bounds.
    return ((0,),) if op.name == "gather" else entry(op).linear(op)
