"""How far a sum can be put off. Linear ops commute with it, so they may work on its terms, which are added later."""

from collections.abc import Callable, Collection, Iterable

from jaxlayout.graph.factors import Groups
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.walk import propagate, spreader


class PendingSums:
    """The values that can stay as terms: one for each device, or one for each piece of the batch.

    Args:
        complete: Values that are needed added up.
        added: For an op that makes terms, the operands that it adds to them. For any other, None.
        linear: The groups of operands that an op can take as terms.
        exits: Links whose source may stay as terms even if their target is needed complete.
    """

    def __init__(
        self,
        graph: Graph,
        complete: Iterable[Value],
        added: Callable[[Op], tuple[int, ...] | None],
        linear: Callable[[Op], Groups],
        enter: Callable[[Op], bool],
        exits: Collection[Link] = (),
    ) -> None:
        self.values: set[Value] = set()
        self.operands: dict[Op, tuple[int, ...]] = {}
        """Each op whose results are terms, with the operands that it takes as terms."""
        self._complete, self._added, self._linear = set(complete), added, linear
        spread = spreader(self._complete, backward=True)
        propagate(graph, self._demand, lambda link: link not in exits and spread(link), backward=True, enter=enter)
        propagate(graph, self._offer, self._carry, enter=enter)

    def _demand(self, op: Op) -> None:
        """Keeping apart the terms of a value that is needed complete anyway would only add work."""
        passed = {i for group in self._linear(op) for i in group} if self._complete.isdisjoint(op.outputs) else set()
        self._complete.update(value for i, value in enumerate(op.inputs) if i not in passed)

    def _offer(self, op: Op) -> None:
        if self._complete.issuperset(op.outputs):
            return
        taken = self._added(op)
        if taken is None and self._complete.isdisjoint(op.outputs):
            taken = next((g for g in self._linear(op) if any(op.inputs[i] in self.values for i in g)), None)
        if taken is not None:
            self.operands[op] = taken
            self.values.update(value for value in op.outputs if value not in self._complete)

    def _carry(self, link: Link) -> bool:
        new = link.source in self.values and link.target not in self.values and link.target not in self._complete
        if new:
            self.values.add(link.target)
        return new
