"""``plan_training`` on a deep unrolled model, and on very long rows.

``--deep`` runs on CPU devices. ``--long`` needs the CUDA plugin, and no GPU.
"""

import argparse
import itertools
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

import jaxlayout as jl
from benchmarks.models import llama_model
from benchmarks.step import header, row
from benchmarks.training_cases import OPTIMIZER, tokens


def deep(layers: int = 240, width: int = 256) -> None:
    """With ample memory, and with a budget that needs micro-batches or remat."""

    def loss(params: Any, x: jax.Array) -> jax.Array:
        for w in params:
            x += jax.nn.gelu(x @ w["up"]) @ w["down"]
        return jnp.square(x).mean()

    block = {
        "up": ShapeDtypeStruct((width, 4 * width), "float32"),
        "down": ShapeDtypeStruct((4 * width, width), "float32"),
    }
    batch = ShapeDtypeStruct((64, 256, width), "float32")
    header("Budget", "Plan", "CPU, s")
    for memory in (None, "1 GB"):
        jax.clear_caches()
        start = time.process_time()
        p = jl.plan_training(loss, OPTIMIZER, [block] * layers, batch, memory=memory, verify=False, progress=False)
        row(memory, _setting(p), f"{time.process_time() - start:.1f}")


def long(verify: bool) -> None:
    """Llama 8B on 8 H100s. The model is written for one device, with no checkpoint."""
    header("Case", "Setting", "Modelled s", "Peak, GB", "Planning, CPU s")
    for (rows, length), flash in itertools.product(((8, 65536), (1, 262144)), (True, False)):
        model, start = llama_model(checkpointed=False, flash=flash), time.process_time()
        arguments = model.loss, OPTIMIZER, model.shapes, tokens(rows, length)
        p = jl.plan_training(*arguments, topology="h100:8", verify=verify, progress=False)
        figures = f"{p.seconds:.1f}", f"{p.peak_bytes / 1e9:.1f}", f"{time.process_time() - start:.0f}"
        row(f"{rows}×{length:,}, {'cuDNN' if flash else 'written out'}", _setting(p), *figures)


def _setting(p: jl.TrainingPlan) -> str:
    return repr(p).partition(": ")[2].rstrip(">")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    for flag in ("--deep", "--long"):
        mode.add_argument(flag, action="store_true")
    parser.add_argument("--estimate", action="store_true", help="compile nothing")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    deep() if options.deep else long(not options.estimate)


if __name__ == "__main__":
    main()
