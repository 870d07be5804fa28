"""Modelled step times beside published runs, and the fit of the two factors in jaxlayout/hardware/achieved.py.

Each run's step is compiled for its GPUs, which need not be there. "Left out" is the model's time with the factors
fitted to the chip's other runs only.
"""

import argparse
import functools
import itertools
import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import least_squares

import jaxlayout as jl
from benchmarks import published_runs
from benchmarks.published_runs import RUNS, Run
from benchmarks.step import header, row
from jaxlayout.costs import stand_ins
from jaxlayout.costs.measure import Program
from jaxlayout.hardware.tracing import traced_for

SLOWDOWNS = np.array([1.0, 1.25, 1.6, 2.0])
"""The inverse of a factor, in which a step's time is nearly linear. No kernel is faster in a run than alone."""

Curve = Callable[[np.ndarray], float]


def compiled(run: Run, cache: Path | None) -> Program:
    with warnings.catch_warnings(action="ignore", category=jl.LayoutWarning):  # FSDP crosses the network on purpose
        mesh = jl.make_mesh({"data": -1, "fsdp": run.fsdp}, topology=f"{run.chip}:{run.gpus // 8}x8")
    file = cache and cache / (re.sub(r"\W+", "-", str(run)) + ".hlo")
    text = file.read_text() if file and file.exists() else _compile(run, mesh)
    if file:
        file.write_text(text)
    return Program(text, [jax.NamedSharding(mesh, jax.P())])


def _compile(run: Run, mesh: jax.sharding.Mesh) -> str:
    with warnings.catch_warnings(action="ignore", category=jl.LayoutWarning):
        step = jl.plan_training(
            functools.partial(published_runs.loss, run),
            optax.adamw(1e-4),
            published_runs.parameters(run.model),
            jax.ShapeDtypeStruct((run.rows, run.tokens), "int32"),
            mesh=mesh,
            batch_axes=mesh.axis_names,
            rules=jax.P(),
            fsdp="fsdp",
            microbatches=run.microbatches,
            reduce_dtype="bfloat16",
            **dict.fromkeys(["remat", "layered", "offload", "verify", "progress"], False),
            memory="1 TB",
        ).step
        with traced_for(list(mesh.devices.flat)):
            return stand_ins.lower(step.jitted, *step.example()).compile().as_text()


def curve(program: Program, chip: jl.Chip) -> Curve:
    """The modelled seconds as a function of the two slowdowns."""

    def seconds(first: float, second: float) -> float:
        achieved = chip.achieved._replace(sustained=1 / first, streaming=1 / second)
        return program.seconds(jl.Chip.like(chip, achieved=achieved))

    table = np.reshape([seconds(*pair) for pair in itertools.product(SLOWDOWNS, repeat=2)], (len(SLOWDOWNS), -1))
    between = RegularGridInterpolator((SLOWDOWNS, SLOWDOWNS), table)
    return lambda slowdowns: float(between(slowdowns)[0])


def fit(curves: dict[Run, Curve], runs: Sequence[Run]) -> np.ndarray:
    def errors(slowdowns: np.ndarray) -> list[float]:
        return [np.log(curves[run](slowdowns) / run.seconds) for run in runs]

    return least_squares(errors, [1.1, 1.1], bounds=SLOWDOWNS[[0, -1]]).x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a folder that keeps the compiled programs' text")
    cache = parser.parse_args().cache
    if cache:
        cache.mkdir(parents=True, exist_ok=True)
    header("Run", "Framework", "Measured, s", "At peak rates", "Modelled", "Left out")
    factors, ratios = {}, []
    for name in dict.fromkeys(run.chip for run in RUNS):
        chip, runs = jl.Chip.like(name), [run for run in RUNS if run.chip == name]
        programs = {run: compiled(run, cache) for run in runs}
        curves = {run: curve(program, chip) for run, program in programs.items()}
        factors[name] = 1 / fit(curves, runs)
        for run, program in programs.items():
            left_out = curves[run](fit(curves, [other for other in runs if other != run]))
            ratios.append([x / run.seconds for x in (program.seconds(chip.at_peak()), program.seconds(chip), left_out)])
            framework = "PyTorch" if run.source == published_runs.FOUNDRY else "JAX"
            row(str(run), framework, f"{run.seconds:.3g}", *(f"{ratio:.2f}×" for ratio in ratios[-1]))
    errors = np.abs(np.array(ratios).T - 1)
    for title, summary in (("Median error", statistics.median), ("Worst error", max)):
        row(title, "", "", *(f"{summary(column):.0%}" for column in errors))
    for name, (sustained, streaming) in factors.items():
        print(f"\n{name}: sustained={sustained:.2f}, streaming={streaming:.2f}")


if __name__ == "__main__":
    main()
