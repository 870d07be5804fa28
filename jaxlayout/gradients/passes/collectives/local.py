"""Ops that run on each device's own block, because the compiler would gather their operands or split them wrongly.

These are kernels, FFTs, decompositions and the others that the rule table marks as local, and also convolutions and
ragged matmuls.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.gradients.passes.compiler_faults import steered
from jaxlayout.graph import primitives
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.analysis.constraints import likely_layouts
from jaxlayout.graph.factors import Shapes
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.kernels import pallas
from jaxlayout.graph.rules import Factors, entry, rule
from jaxlayout.graph.walk import walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.optim.collectives import manually

Labels = list[str | None]
"""For each dimension of an operand, the mesh axis whose devices it counts, or None."""

Split = dict[int, Axes]
"""The mesh axes that split some factors of an op's rule."""


class Splits:
    """How the local ops of a graph are split: rows as the batch is, and the rest as the weights that made it are."""

    def __init__(self, graph: Graph, weights: Mapping[Value, Dims], activations: Activations) -> None:
        self._graph, self._weights, self._activations = graph, weights, activations

    def of(self, op: Op) -> Split | None:
        """None leaves the op to the compiler. A kernel never is, since some cannot be compiled outside a shard_map."""
        mesh = self._activations.mesh
        if not entry(op).local or mesh.size == 1:
            return None
        found = rule(op)
        offers = list(self._activations.factors(op).items())
        if specs.devices_on(mesh, self._activations.axes) < mesh.size:
            for factors, value in zip(found.inputs, op.inputs, strict=True):
                if (layout := self._on_model_axes.get(value)) is not None:
                    offers += zip(factors, layout.dims, strict=True)  # type: ignore[arg-type]
        fixed = found.need_replication_factors | found.indexed
        split = first_offers(op, [(factor, axes) for factor, axes in offers if factor not in fixed], mesh)
        return split if split or is_heavy(op) else None

    @functools.cached_property
    def _on_model_axes(self) -> dict[Value, Constraint]:
        mesh, data_axes = self._activations.mesh, self._activations.axes
        known = {
            value: Constraint(mesh, tuple(tuple(a for a in axes or () if a not in data_axes) or None for axes in dims))
            for value, dims in {**self._weights, **self._activations.constraints}.items()
        }
        return likely_layouts(self._graph, {value: layout for value, layout in known.items() if any(layout.dims)})


def first_offers(op: Op, offers: Sequence[tuple[int | None, Axes | None]], mesh: AnyMesh) -> Split:
    """For each factor, the first axes on offer that divide it and split no other."""
    split: Split = {}
    for factor, axes in offers:
        is_free = factor not in split and specs.used_axes(split.values()).isdisjoint(axes or ())
        if factor is not None and axes and is_free and rule(op).sizes[factor] % specs.devices_on(mesh, axes) == 0:
            split[factor] = axes
    return split


def holds_kernel(op: Op) -> bool:
    return any(entry(inner).local and is_heavy(inner) for body in op.bodies for inner, _ in walk(body))


def on_blocks(
    op: Op, operands: Sequence[Any], split: Split, mesh: AnyMesh, labels: Sequence[Labels] = (), terms: Axes = ()
) -> list[Any]:
    """The op on each device's block. Its results are unreduced over ``terms``, whose dimensions are in ``labels``.

    A heavy op has every mesh axis manual. On a mesh of several axes, XLA may otherwise abort on a convolution with
    groups, or return its rows in another order.
    """
    found = rule(op)
    labels = labels or [[None] * len(factors) for factors in found.inputs]
    summed = tuple(axis for factor in found.reduction_factors for axis in split.get(factor, ()))
    in_specs = tuple(_spec(own, factors, split) for own, factors in zip(labels, found.inputs, strict=True))
    out_specs = [_spec([*terms, *[None] * len(factors)], factors, split) for factors in found.outputs]
    shapes = [
        tuple(size // specs.devices_on(mesh, split.get(f, ())) for size, f in zip(value.shape, factors, strict=True))  # type: ignore[arg-type]
        for value, factors in zip(op.outputs, found.outputs, strict=True)
    ]
    unreduced = _squeezed(op, labels, len(terms), shapes)

    def local(*blocks: jax.Array) -> list[jax.Array]:
        return jax.lax.psum(unreduced(*blocks), summed) if summed else unreduced(*blocks)

    manual = () if is_heavy(op) else (*terms, *specs.used_axes(split.values()))
    return manually(local, mesh, in_specs, out_specs, *operands, axes=manual)


def _spec(labels: Labels, factors: Factors, split: Mapping[int, Axes]) -> PartitionSpec:
    others = (() if factor is None else split.get(factor, ()) for factor in factors)
    return specs.spec_of([(label,) if label else next(others) for label in labels])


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
    in_specs, local = (
        tuple(PartitionSpec(*own) for own in labels),
        _squeezed(op, labels, len(axes), [op.outputs[0].shape]),
    )
    return manually(local, mesh, in_specs, PartitionSpec(*axes), lhs, rhs, local_sizes, axes=axes)[0]


def _sizes_by_device(sizes: Any, rows: int, devices: int) -> Any:
    """How many of each group's rows lie on each device. Sizes [3, 1] over two devices give [[2, 0], [1, 1]]."""
    each = rows // devices
    ends = jnp.cumsum(sizes)[None] - each * jnp.arange(devices, dtype=sizes.dtype)[:, None]
    return jnp.diff(jnp.clip(ends, 0, each), axis=1, prepend=jnp.zeros((), ends.dtype)).astype(sizes.dtype)


def _squeezed(op: Op, labels: Sequence[Labels], leading: int, shapes: Shapes) -> Callable[..., list[jax.Array]]:
    """The op inside ``shard_map``, where each dimension that counts devices has size 1."""

    def steer(arrays: list[Any]) -> list[Any]:
        return steered(op, arrays, jax.sharding.get_abstract_mesh())

    def local(*blocks: jax.Array) -> list[jax.Array]:
        counters = [[d for d, label in enumerate(own) if label] for own in labels]
        apply = pallas.as_traced if op.name == "pallas_call" else primitives.resized
        operands = steer(list(map(jax.lax.squeeze, blocks, counters)))
        results = steer(apply(op, operands, shapes))
        return [jax.lax.expand_dims(x, range(leading)) for x in results]

    return local
