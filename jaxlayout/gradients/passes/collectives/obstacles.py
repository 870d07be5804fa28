"""Warning of the gradients whose reduction could not be deferred, and of the line that prevents it."""

import math
from collections.abc import Container

from jaxlayout.errors import listing, warn
from jaxlayout.gradients.passes.collectives.deferral import Deferral
from jaxlayout.gradients.passes.collectives.gathers import is_entered
from jaxlayout.gradients.passes.collectives.reductions import Reductions
from jaxlayout.graph.analysis.live import upstream
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.walk import propagate
from jaxlayout.layout import specs


def warn_of_obstacles(graph: Graph, reductions: Reductions, microbatches: int) -> None:
    names: dict[str, dict[str, None]] = {}
    for deferral in reductions.deferrals:
        causes = _obstacles(deferral, reductions.lookups)
        for target, value in zip(reductions.targets, graph.outputs, strict=False):
            # With one micro-batch, the only loss is that the compiler may all-reduce where it could reduce-scatter.
            is_scattered = deferral.axis in specs.used_axes(target.final) and value.nbytes >= specs.MIN_BYTES
            if value in causes and value.shape and value.nbytes and (microbatches > 1 or is_scattered):
                names.setdefault(f"{causes[value].name} at {causes[value].source}", {})[target.name] = None
    fate = "reduced in every micro-batch" if microbatches > 1 else "left to the compiler"
    for line, targets in names.items():
        warn(
            f"The gradient of {listing(list(targets))} is {fate}, because of {line}. The result is exact, but may take "
            "several times the traffic. Keep the batch the major part of its dimension, name every data axis in the "
            "constraints on activations, use the parameter outside any shard_map that cannot be read, and move "
            "nonlinear work on its gradient, or on a float16 or float8 copy of it, into the optimizer."
        )


def _obstacles(deferral: Deferral, lookups: Container[Op]) -> dict[Value, Op]:
    """For each value that takes an avoidable reduction across devices on every run, the op that causes it.

    That op is either the first nonlinear reader of a sum over the batch, or hides the batch dimension. A sum that
    flows back into the batch, as batch statistics do, is part of the model and no obstacle.
    """
    split = deferral.split
    feeds_batch = upstream(deferral.graph, split)
    causes: dict[Value, Op] = {}

    def is_obstacle(op: Op, value: Value) -> bool:
        if value not in feeds_batch:
            return True
        # A result as large as an operand is no statistic of the batch, but the batch in disguise.
        smallest = min(math.prod(x.shape) for x in op.inputs if x in split)
        return deferral.contracted(op) is None and math.prod(value.shape) >= smallest

    def needs_the_sum(op: Op, cause: Op) -> bool:
        blocked = [x for i, x in enumerate(op.inputs) if all(i not in group for group in deferral.passes_terms(op))]
        return deferral.contracted(cause) is not None and any(causes.get(x) is cause for x in blocked)

    def on_op(op: Op) -> None:
        reads_batch = not split.isdisjoint(op.inputs)
        inherited = next((causes[value] for value in op.inputs if value in causes), None)
        sums = reads_batch and deferral.contracted(op) is not None
        for value in op.outputs:
            if value in split or (sums and (op in deferral.terms or op in lookups or value in feeds_batch)):
                continue
            if reads_batch and is_obstacle(op, value):
                causes[value] = inherited or op
            elif inherited is not None:
                causes[value] = op if needs_the_sum(op, inherited) else inherited

    def on_link(link: Link) -> bool:
        new = link.source in causes and link.target not in causes and link.target not in split
        if new:
            causes[link.target] = causes[link.source]
        return new

    propagate(deferral.graph, on_op, on_link, enter=is_entered)
    return causes
