"""What the layers keep for the backward pass, when ``remat`` is a size.

Every layer keeps its inputs. The rest of the budget goes first to the results of kernels and collectives, and then to
the products that save the most arithmetic for their bytes. What is left lets whole layers go without a checkpoint::

    h = x @ up        2 × width FLOPs for each element: kept early
    s = q @ k.T       2 × head size: kept late
    y = g @ down      the backward pass never reads it: neither kept nor recomputed

A budget too small for the layers' inputs puts a second checkpoint round groups of layers.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxlayout.gradients.passes.counted_loops import with_scanned_weights
from jaxlayout.gradients.passes.custom_rules import can_trace_alone, inner_residuals
from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.analysis.layers import Layer, Layers, has_product, is_float, ops_within
from jaxlayout.graph.analysis.linearity import operand_groups
from jaxlayout.graph.analysis.shares import Shares
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value, scan_groups
from jaxlayout.graph.rules import PRODUCTS
from jaxlayout.graph.walk import propagate
from jaxlayout.layout.constraints import Constraint

_COLLECTIVES = ["all_gather", "all_to_all", "ppermute", "psum", "ragged_all_to_all", "reduce_scatter"]
_COLLECTIVES += ["all_gather_invariant", "psum_invariant"]


class Step(NamedTuple):
    """A size worth giving to ``remat``, and the arithmetic that one device then repeats."""

    size: int
    flops: float


@dataclass
class Choice:
    kept: dict[Layer, frozenset[int]] = field(default_factory=dict)
    """For each layer that gets a checkpoint, the ops whose results it keeps, numbered as ``ops_within`` lists them."""
    groups: dict[Graph, int] = field(default_factory=dict)
    """How many layers share a second checkpoint: trips for a scan's body, and otherwise consecutive layers."""
    size: float = 0
    flops: float = 0


def steps(
    graph: Graph,
    weights: Sequence[Value],
    share: float = 1.0,
    layouts: Mapping[Value, Constraint] | None = None,
    most: int = 6,
) -> list[Step]:
    """Up to ``most`` sizes, in ascending order, at which the arithmetic saved for each further byte drops.

    The arguments are those of ``checkpointed``. With no layer to recompute, there are none.
    """
    shares = Shares(graph, weights, share, layouts)
    shares = shares.of(with_scanned_weights(graph))
    layers = Layers.of_loss(shares.graph, shares.weights)
    budget = Budget(layers, [layer for layer in layers if not layer.is_output], shares)
    found = budget.steps()
    while len(found) > max(most, 2):  # the least is lost by leaving out the step that gains least on the one below
        del found[min(range(1, len(found) - 1), key=lambda i: _loss_without(found, i, budget.least))]
    return found


def _loss_without(found: Sequence[Step], i: int, least: float) -> float:
    if found[i].size == math.ceil(least):
        return math.inf
    return (found[i - 1].flops - found[i].flops) * (found[i + 1].size - found[i].size)


def is_followed(op: Op) -> bool:
    """Whether values inside the op can be kept one by one. Any other op is kept whole, or not at all."""
    return op.name in ("jit", "shard_map")


class _Option(NamedTuple):
    """One op of a layer whose results could be kept."""

    costly: Op
    stored: int
    """The number of the op that makes what is stored: ``costly`` itself, or a cast or the like that follows it."""
    nbytes: float
    worth: tuple[bool, float]
    """Whether it is a kernel or a collective, and the time saved for each byte."""


class Budget:
    """The ways to spend bytes on the ``recomputed`` ones among ``layers``."""

    def __init__(self, layers: Layers, recomputed: Sequence[Layer], shares: Shares) -> None:
        self._layers, self._shares = layers, shares
        known: dict[Hashable, _Costs] = {}
        self._costs: dict[Layer, _Costs] = {}
        for layer in recomputed:
            key = layer.twin, *((x in shares.differentiated, shares.share(x)) for x in layer.graph.inputs)
            self._costs[layer] = known[key] = known.get(key) or _Costs(layer, shares)
        self._inputs = dict(self._input_bytes(recomputed))
        self.least = sum(self._inputs.values())
        """What the layers' inputs take."""
        options = [(layer, option) for layer in reversed(recomputed) for option in self._costs[layer].options]
        self._options = sorted(options, key=lambda pair: pair[1].worth, reverse=True)

    def spend(self, size: float) -> Choice:
        """The choice that repeats the least work in ``size`` bytes, or the smallest one if none fits."""

        def fits(more: float) -> bool:
            return spent + more < size + 1

        spent, taken = self.least, {layer: list[_Option]() for layer in self._costs}
        if not fits(0):
            return self._in_groups()
        for layer, option in self._options:
            if fits(layer.trips * option.nbytes):
                spent += layer.trips * option.nbytes
                taken[layer].append(option)
        if sum(map(len, taken.values())) == len(self._options):
            for layer in reversed(self._costs):
                more = layer.trips * max(self._costs[layer].all_bytes - sum(x.nbytes for x in taken[layer]), 0)
                if fits(more):
                    spent += more
                    del taken[layer]
        repeated = sum(layer.trips * self._costs[layer].flops(x.costly for x in own) for layer, own in taken.items())
        return Choice({layer: frozenset(x.stored for x in own) for layer, own in taken.items()}, {}, spent, repeated)

    def steps(self) -> list[Step]:
        sizes, spent = {self._in_groups().size, self.least}, self.least
        for _, equals in itertools.groupby(self._options, key=lambda pair: pair[1].worth):
            for alike in _by_op(equals):
                sizes.add(spent := spent + alike)
        return [Step(size, self.spend(size).flops) for size in sorted({math.ceil(x) for x in sizes}) if size]

    def _input_bytes(self, recomputed: Sequence[Layer]) -> Iterator[tuple[Layer, float]]:
        """What a scan is handed, other than its carry, exists anyway, and so does the batch."""
        seen = set(self._layers.graph.inputs)
        for op in {op for layer in recomputed for op in layer.enclosing if op.name == "scan"}:
            constants, carried = scan_groups(op)
            seen.update(op.bodies[0].inputs[:constants], op.bodies[0].inputs[constants + carried :])
        for layer in recomputed:
            inputs = [x for x in layer.graph.inputs if x in self._shares.activations and x not in seen]
            seen.update(inputs)
            yield layer, layer.trips * sum(map(self._shares.nbytes, inputs))

    def _in_groups(self) -> Choice:
        """Of n layers in groups of g, n / g inputs are kept throughout, and g more while one group is recomputed."""
        choice = Choice(dict.fromkeys(self._costs, frozenset()), size=self.least)
        choice.flops = sum(layer.trips * costs.flops(()) for layer, costs in self._costs.items())
        by_graph: dict[Graph, list[Layer]] = {}
        for layer in self._costs:
            by_graph.setdefault(layer.parent, []).append(layer)
        for graph, own in by_graph.items():
            is_scanned = bool(own[0].enclosing) and own[0].enclosing[-1].name == "scan"
            count = own[0].enclosing[-1].trips if is_scanned else len(own)
            if is_scanned and self._layers.of(graph) != own[:1]:
                continue
            sizes = [g for g in range(2, count) if count % g == 0 or not is_scanned]
            group = min(sizes, key=lambda g: math.ceil(count / g) + g, default=count)
            if (held := math.ceil(count / max(group, 1)) + group) < count:
                choice.groups[graph] = group
                choice.size -= sum(self._inputs[layer] for layer in own) * (1 - held / count)
                choice.flops += sum(layer.trips * self._costs[layer].forward_flops for layer in own)
        return choice


def _by_op(options: Iterable[tuple[Layer, _Option]]) -> Iterable[float]:
    """The bytes of the options, with those for the same op of equal layers added up."""
    totals: dict[Op, float] = {}
    for layer, option in options:
        totals[option.costly] = totals.get(option.costly, 0) + layer.trips * option.nbytes
    return totals.values()


class _Costs:
    """The costly ops of one layer, and which of them must run again if some are kept."""

    def __init__(self, layer: Layer, shares: Shares) -> None:
        self._shares = shares
        self._ops = list(ops_within(layer.graph.ops))
        self._feeding: dict[Op, frozenset[Op]] = {}
        """For each costly op, those whose results reach it through cheap ops alone."""
        self._needed: set[Op] = set()
        """The costly ops whose results reach the backward pass through cheap ops alone."""
        self._visit(layer.graph)
        self._flops = {op: self._flops_of(op) for op in self._feeding}
        self.forward_flops = sum(self._flops.values())
        self.all_bytes = sum(shares.nbytes(y) for op in self._ops for y in op.outputs if y in shares.activations)
        """No less than JAX keeps of a layer that has no checkpoint."""
        self.options = list(self._in_order(layer.graph))

    def flops(self, kept: Iterable[Op]) -> float:
        return sum(self._flops[op] for op in self._repeated(set(kept)))

    def _repeated(self, kept: set[Op]) -> list[Op]:
        needed, found = set(self._needed), []
        for op in reversed(self._feeding):
            if op in needed and op not in kept:
                needed |= self._feeding[op]
                found.append(op)
        return found

    def _visit(self, graph: Graph) -> None:
        sources: dict[Value, frozenset[Op]] = {}

        def feeding(values: Iterable[Value]) -> frozenset[Op]:
            return frozenset[Op]().union(*(sources.get(value, ()) for value in values))

        def on_op(op: Op) -> None:
            self._needed |= feeding(self._read_by_derivative(op))
            found = feeding(op.inputs)
            if has_product(op) or _is_opaque(op):
                self._feeding[op], found = found, frozenset([op])
                if has_residuals(op) and not self._shares.differentiated.isdisjoint(op.inputs):
                    self._needed.add(op)
            sources.update(dict.fromkeys(op.outputs, found))

        def on_link(link: Link) -> bool:
            sources[link.target] = feeding([link.source])
            return False

        propagate(graph, on_op, on_link, enter=is_followed)

    def _read_by_derivative(self, op: Op) -> list[Value]:
        """A linear op's derivative reads only its other operands, as that of ``x @ frozen`` does."""
        moving = {i for i, value in enumerate(op.inputs) if value in self._shares.differentiated}
        if not moving or self._shares.differentiated.isdisjoint(op.outputs) or op.name in _COLLECTIVES:
            return []
        linear = next((group for group in operand_groups(op) if moving <= set(group)), ())
        return [value for i, value in enumerate(op.inputs) if i not in linear]

    def _flops_of(self, op: Op) -> float:
        if op.bodies and not is_heavy(op):
            counts = [sum(map(self._flops_of, body.ops)) for body in op.bodies]
            return max(counts) if op.name == "cond" else op.trips * sum(counts)
        if not is_heavy(op):
            return 0
        return flops(op) * self._shares.share(op.outputs[0]) / self._shares.summed_over(op)

    def _in_order(self, graph: Graph) -> Iterator[_Option]:
        """The best option, then the best once that is taken, and so on. None is worth more than the one before."""
        readers = Counter([*graph.outputs, *(value for op in self._ops for value in op.inputs)])
        reader = {value: op for op in self._ops for value in op.inputs if readers[value] == 1}
        numbers = {op: number for number, op in enumerate(self._ops)}
        stored = {op: self._smallest_form(op, reader) for op in self._repeated(set())}
        is_first = {op: _is_opaque(op) or self._shares.summed_over(op) > 1 for op in stored}
        kept, ceiling = set[Op](), (True, math.inf)

        def time(repeated: Iterable[Op]) -> float:
            return sum(self._flops[op] * _width(op) for op in repeated)

        while repeated := self._repeated(kept):
            before = time(repeated)
            gains = {op: before - time(self._repeated(kept | {op})) for op in repeated}
            worths = {op: (is_first[op], round(gains[op] / max(stored[op][1], 1), 3)) for op in repeated}
            best = max(reversed(repeated), key=lambda op: (worths[op], -stored[op][1]))
            kept.add(best)
            ceiling = min(ceiling, worths[best])
            yield _Option(best, numbers[stored[best][0]], stored[best][1], ceiling)

    def _smallest_form(self, op: Op, reader: Mapping[Value, Op]) -> tuple[Op, float]:
        """Among the op and the linear ones that alone read its result, the last whose result is smallest."""
        best = op, sum(map(self._shares.nbytes, op.outputs)) + self._residual_bytes(op)
        if has_residuals(op):
            return best
        while len(op.outputs) == 1 and (following := reader.get(op.outputs[0])) is not None:
            is_cheap = following not in self._feeding and not following.bodies and len(following.outputs) == 1
            if not is_cheap or not operand_groups(following) or op.outputs[0] in self._read_by_derivative(following):
                break
            op = following
            if self._shares.nbytes(op.outputs[0]) <= best[1]:
                best = op, self._shares.nbytes(op.outputs[0])
        return best

    def _residual_bytes(self, op: Op) -> float:
        if not has_residuals(op) or self._shares.differentiated.isdisjoint(op.inputs) or not can_trace_alone(op):
            return 0
        residuals = inner_residuals(op, self._shares.differentiated)
        return sum(value.nbytes for value in residuals) * self._shares.share(op.outputs[0])


def has_residuals(op: Op) -> bool:
    """Whether the op's derivative may read values from inside it. That of a checkpoint starts from its operands."""
    return (bool(op.bodies) or _is_kernel(op)) and op.name not in ("checkpoint", "remat2")


def _width(op: Op) -> int:
    """A product takes about twice as long in a type twice as wide."""
    return min((value.dtype.itemsize for value in op.inputs if is_float(value)), default=1)


def _is_opaque(op: Op) -> bool:
    """Whether the op is, or holds, a kernel or a collective."""
    return any(x.name in _COLLECTIVES or _is_kernel(x) for x in ops_within([op]))


def _is_kernel(op: Op) -> bool:
    return (is_heavy(op) and op.name not in PRODUCTS) or op.name in ("custom_partitioning", "ffi_call", "pallas_call")
