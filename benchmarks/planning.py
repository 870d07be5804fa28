"""``plan_training`` on a deep unrolled model, on very long rows, and beside an expert's edits of the model.

``--deep`` runs on CPU devices. The others need the CUDA plugin, and no GPU.
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct
from jax.ad_checkpoint import checkpoint_name as named

import jaxlayout as jl
from benchmarks.step import header, row

OPTIMIZER = optax.adamw(1e-4)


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


def llama(attention: Any, keeps: Sequence[str] | None = None, pieces: int = 1) -> tuple[Callable[..., jax.Array], Any]:
    """The loss and shapes of Llama 3 8B. An expert checkpoints each layer but for ``keeps``, and tiles the logits."""
    width, hidden, layers, vocabulary = 4096, 14336, 32, 128256
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation=attention)

    def norm(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.square(x.astype("float32")).mean(-1, keepdims=True) + 1e-5).astype(x.dtype)

    def layer(x: jax.Array, params: Any) -> tuple[jax.Array, None]:
        w, h = jax.tree.map(lambda w: w.astype("bfloat16"), params), norm(x)
        q, k, v = (named(h @ w[name], "qkv").reshape(*x.shape[:2], -1, 128) for name in "qkv")
        x += named(named(attend(q, k, v), "context").reshape(x.shape) @ w["out"], "out")
        h = norm(x)
        return x + (jax.nn.silu(named(h @ w["gate"], "mlp")) * named(h @ w["up"], "mlp")) @ w["down"], None

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        def errors(x: jax.Array, labels: jax.Array) -> jax.Array:
            logits = (x @ params["head"].astype("bfloat16")).astype("float32")
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        policy = jax.checkpoint_policies.save_only_these_names(*keeps or ())
        body = layer if keeps is None else jax.checkpoint(layer, policy=policy)
        x, _ = jax.lax.scan(body, params["embed"][tokens].astype("bfloat16"), params["layers"])
        inputs = norm(x), jnp.roll(tokens, -1, 1)
        if pieces == 1:
            return errors(*inputs)
        tiles = [x.reshape(len(x), pieces, -1, *x.shape[2:]).swapaxes(0, 1) for x in inputs]
        return jax.lax.map(jax.checkpoint(lambda tile: errors(*tile)), tiles).mean()

    sizes = {"q": (width, width), "k": (width, 1024), "v": (width, 1024), "out": (width, width)}
    sizes |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return loss, {
        "layers": {name: ShapeDtypeStruct((layers, *shape), "float32") for name, shape in sizes.items()},
        "embed": ShapeDtypeStruct((vocabulary, width), "float32"),
        "head": ShapeDtypeStruct((width, vocabulary), "float32"),
    }


def planned(name: str, model: tuple[Any, Any], shape: tuple[int, int], **options: Any) -> None:
    """Print one row."""
    start, tokens = time.process_time(), ShapeDtypeStruct(shape, "int32")
    p = jl.plan_training(model[0], OPTIMIZER, model[1], tokens, progress=False, **options)
    figures = f"{p.seconds:.2f}", f"{p.seconds / p.report.time_spent['arithmetic']:.2f}", f"{p.peak_bytes / 1e9:.1f}"
    row(name, _setting(p), *figures, f"{time.process_time() - start:.0f}")


def long(verify: bool) -> None:
    """The model is written for one device, with no checkpoint."""
    for (rows, length), attention in itertools.product(((8, 65536), (1, 262144)), ("cudnn", "xla")):
        planned(f"{rows}×{length:,}, {attention}", llama(attention), (rows, length), topology="h100:8", verify=verify)


def expert(verify: bool) -> None:
    """64×4,096 tokens on 16 H100s, where a device may hold 63.7 GB. All have cuDNN's attention."""
    common = {"shape": (64, 4096), "topology": "h100:2x8", "verify": verify}
    planned("Unedited", llama("cudnn"), **common)
    pins = {"mesh": {"data": 16}, "fsdp": True, "remat": False, "tile": False, "layered": False, "offload": False}
    narrow = "qkv", "context", "out"
    for keeps, count, pieces in (((), 1, 4), (narrow, 1, 4), ((*narrow, "mlp"), 1, 4), ((*narrow, "mlp"), 2, 1)):
        name = f"Keeps {', '.join(keeps) or 'nothing'}" + f"; {pieces} tiles" * (pieces > 1)
        planned(name, llama("cudnn", keeps, pieces), microbatches=count, memory="1 TB", **common | pins)


def _setting(p: jl.TrainingPlan) -> str:
    return repr(p).partition(": ")[2].rstrip(">")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    for flag in ("--deep", "--long", "--expert"):
        mode.add_argument(flag, action="store_true")
    parser.add_argument("--estimate", action="store_true", help="compile nothing")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 8)
    if options.deep:
        return deep()
    header("Case", "Setting", "Modelled s", "× its arithmetic", "Peak, GB", "Planning, CPU s")
    (long if options.long else expert)(not options.estimate)


if __name__ == "__main__":
    main()
