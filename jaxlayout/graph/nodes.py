"""The ops that jaxlayout itself puts into a graph. Each is a primitive of its own, so no user's op can pass for one.

A node exists only between passes. It has a type and no implementation, and the last passes replace it by plain JAX.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from jaxlayout.graph.jaxpr import LOOP, REBUILD, Graph, Op, Value, trace
from jaxlayout.graph.subgraphs import copied
from jaxlayout.layout.specs import Axes, Dims

GATHER, REDUCE = "gather_weight", "reduce_gradient"


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, types, **__: [jax.core.ShapedArray(*each) for each in types])
    return primitive


_PRIMITIVES = {name: _primitive(name) for name in (GATHER, REDUCE, LOOP)}


def collective(name: str, x: Any, shape: Sequence[int], run: Callable[[Any], Any]) -> Any:
    """A weight's gather or a gradient's reduction. It stands for ``run(x)``, which has this shape."""
    aval = jax.typeof(x)
    return _PRIMITIVES[name].bind(x, run=run, types=((tuple(shape), aval.dtype, aval.weak_type),))[0]


def is_collective(op: Op) -> bool:
    return op.name in (GATHER, REDUCE)


def implementation(op: Op) -> Callable[[Any], Any]:
    return op.params["run"]


class Inputs(NamedTuple):
    """The inputs of a loop, in order."""

    shared: list[Any]
    sliced: list[Any]
    """With a leading dimension that has one entry for each trip."""
    state: list[Any]


class Outputs(NamedTuple):
    """The outputs of a loop, in order."""

    summed: list[Any]
    stacked: list[Any]
    state: list[Any]
    """What each trip hands to the next."""

    @classmethod
    def of(cls, flat: Sequence[Any], summed: int, state: int) -> "Outputs":
        return cls(list(flat[:summed]), list(flat[summed : len(flat) - state]), list(flat[len(flat) - state :]))

    def flat(self) -> list[Any]:
        return [*self.summed, *self.stacked, *self.state]


class Total(NamedTuple):
    """The layout of a running sum."""

    terms: Axes
    """The axes over which it is unreduced. Each has a leading dimension."""
    dims: tuple[Axes | None, ...]
    """None leaves a dimension to the compiler."""


class Loop(NamedTuple):
    """What a loop over micro-batches does with its body. It is a scan that can also add up results."""

    trips: int
    sliced: tuple[Dims, ...]
    """For each sliced input, how the data axes split one trip's part."""
    state: int
    summed: int
    totals: tuple[Total, ...] = ()
    """One for each sum, where the collectives have been decided."""
    places: tuple[tuple[int, int, int] | None, ...] = ()
    """For each sliced input that is a piece of the whole batch, the ``Place`` of its rows."""

    def inputs(self, flat: Sequence[Any]) -> Inputs:
        last = len(flat) - self.state
        first = last - len(self.sliced)
        return Inputs(list(flat[:first]), list(flat[first:last]), list(flat[last:]))

    def outputs(self, flat: Sequence[Any]) -> Outputs:
        return Outputs.of(flat, self.summed, self.state)


def loop_of(op: Op) -> Loop:
    return op.params["loop"]


def wide(dtype: Any) -> Any:
    """Sums over micro-batches are kept in at least 32 bits."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 and jnp.issubdtype(dtype, jnp.inexact) else jnp.float32)


def microbatches(body: Graph, inputs: Inputs, loop: Loop) -> Outputs:
    """A loop over micro-batches. Arrays that ``body`` closes over become further shared inputs."""
    read = dict.fromkeys([*(value for op in body.ops for value in op.inputs), *body.outputs])
    closed = {value: Value(value.aval) for value in read if value.is_constant and not _is_literal(value)}
    body = copied(Graph([*closed, *body.inputs], body.ops, body.outputs), closed)
    summed, stacked, state = loop.outputs(body.outputs)
    types = [(value.shape, wide(value.dtype), False) for value in summed]
    types += [((loop.trips, *value.shape), value.dtype, value.aval.weak_type) for value in stacked]
    types += [(value.shape, value.dtype, value.aval.weak_type) for value in state]
    operands = *(value.contents for value in closed), *inputs.shared, *inputs.sliced, *inputs.state
    return loop.outputs(_PRIMITIVES[LOOP].bind(*operands, body=body, loop=loop, types=tuple(types)))


def _is_literal(value: Value) -> bool:
    return not value.shape and not isinstance(value.contents, jax.core.Tracer | jax.Ref)


def trace_trip(trip: Callable[..., Sequence[Any]], sliced: Sequence[Any], state: Sequence[Any] = ()) -> Graph:
    """The graph of ``trip`` on one entry of each of ``sliced``, and on ``state``."""

    def shape(x: Any, skipped: int) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        return jax.ShapeDtypeStruct(aval.shape[skipped:], aval.dtype, weak_type=aval.weak_type)

    return trace(trip, *(shape(x, 1) for x in sliced), *(shape(x, 0) for x in state))[0]


def rebuild_loop(op: Op, args: Sequence[Any], body: Callable[..., Sequence[Any]], **changes: Any) -> list[Any]:
    """The loop with another body, and with these members of its ``Loop`` changed."""
    loop = loop_of(op)._replace(**changes)
    shared, sliced, state = loop.inputs(args)
    graph = trace_trip(lambda *xs: body(*shared, *xs), sliced, state)
    return microbatches(graph, Inputs([], sliced, state), loop).flat()


REBUILD[LOOP] = rebuild_loop
