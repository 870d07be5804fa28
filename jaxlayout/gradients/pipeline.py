"""What happens to a loss, in order.

``differentiation.py`` traces the loss, puts in the checkpoints that ``remat`` asks for, and has JAX differentiate it.
The result is one graph of the forward and backward passes. Each pass below then takes a graph, and gives one that
computes the same thing. A pass with nothing to do gives back the graph that it got.

``JAXLAYOUT_DUMP_TO=folder`` writes the graph there after each pass that changes it. ``JAXLAYOUT_VERIFY=1``, which the
tests set, checks it.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxlayout.gradients.context import Context
from jaxlayout.gradients.passes.collectives.rewrite import insert_collectives
from jaxlayout.gradients.passes.compiler_faults import delay_recomputation
from jaxlayout.gradients.passes.custom_calls import open_custom_calls
from jaxlayout.gradients.passes.cut import cut_batch
from jaxlayout.gradients.passes.deadlines import set_deadlines
from jaxlayout.gradients.passes.loops import schedule_loops
from jaxlayout.gradients.passes.lowering import lower_collectives
from jaxlayout.gradients.passes.microbatches import repeat_for_microbatches
from jaxlayout.gradients.passes.own_rows import batch_own_rows
from jaxlayout.gradients.passes.per_device import wrap_kernels
from jaxlayout.gradients.passes.scaling import scale_last
from jaxlayout.gradients.passes.shard_maps import dissolve_shard_maps
from jaxlayout.gradients.passes.tiles import tile_large_values
from jaxlayout.graph import printer, verifier
from jaxlayout.graph.jaxpr import Graph

Pass = Callable[[Graph, Context], Graph]

PASSES: tuple[Pass, ...] = (
    open_custom_calls,  # solves and kernels come out of the wrappers that gave their derivatives
    batch_own_rows,  # x[arange(rows), y] becomes a lookup within each row
    dissolve_shard_maps,  # a shard_map becomes ordinary ops, with a leading dimension for its devices
    scale_last,  # a cotangent that only scales the backward pass is applied after it, so that nothing is recomputed
    cut_batch,  # with whole_batch, each region in which rows stay apart becomes a loop over micro-batches
    repeat_for_microbatches,  # without it, the graph is of one micro-batch, and all of it becomes such a loop
    tile_large_values,  # with tile, logits, attention scores and the like are made a piece at a time
    delay_recomputation,  # older CPU compilers would recompute unrolled layers too early
    insert_collectives,  # gather split weights where they are used, and reduce gradients as late as memory allows
    wrap_kernels,  # the kernels of a dissolved shard_map get one of their own again
    schedule_loops,  # loops over micro-batches become scans, in the layered order if that is asked for
    set_deadlines,  # on GPUs, each reduction starts as soon as its gradient is made, and overlaps the next products
    lower_collectives,  # gathers and reductions become shard_maps, and only plain JAX is left
)


def run_passes(graph: Graph, context: Context, passes: Sequence[Pass] = PASSES) -> Graph:
    _inspect(graph, "0-traced")
    for number, transform in enumerate(passes, 1):
        graph, before = transform(graph, context), graph
        if graph is not before:
            _inspect(graph, f"{number}-{transform.__name__}")
    return graph


def _inspect(graph: Graph, name: str) -> None:
    if folder := os.environ.get("JAXLAYOUT_DUMP_TO"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{name}.txt").write_text(printer.text(graph, sources=True) + "\n", "utf-8")
    if os.environ.get("JAXLAYOUT_VERIFY") and (found := verifier.faults(graph)):
        raise AssertionError(f"After {name}: {found[0]}.")
