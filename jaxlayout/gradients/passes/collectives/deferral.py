"""Deferring a gradient's reduction over one data axis.

Every parameter's gradient ends in a sum over the batch, followed by linear steps: transposes, casts, the addition of
a tied weight's other use. A sum over the batch equals the sum of N sums, one over each device's rows, and linear
steps commute with that outer sum. So JAX's own gradient program is rewritten to leave the value unreduced: it keeps
the N terms apart, on a new leading dimension split over the axis, where they cost no extra memory. They are added once
per step, or as soon as they are finished if the axis splits the accumulator.

Both identities hold for any dimension of any program. Finding the batch affects the traffic, never the value, and
custom derivatives need no care, because they have been applied by the time the gradient is traced.

This file finds the unreduced values. ``rewrite.py`` computes them.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from jaxlayout.gradients.passes.collectives.activations import Activations
from jaxlayout.gradients.passes.collectives.gathers import is_entered
from jaxlayout.gradients.passes.collectives.local import is_experts_gradient
from jaxlayout.graph.analysis.linearity import Groups
from jaxlayout.graph.analysis.live import upstream
from jaxlayout.graph.jaxpr import LOOP, Graph, Link, Op, Value
from jaxlayout.graph.nodes import loop_of
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import downstream, propagate, spreader, walk


class Terms(NamedTuple):
    """How one op makes an unreduced result."""

    factor: int | None
    """The factor of its rule that it sums over, one device's part at a time. None if it only passes terms on."""
    operands: tuple[int, ...]
    """The operands that it takes unreduced."""


class Deferral:
    """The values of ``graph`` that stay unreduced over ``axis`` on their way to the ``wanted`` outputs.

    ``is_early`` says that the axis splits accumulators, so that whole gradients must not pile up in a loop.
    """

    def __init__(
        self, graph: Graph, activations: Activations, axis: str, wanted: Collection[int], is_early: bool
    ) -> None:
        self.graph, self.axis, self._activations = graph, axis, activations
        self.split = activations.split_by(axis)
        """The activations that the axis splits."""
        self._complete = self._find_complete([v for i, v in enumerate(graph.outputs) if i not in wanted], is_early)
        self.unreduced: set[Value] = set()
        self.terms: dict[Op, Terms] = {}
        propagate(graph, self._plan, self._carry, enter=is_entered)

    def contracted(self, op: Op) -> int | None:
        """The factor of the op's rule by which it sums over the axis."""
        if self.split.isdisjoint(op.inputs) or not _linear(op):
            return None
        found = rule(op)
        summed = found.reduction_factors if found.combine == "sum" else frozenset()
        if not is_experts_gradient(op):
            summed -= found.indexed
        return next((f for f, axes in self._activations.factors(op).items() if f in summed and self.axis in axes), None)

    @staticmethod
    def passes_terms(op: Op) -> set[int]:
        """The operands that an op could take unreduced."""
        has_vmap = op.name != "ragged_dot_general"
        return {i for group in _linear(op) for i in group} if has_vmap else set()

    def reduce_early(self, outputs: Collection[Value], needs_reduced: Callable[[Op], list[Value]]) -> None:
        """Reduce ``outputs`` as soon as they are made, and the results that ``needs_reduced`` names before they are."""
        stops = [value for op, _ in walk(self.graph) for value in needs_reduced(op) if value in self.unreduced]
        reduced = downstream(self.graph, stops, lambda op: op in self.terms, is_entered)
        self.terms = {op: terms for op, terms in self.terms.items() if reduced.isdisjoint(op.outputs)}
        self.unreduced -= {*reduced, *outputs}

    def _find_complete(self, outputs: list[Value], is_early: bool) -> set[Value]:
        """The values that something needs reduced. Keeping their terms apart as well would only add traffic."""
        complete, sums = {*outputs, *self.split}, set[Link]()
        for op in (op for op, _ in walk(self.graph) if op.name == LOOP):
            exits = loop_of(op).outputs(op.exits)
            sums.update(exits.summed)
            complete.update(link.source for link in exits.stacked + exits.state)
            inputs = loop_of(op).inputs(op.bodies[0].inputs)
            complete.update(inputs.sliced + inputs.state)
        if is_early and sums:
            feeds_batch = upstream(self.graph, self.split)
            sums = {link for link in sums if link.target in feeds_batch}
        spread = spreader(complete, backward=True)

        def on_link(link: Link) -> bool:
            """A sum over micro-batches is reduced once, after its loop."""
            return link not in sums and spread(link)

        def on_op(op: Op) -> None:
            linear = self.passes_terms(op) if complete.isdisjoint(op.outputs) else set()
            complete.update(value for i, value in enumerate(op.inputs) if i not in linear)

        propagate(self.graph, on_op, on_link, backward=True, enter=is_entered)
        return complete

    def _plan(self, op: Op) -> None:
        if not self._complete.isdisjoint(op.outputs):
            return
        factor, groups = self.contracted(op), _linear(op)
        if factor is not None:
            # An operand that is added to the sum, such as a scatter's target, must count only once.
            has_factor = [factor in factors for factors in rule(op).inputs]
            added = [i for group in groups if any(has_factor[j] for j in group) for i in group if not has_factor[i]]
            self.terms[op] = Terms(factor, tuple(added))
        elif group := next((g for g in groups if any(op.inputs[i] in self.unreduced for i in g)), None):
            self.terms[op] = Terms(None, group)
        if op in self.terms:
            self.unreduced.update(op.outputs)

    def _carry(self, link: Link) -> bool:
        new = link.source in self.unreduced and link.target not in self.unreduced and link.target not in self._complete
        if new:
            self.unreduced.add(link.target)
        return new


def _linear(op: Op) -> Groups:
    # An op with bodies is either entered or opaque, and a route is planned for layouts that have no terms.
    return () if op.bodies or op.name == "redistribute" else rule(op).linear
