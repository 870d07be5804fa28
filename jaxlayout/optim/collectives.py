"""The two collectives of a step: gradients into the optimizer's layout, and updates out of it."""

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

Dims = Sequence[specs.Axes]

# A collective along the last dimension works on a transposed copy. From this size up, where that copy cannot stay
# in a TPU's vector memory, it takes a few rows at a time.
_CHUNKED_BYTES, _CHUNKS = 128 * 2**20, 8


def reduce_scatter(
    partials: Sequence[jax.Array], have: Sequence[Dims], want: Sequence[Dims], mesh: specs.AnyMesh, axes: specs.Axes
) -> list[jax.Array]:
    """Sum each array over its leading dimension, which ``axes`` split. ``want`` extends ``have`` by further axes.

    This is fully manual because, left to itself, the compiler often all-reduces and slices: twice the bytes.
    """

    def one(block: jax.Array, old: Dims, new: Dims) -> jax.Array:
        if _is_large(block.shape, block.dtype) and old[0] == new[0] and old[-1] != new[-1]:
            return _by_rows(lambda rows: _reduce(rows, old, new, axes), block)
        return _reduce(block, old, new, axes)

    def local(*blocks: jax.Array) -> list[jax.Array]:
        return [one(block[0], old, new) for block, old, new in zip(blocks, have, want, strict=True)]

    ins: tuple[PartitionSpec, ...] = tuple(specs.spec_of([axes, *dims]) for dims in have)
    outs = [specs.spec_of(dims) for dims in want]
    return _manual(local, mesh, ins, outs, *partials)


def _reduce(x: jax.Array, have: Dims, want: Dims, axes: specs.Axes) -> jax.Array:
    for dim, (old, new) in enumerate(zip(have, want, strict=True)):
        for summed, run in itertools.groupby(new[len(old) :], lambda axis: axis in axes):
            group = tuple(run)
            # The pieces get a leading dimension of their own. Scattering a tiled dimension in place can make the
            # TPU compiler fall back on an all-reduce.
            shape = *x.shape[:dim], jax.lax.axis_size(group), -1, *x.shape[dim + 1 :]
            pieces = jnp.moveaxis(x.reshape(shape), dim, 0)
            x = jax.lax.psum_scatter(pieces, group) if summed else pieces[jax.lax.axis_index(group)]
    rest = tuple(axis for axis in axes if axis not in specs.used_axes(want))
    return jax.lax.psum(x, rest) if rest else x


def all_gather(x: jax.Array, shard: NamedSharding, whole: NamedSharding, looped: bool) -> jax.Array:
    """Take an update from its opt-shard to its parameter's layout.

    ``looped`` holds one chunk at a time, but the TPU compiler then gives the result memory of its own. Unrolled,
    chunks overlap and the result reuses a whole accumulator's memory, which is better when there is one.
    """
    x = specs.constrain(x, shard)
    if _is_large(whole.shard_shape(x.shape), x.dtype):
        *leading, last = specs.dims_of(shard.spec, x.ndim)
        kept = parts_of(specs.dims_of(whole.spec, x.ndim)[-1], shard.mesh)
        if axes := last[len(kept) :]:

            def local(block: jax.Array) -> jax.Array:
                return _by_rows(
                    lambda rows: jax.lax.all_gather(rows, axes, axis=rows.ndim - 1, tiled=True), block, looped
                )

            x = _manual(local, shard.mesh, shard.spec, specs.spec_of([*leading, kept]), x)
    return specs.constrain(x, whole)


def _manual(fn: Callable[..., Any], mesh: specs.AnyMesh, ins: Any, outs: Any, *args: jax.Array) -> Any:
    """``shard_map``, also where ``mesh`` is a factored form of the one that ``jax.set_mesh`` set."""
    mesh, context = specs.in_context(mesh), jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(context if context.empty else mesh.abstract_mesh):
        results = jax.shard_map(fn, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=False)(*args)
    if context.empty or context == mesh.abstract_mesh:
        return results
    # This leaves the layout alone, but gives the results the context's mesh as their type again.
    return jax.tree.map(lambda x: jax.sharding.reshard(x, PartitionSpec()), results)


def _is_large(shape: Sequence[int], dtype: jnp.dtype) -> bool:
    return len(shape) > 1 and math.prod(shape) * dtype.itemsize >= _CHUNKED_BYTES


def _by_rows(fn: Callable[[jax.Array], jax.Array], block: jax.Array, looped: bool = False) -> jax.Array:
    """``fn(block)`` for a function that treats each row alone, worked out in chunks."""
    rows, row_major = max(len(block) // _CHUNKS, 1), Layout(tuple(range(block.ndim)))

    def fill(out: jax.Array, start: jax.Array | int, count: int) -> jax.Array:
        # The constraints keep the collective's transposed layout from spreading to the whole arrays.
        chunk = jax.lax.dynamic_slice_in_dim(block, start, count)
        chunk = fn(chunk if looped else with_layout_constraint(chunk, row_major))
        return with_layout_constraint(jax.lax.dynamic_update_slice_in_dim(out, chunk, start, 0), row_major)

    # Filled from the block, so that it is not allocated any earlier.
    out = jax.lax.broadcast(block[(0,) * block.ndim], jax.eval_shape(fn, block).shape)
    out = jax.lax.fori_loop(0, len(block) // rows, lambda i, out: fill(out, i * rows, rows), out, unroll=not looped)
    return fill(out, len(block) - rest, rest) if (rest := len(block) % rows) else out
