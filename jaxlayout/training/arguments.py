"""Bringing the arguments of a step into the plan's layouts, and keeping donation from buffers that others share."""

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayout.errors import LayoutError, listing
from jaxlayout.graph.calls import ALL_NUMBERS, flatten, is_traced
from jaxlayout.interop.modules import Split, is_split
from jaxlayout.layout import specs
from jaxlayout.trees import Leaf, Path, leaves_of, like, name_of

Place = Callable[[Any, NamedSharding], Any]


def moved(x: Any, sharding: NamedSharding) -> Any:
    """An array in this layout, or a shape with it. A tracer's layout is the compiler's affair."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(sharding=sharding)
    if isinstance(x, jax.core.Tracer) or getattr(x, "sharding", None) == sharding:
        return x
    return jax.device_put(x, sharding)


def copied(x: Any, sharding: NamedSharding) -> Any:
    """The same, in buffers of its own. A ``device_put`` that moves an array may share some, whatever it is told."""
    x = moved(x, sharding)
    return x if isinstance(x, jax.ShapeDtypeStruct) else jax.device_put(x, sharding, may_alias=False)


def donatable(x: Any, sharding: NamedSharding) -> Any:
    """Only what is in place already is the step's to donate. The caller keeps anything else."""
    return x if isinstance(x, jax.core.Tracer) or getattr(x, "sharding", None) == sharding else copied(x, sharding)


def strong(x: Any) -> Any:
    """A number or weakly typed array with the type that it has after one step, so that the second compiles nothing."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(weak_type=False) if x.weak_type else x
    return jnp.asarray(x, jnp.result_type(x)) if type(x) in ALL_NUMBERS or getattr(x, "weak_type", False) else x


class Layouts:
    """The planned sharding of each array of one argument, by its path."""

    def __init__(self, name: str, shardings: Any) -> None:
        self.name, self._table = name, {leaf.path: leaf.value for leaf in leaves_of(shardings)}
        self._last: tuple[Any, list[Path]] = jax.tree.structure(()), []
        """The structure that came last, and its paths, which are too slow to find at every step."""

    def place(self, tree: Any, place: Place = moved, *, is_carried: bool = False, is_planned: bool = True) -> Any:
        """``tree`` with each array placed. What ``is_carried`` into the next step has its numbers placed too.

        Unless the tree ``is_planned``, a leaf that the plan does not know is left where it is.
        """
        arrays, static = flatten(tree, ALL_NUMBERS)
        if static.structure != self._last[0]:
            self._last = static.structure, _paths(tree)
        paths = static.traced(self._last[1])
        if is_planned and (new := [path for path in paths if path not in self._table]):
            raise LayoutError(
                f"The plan knows no {listing([name_of((self.name, *path)) for path in new])}. "
                "Pass the tree that plan_training got, or make another plan."
            )

        def placed(x: Any, sharding: NamedSharding | None) -> Any:
            x = strong(x) if is_carried else x
            if sharding is None or not is_traced(x):
                return x
            return place(x, sharding if getattr(x, "sharding", None) == sharding else _fitted(sharding, x.shape))

        return static.rebuild(map(placed, arrays, map(self._table.get, paths)))

    def constrained(self, tree: Any, start: Path) -> Any:
        """The part of the argument that lies at ``start``, as the step must hand it back."""
        leaves = [(leaf.value, self._table.get(start + leaf.path)) for leaf in leaves_of(tree)]
        return like(tree, [x if sharding is None else specs.constrain(x, sharding) for x, sharding in leaves])


def _paths(tree: Any) -> list[Path]:
    """Of each leaf, as they were before the nnx objects were split."""
    return [
        leaf.path + inner.path
        for leaf in leaves_of(tree, is_split)
        for inner in leaves_of(leaf.value.variables if isinstance(leaf.value, Split) else leaf.value)
    ]


def _fitted(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """``sharding``, less the splits that do not divide this shape, as for a short last batch."""
    if len(sharding.spec) == 0:
        return sharding
    dims = specs.dims_of(sharding.spec, len(shape))
    kept = [() if n % specs.devices_on(sharding.mesh, axes) else axes for n, axes in zip(shape, dims, strict=False)]
    return sharding if kept == list(dims) else sharding.update(spec=specs.spec_of(kept))


def placed_batch(batch: Any, planned: Mapping[Path, NamedSharding], rows: NamedSharding) -> Any:
    """A batch of any size and structure. A leaf that the plan has not seen is split by its ``rows``."""
    whole = rows.update(spec=PartitionSpec())

    def placed(leaf: Leaf) -> Any:
        x = leaf.value
        if is_traced(x):
            return moved(x, _fitted(planned.get(leaf.path, rows), x.shape) if x.shape else whole)
        if type(x) not in ALL_NUMBERS:
            raise LayoutError(f"{name_of(('batch', *leaf.path))} is a {type(x).__name__}. A batch holds only arrays.")
        return x

    return like(batch, map(placed, leaves_of(batch)))


class Donations:
    """Copies an array that is to be donated if another argument shares its buffers, as a reference model may."""

    def __init__(self) -> None:
        self._apart: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()
        """What the last step made, and what it did not donate. No two of these share a buffer that matters."""

    def unshared(self, donated: Any, kept: Any) -> Any:
        own, others = jax.tree.leaves(donated), _concrete(kept)
        groups = collections.defaultdict(list)
        for i, x in enumerate(own + others):
            if _is_concrete(x) and x.size:
                groups[x.shape, x.dtype].append((i, x))
        for group in groups.values():
            if group[0][0] >= len(own) or len(group) == 1:
                continue
            # Reading an address may wait for the device, so it is done only for arrays that are new to the step.
            is_known = all(id(x) in self._apart for _, x in group)
            seen: set[int] = set()
            for i, x in reversed(group):
                buffers = {id(x)} if is_known else {s.data.unsafe_buffer_pointer() for s in x.addressable_shards}
                if i < len(own) and not seen.isdisjoint(buffers):
                    own[i] = copied(x, x.sharding)
                seen |= buffers
        return like(donated, own)

    def record(self, made: Any, kept: Any) -> None:
        self._apart = weakref.WeakValueDictionary({id(x): x for x in _concrete((made, kept))})


def _is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def _concrete(tree: Any) -> list[jax.Array]:
    return list(filter(_is_concrete, jax.tree.leaves(tree)))
