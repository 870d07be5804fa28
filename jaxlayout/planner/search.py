"""Solve, compile, and solve again until the compiler agrees that the plan fits."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlayout.display.parts import size
from jaxlayout.errors import LayoutError
from jaxlayout.planner import program
from jaxlayout.planner.problem import Layouts, Problem
from jaxlayout.planner.program import Solution, Terms

MAX_COMPILES = 6
_QUIET_SECONDS = 3.0


class Verdict(NamedTuple):
    """What the compiler made of a plan."""

    peak_bytes: int
    flops: float
    bytes_received: float
    seconds: float
    """Infinite for a program too large to compile."""


@dataclass(frozen=True)
class Attempt:
    solution: Solution
    layouts: Layouts
    verdict: Verdict


class Progress:
    """Says what is being done, once planning has taken long enough for anyone to wonder."""

    def __init__(self, enabled: bool) -> None:
        self._enabled, self._start = enabled, time.monotonic()

    @contextlib.contextmanager
    def stage(self, text: str) -> Iterator[None]:
        elapsed = time.monotonic() - self._start
        line = f"jaxlayout.plan [{elapsed:4.0f} s] {text}"
        timer = threading.Timer(max(_QUIET_SECONDS - elapsed, 0), lambda: print(line, file=sys.stderr, flush=True))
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
        self, problem: Problem, verify: Callable[[Layouts], Verdict], time_limit: float, progress: Progress
    ) -> None:
        self.problem, self._verify, self._progress = problem, verify, progress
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
        # Start hopeful: the estimate of temporaries may be too high, and only a compile can tell.
        hopeful = self._peak(fastest, 0.6) <= budget
        scale, spare, margin = 0.6 if hopeful else 1.3, 0.0, 0.004
        while len(self.attempts) < MAX_COMPILES - 1:
            solution = self._within(fastest, budget - spare, scale)
            fitting = self._fitting(budget)
            if solution is None or any(solution.value > 0.99 * other.solution.value for other in fitting):
                break
            count = len(self.attempts)
            verdict = self._try(solution).verdict
            peak = verdict.peak_bytes
            if verdict.seconds == np.inf:  # the budget may be more than the compiler allows
                budget = min(budget, peak - 1)
            if peak <= budget and solution.value < 1.01 * fastest.value:
                break
            resident, temporaries = self._peak(solution, 0), self._peak(solution, 1) - self._peak(solution, 0)
            scale = float(np.clip((peak - resident) / max(temporaries, 1), 0.25, 4))
            margin *= 3 if peak > budget else 1
            spare = peak - self._peak(solution, scale) + margin * budget
            if len(self.attempts) == count and margin > 0.5:
                break
        if not self._fitting(budget):
            for solution in self._smallest(fastest):
                if self._try(solution).verdict.peak_bytes <= budget:
                    break

    def _try(self, solution: Solution) -> Attempt:
        for attempt in self.attempts:
            if attempt.solution.choice == solution.choice:
                return attempt
        layouts = self.problem.layouts(solution.choice)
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
        parts = [part for part in np.array_split(np.arange(len(held)), 4) if len(part)]
        peaks = [int(part[held[part].argmax()]) for part in parts]
        new = [moment for moment in peaks if held[moment] > limit * 1.001 and moment not in self._moments]
        self._moments += new
        return bool(new)

    def _within(self, fastest: Solution, limit: float, scale: float) -> Solution | None:
        if self._peak(fastest, scale) <= limit:
            return fastest
        self._watch(fastest, limit, scale)
        while limit > 0:
            loads = [self.problem.memory.at(moment, scale) for moment in self._moments]
            solution = self._solve(f"choosing layouts that hold {size(limit)}", self.problem.cost, loads, limit)
            if solution is None or not self._watch(solution, limit, scale):
                return solution
        return None

    def _smallest(self, fastest: Solution) -> Iterator[Solution]:
        """The plans that hold least: the fastest of those near the least, and of those at it."""
        allowed = Terms({key: np.where(np.isfinite(table), 0, np.inf) for key, table in self.problem.cost.items()})
        self._moments, solution = [], fastest
        limit = 0.0
        while self._watch(solution, limit, 1):
            loads = [self.problem.memory.at(moment, 1) for moment in self._moments]
            solution = self._solve("looking for the smallest plan", allowed, loads, None) or solution
            limit = solution.value
        for slack in (1.15, 1.01):
            yield self._within(fastest, slack * self._peak(solution, 1), 1) or solution

    def _solve(self, text: str, cost: Terms, loads: list[Terms], limit: float | None) -> Solution | None:
        """One solve. It gets only a part of the time that is left, since more may follow."""
        start, left = time.monotonic(), self._time_limit - self._spent
        try:
            with self._progress.stage(f"{text} ({left:.0f} s of solving left)"):
                return program.solve(self.problem.counts, cost, loads, limit, left, patience=left / 6)
        finally:
            self._spent += time.monotonic() - start
