"""The devices to plan for, and the shapes that their mesh may take."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxlayout import compat
from jaxlayout.errors import LayoutError, brief
from jaxlayout.gradients.batch import is_named_data, is_named_model
from jaxlayout.interop.flax import axis_names
from jaxlayout.layout import specs
from jaxlayout.layout.annotations import annotation
from jaxlayout.layout.mesh import make_mesh
from jaxlayout.layout.specs import AnyMesh
from jaxlayout.training.job import Job
from jaxlayout.training.settings import MeshShape, Pins
from jaxlayout.trees import known_sharding, leaves_of


class Meshes:
    """``given`` is a mesh that the user made, named or placed arrays on. Without one, shapes are chosen."""

    def __init__(self, job: Job, pins: Pins, devices: Any, topology: str | None, slices: int) -> None:
        self.topology, self.slices, self._batch_axes = topology, slices, pins.batch_axes
        self._sequence_axes: specs.Axes = ()
        if pins.batch_spec is not None:
            self._batch_axes, self._sequence_axes = specs.dims_of(pins.batch_spec, 2)
        self._named = _named_axes(job, pins)
        self.given: Mesh | None = None
        self._sizes: Mapping[str, int] | None = None
        self._options: dict[str, Any] = {"devices": devices, "topology": topology, "slices": slices}
        if isinstance(pins.mesh, Mapping):
            self._sizes = (mesh := make_mesh(pins.mesh, **self._options)).shape
        elif pins.mesh is not None:
            if not isinstance(pins.mesh, Mesh) or pins.mesh.empty:
                raise LayoutError(
                    f'mesh must be a Mesh, or sizes such as {{"data": -1, "model": 2}}, not {brief(pins.mesh)}.'
                )
            if devices is not None or topology is not None:
                raise LayoutError(
                    "A Mesh brings its own devices. Pass its sizes as mesh, or leave devices and topology out."
                )
            self.given = mesh = pins.mesh
        elif devices is None and topology is None and (own := _own_mesh(job)):
            self.given = mesh = own
        else:
            mesh = make_mesh({"data": -1}, **self._options)
        self.devices = list(mesh.devices.flat)
        self.listed_devices = None if devices is None else self.devices
        """The devices, if the user listed them."""

    @property
    def is_pinned(self) -> bool:
        return self.given is not None or self._sizes is not None

    def adopt(self, mesh: Mesh) -> None:
        """Use the mesh that the loss's own constraints are on, if it has the devices to plan for."""
        if set(mesh.devices.flat) == set(self.devices):
            self.given, self.devices = mesh, list(mesh.devices.flat)

    def mesh(self, shape: MeshShape) -> AnyMesh:
        """An abstract one for a shape that takes more devices than there are, or fewer."""
        if shape.devices != len(self.devices):
            return AbstractMesh(*reversed(list(zip(*shape.sizes, strict=True))))
        return self.given or make_mesh(dict(shape.sizes), **self._options)

    def shapes(self, count: int, every_axis: bool = False) -> list[MeshShape]:
        """For ``count`` devices, by the size of the model axis. ``every_axis`` keeps an axis of one device."""
        if (sizes := self.given.shape if self.given else self._sizes) is not None:
            return [MeshShape(tuple(sizes.items()), self._data_axes(tuple(sizes)), self._sequence_axes)]
        if self._sequence_axes:
            return self.with_sequence(count)
        data = list(self._batch_axes or sorted(filter(is_named_data, self._named)) or ["data"])
        model = sorted(self._named - set(data)) or ["model"]
        if len(model) > 1:
            raise LayoutError(
                f"The model's layouts name the axes {specs.quoted(model)}, and only one model axis is sized for you. "
                f'Pass mesh={{"data": -1, "{model[0]}": ...}}, or logical_rules if those are logical names.'
            )
        islands = len(set(map(compat.island_of, self.devices)))
        within = min(len(self.devices) // islands, count) if islands > 1 else count
        islands, found = count // within, []
        for size in (size for size in range(1, within + 1) if within % size == 0):
            last = [(model[0], size)] if size > 1 or every_axis or model[0] in self._named else []
            found.append(MeshShape((*((axis, 1) for axis in data[:-1]), (data[-1], count // size), *last), tuple(data)))
            if (
                islands > 1
                and size < within
                and (len(data) == 2 or not (self._named or every_axis or self._batch_axes))
            ):
                across, inside = data if len(data) == 2 else ("data", "fsdp")  # FSDP may stay off the network
                found.append(MeshShape(((across, islands), (inside, within // size), *last), (across, inside)))
        return found

    def with_sequence(self, count: int) -> list[MeshShape]:
        """Data × sequence, by the size of the sequence axis. None where the mesh or its model axis is named."""
        data, (*_, sequence) = self._batch_axes or ("data",), self._sequence_axes or ("seq",)
        if not self._sequence_axes and (self.is_pinned or self._batch_axes or self._named - {"data", "seq"}):
            return []
        others = [
            (axis, 1)
            for axis in (
                *data[:-1],
                *self._sequence_axes[:-1],
                *sorted(self._named - {*data, *self._sequence_axes, sequence}),
            )
        ]
        sizes = [size for size in range(1 + (count > 1), count + 1) if count % size == 0]
        return [
            MeshShape((*others, (data[-1], count // size), (sequence, size)), data, self._sequence_axes or (sequence,))
            for size in sizes
        ]

    def _data_axes(self, names: tuple[str, ...]) -> specs.Axes:
        if self._batch_axes is not None:
            specs.check_axes(
                "The batch's layout", self._batch_axes + self._sequence_axes, AbstractMesh((1,) * len(names), names)
            )
            return self._batch_axes
        free = [axis for axis in names if not is_named_model(axis) and axis not in self._named]
        return tuple(filter(is_named_data, names)) or tuple(free[:1])


def _own_mesh(job: Job) -> Mesh | None:
    """The mesh of ``jax.set_mesh``, or else that of an array that is split already."""
    if devices := compat.context_devices():
        context = jax.sharding.get_abstract_mesh()
        return Mesh(_grid(devices, context.axis_sizes), context.axis_names, axis_types=context.axis_types)
    shardings = [known_sharding(leaf.value) for leaf in job.leaves + leaves_of(job.batch)]
    return next((s.mesh for s in shardings if s and isinstance(s.mesh, Mesh) and specs.used_axes(s.spec)), None)


def _grid(devices: Sequence[Any], sizes: Sequence[int]) -> Any:
    return np.array(devices).reshape(sizes)


def _named_axes(job: Job, pins: Pins) -> set[str]:
    """The mesh axes that the rules, the annotations, the arrays' shardings and the other keywords name."""
    found: list[Any] = [x for x in jax.tree.leaves(pins.rules) if isinstance(x, jax.P | jax.NamedSharding)]
    for leaf in job.leaves[len(job.groups[0]) if pins.rules is not None else 0 :]:
        if (names := axis_names(leaf.box)) is not None:
            own = tuple(specs.used_axes(getattr(names, "spec", names)))
            found.append(annotation(leaf, AbstractMesh((1,) * len(own), own), pins.logical_rules))
        elif sharding := known_sharding(leaf.value):
            found.append(sharding)
    used = (specs.used_axes(x.spec if isinstance(x, jax.NamedSharding) else x) for x in found)
    return {
        *itertools.chain(*used),
        *(axis for pin in (pins.fsdp, pins.over) if isinstance(pin, tuple) for axis in pin),
    }
