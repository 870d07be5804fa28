"""Running each layer for all micro-batches before the next (Lamy-Poirier 2021, arXiv 2106.02679).

This is loop interchange on one micro-batch's rewritten program. The program is cut into stages, and each stage loops
over the micro-batches::

    for x in microbatches:                  for layer in layers:
        for layer in layers:          ->        w = gather(layer)
            x = f(gather(layer), x)             xs = [f(w, x) for x in xs]

Work on weights alone, gathers included, stays outside those loops. A gradient is averaged inside its loop, and
reduced after it. Any cuts give the same values, so choosing them affects only the cost.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.inplace import sum_over_trips
from jaxlayout.gradients.passes.schedule import Schedule
from jaxlayout.graph.jaxpr import Graph, Op, Value, scan_groups
from jaxlayout.graph.nodes import GATHER, REDUCE, Inputs, Outputs
from jaxlayout.graph.subgraphs import last_reads, subgraph


class Kind(enum.Enum):
    """What is held of a value that one micro-batch computes."""

    SHARED = "the value, which is the same in all"
    EACH = "every micro-batch's value, on a leading dimension"
    MEAN = "their mean"


class Held(NamedTuple):
    kind: Kind
    array: Any


def run_layered(schedule: Schedule, inputs: Inputs, count: int) -> Outputs:
    """What ``sum_over_trips`` would give for the schedule's graph, but with means for sums."""
    graph, run = schedule.graph, _Run(schedule, count)
    held = [Held(Kind.SHARED, x) for x in inputs.shared] + [Held(Kind.EACH, x) for x in inputs.sliced]
    values = dict(zip(graph.inputs, held, strict=False))
    state = dict(zip(graph.inputs[len(held) :], inputs.state, strict=True))
    if (ahead := schedule.state_ahead) is not None:
        early = [value for value in state if value in ahead.inputs]
        found = sum_over_trips(ahead, inputs._replace(state=[state[value] for value in early]), 0, count)
        values |= {value: Held(Kind.EACH, x) for value, x in zip(early, found.stacked, strict=True)}
        state |= zip(early, found.state, strict=True)
    outputs = Outputs.of(graph.outputs, schedule.summed, len(state))
    results = run.graph(graph, values, state, outputs.summed + outputs.stacked)
    means = [run.convert(x, Kind.MEAN) for x in results[: schedule.summed]]
    return Outputs(means, [run.convert(x, Kind.EACH) for x in results[schedule.summed :]], list(state.values()))


class _Run:
    def __init__(self, schedule: Schedule, count: int) -> None:
        self._schedule, self._count = schedule, count

    def kind(self, value: Value) -> Kind:
        if value not in self._schedule.varying:
            return Kind.SHARED
        return Kind.EACH if value in self._schedule.needed_each else Kind.MEAN

    def convert(self, held: Held, kind: Kind) -> Any:
        if kind is Kind.EACH and held.kind is Kind.SHARED:
            return jax.lax.broadcast(jnp.asarray(held.array), (self._count,))
        if kind is Kind.MEAN and held.kind is Kind.EACH:
            return held.array.mean(0)
        return held.array

    def graph(
        self, graph: Graph, values: dict[Value, Held], state: dict[Value, Any], outputs: Sequence[Value]
    ) -> list[Held]:
        """Run the graph stage by stage. ``state`` is updated as the stages that own its leaves finish."""
        schedule, last = self._schedule, last_reads(graph)
        cuts = schedule.cuts(graph)
        stage: list[Op] = []
        after: list[Op] = []  # ops on means that the open stage has yet to make
        waiting: set[Value] = set()
        newest: list[Any] = []  # an activation from the last stage
        reduced: list[Any] = []  # the gradients reduced since then

        def read(value: Value) -> Held:
            return Held(Kind.SHARED, value.contents) if value.is_constant else values[value]

        def is_mean(value: Value) -> bool:
            return value in waiting or (value in values and values[value].kind is Kind.MEAN)

        def run_once(op: Op) -> None:
            kind = Kind.MEAN if op.outputs and op.outputs[0] in schedule.varying else Kind.SHARED
            xs = [self.convert(read(value), Kind.MEAN) for value in op.inputs]
            if newest and op.name == GATHER:  # or the compiler may gather every layer at the start
                xs = jax.lax.optimization_barrier((xs, newest))[0]
            values.update((value, Held(kind, x)) for value, x in zip(op.outputs, op.apply(*xs), strict=True))
            if op.name == REDUCE:
                reduced.append(values[op.outputs[0]].array)

        def wait_for_reductions(ops: Sequence[Op]) -> None:
            """Hold ``ops`` back, or the compiler may keep every layer's unreduced gradient until the end."""
            inputs = [x for op in ops for x in op.inputs if x in values and values[x].kind is Kind.EACH]
            if reduced and inputs:
                gate = min(inputs, key=lambda value: value.nbytes)
                values[gate] = Held(Kind.EACH, jax.lax.optimization_barrier((values[gate].array, reduced))[0])
                reduced.clear()

        def close(position: int) -> None:
            if stage:
                wait_for_reductions(stage)
                read_later = {value for op in after for value in op.inputs}
                made = [y for op in stage for y in op.outputs if y in read_later or last.get(y, -1) >= position]
                self._stage(stage, made, values, state)
                newest[:] = sorted((values[y].array for y in made if self.kind(y) is Kind.EACH), key=jnp.size)[:1]
            for op in after:
                run_once(op)
            for pending in (stage, after, waiting):
                pending.clear()

        for position, op in enumerate(graph.ops):
            if position in cuts:
                close(position)
            if op in schedule.bound:
                stage.append(op)
            elif schedule.varying.isdisjoint(op.inputs) and not op.has_effects:
                run_once(op)
            elif op in schedule.between_stages:
                close(position)
                wait_for_reductions([op])
                run = self._scan if op.name == "scan" else self._barrier
                values.update(zip(op.outputs, run(op, [read(value) for value in op.inputs]), strict=True))
            elif op in schedule.linear and (op.name == REDUCE or any(map(is_mean, op.inputs))):
                if all(value.is_constant or value in values for value in op.inputs):
                    run_once(op)
                else:
                    after.append(op)
                    waiting.update(op.outputs)
            else:
                stage.append(op)
        close(len(graph.ops))
        return [read(value) for value in outputs]

    def _stage(self, ops: list[Op], made: list[Value], values: dict[Value, Held], state: dict[Value, Any]) -> None:
        """Loop ``ops`` over the micro-batches, and add to ``values`` what is kept of those that they ``made``."""
        own = {value for op in ops for value in op.outputs}
        carried = {old: new for old, new in self._schedule.carried.items() if new in own}
        means = [value for value in made if self.kind(value) is Kind.MEAN]
        stacked = [value for value in made if value not in means] + list(carried)
        part = subgraph(ops, [*means, *stacked, *carried.values()])
        given = [value for value in part.inputs if value not in carried]
        shared, sliced = ([v for v in given if (values[v].kind is Kind.EACH) == each] for each in (False, True))
        part.inputs = [*shared, *sliced, *carried]
        arrays = [values[v].array for v in shared], [values[v].array for v in sliced], [state[v] for v in carried]
        # Accumulators that wait for the stage's inputs are not allocated while an earlier stage runs.
        zero = jax.lax.optimization_barrier((jnp.zeros(()), arrays[1]))[0] if means else 0
        results = sum_over_trips(part, Inputs(*arrays), len(means), self._count, zero=zero)
        for value, total in zip(means, results.summed, strict=True):
            values[value] = Held(Kind.MEAN, (total / self._count).astype(value.dtype))
        values.update((value, Held(Kind.EACH, x)) for value, x in zip(stacked, results.stacked, strict=True))
        state.update(zip(carried, results.state, strict=True))

    def _barrier(self, op: Op, operands: list[Held]) -> list[Held]:
        with op.context():
            arrays = jax.lax.optimization_barrier([held.array for held in operands])
        return [held._replace(array=x) for held, x in zip(operands, arrays, strict=True)]

    def _scan(self, op: Op, operands: list[Held]) -> list[Held]:
        """Put the loop over layers outside the loop over micro-batches."""
        (body,), (constants, carried) = op.bodies, scan_groups(op)
        sliced = constants + carried
        ins = [self.kind(value) for value in body.inputs]
        outs = ins[constants:sliced] + [self.kind(value) for value in op.outputs[carried:]]

        def run(body: Graph, xs: list[Any]) -> list[Any]:
            values = dict(zip(body.inputs, map(Held, ins, xs), strict=True))
            return list(map(self.convert, self.graph(body, values, {}, body.outputs), outs))

        def swapped(xs: list[Any], kinds: list[Kind], start: int) -> list[Any]:
            pairs = zip(xs[start:], kinds[start:], strict=True)
            return xs[:start] + [jnp.swapaxes(x, 0, 1) if kind is Kind.EACH else x for x, kind in pairs]

        results = op.rebuild(swapped(list(map(self.convert, operands, ins)), ins, sliced), run)
        return list(map(Held, outs, swapped(results, outs, carried)))
