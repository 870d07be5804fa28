"""The rule of a ``pallas_call``, read from its grid and its ``BlockSpec``s.

A grid axis is a factor if step i along it reads only block i of some operands, writes only block i of every result,
and cannot tell which step it is. With ``grid=(8,)`` and ``BlockSpec((None, 128), lambda i: (i, 0))`` everywhere, the
rule is ``(0, None) -> (0, None)``, and a call on two rows is the same kernel with ``grid=(2,)``.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, cast

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.factors import Rule, Shapes, aligned, build
from jaxlayout.graph.jaxpr import Graph, Op, equations, graph_of
from jaxlayout.graph.rules import register
from jaxlayout.graph.walk import downstream, walk


def _dims(op: Op, **_: Any) -> Rule:
    apart, grid = _separate_axes(op), op.params["grid_mapping"].grid
    rows: list[list[int | None]] = [[None] * len(value.shape) for value in op.inputs + op.outputs]
    for axis, dims in apart.items():
        for row, dim in zip(rows[len(rows) - len(dims) :], dims, strict=True):
            if dim is not None:
                row[dim] = axis
    return build(op, rows[: len(op.inputs)], rows[len(op.inputs) :], limits={axis: grid[axis] for axis in apart})


def _separate_axes(op: Op) -> dict[int, list[int | None]]:
    """The grid axes that are factors. For each, the dimension that it steps along in every array that has blocks."""
    mapping, found = op.params["grid_mapping"], {}
    values = op.inputs + op.outputs
    has_refs = not all(isinstance(value.aval, jax.core.ShapedArray) for value in values)
    if op.has_effects or has_refs or op.params.get("mesh") is not None:
        return {}
    first = len(values) - len(mapping.block_mappings)
    index_maps = [graph_of(block.index_map_jaxpr) for block in mapping.block_mappings]
    for axis in _anonymous_axes(op):
        stepped = [_stepped_dims(index_map, axis) for index_map in index_maps]
        dims = [own[0] if own else None for own in stepped]
        arrays = list(zip(values[first:], mapping.block_mappings, index_maps, stepped, strict=True))
        is_plain = all(
            len(own) == 1
            and index_map.outputs[own[0]] is index_map.inputs[axis]
            and value.shape[own[0]] == mapping.grid[axis] * _block_size(block.block_shape[own[0]])
            for value, block, index_map, own in arrays
            if own
        )
        written = dims[len(op.inputs) - first :]
        # An alias counts the operands without the grid's own sizes.
        read = [*[None] * mapping.num_index_operands, *dims]
        aliases_agree = all(read[i] == written[j] for i, j in op.params["input_output_aliases"])
        if is_plain and aliases_agree and None not in written:
            found[axis] = dims
    return found


def _anonymous_axes(op: Op) -> list[int]:
    """The grid axes of known size whose steps cannot be told apart, by their number or by what earlier ones left."""
    mapping, inside = op.params["grid_mapping"], list(equations(op.params["jaxpr"]))
    names = {primitive.name for primitive, _ in inside}
    own = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    asked = {params["axis"] for primitive, params in inside if primitive.name in ("program_id", "num_programs")}
    free = [] if "axis_index" in names else [i for i in range(len(own)) if i not in asked]
    if mapping.num_scratch_operands or any("prng" in name for name in names):
        semantics = getattr(op.params["compiler_params"], "dimension_semantics", None) or _old_semantics(op)
        free = [i for i in free if i < len(semantics) and str(semantics[i]).lower().endswith("parallel")]
    axes = [*mapping.vmapped_dims, *(own[i] for i in free)]
    return [axis for axis in axes if isinstance(mapping.grid[axis], int) and mapping.grid[axis] > 1]


def _old_semantics(op: Op) -> tuple[Any, ...]:
    """jax 0.7 keeps the compiler's parameters by backend."""
    by_backend = op.params["compiler_params"]
    own = by_backend.get("mosaic_tpu") if hasattr(by_backend, "get") else None
    return getattr(own, "dimension_semantics", None) or ()


def _stepped_dims(index_map: Graph, axis: int) -> list[int]:
    reached = downstream(index_map, [index_map.inputs[axis]])
    return [d for d, index in enumerate(index_map.outputs) if index in reached]


def _block_size(block: Any) -> int:
    """Zero for a kind of block that may overlap its neighbours."""
    kind = type(block).__name__
    return block.block_size if kind == "Blocked" else int(kind == "Squeezed")


def _resize(op: Op, operands: Shapes, results: Shapes) -> dict[str, Any]:
    mapping, values = op.params["grid_mapping"], op.inputs + op.outputs
    first = len(values) - len(mapping.block_mappings)
    types = [jax.core.ShapedArray(shape, x.dtype) for x, shape in zip(values, [*operands, *results], strict=True)]
    grid = list(mapping.grid)
    for axis, dims in _separate_axes(op).items():
        d = cast(int, dims[-1])  # every result has one
        grid[axis] = grid[axis] * results[-1][d] // op.outputs[-1].shape[d]
    blocks = tuple(map(_for_array, mapping.block_mappings, types[first:]))
    changes = {
        "grid_mapping": mapping.replace(grid=tuple(grid), block_mappings=blocks),
        "out_avals": tuple(types[len(operands) :]),
    }
    if (cost := op.params["cost_estimate"]) is not None:
        now, before = math.prod(results[-1]), math.prod(op.outputs[-1].shape)
        scaled = {key: count * now // before for key, count in dataclasses.asdict(cost).items()}
        changes["cost_estimate"] = dataclasses.replace(cost, **scaled)
    return changes


def _for_array(block: Any, aval: Any) -> Any:
    if hasattr(block, "array_aval"):
        return block.replace(array_aval=aval)
    return block.replace(array_shape_dtype=jax.ShapeDtypeStruct(aval.shape, aval.dtype))  # jax 0.7


def _flops(op: Op) -> float:
    """The author's own estimate, or else the matmuls of the body at every step. A grid of unknown size counts once."""
    if (cost := op.params["cost_estimate"]) is not None:
        return cost.flops
    steps = math.prod(size for size in op.params["grid_mapping"].grid if isinstance(size, int))
    return steps * _body_flops(graph_of(op.params["jaxpr"]))


def _body_flops(body: Graph) -> float:
    total = 0.0
    for op in body.ops:
        inside = [_body_flops(each) for each in op.bodies]
        if op.name == "while":
            total += _sweep(op) * sum(inside)
        else:
            total += op.trips * max(inside) if inside else flops(op) * is_heavy(op)
    return total


def _sweep(loop: Op) -> int:
    """A loop of unknown length, such as causal attention's over the keys, is taken to read its blocks through once."""
    reads = [op for op, _ in walk(loop.bodies[-1]) if op.name in ("get", "masked_load")]
    return max((math.prod(op.inputs[0].shape) // max(1, math.prod(op.outputs[0].shape)) for op in reads), default=1)


def as_traced(op: Op, operands: Sequence[Any], results: Shapes) -> list[Any]:
    """As ``primitives.resized``, under the mesh that the kernel's body has in its types, not the present one."""
    with op.settings():
        operands = list(map(_retype.bind, operands))
        made = op.apply(*operands, **_resize(op, [x.shape for x in operands], results))
    return list(map(_retype.bind, made))


_retype = Primitive("on_present_mesh")
"""The identity. Its result has the present mesh in its type."""
_retype.def_abstract_eval(lambda x: jax.core.ShapedArray(x.shape, x.dtype))
_retype.def_impl(lambda x: x)
mlir.register_lowering(_retype, lambda context, x: [x])
batching.defvectorized(_retype)

register(_retype.name, lambda op: aligned(op), flops=lambda op: 0)
register("pallas_call", _dims, flops=_flops, resize=_resize, heavy=True, local=True)
