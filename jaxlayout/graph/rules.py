"""The one table of dimension rules: how the dimensions of each primitive's operands and results correspond.

A rule is written like an einsum. Each dimension carries a numbered factor, and splitting a factor splits every
dimension that carries it. A matmul is ``(0, 1), (1, 2) -> (0, 2)`` with factor 1 reduced.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlayout.graph.analysis.linearity import linear_operands
from jaxlayout.graph.jaxpr import Op

Factors = tuple[int | None, ...]
Labels = Sequence[Hashable | None]

DENSE_PRODUCTS = ("dot_general", "conv_general_dilated")
PRODUCTS = (*DENSE_PRODUCTS, "ragged_dot_general")
"""The primitives that do nearly all of a model's arithmetic."""


@dataclass(frozen=True)
class Rule:
    inputs: tuple[Factors, ...]
    """Per operand, each dimension's factor. None: it corresponds to nothing, and is needed whole."""
    outputs: tuple[Factors, ...]
    sizes: tuple[int, ...]
    """Per factor, what a number of pieces must divide: the common major part of its dimensions."""
    reduction_factors: frozenset[int] = frozenset()
    """Factors that the results lack. Splitting one leaves partial results, to be merged with ``combine``.

    The array that a scatter adds to must be counted in one piece only.
    """
    combine: str = "sum"
    need_replication_factors: frozenset[int] = frozenset()
    """Factors whose dimensions correspond, but which the op needs whole, such as the one it sorts."""
    indexed: frozenset[int] = frozenset()
    """Factors that indices point into. The compiler can split them by masking; running the op on a piece cannot."""
    linear: tuple[tuple[int, ...], ...] = ()
    """Groups of operands in which the op is jointly linear: ``((0, 1),)`` for add, ``((0,), (1,))`` for mul."""
    known: bool = True
    """False for a primitive that the table lacks, whose dimensions are all None."""


def rule(op: Op) -> Rule:
    """The rule of an op. For one with bodies, look inside instead."""
    if op.known_rule is None:
        found = _TABLE[op.name](op, **op.params) if op.name in _TABLE else _build(op, [], [], known=False)
        linear = linear_operands(op)
        op.known_rule = dataclasses.replace(found, linear=linear) if linear else found
    return op.known_rule


def is_elementwise(op: Op) -> bool:
    return _TABLE.get(op.name) is _elementwise


def _build(
    op: Op,
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    *,
    whole: Iterable[Hashable] = (),
    indexed: Iterable[Hashable] = (),
    limits: dict[Hashable, int] | None = None,
    **options: Any,
) -> Rule:
    """Number the labels. Operands and dimensions left out get None, as does a 1 that is broadcast."""
    values = op.inputs + op.outputs
    given = _padded(inputs, len(op.inputs), ()) + _padded(outputs, len(op.outputs), ())
    rows = [_padded(row, len(value.shape), None) for value, row in zip(values, given, strict=False)]
    sizes: dict[Hashable, int] = dict(limits or {})
    for value, row in zip(values, rows, strict=True):
        for label, size in zip(row, value.shape, strict=True):
            if label is not None and size != 1:
                sizes[label] = math.gcd(sizes.get(label, 0), size)
    number = {label: i for i, label in enumerate(sizes)}
    factors = [
        tuple(None if size == 1 else number.get(label) for label, size in zip(row, value.shape, strict=True))
        for value, row in zip(values, rows, strict=True)
    ]
    ins, outs = tuple(factors[: len(op.inputs)]), tuple(factors[len(op.inputs) :])
    needed_whole, pointed = (frozenset(number[x] for x in group if x in number) for group in (whole, indexed))
    reduced = frozenset(number.values()) - {f for row in outs for f in row} - needed_whole
    return Rule(
        ins, outs, tuple(sizes.values()), reduced, need_replication_factors=needed_whole, indexed=pointed, **options
    )


def _padded(items: Sequence[Any], length: int, fill: Any) -> list[Any]:
    return [*items, *[fill] * (length - len(items))]


def _ndim(op: Op, operand: int = 0) -> int:
    return len(op.inputs[operand].shape)


def _aligned(op: Op, skip: Iterable[int] = (), **options: Any) -> Rule:
    """Dimension d of everything corresponds, except for those in ``skip``."""
    skipped = set(skip)
    ins, outs = (
        [[None if d in skipped else d for d in range(len(v.shape))] for v in vs] for vs in (op.inputs, op.outputs)
    )
    return _build(op, ins, outs, **options)


def _elementwise(op: Op, **_: Any) -> Rule:
    return _aligned(op)


def _each(op: Op, **_: Any) -> Rule:
    """Result i is operand i, whatever the other operands' shapes."""
    rows = [[(i, d) for d in range(len(value.shape))] for i, value in enumerate(op.inputs)]
    return _build(op, rows, rows)


def _leading(op: Op, **_: Any) -> Rule:
    """The leading dimensions that all values share correspond; trailing ones are made or consumed whole."""
    ranks = [len(value.shape) for value in op.inputs + op.outputs]
    return _aligned(op, range(min(ranks), max(ranks)))


def _reduce(combine: str) -> Callable[..., Rule]:
    def make(op: Op, axes: Sequence[int], **_: Any) -> Rule:
        kept = [d for d in range(_ndim(op)) if d not in axes]
        return _build(op, [range(_ndim(op))], [kept], combine=combine, whole=axes if combine == "arg" else ())

    return make


def _reduce_any(op: Op, dimensions: Sequence[int], **_: Any) -> Rule:
    """The user's own function of several operands, for which ``combine`` has no name."""
    count = len(op.outputs)
    return _build(op, [range(_ndim(op))] * count, [_without(_ndim(op), dimensions)] * count, whole=dimensions)


def _resized(op: Op) -> list[int]:
    shapes = [value.shape for value in op.inputs + op.outputs if value.shape]
    return [d for d, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]


def _pad(op: Op, padding_config: Sequence[Sequence[int]], **_: Any) -> Rule:
    return _aligned(op, [d for d, amounts in enumerate(padding_config) if any(amounts)])


def _window(op: Op, window_dimensions: Sequence[int], padding: Sequence[Sequence[int]], **_: Any) -> Rule:
    return _aligned(op, _resized(op) + [d for d, size in enumerate(window_dimensions) if size > 1 or any(padding[d])])


def _broadcast(op: Op, broadcast_dimensions: Sequence[int], shape: Sequence[int], **_: Any) -> Rule:
    return _build(op, [broadcast_dimensions], [range(len(shape))])


def _without(ndim: int, dims: Sequence[int]) -> list[int]:
    return [d for d in range(ndim) if d not in dims]


def _reshape(op: Op, dimensions: Sequence[int] | None = None, **_: Any) -> Rule:
    """Dimensions correspond where they start at the same offset of the flat array."""

    def starts(shape: Sequence[int]) -> list[int | None]:
        return [None if size == 1 else math.prod(shape[:d]) for d, size in enumerate(shape)]

    if dimensions is not None or 0 in op.inputs[0].shape:
        return _build(op, [], [])
    before, after = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    return _build(op, [[x if x in after else None for x in before]], [[x if x in before else None for x in after]])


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
    return _build(op, operands, [result])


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
    return _build(op, [lhs, rhs], [result], indexed=[ragged, *groups])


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
    return _build(op, placed[:2], placed[2:], limits={"out": groups} if groups > 1 else None)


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
    return _build(op, [operand, indices], [out], indexed=n.collapsed_slice_dims)


def _scatter(op: Op, dimension_numbers: Any, **_: Any) -> Rule:
    n = dimension_numbers
    pairs = dict(zip(n.operand_batching_dims, n.scatter_indices_batching_dims, strict=True))
    rows = _indexing(
        op, n.update_window_dims, n.inserted_window_dims, n.scatter_dims_to_operand_dims, pairs, op.inputs[2]
    )
    # Only sums can be taken in pieces; which of two writes wins depends on seeing both.
    whole = () if op.name in ("scatter-add", "scatter_add") else set(rows[1]) - set(rows[0])
    return _build(op, rows, rows[:1], indexed=n.inserted_window_dims, whole=whole)


def _matrix(inputs: str, outputs: str) -> Callable[..., Rule]:
    """A decomposition, batched over leading dimensions. Letters name its last dimensions, and "." is None."""

    def make(op: Op, **_: Any) -> Rule:
        def rows(values: Sequence[Any], text: str) -> list[Labels]:
            pairs = zip(values, text.split(), strict=False)
            return [[*range(len(v.shape) - len(t)), *(None if c == "." else c for c in t)] for v, t in pairs]

        return _build(op, rows(op.inputs, inputs), rows(op.outputs, outputs), whole="mn")

    return make


def _stack(op: Op, axis: int, **_: Any) -> Rule:
    piece = list(range(min(len(v.shape) for v in op.inputs + op.outputs)))
    stacked: Labels = [*piece[:axis], None, *piece[axis:]]
    if op.name == "stack":
        return _build(op, [piece] * len(op.inputs), [stacked])
    return _build(op, [stacked], [piece] * len(op.outputs))


_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite layout_constraint le
    le_to lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square
    or polygamma polynomial population_count pow pvary random_clone random_fold_in random_gamma random_seed real
    reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh
    mesh_cast tanpi threefry2x32 xor zeta
"""

_TABLE: dict[str, Callable[..., Rule]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(["device_put", "optimization_barrier", "psum", "psum_invariant", "unreduced_psum"], _each),
    **dict.fromkeys(["bitcast_convert_type", "random_split", "random_unwrap", "random_wrap"], _leading),
    **{f"reduce_{name}": _reduce(name) for name in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **dict.fromkeys(["argmax", "argmin"], _reduce("arg")),
    **dict.fromkeys(
        ["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], lambda op, axis, **_: _aligned(op, whole=[axis])
    ),
    **dict.fromkeys(
        ["slice", "dynamic_slice", "split", "concatenate", "tile"], lambda op, **_: _aligned(op, _resized(op))
    ),
    **{f"reduce_window{name}": _window for name in ("", "_sum", "_max", "_min")},
    **dict.fromkeys(["select_and_scatter_add", "select_and_gather_add"], _window),
    **{f"scatter{dash}{name}": _scatter for name in ("add", "sub", "mul", "min", "max") for dash in "-_"},
    **dict.fromkeys(["stack", "unstack"], _stack),
    "approx_top_k": lambda op, reduction_dimension, **_: _aligned(op, [reduction_dimension % _ndim(op)]),
    "broadcast_in_dim": _broadcast,
    "cholesky": _matrix("mn", "mn"),
    "conv_general_dilated": _conv,
    "dot_general": _dot,
    "dynamic_update_slice": lambda op, **_: _build(
        op,
        [range(_ndim(op)), [None if d in _resized(op) else d for d in range(_ndim(op))]],
        [range(_ndim(op))],
        whole=_resized(op),
    ),
    "eigh": _matrix("mn", "m. ."),
    "empty": _elementwise,
    "empty2": _elementwise,
    "fft": lambda op, fft_lengths, **_: _aligned(op, range(_ndim(op) - len(fft_lengths), _ndim(op))),
    "gather": _gather,
    "iota": lambda op, dimension, **_: _aligned(op, indexed=[dimension]),
    "lu": _matrix("mn", "mn . ."),
    "pad": _pad,
    "qr": _matrix("mn", "m. .n ."),
    "ragged_dot_general": _ragged_dot,
    "random_bits": lambda op, **_: _aligned(op, indexed=range(_ndim(op), len(op.outputs[0].shape))),
    "redistribute": _reshape,
    "reduce": _reduce_any,
    "reshape": _reshape,
    "rev": lambda op, dimensions, **_: _aligned(op, whole=dimensions),
    "scatter": _scatter,
    "sort": lambda op, dimension, **_: _aligned(op, whole=[dimension]),
    "squeeze": lambda op, dimensions, **_: _build(op, [range(_ndim(op))], [_without(_ndim(op), dimensions)]),
    "svd": _matrix("mn", ". m. .n"),
    "top_k": lambda op, axis=-1, **_: _aligned(op, [axis % _ndim(op)]),
    "transpose": lambda op, permutation, **_: _build(op, [range(_ndim(op))], [permutation]),
    "triangular_solve": _matrix(".. mn", "mn"),
}
