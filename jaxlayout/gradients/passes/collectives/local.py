"""Convolutions and ragged matmuls, run on each device's own block because the compiler splits them badly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxlayout.graph import primitives
from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.rules import Factors, rule
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Axes
from jaxlayout.optim.collectives import manually

Labels = list[str | None]
"""For each dimension of an operand, the mesh axis whose devices it counts, or None."""


def convolution(op: Op, operands: Sequence[Any], split: Mapping[int, Axes], mesh: AnyMesh) -> Any:
    """A convolution with every mesh axis manual. ``split`` gives the axes that split the factors of its rule.

    On a mesh of several axes, XLA may abort on a convolution with groups, or return its rows in another order.
    """
    found = rule(op)
    summed = tuple(axis for factor in found.reduction_factors for axis in split.get(factor, ()))
    settings = _group_counts(op, split, mesh)

    def local(*blocks: jax.Array) -> jax.Array:
        (result,) = op.apply_untyped(*blocks, **settings)
        return jax.lax.psum(result, summed) if summed else result

    *in_specs, out_spec = (_spec([None] * len(own), own, split) for own in found.inputs + found.outputs)
    return manually(local, mesh, tuple(in_specs), out_spec, *operands)


def kernel_gradient(
    op: Op, operands: Sequence[Any], labels: Sequence[Labels], axes: Axes, mesh: AnyMesh, model: Sequence[Axes]
) -> Any:
    """A convolution that sums over the batch, unreduced over ``axes``. ``model`` is how other axes split the kernel."""
    found = rule(op)
    (result,) = found.outputs
    channels = {
        factor: own
        for factor, own in zip(result, model, strict=True)
        if factor is not None and found.sizes[factor] % specs.devices_on(mesh, own) == 0
    }
    in_specs = tuple(_spec(own, factors, channels) for own, factors in zip(labels, found.inputs, strict=True))
    out_spec = _spec([*axes, *[None] * len(result)], result, channels)
    local = _on_blocks(op, labels, len(axes), **_group_counts(op, channels, mesh))
    return manually(local, mesh, in_specs, out_spec, *operands)


def _spec(labels: Labels, factors: Factors, split: Mapping[int, Axes]) -> PartitionSpec:
    others = (() if factor is None else split.get(factor, ()) for factor in factors)
    return specs.spec_of([(label,) if label else next(others) for label in labels])


def _group_counts(op: Op, split: Mapping[int, Axes], mesh: AnyMesh) -> dict[str, int]:
    """The settings that change when each device takes some of a convolution's groups."""
    found = rule(op)
    groups = set(found.outputs[0]).intersection(*found.inputs)
    devices = specs.devices_on(mesh, [axis for factor, axes in split.items() if factor in groups for axis in axes])
    return primitives.group_counts(op, devices)


def is_ragged_product(op: Op) -> bool:
    """Whether the op is a ``ragged_dot`` of rows by their experts' matrices."""
    return _is_ragged(op, ranks=[2, 3, 1, 2]) and rule(op).inputs[0][0] == rule(op).outputs[0][0]


def is_experts_gradient(op: Op) -> bool:
    """Whether the op is a ``ragged_dot`` that sums each group of rows into one matrix."""
    return _is_ragged(op, ranks=[2, 2, 1, 3])


def _is_ragged(op: Op, ranks: list[int]) -> bool:
    return op.name == "ragged_dot_general" and [len(value.shape) for value in op.inputs + op.outputs] == ranks


def ragged_product(op: Op, operands: Sequence[Any], axes: Axes, mesh: AnyMesh) -> Any:
    """``ragged_dot`` with its rows split over ``axes``."""
    rows, experts, sizes = operands
    in_specs = PartitionSpec(axes), PartitionSpec(), PartitionSpec(axes)
    local_sizes = _sizes_by_device(sizes, len(rows), specs.devices_on(mesh, axes))

    def local(rows: jax.Array, experts: jax.Array, sizes: jax.Array) -> jax.Array:
        return op.apply_untyped(rows, experts, sizes[0])[0]

    return manually(local, mesh, in_specs, PartitionSpec(axes), rows, experts, local_sizes, axes=axes)


def experts_gradient(op: Op, operands: Sequence[Any], labels: Sequence[Labels], axes: Axes, mesh: AnyMesh) -> Any:
    """A ``ragged_dot`` that sums over rows, unreduced over ``axes``."""
    found, (lhs, rhs, sizes) = rule(op), operands
    (ragged,) = found.reduction_factors
    local_sizes = _sizes_by_device(sizes, found.sizes[ragged], specs.devices_on(mesh, axes))
    local_sizes = local_sizes.reshape(*(mesh.shape[axis] for axis in axes), len(sizes))
    labels = [*labels[:2], [*axes, None]]
    in_specs, local = tuple(PartitionSpec(*own) for own in labels), _on_blocks(op, labels, len(axes))
    return manually(local, mesh, in_specs, PartitionSpec(*axes), lhs, rhs, local_sizes, axes=axes)


def _sizes_by_device(sizes: Any, rows: int, devices: int) -> Any:
    """How many of each group's rows lie on each device. Sizes [3, 1] over two devices give [[2, 0], [1, 1]]."""
    each = rows // devices
    ends = jnp.cumsum(sizes)[None] - each * jnp.arange(devices, dtype=sizes.dtype)[:, None]
    return jnp.diff(jnp.clip(ends, 0, each), axis=1, prepend=jnp.zeros((), ends.dtype)).astype(sizes.dtype)


def _on_blocks(op: Op, labels: Sequence[Labels], leading: int, **settings: Any) -> Callable[..., Any]:
    """The op inside ``shard_map``, where each dimension that counts devices has size 1."""

    def local(*blocks: jax.Array) -> jax.Array:
        counters = [[d for d, label in enumerate(own) if label] for own in labels]
        return jnp.expand_dims(op.apply_untyped(*map(jnp.squeeze, blocks, counters), **settings)[0], range(leading))

    return local
