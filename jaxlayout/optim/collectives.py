"""The collectives of a step, written out in forms that the compilers keep.

Left to itself, a compiler often all-reduces and slices where a reduce-scatter would move half the bytes. So these run
inside ``shard_map``, in the stages that ``groups.py`` chooses.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayout.layout import specs
from jaxlayout.layout.mesh import parts_of
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.optim.groups import Group

# A collective along the last dimension works on transposed copies. From this size up, where the copies cannot stay
# in a TPU's vector memory, it takes a few rows at a time.
_CHUNKED_BYTES, _CHUNKS = 64 * 2**20, 8


def reduce_scatter(
    x: jax.Array, terms: Axes, summed: Axes, have: Dims, want: Dims, mesh: AnyMesh, dtype: Any, in_loop: bool = False
) -> jax.Array:
    """Sum an unreduced array over the axes ``summed``, sending it as ``dtype``.

    ``x`` has a leading dimension for each axis of ``terms``, and its others are split as ``have`` says. ``want``
    splits those by further axes.
    """
    kept = tuple(axis for axis in terms if axis not in summed)
    nested = _nested(have, want)

    def reduce(block: jax.Array) -> jax.Array:
        sent, scale = _for_sending(block, dtype, summed)
        total = _reduce(sent, have, nested, summed, mesh)
        return total.astype(x.dtype) if scale is None else (total.astype(scale.dtype) / scale).astype(x.dtype)

    def local(block: jax.Array) -> jax.Array:
        block = block.reshape(block.shape[len(terms) :])
        in_chunks = _is_large(block.shape, dtype) and have[0] == nested[0] and have[-1] != nested[-1]
        total = _by_rows(reduce, block) if in_chunks else reduce(block)
        # Without the barrier a compiler may move the collective out of a loop, and so accumulate whole gradients.
        return jnp.expand_dims(jax.lax.optimization_barrier(total) if in_loop else total, range(len(kept)))

    def spec(leading: Axes, dims: Dims) -> PartitionSpec:
        return specs.spec_of([*((axis,) for axis in leading), *dims])

    result = manually(local, mesh, spec(terms, have), spec(kept, nested), x)
    return result if nested == want else specs.constrain(result, NamedSharding(mesh, spec(kept, want)))


def _nested(coarse: Dims, fine: Dims) -> Dims:
    """``fine``, with its axes so ordered that each block lies inside a block of ``coarse``."""
    return tuple((*old, *(a for a in new if a not in old)) for old, new in zip(coarse, fine, strict=True))


def _for_sending(x: jax.Array, dtype: Any, axes: Axes) -> tuple[jax.Array, jax.Array | None]:
    """``x`` as ``dtype``. A power of two scales float16, so that no term underflows and no sum overflows."""
    if dtype != jnp.float16 or not x.size:
        return x.astype(dtype), None
    x = x.astype(jnp.float32)
    largest = jax.lax.all_gather(jax.lax.stop_gradient(jnp.abs(x).max()), axes).sum()
    _, exponent = jnp.frexp(jnp.where(jnp.isfinite(largest), largest, 1))
    scale = jnp.ldexp(jnp.float32(1), jnp.clip(15 - exponent, -100, 100))
    return (x * scale).astype(dtype), scale


def _reduce(x: jax.Array, have: Dims, want: Dims, summed: Axes, mesh: AnyMesh) -> jax.Array:
    """One device's part of a reduce-scatter. An all-reduce over the axes that split nothing comes last, on a shard."""
    runs = [
        (dim, is_summed, tuple(run))
        for dim, (old, new) in enumerate(zip(have, want, strict=True))
        for is_summed, run in itertools.groupby(new[len(old) :], lambda axis: axis in summed)
    ]
    for dim, is_summed, axes in runs:
        # The pieces get a leading dimension of their own. Scattering a tiled dimension in place can make the
        # TPU compiler fall back on an all-reduce.
        count = specs.devices_on(mesh, axes)
        pieces = jnp.moveaxis(x.reshape(*x.shape[:dim], count, x.shape[dim] // count, *x.shape[dim + 1 :]), dim, 0)
        x = Group(mesh, axes).psum_scatter(pieces) if is_summed else pieces[jax.lax.axis_index(axes)]
    rest = tuple(axis for axis in summed if axis not in specs.used_axes(want))
    return jax.lax.psum(x, rest) if rest else x


def gather(x: jax.Array, have: Dims, want: Dims, mesh: AnyMesh, chunked: bool = False) -> jax.Array:
    """Take ``x`` from the layout ``have`` to ``want``, which lacks some of its axes.

    ``chunked`` spares a large array a transposed copy. Along its last dimension, it goes a few rows at a time. Along a
    middle one, the blocks arrive stacked, and the operation that reads them puts them in order.
    """
    nested = _nested(want, have)
    gathered = [(dim, new[len(old) :]) for dim, (old, new) in enumerate(zip(want, nested, strict=True)) if old != new]

    def local(block: jax.Array) -> jax.Array:
        for dim, axes in reversed(gathered):
            group = Group(mesh, axes)
            spare = chunked and dim > 0 and _is_large((*block.shape, group.devices), block.dtype)
            if spare and dim == block.ndim - 1:
                block = _by_rows(functools.partial(group.all_gather, dim=dim), block)
            elif spare and not group.on_tpu and not group.is_staged:
                block = jax.lax.collapse(jnp.moveaxis(group.all_gather(block[None], 0), 0, dim), dim, dim + 2)
            else:
                block = group.all_gather(block, dim)
        return block

    return manually(local, mesh, specs.spec_of(nested), specs.spec_of(want), x)


def all_gather(x: jax.Array, shard: NamedSharding, whole: NamedSharding) -> jax.Array:
    """Take an update from its opt-shard to its parameter's layout."""
    x, mesh = specs.constrain(x, shard), shard.mesh
    have = tuple(specs.dims_of(shard.spec, x.ndim))
    want = tuple(parts_of(axes, mesh) for axes in specs.dims_of(whole.spec, x.ndim))
    extra = [tuple(axis for axis in new if axis not in old) for old, new in zip(want, have, strict=True)]
    groups = {dim: Group(mesh, axes) for dim, axes in enumerate(extra) if axes}
    transposes = any(dim == x.ndim - 1 or (dim > 0 and not group.on_tpu) for dim, group in groups.items())
    is_large = _is_large(whole.shard_shape(x.shape), x.dtype)
    if x.size and ((is_large and transposes) or any(group.is_staged for group in groups.values())):
        x = gather(x, have, want, mesh, chunked=True)
    return specs.constrain(x, whole)


def manually(fn: Callable[..., Any], mesh: AnyMesh, ins: Any, outs: Any, *args: Any, axes: Axes = ()) -> Any:
    """``shard_map`` over ``axes``, or over all, also where ``mesh`` is a factored form of ``jax.set_mesh``'s."""
    mesh, context = specs.in_context(mesh), jax.sharding.get_abstract_mesh()
    # An axis of size 1 is always manual: the compiler handles a wholly manual region best.
    manual = {axis for axis in mesh.axis_names if not axes or axis in axes or mesh.shape[axis] == 1}
    with jax.sharding.use_abstract_mesh(context if context.empty else mesh.abstract_mesh):
        results = jax.shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs, axis_names=manual, check_vma=False)(*args)
    if context.empty or context == mesh.abstract_mesh:
        return results
    # This leaves the layout alone, but gives the results the context's mesh as their type again.
    return jax.tree.map(lambda x: jax.sharding.reshard(x, PartitionSpec()), results)


def _is_large(shape: Sequence[int], dtype: Any) -> bool:
    return len(shape) > 1 and math.prod(shape) * jnp.dtype(dtype).itemsize >= _CHUNKED_BYTES


def _by_rows(fn: Callable[[jax.Array], jax.Array], block: jax.Array) -> jax.Array:
    """``fn(block)`` for a function that treats each row alone, worked out one chunk at a time."""
    rows, row_major = max(len(block) // _CHUNKS, 1), Layout(tuple(range(block.ndim)))

    def fill(out: jax.Array, start: jax.Array | int, count: int) -> jax.Array:
        # The constraint keeps the collective's transposed layout from spreading to the whole array.
        chunk = fn(jax.lax.dynamic_slice_in_dim(block, start, count))
        return with_layout_constraint(jax.lax.dynamic_update_slice_in_dim(out, chunk, start, 0), row_major)

    # Filled from the block, so that it is not allocated any earlier.
    out = jax.lax.broadcast(block[(0,) * block.ndim], jax.eval_shape(fn, block).shape)
    out = jax.lax.fori_loop(0, len(block) // rows, lambda i, out: fill(out, i * rows, rows), out)
    return fill(out, len(block) - rest, rest) if (rest := len(block) % rows) else out
