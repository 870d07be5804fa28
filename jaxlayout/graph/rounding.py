"""Whether an op that is linear on paper may be applied to each term of a sum, in floating point."""

from typing import Any

import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset

from jaxlayout.graph.factors import Groups
from jaxlayout.graph.jaxpr import Op


def keeps_terms(op: Op, groups: Groups) -> bool:
    """Whether ``op(a) + op(b)`` is about as exact as ``op(a + b)``, for the operands in ``groups``."""
    values = op.outputs + [op.inputs[i] for group in groups for i in group]
    # Integer division and casts to integers round, and an extended dtype such as flax's fm32 has its own addition.
    if not all(jnp.issubdtype(value.dtype, jnp.inexact) for value in values):
        return False
    # A declared kernel may round in any way inside.
    return op.name not in ("reduce_precision", "declared_kernel") and not _loses_small_terms(op)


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
