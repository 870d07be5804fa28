"""How much of each value of a forward pass one device holds."""

from collections.abc import Mapping, Sequence

from jaxlayout.graph.analysis.constraints import likely_layouts, split_factors
from jaxlayout.graph.analysis.layers import is_float
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import downstream
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint


class Shares:
    """A device holds ``share`` of each activation, and less where ``layouts`` split weights on model axes."""

    def __init__(
        self,
        graph: Graph,
        weights: Sequence[Value],
        share: float = 1,
        layouts: Mapping[Value, Constraint] | None = None,
    ) -> None:
        self.graph, self.weights, self._share, self._given = graph, weights, share, dict(layouts or {})
        self.activations = downstream(graph, set(graph.inputs).difference(weights))
        self.of_weights = downstream(graph, weights)
        reached = downstream(graph, filter(is_float, weights), _has_derivative)
        self.differentiated = set(filter(is_float, reached))
        split = {value: layout for value, layout in self._given.items() if layout.axes}
        self._layouts = likely_layouts(graph, split) if split else {}
        self._axes = {axis for layout in split.values() for axis in layout.axes}
        self._shares: dict[Value, float] = {}
        self._note(graph, share)

    def of(self, graph: Graph) -> "Shares":
        """The same for a rewrite of the graph, which has the same inputs."""
        if graph is self.graph:
            return self
        new = dict(zip(self.graph.inputs, graph.inputs, strict=True))
        return Shares(graph, [new[x] for x in self.weights], self._share, {new[x]: y for x, y in self._given.items()})

    def share(self, value: Value) -> float:
        return self._shares.get(value, 1.0) / self._pieces(value)

    def nbytes(self, value: Value) -> float:
        return value.nbytes * self.share(value)

    def summed_over(self, op: Op) -> int:
        """How many devices on the model axes each compute a term of the op's result, which a collective then adds."""
        layouts = [self._layouts.get(value) for value in op.inputs]
        if op.bodies or not any(layouts):
            return 1
        mesh, splits = split_factors(rule(op), list(zip(rule(op).inputs, layouts, strict=True)))
        axes = specs.used_axes(splits.get(factor, ()) for factor in rule(op).reduction_factors)
        return specs.devices_on(mesh, axes & self._axes)

    def _pieces(self, value: Value) -> int:
        layout = self._layouts.get(value)
        return 1 if layout is None else specs.devices_on(layout.mesh, self._axes.intersection(layout.axes))

    def _note(self, graph: Graph, share: float) -> None:
        self._shares |= {value: share for value in graph.inputs if value in self.activations}
        for op in graph.ops:
            self._shares |= {value: share for value in op.outputs if value in self.activations}
            inside = share
            if op.name == "shard_map":  # whose values are blocks already
                links = [link for link in op.entries if link.source in self.activations and link.target.nbytes]
                largest = max(links, key=lambda link: link.source.nbytes, default=None)
                inside = self.nbytes(largest.source) / largest.target.nbytes if largest else share
            for body in op.bodies:
                self._note(body, inside)


def _has_derivative(op: Op) -> bool:
    return op.name != "stop_gradient" and any(map(is_float, op.outputs))
