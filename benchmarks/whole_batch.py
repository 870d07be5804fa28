"""``whole_batch`` and ``tile`` on unedited losses, beside the methods that experts write by hand.

``--gpu`` compiles AdamW steps for 8 H100s. ``--time`` runs small versions on two CPU devices.
"""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks import real_losses
from benchmarks.real_losses import Method, Problem
from benchmarks.step import header, row

_ROUNDS = 7


def compiled_step(problem: Problem, method: Method, mesh: Mesh) -> tuple[Any, Any, Any]:
    """The step, the optimizer, and the shapes of the parameters and the batch."""
    shardings = jl.param_shardings(problem.params, mesh, P(), fsdp="data" if problem.fsdp else None)
    tx = jl.shard_optimizer(optax.adamw(1e-4), shardings, over="data")
    grad_fn = jl.value_and_grad(method.loss, tx, **method.options)

    def step(params: Any, state: Any, batch: Any) -> Any:
        value, grads = grad_fn(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), problem.params, shardings)
    batch = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, P("data"))), problem.batch)
    return jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), batch).compile(), tx, (params, batch)


def compile_for_gpus(problem: Problem, mesh: Mesh) -> None:
    for method in problem.methods:
        start = time.process_time()
        found = jl.report(compiled_step(problem, method, mesh)[0])
        figures = found.peak_bytes / 1e9, found.flops / 1e12, found.bytes_received / 1e9, found.seconds
        row(problem.name, method.name, *(f"{x:.3g}" for x in figures), f"{time.process_time() - start:.0f}")


def run_on_cpus(problem: Problem, mesh: Mesh) -> None:
    """The methods take turns, from the same start."""
    runs, seconds = [], {method.name: [] for method in problem.methods}
    for method in problem.methods:
        step, tx, shapes = compiled_step(problem, method, mesh)
        rng = np.random.default_rng(0)

        def filled(x: Any, rng: Any = rng) -> jax.Array:
            is_float = np.issubdtype(x.dtype, np.floating)
            values = (
                rng.normal(0, 0.05, x.shape) if is_float else rng.integers(0, 4 if x.dtype == bool else 256, x.shape)
            )
            return jax.device_put(values.astype(x.dtype), x.sharding)

        params, batch = jax.tree.map(filled, shapes)
        *state, value = step(params, tx.init(params), batch)
        runs.append((method.name, step, state, batch, float(value)))
    for _ in range(_ROUNDS):
        for name, step, state, batch, _ in runs:
            start = time.perf_counter()
            state[:] = jax.block_until_ready(step(*state, batch))[:2]
            seconds[name].append(time.perf_counter() - start)
    for name, step, _, _, value in runs:
        peak = jl.report(step).peak_bytes
        row(problem.name, name, f"{value:.5f}", f"{peak / 1e6:.1f}", f"{statistics.median(seconds[name]) * 1e3:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    for flag in ("--gpu", "--time"):
        mode.add_argument(flag, action="store_true")
    parser.add_argument("--case", default="", help="only cases whose name contains this")
    parser.add_argument("--method", default="", help="only methods whose name contains this")
    options = parser.parse_args()
    small = options.time
    if small:
        jax.config.update("jax_num_cpu_devices", 2)
    mesh = jl.make_mesh({"data": -1}, topology=None if small else "h100:8")
    problems = [real_losses.token_mean(small), real_losses.contrastive(small, mesh.size)]
    problems += [real_losses.resnet(small), *real_losses.long_rows(small, mesh.size)]
    compiled = "Peak, GB", "TFLOP", "Received, GB", "Modelled, s", "Compile, CPU s"
    header("Case", "Method", *(("First loss", "Peak, MB", "Step, ms") if small else compiled))
    for problem in (problem for problem in problems if options.case in problem.name):
        problem = problem._replace(methods=[method for method in problem.methods if options.method in method.name])
        (run_on_cpus if small else compile_for_gpus)(problem, mesh)


if __name__ == "__main__":
    main()
