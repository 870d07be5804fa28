"""The one table of primitives: how their dimensions correspond, where they are linear, and their arithmetic.

To add a primitive, add a ``register`` call at the end of this file. ``factors.py`` says what a rule promises. A module
that defines a primitive of its own calls ``register`` beside it.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlayout.graph.factors import Factors, Groups, Labels, Rule, Shapes, aligned, build
from jaxlayout.graph.jaxpr import Op
from jaxlayout.graph.rounding import keeps_terms

__all__ = ["DENSE_PRODUCTS", "PRODUCTS", "Entry", "Factors", "Rule", "entry", "is_elementwise", "register", "rule"]

DENSE_PRODUCTS = ("dot_general", "conv_general_dilated")
PRODUCTS = (*DENSE_PRODUCTS, "ragged_dot_general")
"""The matmuls and convolutions."""


@dataclass(frozen=True)
class Entry:
    """All that is known of one primitive."""

    dims: Callable[..., Rule]
    """The rule of ``dims(op, **op.params)``."""
    linear: Callable[[Op], Groups] = lambda op: ()
    """The groups of operands in which the op is jointly linear, rounding aside."""
    flops: Callable[[Op], float] = lambda op: _elements(op.inputs + op.outputs)
    resize: Callable[[Op, Shapes, Shapes], dict[str, Any]] = lambda op, operands, results: {}
    """The parameters that change when the operands and results have these shapes, in which some factors are shorter."""
    heavy: bool = False
    """Whether its time is that of its arithmetic, as a matmul's is, and not that of its memory traffic."""
    local: bool = False
    """Whether XLA gathers its operands in place of splitting it, so that it must be run on each device's block."""


_TABLE: dict[str, Entry] = {}
_UNKNOWN = Entry(lambda op, **_: build(op, [], [], known=False))


def register(names: str, dims: Callable[..., Rule], **facts: Any) -> None:
    """Enter the primitives whose names are the words of ``names``. ``facts`` are the other fields of ``Entry``."""
    _TABLE.update(dict.fromkeys(names.split(), Entry(dims, **facts)))


def entry(op: Op) -> Entry:
    return _TABLE.get(op.name, _UNKNOWN)


def rule(op: Op) -> Rule:
    """The rule of an op. For one with bodies, look inside instead."""
    if op.known_rule is None:
        known = entry(op)
        found, linear = known.dims(op, **op.params), known.linear(op)
        op.known_rule = dataclasses.replace(found, linear=linear) if linear and keeps_terms(op, linear) else found
    return op.known_rule


def is_elementwise(op: Op) -> bool:
    return entry(op).dims is _elementwise


# Dimensions


def _ndim(op: Op, operand: int = 0) -> int:
    return len(op.inputs[operand].shape)


def _elementwise(op: Op, **_: Any) -> Rule:
    return aligned(op)


def _each(op: Op, **_: Any) -> Rule:
    """Result i is operand i, whatever the other operands' shapes."""
    rows = [[(i, d) for d in range(len(value.shape))] for i, value in enumerate(op.inputs)]
    return build(op, rows, rows)


def _leading(op: Op, **_: Any) -> Rule:
    """The leading dimensions that all values share correspond; trailing ones are made or consumed whole."""
    ranks = [len(value.shape) for value in op.inputs + op.outputs]
    return aligned(op, range(min(ranks), max(ranks)))


def _reduce(combine: str) -> Callable[..., Rule]:
    def make(op: Op, axes: Sequence[int], **_: Any) -> Rule:
        kept = [d for d in range(_ndim(op)) if d not in axes]
        return build(op, [range(_ndim(op))], [kept], combine=combine, whole=axes if combine == "arg" else ())

    return make


def _reduce_any(op: Op, dimensions: Sequence[int], **_: Any) -> Rule:
    """The user's own function of several operands, for which ``combine`` has no name."""
    count = len(op.outputs)
    return build(op, [range(_ndim(op))] * count, [_without(_ndim(op), dimensions)] * count, whole=dimensions)


def _changed(op: Op) -> list[int]:
    shapes = [value.shape for value in op.inputs + op.outputs if value.shape]
    return [d for d, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]


def _cut(op: Op, **_: Any) -> Rule:
    """Slices and joins, which leave alone each dimension that keeps its size."""
    return aligned(op, _changed(op))


def _pad(op: Op, padding_config: Sequence[Sequence[int]], **_: Any) -> Rule:
    return aligned(op, [d for d, amounts in enumerate(padding_config) if any(amounts)])


def _window(op: Op, padding: Sequence[Sequence[int]], **params: Any) -> Rule:
    steps = [params[key] for key in ("window_dimensions", "window_strides", "base_dilation") if key in params]
    return aligned(op, [d for d, pads in enumerate(padding) if any(pads) or any(step[d] != 1 for step in steps)])


def _tile(op: Op, reps: Sequence[int], **_: Any) -> Rule:
    """The copies are the major part of a repeated dimension, and are made apart, as a broadcast's are."""
    operand = [d if count == 1 else None for d, count in enumerate(reps)]
    return build(op, [operand], [range(len(reps))], limits={d: count for d, count in enumerate(reps) if count > 1})


def _all_reduce(combine: str) -> Callable[..., Rule]:
    """``psum`` and its kin. An axis that is a number was ``vmap``'s, and is a dimension of each operand."""

    def make(op: Op, axes: Sequence[Any], **_: Any) -> Rule:
        rows = [[(i, d) for d in range(len(value.shape))] for i, value in enumerate(op.inputs)]
        kept = [[(i, d) for i, d in row if d not in axes] for row in rows]
        reduced = [(i, d) for row in rows for i, d in row if d in axes]
        return build(op, rows, kept, combine=combine, whole=reduced if len(rows) > 1 else ())

    return make


def _broadcast(op: Op, broadcast_dimensions: Sequence[int], shape: Sequence[int], **_: Any) -> Rule:
    return build(op, [broadcast_dimensions], [range(len(shape))])


def _without(ndim: int, dims: Sequence[int]) -> list[int]:
    return [d for d in range(ndim) if d not in dims]


def _reshape(op: Op, dimensions: Sequence[int] | None = None, **_: Any) -> Rule:
    """Dimensions correspond where they start at the same offset of the flat array."""

    def starts(shape: Sequence[int]) -> list[int | None]:
        return [None if size == 1 else math.prod(shape[:d]) for d, size in enumerate(shape)]

    if dimensions is not None or 0 in op.inputs[0].shape:
        return build(op, [], [])
    before, after = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    return build(op, [[x if x in after else None for x in before]], [[x if x in before else None for x in after]])


def _dot_labels(op: Op, dimension_numbers: Any) -> tuple[list[list[Hashable]], list[Hashable]]:
    """Labels for the two operands of a matmul, and for its result."""
    contracted, batch = dimension_numbers
    operands: list[list[Hashable]] = []
    result: list[Hashable] = [("batch", i) for i in range(len(batch[0]))]
    for side in (0, 1):
        shared = {d: ("sum", i) for i, d in enumerate(contracted[side])}
        shared |= {d: ("batch", i) for i, d in enumerate(batch[side])}
        operands.append([shared.get(d, (side, d)) for d in range(_ndim(op, side))])
        result += [(side, d) for d in range(_ndim(op, side)) if d not in shared]
    return operands, result


def _dot(op: Op, dimension_numbers: Any, **_: Any) -> Rule:
    operands, result = _dot_labels(op, dimension_numbers)
    return build(op, operands, [result])


def _ragged_dot(op: Op, ragged_dot_dimension_numbers: Any, **_: Any) -> Rule:
    """A matmul whose rows fall into groups, one for each expert. The group sizes point into the ragged dimension.

    If that dimension is contracted, as in the gradient of the experts' weights, the result has one entry per group.
    """
    numbers = ragged_dot_dimension_numbers
    (lhs, rhs), result = _dot_labels(op, numbers.dot_dimension_numbers)
    ragged, groups = lhs[numbers.lhs_ragged_dimensions[0]], [rhs[d] for d in numbers.rhs_group_dimensions]
    result = [label for label in result if label not in groups]
    if len(result) < len(op.outputs[0].shape):
        groups = ["groups"]
        result = [*groups, *result]
    # The sizes may differ along the batch, and along the dimensions of the ragged one's kind that come before it.
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    (at,) = numbers.lhs_ragged_dimensions
    kind = next((own for own in (batch, contracted) if at in own), _without(len(lhs), [*batch, *contracted]))
    leading = [*(() if at in batch else batch), *kind[: kind.index(at)]] if _ndim(op, 2) > 1 else []
    return build(op, [lhs, rhs, [lhs[d] for d in leading]], [result], indexed=[ragged, *groups])


def _conv(op: Op, dimension_numbers: Any, feature_group_count: int, batch_group_count: int, **_: Any) -> Rule:
    """Spatial dimensions need a halo, so they are None. Grouped features split only between groups."""
    rows: list[list[str | None]] = [["batch", "in"], ["out", "in"], ["batch", "out"]]
    if feature_group_count > 1:
        rows = [["batch", "out"], ["out", None], ["batch", "out"]]
    elif batch_group_count > 1:
        rows = [["out", "in"], ["out", "in"], [None, "out"]]
    placed = [
        [dict(zip(spec, row, strict=False)).get(d) for d in range(len(spec))]
        for spec, row in zip(dimension_numbers, rows, strict=True)
    ]
    groups = feature_group_count * batch_group_count
    return build(op, placed[:2], placed[2:], limits={"out": groups} if groups > 1 else None)


def _indexing(
    op: Op, windows: Sequence[int], dropped: Sequence[int], pointed: Sequence[int], pairs: dict[int, int], piece: Any
) -> tuple[list[Any], list[Any], list[Any]]:
    """Labels for the operand, the indices and the gathered or scattered ``piece``, which both primitives share."""
    shape = op.inputs[0].shape
    operand: list[Any] = [("index", pairs[d]) if d in pairs else d for d in range(len(shape))]
    indices = [("index", d) for d in range(_ndim(op, 1) - 1)]
    window = dict(zip(windows, _without(len(shape), [*dropped, *pairs]), strict=True))
    whole = {at: d for at, d in window.items() if piece.shape[at] == shape[d] and d not in pointed}
    rest = iter(indices)
    labels = [whole.get(at) if at in window else next(rest) for at in range(len(piece.shape))]
    partial = set(window.values()) - set(whole.values())
    return [None if d in partial else label for d, label in enumerate(operand)], indices, labels


def _gather(op: Op, dimension_numbers: Any, **_: Any) -> Rule:
    n = dimension_numbers
    pairs = dict(zip(n.operand_batching_dims, n.start_indices_batching_dims, strict=True))
    operand, indices, out = _indexing(
        op, n.offset_dims, n.collapsed_slice_dims, n.start_index_map, pairs, op.outputs[0]
    )
    return build(op, [operand, indices], [out], indexed=n.collapsed_slice_dims)


def _scatter(op: Op, dimension_numbers: Any, **_: Any) -> Rule:
    n = dimension_numbers
    pairs = dict(zip(n.operand_batching_dims, n.scatter_indices_batching_dims, strict=True))
    rows = _indexing(
        op, n.update_window_dims, n.inserted_window_dims, n.scatter_dims_to_operand_dims, pairs, op.inputs[2]
    )
    # Only sums can be taken in pieces; which of two writes wins depends on seeing both.
    whole = () if op.name in ("scatter-add", "scatter_add") else set(rows[1]) - set(rows[0])
    return build(op, rows, rows[:1], indexed=n.inserted_window_dims, whole=whole)


def _matrix(inputs: str, outputs: str) -> Callable[..., Rule]:
    """A decomposition, batched over leading dimensions. Letters name its last dimensions, and "." is None."""

    def make(op: Op, **_: Any) -> Rule:
        def rows(values: Sequence[Any], text: str) -> list[Labels]:
            pairs = zip(values, text.split(), strict=False)
            return [[*range(len(v.shape) - len(t)), *(None if c == "." else c for c in t)] for v, t in pairs]

        return build(op, rows(op.inputs, inputs), rows(op.outputs, outputs), whole="mn")

    return make


def _batched(own_rank: int) -> Callable[..., Rule]:
    """An op on the last ``own_rank`` dimensions of its first operand, batched over those before."""
    return lambda op, **_: aligned(op, range(_ndim(op) - own_rank, _ndim(op) + 2))


def _triangular_solve(op: Op, left_side: bool, **_: Any) -> Rule:
    """Each right-hand side is solved for on its own."""
    return _matrix(".. mk", "mk")(op) if left_side else _matrix(".. kn", "kn")(op)


def _update_slice(op: Op, **_: Any) -> Rule:
    dims, changed = range(_ndim(op)), _changed(op)
    return build(op, [dims, [None if d in changed else d for d in dims]], [dims], whole=changed)


def _stack(op: Op, axis: int, **_: Any) -> Rule:
    piece = list(range(min(len(v.shape) for v in op.inputs + op.outputs)))
    stacked: Labels = [*piece[:axis], None, *piece[axis:]]
    if op.name == "stack":
        return build(op, [piece] * len(op.inputs), [stacked])
    return build(op, [stacked], [piece] * len(op.outputs))


# Linearity


def _in(*groups: tuple[int, ...]) -> Callable[[Op], Groups]:
    return lambda op: groups


_FIRST, _EITHER = _in((0,)), _in((0,), (1,))


def _in_all(op: Op) -> Groups:
    return (tuple(range(len(op.inputs))),)


def _if_only_dimensions(op: Op) -> Groups:
    return ((0,),) if len(op.inputs) == 1 and all(isinstance(axis, int) for axis in op.params["axes"]) else ()


def _if_filled_with_zero(op: Op) -> Groups:
    fill = op.params["fill_value"]
    is_zero = op.params["mode"].name != "FILL_OR_DROP" if fill is None else fill == 0  # the default fill is NaN
    return ((0,),) if is_zero else ()


# Arithmetic


def _elements(values: Sequence[Any]) -> int:
    return max((math.prod(value.shape) for value in values), default=0)


def _results(op: Op) -> float:
    return _elements(op.outputs)


def _dot_flops(op: Op) -> float:
    (contracted, _), _ = op.params["dimension_numbers"]
    return 2 * math.prod(op.inputs[0].shape[d] for d in contracted) * _results(op)


def _ragged_dot_flops(op: Op) -> float:
    """Each row meets one group's matrix, however many groups there are."""
    numbers, rhs = op.params["ragged_dot_dimension_numbers"], op.inputs[1].shape
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    columns = _without(len(rhs), [*contracted, *batch, *numbers.rhs_group_dimensions])
    return 2 * _elements(op.inputs[:1]) * math.prod(rhs[d] for d in columns)


def _conv_flops(op: Op) -> float:
    kernel = op.inputs[1].shape
    depth = math.prod(kernel) // max(1, kernel[op.params["dimension_numbers"].rhs_spec[0]])
    return 2 * max(1, depth // math.prod(op.params["lhs_dilation"])) * _results(op)


def _fft_flops(op: Op) -> float:
    return 5 * _elements(op.inputs + op.outputs) * math.log2(max(2, math.prod(op.params["fft_lengths"])))


def _cubic(op: Op) -> float:
    """The order of a decomposition's or a solve's arithmetic, without its constant."""
    return _elements(op.inputs[:2]) * min(op.inputs[0].shape[-2:])


# Resizing


def _result_shape(key: str) -> Callable[[Op, Shapes, Shapes], dict[str, Any]]:
    return lambda op, operands, results: {key: tuple(results[0])}


def _operand_extents(key: str) -> Callable[[Op, Shapes, Shapes], dict[str, Any]]:
    """A dimension that was taken whole is still taken whole."""

    def resize(op: Op, operands: Shapes, results: Shapes) -> dict[str, Any]:
        sides = zip(op.params[key], op.inputs[0].shape, operands[0], strict=True)
        return {key: tuple(new if extent == old else extent for extent, old, new in sides)}

    return resize


def _resize_conv(op: Op, operands: Shapes, results: Shapes) -> dict[str, Any]:
    d = op.params["dimension_numbers"].rhs_spec[0]
    counts = {key: op.params[key] for key in ("feature_group_count", "batch_group_count")}
    return {key: count * operands[1][d] // op.inputs[1].shape[d] for key, count in counts.items() if count > 1}


def _resize_tile(op: Op, operands: Shapes, results: Shapes) -> dict[str, Any]:
    return {"reps": tuple(whole // max(1, one) for one, whole in zip(operands[0], results[0], strict=True))}


# The table

register(
    """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt ceil clamp
    clz cos cosh cospi digamma eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac integer_pow is_finite layout_constraint le le_to lgamma log log1p log2 log2p1 logistic lt
    lt_to max mesh_cast min mulhi ne nextafter not one_minus_square or polygamma polynomial population_count pow
    random_clone random_fold_in random_seed regularized_incomplete_beta rem round rsqrt shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage tan tanh tanpi threefry2x32 xor
    zeta
    """,
    _elementwise,
)
register("conj convert_element_type copy div imag name neg pvary real reduce_precision", _elementwise, linear=_FIRST)
register("reshard sharding_constraint stop_gradient", _elementwise, linear=_FIRST)
register("add add_any complex sub", _elementwise, linear=_in_all)
register("mul", _elementwise, linear=_EITHER)
register("select_n", _elementwise, linear=lambda op: (tuple(range(1, len(op.inputs))),))
register("device_put optimization_barrier", _each)
register("bitcast_convert_type random_split random_unwrap random_wrap", _leading)

register("dot_general", _dot, linear=_EITHER, flops=_dot_flops, heavy=True)
register("ragged_dot_general", _ragged_dot, linear=_EITHER, flops=_ragged_dot_flops, heavy=True)
register("conv_general_dilated", _conv, linear=_EITHER, flops=_conv_flops, resize=_resize_conv, heavy=True)

register("reduce_sum", _reduce("sum"), linear=_FIRST)
for _name in ("prod", "max", "min", "and", "or", "xor"):
    register(f"reduce_{_name}", _reduce(_name))
register("argmax argmin", _reduce("arg"))
register("reduce", _reduce_any)
register("psum psum_invariant unreduced_psum", _all_reduce("sum"), linear=_if_only_dimensions)
register("pmax", _all_reduce("max"))
register("pmin", _all_reduce("min"))
register("cumsum", lambda op, axis, **_: aligned(op, whole=[axis]), linear=_FIRST)
register("cumprod cummax cummin cumlogsumexp", lambda op, axis, **_: aligned(op, whole=[axis]))
register("reduce_window_sum select_and_scatter_add select_and_gather_add", _window, linear=_FIRST)
register("reduce_window reduce_window_max reduce_window_min select_and_scatter", _window)
register("sort", lambda op, dimension, **_: aligned(op, whole=[dimension]))
register("top_k", lambda op, axis=-1, **_: aligned(op, [axis % _ndim(op)]), local=True)
register("approx_top_k", lambda op, reduction_dimension, **_: aligned(op, [reduction_dimension % _ndim(op)]))

register("broadcast_in_dim", _broadcast, linear=_FIRST, resize=_result_shape("shape"))
register("reshape", _reshape, linear=_FIRST, resize=_result_shape("new_sizes"))
register("redistribute", _reshape, linear=_FIRST)
register("transpose", lambda op, permutation, **_: build(op, [range(_ndim(op))], [permutation]), linear=_FIRST)
register("squeeze", lambda op, dimensions, **_: _reduce("sum")(op, dimensions), linear=_FIRST)
register("rev", lambda op, dimensions, **_: aligned(op, whole=dimensions), linear=_FIRST)
register("tile", _tile, linear=_FIRST, resize=_resize_tile)
register("pad", _pad, linear=_in_all)
register("concatenate", _cut, linear=_in_all)
register("split", _cut, linear=_FIRST)
register("stack", _stack, linear=_in_all)
register("unstack", _stack, linear=_FIRST)
register("slice", _cut, linear=_FIRST, flops=_results, resize=_operand_extents("limit_indices"))
register("dynamic_slice", _cut, linear=_FIRST, flops=_results, resize=_operand_extents("slice_sizes"))
register("dynamic_update_slice", _update_slice, linear=_in((0, 1)))
register("gather", _gather, linear=_if_filled_with_zero, flops=_results, resize=_operand_extents("slice_sizes"))
register("scatter scatter-add scatter_add scatter-sub scatter_sub", _scatter, linear=_in((0, 2)))
register("scatter-mul scatter_mul scatter-min scatter_min scatter-max scatter_max", _scatter)

register(
    "empty empty2", _elementwise, resize=lambda op, _, results: {"shape": results[0]} if "shape" in op.params else {}
)
register("iota", lambda op, dimension, **_: aligned(op, indexed=[dimension]), resize=_result_shape("shape"))
# One key gives all the entries past its own dimensions, and each depends on its position among them.
register("random_bits", lambda op, **_: aligned(op, indexed=range(_ndim(op), len(op.outputs[0].shape))))
register("random_gamma", lambda op, **_: aligned(op, whole=range(_ndim(op), _ndim(op, 1))))

register(
    "fft", lambda op, fft_lengths, **_: _batched(len(fft_lengths))(op), linear=_FIRST, flops=_fft_flops, local=True
)
register("triangular_solve", _triangular_solve, linear=_in((1,)), flops=_cubic, local=True)
for _name, _results_dims in {
    "cholesky": "mn",
    "eigh": "m. .",
    "lu": "mn . .",
    "qr": "m. .n .",
    "svd": ". m. .n",
}.items():
    register(_name, _matrix("mn", _results_dims), flops=_cubic, local=True)
register("cholesky_update eig geqp3 geqrf hessenberg householder_product", _batched(2), flops=_cubic, local=True)
register("ormqr schur symmetric_product tridiagonal", _batched(2), flops=_cubic, local=True)
register("lu_pivots_to_permutation tridiagonal_solve", _batched(1), local=True)
