"""Dissolving a ``shard_map`` into ordinary ops, so that the other passes can cut it and defer its sums.

A ``shard_map`` is a ``vmap`` over its devices. Each operand gets a leading dimension for each axis that splits it,
which is pinned to that axis, and a ``psum`` becomes a sum over that dimension. On 8 devices:

    shard_map(lambda x, w: psum(x @ w))(x[64, 5], w[5, 3])   ->   (x.reshape(8, 8, 5) @ w).sum(0)

The compiler splits such ops with no traffic but the sums. It cannot split a kernel, so that stays a node which runs on
each device's block, and gets a ``shard_map`` of its own again at the end. A body that moves data between devices in any
other way, or in which devices take different branches, is left as it was written.
"""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxlayout import compat
from jaxlayout.gradients.context import Context
from jaxlayout.gradients.passes import per_device
from jaxlayout.graph import explicit, primitives
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.jaxpr import Graph, Op, Value, equations
from jaxlayout.graph.replace import replaceable, replaced
from jaxlayout.graph.rules import DENSE_PRODUCTS, entry, rule
from jaxlayout.graph.walk import downstream, replay, walk
from jaxlayout.layout import specs
from jaxlayout.layout.specs import Axes

_ALL_REDUCES = {"psum": jax.lax.psum, "psum_invariant": jax.lax.psum, "pmax": jax.lax.pmax, "pmin": jax.lax.pmin}
_COLLECTIVES = {*_ALL_REDUCES, "axis_index"}
_READ = {*_COLLECTIVES, "pvary"}


def dissolve_shard_maps(graph: Graph, context: Context) -> Graph:
    """Only where that gains something: the batch may be cut, or a sum over it deferred or scattered."""
    if not (ops := replaceable(graph, ["shard_map"])):
        return graph
    from_batch = downstream(graph, context.batch_of(graph))
    found = [_ShardMap(op, from_batch) for op in ops]
    data_axes = {axis.partition(".")[0] for dims in context.batch for axis in specs.used_axes(dims)}
    if not (context.whole_batch or any(each.sums_over(data_axes) for each in found)):
        return graph
    nested = {inner for each in found for inner in each.ops}
    return replaced(graph, {each.op: each.run for each in found if each.op not in nested and each.is_readable()})


class _ShardMap:
    def __init__(self, op: Op, from_batch: set[Value]) -> None:
        self.op, (self.body,), self.mesh = op, op.bodies, primitives.shard_map_mesh(op)
        self.ops, self._from_batch = [inner for inner, _ in walk(self.body)], from_batch
        self.manual, self.specs = compat.manual_axes(op.params), primitives.shard_map_specs(op)

    def sums_over(self, axes: set[str]) -> bool:
        return any(op.name in _ALL_REDUCES and not axes.isdisjoint(_named_axes(op)) for op in self.ops)

    def is_readable(self) -> bool:
        has_terms = any(getattr(spec, kind, None) for spec in self.specs for kind in ("unreduced", "reduced"))
        if has_terms or any(0 in value.shape for value in self.op.inputs + self.op.outputs):
            return False
        varying = set().union(*self._varying.values())
        return all(self._can_dissolve(op, varying) for op in self.ops)

    def _can_dissolve(self, op: Op, varying: set[Value]) -> bool:
        if op.has_effects or op.name in ("shard_map", "redistribute") or op.params.get("axis_index_groups"):
            return False
        if op.name in explicit.CONSTRAINTS:  # on the axes that are not manual
            return not any(primitives.requested_spec(op) or ())
        if op.name in ("cond", "while"):
            return (op.inputs[0] if op.name == "cond" else op.bodies[0].outputs[0]) not in varying
        if op.bodies or op.name in _READ:
            return set(_named_axes(op)) <= self.manual
        inside = [op.params, *(params for _, params in equations(list(op.params.values())))]
        return not any(axis in self.manual for params in inside for axis in _axes_in(params))

    @functools.cached_property
    def _groups(self) -> list[Axes]:
        """The axes of several devices. Neighbours that are only ever named together share one leading dimension."""
        axes = [axis for axis in self.mesh.axis_names if axis in self.manual and self.mesh.shape[axis] > 1]
        uses = [[axis for axis in own if axis in axes] for spec in self.specs for own in specs.dims_of(spec, 0)]
        uses += [[axis for axis in axes if axis in _named_axes(op)] for op in self.ops if op.name in _COLLECTIVES]
        groups: list[Axes] = []
        for before, axis in zip([None, *axes], axes, strict=False):
            if groups and all(
                (before, axis) in set(itertools.pairwise(use)) for use in uses if {before, axis} & {*use}
            ):
                groups[-1] += (axis,)
            else:
                groups.append((axis,))
        return groups

    def _among(self, axes: Collection[Any]) -> list[Axes]:
        return [group for group in self._groups if group[0] in axes]

    @functools.cached_property
    def _varying(self) -> dict[Axes, set[Value]]:
        """For each group of axes, the values that may differ between its devices."""

        def along(axis: str) -> set[Value]:
            split = [x for x, spec in zip(self.body.inputs, self.specs, strict=False) if axis in _axes_of(spec)]
            own = [op for op in self.ops if _is_kernel(op) or (op.name == "axis_index" and axis in _named_axes(op))]
            sources = [*split, *(value for op in own for value in op.outputs)]
            return downstream(self.body, sources, lambda op: not (op.name in _ALL_REDUCES and axis in _named_axes(op)))

        return {group: along(group[0]) for group in self._groups}

    def run(self, *operands: Any) -> list[Any]:
        typed = specs.explicit_axes(specs.in_context(self.mesh))
        if not typed:
            return self._on_stacks(*operands)
        layouts = [value.aval.sharding.spec for value in self.op.outputs]
        with jax.sharding.use_abstract_mesh(specs.in_context(self.mesh).abstract_mesh):
            return jax.sharding.auto_axes(self._on_stacks, axes=typed, out_sharding=layouts)(*operands)

    def _on_stacks(self, *operands: Any) -> list[Any]:
        ins, outs = self.specs[: len(operands)], self.specs[len(operands) :]
        # A result that is said to be the same on all devices, but is not seen to be, is taken from the first.
        stacked = [
            [group for group in self._groups if group[0] in _axes_of(spec) or value in self._varying[group]]
            for value, spec in zip(self.body.outputs, outs, strict=True)
        ]
        fn = functools.partial(self._replay, self.body)
        for group in reversed(self._groups):
            in_axes = tuple(0 if group[0] in _axes_of(spec) else None for spec in ins)
            out_axes = [0 if group in own else None for own in stacked]
            size = specs.devices_on(self.mesh, group)
            fn = jax.vmap(fn, in_axes, out_axes, axis_name=per_device.Devices(group), axis_size=size)
        return list(map(self._joined, self.op.outputs, fn(*map(self._stacked, operands, ins)), stacked, outs))

    def _replay(self, body: Graph, *blocks: Any) -> list[Any]:
        return _plain(replay(body, blocks, lambda op, xs: self._apply(op, _plain(xs))))

    def _apply(self, op: Op, xs: list[Any]) -> Sequence[Any]:
        if op.can_rebuild:
            return op.rebuild(xs, lambda body, ys: self._replay(body, *ys))
        if not (op.name in _READ or op.name in explicit.CONSTRAINTS or op.bodies or _is_kernel(op)):
            return op.apply_untyped(*xs)
        with op.context():
            named = tuple(map(per_device.Devices, self._among(_named_axes(op))))
            if op.name in _ALL_REDUCES:
                dims = tuple(axis for axis in _axes_in(op.params) if isinstance(axis, int))
                return _ALL_REDUCES[op.name](xs, dims + named) if dims + named else xs
            if op.name == "axis_index":
                return [jax.lax.axis_index(named[0]) if named else np.int32(0)]
            if _is_kernel(op):
                return per_device.bind(op, xs, self.mesh, self._groups)
            return self._replay(op.bodies[0], *xs) if op.bodies else xs  # a derivative has been applied already

    def _stacked(self, x: Any, spec: PartitionSpec) -> Any:
        """The devices' blocks of ``x``, with a leading dimension for each group of axes that splits it."""
        if not (leading := self._among(_axes_of(spec))):
            return x
        dims = specs.dims_of(spec, jnp.ndim(x))
        block = [size // specs.devices_on(self.mesh, axes) for size, axes in zip(jnp.shape(x), dims, strict=True)]
        digits = self._digits(dims)
        x = jnp.reshape(x, [block[d] if isinstance(d, int) else specs.devices_on(self.mesh, d) for d in digits])
        return specs.pin(x.transpose([digits.index(d) for d in (*leading, *range(len(dims)))]), leading, self.mesh)

    def _joined(self, value: Value, x: Any, stacked: list[Axes], spec: PartitionSpec) -> Any:
        """The inverse of ``_stacked``."""
        leading = self._among(_axes_of(spec))
        if leading != stacked:
            x = specs.pin(x, stacked, self.mesh)[tuple(slice(None) if group in leading else 0 for group in stacked)]
        if not leading:
            return x
        dims, order = specs.dims_of(spec, len(value.shape)), [*leading, *range(len(value.shape))]
        x = specs.pin(x, leading, self.mesh).transpose([order.index(d) for d in self._digits(dims)])
        # The copies of a weight that are kept for the backward pass would be taken for a split weight, and gathered.
        return specs.pin(x.reshape(value.shape), dims if value in self._from_batch else (), self.mesh)

    def _digits(self, dims: Sequence[Axes]) -> list[Axes | int]:
        """The parts of an array's index, major first: the groups that split each dimension, and then its own number."""
        found: list[Axes | int] = []
        for d, axes in enumerate(dims):
            found += [*(group for axis in axes for group in self._among([axis])), d]
        return found


def _plain(xs: Sequence[Any]) -> list[Any]:
    """A constant of the body may have the manual mesh in its type."""
    return [x if isinstance(x, jax.Array) else np.array(x, jax.typeof(x).dtype) for x in xs]


def _is_kernel(op: Op) -> bool:
    """Whether the compiler could not split the op over a new leading dimension."""
    if op.bodies:
        return not (op.can_rebuild or op.is_custom)
    is_special = not rule(op).known or entry(op).local or (is_heavy(op) and op.name not in DENSE_PRODUCTS)
    return is_special and op.name not in _READ


def _axes_of(spec: PartitionSpec) -> frozenset[str]:
    return frozenset(specs.used_axes(specs.dims_of(spec, 0)))


def _axes_in(params: dict[str, Any]) -> tuple[Any, ...]:
    """The axes of a collective, in either of the two ways in which primitives state them."""
    axes = params.get("axis_name", params.get("axes", ()))
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _named_axes(op: Op) -> list[Any]:
    return [axis for axis in _axes_in(op.params) if not isinstance(axis, int)]
