"""What it costs to change a value's layout, as a chain of constraints that XLA compiles to one collective each.

Given two arbitrary layouts, XLA often gathers the whole array. Given a slice, a gather, an all-to-all or a
permutation, it does just that. So a conversion is the shortest path through those four moves.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import CPU, Chip
from jaxlayout.layout.specs import AnyMesh, Axes, Dims

GATHER_WEIGHT = 1.01
"""A tie-break. Scattering and gathering again moves what one all-reduce moves, and the simpler plan should win."""


class State(NamedTuple):
    dims: Dims
    unreduced: Axes = ()
    """Axes along which the devices hold partial results, not yet combined."""


class Payload(NamedTuple):
    """What the cost of moving a value depends on."""

    shape: tuple[int, ...]
    nbytes: int
    scatters: bool
    """Whether the compiler can combine its partial results with a reduce-scatter."""


class _Price(NamedTuple):
    """The time of one move is ``start + per_byte * nbytes``, for the bytes of the whole array."""

    start: float
    per_byte: float


_SLICE = _Price(1e-18, 0)
"""To csgraph a zero is no edge, so a slice gets a time far below any collective's."""


class Moves:
    """The conversions on one mesh and chip."""

    def __init__(self, mesh: AnyMesh, chip: Chip) -> None:
        self.axes = {name: count for name, count in mesh.shape.items() if count > 1}
        self.chip, self.devices, self.links = chip, mesh.size, prices.Links(chip, mesh)
        self.layouts = functools.cache(self._layouts)
        self._graph = functools.cache(self._build_graph)
        self._paths = functools.cache(self._find_paths)

    def pieces(self, dims: Sequence[Axes]) -> int:
        return math.prod(self.axes[axis] for axes in dims for axis in axes)

    def limit(self, size: int) -> int:
        """The part of a size that matters for splitting it: 1 if no axis divides it."""
        return math.gcd(size, self.devices) if size and any(size % n == 0 for n in self.axes.values()) else 1

    def _layouts(self, sizes: tuple[int, ...], orders: bool = True) -> list[Dims]:
        """Every way to split ``sizes``, the unsplit one first. Without ``orders``, axes stay in the mesh's order."""
        found: list[Dims] = [((),) * len(sizes)]
        for axis, count in self.axes.items():
            found += [
                _with(dims, d, (*axes[:at], axis, *axes[at:]))
                for dims in found
                for d, axes in enumerate(dims)
                if sizes[d] % (count * self.pieces([axes])) == 0
                for at in (reversed(range(len(axes) + 1)) if orders else [len(axes)])
            ]
        return found

    def seconds(self, array: Payload, sources: Sequence[State], targets: Sequence[State]) -> np.ndarray:
        """The time from each source to each target. An unreduced target can be reached only from itself."""
        index, times, _ = self._paths(array.shape, array.nbytes)
        columns = [index[target.dims] for target in targets]
        table = np.array(
            [np.min([t + times[index[d], columns] for d, t in self._reductions(array, s)], 0) for s in sources]
        )
        for j, target in enumerate(targets):
            if target.unreduced:
                table[:, j] = [0 if source == target else np.inf for source in sources]
        return table

    def chain(self, array: Payload, source: State, target: State) -> tuple[Dims, ...]:
        """The layouts on the way, from the one to ask of the producer to the target."""
        if target.unreduced:
            return (target.dims,)
        index, times, previous = self._paths(array.shape, array.nbytes)
        layouts, path = list(index), [index[target.dims]]
        start, _ = min(self._reductions(array, source), key=lambda x: x[1] + times[index[x[0]], path[0]])
        while path[-1] != index[start]:
            path.append(previous[index[start], path[-1]])
        return tuple(layouts[i] for i in reversed(path))

    def _time(self, kind: str, result_bytes: float, axes: Axes) -> float:
        return prices.seconds(kind, result_bytes, self.pieces([axes]), self.links.along(axes))

    def _price(self, kind: str, result_share: float, axes: Axes) -> _Price:
        link, received = self.links.along(axes), prices.bytes_received(kind, result_share, self.pieces([axes]))
        weight = GATHER_WEIGHT if kind == "all-gather" else 1
        start, per_byte = link.start_seconds(kind), weight * received * link.seconds_per_byte(kind)
        if kind == "all-to-all" and self.chip is not CPU:  # one kernel packs the block, and another unpacks it
            start += prices.launch_seconds(self.chip, kernels=2)
            per_byte += prices.memory_seconds(self.chip, 4 * result_share)
        return _Price(start, per_byte)

    def _reductions(self, array: Payload, state: State) -> Iterator[tuple[Dims, float]]:
        """The layouts in which partial results can be combined, each with its time."""
        block = array.nbytes / self.pieces(state.dims)
        yield state.dims, self._time("all-reduce", block, state.unreduced)
        if not array.scatters:
            return
        for count in range(1, 1 + len(state.unreduced)):
            for axes, d in itertools.product(itertools.combinations(state.unreduced, count), range(len(array.shape))):
                # The TPU compiler falls back to an all-reduce rather than cut through a tile's 128 lanes.
                tile = 128 if d == len(array.shape) - 1 else 1
                if array.shape[d] % (self.pieces([state.dims[d], axes]) * tile) == 0:
                    piece, rest = block / self.pieces([axes]), tuple(a for a in state.unreduced if a not in axes)
                    seconds = self._time("reduce-scatter", piece, axes) + self._time("all-reduce", piece, rest)
                    yield _with(state.dims, d, state.dims[d] + axes), seconds

    def _find_paths(self, shape: tuple[int, ...], nbytes: int) -> tuple[dict[Dims, int], np.ndarray, np.ndarray]:
        index, starts, ends, table = self._graph(tuple(map(self.limit, shape)))
        graph = sparse.csr_array((table @ np.array([1, nbytes], float), (starts, ends)), shape=(len(index),) * 2)
        shortest, previous = csgraph.dijkstra(graph, return_predecessors=True)
        return index, shortest, previous

    def _build_graph(self, sizes: tuple[int, ...]) -> tuple[dict[Dims, int], np.ndarray, np.ndarray, np.ndarray]:
        """The single moves between layouts: the number of each layout, and each move's start, end and price."""
        index = {dims: i for i, dims in enumerate(self.layouts(sizes))}
        alike: dict[tuple[int, ...], list[Dims]] = {}
        for dims in index:
            alike.setdefault(tuple(self.pieces([axes]) for axes in dims), []).append(dims)
        moves: dict[tuple[Dims, Dims], _Price] = {}
        for group in alike.values():
            for a, b in itertools.permutations(group, 2):
                changed = {axis for old, new in zip(a, b, strict=True) if old != new for axis in old + new}
                moves[a, b] = self._price("collective-permute", 1 / self.pieces(a), tuple(changed))
        for dims in index:
            for d, axes in enumerate(dims):
                for cut in range(len(axes)):
                    gathered, last = _with(dims, d, axes[:cut]), axes[cut:]
                    moves[gathered, dims] = _SLICE
                    moves[dims, gathered] = self._price("all-gather", 1 / self.pieces(gathered), last)
                    for other in set(range(len(dims))) - {d}:
                        if (moved := _with(gathered, other, dims[other] + last)) in index:
                            moves[dims, moved] = self._price("all-to-all", 1 / self.pieces(dims), last)
        starts, ends = (np.array([index[pair[side]] for pair in moves], np.int32) for side in (0, 1))
        return index, starts, ends, np.array(list(moves.values())).reshape(-1, 2)


def _with(dims: Dims, d: int, axes: Axes) -> Dims:
    return (*dims[:d], axes, *dims[d + 1 :])
