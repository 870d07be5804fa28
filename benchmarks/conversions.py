"""Memory traffic round an all-reduce, as XLA compiles it and after cancel_conversions.

python -m benchmarks.conversions           compile for 8 CPU devices
python -m benchmarks.conversions --tpu     compile for 8 TPU v5e chips
python -m benchmarks.conversions --time    run on 8 CPU devices
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.costs.measure import Measured

ROWS, COLUMNS = 512, 1024


def psum(x: Any) -> Any:
    return jax.lax.psum(x, "data")


def tiled(x: jax.Array) -> jax.Array:
    tiles = x.reshape(ROWS // 16, 16, COLUMNS // 16, 16).transpose(2, 0, 1, 3)
    return psum(tiles).transpose(1, 2, 0, 3).reshape(x.shape)


def bucket(*xs: jax.Array) -> Any:
    flat, unflatten = ravel_pytree(xs)
    return unflatten(psum(flat))


def transposed_bucket(*xs: jax.Array) -> Any:
    return [y.T for y in bucket(*(x.T for x in xs))]


def chain(x: jax.Array) -> jax.Array:
    mean = jax.lax.pmean(jnp.pad(x.T.ravel(), (0, 1000)), "data")
    return mean[: x.size].reshape(COLUMNS, ROWS).T


CASES: dict[str, tuple[Callable[..., Any], int, str]] = {
    "reshape": (lambda x: psum(x.ravel()).reshape(x.shape), 1, "float32"),
    "transpose": (lambda x: psum(x.T).T, 1, "float32"),
    "16 × 16 tiles": (tiled, 1, "float32"),
    "reversal": (lambda x: psum(x[::-1])[::-1], 1, "float32"),
    "pad, slice": (lambda x: psum(jnp.pad(x, ((0, 8), (0, 0))))[:ROWS], 1, "float32"),
    "int8 to int32": (lambda x: psum(x.astype("int32")).astype("int8"), 1, "int8"),
    "transpose, flatten, pad, `pmean`": (chain, 1, "float32"),
    "buffer of 4": (bucket, 4, "float32"),
    "buffer of 4, transposed": (transposed_bucket, 4, "float32"),
    "buffer of 16, transposed (stays packed)": (transposed_bucket, 16, "float32"),
}
"""A body, its number of operands and their dtype. Each device holds ROWS × COLUMNS of each operand."""


def compile_both(name: str, mesh: Mesh) -> tuple[list[Any], list[jax.ShapeDtypeStruct]]:
    body, count, dtype = CASES[name]
    f = jax.shard_map(body, mesh=mesh, in_specs=P("data"), out_specs=P())
    shapes = [jax.ShapeDtypeStruct((mesh.size * ROWS, COLUMNS), dtype, sharding=NamedSharding(mesh, P("data")))] * count
    return [jax.jit(g).lower(*shapes).compile() for g in (f, jl.cancel_conversions(f))], shapes


def traffic(mesh: Mesh) -> None:
    print("| Conversions | MB accessed, XLA | cancelled | ratio | all-reduces, XLA | cancelled |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in CASES:
        programs, _ = compile_both(name, mesh)
        before, after = (program.cost_analysis()["bytes accessed"] / 1e6 for program in programs)
        counts = [sum(c.count for c in Measured(program).collectives) for program in programs]
        print(
            f"| {name} | {before:.1f} | {after:.1f} | {before / after:.1f}× | {counts[0]} | {counts[1]} |", flush=True
        )


def timing(mesh: Mesh) -> None:
    print("| Conversions | ms, XLA | cancelled | ratio |\n|---|--:|--:|--:|")
    for name in CASES:
        programs, shapes = compile_both(name, mesh)
        args, times = [jnp.ones(x.shape, x.dtype, device=x.sharding) for x in shapes], [[], []]
        for _ in range(11):  # in turns, so that both meet the same noise
            for program, record in zip(programs, times, strict=True):
                start = time.perf_counter()
                jax.block_until_ready(program(*args))
                record.append(1e3 * (time.perf_counter() - start))
        before, after = (statistics.median(record[2:]) for record in times)
        print(f"| {name} | {before:.1f} | {after:.1f} | {before / after:.1f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--tpu", action="store_true")
    modes.add_argument("--time", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    where = {"topology": "v5e:2x4"} if options.tpu else {"devices": jax.devices("cpu")}
    mesh = jl.make_mesh({"data": 8}, **where)
    how = "Run on" if options.time else "Compiled for"
    print(f"{how} 8 × {mesh.devices.flat[0].device_kind}, jax {jax.__version__}\n")
    (timing if options.time else traffic)(mesh)


if __name__ == "__main__":
    main()
