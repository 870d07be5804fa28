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
from jaxlayout.graph.analysis.sums import PendingSums
from jaxlayout.graph.jaxpr import LOOP, Graph, Link, Op, Value
from jaxlayout.graph.nodes import loop_of
from jaxlayout.graph.rules import entry, rule
from jaxlayout.graph.walk import downstream, walk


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
        complete, exits = [*self.split, *(v for i, v in enumerate(graph.outputs) if i not in wanted)], set[Link]()
        for op in (op for op, _ in walk(graph) if op.name == LOOP):
            inputs, links = loop_of(op).inputs(op.bodies[0].inputs), loop_of(op).outputs(op.exits)
            complete += [*inputs.sliced, *inputs.state, *(link.source for link in links.stacked + links.state)]
            exits.update(links.summed)  # what is needed after a loop is reduced after it, once
        exits.update(link for op, _ in walk(graph) if op.name == "scan" for link in op.exits[: len(op.carries)])
        if is_early and exits:
            feeds_batch = upstream(graph, self.split)
            exits = {link for link in exits if link.target in feeds_batch}
        sums = PendingSums(graph, complete, self._added, self.passes_terms, is_entered, exits)
        self.unreduced = sums.values
        self.terms = {op: Terms(self.contracted(op), operands) for op, operands in sums.operands.items()}

    def contracted(self, op: Op) -> int | None:
        """The factor of the op's rule by which it sums over the axis."""
        if self.split.isdisjoint(op.inputs) or not (_linear(op) or entry(op).local):
            return None
        found = rule(op)
        summed = found.reduction_factors if found.combine == "sum" else frozenset()
        if not is_experts_gradient(op):
            summed -= found.indexed
        return next((f for f, axes in self._activations.factors(op).items() if f in summed and self.axis in axes), None)

    @staticmethod
    def passes_terms(op: Op) -> Groups:
        """The groups of operands that an op could take unreduced."""
        has_vmap = op.name != "ragged_dot_general"
        return _linear(op) if has_vmap else ()

    def reduce_early(self, outputs: Collection[Value], needs_reduced: Callable[[Op], list[Value]]) -> None:
        """Reduce ``outputs`` as soon as they are made, and the results that ``needs_reduced`` names before they are."""
        stops = [value for op, _ in walk(self.graph) for value in needs_reduced(op) if value in self.unreduced]
        reduced = downstream(self.graph, stops, lambda op: op in self.terms, is_entered)
        self.terms = {op: terms for op, terms in self.terms.items() if reduced.isdisjoint(op.outputs)}
        self.unreduced -= {*reduced, *outputs}

    def _added(self, op: Op) -> tuple[int, ...] | None:
        """An operand that is added to the sum, such as a scatter's target, must count only once."""
        if (factor := self.contracted(op)) is None:
            return None
        has_factor = [factor in factors for factors in rule(op).inputs]
        return tuple(
            i for group in _linear(op) if any(has_factor[j] for j in group) for i in group if not has_factor[i]
        )


def _linear(op: Op) -> Groups:
    # An op with bodies is either entered or opaque, and a route is planned for layouts that have no terms.
    return () if op.bodies or op.name == "redistribute" else rule(op).linear
