"""A split across two devices beside each device alone: a GPU and the CPU where JAX has a GPU, else two CPU devices.

python -m benchmarks.split           how the work divides, and the error; with a GPU, the times too
python -m benchmarks.split --time    the times
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxlayout as jl


class Case(NamedTuple):
    fn: Callable[..., jax.Array]
    shapes: Sequence[tuple[int, ...]]
    """Of the activations, and then of the weights."""
    split: tuple[int, int]
    """The input that is split, and its dimension."""


def mlp(x: jax.Array, up: jax.Array, down: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ up) @ down + bias


def convolutions(x: jax.Array, *kernels: jax.Array) -> jax.Array:
    for w in kernels:
        groups, layout = x.shape[-1] // w.shape[2], ("NHWC", "HWIO", "NHWC")
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, groups))
    return x


def cases(scale: int) -> dict[str, Case]:
    rows, width, side = 256 * scale, 1024 * scale, 128 * scale
    layer = [(rows, width), (width, 4 * width), (4 * width, width), (width,)]
    kernels = [(3, 3, 32, 32)] * 4
    return {
        "MLP by rows": Case(mlp, layer, (0, 0)),
        "MLP by hidden units": Case(mlp, layer, (1, 1)),
        "4 convolutions by batch": Case(convolutions, [(8, side // 2, side // 2, 32), *kernels], (0, 0)),
        "4 convolutions by height": Case(convolutions, [(1, 2 * side, side, 32), *kernels], (0, 1)),
        "depthwise, pointwise by channel": Case(
            convolutions, [(1, side // 2, side // 2, 128), (3, 3, 1, 128), (1, 1, 128, 128)], (0, 3)
        ),
    }


def arguments(case: Case, device: Any) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    scales = [1, *(np.prod(shape[:-1]) ** -0.5 for shape in case.shapes[1:])]
    return [
        jax.device_put(np.float32(s * rng.normal(size=x)), device) for s, x in zip(scales, case.shapes, strict=True)
    ]


def divided(case: Case, devices: Sequence[Any], weights: Sequence[float]) -> Any:
    position, dim = case.split
    return jl.split(case.fn, devices, [{dim: weights} if i == position else None for i in range(len(case.shapes))])


def division(table: dict[str, Case], devices: Sequence[Any]) -> None:
    print("| Case, at 7:1 | first operator's pieces | merges before the result | largest error |\n|---|---|--:|--:|")
    for name, case in table.items():
        f, args = divided(case, devices, (7, 1)), arguments(case, devices[0])
        steps, want = f.explain(*args).steps, jax.jit(case.fn)(*args)
        pieces = ", ".join(f"{start}:{stop}" for start, stop in steps[0].pieces.values())
        error = jnp.abs(f(*args) - want).max() / jnp.abs(want).max()
        print(f"| {name} | {pieces} | {sum(step.merges for step in steps)} | {error:.0e} |", flush=True)


def milliseconds(f: Callable[..., jax.Array], args: Sequence[jax.Array]) -> float:
    """The median time of a call with new activations and the same weights."""
    times = []
    for _ in range(9):
        x = (args[0] + 0).block_until_ready()
        start = time.perf_counter()
        f(x, *args[1:]).block_until_ready()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[2:])


def timing(table: dict[str, Case], devices: Sequence[Any]) -> None:
    first, second = devices
    print(f"| Case | ms, {first} alone | {second} alone | split 7:1 | split by speed |\n|---|--:|--:|--:|--:|")
    for name, case in table.items():
        alone = [milliseconds(jax.jit(case.fn), arguments(case, device)) for device in devices]
        args = arguments(case, first)
        both = [milliseconds(divided(case, devices, weights), args) for weights in [(7, 1), alone[::-1]]]
        print(f"| {name} | " + " | ".join(f"{ms:.1f}" for ms in alone + both) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    gpu = jax.default_backend() == "gpu"
    devices = [jax.devices()[0], jax.devices("cpu")[0]] if gpu else jax.devices("cpu")
    print(f"Run on {' and '.join(device.device_kind for device in devices)}, jax {jax.__version__}\n")
    table = cases(4 if gpu else 1)
    if not options.time:
        division(table, devices)
        print()
    if options.time or gpu:
        timing(table, devices)


if __name__ == "__main__":
    main()
