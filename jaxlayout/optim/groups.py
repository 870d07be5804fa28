"""One reduce-scatter or all-gather as several in a row, over factors of its group.

Stages move the same bytes as one collective. There are two reasons for them. The TPU compiler turns one collective
over a whole torus into an all-reduce, and keeps two smaller ones. And between slices, only the stage that works
on a shard has to cross the network. GPUs take one stage: NCCL knows the nodes, and stages would cost a transposed copy.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import Mesh

from jaxlayout.compat import island_of
from jaxlayout.layout.specs import AnyMesh, Axes, devices_on

_MOST_IN_ONE_STAGE = 16
_UNSTAGED_GATHER_BYTES = 2**20
"""On a 2-D torus the compiler keeps one all-gather of blocks this large, which can use the links of both dimensions."""
_SUBLANES, _LANES = 8, 128


class Group:
    """The devices along some axes of a mesh, and their collectives. Call the methods inside ``shard_map``."""

    def __init__(self, mesh: AnyMesh, axes: Axes) -> None:
        self.axes, self.devices = axes, devices_on(mesh, axes)
        group = _first_group(mesh, axes) if isinstance(mesh, Mesh) else []
        self._islands = _islands(group) if group and group[0].platform != "gpu" else 1
        near = self.devices // self._islands
        self.on_tpu = bool(group) and group[0].platform == "tpu"
        self._sizes = _torus_stages(group[:near]) if self.on_tpu else [near]
        """The sizes of the stages within a slice or node, most significant first."""
        self._is_flat = self.on_tpu and isinstance(mesh, Mesh) and not any(d.coords[2] for d in mesh.devices.flat)

    @property
    def is_staged(self) -> bool:
        return len(self._sizes) > 1 or self._islands > 1

    @property
    def stages(self) -> list[range]:
        """Whom the first device meets in each stage of a reduce-scatter, as places in the group."""
        found, stride = [], self.devices // self._islands
        for size in self._sizes:
            found.append(range(0, stride, stride // size))
            stride //= size
        return [stage for stage in (*found, range(0, self.devices, self.devices // self._islands)) if len(stage) > 1]

    def psum_scatter(self, pieces: jax.Array) -> jax.Array:
        """The sum over the group of this device's piece. ``pieces`` has one for each device, on dimension 0."""
        pieces, restore = _as_matrices(pieces) if self.on_tpu else (pieces, lambda piece: piece)
        shape = pieces.shape[1:]
        stride = near = self.devices // self._islands
        x = jnp.swapaxes(pieces.reshape(self._islands, near, *shape), 0, 1)
        for size in self._sizes:
            stride //= size
            x = self._scatter(x.reshape(size, -1, *shape), size, stride)
        return restore(self._scatter(x.reshape(self._islands, 1, *shape), self._islands, near).reshape(shape))

    def _scatter(self, x: jax.Array, size: int, stride: int) -> jax.Array:
        if size == 1:
            return x[0]
        x = x.reshape(size, -1, *x.shape[3:])
        return jax.lax.psum_scatter(x, self.axes, axis_index_groups=self._groups(size, stride))

    def all_gather(self, block: jax.Array, dim: int) -> jax.Array:
        """The group's blocks, joined along ``dim``."""
        if self._islands > 1:
            near = self.devices // self._islands
            # The network goes first, while the array is small. The islands' blocks then lie side by side.
            block = jax.lax.all_gather(block, self.axes, axis=dim, axis_index_groups=self._groups(self._islands, near))
            dim += 1
        at_once = self._is_flat and block.size * block.dtype.itemsize >= _UNSTAGED_GATHER_BYTES
        stride = 1
        for size in [math.prod(self._sizes)] if at_once else reversed(self._sizes):
            if size > 1:
                groups = self._groups(size, stride)
                block = jax.lax.all_gather(block, self.axes, axis=dim, tiled=True, axis_index_groups=groups)
            stride *= size
        return jax.lax.collapse(block, dim - 1, dim + 1) if self._islands > 1 else block

    def _groups(self, size: int, stride: int) -> list[list[int]] | None:
        if size == self.devices:
            return None
        return np.arange(self.devices).reshape(-1, size, stride).swapaxes(1, 2).reshape(-1, size).tolist()


def _as_matrices(pieces: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Each piece as a matrix that fills a TPU's tiles, and a function that gives one its shape back.

    The compiler all-reduces pieces that have a higher rank, are narrow, or lie interleaved in memory.
    """
    count, *shape = pieces.shape
    size, is_narrow = math.prod(shape), shape[-1] < _LANES // 2
    if size < _LANES * _SUBLANES:
        return pieces, lambda piece: piece
    if is_narrow:  # a narrow matrix lies transposed in memory
        flat = jnp.moveaxis(pieces, -1, 1).reshape(count, size)
        matrices = jnp.pad(flat, ((0, 0), (0, -size % _LANES))).reshape(count, -1, _LANES)
    else:
        matrices = pieces.reshape(count, -1, shape[-1])

    def restore(piece: jax.Array) -> jax.Array:
        if not is_narrow:
            return piece.reshape(shape)
        return jnp.moveaxis(piece.reshape(-1)[:size].reshape(shape[-1], *shape[:-1]), 0, -1)

    return with_layout_constraint(matrices, Layout((0, 1, 2))), restore


def _first_group(mesh: Mesh, axes: Axes) -> list[jax.Device]:
    """The devices along ``axes`` from the mesh's first, in the order of ``axis_index``."""
    positions = [mesh.axis_names.index(axis) for axis in axes]
    grid = np.moveaxis(mesh.devices, positions, range(len(axes)))
    return list(grid.reshape(devices_on(mesh, axes), -1)[:, 0])


def _islands(group: list[jax.Device]) -> int:
    """How many slices or nodes a group spans, if it goes through them one after another in equal runs; else 1."""
    islands = list(map(island_of, group))
    count = len(set(islands))
    if count < 2 or len(group) % count:
        return 1
    return count if all(len(set(run)) == 1 for run in np.reshape(islands, (count, -1))) else 1


def _torus_stages(group: list[jax.Device]) -> list[int]:
    spans = [len(set(positions)) for positions in zip(*(device.coords for device in group), strict=True)]
    is_cube = sum(span > 1 for span in spans) > 2
    if len(group) < _MOST_IN_ONE_STAGE and not is_cube:
        return [len(group)]
    count = max(2, math.ceil(math.log(len(group), _MOST_IN_ONE_STAGE) - 1e-9))
    sizes, left = [], len(group)
    for remaining in range(count, 0, -1):
        sizes.append(next(n for n in range(1, left + 1) if left % n == 0 and n**remaining >= left))
        left //= sizes[-1]
    return sizes
