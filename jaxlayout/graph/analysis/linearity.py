"""The part of the rule table that says where an op is linear: ``op(a + b)`` is ``op(a) + op(b)``, up to rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset

from jaxlayout.graph.jaxpr import Op

Groups = tuple[tuple[int, ...], ...]

_IN_ALL = "add add_any concatenate pad stack sub"
_IN_FIRST = """
    broadcast_in_dim conj convert_element_type copy cumsum div dynamic_slice gather imag name neg real redistribute
    reduce_sum reduce_window_sum reshape reshard rev sharding_constraint slice split squeeze tile transpose unstack
"""
_IN_EITHER = "conv_general_dilated dot_general mul ragged_dot_general"
_GROUPS: dict[str, Callable[[int], Sequence[Sequence[int]]]] = {
    **dict.fromkeys(_IN_ALL.split(), lambda count: [range(count)]),
    **dict.fromkeys(_IN_FIRST.split(), lambda count: [[0]]),
    **dict.fromkeys(_IN_EITHER.split(), lambda count: [[0], [1]]),
    **dict.fromkeys(["scatter", "scatter-add", "scatter_add", "scatter-sub", "scatter_sub"], lambda count: [[0, 2]]),
    "dynamic_update_slice": lambda count: [[0, 1]],
    "select_n": lambda count: [range(1, count)],
}


def linear_operands(op: Op) -> Groups:
    """The groups of operands in which ``op`` is jointly linear."""
    if op.name not in _GROUPS:
        return ()
    groups = tuple(tuple(group) for group in _GROUPS[op.name](len(op.inputs)))
    values = op.outputs + [op.inputs[i] for group in groups for i in group]
    # Integer division and casts to integers round, and an extended dtype such as flax's fm32 has its own addition.
    if not all(jnp.issubdtype(value.dtype, jnp.inexact) for value in values):
        return ()
    if op.name == "gather" and not _fills_with_zero(op):
        return ()
    return () if _loses_small_terms(op) else groups


def operand_groups(op: Op) -> Groups:
    """As ``linear_operands``, for the mathematics alone: sums of integers count, and so does what only rounds."""
    result: Any = op.outputs[0].dtype if op.outputs else None
    if op.name in ("div", "convert_element_type") and not jnp.issubdtype(result, jnp.inexact):
        is_widening = op.name != "div" and jnp.can_cast(op.inputs[0].dtype, result)
        return ((0,),) if is_widening else ()
    if op.name in ("fft", "pvary", "reduce_precision", "select_and_scatter_add", "stop_gradient"):
        return ((0,),)
    return tuple(tuple(group) for group in _GROUPS[op.name](len(op.inputs))) if op.name in _GROUPS else ()


def _fills_with_zero(op: Op) -> bool:
    fill = op.params["fill_value"]
    if fill is None:
        return op.params["mode"].name != "FILL_OR_DROP"  # which fills with NaN
    return fill == 0


def _loses_small_terms(op: Op) -> bool:
    """Whether the terms of a sum could underflow or overflow in the op's result, where the sum itself would not.

    bfloat16 has float32's range, and float16 does not. A matmul may give float16 all the same, since under any sharding
    each device rounds its own term. In float8, even that rounding is too coarse.
    """
    dtype = op.outputs[0].dtype
    if jnp.finfo(dtype).bits < 16:
        return True
    if dtype == jnp.float16 and op.name == "convert_element_type":
        return op.inputs[0].dtype != dtype
    if dtype == jnp.float16 and op.name in ("mul", "div"):
        return True
    return _casts_to_narrow_range(op.params.get("precision"))


def _casts_to_narrow_range(precision: Any) -> bool:
    """Whether a product's ``precision`` is an algorithm that casts the operands to float16 or float8."""
    if isinstance(precision, DotAlgorithmPreset):
        return precision.name.startswith(("F16", "ANY_F8"))
    if isinstance(precision, DotAlgorithm):
        dtypes = jnp.dtype(precision.lhs_precision_type), jnp.dtype(precision.rhs_precision_type)
        return any(dtype == jnp.float16 or dtype.itemsize == 1 for dtype in dtypes)
    return False
