"""Cutting a dimension into pieces without moving an element between devices, and putting it together again."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.graph.analysis.splits import Place
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Axes, Dims


@dataclass(frozen=True)
class Pieces:
    """``length`` elements, which ``axes`` split, in ``count`` pieces. Piece j is the j-th run of each device's share.

    With four rows, two devices and two pieces, the devices hold ``[a, b]`` and ``[c, d]``, and the pieces are
    ``[a, c]`` and ``[b, d]``. Where the numbers do not divide, copies of a last element fill the gaps: three rows on
    one device give ``[a, b]`` and ``[c, c]``. So padding is as well-behaved as real data, and only sums must mask it.
    """

    length: int
    count: int
    axes: Axes
    mesh: AnyMesh

    @property
    def devices(self) -> int:
        return specs.devices_on(self.mesh, self.axes)

    @property
    def each(self) -> int:
        """How many elements a device has in one piece."""
        return -(-self.length // (self.devices * self.count))

    @property
    def size(self) -> int:
        return self.devices * self.each

    @property
    def is_padded(self) -> bool:
        return self.size * self.count != self.length

    def shape(self, whole: tuple[int, ...], place: Place | None) -> tuple[int, ...]:
        """The shape of one piece of an array."""
        return whole if place is None else _with(whole, place.dim, place.major * self.size * place.minor)

    def dims(self, rank: int, place: Place) -> Dims:
        return tuple(self.axes if d == place.dim else () for d in range(rank))

    def split(self, x: Any, place: Place, dims: Dims | None = None, fill: Any = None) -> Any:
        """All pieces of ``x``, on a new leading dimension. ``dims`` is its layout, and ``fill`` pads it if given."""
        (at, major, minor), shape = place, x.shape
        dims = self.dims(x.ndim, place) if dims is None else dims
        if major == 1 and self._shares == self.devices:
            x = specs.pin(x, dims, self.mesh)
        if self.is_padded:
            x = x.reshape(_with(shape, at, major * self._shares, self.length // self._shares, minor))
            last = jax.lax.slice_in_dim(x, -1, None, axis=at + 1)
            gap = _with(x.shape, at + 1, (self.size * self.count - self.length) // self._shares)
            x = jnp.concatenate([x, jnp.broadcast_to(last if fill is None else fill, gap)], at + 1)
        x = x.reshape(_with(shape, at, major * self.devices, self.count, self.each * minor))
        x = jnp.moveaxis(x, at + 1, 0).reshape(self.count, *self.shape(shape, place))
        return specs.pin(x, ((), *dims), self.mesh) if major == 1 else x

    def take(self, x: Any, place: Place, number: Any) -> Any:
        """One piece of ``x``."""
        return jax.lax.dynamic_index_in_dim(self.split(x, place), number, keepdims=False)

    def join(self, pieces: Any, place: Place) -> Any:
        """The inverse of ``split``."""
        (at, major, minor), shape = place, pieces.shape[1:]
        x = pieces.reshape(self.count, *_with(shape, at, major * self.devices, self.each * minor))
        x = jnp.moveaxis(x, 0, at + 1)
        if self.is_padded:
            x = x.reshape(_with(shape, at, major * self._shares, self.size * self.count // self._shares, minor))
            x = jax.lax.slice_in_dim(x, 0, self.length // self._shares, axis=at + 1)
        return x.reshape(_with(shape, at, major * self.length * minor))

    @property
    def _shares(self) -> int:
        """Each device pads its own share, unless the elements cannot be dealt out evenly."""
        return 1 if self.length % self.devices else self.devices


def _with(shape: tuple[int, ...], dim: int, *sizes: int) -> tuple[int, ...]:
    return *shape[:dim], *sizes, *shape[dim + 1 :]
