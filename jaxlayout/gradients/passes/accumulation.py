"""Adding up a rewritten program's results over the micro-batches, and then over the devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.collectives.reductions import Target
from jaxlayout.gradients.passes.collectives.rewrite import Rewrite
from jaxlayout.gradients.passes.inplace import SCATTER_ADDS
from jaxlayout.gradients.passes.layered import run_layered
from jaxlayout.gradients.passes.loop import Inputs, Outputs, sum_over_trips, wide
from jaxlayout.gradients.passes.remat import warn_of_residuals
from jaxlayout.gradients.passes.schedule import Schedule
from jaxlayout.graph.jaxpr import Op, trace
from jaxlayout.layout import specs
from jaxlayout.layout.specs import AnyMesh, Axes, Dims
from jaxlayout.optim.collectives import reduce_scatter

LOOP_SCOPE = "microbatches"
"""The name scope of the loop that takes one micro-batch, or one layered group, after another."""


def accumulate(program: Rewrite, inputs: Inputs, microbatches: int, suggest_remat: bool = False) -> Outputs:
    """The program's sums, reduced and in their targets' final layouts; its aux, stacked; and its last state."""
    mesh, targets, data_axes = program.mesh, program.reductions.targets, program.activations.axes
    terms = [program.reductions.axes(value) for value in program.graph.outputs[: len(targets)]]
    layouts = [_layout(target, axes, data_axes) for target, axes in zip(targets, terms, strict=True)]

    def place(totals: Sequence[Any]) -> list[Any]:
        return [specs.constrain(x, specs.sharding_of(mesh, dims)) for x, dims in zip(totals, layouts, strict=True)]

    def may_write(total: int, op: Op, dim: int) -> bool:
        """Writing in place along a split dimension would cost traffic."""
        if op.name in SCATTER_ADDS:
            return specs.used_axes(layouts[total][len(terms[total]) :]).isdisjoint(data_axes)
        return not layouts[total][dim]

    if microbatches == 1:
        results = Outputs.of(program(inputs.of_one_trip()), len(targets), len(inputs.state))
        results = Outputs(place(results.summed), [jnp.asarray(x)[None] for x in results.stacked], results.state)
    else:
        add_up = functools.partial(sum_over_trips, summed=len(targets), place=place, may_write=may_write)
        loop = jax.named_call(add_up, name=LOOP_SCOPE)
        schedule = _layered_schedule(program, inputs) if program.layered > 1 else None
        if schedule is None:
            results = loop(trace(program, inputs.of_one_trip())[0], inputs, trips=microbatches)
        else:
            if suggest_remat:
                warn_of_residuals(program.graph, program.layered)
            results = _in_groups(schedule, inputs, microbatches, program.layered, loop)
            results = results._replace(summed=place(results.summed))
    totals = zip(results.summed, terms, targets, strict=True)
    return results._replace(summed=[_reduced(x, axes, target, mesh) for x, axes, target in totals])


def _layered_schedule(program: Rewrite, inputs: Inputs) -> Schedule | None:
    """None if nothing is gathered or reduced in a micro-batch, when another order could save nothing."""

    def run(args: list[Any]) -> list[Any]:
        """A stage can hand on only a state that one of its ops makes, so a leaf that is an input is copied."""
        results, given = Outputs.of(program(args), 0, len(inputs.state)), set(map(id, args))
        is_made = [isinstance(x, jax.core.Tracer) and id(x) not in given for x in results.state]
        state = [x if made else jnp.copy(x) for x, made in zip(results.state, is_made, strict=True)]
        return results._replace(state=state).flat()

    graph, _ = trace(run, inputs.of_one_trip())
    schedule = Schedule(graph, len(inputs.shared), len(program.reductions.targets), len(inputs.state))
    schedule.warn_of_bound_collectives()
    return schedule if schedule.has_collectives else None


def _in_groups(
    schedule: Schedule, inputs: Inputs, microbatches: int, size: int, loop: Callable[..., Outputs]
) -> Outputs:
    """The layered order within each group of ``size`` micro-batches, and one group after another."""

    def one_group(group: Inputs) -> Outputs:
        results = run_layered(schedule, group, size)
        return results._replace(summed=[x.astype(wide(x.dtype)) * size for x in results.summed])

    if size == microbatches:
        return one_group(inputs)
    groups = inputs._replace(sliced=[x.reshape(microbatches // size, size, *x.shape[1:]) for x in inputs.sliced])
    graph, _ = trace(one_group, groups._replace(sliced=[x[0] for x in groups.sliced]))
    results = loop(graph, groups, trips=microbatches // size)
    return results._replace(stacked=[x.reshape(microbatches, *x.shape[2:]) for x in results.stacked])


def _layout(target: Target, terms: Axes, data_axes: Axes) -> Dims:
    if not terms and specs.used_axes(target.accumulator).isdisjoint(data_axes):
        return target.final  # what is reduced in every micro-batch anyway might as well be kept in the smaller layout
    return *((axis,) for axis in terms), *target.accumulator


def _reduced(total: Any, terms: Axes, target: Target, mesh: AnyMesh) -> Any:
    if terms:
        have, want = target.accumulator, target.final
        further = tuple(axis for axes in want for axis in axes if axis not in specs.used_axes(have))
        if specs.without(want, further) != have:  # the accumulator splits other dimensions than the optimizer does
            shape = total.shape[len(terms) :]
            want = tuple(specs.split_further(have, shape, mesh, further, range(len(shape)))[0])
        total = reduce_scatter(total, terms, terms, have, want, mesh, target.reduce_dtype)
    return specs.constrain(total, specs.sharding_of(mesh, target.final))
