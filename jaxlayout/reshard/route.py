"""The collectives between two layouts, and what they cost. No devices are needed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxlayout.display.blocks import numbers, picture
from jaxlayout.display.page import Bar, Drawable, Note, Page, Table
from jaxlayout.display.parts import Cell, Part, counted
from jaxlayout.errors import LayoutError
from jaxlayout.layout.cells import Cells
from jaxlayout.layout.flat import FlatLayout
from jaxlayout.layout.model import TensorLayout, device_count, require_layout
from jaxlayout.layout.sizes import memory_limit
from jaxlayout.reshard.choose import check_pair
from jaxlayout.reshard.hops import GroupCollective, Hop, Permutes
from jaxlayout.reshard.search import Chain, cheapest
from jaxlayout.units import size

_MOST_DRAWN = 256


class RouteStep(NamedTuple):
    """One line of a route. The figures are for the busiest device, over all chunks."""

    kind: str
    """One of "local reshape", "slice", "all-gather", "all-to-all" and "permute"."""
    collectives: int
    bytes_received: int


@dataclass(frozen=True, repr=False)
class Route(Drawable):
    """How an array gets from one layout to another. ``route`` makes one; all figures are bytes per device."""

    src: TensorLayout
    """The layout that the array starts in."""
    dst: TensorLayout
    """The layout that it ends in."""
    dtype: np.dtype
    """Of the array."""
    memory: int | None
    """The limit on ``peak_bytes``, if there is one."""
    _chain: Chain = field(compare=False)

    def _bytes(self, elements: int) -> int:
        return 0 if 0 in self.src.tensor_shape else elements * self.dtype.itemsize

    @property
    def steps(self) -> tuple[RouteStep, ...]:
        """In order, each with its ``kind``, ``collectives`` and ``bytes_received``."""
        chunks = self._chain.chunks
        return tuple(
            RouteStep(h.name, chunks * h.collectives, self._bytes(chunks * h.received)) for h in self._chain.hops
        )

    @property
    def collectives(self) -> int:
        """How many there are, over all steps."""
        return self._chain.collectives

    @property
    def bytes_received(self) -> int:
        """What the busiest device receives, padding included."""
        return self._bytes(self._chain.received)

    @cached_property
    def lower_bound(self) -> int:
        """The most of its target block that any one device lacks. No route receives less."""
        return self._bytes(Cells(self._chain.src, self._chain.dst).lower_bound)

    @property
    def peak_bytes(self) -> int:
        """The source block, the target block and the buffers in use between them."""
        return self._bytes(self._chain.peak)

    @property
    def forward_cost(self) -> int:
        """``bytes_received`` plus a fixed charge for the latency of each collective. Routes are chosen by it."""
        return int(self._chain.cost(self.dtype.itemsize))

    @property
    def backward_cost(self) -> int:
        """The cost of the way back, which a gradient takes."""
        return self.reverse().forward_cost

    def reverse(self) -> Route:
        """The route from ``dst`` to ``src``."""
        return route(self.dst, self.src, dtype=self.dtype, memory=self.memory)

    def __str__(self) -> str:
        return str(self._steps_page())

    __repr__ = __str__

    def _page(self) -> Page:
        page = self._steps_page()
        if device_count(self.src) > _MOST_DRAWN:
            return page
        parts = [*picture(self.src, "Source"), *page.parts, *picture(self.dst, "Target")]
        return Page(page.title, parts, page.subtitle)

    def _steps_page(self) -> Page:
        chain, received, bound = self._chain, self.bytes_received, self.lower_bound
        rows: list[list[Cell]] = [
            [
                step.kind + (f" × {step.collectives}" if step.collectives > 1 else ""),
                _partners(hop),
                size(self._bytes(chain.chunks * hop.cells.dst.block_size)),
                size(step.bytes_received),
                Bar(step.bytes_received, received),
            ]
            for step, hop in zip(self.steps, chain.hops, strict=True)
        ]
        verdict = "Nothing moves."
        if bound:
            ratio = (
                "the lower bound" if received == bound else f"{received / bound:.2f}× the lower bound of {size(bound)}"
            )
            verdict = f"Receives {size(received)} in {counted(self.collectives, 'collective')}: {ratio}."
        chunks = f", in {chain.chunks} chunks" if chain.chunked else ""
        parts: list[Part] = [
            Table(["step", "between", ">block after", ">received", ""], rows),
            Note(verdict, "good" if received == bound else "plain"),
            Note(
                f"Peak memory {size(self.peak_bytes)}{chunks}. "
                f"Cost with latency: {size(self.forward_cost)} forward, {size(self.backward_cost)} backward.",
                "quiet",
            ),
        ]
        ends = [f"{list(x.tensor_shape)} {x.tensor_map} of {x.device_arrangement}" for x in (self.src, self.dst)]
        return Page("Route", parts, f"{self.dtype} {ends[0]} → {ends[1]}")


def _partners(hop: Hop) -> str:
    """Who talks to whom, by one example."""
    if isinstance(hop, GroupCollective):
        first = hop.groups[np.argmin(hop.groups.min(axis=1))].tolist()
        return f"{counted(len(hop.groups), 'group')} of {len(first)}, such as {numbers(first)}"
    if isinstance(hop, Permutes):
        senders = np.array([r.senders for r in hop.rounds])
        foreign = (senders >= 0) & (senders != np.arange(senders.shape[1]))
        rank = int(foreign.sum(axis=0).argmax())
        return f"pairs, such as {rank} from {numbers(np.unique(senders[foreign[:, rank], rank]).tolist())}"
    return "no devices"


def route(src: TensorLayout, dst: TensorLayout, *, dtype: Any = "float32", memory: float | str | None = None) -> Route:
    """Plan the move from ``src`` to ``dst``. Different shapes mean a row-major reshape.

    ``memory``, in bytes or as text such as "2GiB", limits ``peak_bytes``; the array then moves in chunks.

    >>> rows, columns = (TensorLayout((8,), split, (1024, 1024)) for split in [(0, -1), (-1, 0)])
    >>> r = route(rows, columns)
    >>> [step.kind for step in r.steps], r.bytes_received, r.lower_bound
    (['all-to-all'], 458752, 458752)
    """
    require_layout("src", src)
    require_layout("dst", dst)
    check_pair(src, dst)
    kind, limit = _dtype(dtype), memory_limit(memory)
    chain = cheapest(
        FlatLayout.of(src), FlatLayout.of(dst), kind.itemsize, limit if math.prod(src.tensor_shape) else None
    )
    return Route(src, dst, kind, limit, chain)


def _dtype(dtype: Any) -> np.dtype:
    refusal = LayoutError(f'dtype must be a type of number, such as "float32" or jnp.bfloat16, not {dtype!r}.')
    try:
        kind = np.dtype(dtype)
    except (TypeError, ValueError):
        raise refusal from None
    if dtype is None or kind.kind in "OSU" or not kind.itemsize:
        raise refusal
    return kind
