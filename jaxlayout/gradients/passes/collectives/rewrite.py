"""The gradient's graph, with every collective on the data axes decided.

Activations are pinned to the batch's split, split weights are gathered where they are used, and gradients stay
unreduced until an accumulator needs them reduced. The model axes are left to the compiler.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxlayout.gradients.context import Context
from jaxlayout.gradients.passes.collectives import local, lookups, unreduced
from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.gradients.passes.collectives.gathers import Gather, Gathers, is_entered
from jaxlayout.gradients.passes.collectives.obstacles import warn_of_obstacles
from jaxlayout.gradients.passes.collectives.reductions import Reductions
from jaxlayout.gradients.passes.compiler_faults import crops, holds_fault, padded_and_sliced, steered
from jaxlayout.graph import explicit, nodes
from jaxlayout.graph.jaxpr import LOOP, Graph, Op, Value, retraced, scan_groups, stacked_outputs
from jaxlayout.graph.primitives import group_counts, out_sharding
from jaxlayout.graph.rules import PRODUCTS, entry, rule
from jaxlayout.graph.walk import replay
from jaxlayout.layout import specs
from jaxlayout.layout.specs import Axes
from jaxlayout.optim import collectives

_PINNED = (*PRODUCTS, "gather")
"""Only an op that reads a weight can tempt the compiler to split an activation another way."""


@dataclass
class _Scope:
    """What one evaluation of a body has at hand."""

    gathered: dict[Gather, Any] = field(default_factory=dict)
    recent: list[Any] = field(default_factory=list)
    """The activation that the last gathered weight met."""


def insert_collectives(graph: Graph, context: Context) -> Graph:
    """The targets come out reduced, in their final layouts. Call it where every mesh axis is Auto."""
    rewrite = _Rewrite(graph, context)
    warn_of_obstacles(graph, rewrite.reductions, context.microbatches)

    def run(args: list[Any]) -> list[Any]:
        results, count = rewrite.replay(graph, args), len(context.targets)
        return [*map(rewrite.reductions.finish, range(count), results), *results[count:]]

    return retraced(graph, run)


class _Rewrite:
    """An unreduced value has a leading dimension for each of ``reductions.axes(value)``."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.mesh, self.layered, weights = context.mesh, context.layered, context.weights_of(graph)
        self.activations = Activations(graph, context.batch_of(graph), self.mesh)
        varying = [value for value in graph.inputs if value not in weights]
        self.gathers = Gathers(graph, weights, varying, self.activations, self.layered)
        self.splits = local.Splits(graph, weights, self.activations)
        self.reductions = Reductions(graph, context.targets, self.activations, self.gathers)

    def replay(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        scope = _Scope()
        return replay(graph, args, lambda op, xs: self._run(op, xs, scope))

    def _run(self, op: Op, args: list[Any], scope: _Scope) -> Sequence[Any]:
        with op.context():
            args = [self._operand(op, i, args, scope) for i in range(len(args))]
        if op.name == LOOP:
            return self._run_loop(op, args)
        if is_entered(op) and (self.activations.axes or self._must_enter(op)):
            results = self._run_nested(op, args)
        else:
            results = self._run_plain(op, args)
        if op.name not in _PINNED and not op.bodies:
            return results
        whole = len(results) - len(stacked_outputs(op))  # a stack is pinned where its entries are read
        with op.context():
            return [*map(self._pinned, op.outputs[:whole], results), *results[whole:]]

    def _must_enter(self, op: Op) -> bool:
        return bool(specs.explicit_axes(self.mesh)) or holds_fault(op) or local.holds_kernel(op)

    def _operand(self, op: Op, operand: int, args: Sequence[Any], scope: _Scope) -> Any:
        x, gather = args[operand], self.gathers.at.get((op, operand))
        if op.inputs[operand].is_constant and specs.explicit_axes(self.mesh):
            x = explicit.without_type(x)
        if gather is None:
            return x
        if gather not in scope.gathered:
            if gather.again and scope.recent and self.layered == 1:
                # This hides that the gather was done before, and holds it back until one weight before its turn.
                x = jax.lax.optimization_barrier((x, scope.recent))[0]
            scope.gathered[gather] = nodes.collective(nodes.GATHER, x, jnp.shape(x), lambda x: self._gather(x, gather))
        met = [x for x, value in zip(args, op.inputs, strict=True) if value in self.activations]
        scope.recent = sorted(met, key=jnp.size)[:1] or scope.recent
        return scope.gathered[gather]

    def _gather(self, x: Any, gather: Gather) -> Any:
        if gather.have is None or gather.want is None:
            whole = PartitionSpec()
            return collectives.manually(lambda block: block, self.mesh, whole, whole, x, axes=self.activations.axes)
        return collectives.gather(x, gather.have, gather.want, self.mesh)

    def _pinned(self, value: Value, x: Any) -> Any:
        if value not in self.activations or value in self.activations.constraints:
            return x
        terms = tuple((axis,) for axis in self.reductions.axes(value))
        return specs.pin(x, terms + self.activations.dims(value), self.mesh)

    def _run_plain(self, op: Op, args: list[Any]) -> list[Any]:
        terms, result = self.reductions.terms(op), op.outputs[0] if op.outputs else None
        taken = [tuple(axis for axis, how in terms.items() if i in how.operands) for i in range(len(args))]
        on_blocks = entry(op).local and (terms or self.splits.of(op) is not None)  # which are steered there
        with op.context():
            args = self._convert(op.inputs, args, self._forms(op.inputs), taken)
            args = args if on_blocks else steered(op, args, self.mesh)
            if lookup := self.gathers.lookups.get(op) or self.reductions.lookups.get(op):
                args = lookups.operands(lookup, args, self.mesh)
        if result is None or not terms:
            results = self._run_complete(op, args)
        elif op.name in ("sharding_constraint", "reshard"):
            results = args
        else:
            with op.context():
                layouts = self.mesh, self.reductions.model_dims(result), self.splits.of(op)
                results = unreduced.compute_terms(op, lambda *xs: self._apply(op, xs), args, terms, *layouts)
        with op.context():
            results = results if on_blocks else steered(op, results, self.mesh)
            if lookup:
                results = [lookups.result(op, lookup, results[0], tuple(terms), self.activations)]
            if result is not None and (terms or out_sharding(op) is not None):
                results[0] = self._as_asked(result, results[0], tuple(terms))
            return self._convert(op.outputs, results, [tuple(terms)] * len(results), self._forms(op.outputs))

    def _run_complete(self, op: Op, args: list[Any]) -> list[Any]:
        if local.is_ragged_product(op) and (axes := self.activations.dims(op.inputs[0])[0]):
            with op.context():
                return [local.ragged_product(op, args, axes, self.mesh)]
        split = self._convolution_split(op) if op.name == "conv_general_dilated" else self.splits.of(op)
        if split is not None:
            with op.context():
                return local.on_blocks(op, args, split, self.mesh)
        return self._apply(op, args)

    def _convolution_split(self, op: Op) -> dict[int, Axes] | None:
        """Rows split as the batch is, and channels as the kernel is. None leaves the op to the compiler."""
        found = rule(op)
        axes_needed = 1 if group_counts(op, 1) else 2  # XLA gathers the batch for some convolutions with groups
        is_empty = any(0 in x.shape for x in op.inputs + op.outputs)
        if sum(size > 1 for size in self.mesh.axis_sizes) < axes_needed or is_empty:
            return None
        image = zip(found.inputs[0], self.activations.dims(op.inputs[0]), strict=True)
        if any(axes and factor is None for factor, axes in image):
            return None  # only the compiler exchanges halos
        channels = zip(found.inputs[1], self.gathers.model_dims(op.inputs[1]), strict=True)
        return local.first_offers(op, [*self.activations.factors(op).items(), *channels], self.mesh)

    def _apply(self, op: Op, args: Sequence[Any]) -> list[Any]:
        if crops(op):
            with op.context():
                return [padded_and_sliced(op, *args)]
        if op.name == "while" and self._must_enter(op):
            return op.rebuild(args, self.replay)
        if not specs.explicit_axes(self.mesh):
            return op.apply(*args)
        return list(map(explicit.without_type, explicit.run_untyped(op, args, self.mesh)))

    def _as_asked(self, value: Value, x: Any, terms: Axes) -> Any:
        """Apply the loss's own constraint, if it has one. An axis cannot split both a value and its terms."""
        asked = self.activations.constraints.get(value)
        if asked is None:
            return x
        dims = [None if axes is None else tuple(axis for axis in axes if axis not in terms) for axes in asked]
        return specs.constrain_open(x, [*((axis,) for axis in terms), *dims], self.mesh)

    def _run_loop(self, op: Op, args: list[Any]) -> list[Any]:
        """Rebuild a loop over micro-batches, whose sums may be unreduced."""
        (body,), loop = op.bodies, nodes.loop_of(op)
        forms = self._forms(body.outputs)
        totals = tuple(map(self.reductions.total, loop.outputs(op.outputs).summed, forms))
        with op.context():
            args = self._convert(op.inputs, args, self._forms(op.inputs), self._forms(body.inputs))
            results = nodes.rebuild_loop(op, args, lambda *xs: self.replay(body, xs), totals=totals)
            return self._convert(op.outputs, results, forms, self._forms(op.outputs))

    def _run_nested(self, op: Op, args: list[Any]) -> list[Any]:
        """Rebuild a loop, branch or call, whose inputs and outputs may be unreduced."""
        first = 1 if op.name == "cond" else 0  # a cond's first operand picks the branch
        branches = zip(*(self._forms(body.inputs) for body in op.bodies), strict=True)
        ins, outs = [()] * first + [self._union(forms) for forms in branches], self._forms(op.outputs)
        sliced, stacked = len(ins), len(outs)
        if op.name == "scan":
            constants, stacked = scan_groups(op)
            sliced = constants + stacked
            for i in range(stacked):
                ins[constants + i] = outs[i] = self._union([ins[constants + i], outs[i]])

        def run(body: Graph, xs: list[Any]) -> list[Any]:
            xs = self._convert(body.inputs, xs, ins[first:], self._forms(body.inputs))
            if op.name == "jit":
                xs = list(map(self._as_asked, body.inputs, xs, self._forms(body.inputs)))
            elif op.name == "scan":
                xs = list(map(self._pinned, body.inputs, xs))
            return self._convert(body.outputs, self.replay(body, xs), self._forms(body.outputs), outs)

        with op.context():
            args = self._convert(op.inputs, args, self._forms(op.inputs), ins)
            # A scan's own dimension comes first, before those of the terms.
            args[sliced:] = [jnp.moveaxis(x, len(axes), 0) for x, axes in zip(args[sliced:], ins[sliced:], strict=True)]
        if op.name == "jit":
            with op.context():
                results = list(map(self._as_asked, op.outputs, run(op.bodies[0], args), outs))
        else:
            results = op.rebuild(args, run)
        with op.context():
            pairs = zip(results[stacked:], outs[stacked:], strict=True)
            results[stacked:] = [jnp.moveaxis(x, 0, len(axes)) for x, axes in pairs]
            return self._convert(op.outputs, results, outs, self._forms(op.outputs))

    def _forms(self, values: Sequence[Value]) -> list[Axes]:
        return [self.reductions.axes(value) for value in values]

    def _union(self, forms: Sequence[Axes]) -> Axes:
        return tuple(axis for axis in self.activations.axes if any(axis in form for form in forms))

    def _convert(
        self, values: Sequence[Value], xs: Sequence[Any], have: Sequence[Axes], want: Sequence[Axes]
    ) -> list[Any]:
        """Change the axes over which each value is unreduced."""
        converted = []
        for value, x, old, new in zip(values, xs, have, want, strict=True):
            kept = tuple(axis for axis in old if axis in new)
            if kept != old:
                x = self.reductions.reduce(value, x, old, kept)
            converted.append(unreduced.spread(x, kept, new, self.mesh))
        return converted
