"""Whether the mean of the micro-batches' losses, which a pinned count gives, may differ from the whole batch's loss.

The answer decides only a warning. Whatever is not plainly a mean over independent rows gets one.
"""

from collections.abc import Iterator

import jax
import numpy as np

from jaxlayout.errors import listing
from jaxlayout.gradients.passes.own_rows import batch_own_rows
from jaxlayout.graph import primitives
from jaxlayout.graph.analysis.arithmetic import is_heavy
from jaxlayout.graph.analysis.independence import Independence
from jaxlayout.graph.analysis.layers import is_float
from jaxlayout.graph.analysis.linearity import operand_groups
from jaxlayout.graph.analysis.live import live_values, phases
from jaxlayout.graph.analysis.rows import described, follow_rows
from jaxlayout.graph.analysis.splits import SUM, Place
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import SEPARATE, downstream, walk
from jaxlayout.training.graphs import Graphs
from jaxlayout.training.job import Job


def difference(job: Job, graphs: Graphs, count: int) -> str:
    """Why the two may differ, or "" if they do not."""
    return next(_differences(job, graphs, count), "")


def _differences(job: Job, graphs: Graphs, count: int) -> Iterator[str]:
    apart, graph = graphs.apart, graphs.plain.graph
    if apart is None or len(set(job.row_counts.values())) > 1:
        yield f"its leaves have different numbers of rows ({listing([f'{x}: {n}' for x, n in job.row_counts.items()])})"
        return
    live = live_values(Graph(graph.inputs, graph.ops, [graph.outputs[0], *graphs.plain.gradients]))
    if not job.form.weighted and any(not live.isdisjoint(x.reader.outputs) for x in apart.meetings()):
        yield listing(graphs.meetings, 3)
    for op in (op for op, _ in walk(graph) if not live.isdisjoint(op.outputs)):
        if op.name.startswith("random_bits"):
            yield f"{op.source} draws other random numbers in each micro-batch"
        elif not (op.bodies or apart.is_piecewise(op) or apart.places.keys().isdisjoint(op.inputs)):
            yield f"{op.source} needs all rows at once"
        elif op.name == "iota" and _place_matters(apart, op):
            yield f"{op.source} treats rows by their place in the batch"
    yield from _not_linear(graph, live)
    if graphs.changed:
        yield f"the loss updates {listing([job.leaves[i].name for i in graphs.changed])} in each micro-batch"
    yield from _with_fewer_rows(job, graphs.forward(), graphs.forward(count), count)


def _with_fewer_rows(job: Job, whole: Graph, part: Graph, count: int) -> Iterator[str]:
    """On a micro-batch the loss must do the same, except that each sum over the rows has a smaller divisor."""
    whole, part = (batch_own_rows(graph) for graph in (whole, part))
    batch = [value for value in whole.inputs[len(job.leaves) :] if value.shape]
    apart = follow_rows(whole, batch)
    live = live_values(Graph(whole.inputs, whole.ops, whole.outputs[: 1 + job.form.weighted]))
    ops, others = ([op for op, _ in walk(graph)] for graph in (whole, part))
    if [_outline(op) for op in ops] != [_outline(op) for op in others]:
        yield "the loss does other work on fewer rows"
        return
    sums: dict[Value, Op] = {}
    places = {op.outputs[0] for op in ops if op.name == "iota" and not is_float(op.outputs[0])}  # judged above
    for op, other in ((a, b) for a, b in zip(ops, others, strict=True) if not live.isdisjoint(a.outputs)):
        if op in apart.splits and SUM in apart.splits[op].outputs and _reads_rows(apart, op):
            sums[op.outputs[0]] = op
        elif op.name in ("broadcast_in_dim", "convert_element_type", "reshape") and op.inputs[0] in sums:
            sums[op.outputs[0]] = sums.pop(op.inputs[0])
        for at, (a, b) in enumerate(zip(op.inputs, other.inputs, strict=True)):
            if op.name == "div" and at == 1 and op.inputs[0] in sums and _is_multiple(a, b, count):
                del sums[op.inputs[0]]
            elif a.is_constant and not _is_multiple(a, b, 1) and op.inputs[0] not in places:
                yield f"{op.source} depends on the number of rows"
    if not job.form.weighted:
        yield from (f"{op.source} adds up the rows, and the result is not their mean" for op in sums.values())
    yield from (described(x) for x in apart.meetings() if not live.isdisjoint(x.reader.outputs))


def _not_linear(gradient: Graph, live: set[Value]) -> Iterator[str]:
    """A micro-batch's cotangents are larger, which a backward rule that clips them would notice."""
    phase = phases(gradient)
    seeds = [
        op.outputs[0] for op in gradient.ops if op.name == "div" and phase[op] == "backward" and not op.outputs[0].shape
    ]
    cotangents = downstream(gradient, seeds)
    for op, _ in walk(gradient):
        moving = {at for at, value in enumerate(op.inputs) if value in cotangents}
        is_plain = moving and not op.bodies and rule(op).known and not is_heavy(op) and not live.isdisjoint(op.outputs)
        if is_plain and op.name not in SEPARATE and not any(moving <= set(group) for group in operand_groups(op)):
            yield f"{op.source} is not linear in the cotangent"


def _place_matters(apart: Independence, iota: Op) -> bool:
    """Whether it numbers the rows for more than a lookup in each row's own, as in ``x[jnp.arange(len(x)), y]``."""

    def passes(op: Op) -> bool:
        return not (op.name.startswith(("gather", "scatter")) and op.inputs[0] in apart.places)

    place = apart.places.get(iota.outputs[0])
    is_count = place is not None and place.dim in primitives.counted_dims(iota)
    return is_count and any(map(is_float, downstream(apart.graph, iota.outputs, passes)))


def _reads_rows(apart: Independence, op: Op) -> bool:
    return any(isinstance(form, Place) for form in apart.wants(op))


def _outline(op: Op) -> tuple[object, ...]:
    return op.name, *((len(value.shape), value.is_constant) for value in op.inputs + op.outputs)


def _is_multiple(a: Value, b: Value, times: int) -> bool:
    if not (a.is_constant and b.is_constant) or a.shape != b.shape:
        return False
    if a.contents is b.contents or jax.dtypes.issubdtype(a.dtype, jax.dtypes.extended):
        return times == 1
    return np.array_equal(np.asarray(a.contents), np.asarray(b.contents) * times, equal_nan=True)
