"""The training step beside optax's own accumulation and hand-written scans.

``--tpu`` and ``--gpu`` compile the cases for accelerators that need not be there. ``--time`` runs a smaller model on
the devices present.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxlayout as jl
from benchmarks import early
from benchmarks.methods import METHODS, Case, TrainStep, jaxlayout
from benchmarks.models import Model, gpt2_model, llama_model
from jaxlayout.costs.compiling import OutOfMemory, try_compile
from jaxlayout.costs.measure import Measured, Program
from jaxlayout.hardware import chips
from jaxlayout.trees import device_bytes

ZERO = "optax.microbatch", "scan + ZeRO", "jaxlayout"
SHARDED = *ZERO, "jaxlayout, sharded accumulators"
LAYERED = *SHARDED, "jaxlayout, sharded accumulators, layered"
FSDP = "scan", "scan + constraints", "jaxlayout", "jaxlayout, bfloat16", "jaxlayout, bfloat16, layered"


class Setting(NamedTuple):
    name: str
    model: Model
    topology: str
    mesh: tuple[int, int]
    """The sizes of the data and model axes."""
    tokens: tuple[int, int]
    """The rows that one device of the data axis takes in a micro-batch, and their length."""
    methods: Sequence[str]
    fsdp: bool = False

    def __str__(self) -> str:
        mesh = "{}×{}".format(*self.mesh) + (" FSDP" if self.fsdp else "")
        return f"{self.name}, {self.topology.partition(':')[0]} {mesh}, {self.tokens[0] * self.tokens[1]:,} tokens"


TINY, SMALL, LARGE = gpt2_model(layers=2), gpt2_model(), llama_model()
MEDIUM = llama_model(vocabulary=32000, width=2048, hidden=5632, layers=22, groups=4)
SETTINGS = [
    Setting("GPT-2 small", SMALL, "v5e:2x4", (8, 1), (2, 1024), ZERO),
    Setting("Llama 1.1B", MEDIUM, "v5e:4x4", (16, 1), (2, 1024), LAYERED),
    Setting("Llama 1.1B", MEDIUM, "v6e:8x8", (64, 1), (8, 1024), ZERO),
    Setting("Llama 8B", LARGE, "v5e:8x8", (64, 1), (2, 1024), FSDP, fsdp=True),
    Setting("Llama 1.1B", MEDIUM, "h100:8", (8, 1), (8, 1024), ZERO),
    Setting("Llama 1.1B", MEDIUM, "h100:2x8", (16, 1), (4, 1024), (*LAYERED, "plan_training")),
    Setting("Llama 8B", LARGE, "h100:2x8", (16, 1), (4, 1024), (*FSDP, "plan_training"), fsdp=True),
    # With few tokens a chip, arithmetic hides little.
    Setting("GPT-2, two layers", TINY, "v5e:2x4", (8, 1), (1, 128), ("optax.MultiSteps", "scan", *SHARDED)),
    Setting("GPT-2, two layers", TINY, "v5e:2x4", (4, 2), (1, 128), SHARDED),
    Setting("GPT-2, two layers", TINY, "v5e:2x4", (4, 2), (1, 128), ("scan", "jaxlayout"), fsdp=True),
    Setting("GPT-2 small", SMALL, "v5e:2x4", (8, 1), (1, 512), SHARDED[1:]),
    Setting("GPT-2 small", SMALL, "v5e:16x16", (256, 1), (1, 512), ZERO[1:]),
    Setting("Llama 8B", LARGE, "v5e:8x8", (8, 8), (1, 1024), ZERO[1:]),
    Setting("Llama 8B", LARGE, "v5e:16x16", (32, 8), (1, 1024), LAYERED[1:]),
    Setting("Llama 8B", LARGE, "v5e:8x8", (64, 1), (1, 1024), FSDP, fsdp=True),
    Setting("GPT-2, two layers", TINY, "h100:8", (8, 1), (1, 128), ZERO),
]


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * 2, *["--:"] * (len(cells) - 2))


def case_of(setting: Setting, microbatches: int) -> Case:
    mesh = jl.make_mesh(dict(zip(("data", "model"), setting.mesh, strict=True)), topology=setting.topology)
    return Case(setting.model, mesh, microbatches, *setting.tokens, setting.fsdp)


def compile_step(step: TrainStep, setting: Setting, mesh: Any, stop_early: bool) -> tuple[Program | None, int]:
    """The program and its peak bytes. One that does not fit may have no program."""
    lowered = step.fn.lower(*step.args)
    if stop_early:
        return early.compile_early(setting.topology, mesh, lowered)
    compiled = try_compile(lowered, dump=False)
    if isinstance(compiled, OutOfMemory):
        return None, compiled.needed
    found = Measured(compiled)
    return found, found.peak_bytes


def compiled_costs(options: argparse.Namespace) -> None:
    header("Case", "Method", "Data axis, MB", "× bound", "Peak, MB", "Modelled, ms")
    for setting in SETTINGS:
        if options.case not in str(setting) or setting.topology.startswith("h100") != options.gpu:
            continue
        case, devices = case_of(setting, options.microbatches), setting.mesh[0]
        chip, name = chips.figures_for(case.mesh.devices.flat[0], None), str(setting)
        whole = METHODS["scan"](dataclasses.replace(case, fsdp=False)).args[0]
        bound = 2 * device_bytes(whole) * (devices - 1) / devices
        for method in options.method or setting.methods:
            jax.clear_caches()
            step = METHODS[method](case)
            found, peak = compile_step(step, setting, case.mesh, options.early)
            if found is None or peak > chip.memory:
                row(name, method, "does not fit", "", f"{peak / 1e6:,.0f}" if peak else "", "")
            else:
                moved = step.calls * sum(c.bytes_received for c in found.collectives if "data" in c.axes)
                milliseconds = 1e3 * step.calls * found.seconds(chip)
                figures = f"{moved / 1e6:,.0f}", f"{moved / bound:.3f}", f"{peak / 1e6:,.0f}", f"{milliseconds:,.0f}"
                row(name, method, *figures)
            name = ""


def runner(case: Case, step: TrainStep) -> Iterator[float]:
    """The seconds to trace and compile, and then those of each optimizer step."""
    start = time.perf_counter()
    compiled = step.fn.lower(*step.args).compile()
    yield time.perf_counter() - start
    params = jax.device_put(case.model.init(jax.random.key(0)), case.shardings(case.fsdp))
    state, shape = step.init(params), step.args[2]
    batch = jax.device_put(
        np.random.default_rng(0).integers(0, case.model.vocabulary, shape.shape, "int32"), shape.sharding
    )
    while True:
        start = time.perf_counter()
        for _ in range(step.calls):
            params, state, _ = jax.block_until_ready(compiled(params, state, batch))
        yield time.perf_counter() - start


def timings(options: argparse.Namespace) -> None:
    """Methods take turns, so that a change in the machine's speed touches all alike."""
    header("Devices", "Method", "Step, ms", "Trace + compile, s")
    model, present = gpt2_model(vocabulary=8192, positions=64, width=384, layers=4, heads=6), jax.devices()
    methods = {name: METHODS[name] for name in options.method or ("optax.MultiSteps", *SHARDED)}
    methods["jaxlayout, sharded accumulators, layered, remat"] = functools.partial(
        jaxlayout, shard_accumulators=True, layered=True, remat=True
    )
    for data, tensor, rows in ((8, 1, 1), (4, 2, 1), (1, 1, 4)):
        if data * tensor > len(present):
            continue
        case = Case(model, jl.make_mesh({"data": data, "model": tensor}), options.microbatches, rows, 32)
        runs, compiles = {}, {}
        for method, make in methods.items():
            jax.clear_caches()
            start = time.perf_counter()
            runs[method] = runner(case, make(case))
            compiles[method] = time.perf_counter() - start + next(runs[method])
        rounds = [{method: next(run) for method, run in runs.items()} for _ in range(1 + (3 if data > 1 else 9))]
        for method in methods:
            median = statistics.median(times[method] for times in rounds[1:])
            row(f"{data}×{tensor} {present[0].device_kind}", method, f"{median * 1e3:,.0f}", f"{compiles[method]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    for flag in ("--tpu", "--gpu", "--time"):
        mode.add_argument(flag, action="store_true")
    parser.add_argument("--early", action="store_true", help="stop TPU compiles before code generation")
    parser.add_argument("--case", default="", help="only cases whose name contains this")
    parser.add_argument("--method", action="append", choices=METHODS, help="only this method; may be repeated")
    parser.add_argument("--microbatches", type=int, default=8)
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    (timings if options.time else compiled_costs)(options)


if __name__ == "__main__":
    main()
