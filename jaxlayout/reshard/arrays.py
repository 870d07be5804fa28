"""Redistributing and reshaping sharded arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxlayout.errors import LayoutError, integer, warn
from jaxlayout.layout import specs, trees
from jaxlayout.layout.mesh import rearranged, require_unmixed
from jaxlayout.layout.model import TensorLayout, coarsest
from jaxlayout.reshard.choose import target_for
from jaxlayout.reshard.primitive import Shape, chain_for, is_symbolic, move_p, ranks_in, stand_in
from jaxlayout.reshard.route import memory_limit

Side = NamedSharding | PartitionSpec | TensorLayout


def redistribute(x: Any, dst: Any, *, src: Any = None, memory: int | None = None) -> Any:
    """Give ``x`` the layout ``dst``, moving close to the fewest bytes possible.

    ``dst`` and ``src`` are each a ``NamedSharding``, ``PartitionSpec`` or ``TensorLayout``; for a tree of arrays, one
    for all or a tree of them. ``src`` defaults to the array's own sharding, which JAX does not know inside ``jit`` on
    Auto axes. ``memory`` limits the bytes that a device holds for one array, by moving it in chunks.

    >>> from jaxlayout import make_mesh
    >>> from jax.sharding import PartitionSpec as P
    >>> x = jax.device_put(jnp.ones((64, 64)), NamedSharding(make_mesh({"a": 2, "b": 4}), P("a", "b")))
    >>> redistribute(x, P("b", "a")).addressable_shards[0].data.shape
    (16, 32)
    """
    limit, leaves = memory_limit(memory), trees.leaves_of(x)
    if leaves and not any(trees.is_array(leaf.value) for leaf in leaves):
        raise LayoutError(
            f"x holds no array, only a {type(leaves[0].value).__name__}. Pass an array or a tree of them."
        )
    moved = []
    for leaf, target, source in zip(leaves, _per_leaf("dst", dst, x), _per_leaf("src", src, x), strict=True):
        if not trees.is_array(leaf.value):
            moved.append(leaf.value)
            continue
        name = leaf.name if leaf.path else "x"
        if target is None:
            raise LayoutError(f"{name}: dst is None. Pass a NamedSharding, PartitionSpec or TensorLayout.")
        moved.append(_move(name, leaf.value, tuple(leaf.value.shape), target, source, limit))
    return jax.tree.unflatten(jax.tree.structure(x), moved)


def reshape(
    x: Any, shape: Any, dst: Side | None = None, *, src: Side | None = None, memory: int | None = None
) -> jax.Array:
    """Reshape ``x`` in row-major order into the layout ``dst``, moving close to the fewest bytes possible.

    With no ``dst``, the target is one that needs no communication, or else the least. One size may be -1. The other
    arguments are those of ``redistribute``.

    >>> from jaxlayout import make_mesh
    >>> from jax.sharding import PartitionSpec as P
    >>> x = jax.device_put(jnp.ones((8, 512)), NamedSharding(make_mesh({"data": 2, "model": 4}), P("data", "model")))
    >>> tuple(reshape(x, (8, -1, 64)).sharding.spec)
    ('data', 'model')
    """
    if not trees.is_array(x):
        raise LayoutError(f"x must be an array, not a {type(x).__name__}. Reshape a tree with jax.tree.map.")
    return _move("x", x, _new_shape(tuple(x.shape), shape), dst, src, memory_limit(memory))


def _per_leaf(what: str, sides: Any, x: Any) -> list[Any]:
    """One entry of ``sides``, a prefix of the tree ``x``, for each leaf."""
    given, structure = jax.tree.flatten(sides, is_leaf=lambda s: s is None or isinstance(s, Side))
    try:
        parts = structure.flatten_up_to(x)
    except (TypeError, ValueError) as error:
        raise LayoutError(
            f"{what} does not match x. Pass one NamedSharding, PartitionSpec or TensorLayout, or a tree of them "
            f"shaped like x. Cause: {error}"
        ) from None
    return [side for side, part in zip(given, parts, strict=True) for _ in jax.tree.leaves(part)]


def _new_shape(old: Shape, shape: Any) -> Shape:
    given = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (shape,)
    sizes = [size if is_symbolic((size,)) else integer(size, "Each size in shape", -1) for size in given]
    unknown = [dim for dim, size in enumerate(sizes) if isinstance(size, int) and size == -1]
    known = math.prod(size for dim, size in enumerate(sizes) if dim not in unknown)
    if len(unknown) == 1 and known != 0:
        sizes[unknown.pop()] = math.prod(old) // known
    if unknown or math.prod(sizes) != math.prod(old):
        raise LayoutError(
            f"Cannot reshape {old}, which has {math.prod(old)} elements, into {given}. "
            "Use sizes with that product; one of them may be -1."
        )
    return tuple(sizes)


def _move(name: str, x: Any, shape: Shape, dst: Any, src: Any, memory: int | None) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        raise LayoutError(f"{name} is a ShapeDtypeStruct and has no values. Use jax.eval_shape, or jaxlayout.route.")
    value = x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x
    own = trees.known_sharding(x if value is None else value)
    if own is None and src is None and value is None:
        raise LayoutError(
            f"{name}: JAX does not know the sharding of a traced array unless all its mesh axes are Explicit. "
            "Pass it as src=NamedSharding(mesh, spec)."
        )
    before, after = stand_in(tuple(x.shape), shape)
    mesh = _mesh(own, src, dst)
    source = own if src is None else _sharding(f"{name}: src", src, before, mesh)
    target = None if dst is None else _sharding(f"{name}: dst", dst, after, source.mesh if source else mesh)
    if source is None:  # The array is on the host or on one device, and so on no mesh.
        return jnp.reshape(x, shape) if target is None else jax.device_put(x.reshape(shape), target)
    if own is not None and src is not None and not _same(own, source, before):
        warn(f"{name} is laid out as {own.spec} on {dict(own.mesh.shape)}, not as src says. Correct src, or omit it.")
        source = own
    source = _in_context(
        NamedSharding(mesh, source.spec)
        if mesh.shape_tuple == source.mesh.shape_tuple and not isinstance(source.mesh, Mesh)
        else source
    )
    target = _in_context(target or _target(source, before, after, x.dtype.itemsize))
    _check(name, source, target, traced=value is None)
    if is_symbolic(x.shape, shape):
        _check_unsplit(name, (source, x.shape), (target, shape))
    if own is None and value is not None and isinstance(source.mesh, Mesh):
        x = jax.device_put(x, source)
    if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return _run(x, shape, source, target, memory)
    data = jax.random.key_data(x)
    moved = _run(data, (*shape, *data.shape[x.ndim :]), source, target, memory)
    return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(x))


def _run(x: Any, shape: Shape, src: NamedSharding, dst: NamedSharding, memory: int | None) -> Any:
    chain = chain_for(src, dst, x.shape, shape, x.dtype, memory)
    if ranks_in(src, dst) is not None:
        return move_p.bind(x, src=src, dst=dst, shape=shape, memory=memory)
    # The constraints show ``jit`` the devices, and let the compiler carry both layouts to the operators around.
    x = _constrain(x, src)
    if is_symbolic(x.shape, shape) and chain.src.count != chain.dst.count:
        explicit = len(specs.explicit_axes(dst.mesh)) == len(dst.mesh.axis_names)
        return _constrain(jax.lax.reshape(x, shape, out_sharding=dst if explicit else None), dst)
    return _constrain(move_p.bind(x, src=src, dst=dst, shape=shape, memory=memory), dst)


def _constrain(x: Any, sharding: NamedSharding) -> Any:
    if not isinstance(x, jax.core.Tracer):
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return specs.constrain(x, sharding)


def _mesh(*sides: Any) -> Any:
    """The mesh for a side that names none: the first at hand, with devices if any of that shape has them."""
    meshes = [side.mesh for side in sides if isinstance(side, NamedSharding)]
    context = jax.sharding.get_abstract_mesh()
    first = meshes[0] if meshes else context
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.shape_tuple == first.shape_tuple), first)


def _sharding(what: str, side: Any, shape: tuple[int, ...], mesh: Any) -> NamedSharding:
    if isinstance(side, TensorLayout):
        if side.tensor_shape != shape:
            raise LayoutError(f"{what} is for the shape {side.tensor_shape}, not {shape}. Make it with that shape.")
        sharding = side.to_sharding(None if mesh.empty else mesh)
        if not mesh.empty:
            require_unmixed(what, mesh, sharding.mesh)
        return sharding
    if not isinstance(side, Side):
        raise LayoutError(f"{what} must be a NamedSharding, PartitionSpec or TensorLayout, not {side!r}.")
    mesh, spec = (side.mesh, side.spec) if isinstance(side, NamedSharding) else (mesh, side)
    if mesh.empty:
        raise LayoutError(
            f"{what} is {spec}, but no mesh is known. Pass NamedSharding(mesh, spec), or use jax.set_mesh."
        )
    if spec.unreduced or spec.reduced or any(entry is PartitionSpec.UNCONSTRAINED for entry in spec):
        raise LayoutError(f"{what} is {spec}, which leaves the blocks open. Use only axis names and None.")
    dims = specs.checked_dims(what, spec, shape, mesh)
    return (
        side
        if isinstance(side, NamedSharding)
        else NamedSharding(mesh, spec if len(spec) <= len(shape) else specs.spec_of(dims))
    )


def _same(a: NamedSharding, b: NamedSharding, shape: tuple[int, ...]) -> bool:
    return coarsest(TensorLayout.from_sharding(a, shape)) == coarsest(TensorLayout.from_sharding(b, shape))


def _in_context(sharding: NamedSharding) -> NamedSharding:
    """Inside ``auto_axes`` and ``explicit_axes``, the context's axis types count."""
    mesh, context = sharding.mesh, jax.sharding.get_abstract_mesh()
    if AxisType.Manual in (context.axis_types or ()):
        raise LayoutError("A route needs the whole array, but this is inside shard_map. Move the call outside it.")
    if context.shape_tuple != mesh.shape_tuple or context.axis_types == mesh.axis_types:
        return sharding
    return NamedSharding(rearranged(mesh, mesh.axis_sizes, mesh.axis_names, context.axis_types), sharding.spec)


def _target(src: NamedSharding, before: tuple[int, ...], after: tuple[int, ...], itemsize: int) -> NamedSharding:
    if before == after:
        return src
    # JAX rejects a second mesh beside one with Explicit axes, or one that ``set_mesh`` has made current.
    factor = not specs.explicit_axes(src.mesh) and jax.sharding.get_abstract_mesh().empty
    return target_for(TensorLayout.from_sharding(src, before), after, itemsize, factor=factor).to_sharding(src.mesh)


def _check(name: str, src: NamedSharding, dst: NamedSharding, traced: bool) -> None:
    concrete = isinstance(src.mesh, Mesh) and isinstance(dst.mesh, Mesh)
    if src.mesh.size != dst.mesh.size or (concrete and src.device_set != dst.device_set):
        raise LayoutError(
            f"{name}: the source mesh {dict(src.mesh.shape)} and the target mesh {dict(dst.mesh.shape)} have "
            "different devices. A route stays on one set of devices; use jax.device_put to change them."
        )
    if traced and ranks_in(src, dst) is not None:
        raise LayoutError(
            f"{name}: the two meshes list their devices in different orders, which one traced program cannot use. "
            "Call this outside jit, or make the second mesh from the first: Mesh(mesh.devices.reshape(...), names)."
        )


def _check_unsplit(name: str, *sides: tuple[NamedSharding, Shape]) -> None:
    for sharding, shape in sides:
        for size, axes in zip(shape, specs.dims_of(sharding.spec, len(shape)), strict=False):
            if is_symbolic((size,)) and size % specs.devices_on(sharding.mesh, axes) != 0:
                raise LayoutError(
                    f"{name}: {specs.quoted(axes)} would split the symbolic size {size}. Leave it unsplit."
                )
