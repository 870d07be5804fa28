"""Adding partial sums across devices, straight into the optimizer's layout."""

import itertools
from collections.abc import Sequence

import jax
from jax.sharding import PartitionSpec

from jaxlayout.layout import specs

Dims = Sequence[specs.Axes]


def reduce_scatter(
    partials: Sequence[jax.Array], have: Sequence[Dims], want: Sequence[Dims], mesh: specs.AnyMesh, axes: specs.Axes
) -> list[jax.Array]:
    """Sum each array over its leading dimension, which ``axes`` split. ``want`` extends ``have`` by further axes.

    This is fully manual because, left to itself, the compiler often all-reduces and slices: twice the bytes.
    """

    def local(*blocks: jax.Array) -> list[jax.Array]:
        return [_reduce(block[0], *dims, axes) for block, *dims in zip(blocks, have, want, strict=True)]

    ins: tuple[PartitionSpec, ...] = tuple(specs.spec_of([axes, *dims]) for dims in have)
    outs = [specs.spec_of(dims) for dims in want]
    return jax.shard_map(local, mesh=specs.in_context(mesh), in_specs=ins, out_specs=outs, check_vma=False)(*partials)


def _reduce(x: jax.Array, have: Dims, want: Dims, axes: specs.Axes) -> jax.Array:
    for dim, (old, new) in enumerate(zip(have, want, strict=True)):
        for summed, run in itertools.groupby(new[len(old) :], lambda axis: axis in axes):
            group = tuple(run)
            # The pieces get a leading dimension of their own. Scattering a tiled dimension in place costs the TPU
            # compiler a transposed copy, or makes it fall back on an all-reduce.
            shape = *x.shape[:dim], jax.lax.axis_size(group), -1, *x.shape[dim + 1 :]
            pieces = jax.numpy.moveaxis(x.reshape(shape), dim, 0)
            x = jax.lax.psum_scatter(pieces, group) if summed else pieces[jax.lax.axis_index(group)]
    rest = tuple(axis for axis in axes if axis not in specs.used_axes(want))
    return jax.lax.psum(x, rest) if rest else x
