"""Which values of a graph matter, and which part of a training step each op belongs to."""

from collections.abc import Callable, Iterable
from typing import Literal

from jaxlayout import compat
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.walk import SEPARATE, downstream, propagate, spreader, walk

Phase = Literal["plain", "forward", "backward", "update"]


def upstream(graph: Graph, sinks: Iterable[Value], passes: Callable[[Op], bool] = lambda op: True) -> set[Value]:
    """The values that ``sinks`` are computed from, through the ops that ``passes`` accepts."""
    reached = set(sinks)

    def on_op(op: Op) -> None:
        if op.name in SEPARATE:
            reached.update(x for x, y in zip(op.inputs, op.outputs, strict=True) if y in reached)
        elif not reached.isdisjoint(op.outputs) and passes(op):
            reached.update(op.inputs)

    propagate(graph, on_op, spreader(reached, backward=True), backward=True)
    return reached


def live_values(graph: Graph, also: Iterable[Value] = ()) -> set[Value]:
    """The values that the results, a side effect or those in ``also`` depend on."""
    ops = [op for op, _ in walk(graph)]
    live = {*graph.outputs, *also, *(x for op in ops if op.has_effects and not op.bodies for x in op.inputs)}
    while True:
        live = upstream(graph, live)
        running = [op for op in ops if op.has_effects or not live.isdisjoint(op.outputs)]
        # No link leads from the value that picks a branch or ends a loop.
        deciding = {op.inputs[0] for op in running if op.name == "cond"}
        deciding |= {op.bodies[0].outputs[0] for op in running if op.name == "while"}
        if deciding <= live:
            return live
        live |= deciding


def phases(graph: Graph) -> dict[Op, Phase]:
    """Each op's part. The update is what works on gradients after differentiation, and what it takes in."""
    found: dict[Op, Phase] = {}
    for op, enclosing in walk(graph):
        scope = "/".join(each.scope for each in (*enclosing, op))
        found[op] = compat.differentiation_pass(scope) or "plain"
    gradients = downstream(graph, [y for op, phase in found.items() if phase == "backward" for y in op.outputs])
    plain = [op for op, phase in found.items() if phase == "plain"]
    sinks = [y for op in plain for y in op.outputs if y in gradients]
    update = upstream(graph, sinks, lambda op: found[op] == "plain")
    return found | {op: "update" for op in plain if not update.isdisjoint(op.outputs)}


def dead_forward_results(phase: dict[Op, Phase], live: set[Value]) -> list[Value]:
    """The results of forward ops that ``grad`` left dead although their derivatives run.

    The last layer of a loss is such an op. Its parameters get gradients, and its layouts cost the same bytes.
    """
    lines: dict[Phase, set[str]] = {"forward": set(), "backward": set()}
    dead = []
    for op, part in phase.items():
        if part in lines and not op.bodies:
            if not live.isdisjoint(op.outputs):
                lines[part].add(op.innermost_line)
            elif part == "forward":
                dead.append(op)
    only_backward = lines["backward"] - lines["forward"]
    return [y for op in dead if op.innermost_line in only_backward for y in op.outputs]
