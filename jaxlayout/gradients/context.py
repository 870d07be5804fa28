"""What every pass knows beside the graph that it is given."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxlayout.graph.jaxpr import Graph, Value
from jaxlayout.layout.specs import AnyMesh, Axes, Dims


class Target(NamedTuple):
    """One result to add up over the micro-batches and the devices."""

    name: str
    accumulator: Dims
    """How its running sum is split."""
    final: Dims
    """How the optimizer wants it split."""
    reduce_dtype: Any


@dataclass(frozen=True)
class Context:
    """A graph takes (weights, batch, keys, state) and gives (targets, aux, state), before and after every pass."""

    mesh: AnyMesh
    weights: tuple[Dims, ...]
    """The layout of each weight, and then of each array of the batch."""
    batch: tuple[Dims, ...]
    row_axes: Axes
    targets: tuple[Target, ...] = ()
    keys: int = 0
    state: int = 0
    microbatches: int = 1
    whole_batch: bool = False
    """Whether the graph was traced on the whole batch. Otherwise it was traced on one micro-batch."""
    weighted: bool = False
    layered: int = 1
    """How many micro-batches go through each layer together."""
    tile: int | None = None
    has_checkpoint: bool = True

    def weights_of(self, graph: Graph) -> dict[Value, Dims]:
        return dict(zip(graph.inputs, self.weights, strict=False))

    def batch_of(self, graph: Graph) -> dict[Value, Dims]:
        return dict(zip(graph.inputs[len(self.weights) :], self.batch, strict=False))
