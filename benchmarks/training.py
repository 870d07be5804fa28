"""``plan_training`` on unedited models beside an expert, compiled for TPUs or GPUs that need not be there.

TPU compiles stop before code generation, unless ``--full`` is given. ``--timing`` makes one plan as a user would.
"""

import argparse
import functools
import math
import time
from typing import Any

import jax

import jaxlayout as jl
from benchmarks import early, expert
from benchmarks.step import header, row
from benchmarks.training_cases import OPTIMIZER, Case, cases
from jaxlayout.graph.analysis.arithmetic import flops
from jaxlayout.graph.jaxpr import trace
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.planner.plan import verdict
from jaxlayout.planner.search import Verdict
from jaxlayout.training.settings import Pins


def arithmetic_seconds(case: Case, devices: list[Any], chip: jl.Chip) -> float:
    """The gradient's arithmetic, with nothing recomputed, shared evenly and done at the chip's peak rate."""
    with traced_for(devices):
        graph, _ = trace(jax.grad(case.loss), case.params, case.batch, *case.frozen)
    return sum(map(flops, graph.ops)) / len(devices) / chip.flops


def compare(case: Case, options: argparse.Namespace) -> list[tuple[float, float]]:
    """Print one row. Returns each compiled setting's estimated time and memory, as multiples of the compiled ones."""

    def in_full(_: Any, lowered: Any, chip: jl.Chip) -> Verdict:
        return verdict(lowered, chip)

    judge = in_full if options.full or options.gpu else functools.partial(early.verdict, case.topology)
    search, chosen = expert.searched(case, case.loss, Pins(), None, judge)
    chip, devices = search.space.chip, search.space.meshes.devices
    trials = list(expert.trials(case, judge, chip, search.budget))
    best, _, rival = min((x for x in trials if x[2].peak_bytes <= search.budget), key=lambda x: x[2].seconds)
    compiled = [(f"finalist: {setting}", x.candidate.estimate, x.verdict) for setting, x in search.attempts.items()]
    compiled += trials
    if options.verbose:
        for name, *pair in compiled:
            figures = (f"{x.seconds * 1e3:8,.0f} ms {x.peak_bytes / 1e9:6.1f} GB" for x in pair)
            print(" estimated,".join(figures), "compiled ", name)
    ratios = (f"{chosen.seconds / x:.2f}" for x in (rival.seconds, arithmetic_seconds(case, devices, chip)))
    row(case, chosen.candidate.setting, best, f"{chosen.seconds * 1e3:,.0f}", f"{chosen.peak_bytes / 1e9:.1f}", *ratios)
    return [(x.seconds / y.seconds, x.peak_bytes / y.peak_bytes) for _, x, y in compiled if y.seconds < math.inf]


def timing(case: Case) -> None:
    for verify in (False, True):
        jax.clear_caches()
        wall, cpu = time.perf_counter(), time.process_time()
        arguments = case.loss, OPTIMIZER, case.params, case.batch, *case.frozen
        jl.plan_training(*arguments, topology=case.topology, verify=verify, progress=False)
        row(case, verify, f"{time.perf_counter() - wall:.0f}", f"{time.process_time() - cpu:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    for flag in ("--tpu", "--gpu"):
        mode.add_argument(flag, action="store_true")
    parser.add_argument("--case", default="", help="only cases whose name contains this")
    parser.add_argument("--full", action="store_true", help="compile for TPU to the end")
    parser.add_argument("--timing", action="store_true", help="time the planning instead")
    parser.add_argument("--verbose", action="store_true", help="list every compiled setting")
    options = parser.parse_args()
    chosen = [case for case in cases() if options.case in str(case) and case.topology.startswith("v") == options.tpu]
    if options.timing:
        header("Case", "verify", "Wall, s", "CPU, s")
        for case in chosen:
            timing(case)
        return
    header("Case", "Plan", "The expert's best", "ms", "Peak, GB", "× the expert's", "× the arithmetic's")
    errors = [pair for case in chosen for pair in compare(case, options)]
    for name, ratios in zip(("time", "memory"), zip(*errors, strict=True), strict=False):
        typical = sorted(abs(ratio - 1) for ratio in ratios)[len(ratios) // 2]
        spread = f"from {min(ratios) - 1:+.0%} to {max(ratios) - 1:+.0%}"
        print(f"The estimate of {name} in {len(ratios)} compiles: median error {typical:.0%}, {spread}")


if __name__ == "__main__":
    main()
