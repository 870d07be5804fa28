"""``plan_training`` beside the settings that an expert would try, compiled for TPUs or GPUs that need not be there.

TPU compiles stop before code generation, unless ``--full`` is given. ``--timing`` makes one plan as a user would.
"""

import argparse
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks import early
from benchmarks.models import gpt2_model, llama_model
from benchmarks.networks import convolutional, experts, mlp
from benchmarks.step import MEDIUM, header, row
from jaxlayout.gradients.losses import LossForm
from jaxlayout.planner.plan import verdict
from jaxlayout.planner.search import Progress, Verdict
from jaxlayout.training.choose import choose
from jaxlayout.training.job import Job
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.models import Tree
from jaxlayout.training.settings import Pins

OPTIMIZER = optax.adamw(1e-4)


class Case(NamedTuple):
    name: str
    topology: str
    loss: Callable[..., jax.Array]
    params: Any
    batch: Any
    rules: dict[str, P]
    """The usual layout over the axis "model"."""
    grid: Sequence[dict[str, Any]]
    """An expert's settings: ``model`` is that axis's size, ``nodes`` keeps FSDP within each of so many."""
    frozen: tuple[Any, ...] = ()

    def __str__(self) -> str:
        first = jax.tree.leaves(self.batch)[0]
        rows = f"{len(first):,}×{first.shape[1] - 1:,} tokens" if first.dtype == jnp.int32 else f"{len(first):,} rows"
        return f"{self.name}, {self.topology}, {rows}"


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Adapted:
    """A frozen matrix plus a product of low rank, which stands in for the matrix in ``x @ w``."""

    base: Any
    a: Any
    b: Any

    def astype(self, dtype: Any) -> "Adapted":
        return jax.tree.map(lambda x: x.astype(dtype), self)

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self.base + x @ self.a @ self.b


def cases() -> list[Case]:
    gpt2, llama, moe, vgg, wide = gpt2_model(), llama_model(), experts(), convolutional(), mlp(4096, 16384)
    small = llama_model(width=3072, hidden=8192, layers=28, heads=24)
    qwen = llama_model(151936, 1024, 3072, layers=28, heads=16, groups=8, head_size=128, checkpointed=False)
    tied = {name: x for name, x in qwen.shapes.items() if name != "head"}

    def qwen_loss(params: Any, tokens: jax.Array) -> jax.Array:
        return qwen.loss(params | {"head": params["embed"].T}, tokens)

    plain = llama_model(checkpointed=False)
    base = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, jnp.bfloat16), plain.shapes)
    adapters = {
        name: {
            "a": ShapeDtypeStruct((*x.shape[:2], 16), "float32"),
            "b": ShapeDtypeStruct((32, 16, x.shape[2]), "float32"),
        }
        for name, x in base["layers"].items()
        if name in ("q", "k", "v", "out")
    }

    def lora_loss(adapters: Any, tokens: jax.Array, base: Any) -> jax.Array:
        adapted = {name: Adapted(base["layers"][name], **factors) for name, factors in adapters.items()}
        return plain.loss(base | {"layers": base["layers"] | adapted}, tokens)

    def tokens(rows: int, length: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((rows, length + 1), jnp.int32)

    def grid(*rows: dict[str, Any], **common: Any) -> list[dict[str, Any]]:
        return [common | row for row in rows]

    def k(microbatches: int, **others: Any) -> dict[str, Any]:
        return {"microbatches": microbatches, **others}

    return [
        Case("GPT-2 small", "v5e-8", gpt2.loss, gpt2.shapes, tokens(64, 1024), gpt2.rules,
             grid(k(1, remat=True), k(2), k(4), k(8))),
        Case("Qwen3-0.6B", "v6e-1", qwen_loss, tied, tokens(32, 1024), {},
             grid(k(16), k(32), k(4, remat=True), k(8, remat=True), k(16, remat=True), k(32, remat=True))),
        Case("Llama 8B", "v5e-8", llama.loss, llama.shapes, tokens(64, 1024), llama.rules,
             grid(k(4, fsdp=True), k(8, fsdp=True, layered=True), k(4, model=2, fsdp=True), k(64, model=8),
                  k(8, model=4, fsdp=True), offload=True)),
        Case("Llama 8B", "v5e-256", llama.loss, llama.shapes, tokens(1024, 1024), llama.rules,
             grid(k(1, fsdp=True), k(4, fsdp=True, layered=True), k(1, model=4, fsdp=True), k(8, model=8),
                  k(32, model=8))),
        Case("Llama 8B, LoRA", "v5e-8", lora_loss, adapters, tokens(32, 1024), plain.rules,
             grid(k(1, fsdp=True, remat=True), k(4, fsdp=True, remat=True), k(4, fsdp=True), k(32, model=8),
                  k(4, model=4, remat=True)), (base,)),
        Case("Mixture of experts", "v5e-8", moe.loss, moe.shapes, tokens(128, 512), moe.rules,
             grid(k(1), k(4), k(1, fsdp=True), k(1, model=2), k(1, model=2, fsdp=True), k(2, model=8))),
        Case("Llama 1.1B", "v6e-16", MEDIUM.loss, MEDIUM.shapes, tokens(128, 2048), MEDIUM.rules,
             grid(k(2), k(4), k(8), k(1, fsdp=True), k(8, fsdp=True, layered=True), k(8, model=2))),
        # The estimate's constants for TPUs were fitted to the cases above, and not to these three.
        Case("Llama 3B", "v4-64", small.loss, small.shapes, tokens(256, 2048), small.rules,
             grid(k(1, fsdp=True), k(2, fsdp=True), k(8, fsdp=True, layered=True), k(8, model=2, fsdp=True),
                  k(16, model=4), k(8, shard_accumulators=True, layered=True))),
        Case("Convolutional", "v4-16", vgg.loss, vgg.shapes, vgg.batch(2048), vgg.rules,
             grid(k(1), k(4), k(16), k(1, fsdp=True), k(1, model=2))),
        Case("MLP", "v5p-32", wide.loss, wide.shapes, wide.batch(8192), wide.rules,
             grid(k(1), k(1, fsdp=True), k(1, model=4), k(1, model=4, fsdp=True), k(1, model=16))),

        Case("GPT-2 small", "h100:8", gpt2.loss, gpt2.shapes, tokens(256, 1024), gpt2.rules,
             grid(k(1, remat=True), k(1), k(2), k(4))),
        Case("Qwen3-0.6B", "h100:1", qwen_loss, tied, tokens(32, 1024), {},
             grid(k(4), k(8), k(16), k(1, remat=True), k(2, remat=True), k(4, remat=True))),
        Case("Llama 8B", "h100:2x8", llama.loss, llama.shapes, tokens(128, 1024), llama.rules,
             grid(k(1, fsdp=True), k(2, fsdp=True, layered=True), k(1, fsdp=True, nodes=2),
                  k(4, model=8), k(2, model=2))),
        Case("Llama 8B", "h100:32x8", llama.loss, llama.shapes, tokens(1024, 1024), llama.rules,
             grid(k(1, fsdp=True), k(1, fsdp=True, nodes=32), k(2, model=8), k(1, model=2), k(1, model=4, fsdp=True))),
        Case("Llama 8B, LoRA", "h100:8", lora_loss, adapters, tokens(32, 1024), plain.rules,
             grid(k(1, remat=True), k(2), k(4), k(1, fsdp=True, remat=True), k(2, fsdp=True), k(8, model=8)), (base,)),
        Case("Mixture of experts", "h100:8", moe.loss, moe.shapes, tokens(128, 512), moe.rules,
             grid(k(1), k(4), k(1, fsdp=True), k(1, model=2), k(1, model=2, fsdp=True), k(1, model=8))),
        # Nor were those for GPUs fitted to these.
        Case("Llama 3B", "a100:4x8", small.loss, small.shapes, tokens(256, 2048), small.rules,
             grid(k(2, fsdp=True), k(2, fsdp=True, nodes=4), k(4, fsdp=True, layered=True), k(4), k(4, model=2))),
        Case("Llama 1.1B", "l4:4", MEDIUM.loss, MEDIUM.shapes, tokens(32, 2048), MEDIUM.rules,
             grid(k(8), k(4), k(2, fsdp=True), k(8, fsdp=True, layered=True), k(8, model=2))),
        Case("MLP", "b200:8", wide.loss, wide.shapes, wide.batch(8192), wide.rules,
             grid(k(1), k(1, fsdp=True), k(1, model=2), k(1, model=4, fsdp=True), k(1, model=8))),
    ]  # fmt: skip


def by_hand(
    case: Case, model: int = 1, nodes: int = 1, fsdp: bool = False, offload: bool = False, **options: Any
) -> Any:
    """The mesh and the lowered step for one of the expert's settings."""
    sizes = {"data": nodes, "fsdp": -1} if nodes > 1 else {"data": -1}
    mesh, rows = jl.make_mesh(sizes | {"model": model}, topology=case.topology), tuple(sizes)

    def placed(tree: Any, rules: Any) -> tuple[Any, Any]:
        shardings = jl.param_shardings(tree, mesh, rules if model > 1 else P(), fsdp=rows[-1] if fsdp else None)
        return jax.tree.map(lambda x, s: ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, shardings), shardings

    params, shardings = placed(case.params, P() if case.frozen else case.rules)
    tx = jl.shard_optimizer(OPTIMIZER, shardings, over=rows, offload=offload)
    grad_fn = jl.value_and_grad(case.loss, tx, **options)

    def step(params: Any, state: Any, batch: Any, *frozen: Any) -> Any:
        value, grads = grad_fn(params, batch, *frozen)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    batch = jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, P(rows))), case.batch)
    frozen = [placed(tree, case.rules)[0] for tree in case.frozen]
    return mesh, jax.jit(step, donate_argnums=(0, 1)).lower(params, tx.init(params), batch, *frozen)


def compare(case: Case, options: argparse.Namespace) -> list[tuple[float, float]]:
    """Print one row. Returns each finalist's estimated time and memory, as multiples of the compiled ones."""

    def in_full(_: Any, lowered: Any, chip: jl.Chip) -> Verdict:
        return verdict(lowered, chip)

    judge = in_full if options.full or options.gpu else functools.partial(early.verdict, case.topology)
    job = Job(case.loss, OPTIMIZER, case.params, case.batch, case.frozen, Tree(), LossForm(False, False, False))
    meshes = Meshes(job, Pins(), None, case.topology, 1)
    search, chosen = choose(job, Pins(), meshes, None, None, judge, Progress(False))
    grid = [(judge(*by_hand(case, **setting), search.space.chip), setting) for setting in case.grid]
    fitting = [(found, setting) for found, setting in grid if found.peak_bytes <= search.budget]
    best, setting = min(fitting, key=lambda pair: pair[0].seconds)
    if options.verbose:
        finalists = [(attempt.verdict, f"finalist: {setting}") for setting, attempt in search.attempts.items()]
        for found, name in finalists + grid:
            print(f"{found.seconds * 1e3:8,.0f} ms {found.peak_bytes / 1e9:6.1f} GB  {name}")
    estimate = chosen.candidate.estimate
    row(
        case,
        chosen.candidate.setting,
        f"{chosen.seconds * 1e3:,.0f}",
        f"{chosen.peak_bytes / 1e9:.1f}",
        ", ".join(name if value is True else f"{name}={value}" for name, value in setting.items()),
        f"{chosen.seconds / best.seconds:.2f}",
        f"{len(fitting)} of {len(grid)}",
        len(search.attempts),
        f"{estimate.seconds / chosen.seconds - 1:+.0%}",
        f"{estimate.peak_bytes / chosen.peak_bytes - 1:+.0%}",
    )
    return [
        (x.candidate.estimate.seconds / x.verdict.seconds, x.candidate.estimate.peak_bytes / x.verdict.peak_bytes)
        for x in search.attempts.values()
        if x.verdict.seconds < math.inf
    ]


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
    columns = "ms", "Peak, GB", "Best of the grid", "× its time", "Grid fits", "Compiles", "Time error", "Memory error"
    header("Case", "Plan", *columns)
    errors = [pair for case in chosen for pair in compare(case, options)]
    for name, ratios in zip(("time", "memory"), zip(*errors, strict=True), strict=False):
        typical = sorted(abs(ratio - 1) for ratio in ratios)[len(ratios) // 2]
        spread = f"from {min(ratios) - 1:+.0%} to {max(ratios) - 1:+.0%}"
        print(f"The estimate of {name} in {len(ratios)} finalists: median error {typical:.0%}, {spread}")


if __name__ == "__main__":
    main()
