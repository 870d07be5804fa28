"""Whether cutting a batch into micro-batches leaves the loss and its gradient as they are.

It does if they are means over rows that never meet. The gradient is traced for the batch, and for one twice as large.
A dimension that doubles holds the rows, and a constant that doubles is their count. Each value then gets a ``degree``,
the power of that count by which it scales. With 8 rows::

    errors = (x @ w - y) ** 2     a value for each row, of degree 0
    total = errors.sum()          a sum over the rows, of degree 1
    loss = total / 8              still a sum, of degree 0: a mean

A sum may pass only through linear steps, and may never reach a row again, as a batch's mean does in batch
normalisation. Whatever cannot be shown to be harmless counts as coupling the rows.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxlayout.graph.analysis.constraints import outside_shard_map
from jaxlayout.graph.analysis.linearity import operand_groups
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.primitives import cut_borders, indexed_dims, leading_padding
from jaxlayout.graph.rules import PRODUCTS, rule
from jaxlayout.graph.walk import SEPARATE, downstream, propagate, walk

Twins = dict[Value, Value]
"""Each value of a graph, with the same value in the graph for twice the rows."""

_RANDOM = ("random_bits", "random_split")
_SPREADS = ("broadcast_in_dim", "empty", "empty2", "iota", *_RANDOM)
_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")
_JOINS = ("concatenate", "pad", "slice", "split")
_INDEXING = ("gather", "scatter-add", "scatter_add")


class Fact(NamedTuple):
    """How one value depends on the rows."""

    degree: int | None = 0
    """None for zeros, which have every degree."""
    summed: bool = False
    run: int | None = None
    """How many neighbours along the rows' dimension belong to one row. None if all of them hold the same."""
    is_row_number: bool = False
    own_row: int | None = None
    """For an array of indices, the column that holds each row's own number, as in ``x[jnp.arange(len(x)), y]``."""
    coupling: str = ""


def twins_of(graph: Graph, doubled: Graph) -> Twins | None:
    """None if the two graphs differ in more than their sizes and constants."""

    def outline(graph: Graph) -> list[tuple[str, int, int]]:
        return [(op.name, len(op.inputs), len(op.outputs)) for op, _ in walk(graph)]

    def values(graph: Graph) -> Iterator[Value]:
        yield from graph.inputs + graph.outputs
        for op in graph.ops:
            yield from op.inputs + op.outputs
            for body in op.bodies:
                yield from values(body)

    if outline(graph) != outline(doubled):
        return None
    twins = dict(zip(values(graph), values(doubled), strict=True))
    return twins if all(len(a.shape) == len(b.shape) for a, b in twins.items()) else None


def coupling(graph: Graph, twins: Twins, rows: int, results: Sequence[Value], keys: Sequence[Value], mean: bool) -> str:
    """Why ``results`` would change if the batch were cut, or "" if they would not.

    Each micro-batch gets its own ``keys``. Without ``mean`` the results may be sums, as a weighted loss's are.
    """
    analysis = _Analysis(graph, twins, rows, keys)
    conditions = [op.inputs[0] for op, _ in walk(graph) if op.name == "cond"]
    conditions += [op.bodies[0].outputs[0] for op, _ in walk(graph) if op.name == "while"]
    facts = [analysis.fact(value) for value in results]
    if found := next((x.coupling for x in (*facts, *map(analysis.fact, conditions)) if x.coupling), ""):
        return found
    degrees = {fact.degree for fact in facts} - {None}
    if degrees <= {0} or (not mean and len(degrees) == 1):
        return ""
    sums = [
        op for op, _ in walk(graph) if op.outputs and not op.outputs[0].shape and analysis.fact(op.outputs[0]).summed
    ]
    return f"{sums[0].source if sums else 'the loss'} adds up the rows, and the result is not their mean"


class _Analysis:
    def __init__(self, graph: Graph, twins: Twins, rows: int, keys: Sequence[Value]) -> None:
        self._twins, self._rows, self._fresh = twins, rows, downstream(graph, keys)
        self._makers = {value: op for op, _ in walk(graph) for value in op.outputs}
        self._owners = {link: op for op, _ in walk(graph) for link in (*op.entries, *op.carries, *op.exits)}
        self._facts = {value: Fact(run=1 if self._dims(value) else None) for value in graph.inputs}
        propagate(graph, self._on_op, self._on_link, enter=outside_shard_map)

    def fact(self, value: Value, reader: Op | None = None) -> Fact:
        if not value.is_constant:
            return self._facts.get(value, Fact())
        degree = _degree(value, self._twins[value])
        if isinstance(degree, float):
            return Fact(coupling=f"{reader.source if reader else 'the loss'} depends on the number of rows")
        return Fact(degree)

    def _dims(self, value: Value) -> list[int]:
        """The dimensions that grow with the batch."""
        return [d for d, (a, b) in enumerate(zip(value.shape, self._twins[value].shape, strict=True)) if a != b]

    def _on_link(self, link: Link) -> bool:
        op, old = self._owners[link], self._facts.get(link.target)
        new = self.fact(link.source, op)
        if len(self._dims(link.source)) != len(self._dims(link.target)):
            new = Fact(coupling=f"{op.source} loops over the rows")
        elif old is not None and old != new:
            new = old if old.coupling else new if new.coupling else _added(op, [old, new])
        self._facts[link.target] = new
        return new != old

    def _on_op(self, op: Op) -> None:
        facts = [self.fact(value, op) for value in op.inputs]
        if op.name in SEPARATE:
            self._facts.update(zip(op.outputs, facts, strict=True))
        else:
            self._facts.update(dict.fromkeys(op.outputs, self._result(op, facts)))

    def _result(self, op: Op, facts: list[Fact]) -> Fact:
        if (numbered := self._row_numbers(op, facts)) is not None:
            return numbered
        if coupled := next((fact for fact in facts if fact.coupling), None):
            return coupled
        indexes_own_row = self._indexes_own_row(op, facts)
        if any(fact.is_row_number or (fact.own_row is not None and not indexes_own_row) for fact in facts):
            return _coupled(op, "treats rows by their place in the batch")
        scaled = _scaled(op, facts)
        with_rows = [i for i, value in enumerate(op.inputs) if self._dims(value)]
        makes_rows = any(map(self._dims, op.outputs))
        if scaled.coupling or not (with_rows or makes_rows):
            return scaled
        if scaled.summed and makes_rows:
            return _coupled(op, "hands a sum over all rows back to each of them")
        if not all(map(self._holds_whole_rows, op.inputs + op.outputs)):
            return _coupled(op, "mixes the rows")
        runs = {facts[i].run for i in with_rows} - {None}
        if len(runs) > 1:
            return _coupled(op, "mixes the rows")
        scaled = scaled._replace(run=min(runs, default=None))  # type: ignore[type-var]
        if not with_rows:
            return self._spread(op, scaled)
        if op.name == "reshape":
            return self._reshaped(op, scaled)
        return scaled if indexes_own_row or self._joins_whole_rows(op, scaled) else self._by_rule(op, scaled, with_rows)

    def _holds_whole_rows(self, value: Value) -> bool:
        dims, twin = self._dims(value), self._twins[value]
        return len(dims) < 2 and all(
            value.shape[d] % self._rows == 0 and twin.shape[d] == 2 * value.shape[d] for d in dims
        )

    def _spread(self, op: Op, fact: Fact) -> Fact:
        """The rows' dimension appears here. That is harmless if every row gets the same, or its own random numbers."""
        if op.name not in _SPREADS:
            return _coupled(op, "depends on the number of rows")
        if op.name in _RANDOM and op.inputs[0] not in self._fresh:
            return _coupled(op, "would draw the same random numbers in every micro-batch; pass it a jax.random.key")
        return fact._replace(run=1 if op.outputs[0].shape[self._dims(op.outputs[0])[0]] == self._rows else None)

    def _reshaped(self, op: Op, fact: Fact) -> Fact:
        (before,), (after,) = op.inputs[:1], op.outputs
        if fact.run is None:
            return fact
        stride = fact.run * math.prod(before.shape[self._dims(before)[0] + 1 :])
        (dim,) = self._dims(after)
        run, rest = divmod(stride, math.prod(after.shape[dim + 1 :]) or 1)
        if rest or not run or after.shape[dim] % (self._rows * run):
            return _coupled(op, "mixes the rows")
        return fact._replace(run=run)

    def _joins_whole_rows(self, op: Op, fact: Fact) -> bool:
        """Whether the op only puts whole batches end to end, or takes them apart, as a preference loss does."""
        arrays = [value for value in op.inputs + op.outputs if value.shape]
        if op.name not in _JOINS or len({tuple(self._dims(value)) for value in arrays}) > 1:
            return False
        (dim,) = self._dims(arrays[0])
        if op.name == "slice":
            starts: list[int | None] = [start for start, _ in cut_borders(op, dim) or [(1, 0)]]
        else:
            starts = [leading_padding(op, dim)] if op.name == "pad" else []
        sizes = [*starts, *(value.shape[dim] for value in arrays)]
        return all(size is not None and size % (self._rows * (fact.run or 1)) == 0 for size in sizes)

    def _by_rule(self, op: Op, fact: Fact, with_rows: list[int]) -> Fact:
        found = rule(op)
        if not found.known:
            return _coupled(op, f"calls {op.name}, which may mix the rows")
        factor, *others = {found.inputs[i][self._dims(op.inputs[i])[0]] for i in with_rows}
        if self._rows == 1 or others or factor is None or factor in found.need_replication_factors | found.indexed:
            return _coupled(op, "mixes the rows")
        if factor not in found.reduction_factors:
            kept = all(
                [row[d] for d in self._dims(y)] == [factor] for y, row in zip(op.outputs, found.outputs, strict=True)
            )
            return fact if kept else _coupled(op, "mixes the rows")
        if found.combine != "sum" or fact.summed or any(map(self._dims, op.outputs)):
            return _coupled(op, "combines the rows other than by adding them")
        return Fact(None) if fact.degree is None else Fact(fact.degree + 1, summed=True)

    def _row_numbers(self, op: Op, facts: list[Fact]) -> Fact | None:
        """Follow ``jnp.arange(rows)`` on its way into an array of indices."""
        if op.name == "iota":
            found = rule(op)
            numbers_rows = any(found.outputs[0][d] in found.indexed for d in self._dims(op.outputs[0]))
            return Fact(is_row_number=True) if numbers_rows else None
        numbered = [i for i, fact in enumerate(facts) if fact.is_row_number]
        if numbered and op.name in _RESHAPES:
            return facts[0]
        if op.name == "select_n" and numbered == [1]:  # JAX's own wrapping of negative indices
            test = self._makers.get(op.inputs[0])
            if (
                test
                and test.name == "lt"
                and test.inputs[0] is op.inputs[1]
                and self.fact(test.inputs[1]).degree is None
            ):
                return facts[1]
        if op.name == "concatenate" and len(numbered) == 1 and all(value.shape[-1] == 1 for value in op.inputs):
            others = _added(op, [fact for fact in facts if not fact.is_row_number])
            return next((fact for fact in facts if fact.coupling), others._replace(own_row=numbered[0]))
        return None

    def _indexes_own_row(self, op: Op, facts: list[Fact]) -> bool:
        if op.name not in _INDEXING or (column := facts[1].own_row) is None:
            return False
        operand, indices = op.inputs[:2]
        sizes = [[x.shape[d] for d in self._dims(x)] for x in (operand, indices)]
        return self._dims(operand) == [indexed_dims(op)[column]] and sizes[0] == sizes[1]


def _coupled(op: Op, how: str) -> Fact:
    return Fact(coupling=f"{op.source} {how}")


def _degree(value: Value, twin: Value) -> int | float | None:
    """A constant's degree, or NaN if it changes with the batch in another way."""
    if value.shape != twin.shape:
        return math.nan
    if (value.contents is twin.contents and value.shape) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return 0
    a, b = (np.asarray(x.contents).astype(complex) for x in (value, twin))
    if np.array_equal(a, b, equal_nan=True):
        return 0 if a.any() else None
    return next((degree for degree in (1, -1) if np.allclose(a * 2.0**degree, b, rtol=1e-6, atol=0)), math.nan)


def _added(op: Op, facts: Sequence[Fact]) -> Fact:
    degrees, runs = {fact.degree for fact in facts} - {None}, {fact.run for fact in facts} - {None}
    if len(degrees) > 1:
        return _coupled(op, "adds terms that scale differently with the number of rows")
    if len(runs) > 1 or any(fact.is_row_number or fact.own_row is not None for fact in facts):
        return _coupled(op, "mixes the rows")
    return Fact(next(iter(degrees), None), any(fact.summed for fact in facts), next(iter(runs), None))


def _scaled(op: Op, facts: list[Fact]) -> Fact:
    """The degree of an op's results, and whether they are sums, before any rows are added up."""
    groups = operand_groups(op)
    others = [fact for i, fact in enumerate(facts) if not any(i in group for group in groups)]
    divisor = others.pop() if op.name == "div" else Fact()
    if divisor.summed:
        return _coupled(op, "divides by a sum over the rows; return (sum, weight) and pass weighted=True")
    is_product = op.name in (*PRODUCTS, "mul")
    if any(fact.summed for fact in others) or (is_product and facts[0].summed and facts[1].summed):
        return _coupled(op, "is not linear in a sum over the rows")
    if any(fact.degree for fact in others):
        return _coupled(op, "depends on the number of rows")
    if not groups:
        return Fact()
    if is_product:
        a, b = facts[:2]
        return Fact(None if a.degree is None or b.degree is None else a.degree + b.degree, a.summed or b.summed)
    total = _added(op, [facts[i]._replace(run=None) for i in groups[0]])
    if total.coupling or total.degree is None:
        return total
    return total._replace(degree=total.degree - (divisor.degree or 0))
