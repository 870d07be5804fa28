"""Finding the stretches of a traced update that need a matrix whole, such as Muon's iteration or an SVD.

There is no table of optimizers. Each dimension is tagged with the parameter that it comes from. An op needs a matrix
whole if it decomposes one, or multiplies two matrices all of whose dimensions come from the same parameter. A model's
own products, which a line search or a Hessian estimate brings into the update, have a batch dimension and do not count.
A stretch runs from a parameter's first such op to its last.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxlayout.graph.analysis.dims import Tags, follow_dims
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.primitives import own_params, resized
from jaxlayout.graph.rules import is_elementwise, rule
from jaxlayout.graph.subgraphs import readers_of, subgraph
from jaxlayout.graph.walk import replay, walk
from jaxlayout.layout.specs import Axes
from jaxlayout.optim.levels import Mark

Owners = frozenset[int]


class Origin(NamedTuple):
    """A dimension's tag: its parameter's number, and the axes that split it."""

    parameter: int
    axes: Axes


def is_decomposition(op: Op) -> bool:
    """Whether the rule table says that an op needs just the last two dimensions of an operand whole."""
    if op.bodies or is_elementwise(op):
        return False
    found = rule(op)
    last_two = [set(factors[-2:]) for factors in found.inputs]
    return len(found.need_replication_factors) == 2 and found.need_replication_factors in last_two and not found.indexed


def may_need_matrices(graph: Graph) -> bool:
    return any(op.name == "dot_general" or is_decomposition(op) for op, _ in walk(graph))


def follow_origins(graph: Graph, seeds: dict[Value, Tags]) -> dict[Value, Tags]:
    def by_size(op: Op, result: Tags, tags: dict[Value, Tags]) -> Tags:
        """What a decomposition or a solver makes still belongs to the parameter, though no dimension leads to it."""
        if not is_decomposition(op) and rule(op).known:
            return result
        owners = owners_of(op.inputs, tags)
        return tuple(origins or frozenset(Origin(i, ()) for i in owners) for origins in result)

    return follow_dims(graph, seeds, amend=by_size)


def owners_of(values: Sequence[Value], tags: Mapping[Value, Tags]) -> Owners:
    """The parameters that any dimension of these values comes from."""
    return _parameters(origin for value in values for origins in tags.get(value, ()) for origin in origins)


def _parameters(origins: Iterable[Any]) -> Owners:
    return frozenset(origin.parameter for origin in origins)


def matrix_ops(op: Op, tags: Mapping[Value, Tags]) -> Iterator[tuple[Op, Owners, int]]:
    """The ops at or inside ``op`` that need a matrix whole, each with its parameters and how often it runs."""
    for inner, enclosing in walk(Graph([], [op], [])):
        if is_decomposition(inner):
            owners = owners_of(inner.inputs, tags)
        else:
            owners = _multiplied(inner, tags) if inner.name == "dot_general" else frozenset()
        if owners:
            yield inner, owners, math.prod(outer.trips for outer in enclosing)


def _multiplied(op: Op, tags: Mapping[Value, Tags]) -> Owners:
    """The parameters that every dimension of a product of two matrices comes from."""
    found = rule(op)
    (left, right), (result,) = found.inputs, found.outputs
    batch = set(left) & set(right) & set(result)
    owners = []
    for value, factors in zip(op.inputs, found.inputs, strict=True):
        dims = [d for d, factor in enumerate(factors) if factor is not None and factor not in batch]
        is_matrix = {factors[d] in result for d in dims} == {True, False}
        if not is_matrix or value not in tags:
            return frozenset()
        owners += [_parameters(tags[value][d]) for d in dims]
    return frozenset.intersection(*owners)


@dataclass(frozen=True, eq=False)
class Stretch:
    """Ops that one device can run alone, for one matrix or for each of a stack."""

    graph: Graph
    owners: Owners
    stacks: list[dict[Value, int]]
    """For each dimension that only counts matrices, such as the layers': where it is in the values that have it."""

    def stack_dims(self, value: Value) -> list[int]:
        return [stack[value] for stack in self.stacks if value in stack]

    def one_shape(self, value: Value, shape: Sequence[int] | None = None) -> tuple[int, ...]:
        """A value's shape, or another of its rank, for one matrix of the stack."""
        dims = self.stack_dims(value)
        return tuple(1 if d in dims else size for d, size in enumerate(value.shape if shape is None else shape))

    def run_one(self, args: Sequence[Any]) -> list[Any]:
        """The stretch on one matrix, inside a ``shard_map``."""
        return replay(self.graph, args, self._run)

    def _run(self, op: Op, args: list[Any]) -> list[Any]:
        def run_body(body: Graph, inputs: list[Any]) -> list[Any]:
            outputs = replay(body, inputs, self._run)
            is_test = op.name == "while" and body is op.bodies[0]
            return [jax.numpy.reshape(outputs[0], ())] if is_test else outputs  # under vmap, it has one per matrix

        if op.bodies:
            return run_body(op.bodies[0], args) if op.is_custom else op.rebuild(args, run_body)
        return resized(op, args, list(map(self.one_shape, op.outputs)))

    def kind(self) -> Any:
        """Equal for two stretches only if they do the same to one matrix."""
        return self._describe(self.graph)

    def _describe(self, graph: Graph) -> Any:
        numbers: dict[Value, int] = {}

        def describe(value: Value) -> Any:
            is_given = value.is_constant and value not in graph.inputs
            name = np.asarray(value.contents).tobytes() if is_given else numbers.setdefault(value, len(numbers))
            return name, self.one_shape(value), value.dtype

        parts: list[Any] = [tuple(map(describe, graph.inputs))]
        for op in graph.ops:
            values = tuple(map(describe, op.inputs + op.outputs))
            parts.append((op.name, own_params(op), values, tuple(map(self._describe, op.bodies))))
        return (*parts, tuple(map(describe, graph.outputs)))

    def obstacle(self) -> Op | None:
        """An op that keeps the stretch from running on one device."""
        crossing = {*self.graph.inputs, *self.graph.outputs}
        for op, _ in walk(self.graph):
            has_many_tests = op.name == "while" and math.prod(self.one_shape(op.bodies[0].outputs[0])) > 1
            dtypes = [x.dtype for x in op.inputs + op.outputs if x in crossing]
            if op.has_effects or has_many_tests or any(jax.dtypes.issubdtype(x, jax.dtypes.extended) for x in dtypes):
                return op
        return None


def find_stretches(graph: Graph, starts: Mapping[Op, Owners], mark: Mapping[Op, Mark]) -> dict[Mark, Stretch]:
    """Each mark's stretch: its ops that lead to one of ``starts``, the top-level ops that need a matrix whole."""
    members: dict[Mark, list[Op]] = {}
    readers, inside = readers_of(graph), set()
    for op in reversed(graph.ops):
        following = [reader for y in op.outputs for reader in readers.get(y, ())]
        leads_on = any(reader in inside and mark[reader] == mark[op] for reader in following)
        if op in starts or (leads_on and mark[op].owner is not None):
            inside.add(op)
            members.setdefault(mark[op], []).insert(0, op)
    found, returned = {}, set(graph.outputs)
    for key, ops in reversed(members.items()):
        made = [y for op in ops for y in op.outputs]
        leaving = [y for y in made if y in returned or not set(readers.get(y, ())) <= set(ops)]
        part = subgraph(ops, leaving, takes_constants=True)
        if part.outputs:
            found[key] = Stretch(part, starts[ops[0]], _stacks(part))
    return found


def _stacks(graph: Graph) -> list[dict[Value, int]]:
    """The dimensions that run through the whole graph without any op mixing their entries."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and few optimizers come here

    same, mixed = DisjointSet(), set()

    def join(dims: list[tuple[Value, int]]) -> None:
        for dim in dims:
            same.add(dim)
            same.merge(dim, dims[0])

    for op, _ in walk(graph):
        for link in op.entries + op.carries + op.exits:
            targets = link.backward(tuple(range(len(link.target.shape))), None)
            for d, target in enumerate(targets):
                if target is None:  # a scan runs along it
                    mixed.add((link.source, d))
                else:
                    join([(link.source, d), (link.target, target)])
            mixed.update((link.target, d) for d in range(link.shift))
        if op.bodies:
            continue
        found, values = rule(op), op.inputs + op.outputs
        closed = {None, *found.reduction_factors, *found.need_replication_factors, *found.indexed}
        by_factor: dict[int | None, list[tuple[Value, int]]] = {}
        for value, factors in zip(values, found.inputs + found.outputs, strict=True):
            for d, factor in enumerate(factors):
                by_factor.setdefault(factor, []).append((value, d))
        for factor, dims in by_factor.items():
            if factor in closed:
                mixed.update(dims)
            else:
                join(dims)

    stacks, first = [], graph.outputs[0]
    for d in range(len(first.shape)):
        same.add((first, d))
        members = same.subset((first, d))
        stack = dict(members)
        is_uniform = len(stack) == len(members) and {value.shape[at] for value, at in members} == {first.shape[d]}
        is_baked_in = any(value.is_constant and value not in graph.inputs for value in stack)
        spans = all(y in stack for y in graph.outputs) and any(x in stack for x in graph.inputs)
        if is_uniform and spans and not is_baked_in and mixed.isdisjoint(members):
            stacks.append(stack)
    return stacks
