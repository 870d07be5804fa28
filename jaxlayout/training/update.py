"""The optimizer's update, as the estimator sees it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxlayout.costs.estimator.compilers import Compiler
from jaxlayout.costs.estimator.schedule import Schedule
from jaxlayout.costs.estimator.tables import Memory, Share, Time
from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.walk import propagate
from jaxlayout.hardware.chips import Chip


class UpdateCosts(NamedTuple):
    time_spent: dict[str, float]
    flops: float
    temporary_bytes: float


class Update:
    """``graph`` takes gradients, state and parameters, and gives the updates and then the next state.

    Each value is taken to be split as the input that it comes from is. So the kinds are the inputs' numbers, and one
    more for what is whole: a value that outgrows its operands, as an outer product does.
    """

    def __init__(self, graph: Graph, compiler: Compiler) -> None:
        self._whole, self._compiler = len(graph.inputs), compiler
        self._kinds = {value: i for i, value in enumerate(graph.inputs)}
        propagate(graph, self._follow, self._follow_link)
        schedule = Schedule(graph, compiler)
        self._time = Time(schedule, self)
        self._trips = np.array([math.prod(op.trips for op in kernel.loops) for kernel in schedule.kernels], float)
        donated = set(schedule.results)  # each takes the place of its parameter, its gradient or its state
        self._memory = Memory([x for x in schedule.buffers if x not in donated], lambda x: self.of_value(x.value))

    def costs(self, shares: Sequence[float], chip: Chip) -> UpdateCosts:
        """``shares`` says what a device has of each input."""
        factors = np.array([*shares, *[1.0] * (self._whole + 1 - len(shares))])
        spent = self._time.spent(chip, self._compiler, factors, self._trips)
        held = self._memory.at_peak(self._memory.sizes(factors))
        return UpdateCosts(spent, self._time.flops(factors, self._trips), float(held.sum()))

    def of_value(self, value: Value) -> Share:
        return Share(self._kinds.get(value, self._whole))

    def of_work(self, op: Op) -> Share:
        return self.of_value(max(op.inputs + op.outputs, key=lambda value: math.prod(value.shape)))

    def _follow(self, op: Op) -> None:
        if known := [value for value in op.inputs if value in self._kinds and value.shape]:
            largest = max(known, key=lambda value: math.prod(value.shape))
            fitting = [value for value in op.outputs if math.prod(value.shape) <= math.prod(largest.shape)]
            self._kinds.update(dict.fromkeys(fitting, self._kinds[largest]))

    def _follow_link(self, link: Link) -> bool:
        is_new = link.source in self._kinds and link.target not in self._kinds
        if is_new:
            self._kinds[link.target] = self._kinds[link.source]
        return is_new
