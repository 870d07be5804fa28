"""What a dimension rule is, and how to write one. ``rules.py`` has the table of them.

A rule is written like an einsum. Each dimension carries a numbered factor, and splitting a factor splits every
dimension that carries it. A matmul is ``(0, 1), (1, 2) -> (0, 2)`` with factor 1 reduced.

Values depend on rules. A dimension of size n whose factor has size s is read as s runs of n / s entries. Unless the
factor is in ``need_replication_factors`` or ``indexed``, the op on any subset of those runs must give the same subset
of each result, or a partial result if the factor is reduced. When in doubt, give a dimension no factor.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlayout.graph.jaxpr import Op

Factors = tuple[int | None, ...]
Labels = Sequence[Hashable | None]
Groups = tuple[tuple[int, ...], ...]
Shapes = Sequence[tuple[int, ...]]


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
    linear: Groups = ()
    """Groups of operands in which the op is jointly linear: ``((0, 1),)`` for add, ``((0,), (1,))`` for mul.

    Empty where rounding would make the terms of a sum much less exact than the sum.
    """
    known: bool = True
    """False for a primitive that the table lacks, whose dimensions are all None."""


def build(
    op: Op,
    inputs: Sequence[Labels],
    outputs: Sequence[Labels],
    *,
    whole: Iterable[Hashable] = (),
    indexed: Iterable[Hashable] = (),
    limits: dict[Hashable, int] | None = None,
    **options: Any,
) -> Rule:
    """A rule from a label for each dimension. Those left out get None, as does any of size 1.

    A label that no result has is reduced, unless it is in ``whole``. ``limits`` caps the sizes of factors.
    """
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


def aligned(op: Op, skip: Iterable[int] = (), **options: Any) -> Rule:
    """Dimension d of everything corresponds, except for those in ``skip``."""
    skipped = set(skip)
    ins, outs = (
        [[None if d in skipped else d for d in range(len(v.shape))] for v in vs] for vs in (op.inputs, op.outputs)
    )
    return build(op, ins, outs, **options)
