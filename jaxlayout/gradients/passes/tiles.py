"""Making values that are too large a piece at a time, such as logits or attention scores.

The ops that make or read a large value form a group. The independence analysis is asked about each dimension of its
values, and the group becomes loops along the best one. For logits, that is the tokens::

    for piece in tokens:
        logits = x[piece] @ table
        total += cross_entropy(logits)
        dlogits = ...                       the cotangent of a mean is known, so the backward pass follows at once
        dx[piece], dtable += ...

Attention's cotangent comes only after the later layers. ``remat_large.py`` has put a checkpoint round it, so its
forward and backward passes are two groups, and the second makes the scores again.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxlayout.errors import listing, warn
from jaxlayout.gradients.context import Context
from jaxlayout.gradients.passes.inplace import sum_over_trips
from jaxlayout.gradients.passes.large import Sizes, generators, groups
from jaxlayout.gradients.passes.pieces import Pieces
from jaxlayout.gradients.passes.piecewise import Piecewise, through
from jaxlayout.gradients.passes.remat_large import with_masks_at_readers
from jaxlayout.graph import explicit
from jaxlayout.graph.analysis.arithmetic import flops
from jaxlayout.graph.analysis.independence import Independence
from jaxlayout.graph.analysis.layers import ops_within
from jaxlayout.graph.analysis.regions import Region, regions
from jaxlayout.graph.analysis.splits import SUM, Place
from jaxlayout.graph.jaxpr import Graph, Op, Value, retraced
from jaxlayout.graph.nodes import Inputs, Loop, Outputs
from jaxlayout.graph.subgraphs import last_reads, pruned, subgraph
from jaxlayout.graph.walk import Values, holds
from jaxlayout.layout.specs import devices_on
from jaxlayout.units import size

_ROUNDS = 3
"""A further round takes the groups that overlapped another, and the pieces that are still too large."""
_WORTHWHILE = 0.75
"""A tiling that still holds more than this share of the largest value would only add copies of it."""


class _Tiling(NamedTuple):
    """How to run some consecutive ops, which make up ``apart.graph``."""

    apart: Independence
    pieces: Pieces
    largest: float
    """The bytes, over all devices, above which a value is not held between two loops."""


def tile_large_values(graph: Graph, context: Context) -> Graph:
    """With ``tile``, no intermediate value is larger than that on a device, if some dimension of it stays apart."""
    if context.tile is None:
        return graph
    sizes = Sizes(graph, context)
    graph = with_masks_at_readers(graph, sizes.large, sizes.of_weights - sizes.spread)
    for _ in range(_ROUNDS):
        tiler = _Tiler(sizes if sizes.graph is graph else Sizes(graph, context))
        if not tiler.tilings:
            break
        graph = retraced(graph, lambda args, tiler=tiler: tiler.run(tiler.sizes.graph, args))  # type: ignore[misc]
    if tiler.left:
        warn(
            f"tile={size(context.tile)} leaves {listing(tiler.left, 3)} whole, because no dimension stays apart in "
            "the operations there. If one is a kernel that treats a dimension apart, declare it with jaxlayout.kernel."
        )
    return graph


class _Tiler:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self._mesh = sizes, sizes.context.mesh
        self.tilings: dict[Op, _Tiling] = {}
        """By the first of their ops."""
        self.left: list[str] = []
        self._plan(sizes.graph)

    def _plan(self, graph: Graph) -> None:
        graph = pruned(graph, graph.outputs, keeps_effects=True)  # an unused op would ask for its operands whole
        position, last, taken = {op: at for at, op in enumerate(graph.ops)}, last_reads(graph), set[Op]()
        found = [(members, generators(graph, members, self.sizes)) for members in groups(graph, self.sizes)]
        for members, cheap in found:  # these ops run again with their group, so their operands must last until then
            last |= {x: max(last[x], position[members[0]]) for x in subgraph(cheap, []).inputs}
        for members, cheap in found:
            start, stop = position[members[0]], position[members[-1]] + 1
            ops = graph.ops[start:stop]
            if taken.isdisjoint(ops):
                earlier = [op for op in cheap if position[op] < start]
                span = subgraph(earlier + ops, [y for op in ops for y in op.outputs if last.get(y, 0) >= stop])
                if tiling := self._best(span, members, cheap):
                    self.tilings[ops[0]] = tiling
                    taken.update(ops)
        for op in graph.ops:
            is_entered = (op.can_rebuild or op.is_custom) and op.name != "shard_map"
            for body in op.bodies if is_entered and op not in taken else ():
                self._plan(body)

    def _best(self, span: Graph, members: list[Op], cheap: list[Op]) -> _Tiling | None:
        """The least memory, down to the tile's size; then the least arithmetic; then the smallest running sums."""
        sizes = self.sizes
        inside = list(ops_within(members))
        large = sorted((y for op in inside for y in op.outputs if y in sizes.large), key=sizes.nbytes, reverse=True)
        scored = [(self._score(tiling, large), tiling) for tiling in self._candidates(span, {*inside, *cheap}, large)]
        (peak, *_), best = min(scored, key=lambda pair: pair[0], default=((math.inf,), None))
        if peak <= max(sizes.tile, _WORTHWHILE * sizes.nbytes(large[0])):
            return best
        maker = next(op for op in inside if large[0] in op.outputs)
        self.left.append(f"{large[0].dtype}{list(large[0].shape)} at {maker.source}")
        return None

    def _candidates(self, span: Graph, members: set[Op], large: list[Value]) -> Iterator[_Tiling]:
        sizes, tried = self.sizes, set[tuple[Value, int]]()
        outer = {value for op in span.ops for value in op.outputs}
        for value in {value.shape: value for value in reversed(large) if value in outer}.values():
            for dim, (length, axes) in enumerate(zip(value.shape, sizes.dims(value), strict=True)):
                share = length // devices_on(self._mesh, axes)
                # Cutting a dimension that a model axis splits would move data in each trip.
                if (value, dim) in tried or share < 2 or not sizes.data_axes.issuperset(axes):
                    continue
                count = _count(share, math.ceil(sizes.nbytes(large[0]) / sizes.tile))
                pieces = Pieces(length, count, axes, self._mesh)
                apart = Independence(span, {value: Place(dim)}, length, pieces.is_padded, members.__contains__)
                tried.update((x, at.dim) for x, at in apart.places.items() if at.major == at.minor == 1)
                yield _Tiling(apart, pieces, min(x.nbytes for x in large) - 1)

    def _score(self, tiling: _Tiling, large: list[Value]) -> tuple[float, float, float]:
        apart, pieces, largest = tiling
        loops = [x for x in regions(apart.graph, apart, pieces.count, largest) if isinstance(x, Region)]
        results = {value for loop in loops for value in loop.results}

        def nbytes(value: Value) -> float:
            is_cut = isinstance(apart.form(value), Place) and value not in results
            return self.sizes.nbytes(value) * (pieces.size / pieces.length if is_cut else 1)

        return (
            max([self.sizes.tile, *map(nbytes, large)]),
            round(math.log(1 + sum(flops(op) for loop in loops for op in loop.ops), 1.05)),
            pieces.count * sum(self.sizes.nbytes(value) for value in results if apart.form(value) == SUM),
        )

    def _split_dim(self, pieces: Pieces, value: Value) -> int | None:
        return next((d for d, axes in enumerate(self.sizes.dims(value)) if not set(axes).isdisjoint(pieces.axes)), None)

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values, done = Values(zip(graph.inputs, args, strict=True)), set[Op]()
        for op in graph.ops:
            if op in self.tilings:
                apart, pieces, largest = self.tilings[op]
                span, split_dim = apart.graph, functools.partial(self._split_dim, pieces)
                piecewise = Piecewise(apart, pieces, _scan, split_dim, repeats_weights=False, largest=largest)
                values.write(span.outputs, piecewise.run(span, values.read(span.inputs)))
                done.update(span.ops)
            elif op not in done and all(value.is_constant or value in values for value in op.inputs):
                xs, is_entered = values.read(op.inputs), holds(op, self.tilings.__contains__)
                values.write(op.outputs, through(op, xs, self.run) if is_entered else explicit.run(op, xs, self._mesh))
        return values.read(graph.outputs)


def _count(length: int, least: int) -> int:
    """A number of pieces, none of which is longer than ``length / least``. One that needs no padding is worth more."""
    least = -(-length // max(length // least, 1))
    return next((count for count in range(least, least + least // 4 + 1) if length % count == 0), least)


def _scan(body: Graph, inputs: Inputs, loop: Loop) -> Outputs:
    """A plain scan, so that weights are gathered before it and gradients reduced after it."""
    return sum_over_trips(body, inputs, loop.summed, loop.trips)
