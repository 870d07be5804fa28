"""Running on Auto axes the ops of a step that could be traced only on Explicit ones."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxlayout import compat
from jaxlayout.graph.jaxpr import Op
from jaxlayout.layout.specs import constrain, explicit_axes


def is_sealed(op: Op) -> bool:
    """Whether the op must run as traced, with the layouts that its operands' types had."""
    return op.name in ("shard_map", "redistribute") or op.name.startswith("custom_")


def asked(op: Op) -> PartitionSpec | None:
    """The layout that a constraint asks for. A ``reshard`` to Auto axes changes only the type."""
    if op.name == "reshard":
        return op.params["dst_sharding"].spec if explicit_axes(op.params["dst_sharding"].mesh) else None
    return getattr(op.params["sharding"], "spec", None) if op.name == "sharding_constraint" else None


def run_untyped(op: Op, xs: Sequence[Any], mesh: Mesh) -> list[Any]:
    """Apply an op that has no bodies to replay, without the layout that its type gives its result."""
    if op.name in ("reshard", "mesh_cast"):
        spec = asked(op)
        return list(xs) if spec is None else [constrain(xs[0], NamedSharding(mesh, spec))]
    if is_sealed(op):
        specs = tuple(value.aval.sharding.spec for value in op.inputs)
        meshes = [op.params["mesh"]] if op.name == "shard_map" else [v.aval.sharding.mesh for v in op.inputs]
        axes = max(map(explicit_axes, meshes), key=len, default=())
        return jax.sharding.explicit_axes(op.apply, axes=axes, in_sharding=specs)(*xs) if axes else op.apply(*xs)
    untyped = {key: None for key in ("sharding", "out_sharding") if key in op.params and "constraint" not in op.name}
    with op.context():
        results = compat.bind(op.primitive, xs, op.params | untyped)
    return list(results) if isinstance(results, list | tuple) else [results]
