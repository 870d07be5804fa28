"""The estimator beside the compiler, and the fit of the constants in ``costs/estimator/compilers.py``.

Each case is a pinned setting of a small model or, with ``--large``, of the training benchmark. Compiled figures are
kept in the file that ``--cache`` names, so that a change to the estimator needs no compile.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import small, training_cases
from benchmarks.expert import PLAIN, POLICIES, TILES, Trial
from benchmarks.step import header, row
from jaxlayout.costs.estimator.compilers import Compiler, compiler_of
from jaxlayout.errors import recorded_warnings
from jaxlayout.gradients.losses import LossForm
from jaxlayout.planner.plan import verdict
from jaxlayout.planner.search import Progress
from jaxlayout.training.choose import choose
from jaxlayout.training.estimate import Estimator
from jaxlayout.training.job import Job
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.models import Tree
from jaxlayout.training.settings import Pins

SETTINGS = {
    "plain": {},
    "4 with FSDP": {"microbatches": 4, "fsdp": True},
    "2 with remat": {"microbatches": 2, "remat": True},
}
GRIDS = {"slack": np.arange(0.9, 1.4, 0.05), "traffic": np.arange(0.6, 1.3, 0.05), "overlap": 2.0 ** np.arange(-4, 3)}


class Case(NamedTuple):
    name: str
    model: small.Small
    topology: str | None
    pins: dict[str, Any]


def small_cases(topology: str | None) -> Iterator[Case]:
    for make in small.MODELS:
        for name, pins in SETTINGS.items():
            yield Case(f"{make.__name__}, {name}", make(4 if topology else 1), topology, pins)


def large_cases(on_tpu: bool) -> Iterator[Case]:
    """Two of the expert's trials for each case."""
    for case in (case for case in training_cases.cases() if case.topology.startswith("v") == on_tpu):
        edits = [(POLICIES[-1], TILES), (POLICIES[2], 1)] if case.edited else [(), ()]
        for trial in Trial(case.grid[0], *edits[0]), Trial(case.grid[-2], *edits[1]):
            each = small.Small(trial.loss(case), training_cases.OPTIMIZER, case.params, case.batch, case.frozen)
            yield Case(f"{case}: {trial}", each, case.topology, trial.pins(case))


class Measured:
    def __init__(self, case: Case, cache: dict[str, Any]) -> None:
        (loss, optimizer, params, batch, args), pins = case.model, Pins(**PLAIN | case.pins).checked()
        self._job = Job(loss, optimizer, params, batch, args, Tree(), LossForm(False, False, False))
        meshes, key = Meshes(self._job, pins, None, case.topology, 1), f"{case.name}, {case.topology or 'cpu'}"
        judge = None if key in cache else lambda _, lowered, chip: verdict(lowered, chip)
        with recorded_warnings():
            search, chosen = choose(self._job, pins, meshes, "100 TB", None, judge, Progress(False))
        self._space, self._candidate = search.space, chosen.candidate
        self.peak_bytes, self.seconds = cache.setdefault(key, [chosen.peak_bytes, chosen.seconds])
        self.compiler = compiler_of(search.space.platform)

    def errors(self, compiler: Compiler) -> tuple[float, float]:
        """Of the peak and of the time."""
        (setting, placed, _), space = self._candidate, self._space
        estimate = Estimator(self._job, space.chip, compiler, None).estimate(setting, space.workload(setting), placed)
        return estimate.peak_bytes / self.peak_bytes - 1, estimate.seconds / self.seconds - 1


def fitted(cases: list[Measured], compiler: Compiler) -> Compiler:
    """Each constant in turn, for the least mean error."""
    for name, grid in list(GRIDS.items())[: 1 if compiler.is_eager else None]:  # a CPU's traffic is not priced
        options = [compiler._replace(**{name: round(float(value), 3)}) for value in grid]
        compiler = min(options, key=lambda x, n=name: np.mean([abs(case.errors(x)[n != "slack"]) for case in cases]))
    return compiler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", help='of eight devices, such as "h100:8" (default: CPU devices)')
    parser.add_argument("--large", action="store_true", help="the training benchmark's cases for that kind of chip")
    parser.add_argument("--case", default="", help="only cases whose name matches this regular expression")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    cache = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    every = large_cases((options.topology or "").startswith("v")) if options.large else small_cases(options.topology)
    header("Case", "Compiled, MB", "Memory error", "Time error")
    found = []
    for case in (case for case in every if re.search(options.case, case.name)):
        found.append(each := Measured(case, cache))
        row(case.name, f"{each.peak_bytes / 1e6:,.1f}", *(f"{error:+.0%}" for error in each.errors(each.compiler)))
        if options.cache:
            options.cache.write_text(json.dumps(cache, indent=0))
    for compiler in [found[0].compiler, *([fitted(found, found[0].compiler)] if options.fit else [])]:
        print(f"With slack={compiler.slack}, traffic={compiler.traffic} and overlap={compiler.overlap}:")
        for name, errors in zip(("memory", "time"), np.array([x.errors(compiler) for x in found]).T, strict=True):
            print(
                f"  {name}: median error {np.median(abs(errors)):.0%}, from {errors.min():+.0%} to {errors.max():+.0%}"
            )


if __name__ == "__main__":
    main()
