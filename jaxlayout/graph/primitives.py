"""What the parameters of primitives mean, so that the folders above need not read ``Op.params``."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxlayout import compat
from jaxlayout.graph.factors import Shapes
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.rules import entry
from jaxlayout.layout.specs import AnyMesh, explicit_axes


def requested_spec(op: Op) -> PartitionSpec | None:
    """The layout that a constraint asks for. A ``reshard`` to Auto axes changes only the type, and asks for none."""
    if op.name == "reshard":
        target = op.params["dst_sharding"]
        return target.spec if explicit_axes(target.mesh) else None
    return getattr(op.params["sharding"], "spec", None) if op.name == "sharding_constraint" else None


def unconstrained_dims(op: Op) -> frozenset[int]:
    return frozenset(op.params.get("unconstrained_dims", ()))


def jit_shardings(op: Op) -> dict[Value, NamedSharding]:
    """The shardings that a ``jit`` states, for its body's inputs and for its own outputs."""
    if op.name != "jit":
        return {}
    stated = zip(op.bodies[0].inputs + op.outputs, op.params["in_shardings"] + op.params["out_shardings"], strict=True)
    return {value: sharding for value, sharding in stated if isinstance(sharding, NamedSharding)}


def entries_by_operand(op: Op) -> list[list[Link]]:
    """The links from each operand into the op's bodies. One value may be several operands, so this goes by position."""
    into = {link.target: link for link in op.entries}
    found: list[list[Link]] = [[] for _ in op.inputs]
    for body in reversed(op.bodies):
        # A body takes the last operands, except that a while loop's test takes the first few as its constants.
        first = op.params["cond_nconsts"] if op.name == "while" and body is op.bodies[0] else 0
        skipped = len(op.inputs) - len(body.inputs)
        for position, value in enumerate(body.inputs):
            found[position if position < first else position + skipped].append(into[value])
    return found


def shard_map_specs(op: Op) -> list[PartitionSpec]:
    """One spec for each operand of a ``shard_map``, and then for each result."""
    return [*op.params["in_specs"], *op.params["out_specs"]]


def shard_map_mesh(op: Op) -> AnyMesh:
    return op.params["mesh"]


def manual_devices(op: Op) -> int:
    """On how many different blocks a ``shard_map`` runs its body."""
    return math.prod(op.params["mesh"].shape[axis] for axis in compat.manual_axes(op.params))


def out_sharding(op: Op) -> PartitionSpec | None:
    """The layout that an op was given for its result on Explicit axes, as ``jnp.dot(..., out_sharding=)`` is."""
    sharding = op.params.get("out_sharding")
    return sharding.spec if isinstance(sharding, NamedSharding) and explicit_axes(sharding.mesh) else None


def changes_memory_space(op: Op) -> bool:
    """Whether an op moves an array between the host's memory and the device's."""
    return op.name == "device_put" and any(isinstance(target, jax.memory.Space) for target in op.params["devices"])


def permutation(op: Op) -> tuple[int, ...]:
    """For each dimension of a transpose's result, the operand's."""
    return op.params["permutation"]


def sums_a_dimension(op: Op) -> bool:
    """Whether one of an all-reduce's axes is a dimension of its operand, as it may be under ``vmap``."""
    return any(isinstance(axis, int) for axis in op.params["axes"])


def kernel_window_dims(op: Op) -> tuple[int, ...]:
    """The spatial dimensions of a convolution's kernel."""
    return op.params["dimension_numbers"].rhs_spec[2:]


def group_counts(op: Op, pieces: int, taken: int = 1) -> dict[str, int]:
    """The parameters that differ when a convolution has ``taken`` of ``pieces`` equal parts of its groups."""
    counts = {key: op.params[key] for key in ("feature_group_count", "batch_group_count")}
    return {key: count * taken // pieces for key, count in counts.items() if count > 1}


def resized(op: Op, operands: Sequence[Any], result_shapes: Shapes) -> list[Any]:
    """Apply an op without bodies to operands in which some factors of its rule are shorter.

    It runs under the present mesh, without the layout that its result's type had. A constraint is kept as it is.
    """
    if op.name == "redistribute":  # whose route is planned for the whole array
        return [jax.lax.reshape(operands[0], result_shapes[0])]
    if op.name in ("sharding_constraint", "reshard", "mesh_cast"):
        return op.apply(*operands)
    return op.apply_untyped(*operands, **resized_params(op, [np.shape(x) for x in operands], result_shapes))


def resized_params(op: Op, operand_shapes: Shapes, result_shapes: Shapes) -> dict[str, Any]:
    """The parameters that ``resized`` changes."""
    return entry(op).resize(op, operand_shapes, result_shapes)


def joined_axis(op: Op) -> int:
    """The dimension along which an op concatenates, stacks, splits or unstacks."""
    return op.params["dimension" if op.name == "concatenate" else "axis"]


def cut_borders(op: Op, axis: int) -> list[tuple[int, int]] | None:
    """Where along ``axis`` each result of an op starts and stops, if all it does is cut there."""
    if op.name in ("split", "unstack") and joined_axis(op) == axis:
        sizes = op.params["sizes"] if op.name == "split" else [1] * len(op.outputs)
        stops = np.cumsum(sizes).tolist()
        return list(zip([0, *stops], stops, strict=False))
    if op.name == "slice" and set(op.params["strides"] or [1]) == {1}:
        sides = zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)
        if all(a == b for d, (a, b) in enumerate(sides) if d != axis):
            return [(op.params["start_indices"][axis], op.params["limit_indices"][axis])]
    return None


def slice_borders(op: Op) -> list[tuple[int, int, int]]:
    """Each dimension that a slice cuts, with its start and stop. Empty if it has strides, or leaves nothing."""
    if set(op.params["strides"] or [1]) != {1} or 0 in op.outputs[0].shape:
        return []
    sides = enumerate(zip(op.params["start_indices"], op.params["limit_indices"], op.inputs[0].shape, strict=True))
    return [(dim, start, stop) for dim, (start, stop, size) in sides if stop - start != size]


def borders_scaled(op: Op, axis: int, numerator: int, denominator: int) -> dict[str, Any]:
    """The parameters of a join, split, slice or pad, when every position along ``axis`` is scaled by a fraction."""

    def scaled(sizes: Any) -> tuple[int, ...]:
        return tuple(size * numerator // denominator for size in sizes)

    def on_axis(entries: Sequence[Any], new: Any) -> tuple[Any, ...]:
        return *entries[:axis], new, *entries[axis + 1 :]

    if op.name == "slice":
        return {
            key: on_axis(op.params[key], scaled(op.params[key])[axis]) for key in ("start_indices", "limit_indices")
        }
    if op.name == "pad":
        return {"padding_config": on_axis(padding(op), scaled(padding(op)[axis]))}
    return {"sizes": scaled(op.params["sizes"])} if op.name == "split" else {}


def counted_dims(op: Op) -> Sequence[int]:
    """The dimensions of its result along which an ``iota`` counts, or along which one key draws its bits."""
    if op.name == "random_bits":
        return range(len(op.inputs[0].shape), len(op.outputs[0].shape))
    return [op.params["dimension"]] if op.name == "iota" else []


def reorders(op: Op) -> bool:
    """Whether a reshape transposes its operand first."""
    return op.params["dimensions"] is not None


def is_zero(value: Value) -> bool:
    """Whether a value is a literal zero."""
    is_literal = value.is_constant and not value.shape and not isinstance(value.contents, jax.Array | jax.Ref)
    return is_literal and bool(np.asarray(value.contents) == 0)


def padding(op: Op) -> Sequence[tuple[int, int, int]]:
    """How much a ``pad`` puts before, after and between the entries of each dimension."""
    return op.params["padding_config"]


def leading_padding(op: Op, axis: int) -> int | None:
    """How much a ``pad`` puts before its operand along ``axis``. None if it also pads between the entries."""
    before, _, between = padding(op)[axis]
    return None if between else before


def indexed_dims(op: Op) -> tuple[int, ...]:
    """For each column of a gather's or scatter's indices, the operand's dimension that it points into."""
    numbers = op.params["dimension_numbers"]
    return numbers.start_index_map if op.name == "gather" else numbers.scatter_dims_to_operand_dims


def own_params(op: Op) -> tuple[tuple[str, Any], ...]:
    """An op's parameters, less its bodies and derivative rules, which are new objects at each trace."""
    if not op.bodies:
        return tuple(op.params.items())
    return tuple((key, x) for key, x in op.params.items() if isinstance(x, int | tuple) and key != "branches")


def same_program(first: Graph, second: Graph) -> bool:
    """Whether two graphs apply the same ops to the same inputs and constants."""
    twins: dict[Value, Value] = {}

    def define(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
        twins.update(zip(ours, theirs, strict=False))
        return [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]

    def same_values(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
        return len(ours) == len(theirs) and all(
            twins.get(x) is y or _same_constant(x, y) for x, y in zip(ours, theirs, strict=True)
        )

    def same_op(a: Op, b: Op) -> bool:
        alike = (a.name, len(a.bodies), str(own_params(a))) == (b.name, len(b.bodies), str(own_params(b)))
        return alike and same_values(a.inputs, b.inputs) and all(map(same_program, a.bodies, b.bodies))

    if len(first.ops) != len(second.ops) or not define(first.inputs, second.inputs):
        return False
    same_ops = all(same_op(a, b) and define(a.outputs, b.outputs) for a, b in zip(first.ops, second.ops, strict=True))
    return same_ops and same_values(first.outputs, second.outputs)


def _same_constant(a: Value, b: Value) -> bool:
    if not (a.is_constant and b.is_constant and (a.shape, a.dtype) == (b.shape, b.dtype)):
        return False
    if a.contents is b.contents:
        return True
    if isinstance(a.contents, jax.Ref) or jax.dtypes.issubdtype(a.dtype, jax.dtypes.extended):
        return False
    return np.asarray(a.contents).tobytes() == np.asarray(b.contents).tobytes()
