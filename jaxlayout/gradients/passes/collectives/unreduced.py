"""Computing with unreduced values.

A value that is unreduced over some axes has one leading dimension for each, split over that axis. It stands for the
sum over those dimensions.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.collectives import local
from jaxlayout.gradients.passes.collectives.deferral import Terms
from jaxlayout.gradients.passes.collectives.local import Labels
from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.rules import entry, rule
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Axes

Apply = Callable[..., list[Any]]


def _pin_terms(x: Any, axes: Axes, mesh: AnyMesh) -> Any:
    return specs.pin(x, tuple((axis,) for axis in axes), mesh)


def spread(x: Any, have: Axes, want: Axes, mesh: AnyMesh) -> Any:
    """``x`` unreduced over more axes: itself on the first device of each new one, and zeros on the others."""
    for position, axis in enumerate(want):
        if axis not in have:
            shape = *jnp.shape(x)[:position], mesh.shape[axis], *jnp.shape(x)[position:]
            device = specs.pin(jax.lax.broadcasted_iota(jnp.int32, shape, position), [*[()] * position, (axis,)], mesh)
            copies = jnp.broadcast_to(jnp.expand_dims(x, position), shape)
            x = jax.lax.select(device == 0, copies, jnp.zeros_like(copies))
    return x


def compute_terms(
    op: Op,
    apply: Apply,
    args: Sequence[Any],
    terms: Mapping[str, Terms],
    mesh: AnyMesh,
    model: Sequence[Axes],
    blocks: local.Split | None,
) -> list[Any]:
    """The op's results, unreduced over the axes of ``terms``. ``model`` is how other axes will split the result.

    ``blocks`` is how a local op is split.
    """
    found, operands, labels = rule(op), [], []
    for i, x in enumerate(args):
        own: Labels = [axis for axis, how in terms.items() if i in how.operands]
        shape = [mesh.shape[axis] for axis in own if axis]
        split: list[Axes] = [(axis,) for axis in own if axis]
        for size, factor in zip(op.inputs[i].shape, found.inputs[i], strict=True):
            axes = tuple(axis for axis, how in terms.items() if factor is not None and how.factor == factor)
            own += [*axes, None]
            shape += [*(mesh.shape[axis] for axis in axes), size // specs.devices_on(mesh, axes)]
            split.append(axes)
        is_cut = len(shape) > jnp.ndim(x)
        operands.append(specs.pin(x, split, mesh).reshape(shape) if is_cut else x)
        labels.append(own)
    axes = tuple(terms)
    if entry(op).local:
        others = {factor: own for factor, own in (blocks or {}).items() if terms.keys().isdisjoint(own)}
        return local.on_blocks(op, operands, others, mesh, labels, axes)
    if all(how.factor is None for how in terms.values()):
        # jax 0.7.2 has no vmap for a convolution that states its result's sharding.
        return _vectorised(op.apply_untyped if op.name == "conv_general_dilated" else apply, labels, axes)(*operands)
    if op.name == "conv_general_dilated":
        channels = local.first_offers(op, list(zip(found.outputs[0], model, strict=True)), mesh)
        results = local.on_blocks(op, operands, channels, mesh, labels, axes)
    elif op.name == "ragged_dot_general":
        results = [local.experts_gradient(op, operands, labels, axes, mesh)]
    else:
        results = _vectorised(apply, labels, axes)(*operands)
    return [_pin_terms(x, axes, mesh) for x in results]


def _vectorised(apply: Apply, labels: Sequence[Labels], axes: Axes) -> Apply:
    """One ``vmap`` for each axis, the first outermost."""
    if not axes:
        return apply
    in_axes = tuple(own.index(axes[0]) if axes[0] in own else None for own in labels)
    inner = _vectorised(apply, [[label for label in own if label != axes[0]] for own in labels], axes[1:])
    return jax.vmap(inner, in_axes)
