"""What joins a group of devices: a torus with or without wraparound, NVLink or PCIe, or the network."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from jaxlayout.compat import island_of
from jaxlayout.hardware.chips import Chip

_RING_KINDS = ("all-gather", "all-reduce", "reduce-scatter", "collective-broadcast")
_ON_CHIP = 3
"""How much faster than a ring the two devices of one chip are taken to exchange data."""


class GroupLink(NamedTuple):
    """The wires under one group of devices, as a collective over that group sees them."""

    name: str
    bandwidth: float
    """Bytes per second that a device receives in a gather or a reduction."""
    direct_bandwidth: float
    """The same in an all-to-all or a permute, whose messages cross, and share, the links between their ends."""
    latency: float
    """Seconds for a message to reach the whole group."""

    def seconds_per_byte(self, kind: str) -> float:
        """For each byte received."""
        return 1 / (self.bandwidth if kind in _RING_KINDS else self.direct_bandwidth)

    def start_seconds(self, kind: str) -> float:
        """The time of a collective that moves next to nothing. An all-reduce goes round twice."""
        return 2 * self.latency if kind == "all-reduce" else self.latency


_NO_LINK = GroupLink("none", math.inf, math.inf, 0.0)


class Links:
    """The links of one mesh on one kind of chip.

    Devices say where they lie. Where they cannot, as on an ``AbstractMesh`` or when CPU devices stand in for a chip,
    each ``chip.node_size`` devices in the mesh's order make a node, and every group on a torus is taken for one ring.
    """

    def __init__(self, chip: Chip, mesh: Mesh | AbstractMesh | None) -> None:
        self.chip, self._mesh = chip, mesh
        devices = list(mesh.devices.flat) if isinstance(mesh, Mesh) else []
        platform = devices[0].platform if devices else "cpu"
        on_torus = platform == "tpu" and chip.node_size is None
        self._islands = np.array(list(map(island_of, devices))) if on_torus or platform == "gpu" else None
        self._coords = np.array([device.coords for device in devices]) if on_torus else None
        self._chip_devices = 1 + max(device.core_on_chip for device in devices) if on_torus else 1
        self._ranks = np.argsort(np.argsort([device.id for device in devices])) if platform == "gpu" else None
        self._of_group = functools.cache(self._find)
        self._along = functools.cache(self._find_along)

    def along(self, axes: Sequence[str]) -> GroupLink:
        """The link of a collective over some of the mesh's axes."""
        return self._along(frozenset(axes))

    def joining(self, groups: Sequence[Sequence[int]]) -> GroupLink:
        """The link of the slowest of some groups, whose members are positions in ``mesh.devices.flat``."""
        links = (self._of_group(tuple(group)) for group in groups)
        return min(links, key=lambda link: (link.bandwidth, -link.latency), default=_NO_LINK)

    def _find_along(self, axes: frozenset[str]) -> GroupLink:
        assert self._mesh is not None
        inner = [self._mesh.axis_names.index(axis) for axis in axes]
        grid = np.arange(self._mesh.size).reshape(self._mesh.axis_sizes)
        size = math.prod(grid.shape[i] for i in inner)
        return self.joining(np.moveaxis(grid, inner, range(-len(inner), 0)).reshape(-1, size).tolist())

    def _find(self, group: tuple[int, ...]) -> GroupLink:
        members = np.array(group)
        if self._islands is not None:
            islands = self._islands[members]
        else:
            islands = members // (self.chip.node_size or members.max() + 1)
        near = members[islands == islands[0]]
        fast = self._within_island(near)
        count = len(set(islands))
        return fast if count == 1 else self._across_islands(fast, len(near), count)

    def _within_island(self, members: np.ndarray) -> GroupLink:
        chip, count = self.chip, len(members)
        if count == 1:
            return _NO_LINK
        if chip.node_size is not None:
            ranks = members if self._ranks is None else self._ranks[members]
            latency = (count - 1) * chip.link_latency
            if chip.nvlink_size and len(set(ranks // chip.nvlink_size)) > 1:
                name, bandwidth = "PCIe", chip.host_bandwidth * chip.achieved.pcie
            else:
                name, bandwidth = "NVLink", chip.link_bandwidth * chip.achieved.nvlink
            return GroupLink(name, bandwidth, bandwidth, latency)
        if self._coords is None:
            return GroupLink("ring", chip.link_bandwidth, chip.link_bandwidth, count // 2 * chip.link_latency)
        return _on_torus(chip, self._coords[members], self._coords.max(0) + 1, self._chip_devices)

    def _across_islands(self, fast: GroupLink, near: int, islands: int) -> GroupLink:
        """On TPUs, a gather fetches each island's share over the network once, split among the ``near`` members there,
        and then shares it out. NCCL's rings use the network and the node's own links at once.
        """
        chip, others = self.chip, near * islands - 1
        network = chip.network_bandwidth * chip.achieved.network
        if chip.node_size is None:
            gather = (islands - 1) / network + (near - 1) * islands / fast.bandwidth
        else:
            gather = others / min(near * network, fast.bandwidth)
        direct = (islands - 1) * near / network + (near - 1) / fast.direct_bandwidth
        name = "network" if near == 1 else f"{fast.name} and network"
        return GroupLink(name, others / gather, others / direct, fast.latency + (islands - 1) * chip.network_latency)


def _on_torus(chip: Chip, coords: np.ndarray, extents: np.ndarray, chip_devices: int) -> GroupLink:
    """Each dimension that the group spans adds two links if it closes into a ring, and otherwise one.

    A group that takes every k-th chip of a dimension shares its links with k - 1 others. Where a chip is several
    devices, a group has the links of only those that it includes.
    """
    chips = len(np.unique(coords, axis=0))
    if chips == 1:
        return GroupLink("on chip", _ON_CHIP * chip.link_bandwidth, _ON_CHIP * chip.link_bandwidth, chip.link_latency)
    included = len(coords) / chips
    one_way = chip.link_bandwidth / 2 * included / chip_devices
    bandwidth, direct, hops, rings = 0.0, math.inf, 0, []
    for positions, extent, wraps in zip(coords.T, extents, _wraparound(extents), strict=True):
        stops = np.unique(positions)
        if len(stops) == 1:
            continue
        gaps = np.diff(stops)
        stride = int(min(gaps.min(), extent - gaps.sum()) if wraps else gaps.min())
        ring = bool(wraps and stride * len(stops) == extent)
        own = (2 if ring else 1) * one_way / stride
        bandwidth += own
        # In an all-to-all, the middle link of a line of n chips carries n/4 of one device's buffer each way.
        direct = min(direct, own / included * min(1, 4 * (1 - 1 / len(coords)) / len(stops)))
        hops += stride * (len(stops) // 2 if ring else len(stops) - 1)
        rings.append(ring)
    return GroupLink("ICI ring" if all(rings) else "ICI line", bandwidth, direct, hops * chip.link_latency)


def _wraparound(extents: np.ndarray) -> list[bool]:
    """A 3-D slice wraps if it is made of whole 4x4x4 cubes, and a 2-D one along a side of the full 16 chips."""
    if extents[-1] > 1:
        return [bool((extents % 4 == 0).all())] * len(extents)
    return [extent == 16 for extent in extents]
