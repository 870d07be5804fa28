"""Running on Auto axes a graph that was traced on Explicit ones.

On Explicit axes every value has its layout in its type, and an op refuses operands that are laid out otherwise. A
rewrite that changes layouts therefore drops the types, and keeps what the program asked for as constraints.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayout.graph import primitives
from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.walk import replay
from jaxlayout.layout.specs import AnyMesh, constrain, explicit_axes, in_context

CONSTRAINTS = ("reshard", "mesh_cast", "sharding_constraint")


def is_sealed(op: Op) -> bool:
    """Whether the op must run as traced, with the layouts that its operands' types had."""
    return op.name in ("shard_map", "redistribute") or (bool(op.bodies) and not op.can_rebuild)


def run_untyped(op: Op, xs: Sequence[Any], mesh: AnyMesh) -> list[Any]:
    """Apply an op that has no bodies to replay, without the layout that its type gives its result."""
    if op.name in CONSTRAINTS:
        spec = primitives.requested_spec(op)
        with op.context():
            return list(xs) if spec is None else [constrain(xs[0], NamedSharding(in_context(mesh), spec))]
    if is_sealed(op):
        specs = tuple(value.aval.sharding.spec for value in op.inputs)
        meshes = (
            [primitives.shard_map_mesh(op)] if op.name == "shard_map" else [v.aval.sharding.mesh for v in op.inputs]
        )
        axes = max(map(explicit_axes, meshes), key=len, default=())
        return jax.sharding.explicit_axes(op.apply, axes=axes, in_sharding=specs)(*xs) if axes else op.apply(*xs)
    return op.apply_untyped(*xs)


def run(op: Op, xs: Sequence[Any], mesh: AnyMesh) -> list[Any]:
    """Apply any op where every axis is Auto, whatever the axes of ``mesh`` were when it was traced."""
    if not explicit_axes(mesh):
        return op.apply(*xs)
    xs = [without_type(x) if value.is_constant else x for value, x in zip(op.inputs, xs, strict=True)]
    if op.bodies and not is_sealed(op):
        return op.rebuild(xs, lambda body, ys: replay(body, ys, lambda inner, zs: run(inner, zs, mesh)))
    return as_asked(op, list(map(without_type, run_untyped(op, xs, mesh))), mesh)


def as_asked(op: Op, results: list[Any], mesh: AnyMesh) -> list[Any]:
    """An op's results, with the layout that its ``out_sharding`` asked for as a constraint."""
    spec = primitives.out_sharding(op)
    with op.context():
        return results if spec is None else [constrain(results[0], NamedSharding(mesh, spec)), *results[1:]]


def without_type(x: Any) -> Any:
    """``x`` as a value on the context's Auto axes. Its layout does not change."""
    sharding = getattr(jax.typeof(x), "sharding", None)
    return jax.sharding.reshard(x, PartitionSpec()) if sharding is not None and explicit_axes(sharding.mesh) else x
