"""Whether one op can run on a piece of a dimension, and where that dimension then lies in its other values."""

import math
from typing import NamedTuple

from jaxlayout.graph import primitives, randomness
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.analysis.linearity import operand_groups
from jaxlayout.graph.jaxpr import Op, Value
from jaxlayout.graph.rules import PRODUCTS, Rule, rule
from jaxlayout.graph.walk import SEPARATE


class Place(NamedTuple):
    """Where the followed dimension lies in an array: dimension ``dim``, read as ``(major, length, minor)``.

    Rows that are flattened with their 128 tokens have a ``minor`` of 128. Two batches end to end have a ``major`` of 2.
    """

    dim: int
    major: int = 1
    minor: int = 1


Form = Place | str | None
"""What one piece has of a value: a ``Place`` for its part of it, None for all of it, or a partial result, named by
how those of all pieces combine."""

SUM = "sum"
_COMBINES = (SUM, "max", "min", "and", "or")
JOINS = ("concatenate", "pad", "slice", "split")


class Split(NamedTuple):
    """The forms in which an op takes its operands and makes its results, when it runs on one piece."""

    inputs: tuple[Form, ...]
    outputs: tuple[Form, ...]


def split_at(op: Op, at: int, place: Place, length: int, padded: bool) -> Split | None:
    """How the op runs on a piece of ``(op.inputs + op.outputs)[at]``, or None if it needs all of that.

    ``padded`` says that pieces hold padding, which a sum must be able to mask.
    """
    values, found = op.inputs + op.outputs, rule(op)
    is_kernel = is_heavy(op) and op.name not in PRODUCTS  # cuDNN's takes empty arrays for the operands that it lacks
    is_empty = any(0 in value.shape and not (is_kernel and value.shape == (0,)) for value in values)
    if op.has_effects or not found.known or is_empty:
        return None
    if randomness.is_random(op) and not randomness.is_counter_based(op):
        return None
    if op.name == "reshape" and not primitives.reorders(op):
        other = _reshaped(place, values[at].shape, values[1 - at].shape)
        return other and Split(*[(place,), (other,)][:: 1 - 2 * at])
    factor = (found.inputs + found.outputs)[at][place.dim]
    if factor is None:
        return _end_to_end(op, place, length) if op.name in JOINS else None
    # What a count or a draw gives depends only on the position, which a piece knows.
    is_indexed = factor in found.indexed and op.name not in ("iota", "random_bits")
    run = values[at].shape[place.dim] // found.sizes[factor]
    if factor in found.need_replication_factors or is_indexed or place.minor % run:
        return None
    places: list[Place | None] = []
    for value, factors in zip(values, found.inputs + found.outputs, strict=True):
        if factors.count(factor) > 1:
            return None
        dim = factors.index(factor) if factor in factors else None
        runs = place.minor // run
        places.append(None if dim is None else Place(dim, place.major, runs * value.shape[dim] // found.sizes[factor]))
    inputs, outputs = places[: len(op.inputs)], places[len(op.inputs) :]
    if all(outputs) or op.name in SEPARATE:
        return Split(tuple(inputs), tuple(outputs))
    return _reduced(op, found, inputs, outputs, padded)


def _reduced(
    op: Op, found: Rule, inputs: list[Place | None], outputs: list[Place | None], padded: bool
) -> Split | None:
    """Only a kernel may reduce a dimension in some results and keep it in others."""
    if found.combine not in _COMBINES or (any(outputs) and not is_heavy(op)):
        return None
    groups = [group for group in operand_groups(op) if any(inputs[i] for i in group)]
    if found.combine == SUM and padded and not groups:
        return None
    # An operand that is added to the sum, such as a scatter's target, must count only once.
    added = {i for group in groups for i in group} if found.combine == SUM else set()
    forms = (place or (SUM if i in added else None) for i, place in enumerate(inputs))
    return Split(tuple(forms), tuple(place or found.combine for place in outputs))


def _reshaped(place: Place, before: tuple[int, ...], after: tuple[int, ...]) -> Place | None:
    """A reshape keeps the flat array. The dimension survives if it is not itself taken apart."""
    outer, inner = math.prod(before[: place.dim]) * place.major, math.prod(before[place.dim + 1 :]) * place.minor
    for dim in range(len(after)):
        leading, trailing = math.prod(after[:dim]), math.prod(after[dim + 1 :])
        if outer % leading == 0 and inner % trailing == 0:
            return Place(dim, outer // leading, inner // trailing)
    return None


def _end_to_end(op: Op, place: Place, length: int) -> Split | None:
    """An op that puts whole batches end to end, or takes them apart, as a preference loss does."""
    unit, dim = length * place.minor, place.dim
    if op.name == "slice":
        starts: list[int | None] = [start for start, _ in primitives.cut_borders(op, dim) or [(1, 0)]]
    else:
        starts = [primitives.leading_padding(op, dim)] if op.name == "pad" else []
    sizes = [value.shape[dim] for value in op.inputs + op.outputs if value.shape]
    if any(size is None or size % unit for size in (*starts, *sizes)):
        return None

    def places(values: list[Value]) -> tuple[Form, ...]:
        return tuple(place._replace(major=x.shape[dim] // unit) if x.shape else None for x in values)

    return Split(places(op.inputs), places(op.outputs))
