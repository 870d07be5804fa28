"""How long layouts and state shardings take for many leaves, and how the time grows with their number."""

import re
import time
from collections.abc import Callable

import jax
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks.step import header, row


def main() -> None:
    mesh = AbstractMesh((256, 16), ("data", "model"))
    shapes = {"up": (4096, 16384), "down": (16384, 4096), "norm": (4096,)}
    layer = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    header("Optimizer", "Leaves", "param_shardings, CPU s", "state_shardings, CPU s", "`eval_shape(tx.init)` alone")
    for name in ("adamw", "adafactor"):
        for leaves in (300, 3000):
            params, start = [layer] * (leaves // len(layer)), time.process_time()
            shardings = jl.param_shardings(params, mesh, {"up": P(None, "model"), "down": P("model"), "norm": P()})
            middle = time.process_time()
            jl.state_shardings(jl.shard_optimizer(getattr(optax, name)(1e-3), shardings, over="data"), params)
            end = time.process_time()
            jax.eval_shape(getattr(optax, name)(1e-3).init, params)
            row(name, f"{leaves:,}", f"{middle - start:.2f}", f"{end - middle:.1f}", f"{time.process_time() - end:.1f}")
    print()
    growth()


def rule_per_leaf(count: int) -> Callable[[], object]:
    params = {"layers": [{"up": jax.ShapeDtypeStruct((64, 64), "float32")}] * count}
    rules = {f"layers/{i}/up": P("model") for i in range(count)}
    return lambda: jl.param_shardings(params, AbstractMesh((8,), ("model",)), rules)


def cancelled_buffer(count: int) -> Callable[[], object]:
    def total(xs: list[jax.Array]) -> list[jax.Array]:
        flat, unflatten = ravel_pytree(xs)
        return unflatten(jax.lax.psum(flat, "data"))

    mesh = AbstractMesh((8,), ("data",), (AxisType.Auto,))
    mapped = jax.shard_map(total, mesh=mesh, in_specs=P("data"), out_specs=P())
    return lambda: jax.eval_shape(jl.cancel_conversions(mapped), [jax.ShapeDtypeStruct((16, 4), "float32")] * count)


def growth() -> None:
    """The least of three tries, each with the caches of JAX and of ``re`` emptied."""

    def seconds(run: Callable[[], object]) -> float:
        jax.clear_caches()
        re.purge()
        start = time.process_time()
        run()
        return time.process_time() - start

    header("Work", "300 leaves, CPU s", "3,000 leaves, CPU s", "Ratio")
    cases = {"`param_shardings`, a rule for each leaf": rule_per_leaf, "`cancel_conversions`": cancelled_buffer}
    for name, case in cases.items():
        few, many = (min(seconds(case(count)) for _ in range(3)) for count in (300, 3000))
        row(name, f"{few:.3f}", f"{many:.2f}", f"{many / few:.1f}")


if __name__ == "__main__":
    main()
