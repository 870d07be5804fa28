"""``measure=True``: running the finalists on the devices that are present, and choosing by the clock.

They run on zeros, one at a time, so the user's arrays are never touched. Every process runs the same steps, and each
time is that of the slowest process.
"""

import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxlayout.errors import LayoutError, brief, recorded_warnings
from jaxlayout.hardware.hosts import slowest
from jaxlayout.hardware.tracing import is_compile_only
from jaxlayout.layout.memory_kinds import is_on_host
from jaxlayout.optim.shardings import on_device
from jaxlayout.planner.search import Progress
from jaxlayout.training.search import DOUBT, Forecast, Search
from jaxlayout.training.step import TrainingStep

FINALISTS = 6
_SLOWEST = 2
"""A setting that is forecast to take this many times as long as the best is not worth a compile."""
_UNLIKE = 0.2
"""The least ``Setting.distance`` between a further finalist and the others."""
_ROUNDS, _STEPS = 5, 3
_IN_CONTENTION = 1.25
"""A finalist that has taken over this many times as long as the fastest sits out the later rounds."""
_SHORT_SECONDS = 0.25
"""A step this short runs in every round: it costs little, and other work on the host can slow it severalfold."""


def require_measurable(measure: Any, verify: bool, devices: Sequence[Any]) -> None:
    if not isinstance(measure, bool):
        raise LayoutError(f"measure must be True or False, not {brief(measure)}.")
    if measure and not verify:
        raise LayoutError("measure=True runs compiled steps, and verify=False compiles none. Leave one of them out.")
    if measure and is_compile_only(devices[0]):
        raise LayoutError(
            f"measure=True runs the step, but the {devices[0].device_kind} devices are not here. Leave out topology on "
            "the real ones, or leave out measure."
        )


def by_the_clock(search: Search, progress: Progress) -> Forecast:
    """The fastest finalist. ``search.clocked`` gets the seconds of each, which are infinite for one that failed."""
    finalists, clocked, failures = _finalists(search), search.clocked, []
    running = [forecast.candidate.setting for forecast in finalists]
    for _ in range(_ROUNDS):  # in turns, so that all meet the same noise
        for setting in running:
            with progress.stage(f"timing {setting}"), recorded_warnings():
                seconds, failure = _timed(search.attempts[setting].step)
            clocked[setting] = math.inf if failure else min(seconds, clocked.get(setting, math.inf))
            if failure:
                failures.append(failure)
        fastest = min(clocked.values())
        if fastest == math.inf:
            raise LayoutError(
                f"Every step that was tried failed to run: {failures[0]}\nIf memory ran out, free the arrays that the "
                "devices hold, or pass a smaller memory=."
            )
        limit = max(_IN_CONTENTION * fastest, _SHORT_SECONDS)
        running = [setting for setting in running if clocked[setting] <= limit]
    return min(finalists, key=lambda forecast: clocked[forecast.candidate.setting])


def _finalists(search: Search) -> list[Forecast]:
    """The compiled settings that fit, and then the most promising of those that are unlike them."""

    def promise(x: Forecast) -> float:
        """The model errs alike for settings of one mesh, and more so if their weights lie alike. So each further one
        of those counts as slower."""
        own = x.candidate.setting
        alike = sum(1 + (tried.fsdp == own.fsdp) for tried in search.attempts if tried.mesh == own.mesh)
        return x.score * (1 + DOUBT * alike)

    while True:
        fitting = sorted((x for x in search.forecasts() if x.fits(search.budget)), key=lambda x: x.score)
        compiled = [x for x in fitting if x.candidate.setting in search.attempts]
        others = [
            x
            for x in fitting
            if x.score <= _SLOWEST * compiled[0].score
            and all(x.candidate.setting.distance(setting) >= _UNLIKE for setting in search.attempts)
        ]
        if not others or len(compiled) >= FINALISTS or len(search.attempts) >= 2 * FINALISTS:
            return compiled
        search.compile(min(others, key=promise).candidate)


def _timed(step: TrainingStep) -> tuple[float, str]:
    """The seconds of one step, or why it failed here or in another process."""
    devices, seconds, failure = list(step.mesh.devices.flat), math.inf, ""
    try:
        arguments = jax.block_until_ready(jax.tree.map(_zeros, step.example()))
    except jax.errors.JaxRuntimeError as error:
        failure = str(error)
    # A process that could not make its arrays would leave the others waiting in a collective.
    if not slowest([bool(failure)], devices)[0]:
        try:
            seconds = _best_step(step, *arguments)
        except jax.errors.JaxRuntimeError as error:
            failure = str(error)
    (seconds,) = slowest([seconds], devices)
    return seconds, "" if seconds < math.inf else failure.partition("\n")[0][:300] or "it failed in another process"


def _best_step(step: TrainingStep, params: Any, state: Any, *others: Any) -> float:
    times = []
    for _ in range(1 + _STEPS):
        start = time.perf_counter()
        params, state, *_ = jax.block_until_ready(step.jitted(params, state, *others))
        times.append(time.perf_counter() - start)
    return min(times[1:])  # the first loads the program


def _zeros(x: Any) -> Any:
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    if x.sharding is None:
        return jnp.zeros(x.shape, x.dtype)
    zeros = jnp.zeros(x.shape, x.dtype, device=on_device(x.sharding))
    return jax.device_put(zeros, x.sharding) if is_on_host(x.sharding) else zeros
