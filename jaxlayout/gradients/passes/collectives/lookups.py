"""Embedding tables that stay split over the data axes, while the rows that are looked up travel in their place.

Every device gets the indices of all those that share a table with it. A lookup then finds each device's part of every
row, and its gradient adds each device's part of every row's cotangent to that device's shard.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.graph.jaxpr import Op, Value
from jaxlayout.graph.rules import rule
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Axes, Dims


class Lookup(NamedTuple):
    """A gather from a table, or a scatter-add into a table's gradient."""

    table: Dims
    indices: Dims
    rows: Dims
    """The layout of the rows found, or of those to add."""
    dtype: Any
    """In which the rows travel. It is narrower than the table's if the loss casts them anyway."""


def in_place(op: Op, table: Dims, dtype: Any, activations: Activations, most_bytes: float) -> Lookup | None:
    """How to run the op with its table laid out as ``table``, if a device then receives less than ``most_bytes``."""
    found, mesh, is_lookup = rule(op), activations.mesh, op.name == "gather"
    rows, factors = (op.outputs[0], found.outputs[0]) if is_lookup else (op.inputs[2], found.inputs[2])
    if op.inputs[0] in activations or not set(found.inputs[0]).isdisjoint(activations.factors(op)):
        return None
    by_factor = dict(zip(found.inputs[0], table, strict=True))
    columns = tuple(() if factor is None else by_factor.get(factor, ()) for factor in factors)
    sharing = specs.used_axes(table).intersection(activations.axes)
    # A table split by width takes an all-to-all of the rows. One split by entry takes an all-reduce, or an all-gather.
    moved = rows.nbytes * dtype.itemsize / rows.dtype.itemsize / specs.devices_on(mesh, activations.axes)
    if not sharing <= specs.used_axes(columns):
        moved *= (2 if is_lookup else 1) * specs.devices_on(mesh, sharing)
    if moved >= most_bytes:
        return None
    indices, others = (specs.without(activations.dims(x), specs.used_axes(table)) for x in (op.inputs[1], rows))
    return Lookup(table, indices, tuple(a + b for a, b in zip(others, columns, strict=True)), dtype)


def narrowest(value: Value, casts: Sequence[Op]) -> Any:
    """The dtype of ``value``, or a narrower float if its only neighbour among ``casts`` converts it from or to that."""
    if [op.name for op in casts] != ["convert_element_type"]:
        return value.dtype
    dtypes = [x.dtype for x in casts[0].inputs + casts[0].outputs]
    are_floats = all(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1 for dtype in dtypes)
    return min(value.dtype, *dtypes, key=lambda dtype: dtype.itemsize) if are_floats else value.dtype


def operands(lookup: Lookup, args: Sequence[Any], mesh: AnyMesh) -> list[Any]:
    """The op's operands, such that each device can work on its own shard of the table."""
    table, indices, *updates = args
    indices = specs.constrain(indices, specs.sharding_of(mesh, lookup.indices))
    if not updates:
        return [table.astype(lookup.dtype), indices]
    rows = specs.constrain(updates[0].astype(lookup.dtype), specs.sharding_of(mesh, lookup.rows))
    return [table, indices, rows.astype(updates[0].dtype)]


def result(op: Op, lookup: Lookup, x: Any, terms: Axes, activations: Activations) -> Any:
    """The op's result, which is unreduced over ``terms``, in its own dtype and layout."""
    mesh, (value,) = activations.mesh, op.outputs
    if op.name != "gather":
        return specs.constrain(x, specs.sharding_of(mesh, [*((axis,) for axis in terms), *lookup.table]))
    x = specs.constrain(x, specs.sharding_of(mesh, lookup.rows))
    return specs.pin(x, activations.dims(value), mesh).astype(value.dtype)
