"""Solve, compile, and solve again until the compiler agrees that the plan fits."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console

from jaxlayout.errors import LayoutError
from jaxlayout.hardware.hosts import agreed
from jaxlayout.planner import program
from jaxlayout.planner.problem import POOLING_GRADIENT, Layouts, Problem
from jaxlayout.planner.program import Solution, TableSum
from jaxlayout.units import size

MAX_COMPILES = 8
_ROUNDS = 3
"""Solves that may each limit memory at more moments, before the compiler is asked."""


class Verdict(NamedTuple):
    """What the compiler made of a plan."""

    peak_bytes: int
    flops: float
    bytes_received: float
    seconds: float
    """Infinite for a program too large to compile."""
    time_spent: tuple[tuple[str, float], ...] = ()
    """Those seconds, by what the device is doing or waiting for."""


@dataclass(frozen=True)
class Attempt:
    solution: Solution
    layouts: Layouts
    verdict: Verdict


class Progress:
    """Says what is being done, once planning has taken long enough for anyone to wonder."""

    def __init__(self, enabled: bool, quiet_seconds: float = 3, name: str = "plan") -> None:
        self._name = name
        self._enabled, self._quiet_seconds, self._start = enabled, quiet_seconds, time.monotonic()
        # Standard error in a terminal. A notebook would paint that red, so there rich displays the line instead.
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)

    @contextlib.contextmanager
    def stage(self, text: str) -> Iterator[None]:
        elapsed = time.monotonic() - self._start
        line = f"jaxlayout.{self._name} [{elapsed:4.0f} s] {text}"
        timer = threading.Timer(max(self._quiet_seconds - elapsed, 0), self._console.print, [line])
        if self._enabled:
            timer.start()
        try:
            yield
        finally:
            timer.cancel()
            if self._enabled:
                timer.join()


class Search:
    def __init__(
        self,
        problem: Problem,
        verify: Callable[[Layouts], Verdict],
        time_limit: float,
        progress: Progress,
        devices: Sequence[Any],
    ) -> None:
        self.problem, self._verify, self._progress, self._devices = problem, verify, progress, devices
        self._time_limit, self._spent = time_limit, 0.0
        self._moments: list[int] = []
        """When memory has peaked in some solution. The program limits it only at these."""
        self.attempts: list[Attempt] = []

    def run(self, budget: int | None) -> Attempt:
        try:
            self._search(budget)
        except TimeoutError:
            if not self._fitting(budget):
                raise LayoutError(
                    f"No plan that fits was found in {self._time_limit:g} s of solving. Raise time_limit, pin some "
                    "arguments, or use a mesh with fewer axes."
                ) from None
        if fitting := self._fitting(budget):
            return min(fitting, key=lambda attempt: attempt.verdict.seconds)
        least = min(attempt.verdict.peak_bytes for attempt in self.attempts)
        raise LayoutError(
            f"No plan fits in {size(budget or 0)} per device. The smallest plan needs {size(least)} ({least} bytes).\n"
            "Raise memory, add devices, shrink or accumulate the batch, use jax.checkpoint, or unpin arguments."
        )

    def _fitting(self, budget: int | None) -> list[Attempt]:
        compiled = [attempt for attempt in self.attempts if attempt.verdict.seconds < np.inf]
        return [attempt for attempt in compiled if budget is None or attempt.verdict.peak_bytes <= budget]

    def _search(self, budget: int | None) -> None:
        fastest = self._solve("choosing the fastest layouts", self.problem.cost, [], 1)
        assert fastest is not None  # replicating everything that is not pinned is always possible
        if budget is None:
            self._try(fastest)
            return
        # The estimate of temporaries is rough, so the fastest plan gets the benefit of the doubt. Any other
        # starts with room to spare, which usually costs no time and saves a compile.
        scales = (0.6,) if self._peak(fastest, 0.6) <= budget else (1.3, 1.0, 0.7, 0.5)
        for scale in scales:
            if solution := self._within(fastest, budget, scale):
                break
        margin = 0.004
        for _ in range(MAX_COMPILES - 4):
            if solution is None or any(solution.value > 0.99 * x.solution.value for x in self._fitting(budget)):
                break
            verdict = self._try(solution).verdict
            if verdict.seconds == np.inf:  # the budget may be more than the compiler allows
                budget = min(budget, verdict.peak_bytes - 1)
            if verdict.peak_bytes <= budget and solution.value < 1.01 * fastest.value:
                break
            margin *= 3 if verdict.peak_bytes > budget else 1
            resident, temporaries = self._peak(solution, 0), self._peak(solution, 1) - self._peak(solution, 0)
            scale = float(np.clip((verdict.peak_bytes - resident) / max(temporaries, 1), 0.25, 4))
            unexplained = verdict.peak_bytes - self._peak(solution, scale)
            solution = self._within(fastest, (1 - margin) * budget - unexplained, scale)
        if not self._fitting(budget):
            self._shrink(fastest, budget)

    def _shrink(self, fastest: Solution, budget: int) -> None:
        """Try the smallest plans, and last the least of those in its traced order, which may overlap less."""
        tried = []
        for solution in self._smallest(fastest):
            tried.append(self._try(solution))
            if tried[-1].verdict.peak_bytes <= budget:
                return
        if any(task.name == POOLING_GRADIENT for task in self.problem.tasks.order):
            self._try(min(tried, key=lambda attempt: attempt.verdict.peak_bytes).solution, in_order=True)

    def _try(self, solution: Solution, in_order: bool = False) -> Attempt:
        for attempt in self.attempts:
            if (attempt.solution.choice, attempt.layouts.in_order) == (solution.choice, in_order):
                return attempt
        layouts = self.problem.layouts(solution.choice)._replace(in_order=in_order)
        before = f"; the last needed {size(self.attempts[-1].verdict.peak_bytes)}" if self.attempts else ""
        with self._progress.stage(
            f"compiling plan {len(self.attempts) + 1}, within {solution.gap:.1%} of best{before}"
        ):
            self.attempts.append(Attempt(solution, layouts, self._verify(layouts)))
        return self.attempts[-1]

    def _peak(self, solution: Solution, scale: float) -> float:
        memory = self.problem.memory
        return memory.resident.at(solution.choice) + scale * memory.temporaries(solution.choice).max()

    def _watch(self, solution: Solution, limit: float, scale: float) -> bool:
        """Add the moments at which a solution is furthest over the limit, and say whether there were any."""
        memory = self.problem.memory
        held = memory.resident.at(solution.choice) + scale * memory.temporaries(solution.choice)[:-1]
        parts = [part for part in np.array_split(np.arange(len(held)), 6) if len(part)]
        peaks = [int(part[held[part].argmax()]) for part in parts]
        new = [moment for moment in peaks if held[moment] > limit and moment not in self._moments]
        self._moments += new
        return bool(new)

    def _within(self, fastest: Solution, limit: float, scale: float) -> Solution | None:
        if self._peak(fastest, scale) <= max(limit, 0):
            return fastest
        self._watch(fastest, limit, scale)
        if limit <= 0:
            return None
        solution = None
        for _ in range(_ROUNDS):
            loads = [self.problem.memory.at(moment, scale) for moment in self._moments]
            solution = self._solve(f"choosing layouts that hold {size(limit)}", self.problem.cost, loads, limit)
            if solution is None or not self._watch(solution, limit, scale):
                break
        return solution

    def _smallest(self, fastest: Solution) -> Iterator[Solution]:
        """The fastest plan with the smallest arguments, then plans near the least estimate. No budget affects them."""
        cost, memory = self.problem.cost, self.problem.memory
        least = sum(table.min() for table in memory.resident.values())
        yield self._solve("splitting every argument", cost, [memory.resident], 1.02 * least + 1) or fastest
        allowed = TableSum({key: np.where(np.isfinite(table), 0, np.inf) for key, table in cost.items()})
        self._moments, solution, limit = [], fastest, 0.0
        for _ in range(_ROUNDS):
            if self._watch(solution, limit, 1):
                loads = [memory.at(moment, 1) for moment in self._moments]
                solution = self._solve("looking for the smallest plan", allowed, loads, None) or solution
                limit = 1.03 * solution.value
        for slack in (1.2, 1.03):
            yield self._within(fastest, slack * limit, 1) or solution._replace(value=cost.at(solution.choice), bound=0)

    def _solve(self, text: str, cost: TableSum, loads: list[TableSum], limit: float | None) -> Solution | None:
        """One solve. It gets only a part of the time that is left, since more may follow.

        What it finds in that time depends on the machine, so every process takes the first one's outcome.
        """
        start, left = time.monotonic(), self._time_limit - self._spent
        counts, found, is_late = self.problem.counts, None, False
        try:
            with self._progress.stage(f"{text} ({left:.0f} s of solving left)"):
                found = program.solve(counts, cost, loads, limit, left, patience=left / 6)
        except TimeoutError:
            is_late = True
        self._spent += time.monotonic() - start
        own = found or Solution([0] * len(counts), 0, 0)
        late, exists, value, bound, *choice = agreed([is_late, bool(found), *own[1:], *own.choice], self._devices)
        if late:
            raise TimeoutError
        return Solution([*map(int, choice)], value, bound) if exists else None
