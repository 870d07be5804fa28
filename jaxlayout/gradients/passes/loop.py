"""Running a graph once for each micro-batch, and adding up its results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.inplace import add_into
from jaxlayout.graph.jaxpr import Graph, Op


class Inputs(NamedTuple):
    """The inputs of a loop's graph, in order."""

    shared: list[Any]
    sliced: list[Any]
    """With a leading dimension that has one entry for each trip."""
    state: list[Any]

    def of_one_trip(self) -> list[Any]:
        return [*self.shared, *(x[0] for x in self.sliced), *self.state]


class Outputs(NamedTuple):
    """The outputs of a loop's graph, in order."""

    summed: list[Any]
    stacked: list[Any]
    state: list[Any]
    """What each trip hands to the next."""

    @classmethod
    def of(cls, flat: Sequence[Any], summed: int, state: int) -> "Outputs":
        return cls(list(flat[:summed]), list(flat[summed : len(flat) - state]), list(flat[len(flat) - state :]))

    def flat(self) -> list[Any]:
        return [*self.summed, *self.stacked, *self.state]


def wide(dtype: Any) -> Any:
    """Sums over micro-batches are kept in at least 32 bits."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 and jnp.issubdtype(dtype, jnp.inexact) else jnp.float32)


def sum_over_trips(
    graph: Graph,
    inputs: Inputs,
    summed: int,
    trips: int,
    place: Callable[[list[Any]], list[Any]] = list,
    may_write: Callable[[int, Op, int], bool] = lambda total, op, dim: True,
    zero: Any = 0,
) -> Outputs:
    """Scan ``graph``, adding up its first ``summed`` outputs.

    ``place`` gives the totals their layouts, ``may_write`` is as for ``add_into``, and they start from ``zero``.
    """

    def add(carry: tuple[list[Any], list[Any]], sliced: list[Any]) -> tuple[Any, list[Any]]:
        totals, state = carry
        results = Outputs.of(add_into(graph, [*inputs.shared, *sliced, *state], totals, may_write), summed, len(state))
        return (place(results.summed), results.state), results.stacked

    zeros = [jnp.full(value.shape, zero, wide(value.dtype)) for value in graph.outputs[:summed]]
    (totals, state), stacked = jax.lax.scan(add, (place(zeros), inputs.state), inputs.sliced, length=trips)
    return Outputs(totals, stacked, state)
