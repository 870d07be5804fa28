"""Rank the settings by their estimates, and compile the most promising. Each compile corrects those like it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxlayout.costs import stand_ins
from jaxlayout.errors import recorded_warnings
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip
from jaxlayout.hardware.hosts import agreed
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.planner.search import MAX_COMPILES, Progress, Verdict
from jaxlayout.training.settings import MeshShape, Setting
from jaxlayout.training.space import Candidate, Space
from jaxlayout.training.step import TrainingStep
from jaxlayout.units import size

USUAL_COMPILES = 3
"""There are more only while none has fitted."""
FEATURE_PRICE = 0.005
"""The share of the time that each further feature must save."""
DOUBT = 0.1
"""The usual error of an estimate: of the temporaries, and of the time spent waiting for collectives."""
_WORST, _PRICE_OF_ROOM = 1.25, 0.02
"""A plan that is not compiled gives up this share of its time to fit even if its peak is that much larger."""
_MOST_MISSED = 2
"""Temporaries beyond this multiple of the estimate are hidden from it, as in a kernel, and grow with the rows."""
_USUAL_TRACES, _USUAL_OPS = 8, 8_000
"""How many sketches are refined, and how many ops traced for them, before the search makes do with what fits."""

Verifier = Callable[[Mesh, jax.stages.Lowered, Chip], Verdict]


class Attempt(NamedTuple):
    candidate: Candidate
    step: TrainingStep
    verdict: Verdict
    warnings: list[str]


class Forecast(NamedTuple):
    """A candidate's compiled figures, or its estimates as the nearest compiled setting corrects them."""

    candidate: Candidate
    seconds: float
    peak_bytes: float
    is_compiled: bool

    @property
    def score(self) -> float:
        """The time, with a little added for each feature and more micro-batches. A tile counts at least twice."""
        setting = self.candidate.setting
        features: float = len(setting.features) + (setting.mesh.data < setting.mesh.devices)
        features += math.log2(setting.microbatches) / 8 + (1 + 1 / math.log2(setting.tile + 1) if setting.tile else 0)
        return self.seconds * (1 + FEATURE_PRICE * features)

    def fits(self, budget: float, allowance: float = 0) -> bool:
        """With ``allowance``, the temporaries are taken to be larger by that share."""
        temporaries = self.peak_bytes - sum(self.candidate.estimate.resident.values())
        return self.seconds < math.inf and self.peak_bytes + allowance * temporaries <= budget


Ranking = Callable[[Forecast], float]
"""Lower is better, and infinite rules a candidate out."""


class Search:
    def __init__(self, space: Space, verifier: Verifier | None, progress: Progress) -> None:
        self.space, self.budget, self._verifier, self._progress = space, space.budget, verifier, progress
        self.attempts: dict[Setting, Attempt] = {}
        self.clocked: dict[Setting, float] = {}
        """The seconds of the settings that were run."""
        self.candidates: list[Candidate] = []
        self._waiting = [(shape, remat) for shape in space.shapes(len(space.meshes.devices)) for remat in (False, True)]
        self._failed: list[frozenset[str]] = []
        self._traces = 0

    def run(self) -> Forecast | None:
        """The best setting that fits, if there is one."""
        if self._verifier is None:
            return self._unverified()
        while len(self.attempts) < (USUAL_COMPILES if self._winner() else MAX_COMPILES):
            best = self._winner()
            if (chosen := self._challenger(best) if best else self._first_to_fit()) is None:
                break
            self.compile(chosen.candidate)
        return self._winner()

    def forecasts(self) -> list[Forecast]:
        return list(map(self.forecast, self.candidates))

    def forecast(self, candidate: Candidate) -> Forecast:
        setting, _, estimate = candidate
        if attempt := self.attempts.get(setting):
            return Forecast(candidate, attempt.verdict.seconds, attempt.verdict.peak_bytes, True)
        if not self.attempts:
            return Forecast(candidate, estimate.seconds, estimate.peak_bytes, False)
        (nearest, _, known), _, verdict, _ = self.attempts[min(self.attempts, key=setting.distance)]
        slower = verdict.seconds / known.seconds if verdict.seconds < math.inf and known.seconds else 1
        compiled, seen = max(verdict.peak_bytes - sum(known.resident.values()), 0), sum(known.temporaries.values())
        larger = min(compiled / max(seen, 1), _MOST_MISSED)
        unseen = (compiled - larger * seen) * self._rows_held(setting) / self._rows_held(nearest)
        peak = sum(estimate.resident.values()) + larger * sum(estimate.temporaries.values()) + unseen
        return Forecast(candidate, slower * estimate.seconds, peak, False)

    def smallest(self) -> Forecast:
        found = self._best(lambda x: x.peak_bytes * (1 + FEATURE_PRICE * len(x.candidate.setting.features)))
        assert found is not None
        return found

    def compile(self, candidate: Candidate) -> None:
        """Add an attempt, unless the step fails with this setting."""
        assert self._verifier is not None
        space, last = self.space, list(self.attempts.values())[-1:]
        text = f"compiling {candidate.setting}" + "".join(
            f"; the last needed {size(x.verdict.peak_bytes)}" for x in last
        )
        with self._trying(candidate.setting), self._progress.stage(text), recorded_warnings() as caught:
            if space.is_sketch(candidate.setting):
                self.candidates = space.refine(candidate.setting, self.candidates)
                candidate = next(x for x in self.candidates if x.setting == candidate.setting)
            step = TrainingStep(candidate, space)
            with traced_for(space.meshes.devices):
                lowered = stand_ins.lower(step.jitted, *step.example())
            verdict = self._verifier(step.mesh, lowered, space.chip)
            peak, seconds = agreed([verdict.peak_bytes, verdict.seconds], space.meshes.devices)
            verdict = verdict._replace(peak_bytes=int(peak), seconds=seconds)
            self.attempts[candidate.setting] = Attempt(candidate, step, verdict, caught)

    def _rows_held(self, setting: Setting) -> float:
        """A device's share of the rows of one micro-batch."""
        return setting.rows_each(self.space.job.rows) * setting.mesh.data / setting.mesh.devices

    def _unverified(self) -> Forecast | None:
        """The best estimate, with as much room to spare as is cheap. Rarer settings get a trial trace."""
        while best := self._fastest(DOUBT) or self._fastest(0):
            best = self._with_room(best)
            if best.candidate.setting.unpinned(self.space.pins).isdisjoint(("layered", "offload")):
                return best
            with self._trying(best.candidate.setting), recorded_warnings(), traced_for(self.space.meshes.devices):
                step = TrainingStep(best.candidate, self.space)
                step.jitted.trace(*step.example())
                return best
        return None

    def _with_room(self, best: Forecast) -> Forecast:
        def score(x: Forecast) -> float:
            is_cheap = x.score <= (1 + _PRICE_OF_ROOM) * best.score
            return x.score if is_cheap and x.fits(self.budget / _WORST) else math.inf

        return self._best(score) or best

    def _winner(self) -> Forecast | None:
        forecasts = (self.forecast(attempt.candidate) for attempt in self.attempts.values())
        return min((x for x in forecasts if x.fits(self.budget)), key=lambda x: x.score, default=None)

    def _first_to_fit(self) -> Forecast | None:
        """After each compile that did not fit, the next keeps more room. The last hope is the smallest setting."""

        def smallness(x: Forecast) -> float:
            return x.peak_bytes if not x.is_compiled and x.fits(self.budget, -3 * DOUBT) else math.inf

        return self._fastest(DOUBT * len(self.attempts) / 2) or self._best(smallness)

    def _challenger(self, best: Forecast) -> Forecast | None:
        """The untried setting with the best hope of beating ``best``. Only an early compile is risked on its memory."""
        allowance = -DOUBT if len(self.attempts) < USUAL_COMPILES - 1 else 0
        tried = {(setting.mesh, setting.fsdp) for setting in self.attempts}

        def hope(x: Forecast) -> float:
            is_new = x.candidate.setting[:2] not in tried
            score = x.score * (1 - 3 * DOUBT * is_new * _waiting_share(x))
            may_fit = not x.is_compiled and x.fits(self.budget, allowance)
            return score if may_fit and score < 0.99 * best.score else math.inf

        return self._best(hope)

    def _fastest(self, allowance: float) -> Forecast | None:
        """Among those that are not compiled. Further meshes, and remat, are estimated while they might help."""

        def score(x: Forecast) -> float:
            return x.score if not x.is_compiled and x.fits(self.budget, allowance) else math.inf

        def known(x: Forecast) -> float:
            return math.inf if self.space.is_sketch(x.candidate.setting) else score(x)

        for shape, remat in list(self._waiting):
            # Remat is weighed before any sketch is refined, since it often makes that needless.
            if self._might_help(shape, remat, self._best(known if remat else score)):
                self._waiting.remove((shape, remat))
                self._add(shape, remat)
        if not self.candidates:
            raise self.space.why_none()
        return self._best(score)

    def _might_help(self, shape: MeshShape, remat: bool, best: Forecast | None) -> bool:
        """Another mesh can save waiting, padding, and the recomputation that one row's size forces.

        Remat can make room, and spare the activations' traffic.
        """
        if remat and (shape, False) in self._waiting:
            return False
        if shape.data >= 2 * self.space.job.rows and not remat and self.candidates:  # mostly padding
            return False
        if best is None:
            return True
        setting, rows = best.candidate.setting, self.space.job.rows
        plain = [x for x in self.candidates if x.setting.mesh == shape and not x.setting.remat]
        if remat and plain:
            return min(map(self._keeping_nothing, plain)) < 0.98 * best.candidate.estimate.seconds
        is_padded = setting.rows_each(rows) * setting.microbatches * setting.mesh.data > 1.02 * rows
        return (
            is_padded
            or shape.data == setting.mesh.data
            or (setting.remat is True and setting.rows_each(rows) == 1 and 2 * shape.data >= setting.mesh.data)
            or (_waiting_share(best) > 0.02 and 4 * shape.data >= setting.mesh.data)
        )

    def _keeping_nothing(self, candidate: Candidate) -> float:
        """Its time if no activation were written in the forward pass and read in the backward pass."""
        setting, _, estimate = candidate
        moved = 2 * setting.microbatches // setting.layered * estimate.temporaries.get("activations", 0)
        return estimate.seconds - prices.memory_seconds(self.space.chip, moved)

    def _add(self, shape: MeshShape, remat: bool) -> None:
        try:
            found = self.space.candidates(shape, remat)
        except Exception as error:  # the loss is the user's code, and may raise anything
            if not remat or self.space.pins.remat:
                raise
            self._waiting = [each for each in self._waiting if not each[1]]
            return self.space.drop("remat", error)
        # A model axis that splits nothing only repeats the work, so it is a last resort.
        if shape.model == 1 or not self.candidates or any(x.placement.splits_model for x in found[:1]):
            self.candidates += self._without_failed(found)

    def _best(self, ranking: Ranking) -> Forecast | None:
        """Refine the best sketch until the best candidate is none."""
        while True:
            ranked = [(rank, x) for x in self.forecasts() if (rank := ranking(x)) < math.inf]
            known = [pair for pair in ranked if not self.space.is_sketch(pair[1].candidate.setting)]
            _, best = min(
                known if known and self._traces >= min(_USUAL_TRACES, _USUAL_OPS // self.space.size) else ranked,
                key=lambda x: x[0],
                default=(0, None),
            )
            if best is None or not self.space.is_sketch(best.candidate.setting):
                return best
            if self._traces >= 3 * _USUAL_TRACES:
                return None
            self._traces += 1
            with self._trying(best.candidate.setting):
                self.candidates = self.space.refine(best.candidate.setting, self.candidates)

    @contextlib.contextmanager
    def _trying(self, setting: Setting) -> Iterator[None]:
        """If the setting fails, drop it with all that add to it. If that leaves none, its error is raised."""
        try:
            yield
        except Exception as error:  # the loss is the user's code, and may raise anything
            self._failed.append(setting.unpinned(self.space.pins))
            if not (left := self._without_failed(self.candidates)):
                raise
            self.candidates = left
            self.space.drop(" with ".join(sorted(self._failed[-1])), error)

    def _without_failed(self, candidates: list[Candidate]) -> list[Candidate]:
        return [x for x in candidates if not any(each <= x.setting.unpinned(self.space.pins) for each in self._failed)]


def _waiting_share(forecast: Forecast) -> float:
    estimate = forecast.candidate.estimate
    return 1 - estimate.busy_seconds / estimate.seconds if estimate.seconds else 0
