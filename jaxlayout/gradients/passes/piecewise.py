"""Running the regions of a graph a piece at a time. Micro-batches and tiles are both made here.

The loops are made from the traced graph, by shortening one dimension of each op. The user's Python is not run again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.gradients.passes.pieces import Pieces
from jaxlayout.graph import explicit, primitives, randomness
from jaxlayout.graph.analysis.independence import Independence
from jaxlayout.graph.analysis.linearity import operand_groups
from jaxlayout.graph.analysis.regions import Region, regions
from jaxlayout.graph.analysis.splits import JOINS, SUM, Form, Place
from jaxlayout.graph.jaxpr import Graph, Op, Value
from jaxlayout.graph.nodes import Inputs, Loop, Outputs, trace_trip
from jaxlayout.graph.walk import Values
from jaxlayout.layout import specs

MakeLoop = Callable[[Graph, Inputs, Loop], Outputs]


class Piecewise:
    """Evaluates the graph of ``apart``, with ``make_loop`` for each region.

    ``split_dim`` gives the dimension of a whole value that the pieces' axes split, if there is one.
    With ``repeats_weights``, work on weights alone is done again in each trip, so that none is held cast or gathered.
    """

    def __init__(
        self,
        apart: Independence,
        pieces: Pieces,
        make_loop: MakeLoop,
        split_dim: Callable[[Value], int | None],
        repeats_weights: bool,
        largest: float = math.inf,
    ) -> None:
        self.apart, self.pieces, self._make_loop, self._split_dim = apart, pieces, make_loop, split_dim
        self._repeats_weights, self._largest = repeats_weights, largest

    def run(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        values = Values(zip(graph.inputs, args, strict=True))
        repeated = self._on_weights(graph) if self._repeats_weights else set()
        for step in regions(graph, self.apart, self.pieces.count, self._largest):
            if isinstance(step, Region):
                values.write(step.results, self.run_region(step, values, repeated))
            else:
                values.write(step.outputs, self._run_once(step, values.read(step.inputs)))
        return values.read(graph.outputs)

    def _on_weights(self, graph: Graph) -> set[Op]:
        """The ops that nothing of the batch reaches."""
        reached, found = {value for value in graph.inputs if value in self.apart.places}, set()
        for op in graph.ops:
            is_fixed = not (op.has_effects or self.apart.is_piecewise(op) or op in self.apart.opened)
            if is_fixed and reached.isdisjoint(op.inputs):
                found.add(op)
            else:
                reached.update(op.outputs)
        return found

    def _run_once(self, op: Op, xs: list[Any]) -> list[Any]:
        return through(op, xs, self.run) if op in self.apart.opened else explicit.run(op, xs, self.pieces.mesh)

    def run_region(self, region: Region, values: Values, repeated: set[Op] | frozenset[Op] = frozenset()) -> list[Any]:
        """The region's results, whole."""
        if region.is_light:
            own = Values(values)
            for op in region.ops:
                own.write(op.outputs, explicit.run(op, own.read(op.inputs), self.pieces.mesh))
            return own.read(region.results)
        pieces, form = self.pieces, self.apart.form
        summed = [x for x in region.results if form(x) == SUM and jnp.issubdtype(x.dtype, jnp.inexact)]
        stacked = [x for x in region.results if x not in summed]
        taken, values = self._operands(region, values)
        makers = {value: op for op in repeated for value in op.outputs}

        def trip(number: Any, rows: Any, is_real: Any, *parts: Any) -> list[Any]:
            piece = _Piece(self.apart, pieces, number, rows, is_real)
            made = piece.run(region.ops, {}, dict(zip(taken, parts, strict=True)), values, makers)
            return [made[value] for value in summed + stacked]

        with region.ops[0].context(scoped=False):
            sliced = [
                jnp.arange(pieces.count),
                pieces.split(jnp.arange(pieces.length), Place(0)),
                pieces.split(jnp.ones(pieces.length, bool), Place(0), fill=False),
                *(pieces.split(explicit.without_type(x), place) for (_, place), x in taken.items()),
            ]
            places = None, Place(0), Place(0), *(place for _, place in taken)
            layouts = tuple(pieces.dims(x.ndim - 1, at) if at else () for x, at in zip(sliced, places, strict=True))
            loop = Loop(pieces.count, layouts, state=0, summed=len(summed), places=places)
            results = self._make_loop(trace_trip(trip, sliced), Inputs([], sliced, []), loop)
            whole = {x: total.astype(x.dtype) for x, total in zip(summed, results.summed, strict=True)}
            whole |= {x: self._together(each, form(x)) for x, each in zip(stacked, results.stacked, strict=True)}
        return [whole[value] for value in region.results]

    def _operands(self, region: Region, values: Values) -> tuple[dict[tuple[Value, Place], Any], Values]:
        """The whole values of which each trip takes a piece; and ``values``, gathered where each trip needs all."""
        made, taken, gathered = {y for op in region.ops for y in op.outputs}, {}, Values(values)
        for op in region.ops:
            for value, want in zip(op.inputs, self.apart.wants(op), strict=True):
                if value in made and self.apart.form(value) in (None, want):
                    continue
                if isinstance(want, Place):
                    taken[value, want] = values[value]
                elif self.pieces.devices > 1 and (dim := self._split_dim(value)) is not None:
                    with op.context():
                        x = explicit.without_type(values[value])
                        gathered[value] = specs.constrain_open(x, [*[None] * dim, ()], self.pieces.mesh)
        return taken, gathered

    def _together(self, each: Any, form: Form) -> Any:
        if isinstance(form, Place):
            return self.pieces.join(each, form)
        return each[0] if form is None else getattr(jax.lax, f"reduce_{form}")(each, (0,))


def through(op: Op, xs: list[Any], run: Callable[[Graph, list[Any]], Sequence[Any]]) -> list[Any]:
    """Rebuild an op with ``run`` for its bodies. A custom derivative has been applied, so only its body is left."""
    if op.can_rebuild:
        return op.rebuild(xs, run)
    with op.context():
        return list(run(op.bodies[0], xs))


class _Piece:
    """One trip: its ``number``, the ``rows`` of the whole dimension that it has, and which of them are not padding."""

    def __init__(self, apart: Independence, pieces: Pieces, number: Any, rows: Any, is_real: Any) -> None:
        self._apart, self._pieces, self._number, self._rows, self._is_real = apart, pieces, number, rows, is_real

    def run(
        self,
        ops: Sequence[Op],
        made: dict[Value, Any],
        parts: dict[tuple[Value, Place], Any],
        outer: Values,
        makers: dict[Value, Op],
    ) -> dict[Value, Any]:
        """Add the results of ``ops`` to ``made``. What they do not make is in ``parts``, ``makers`` or ``outer``."""
        zeros: set[Value] = set()

        def read(value: Value, want: Form) -> Any:
            if value in made and self._apart.form(value) in (None, want):
                return self._converted(value, made[value], want)
            if isinstance(want, Place) and (value, want) in parts:
                return parts[value, want]
            if value not in makers:
                return self._converted(value, outer[value], want, is_made=False)
            for op in _ancestors(value, makers, made):
                run(op)
            return made[value] if want == SUM and value in zeros else self._converted(value, made[value], want)

        def run(op: Op) -> None:
            with op.context():
                xs = list(map(read, op.inputs, self._apart.wants(op)))
            made.update(zip(op.outputs, self._apply(op, xs), strict=True))
            if op.name == "broadcast_in_dim" and primitives.is_zero(op.inputs[0]):
                zeros.update(op.outputs)

        for op in ops:
            run(op)
        return made

    def _converted(self, value: Value, x: Any, want: Form, is_made: bool = True) -> Any:
        """``x`` in the form that is wanted. It has that form already, or is whole."""
        if want is None or (is_made and self._apart.form(value) == want):
            return x
        x = explicit.without_type(x)
        if isinstance(want, Place):
            return self._pieces.take(x, want, self._number)
        if jnp.issubdtype(value.dtype, jnp.inexact):
            return x / self._pieces.count
        return jnp.where(self._number == 0, x, jnp.zeros_like(x))

    def _body(self, op: Op, body: Graph, xs: list[Any]) -> list[Any]:
        made = self.run(body.ops, dict(zip(body.inputs, xs, strict=True)), {}, Values(), {})
        pairs = zip(body.outputs, self._apart.wanted_of(op, body), strict=True)
        return [self._converted(value, Values(made)[value], want) for value, want in pairs]

    def _apply(self, op: Op, xs: list[Any]) -> list[Any]:
        mesh, split = self._pieces.mesh, self._apart.splits.get(op)
        if split is None and op.bodies and self._apart.is_piecewise(op):
            return through(op, xs, functools.partial(self._body, op))
        if split is None or op.name in explicit.CONSTRAINTS:
            return explicit.run(op, xs, mesh)
        places = [form if isinstance(form, Place) else None for form in split.outputs]
        shapes = [self._pieces.shape(value.shape, place) for value, place in zip(op.outputs, places, strict=True)]
        xs = list(map(explicit.without_type, xs))
        with op.context():
            if (place := places[0]) and place.dim in primitives.counted_dims(op):
                positions = self._along(self._rows, place, is_position=True)
                if op.name == "random_bits":
                    return [randomness.part_of_draw(op, xs[0], place.dim, positions)]
                return [jax.lax.broadcast_in_dim(positions.astype(op.outputs[0].dtype), shapes[0], (place.dim,))]
            if SUM in split.outputs and self._pieces.is_padded:
                linear = {at for group in operand_groups(op) for at in group}
                xs = [self._masked(x, split.inputs[at]) if at in linear else x for at, x in enumerate(xs)]
        if op.name in JOINS and place and len({x.shape[place.dim] for x in op.inputs + op.outputs if x.shape}) > 1:
            scaled = primitives.borders_scaled(op, place.dim, self._pieces.size, self._pieces.length)
            return op.apply_untyped(*xs, **scaled)
        return explicit.as_asked(op, list(map(explicit.without_type, primitives.resized(op, xs, shapes))), mesh)

    def _along(self, x: Any, place: Place, is_position: bool = False) -> Any:
        """A vector with an entry for each of the piece's rows, laid along a dimension that has them at ``place``."""
        shape = place.major, len(x), place.minor
        x = jax.lax.broadcast_in_dim(x, shape, (1,))
        if is_position:
            major, minor = (jax.lax.broadcasted_iota(x.dtype, shape, d) for d in (0, 2))
            x = (major * self._pieces.length + x) * place.minor + minor
        return x.ravel()

    def _masked(self, x: Any, form: Form) -> Any:
        if not isinstance(form, Place):
            return x
        is_real = jax.lax.broadcast_in_dim(self._along(self._is_real, form), x.shape, (form.dim,))
        return jax.lax.select(is_real, x, jnp.zeros_like(x))


def _ancestors(value: Value, makers: dict[Value, Op], made: dict[Value, Any]) -> list[Op]:
    """The ops among ``makers`` that must yet run to make ``value``, in an order in which they can."""
    order: dict[Op, None] = {}
    stack = [(makers[value], False)]
    while stack:
        op, is_ready = stack.pop()
        if is_ready:
            order[op] = None
        elif op not in order:
            stack += [(op, True), *((makers[x], False) for x in op.inputs if x in makers and x not in made)]
    return list(order)
