"""Cutting a graph that was traced on the whole batch into micro-batches, without changing what it computes."""

import math
from collections.abc import Sequence

from jaxlayout.errors import warn
from jaxlayout.gradients.context import Context
from jaxlayout.gradients.differentiation import drop_last_casts
from jaxlayout.gradients.passes.pieces import Pieces
from jaxlayout.gradients.passes.piecewise import Piecewise
from jaxlayout.graph.analysis.arithmetic import flops, is_heavy
from jaxlayout.graph.analysis.independence import Independence
from jaxlayout.graph.analysis.rows import follow_rows, row_count
from jaxlayout.graph.jaxpr import Graph, Value, retraced
from jaxlayout.graph.nodes import microbatches
from jaxlayout.graph.subgraphs import pruned
from jaxlayout.graph.walk import downstream, walk
from jaxlayout.layout.specs import AnyMesh, Axes, devices_on


def cut_batch(graph: Graph, context: Context) -> Graph:
    """With ``whole_batch``, each region in which rows stay apart becomes a loop over micro-batches."""
    if not context.whole_batch:
        return graph
    batch = list(context.batch_of(graph))
    pieces = micro_batches(batch, context.microbatches, context.row_axes, context.mesh)
    if pieces is None:
        return graph
    apart, pieces = followed(graph, batch, pieces)
    _warn_if_whole(apart, batch, pieces)
    cut = cut_into(apart, pieces)
    drop_last_casts(cut, range(len(context.targets)))
    return cut


def micro_batches(batch: Sequence[Value], count: int, axes: Axes, mesh: AnyMesh) -> Pieces | None:
    """At most ``count`` micro-batches, none of which is all padding. None if there is nothing to cut or to pad."""
    rows = row_count(batch)
    if rows < 2:
        return None
    share = -(-rows // devices_on(mesh, axes))
    pieces = Pieces(rows, -(-share // -(-share // count)), axes, mesh)
    return pieces if pieces.count > 1 or pieces.is_padded else None


def followed(graph: Graph, batch: Sequence[Value], pieces: Pieces) -> tuple[Independence, Pieces]:
    """Where the rows stay apart, and the pieces to cut them into.

    Some ops take the rows themselves apart: a reshape to groups of rows, or to the (devices, share) of a dissolved
    ``shard_map``, or a split into two halves. They may still leave whole each device's part of a micro-batch, so then
    only the micro-batch's number is followed. The pieces are the same.
    """

    def regroupings(apart: Independence) -> int:
        ops = (op for op, _ in walk(graph) if op.name in ("reshape", "slice", "split") and op not in apart.splits)
        return sum(op.inputs[0] in apart.places for op in ops)

    apart, devices = follow_rows(graph, batch, pieces.is_padded), pieces.devices
    if pieces.length % devices == 0 and (before := regroupings(apart)):
        by_number = follow_rows(graph, batch, pieces.is_padded, devices, 1 if pieces.is_padded else pieces.each)
        if regroupings(by_number) < before:
            return by_number, Pieces(by_number.length, pieces.count, (), pieces.mesh)
    return apart, pieces


def cut_into(apart: Independence, pieces: Pieces) -> Graph:
    dims = {value: place.dim for value, place in apart.places.items()}
    piecewise = Piecewise(apart, pieces, microbatches, dims.get, repeats_weights=True)
    cut = retraced(apart.graph, lambda args: piecewise.run(apart.graph, args))
    return pruned(cut, cut.outputs, keeps_effects=True)


def _warn_if_whole(apart: Independence, batch: list[Value], pieces: Pieces) -> None:
    """Micro-batches bound nothing if much of the arithmetic on the batch needs all rows at once."""
    graph, work = apart.graph, {True: 0.0, False: 0.0}
    with_rows = {value for value in downstream(graph, batch) if value in apart.places}
    for op, enclosing in walk(graph):
        if is_heavy(op) and not with_rows.isdisjoint(x for each in (op, *enclosing) for x in each.inputs):
            work[apart.is_piecewise(op)] += flops(op) * math.prod(each.trips for each in enclosing)
    if work[False] > work[True] / 4:
        whole = [op for op in graph.ops if not apart.is_piecewise(op) and not with_rows.isdisjoint(op.inputs)]
        cause = max(whole, key=flops)
        remedy = "If it treats rows apart, declare that with jaxlayout.kernel."
        if pieces.is_padded and follow_rows(graph, batch, False).is_piecewise(cause):
            remedy = f"That is only because of padding: use a multiple of {pieces.devices * pieces.count} rows."
        warn(
            f"Much of the loss runs on the whole batch at once, because {cause.name} at {cause.source} may mix the "
            f"rows, or has an effect. The result is exact, but micro-batches save little memory. {remedy}"
        )
