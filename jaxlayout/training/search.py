"""Rank the settings by their estimates, compile the most promising, and let each compile correct the others."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxlayout.costs import stand_ins
from jaxlayout.costs.hlo.timing import ARITHMETIC
from jaxlayout.errors import recorded_warnings
from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.hosts import agreed
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.planner.search import MAX_COMPILES, Progress, Verdict
from jaxlayout.training.settings import Setting
from jaxlayout.training.space import Candidate, Space
from jaxlayout.training.step import TrainingStep
from jaxlayout.units import size

USUAL_COMPILES = 3
"""There are more only while none has fitted."""
FEATURE_PRICE = 0.005
"""The share of the time that each further feature must save."""
_TIME_DOUBT, _MEMORY_DOUBT = 0.25, 0.25
"""By how much a setting that is unlike any compiled one may beat its forecast, arithmetic and arguments aside."""

Verifier = Callable[[Mesh, jax.stages.Lowered, Chip], Verdict]


class Attempt(NamedTuple):
    candidate: Candidate
    step: TrainingStep
    verdict: Verdict
    warnings: list[str]


class Forecast(NamedTuple):
    """A candidate's compiled figures, or its estimates as the compiled ones correct them."""

    candidate: Candidate
    seconds: float
    peak_bytes: float
    doubt: float
    """From 0, for a setting that was compiled, to 1."""

    @property
    def score(self) -> float:
        setting = self.candidate.setting
        features = len(setting.features) + (setting.mesh.model > 1) + math.log2(setting.microbatches) / 8
        return self.seconds * (1 + FEATURE_PRICE * features)

    def fits(self, budget: float, allowance: float = 0) -> bool:
        """With ``allowance``, the temporaries are taken to be larger by that share."""
        temporaries = self.peak_bytes - sum(self.candidate.estimate.resident.values())
        return self.seconds < math.inf and self.peak_bytes + allowance * temporaries <= budget


class Search:
    def __init__(self, space: Space, budget: int | None, verifier: Verifier | None, progress: Progress) -> None:
        self.space, self.budget, self._verifier, self._progress = space, budget or math.inf, verifier, progress
        self.attempts: dict[Setting, Attempt] = {}
        self.clocked: dict[Setting, float] = {}
        """The seconds of the settings that were run."""
        self.candidates: list[Candidate] = []
        self._shapes = space.shapes(len(space.meshes.devices))

    def run(self) -> Forecast | None:
        """The best setting that fits, if there is one."""
        self._explore()
        if self._verifier is None:
            return self._unverified()
        while len(self.attempts) < (USUAL_COMPILES if self._compiled() else MAX_COMPILES):
            best = self._compiled()
            if (chosen := self._challenger(best) if best else self._first_to_fit()) is None:
                break
            self.compile(chosen.candidate)
        return self._compiled()

    def compile(self, candidate: Candidate) -> None:
        """Add a candidate to ``attempts``, or drop it."""
        with self._trying(candidate.setting):
            self._compile(candidate)

    def _unverified(self) -> Forecast | None:
        """The best estimate, with room to spare if any has it. A step with loops of the plan's own making is traced."""
        while True:
            with_room = [forecast for forecast in self.forecasts() if forecast.fits(self.budget, _MEMORY_DOUBT / 2)]
            best = self._best(with_room) or self._fitting()
            if best is None or "microbatches" not in best.candidate.setting.unpinned(self.space.pins):
                return best
            with self._trying(best.candidate.setting), recorded_warnings(), traced_for(self.space.meshes.devices):
                step = TrainingStep(best.candidate, self.space)
                step.jitted.trace(*step.example())
                return best

    @contextlib.contextmanager
    def _trying(self, setting: Setting) -> Iterator[None]:
        """If the setting fails, drop it with all that add to it. Nothing was chosen in one that is wholly pinned."""
        try:
            yield
        except Exception as error:  # the loss is the user's code, and may raise anything
            chosen = setting.unpinned(self.space.pins)
            left = [x for x in self.candidates if not chosen <= x.setting.unpinned(self.space.pins)]
            if not left:
                raise
            self.candidates = left
            self.space.drop(" with ".join(sorted(chosen)), error)

    def forecasts(self) -> list[Forecast]:
        return list(map(self.forecast, self.candidates))

    def _best(self, forecasts: list[Forecast]) -> Forecast | None:
        return min(forecasts, key=lambda forecast: forecast.score, default=None)

    def _fitting(self) -> Forecast | None:
        return self._best([forecast for forecast in self.forecasts() if forecast.fits(self.budget)])

    def _compiled(self) -> Forecast | None:
        forecasts = (self.forecast(attempt.candidate) for attempt in self.attempts.values())
        return self._best([forecast for forecast in forecasts if forecast.fits(self.budget)])

    def _explore(self) -> None:
        """Estimate ever larger model axes, for as long as they might help. Each takes a run of the layout planner."""
        while self._shapes:
            best, size = self._fitting(), self._shapes[0].model
            if best is not None and size > 1:
                spent = best.candidate.estimate.time_spent
                waiting = sum(seconds for cause, seconds in spent.items() if cause.startswith(("collectives", "host")))
                if size > 4 * best.candidate.setting.mesh.model or waiting < 0.02 * sum(spent.values()):
                    return
            found = self.space.candidates(self._shapes.pop(0))
            # A model axis that splits nothing only repeats the work, so it is a last resort.
            if size == 1 or not self.candidates or any(x.placement.splits_model for x in found[:1]):
                self.candidates += found
        if not self.candidates:
            raise self.space.why_none()

    def _first_to_fit(self) -> Forecast | None:
        """After each compile that did not fit, the next keeps more room to spare."""
        self._explore()
        untried = [forecast for forecast in self.forecasts() if forecast.doubt]
        allowance = 0.1 * max(len(self.attempts) - 1, 0)
        if best := self._best([forecast for forecast in untried if forecast.fits(self.budget, allowance)]):
            return best
        hopeful = [forecast for forecast in untried if forecast.fits(self.budget, -2 * _MEMORY_DOUBT * forecast.doubt)]
        return min(hopeful, key=lambda x: x.peak_bytes * (1 - 0.1 * x.doubt), default=None)

    def _challenger(self, best: Forecast) -> Forecast | None:
        """The untried setting with the best hope of beating ``best``. Only an early compile is risked on its memory."""

        def hope(forecast: Forecast) -> float:
            estimate = forecast.candidate.estimate
            uncertain = 1 - estimate.time_spent.get(ARITHMETIC, 0) / estimate.seconds
            return forecast.score * (1 - _TIME_DOUBT * uncertain * forecast.doubt)

        forecasts = self.forecasts()
        fitting = {x.candidate.setting: x for x in forecasts if x.fits(self.budget)}

        def is_needless(forecast: Forecast) -> bool:
            """Offload only adds time. Any other feature waits until the setting without it has had its turn."""
            setting = forecast.candidate.setting
            simpler = [fitting[each] for each in setting.simpler() if each in fitting]
            if setting.offload and setting._replace(offload=False) in fitting:
                return True
            return any(x.doubt and x.score <= 1.01 * forecast.score for x in simpler)

        untried = [x for x in forecasts if x.doubt and x.fits(self.budget, -_MEMORY_DOUBT * x.doubt)]
        untried = [x for x in untried if not is_needless(x)]
        likely = [x for x in untried if x.fits(self.budget) or len(self.attempts) < USUAL_COMPILES - 1]
        chosen = min(likely or untried, key=hope, default=None)
        return chosen if chosen and hope(chosen) < 0.99 * best.score else None

    def forecast(self, candidate: Candidate) -> Forecast:
        setting, _, estimate = candidate
        if attempt := self.attempts.get(setting):
            return Forecast(candidate, attempt.verdict.seconds, attempt.verdict.peak_bytes, 0)
        distances = {other: max(setting.distance(other), 0.05) for other in self.attempts}

        def correction(ratio: Callable[[Attempt], float]) -> float:
            """The compiled figure over the estimate, in the settings that are nearest."""
            found = [(ratio(x), distances[other] ** -3) for other, x in self.attempts.items() if ratio(x) < math.inf]
            return sum(x * weight for x, weight in found) / sum(weight for _, weight in found) if found else 1

        seconds = estimate.seconds * correction(lambda x: x.verdict.seconds / x.candidate.estimate.seconds)
        doubt = min(distances.values(), default=1)
        scale = correction(_temporaries_ratio) ** (1 - doubt / 2)  # an error in memory is more often one setting's own
        peak = sum(estimate.resident.values()) + scale * sum(estimate.temporaries.values())
        return Forecast(candidate, seconds, max(peak, self._floor(candidate)), doubt)

    def _floor(self, candidate: Candidate) -> int:
        """A compiled peak that stayed put while the activations changed, as that of the optimizer's update does."""
        alike = [x for x in self.attempts.values() if _holds_the_same(x.candidate, candidate)]
        for a, b in itertools.combinations(alike, 2):
            low, high = sorted(x.verdict.peak_bytes for x in (a, b))
            expected = abs(a.candidate.estimate.peak_bytes - b.candidate.estimate.peak_bytes)
            if (
                high - low < 0.002 * low
                and expected > 0.02 * low
                and max(a.verdict.seconds, b.verdict.seconds) < math.inf
            ):
                return min(x.verdict.peak_bytes for x in alike)
        return 0

    def _compile(self, candidate: Candidate) -> None:
        assert self._verifier is not None
        space, last = self.space, list(self.attempts.values())[-1:]
        before = "".join(f"; the last needed {size(attempt.verdict.peak_bytes)}" for attempt in last)
        with self._progress.stage(f"compiling {candidate.setting}{before}"), recorded_warnings() as caught:
            step = TrainingStep(candidate, space)
            with traced_for(space.meshes.devices):
                lowered = stand_ins.lower(step.jitted, *step.example())
            verdict = self._verifier(step.mesh, lowered, space.chip)
        peak, seconds = agreed([verdict.peak_bytes, verdict.seconds], space.meshes.devices)
        verdict = verdict._replace(peak_bytes=int(peak), seconds=seconds)
        self.attempts[candidate.setting] = Attempt(candidate, step, verdict, caught)


def _holds_the_same(a: Candidate, b: Candidate) -> bool:
    """Whether the weights, their gradients and the optimizer's state lie the same way in both."""
    kept = [(x.setting.shard_accumulators, x.setting.offload) for x in (a, b)]
    return a.placement is b.placement and kept[0] == kept[1]


def _temporaries_ratio(attempt: Attempt) -> float:
    estimate = attempt.candidate.estimate
    compiled = attempt.verdict.peak_bytes - sum(estimate.resident.values())
    return max(compiled / max(sum(estimate.temporaries.values()), 1), 0.2)
