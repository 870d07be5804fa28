"""Training runs that others timed and published, and a model of each run's shapes.

All train in bfloat16 with FSDP, flash attention and Adam. Where a source gives only a model's name, the shapes are the
usual ones for it, and ``keeps`` is the nearest to its recomputation policy.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name

MAXTEXT_7B = "github.com/NVIDIA/JAX-Toolbox, docs/frameworks/maxtext/README.md at 3d5d6d4"
MAXTEXT_70B = "github.com/NVIDIA/dgxc-benchmarking, maxtext/README_70b.md at 143b90d"
PAXML = "github.com/NVIDIA/dgxc-benchmarking, paxml/README_5b.md at 143b90d"
FOUNDRY = "github.com/mosaicml/llm-foundry, scripts/train/benchmarking/README.md at 061f2c7"


class Shapes(NamedTuple):
    name: str
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int
    gated: bool = False


def _mpt(size: str, layers: int, width: int) -> Shapes:
    return Shapes(f"MPT {size}", layers, width, 4 * width, width // 128, width // 128, 50368)


LLAMA_7B = Shapes("Llama 2 7B", 32, 4096, 11008, 32, 32, 32000, gated=True)
LLAMA_70B = Shapes("Llama 2 70B", 80, 8192, 28672, 64, 8, 32000, gated=True)
GPT_5B = Shapes("GPT 5B", 24, 4096, 16384, 32, 32, 51200)
MPT_1B, MPT_7B, MPT_13B = _mpt("1B", 24, 2048), _mpt("7B", 32, 4096), _mpt("13B", 40, 5120)
MPT_30B, MPT_70B = _mpt("30B", 48, 7168), _mpt("70B", 80, 8192)

INPUTS: tuple[str, ...] = ()
PROJECTIONS = ("projection",)
PRODUCTS = ("projection", "attention", "hidden")


class Run(NamedTuple):
    model: Shapes
    chip: str
    gpus: int
    fsdp: int
    rows: int
    tokens: int
    microbatches: int
    keeps: tuple[str, ...] | None
    """What a layer keeps for the backward pass besides its input. None recomputes nothing."""
    seconds: float
    source: str

    def __str__(self) -> str:
        return f"{self.model.name}, {self.gpus} {self.chip.upper()}, {self.rows:,}×{self.tokens:,} tokens"


def _foundry(model: Shapes, chip: str, gpus: int, rows: int, tokens: int, count: int, keeps: Any, rate: int) -> Run:
    """This source gives the tokens a second."""
    return Run(model, chip, gpus, gpus, rows, tokens, count, keeps, rows * tokens / rate, FOUNDRY)


RUNS = [
    Run(LLAMA_7B, "h100", 8, 8, 16, 4096, 1, PRODUCTS, 0.721, MAXTEXT_7B),
    Run(LLAMA_70B, "h100", 64, 64, 128, 4096, 1, PROJECTIONS, 6.999, MAXTEXT_70B),
    Run(LLAMA_70B, "h100", 512, 128, 1024, 4096, 1, PROJECTIONS, 7.091, MAXTEXT_70B),
    Run(GPT_5B, "h100", 16, 8, 64, 2048, 1, PRODUCTS, 0.634, PAXML),
    _foundry(MPT_1B, "h100", 8, 112, 2048, 1, None, 363_645),
    _foundry(MPT_7B, "h100", 8, 48, 2048, 1, None, 85_144),
    _foundry(MPT_13B, "h100", 8, 240, 4096, 3, INPUTS, 37_740),
    _foundry(MPT_13B, "h100", 64, 128, 2048, 1, None, 307_209),
    _foundry(MPT_30B, "h100", 32, 1344, 2048, 3, INPUTS, 73_860),
    _foundry(MPT_1B, "a100", 8, 448, 2048, 4, None, 164_109),
    _foundry(MPT_7B, "a100", 8, 96, 2048, 2, None, 37_130),
    _foundry(MPT_7B, "a100", 8, 64, 16384, 2, INPUTS, 19_629),
    _foundry(MPT_30B, "a100", 8, 504, 2048, 21, INPUTS, 7_330),
    _foundry(MPT_70B, "a100", 64, 2048, 2048, 4, INPUTS, 26_274),
]


def parameters(model: Shapes) -> dict[str, Any]:
    keys = model.width // model.heads * model.key_heads
    columns = {"query": model.width, "key": keys, "value": keys, "mix": model.width, "up": model.hidden}
    if model.gated:
        columns["gate"] = model.hidden
    stack = {name: (model.layers, model.width, count) for name, count in columns.items()}
    stack["down"] = (model.layers, model.hidden, model.width)
    shapes = {"table": (model.vocabulary, model.width), "stack": stack, "output": (model.width, model.vocabulary)}
    return jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, "float32"), shapes, is_leaf=lambda x: type(x) is tuple
    )


def loss(run: Run, params: dict[str, Any], tokens: jax.Array) -> jax.Array:
    head_size = run.model.width // run.model.heads

    def normalised(x: jax.Array) -> jax.Array:
        mean_square = jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + 1e-6).astype(jnp.bfloat16)

    def block(x: jax.Array, weights: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        def times(y: jax.Array, name: str, label: str) -> jax.Array:
            return checkpoint_name(y @ weights[name].astype(jnp.bfloat16), label)

        y = normalised(x)
        heads = [
            times(y, name, "projection").reshape(*tokens.shape, -1, head_size) for name in ("query", "key", "value")
        ]
        attended = jax.nn.dot_product_attention(*heads, is_causal=True, implementation="cudnn")
        x = x + times(checkpoint_name(attended, "attention").reshape(x.shape), "mix", "projection")
        y = normalised(x)
        active = jax.nn.silu(times(y, "up", "hidden"))
        if run.model.gated:
            active = active * times(y, "gate", "hidden")
        return x + times(active, "down", "result"), None

    policy = jax.checkpoint_policies.save_only_these_names(*(run.keeps or ()))
    body = block if run.keeps is None else jax.checkpoint(block, policy=policy)
    x, _ = jax.lax.scan(body, params["table"].astype(jnp.bfloat16)[tokens], params["stack"])
    logits = normalised(x) @ params["output"].astype(jnp.bfloat16)
    following = jnp.roll(tokens, -1, axis=1)
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), following).mean()
