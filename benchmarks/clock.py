"""Real runs of planned steps on the devices that are here: ``measure=True`` and the model beside a timed grid.

``--steps`` also lists each step's real time and peak beside the report's. On CPU it uses four virtual devices. On GPUs
or TPUs the models are larger, and it is the check of the report that no compile can make.
"""

import argparse
import itertools
import math
import time
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxlayout as jl
from benchmarks.models import gpt2_model, llama_model
from benchmarks.networks import Network, convolutional, experts, language, mlp
from benchmarks.step import header, row

ROUNDS = 21


def cases(scale: int) -> dict[str, tuple[Network, int]]:
    """Each model with its rows for one device."""
    width = 128 * scale
    gpt2 = gpt2_model(vocabulary=8 * width, width=width, layers=2, heads=4)
    return {
        "MLP, many rows": (mlp(width, 4 * width, 2), 512 * scale),
        "MLP, few rows": (mlp(4 * width, 8 * width, 1), 8),
        "Convolutional": (convolutional(16, (16 * scale, 32 * scale), 2 * width), 16 * scale),
        "Mixture of experts": (experts(8 * width, width, 4 * width, 8, 1, 64 * scale), 4),
        "GPT-2": (language(gpt2, 64 * scale), 4),
        "Llama": (language(llama_model(8 * width, width, 4 * width, 2, 4, 4), 64 * scale), 4),
    }


def grid(network: Network, devices: int) -> Iterator[dict[str, Any]]:
    plain = {"mesh": {"data": devices}, "rules": jax.P(), "fsdp": False, "over": True, "microbatches": 1}
    plain |= dict.fromkeys(["shard_accumulators", "remat", "layered", "offload"], False)
    yield from (plain, plain | {"microbatches": 4}, plain | {"remat": True})
    if devices > 1:
        yield from (plain | {"over": False}, plain | {"fsdp": True})
        yield plain | {"mesh": {"data": -1, "model": 2}, "rules": network.rules}


def random_like(shapes: Any) -> Any:
    def one(x: jax.ShapeDtypeStruct) -> jax.Array:
        if jnp.issubdtype(x.dtype, jnp.integer):
            return jax.random.randint(jax.random.key(0), x.shape, 0, 1000)
        return 0.02 * jax.random.normal(jax.random.key(0), x.shape, x.dtype)

    return jax.tree.map(one, shapes)


def run(plan: jl.TrainingPlan, start: Any, batch: Any) -> float:
    """The faster of two steps, after one that is not timed."""
    (params, state), batch, times = plan.init(start), jax.device_put(batch, plan.batch_shardings), []
    for _ in range(3):
        begun = time.perf_counter()
        params, state, _ = jax.block_until_ready(plan.step(params, state, batch))
        times.append(time.perf_counter() - begun)
    return min(times[1:])


def real_peak(plan: jl.TrainingPlan, start: Any, batch: Any) -> str:
    """The allocator's record is never reset, so it shows a step's peak only where the step raises it."""
    before = jax.devices()[0].memory_stats()
    run(plan, start, batch)
    after = jax.devices()[0].memory_stats()
    if not before or after["peak_bytes_in_use"] == before["peak_bytes_in_use"]:
        return ""
    return f"{(after['peak_bytes_in_use'] - before['bytes_in_use']) / 1e6:.1f}"


def compare(name: str, network: Network, rows: int) -> list[list[str]]:
    """Print a model's row, and give one for each of its steps. Equal settings are timed once."""
    start, batch = jax.device_get((random_like(network.shapes), random_like(network.batch(rows * jax.device_count()))))

    def plan(**keywords: Any) -> jl.TrainingPlan:
        return jl.plan_training(network.loss, optax.adamw(1e-4), start, batch, progress=False, **keywords)

    modelled, measured = plan(), plan(measure=True)
    by_hand = [plan(**keywords) for keywords in grid(network, jax.device_count())]
    plans = {p.code: p for p in sorted([*by_hand, modelled, measured], key=lambda p: p.peak_bytes)}
    peaks = {code: real_peak(p, start, batch) for code, p in plans.items()}
    seconds = dict.fromkeys(plans, math.inf)
    for _, (code, p) in itertools.product(range(ROUNDS), plans.items()):  # in turns, so that all meet the same noise
        seconds[code] = min(seconds[code], run(p, start, batch))
    best = min(by_hand, key=lambda p: seconds[p.code])
    ratios = [f"{seconds[p.code] / seconds[best.code]:.2f}" for p in (measured, modelled)]
    row(name, described(best), f"{1e3 * seconds[best.code]:.0f}", *ratios)
    return [
        [name, described(p), f"{1e3 * seconds[code]:.3g}", f"{1e3 * p.report.seconds:.3g}", peaks[code], megabytes(p)]
        for code, p in plans.items()
    ]


def described(plan: jl.TrainingPlan) -> str:
    setting = repr(plan).partition(": ")[2].removesuffix(">")
    return setting if plan.settings["over"] or plan.settings["fsdp"] else f"{setting}, whole state"


def megabytes(plan: jl.TrainingPlan) -> str:
    return f"{plan.peak_bytes / 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", action="store_true", help="list each step's real time and peak")
    parser.add_argument("--case", default="", help="only the models whose name has this text")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 4)
    warnings.simplefilter("ignore", jl.LayoutWarning)
    header("Model", "Best of the grid", "Its ms", "`measure=True` ÷ it", "By the model ÷ it")
    chosen = cases(1 if jax.default_backend() == "cpu" else 8).items()
    steps = [step for name, case in chosen if options.case in name for step in compare(name, *case)]
    if options.steps:
        print()
        header("Model", "Step", "Real ms", "Report's ms", "Real peak, MB", "Report's peak, MB")
        for step in steps:
            row(*step)


if __name__ == "__main__":
    main()
