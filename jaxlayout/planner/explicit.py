"""Running on Auto axes the ops of a step that could be traced only on Explicit ones."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxlayout import compat
from jaxlayout.graph.jaxpr import Op
from jaxlayout.layout.specs import constrain, explicit_axes


def is_sealed(op: Op) -> bool:
    """Whether the op must run as traced, with the layouts that its operands' types had."""
    return op.name in ("shard_map", "redistribute") or op.name.startswith("custom_")


def run_untyped(op: Op, xs: Sequence[Any], mesh: Mesh) -> list[Any]:
    """Apply an op that has no bodies to replay, without the layout that its type gives its result."""
    if op.name == "reshard":
        return [constrain(xs[0], NamedSharding(mesh, op.params["dst_sharding"].spec))]
    if is_sealed(op):
        specs = tuple(value.aval.sharding.spec for value in op.inputs)
        return jax.sharding.explicit_axes(op.apply, axes=explicit_axes(mesh), in_sharding=specs)(*xs)
    untyped = {key: None for key in ("sharding", "out_sharding") if key in op.params and "constraint" not in op.name}
    with op.context():
        results = compat.bind(op._eqn.primitive, xs, op.params | untyped)
    return list(results) if isinstance(results, list | tuple) else [results]
