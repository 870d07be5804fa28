"""Running a graph once for each piece, and adding its gradients straight into their accumulators.

``total + gradient`` first builds the whole gradient. For a matmul the compiler fuses that away, but not for an
embedding, whose few rows are scattered into zeros, or for scanned layers, which are stacked into a second copy of the
model. Here those two write into the running total instead.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups, scan_options, stacked_outputs
from jaxlayout.graph.nodes import Inputs, Outputs, wide
from jaxlayout.graph.primitives import permutation
from jaxlayout.graph.walk import replay

SCATTER_ADDS = ("scatter-add", "scatter_add")
_SUMS = ("add", "add_any", "sharding_constraint")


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


def add_into(
    graph: Graph, args: Sequence[Any], totals: Sequence[jax.Array], may_write: Callable[[int, Op, int], bool]
) -> list[Any]:
    """Evaluate ``graph``, with ``totals`` added to its first outputs.

    ``may_write(total, op, dim)`` says whether a scan or scatter may write along a dimension of that total.
    """
    makers = {value: op for op in graph.ops for value in op.outputs}
    readers = Counter([*graph.outputs, *(value for op in graph.ops for value in op.inputs)])

    def terms(value: Value, i: int) -> list[tuple[Value, int | None]]:
        """The values that add up to ``value``, each with the dimension along which it goes in place, if it can."""
        op = makers.get(value)
        if op is None or readers[value] > 1:
            return [(value, None)]
        if op.name in SCATTER_ADDS and value.dtype == totals[i].dtype and may_write(i, op, 0):
            return [*terms(op.inputs[0], i), (value, 0)]
        if op.name in _SUMS and all(x.shape == value.shape and x in makers for x in op.inputs):
            parts = [part for x in op.inputs for part in terms(x, i)]
            return parts if any(dim is not None for _, dim in parts) else [(value, None)]
        # The dimensions of an unreduced value's terms come before the layers'.
        dim = _moves_first_dim_to(op)
        stack = value if dim is None else op.inputs[0]
        scan = makers.get(stack)
        if scan is not None and readers[stack] == 1 and stack in stacked_outputs(scan) and may_write(i, scan, dim or 0):
            return [(stack, dim or 0)] if scan.trips else [(value, None)]
        return [(value, None)]

    totals, sinks = list(totals), dict[Value, tuple[int, int | None]]()
    late: list[int] = []
    for i, output in enumerate(graph.outputs[: len(totals)]):
        parts = terms(output, i)
        if all(dim is None for _, dim in parts) or any(x not in makers or readers[x] > 1 for x, _ in parts):
            late.append(i)
        else:
            sinks |= {value: (i, dim) for value, dim in parts}

    def run(op: Op, xs: list[Any]) -> list[Any]:
        own = {at: sinks[value] for at, value in enumerate(op.outputs) if value in sinks}
        inside = {at: (i, dim) for at, (i, dim) in own.items() if dim is not None}
        if op.name == "scan" and inside:
            results = _scan_into(op, xs, totals, inside)
        elif inside:
            ((i, _),) = inside.values()
            results = op.apply(totals[i], *xs[1:])
            totals[i] = results[0]
        else:
            results = op.apply(*xs)
        for at, (i, dim) in own.items():
            if dim is None:
                totals[i] = _add(totals[i], results[at])
        return results

    results = replay(graph, args, run)
    for i in late:
        totals[i] = _add(totals[i], results[i])
    return totals + results[len(totals) :]


def _add(total: jax.Array, term: Any) -> jax.Array:
    return total + jnp.asarray(term).astype(total.dtype)


def _moves_first_dim_to(op: Op) -> int | None:
    """Where a transpose puts dimension 0, if it leaves the others in order."""
    if op.name != "transpose":
        return None
    order = list(permutation(op))
    return order.index(0) if [d for d in order if d] == list(range(1, len(order))) else None


def _scan_into(op: Op, args: list[Any], totals: list[Any], targets: dict[int, tuple[int, int]]) -> list[Any]:
    """Run a scan, adding each trip's part of the outputs in ``targets`` to its place in ``totals``.

    Those outputs are still returned, but only dead code reads them.
    """
    constants, carried = scan_groups(op)

    def step(carry: Any, sliced: Any) -> Any:
        (state, sums), (trip, xs) = carry, sliced
        results = replay(op.bodies[0], [*args[:constants], *state, *xs])
        for at, (i, dim) in targets.items():
            part = _add(jax.lax.dynamic_index_in_dim(sums[i], trip, dim, keepdims=False), results[at])
            sums = sums | {i: jax.lax.dynamic_update_index_in_dim(sums[i], part, trip, dim)}
        return (results[:carried], sums), results[carried:]

    start = args[constants : constants + carried], {i: totals[i] for i, _ in targets.values()}
    sliced = jnp.arange(op.trips), args[constants + carried :]
    with op.context():
        (state, sums), stacked = jax.lax.scan(step, start, sliced, **scan_options(op))
    for i, total in sums.items():
        totals[i] = total
    return state + stacked
