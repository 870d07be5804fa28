"""Where the weights and the optimizer's state lie on one mesh, and what a device holds of them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayout.errors import recorded_warnings
from jaxlayout.gradients.batch import has_rows
from jaxlayout.graph.calls import is_trainable
from jaxlayout.hardware import prices
from jaxlayout.layout import specs
from jaxlayout.layout.params import param_shardings
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.optim.groups import Group
from jaxlayout.optim.matching import arrays_of
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.planner import summary
from jaxlayout.training.job import Job
from jaxlayout.training.settings import MeshShape
from jaxlayout.trees import is_array, nbytes


class Sums(NamedTuple):
    """A device's part of the gradients."""

    elements: float
    own: float
    """Bytes in the parameters' dtypes."""
    wide: float
    """Bytes in at least 32 bits, as accumulators are."""


def batch_dims(leaf: Any, shape: MeshShape) -> Dims:
    """The layout of one leaf of the batch. Rows that do not divide arrive whole, and the step pads them."""
    if not has_rows(leaf):
        return ()
    rows = shape.data_axes if leaf.shape[0] % shape.data == 0 else ()
    return (rows, shape.sequence_axes, *[()] * len(leaf.shape))[: len(leaf.shape)]


class Placement:
    """``own`` has a spec for each of the job's leaves, which ``fsdp`` splits further and ``over`` the state."""

    def __init__(
        self,
        job: Job,
        shape: MeshShape,
        mesh: AnyMesh,
        links: prices.Links,
        own: Sequence[PartitionSpec],
        fsdp: Axes,
        over: Axes,
    ) -> None:
        self._job, self.mesh, self.links = job, mesh, links
        named = job.trees_of([NamedSharding(mesh, spec) for spec in own], static=False)
        self.rules = [summary.rules(tree) for tree in named]
        """For each of the job's trees."""
        self.fsdp = [fsdp if job.holds_weights(i) else () for i in range(len(job.trees))]
        arrays = job.trees_of([leaf.value for leaf in job.leaves], static=False)
        with recorded_warnings() as self.warnings:
            self.shardings = [
                param_shardings(tree, mesh, rules or PartitionSpec(), fsdp=axes or None)
                for tree, rules, axes in zip(arrays, self.rules, self.fsdp, strict=True)
            ]
        self.batch_shardings = jax.tree.map(lambda x: specs.sharding_of(mesh, batch_dims(x, shape)), job.batch)
        pairs = zip(jax.tree.leaves(job.batch), jax.tree.leaves(self.batch_shardings), strict=True)
        self.batch_bytes = sum(nbytes(x) / self._pieces(s.spec) for x, s in pairs if is_array(x))

        self._dims = [
            specs.dims_of(sharding.spec, len(leaf.value.shape))
            for sharding, leaf in zip(jax.tree.leaves(self.shardings), job.leaves, strict=True)
        ]
        held = [nbytes(leaf.value) / self._pieces(dims) for leaf, dims in zip(job.leaves, self._dims, strict=True)]
        rest = iter(held)
        self.bytes_by_tree = [sum(next(rest) for _ in group) for group in job.groups]
        unsplit = sum(nbytes(leaf.value) / self._pieces(spec) for leaf, spec in zip(job.leaves, own, strict=True))
        self.fsdp_saves = sum(held) < 0.95 * unsplit
        self.updated_count, self.updated_bytes = len(job.updated), sum(held[i] for i in job.updated)

        self.splits_model = any(not specs.used_axes(dims).isdisjoint(dict(shape.model_sizes)) for dims in self._dims)
        on_data = [specs.used_axes(dims) & set(shape.batch_axes) for dims in self._dims]
        self.gathered_axes = tuple(a for a in shape.batch_axes if any(a in x for x in on_data))
        """The data axes that split weights, and the share of the weights' bytes that they split."""
        sizes = [nbytes(leaf.value) for leaf in job.leaves]
        split = sum(size for size, axes in zip(sizes, on_data, strict=True) if not axes.isdisjoint(self.gathered_axes))
        self.gathered_share = split / max(sum(sizes), 1)
        self._data_axes, self.sums = shape.batch_axes, functools.cache(self._sums)
        self.stages = functools.cache(self._stages)

        wrapper = job.wrapper.with_layouts(
            ParamLayouts(job.model.trained_shardings(self.shardings[0]), over or None, None, specs.MIN_BYTES)
        )
        found = wrapper.shardings_for(arrays_of(job.model.trained(job.params)))
        shards, state = ([1 / self._pieces(s.spec) for s in each] for each in (found.of_shards, found.of_state))
        of_gradients = [share for share, leaf in zip(shards, found.leaves, strict=True) if is_trainable(leaf.value)]
        self.update_shares = [*of_gradients, *state, *shards]
        """What a device has of each input of the optimizer's update."""
        sizes = list(map(nbytes, jax.tree.leaves(found.state)))
        self.state_bytes = float(np.dot(sizes, state))
        self.large_state_bytes = sum(n * share for n, share in zip(sizes, state, strict=True) if n >= specs.MIN_BYTES)

    def _stages(self, axes: Axes) -> list[tuple[int, prices.GroupLink]]:
        """The size and the link of each stage in which the step's own collectives cross these data axes."""
        places = [self.mesh.axis_names.index(axis) for axis in axes]
        grid = np.moveaxis(np.arange(self.mesh.size).reshape(self.mesh.axis_sizes), places, range(len(axes)))
        members = grid.reshape(specs.devices_on(self.mesh, axes), -1)[:, 0]
        return [(len(stage), self.links.joining([members[stage].tolist()])) for stage in Group(self.mesh, axes).stages]

    def _pieces(self, spec: object) -> int:
        return specs.devices_on(self.mesh, specs.used_axes(spec))  # type: ignore[arg-type]

    def _further(self, i: int, dims: Sequence[Axes], axes: Axes) -> Sequence[Axes]:
        leaf = self._job.leaves[i].value
        if nbytes(leaf) < specs.MIN_BYTES:
            return dims
        return specs.split_further(dims, leaf.shape, self.mesh, axes, range(len(dims)))[0]

    def _sums(self, axes: Axes) -> Sums:
        """With these data axes splitting them, and no others."""
        elements = own = wide = 0.0
        for i in self._job.trained:
            leaf, dims = self._job.leaves[i].value, specs.without(self._dims[i], self._data_axes)
            count = math.prod(leaf.shape) / self._pieces(self._further(i, dims, axes))
            elements, own = elements + count, own + count * leaf.dtype.itemsize
            wide += count * max(leaf.dtype.itemsize, 4)
        return Sums(elements, max(own, 1), wide)
