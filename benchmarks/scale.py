"""How long layouts and state shardings take for many leaves, on an abstract mesh of 4,096 devices."""

import time

import jax
import optax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks.step import header, row


def main() -> None:
    mesh = AbstractMesh((256, 16), ("data", "model"))
    shapes = {"up": (4096, 16384), "down": (16384, 4096), "norm": (4096,)}
    layer = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    header("Optimizer", "Leaves", "param_shardings, CPU s", "state_shardings, CPU s")
    for name in ("adamw", "adafactor"):
        for leaves in (300, 3000):
            params, start = [layer] * (leaves // len(layer)), time.process_time()
            shardings = jl.param_shardings(params, mesh, {"up": P(None, "model"), "down": P("model"), "norm": P()})
            middle = time.process_time()
            jl.state_shardings(jl.shard_optimizer(getattr(optax, name)(1e-3), shardings, over="data"), params)
            row(name, f"{leaves:,}", f"{middle - start:.2f}", f"{time.process_time() - middle:.1f}")


if __name__ == "__main__":
    main()
