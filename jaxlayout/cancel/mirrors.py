"""Finding the conversions before an all-reduce that those after it undo."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxlayout.cancel.formats import is_conversion, lossy_cast, restores_elements
from jaxlayout.graph.analysis.constraints import typed
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.primitives import cut_borders, joined_axis

ALL_REDUCES = ("psum", "psum_invariant", "unreduced_psum")
_JOINS = ("concatenate", "stack")
_CUTS = ("split", "unstack")

# XLA merges independent all-reduces of one dtype up to these limits. The bytes are a GPU's; a TPU's are more.
MAX_PIECES = 256
MAX_BYTES = 30 * 2**20

OperandPath = tuple[int, ...]
"""Leads to one operand of a concatenation, whose operands may be concatenations too."""


class Pair(NamedTuple):
    before: Sequence[Op]
    after: Sequence[Op]
    reason: str | None = None
    """Why the pair stays, or None if it goes."""


@dataclass
class Match:
    """What to do about one operand of an all-reduce."""

    pairs: list[Pair] = field(default_factory=list)
    skipped: list[Op] = field(default_factory=list)
    joins: set[Op] = field(default_factory=set)
    """Concatenations that pass their operands on separately."""
    picks: dict[Op, list[tuple[OperandPath, bool]]] = field(default_factory=dict)
    """For each result of a cut: which operand it is, and whether it must take the result's shape."""
    scalings: dict[Op, int] = field(default_factory=dict)
    """Ops that stay and work on each piece, with the position of that operand."""
    pieces: list[Value] = field(default_factory=list)
    """What the all-reduce is given instead."""
    packed: bool = False
    """Whether the pieces must share a flat buffer, because XLA would not merge their all-reduces."""

    def absorb(self, other: "Match") -> None:
        self.pairs += other.pairs
        self.skipped += other.skipped
        self.joins |= other.joins
        self.picks |= other.picks
        self.scalings |= other.scalings
        self.pieces += other.pieces


class _Operand(NamedTuple):
    """An operand of a concatenation, or of one inside it."""

    path: OperandPath
    span: tuple[int, int]
    value: Value
    joins: list[Op]
    """The concatenations that it passes through, outermost first."""


class _Operands:
    """The operands of nested concatenations. Taking one also uses up those that hold it and those that it holds."""

    def __init__(self, operands: Iterable[_Operand]) -> None:
        self._all = list(operands)
        self._by_span: dict[tuple[int, int], list[_Operand]] = defaultdict(list)
        for operand in self._all:
            self._by_span[operand.span].append(operand)
        self._taken: set[OperandPath] = set()
        self._opened: set[OperandPath] = set()

    def take(self, span: tuple[int, int]) -> _Operand | None:
        operand = next(filter(self._is_free, self._by_span[span]), None)
        if operand:
            self._taken.add(operand.path)
            self._opened.update(_prefixes(operand.path))
        return operand

    def never_read(self) -> list[_Operand]:
        return list(filter(self._is_free, self._all))

    def _is_free(self, operand: _Operand) -> bool:
        return operand.path not in self._opened and self._taken.isdisjoint(_prefixes(operand.path))


def _prefixes(path: OperandPath) -> list[OperandPath]:
    return [path[: length + 1] for length in range(len(path))]


class Mirrors:
    """The search within one graph. A pair never straddles the edge of a body."""

    def __init__(self, graph: Graph) -> None:
        self._makers = {value: op for op in graph.ops for value in op.outputs}
        self._claimed: set[Op] = set()  # a conversion between two all-reduces can serve only one of them
        self._readers: dict[Value, list[Op | None]] = defaultdict(list)
        for reader, values in [*((op, op.inputs) for op in graph.ops), (None, graph.outputs)]:
            for value in values:
                self._readers[value].append(reader)

    def match(self, operand: Value, result: Value) -> Match:
        found = self._match(operand, result, casts=True)
        if len({piece.dtype for piece in found.pieces}) > 1:
            found = self._match(operand, result, casts=False)
        size = sum(piece.nbytes for piece in found.pieces)
        if len(found.pieces) > 1 and (len(found.pieces) > MAX_PIECES or size > MAX_BYTES):
            reason = f"XLA would not merge {len(found.pieces)} all-reduces of {size:,} bytes in all into one"
            found.pairs = [
                p._replace(reason=reason) if p.before and p.before[0] in found.joins else p for p in found.pairs
            ]
            found.packed = True
        self._claimed.update(found.skipped, found.joins, found.picks, found.scalings)
        return found

    def _match(self, inner: Value, outer: Value, casts: bool) -> Match:
        """Peel mirrored conversions off ``inner`` and ``outer``, where the second is the sum of the first."""
        before, after = list(self._backwards(inner)), list(self._forwards(outer))
        sources = [inner, *(op.inputs[self._data(op)] for op in before)]
        targets = [outer, *(op.outputs[0] for op in after)]
        spans = sorted(itertools.product(range(len(sources)), range(len(targets))), key=sum, reverse=True)
        i, j = next(
            ((i, j) for i, j in spans if _undoes(sources[i], targets[j], [*before[:i][::-1], *after[:j]], casts)),
            (0, 0),
        )
        found = Match()
        gone = (
            [op for op in before[:i][::-1] if is_conversion(op)],
            [op for op in after[:j] if is_conversion(op)],
        )
        if any(gone):
            found.pairs.append(Pair(*gone))
        found.skipped = gone[0] + gone[1]
        found.scalings = {op: self._data(op) for op in before[:i] + after[:j] if not is_conversion(op)}
        casts = casts and all(op.name == "pvary" for op in found.scalings)
        if not self._unbundle(sources[i], targets[j], casts, found):
            found.pieces.append(sources[i])
            found.pairs += self._left_over(sources[i], targets[j], before[i:], after[j:], any(gone))
        return found

    def _data(self, op: Op) -> int:
        """The position of the operand that is being converted or scaled."""
        return 1 if op.name == "mul" and self._is_number(op.inputs[0]) else 0

    def _is_number(self, value: Value) -> bool:
        maker = self._makers.get(value)
        if maker and maker.name in ("pvary", "convert_element_type"):
            return self._is_number(maker.inputs[0])
        return value.is_constant and not value.shape

    def _on_chain(self, op: Op) -> bool:
        """Whether an op is a conversion, or treats all elements alike and so commutes with them."""
        if op in self._claimed:
            return False
        if op.name in ("mul", "div"):
            same = op.inputs[self._data(op)].dtype == op.outputs[0].dtype
            return same and self._is_number(op.inputs[1 - self._data(op)])
        return is_conversion(op) or (op.name == "pvary" and len(op.inputs) == 1)

    def _backwards(self, value: Value) -> Iterator[Op]:
        while (op := self._makers.get(value)) and self._on_chain(op) and len(self._readers[value]) == 1:
            yield op
            value = op.inputs[self._data(op)]

    def _forwards(self, value: Value) -> Iterator[Op]:
        while len(readers := self._readers[value]) == 1 and (op := readers[0]) and self._on_chain(op):
            if op.inputs[self._data(op)] is not value:
                return
            yield op
            value = op.outputs[0]

    def _unbundle(self, joined: Value, summed: Value, casts: bool, found: Match) -> bool:
        """Add to ``found`` a concatenation and the cuts that undo it, if that is what surrounds the two values."""
        join, cuts = self._makers.get(joined), self._readers[summed]
        if not join or join.name not in _JOINS or len(self._readers[joined]) > 1 or not cuts:
            return False
        if joined.shape != summed.shape:
            return False
        operands, whole = _Operands(self._spans(join, 0, ())), Match()
        for cut in cuts:
            borders = cut_borders(cut, joined_axis(join)) if cut else None
            if not cut or borders is None:
                return False
            whole.picks[cut] = []
            for border, result in zip(borders, cut.outputs, strict=True):
                if (operand := operands.take(border)) is None:
                    return False
                part = self._match(operand.value, result, casts)
                whole.absorb(part)
                whole.joins.update(operand.joins)
                whole.picks[cut].append((operand.path, not part.skipped and not part.joins))
        whole.pieces += [operand.value for operand in operands.never_read() if operand.joins[-1] in whole.joins]
        found.pairs.append(Pair([join], [cut for cut in cuts if cut]))
        found.absorb(whole)
        return True

    def _spans(self, join: Op, start: int, path: OperandPath) -> Iterator[_Operand]:
        """Where each operand lies in the result. ``jnp.concatenate`` joins long lists in a tree, so look inside."""
        axis = joined_axis(join)
        for position, piece in enumerate(join.inputs):
            stop = start + (1 if join.name == "stack" else piece.shape[axis])
            yield _Operand((*path, position), (start, stop), piece, [join])
            inner = self._makers.get(piece)
            nested = inner and inner.name in _JOINS and join.name == "concatenate" and joined_axis(inner) == axis
            if inner and nested and len(self._readers[piece]) == 1:
                for operand in self._spans(inner, start, (*path, position)):
                    yield operand._replace(joins=[join, *operand.joins])
            start = stop

    def _left_over(self, source: Value, target: Value, before: list[Op], after: list[Op], peeled: bool) -> list[Pair]:
        """The conversions that remain next to the all-reduce, with the reason."""
        shared = False
        first, last = [op for op in before if is_conversion(op)], [op for op in after if is_conversion(op)]
        start = before[-1].inputs[self._data(before[-1])] if before else source
        end = after[-1].outputs[0] if after else target
        maker, readers = self._makers.get(start), [op for op in self._readers[end] if op]
        if maker and (is_conversion(maker) or maker.name in _JOINS) and maker not in self._claimed:
            first.append(maker)
            shared = len(self._readers[start]) > 1
        if beyond := [op for op in readers if (is_conversion(op) or op.name in _CUTS)]:
            pieces = maker and maker.name in _JOINS and len(beyond) == len(self._readers[end])
            last += beyond
            shared |= len(self._readers[end]) > 1 and not pieces
        if not (first and last) and (peeled or not first):
            return []
        chain = [*first[::-1], *last]
        if shared:
            reason = "a value between them has more than one reader"
        elif not last:
            reason = "nothing after the all-reduce undoes it"
        elif all(is_conversion(op) for op in chain) and _undoes(start, end, chain, casts=True):
            reason = "a scaling, or another piece of the same all-reduce, needs the wide dtype"
        else:
            reason = lossy_cast(chain) or "the second is not the inverse of the first"
        return [Pair(first[::-1], last, reason)]


def _undoes(source: Value, target: Value, ops: Sequence[Op], casts: bool) -> bool:
    first, last = ((v.shape, v.dtype, v.aval.weak_type, typed(v)) for v in (source, target))
    if first != last:
        return False
    # A scaling is traced for the wide dtype, and an integer division does not wrap round as a sum does.
    cast = any(op.outputs[0].dtype != source.dtype for op in ops)
    if cast and (not casts or lossy_cast(ops) or any(op.name in ("mul", "div") for op in ops)):
        return False
    return restores_elements([op for op in ops if is_conversion(op)])
