"""One search from start to end: its budget, its winner, and the warnings that go with that."""

import dataclasses
import math

from jaxlayout.errors import recorded_warnings, warn
from jaxlayout.hardware import chips
from jaxlayout.hardware.hosts import chip_and_budget
from jaxlayout.layout.sizes import memory_limit
from jaxlayout.planner.search import Progress
from jaxlayout.training.job import Job
from jaxlayout.training.measure import by_the_clock, require_measurable
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.refusal import nothing_fits
from jaxlayout.training.search import Forecast, Search, Verifier
from jaxlayout.training.settings import Pins
from jaxlayout.training.space import Space


def choose(
    job: Job,
    pins: Pins,
    meshes: Meshes,
    memory: int | str | None,
    chip: str | chips.Chip | None,
    verifier: Verifier | None,
    progress: Progress,
    measure: bool = False,
) -> tuple[Search, Forecast]:
    """The search, with ``verifier`` to judge each finalist, and its winner."""
    require_measurable(measure, verifier is not None, meshes.devices)
    figures, budget = chip_and_budget(meshes.devices, chip, memory_limit(memory))
    if figures is chips.CPU:
        # Its caches decide the memory traffic. So, as in `plan`, only arithmetic is weighed against copying.
        figures = dataclasses.replace(figures, memory_bandwidth=1e30)
    with recorded_warnings():
        search = Search(Space(job, pins, meshes, figures, budget or math.inf, progress), verifier, progress)
        if (chosen := search.run()) is None:
            raise nothing_fits(search)
        if measure:
            chosen = by_the_clock(search, progress)
    setting, placed, _ = chosen.candidate
    compiling = search.attempts[setting].warnings if verifier else []
    if pins.whole_batch is None and (difference := search.space.difference):
        warn(
            f"microbatches={pins.microbatches} gives the mean of the micro-batches' losses, which may differ from the "
            f"whole batch's, because {difference}. "
            "Pass whole_batch=True to keep the mathematics, or False if the mean is meant."
        )
    for message in dict.fromkeys([*search.space.warnings, *placed.warnings, *compiling]):
        warn(message)
    return search, chosen
