"""Turning each loop over micro-batches into scans: one micro-batch, or one layered group, after another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.errors import warn
from jaxlayout.gradients.context import Context
from jaxlayout.gradients.passes.inplace import SCATTER_ADDS, sum_over_trips
from jaxlayout.gradients.passes.layered import run_layered
from jaxlayout.gradients.passes.schedule import Schedule
from jaxlayout.graph import nodes
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, retraced
from jaxlayout.graph.nodes import Inputs, Loop, Outputs, Total
from jaxlayout.graph.replace import replaceable, replaced
from jaxlayout.graph.walk import holds, replay
from jaxlayout.layout import specs


def schedule_loops(graph: Graph, context: Context) -> Graph:
    return replaced(graph, {op: functools.partial(_run, context, op) for op in replaceable(graph, [LOOP])})


def _run(context: Context, op: Op, *args: Any) -> list[Any]:
    (body,), loop = op.bodies, nodes.loop_of(op)
    data_axes = specs.used_axes(axes for dims in loop.sliced for axes in dims)
    totals = loop.totals or [Total((), (None,) * len(value.shape)) for value in body.outputs[: loop.summed]]

    def place(sums: Sequence[Any]) -> list[Any]:
        layouts = ([*((axis,) for axis in total.terms), *total.dims] for total in totals)
        return [specs.constrain_open(x, dims, context.mesh) for x, dims in zip(sums, layouts, strict=True)]

    def may_write(number: int, writer: Op, dim: int) -> bool:
        """Writing in place along a split dimension would cost traffic."""
        terms, dims = totals[number]
        if writer.name in SCATTER_ADDS:
            return specs.used_axes(dims).isdisjoint(data_axes)
        return not (*terms, *dims)[dim]

    add_up = functools.partial(sum_over_trips, summed=loop.summed, place=place, may_write=may_write)
    add_up = jax.named_call(add_up, name=LOOP)
    size = max(n for n in range(1, context.layered + 1) if loop.trips % n == 0)
    # If nothing is gathered or reduced in a micro-batch, another order could save nothing.
    if size == 1 or not holds(op, nodes.is_collective):
        return add_up(body, loop.inputs(args), trips=loop.trips).flat()
    if not context.has_checkpoint:
        warn(
            f"layered holds every value that the backward pass needs {size} times, because the loss has no "
            "jax.checkpoint. Pass remat=True, to hold only the values between layers."
        )
    schedule = Schedule(_with_state_made(body, loop), loop)
    schedule.warn_of_bound_collectives()
    results = _in_groups(schedule, loop.inputs(args), loop.trips, size, add_up)
    return results._replace(summed=place(results.summed)).flat()


def _with_state_made(body: Graph, loop: Loop) -> Graph:
    """A stage can hand on only a state that one of its ops makes, so any other leaf is copied."""
    made = {value for op in body.ops for value in op.outputs}
    state = loop.outputs(body.outputs).state

    def run(args: list[Any]) -> list[Any]:
        results = loop.outputs(replay(body, args))
        pairs = zip(state, results.state, strict=True)
        return results._replace(state=[x if value in made else jnp.copy(x) for value, x in pairs]).flat()

    return body if made.issuperset(state) else retraced(body, run)


def _in_groups(schedule: Schedule, inputs: Inputs, trips: int, size: int, add_up: Callable[..., Outputs]) -> Outputs:
    """The layered order within each group of ``size`` micro-batches, and one group after another."""

    def one_group(*arrays: Any) -> list[Any]:
        sliced, state = list(arrays[: len(inputs.sliced)]), list(arrays[len(inputs.sliced) :])
        results = run_layered(schedule, Inputs(inputs.shared, sliced, state), size)
        return results._replace(summed=[x.astype(nodes.wide(x.dtype)) * size for x in results.summed]).flat()

    if size == trips:
        return Outputs.of(one_group(*inputs.sliced, *inputs.state), schedule.summed, len(inputs.state))
    groups = Inputs([], [x.reshape(trips // size, size, *x.shape[1:]) for x in inputs.sliced], inputs.state)
    results = add_up(nodes.trace_trip(one_group, groups.sliced, groups.state), groups, trips=trips // size)
    return results._replace(stacked=[x.reshape(trips, *x.shape[2:]) for x in results.stacked])
