"""The language models that the benchmarks share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name as named
from jax.sharding import PartitionSpec as P

from jaxlayout.demo import gpt2

Constrain = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Model:
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, jax.Array], jax.Array]
    """Of the parameters and of tokens shaped (rows, sequence + 1)."""
    rules: dict[str, P]
    """Megatron's layout over the axis "model"."""
    vocabulary: int
    constrained_loss: Callable[[Any, jax.Array, Constrain], jax.Array] | None = None
    """The loss as an expert writes it for FSDP, with a constraint on every activation that a matmul reads or makes."""

    @property
    def shapes(self) -> Any:
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))


def gpt2_model(**sizes: int) -> Model:
    """GPT-2 small, unless ``sizes`` say otherwise. Float32, with its layers unrolled."""
    config = gpt2.Config(**sizes)
    loss = functools.partial(gpt2.loss, config=config)
    return Model(functools.partial(gpt2.init, config), loss, gpt2.RULES, config.vocabulary)


def llama_model(
    vocabulary: int = 128256,
    width: int = 4096,
    hidden: int = 14336,
    layers: int = 32,
    heads: int = 32,
    groups: int = 8,
    checkpointed: bool = True,
    head_size: int | None = None,
    flash: bool = False,
    keeps: Sequence[str] = (),
    tiles: int = 1,
) -> Model:
    """The shapes of Llama 3 8B: float32 parameters, bfloat16 arithmetic and scanned layers.

    ``flash`` takes cuDNN's attention. The rest are an expert's edits: a checkpointed layer ``keeps`` some of "qkv",
    "attention", "out" and "mlp", and the logits are made in ``tiles`` parts of the sequence.
    """
    size = head_size or width // heads
    matrices = {
        "q": (width, heads * size),
        "k": (width, groups * size),
        "v": (width, groups * size),
        "out": (heads * size, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }

    def init(key: jax.Array) -> Any:
        keys = iter(jax.random.split(key, 2 + len(matrices)))
        stack = {name: 0.02 * jax.random.normal(next(keys), (layers, *shape)) for name, shape in matrices.items()}
        return {
            "embed": 0.02 * jax.random.normal(next(keys), (vocabulary, width)),
            "layers": stack | {"norm1": jnp.ones((layers, width)), "norm2": jnp.ones((layers, width))},
            "norm": jnp.ones(width),
            "head": 0.02 * jax.random.normal(next(keys), (width, vocabulary)),
        }

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale).astype(jnp.bfloat16)

    def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        if flash:
            return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        scores = jnp.einsum("bqgrd,bkgd->bgrqk", q.reshape(*q.shape[:2], groups, -1, size), k) * size**-0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(q.shape[1], dtype=bool), scores, -1e30))
        return named(jnp.einsum("bgrqk,bkgd->bqgrd", weights, v), "attention")

    def layer(x: jax.Array, params: Any, pin: Constrain) -> tuple[jax.Array, None]:
        w = {name: params[name].astype(jnp.bfloat16) for name in matrices}
        h = pin(norm(x, params["norm1"]))
        q, k, v = (named(pin(h @ w[name]), "qkv").reshape(*x.shape[:2], -1, size) for name in "qkv")
        x += named(pin(pin(attention(q, k, v).reshape(*x.shape[:2], -1)) @ w["out"]), "out")
        h = pin(norm(x, params["norm2"]))
        gate, up = (named(pin(h @ w[name]), "mlp") for name in ("gate", "up"))
        return x + pin(pin(jax.nn.silu(gate) * up) @ w["down"]), None

    def policy(primitive: Any, *_: Any, name: str | None = None, **__: Any) -> bool:
        """The flash kernel's results are kept as they are, since its backward pass needs more than its output."""
        return ("attention" if "attention" in primitive.name else primitive.name == "name" and name) in keeps

    def loss(params: Any, tokens: jax.Array, pin: Constrain = lambda x: x) -> jax.Array:
        def errors(x: jax.Array, labels: jax.Array) -> jax.Array:
            logits = pin(x @ params["head"].astype(jnp.bfloat16)).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        body = functools.partial(layer, pin=pin)
        body = jax.checkpoint(body, policy=policy if keeps else None) if checkpointed else body
        x, _ = jax.lax.scan(body, pin(params["embed"][tokens[:, :-1]].astype(jnp.bfloat16)), params["layers"])
        inputs = pin(norm(x, params["norm"])), tokens[:, 1:]
        if tiles == 1:
            return errors(*inputs)
        parts = [x.reshape(len(x), tiles, -1, *x.shape[2:]).swapaxes(0, 1) for x in inputs]
        return jax.lax.map(jax.checkpoint(lambda part: errors(*part)), parts).mean()

    rules = {
        "embed": P("model"),
        "head": P(None, "model"),
        "/(q|k|v|gate|up)$": P(None, None, "model"),
        "out|down": P(None, "model"),
        "norm": P(),
    }
    return Model(init, loss, rules, vocabulary, loss)
