"""How the compiler is likely to split a graph's values and ops, given some layouts, and the collectives that follow."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from jaxlayout.graph.analysis.constraints import likely_layouts, outside_shard_map, split_factors
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import propagate, walk
from jaxlayout.layout import specs
from jaxlayout.layout.constraints import Constraint
from jaxlayout.layout.specs import Axes


class Exchange(NamedTuple):
    """A collective whose result, on each device, is one of ``pieces`` of ``value``."""

    kind: str
    axes: Axes
    value: Value
    pieces: int
    enclosing: tuple[Op, ...]


class Splits:
    def __init__(self, graph: Graph, known: Mapping[Value, Constraint], live: Container[Value]) -> None:
        self._layouts = likely_layouts(graph, dict(known)) if known else {}
        self._devices: dict[Op, int] = {}
        self._exchanges: dict[tuple[str, Value], Exchange] = {}
        if known:
            self._spread_back(graph)
            for op, enclosing in walk(graph):
                if not op.bodies and any(value in live for value in op.outputs):
                    self._split(op, enclosing)
        self.exchanges = list(self._exchanges.values())

    def pieces(self, value: Value) -> int:
        layout = self._layouts.get(value)
        return 1 if layout is None else specs.devices_on(layout.mesh, layout.axes)

    def block(self, value: Value) -> tuple[int, ...]:
        layout = self._layouts.get(value)
        return value.shape if layout is None else layout.slice_shape(value.shape)

    def devices(self, op: Op) -> int:
        """Among how many the op's work is divided."""
        return self._devices.get(op, 1)

    def _spread_back(self, graph: Graph) -> None:
        """What starts from zeros or from a mask is made in the layout that its reader wants."""
        layouts, given = self._layouts, set(graph.inputs)

        def on_op(op: Op) -> None:
            missing = [i for i, value in enumerate(op.inputs) if value not in layouts and value not in given]
            if missing and not op.bodies and op.outputs and (layout := layouts.get(op.outputs[0])):
                found = rule(op)
                axes = dict(zip(found.outputs[0], layout.dims, strict=True)) | {None: None}
                for i in missing:
                    layouts[op.inputs[i]] = layout._replace(dims=tuple(map(axes.get, found.inputs[i])))

        def on_link(link: Link) -> bool:
            is_new = link.target in layouts and link.source not in layouts and link.source not in given
            if is_new:
                layout = layouts[link.target]
                layouts[link.source] = layout._replace(dims=link.backward(layout.dims, None))
            return is_new

        propagate(graph, on_op, on_link, backward=True, enter=outside_shard_map)

    def _split(self, op: Op, enclosing: tuple[Op, ...]) -> None:
        layouts = [self._layouts.get(value) for value in op.inputs]
        if not any(layouts):
            return
        found, result = rule(op), op.outputs[0]
        mesh, splits = split_factors(found, list(zip(found.inputs, layouts, strict=True)))
        self._devices[op] = specs.devices_on(mesh, specs.used_axes(splits.values()))
        for value, factors, layout in zip(op.inputs, found.inputs, layouts, strict=True):
            pairs = zip(factors, layout.dims, strict=True) if layout else ()
            lost = tuple(axis for factor, axes in pairs if axes and splits.get(factor) != axes for axis in axes)
            if lost and op.name not in ("reshape", "slice", "split", "concatenate", "pad"):  # those move only edges
                pieces = self.pieces(value) // specs.devices_on(mesh, lost)
                self._exchanges["all-gather", value] = Exchange("all-gather", lost, value, pieces, enclosing)
        if op.name in ("add", "add_any") and all(("all-reduce", value) in self._exchanges for value in op.inputs):
            terms = [self._exchanges.pop(("all-reduce", value)) for value in dict.fromkeys(op.inputs)]
            self._exchanges["all-reduce", result] = terms[0]._replace(value=result)  # XLA adds the terms first
        if summed := tuple(
            axis for factor, axes in splits.items() if factor in found.reduction_factors for axis in axes
        ):
            self._exchanges["all-reduce", result] = Exchange(
                "all-reduce", summed, result, self.pieces(result), enclosing
            )
