"""The node that runs a kernel on each device's block, while the ``shard_map`` that held it is dissolved.

Its operands and results have a leading dimension for each group of mesh axes. Its rule is the kernel's, with
those added.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxlayout.graph import primitives
from jaxlayout.graph.analysis.arithmetic import flops
from jaxlayout.graph.factors import Rule, Shapes, build
from jaxlayout.graph.jaxpr import Graph, Op
from jaxlayout.graph.replace import replaceable, replaced
from jaxlayout.graph.rules import register, rule
from jaxlayout.layout.specs import AnyMesh, Axes, devices_on, spec_of, used_axes
from jaxlayout.optim.collectives import manually

PER_DEVICE = "per_device"


@dataclass(frozen=True)
class Devices:
    """The name of the ``vmap`` over the devices of some mesh axes."""

    axes: Axes


def bind(kernel: Op, blocks: Sequence[Any], mesh: AnyMesh, groups: Sequence[Axes]) -> list[Any]:
    """Apply the kernel under one ``vmap`` for each group of mesh axes, of which the first is outermost."""
    # A vmap skips an op that has nothing mapped. So each gets an operand that is, which its rule takes off again.
    counters = [jax.lax.axis_index(Devices(group)) for group in groups]
    shapes = tuple(value.shape for value in kernel.outputs)
    return _primitive.bind(*blocks, *counters, kernel=kernel, mesh=mesh, groups=tuple(groups), shapes=shapes)


def wrap_kernels(graph: Graph, context: object = None) -> Graph:
    """Each node becomes a ``shard_map`` round its kernel."""
    return replaced(graph, {op: functools.partial(_wrapped, **op.params) for op in replaceable(graph, [PER_DEVICE])})


def _wrapped(*operands: Any, kernel: Op, mesh: AnyMesh, groups: Sequence[Axes], shapes: Shapes) -> list[Any]:
    def on_block(*blocks: Any) -> list[Any]:
        blocks = tuple(x.reshape(x.shape[len(groups) :]) for x in blocks)
        results = primitives.resized(kernel, blocks, [shape[len(groups) :] for shape in shapes])
        return [jnp.expand_dims(x, range(len(groups))) for x in results]

    return manually(on_block, mesh, spec_of(groups), spec_of(groups), *operands, axes=tuple(used_axes(groups)))


def _batched(operands: Sequence[Any], dims: Sequence[int | None], shapes: Shapes, **params: Any) -> Any:
    (size,) = operands[-1].shape
    pairs = zip(operands[:-1], dims, strict=False)
    count = len(params["kernel"].inputs)
    stacked = [
        x if i >= count else jax.lax.broadcast(x, (size,)) if dim is None else jnp.moveaxis(x, dim, 0)
        for i, (x, dim) in enumerate(pairs)
    ]
    return _primitive.bind(*stacked, shapes=tuple((size, *shape) for shape in shapes), **params), [0] * len(shapes)


def _types(*_: Any, kernel: Op, shapes: Shapes, **__: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, value.dtype) for shape, value in zip(shapes, kernel.outputs, strict=True)]


_primitive = Primitive(PER_DEVICE)
_primitive.multiple_results = True
_primitive.def_abstract_eval(_types)
batching.primitive_batchers[_primitive] = _batched


def _dims(op: Op, kernel: Op, groups: Sequence[Axes], **_: Any) -> Rule:
    found = rule(kernel)
    inputs, outputs = ([[*groups, *factors] for factors in side] for side in (found.inputs, found.outputs))
    return build(
        op,
        inputs,
        outputs,
        whole=found.need_replication_factors,
        indexed=found.indexed,
        limits=_factor_sizes(op),
        combine=found.combine,
    )


def _factor_sizes(op: Op) -> dict[Any, int]:
    """Those of the kernel's rule, after any resizing."""
    kernel = op.params["kernel"]
    found, sizes = rule(kernel), {}
    for factors, old, new in zip(
        found.inputs + found.outputs, kernel.inputs + kernel.outputs, op.inputs + op.outputs, strict=True
    ):
        for d, factor in enumerate(factors, -len(factors)):
            if factor is not None:
                sizes[factor] = found.sizes[factor] * new.shape[d] // max(1, old.shape[d])
    return sizes


def _flops(op: Op) -> float:
    kernel, devices = op.params["kernel"], devices_on(op.params["mesh"], used_axes(op.params["groups"]))
    return devices * flops(kernel) * math.prod(_factor_sizes(op).values()) / max(1, math.prod(rule(kernel).sizes))


register(PER_DEVICE, _dims, flops=_flops, resize=lambda op, _, results: {"shapes": tuple(results)}, heavy=True)
